"""Samplers of the points at which a loss term is evaluated.

A *batch* is one tensor of shape (columns, points). Its columns are the coordinates, then any
precomputed values, then each point's quadrature weight in the term's mean.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

_FACE_MARGIN_EPSILONS = 8  # a point's minimum relative distance from a face, in machine epsilons


class Sampler(Protocol):
    """A source of batches."""

    @property
    def size(self) -> int:
        """The number of points in a batch."""

    @property
    def is_stochastic(self) -> bool:
        """Whether two batches differ."""

    def sample_batch(self, generator: torch.Generator) -> Tensor:
        """Return a batch, using the random numbers of `generator`."""


def make_batch(
    template: Tensor, *columns: np.ndarray, quadrature_weights: np.ndarray | None = None
) -> Tensor:
    """Return a batch with the dtype and device of `template`.

    Each of `columns` is (n,) or (n, k). `quadrature_weights` is (n,), by default 1 / n.
    """
    if quadrature_weights is None:
        quadrature_weights = np.full(len(columns[0]), 1 / len(columns[0]))
    table = np.column_stack([*columns, quadrature_weights])
    return template.new_tensor(np.ascontiguousarray(table.T))


@dataclass(frozen=True)
class FixedSampler:
    """Always gives the same `batch`."""

    batch: Tensor
    is_stochastic = False

    @property
    def size(self) -> int:
        """The number of points in a batch."""
        return self.batch.shape[1]

    def sample_batch(self, generator: torch.Generator) -> Tensor:
        """Return `batch` itself. `generator` is not used."""
        return self.batch


@dataclass(frozen=True)
class UniformSampler:
    """Samples points uniformly from boxes.

    Attributes:
        corner: A batch with the lower corner of each point's box.
        span: The extent of the boxes, (columns, 1).
        group_size: This many consecutive points have the same random offset.
    """

    corner: Tensor
    span: Tensor
    group_size: int = 1
    is_stochastic = True

    @property
    def size(self) -> int:
        """The number of points in a batch."""
        return self.corner.shape[1]

    def sample_batch(self, generator: torch.Generator) -> Tensor:
        """Return `corner` + `span` * U(0, 1), with random numbers from `generator`."""
        offsets = self.corner.new_empty(len(self.span), self.size // self.group_size)
        # No point may lie on a face, where a coefficient such as 1/r can be infinite.
        margin = _FACE_MARGIN_EPSILONS * torch.finfo(offsets.dtype).eps
        offsets.uniform_(generator=generator).clamp_(margin, 1 - margin)
        if self.group_size > 1:
            offsets = offsets[:, :, None].expand(-1, -1, self.group_size).flatten(1)
        return torch.addcmul(self.corner, self.span, offsets)


@dataclass(frozen=True)
class MinibatchSampler:
    """Samples `size` points of the batch `pool`, with replacement."""

    pool: Tensor
    size: int
    is_stochastic = True

    def sample_batch(self, generator: torch.Generator) -> Tensor:
        """Return the points that `generator` selects, with equal quadrature weights."""
        pool_size, device = self.pool.shape[1], self.pool.device
        indices = torch.randint(pool_size, (self.size,), generator=generator, device=device)
        batch = self.pool[:, indices]
        batch[-1] = 1 / self.size
        return batch


@dataclass(frozen=True)
class WindowSampler:
    """Samples a cyclic window of consecutive points from a shuffled pool.

    Attributes:
        pool: A batch whose quadrature weights sum to 1 over a window.
        size: The number of points in a window.
        group_size: A window starts at a multiple of this, so that pairs are not separated.
    """

    pool: Tensor
    size: int
    group_size: int = 1
    is_stochastic = True

    def sample_batch(self, generator: torch.Generator) -> Tensor:
        """Return the window whose start `generator` selects."""
        pool_size, device = self.pool.shape[1], self.pool.device
        group_count = pool_size // self.group_size
        first_group = torch.randint(group_count, (1,), generator=generator, device=device)
        indices = self.group_size * first_group + torch.arange(self.size, device=device)
        return self.pool.index_select(1, indices % pool_size)
