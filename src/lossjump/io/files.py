"""Atomic writes, file digests, and error messages for failed writes."""

import errno
import hashlib
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lossjump.errors import MachineError

logger = logging.getLogger(__name__)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` by `content`, or raise MachineError and leave it unchanged.

    The temporary file has a fixed name, so concurrent writers need a lock, as a store entry has.
    """
    temporary_path = path.with_name(f"{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if temporary_path.is_file() and os.access(temporary_path.parent, os.W_OK):
            temporary_path.unlink()
        raise make_write_error(path, error) from None


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def make_write_error(path: Path, error: OSError) -> MachineError:
    """Return the user-facing error for `error`, raised while writing or locking `path`."""
    if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
        return MachineError(
            f"{path}: cannot be locked ({error.strerror}). Run from a directory whose file "
            "system has flock; on Lustre, that is the mount option `flock`."
        )
    return MachineError(
        f"{path}: cannot be written ({error.strerror}). What was saved before is intact: "
        "free some space or fix the permissions, then run the same command again."
    )


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError in the block to a MachineError that names `path`."""
    try:
        yield
    except OSError as error:
        raise make_write_error(path, error) from None


def quarantine_file(path: Path, reason: str) -> None:
    """Rename the invalid file `path` to a unique name, and log the sentence `reason`."""
    quarantine_path = path.with_name(f"{path.name}.set-aside-{time.time_ns()}")
    with translate_write_errors(path):
        path.rename(quarantine_path)
    logger.warning("%s It is set aside as %s.", reason, quarantine_path.name)
