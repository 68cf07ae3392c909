"""Splits the points of loss terms into chunks, each of which is one forward pass."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lossjump.core.residuals.term_group import TermBatch
from lossjump.core.residuals.terms import LossTerm

type Chunk = list[TermBatch]

_LAYER_BYTES = 2**20  # of one layer's activations in a chunk, per thread
_MAX_POINTS_PER_THREAD = 3000  # in a chunk
_MIN_CHUNK_CAPACITY = 640  # points
_GPU_THREAD_COUNT = 256  # a GPU counts as this many threads
_VECTOR_LENGTH = 16  # entries of a SIMD register


def make_term_batches(batches: Sequence[Tensor]) -> Chunk:
    """Return the chunk in which term i has the points `batches[i]`."""
    return [TermBatch(term_index, batch) for term_index, batch in enumerate(batches)]


def compute_chunk_capacity(tensor_template: Tensor, activations_per_point: int) -> int:
    """Return the number of points whose activations fit in the processor's cache.

    `tensor_template` gives the dtype and device. `activations_per_point` counts those of one layer.
    """
    thread_count = _GPU_THREAD_COUNT if tensor_template.is_cuda else torch.get_num_threads()
    bytes_per_point = activations_per_point * tensor_template.itemsize
    points_per_thread = min(_MAX_POINTS_PER_THREAD, _LAYER_BYTES // bytes_per_point)
    return max(_MIN_CHUNK_CAPACITY, thread_count * points_per_thread)


def split_into_chunks(
    terms: Sequence[LossTerm], batches: Sequence[Tensor], capacity: int
) -> list[Chunk]:
    """Return chunks of the same shape, each of about `capacity` points.

    `batches` has one batch for each of `terms`.
    """
    chunk_count = max(1, round(sum(term.sampler.size for term in terms) / capacity))
    split_batches = [
        _split_batch(batch, chunk_count, length)
        for batch, length in zip(batches, _compute_chunk_lengths(terms, chunk_count), strict=True)
    ]
    return [make_term_batches(chunk) for chunk in zip(*split_batches, strict=True)]


def _compute_chunk_lengths(terms: Sequence[LossTerm], chunk_count: int) -> list[int]:
    """Return each term's points per chunk. Points that a mixing matrix couples stay together."""
    group_sizes = [1 if term.mixing_matrix is None else len(term.mixing_matrix) for term in terms]
    lengths = [
        group_size * math.ceil(term.sampler.size / (chunk_count * group_size))
        for term, group_size in zip(terms, group_sizes, strict=True)
    ]
    if chunk_count > 1 and group_sizes[0] == 1:
        # Pad to an odd number of SIMD vectors: a power-of-two row stride causes cache conflicts.
        lengths[0] += (_VECTOR_LENGTH - sum(lengths)) % (2 * _VECTOR_LENGTH)
    return lengths


def _split_batch(batch: Tensor, chunk_count: int, length: int) -> Sequence[Tensor]:
    """Return batches of `length` points, padded with zero-weight copies of the first point."""
    if padding := chunk_count * length - batch.shape[1]:
        batch = torch.cat([batch, batch[:, :1].expand(-1, padding)], dim=1)
        batch[-1, -padding:] = 0
    return batch.reshape(-1, chunk_count, length).transpose(0, 1).contiguous().unbind()
