"""Residuals that a user computes in Python, as rows for Gauss-Newton."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lossjump.core.models.autograd_factors import (
    ParameterGroups,
    compute_row_factors,
    expand_factors,
)
from lossjump.core.models.jets import VALUE_JETS
from lossjump.core.models.mlp import JacobianFactors
from lossjump.core.residuals.system import JacobianBlock

# A last axis up to this long holds fields or equations. They share samples, so each is a block.
MAX_COLUMN_COUNT = 8
MIN_BLOCK_ROWS = 128  # a block keeps this many rows in a sample, if it has them


class ModuleParameters:
    """A module's `parameters` as one float64 vector in the order of `groups`, and its Jacobian.

    As an evaluator, its tape is the vector of rows, with their autograd graph.
    """

    def __init__(self, parameters: Sequence[Tensor], groups: ParameterGroups) -> None:
        self._parameters, self._groups = parameters, groups
        self._ordered = [parameters[index] for index in groups.order]
        self._loaded: Tensor | None = None
        self.hidden_width = max(min(parameters[index].shape) for index in groups.matrices)

    def flatten(self) -> Tensor:
        """Return the module's current parameters as a vector."""
        return torch.cat([parameter.detach().flatten().double() for parameter in self._ordered])

    def load(self, vector: Tensor) -> None:
        """Copy `vector` into the module, unless it is there: a copy would invalidate any graph."""
        if vector is not self._loaded:
            segments = vector.split([parameter.numel() for parameter in self._ordered])
            for parameter, segment in zip(self._ordered, segments, strict=True):
                parameter.detach().copy_(segment.view(parameter.shape))
            self._loaded = vector

    def compute_jacobian_factors(
        self, parameters: Tensor, tape: Any, cotangent: Tensor
    ) -> JacobianFactors:
        """Return the factored Jacobian of the rows `tape`.

        It already includes `cotangent`, and was recorded at `parameters`.
        """
        return compute_row_factors(tape, self._parameters, self._groups)

    def compute_jacobian(
        self, parameters: Tensor, tape: Any, cotangent: Tensor, out: Tensor
    ) -> None:
        """Write `compute_jacobian_factors(parameters, tape, cotangent)` densely into `out`."""
        expand_factors(self.compute_jacobian_factors(parameters, tape, cotangent), out)


@torch.enable_grad()
def select_rows(terms: Sequence[Tensor], row_count: int | None, seed: int) -> list[Tensor]:
    """Return vectors whose squares sum to an unbiased estimate of the sum of `terms`' mean squares.

    They hold a sample from `seed` of about `row_count` entries, or all entries if that is None.
    A term that is a constant has no rows.
    """
    generator = torch.Generator().manual_seed(seed)
    terms = [term for term in terms if term.requires_grad]
    total_count = sum(term.numel() for term in terms)
    blocks = []
    for term in terms:
        column_count = term.shape[-1] if term.ndim > 1 and term.shape[-1] <= MAX_COLUMN_COUNT else 1
        for rows in term.reshape(-1, column_count).unbind(1):
            if row_count is not None:
                count = max(MIN_BLOCK_ROWS, row_count * len(rows) // total_count)
                rows = rows[torch.randperm(len(rows), generator=generator)[:count]]
            blocks.append(rows / math.sqrt(column_count * len(rows)))
    return blocks


@dataclass(frozen=True)
class CallableResiduals:
    """The rows that `compute_blocks` returns, as a function of the vector of `module`."""

    module: ModuleParameters
    compute_blocks: Callable[[], list[Tensor]]

    def __call__(self, parameters: Tensor) -> Tensor:
        """Return the rows at `parameters`, in float64."""
        self.module.load(parameters)
        return torch.cat(self.compute_blocks()).detach().double()

    def compute_mean_absolute(self, parameters: Tensor) -> float:
        """Return the weighted mean of the absolute residuals at `parameters`."""
        self.module.load(parameters)
        blocks = self.compute_blocks()
        return sum(float(rows.detach().abs().sum()) / math.sqrt(len(rows)) for rows in blocks)

    def iter_blocks(self, parameters: Tensor) -> Iterator[JacobianBlock]:
        """Yield the Jacobian at `parameters`, block by block."""
        self.module.load(parameters)
        for rows in self.compute_blocks():
            values = rows.detach().double()
            empty = values.new_zeros(0, len(rows))  # there are no coordinates and no constants
            yield JacobianBlock(self.module, VALUE_JETS, empty, rows, empty, empty, values)
