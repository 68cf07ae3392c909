"""Independent random streams, so that drawing numbers for one purpose does not affect another."""

import hashlib

_SEED_BYTES = 7  # 56 bits, which fit in a signed 64-bit integer


def derive_stream_seed(seed: int, *stream_key: str | int) -> int:
    """Return the seed of the stream `stream_key` of the run `seed`, as a hash of both.

    If `stream_key` includes the epoch, a resumed run needs no saved generator state.
    """
    digest = hashlib.blake2b(repr((seed, stream_key)).encode(), digest_size=_SEED_BYTES).digest()
    return int.from_bytes(digest)
