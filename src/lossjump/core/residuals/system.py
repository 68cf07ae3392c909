"""Losses at fixed points as residual vectors r, with loss = |r|^2, and their Jacobians' inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lossjump.core.models.jets import VALUE_JETS, Jets
from lossjump.core.models.model import DerivativeEvaluator, JacobianEvaluator
from lossjump.core.pde.formula import Formula, evaluate_formula
from lossjump.core.residuals.term_group import Scope, TermBatch, TermGroup
from lossjump.core.residuals.transfers import read_tensors


class JacobianBlock(NamedTuple):
    """Consecutive rows of a Jacobian: at each point, the gradient of sum(cotangent * outputs).

    Attributes:
        evaluator: Computed the outputs.
        jets: The derivatives in the outputs' channels.
        points: The coordinates, (axes, n).
        tape: What `evaluator.forward` recorded at `points`.
        cotangent: The partial derivatives by the outputs, (fields, channels, n).
        constant_partials: The partial derivatives by the fitted constants, (constants, n).
        values: The residuals, (rows,).
        is_paired: Whether row i is the sum over the points 2i and 2i + 1.
    """

    evaluator: JacobianEvaluator
    jets: Jets
    points: Tensor
    tape: Any
    cotangent: Tensor
    constant_partials: Tensor
    values: Tensor
    is_paired: bool = False

    @property
    def row_count(self) -> int:
        """The number of points, or of pairs."""
        return self.points.shape[1] // (1 + self.is_paired)

    def sum_pairs(self, point_values: Tensor) -> Tensor:
        """Return the values by row, (..., rows), from `point_values`, (..., n)."""
        return sum_pairs(point_values, self.is_paired)


def sum_pairs(point_values: Tensor, is_paired: bool) -> Tensor:
    """Return `point_values`, with entries 2i and 2i + 1 of its last axis added if `is_paired`."""
    return point_values[..., ::2] + point_values[..., 1::2] if is_paired else point_values


class ResidualTerm(Protocol):
    """Weighted residuals at fixed points, as a function of the parameters."""

    def __call__(self, parameters: Tensor) -> Tensor:
        """Return the residuals at `parameters`, (rows,)."""

    def compute_mean_absolute(self, parameters: Tensor) -> float:
        """Return the weighted mean of the absolute residuals at `parameters`."""

    def iter_blocks(self, parameters: Tensor) -> Iterator[JacobianBlock]:
        """Yield the Jacobian at `parameters`, in the order of the rows."""


class PDEResiduals:
    """The weighted residuals of equations and conditions, as a function of the parameters.

    `groups` pairs each term group with the batches at which its terms are evaluated.
    """

    def __init__(self, groups: Sequence[tuple[TermGroup, list[TermBatch]]]) -> None:
        self._groups = [(group, term_batches) for group, term_batches in groups if term_batches]
        self._scales = [
            [_compute_point_scale(group, term_batch) for term_batch in term_batches]
            for group, term_batches in self._groups
        ]

    def __call__(self, parameters: Tensor) -> Tensor:
        """Return the residuals at `parameters`, (rows,), ordered by term, expression and point."""
        rows = [parameters[:0]]
        for group, term_index, scale, scope in self.iter_scopes(parameters):
            is_paired = group.terms[term_index].is_paired
            for residual in group.residuals[term_index]:
                rows.append(sum_pairs(_evaluate_scaled(residual.value, scale, scope), is_paired))
        return torch.cat(rows)

    def compute_mean_absolute(self, parameters: Tensor) -> float:
        """Return the weighted mean of the absolute residuals at `parameters`.

        Like the solution's error, and unlike the loss, it is insensitive to a spike in a corner.
        """
        sums = []
        for group, term_index, scale, scope in self.iter_scopes(parameters):
            is_paired = group.terms[term_index].is_paired
            for residual in group.residuals[term_index]:
                weighted = _evaluate_scaled(residual.value, scale * scale.abs(), scope)
                sums.append(sum_pairs(weighted, is_paired).abs().sum())
        return sum(read_tensors(sums))

    def iter_scopes(self, parameters: Tensor) -> Iterator[tuple[TermGroup, int, Tensor, Scope]]:
        """Yield each term's group, index in it, scale by point, and scope at `parameters`."""
        for (group, term_batches), scales in zip(self._groups, self._scales, strict=True):
            scopes = group.forward(parameters, term_batches)[0]
            for term_batch, scale, scope in zip(term_batches, scales, scopes, strict=True):
                yield group, term_batch.term_index, scale, scope

    def iter_blocks(self, parameters: Tensor) -> Iterator[JacobianBlock]:
        """Yield the Jacobian at `parameters`, as one block for each expression of each term."""
        for (group, term_batches), scales in zip(self._groups, self._scales, strict=True):
            for term_batch, scale in zip(term_batches, scales, strict=True):
                yield from _iter_term_blocks(group, term_batch, scale, parameters)


def _iter_term_blocks(
    group: TermGroup, term_batch: TermBatch, scale: Tensor, parameters: Tensor
) -> Iterator[JacobianBlock]:
    problem, is_paired = group.task.problem, group.terms[term_batch.term_index].is_paired
    (scope,), tape = group.forward(parameters, [term_batch])
    points = term_batch.batch[: len(problem.axes)]
    for residual in group.residuals[term_batch.term_index]:
        partials = {
            name: _evaluate_scaled(formula, scale, scope)
            for name, formula in residual.partials.items()
        }
        constant_partials = parameters.new_zeros(len(problem.unknowns), len(scale))
        for index, name in enumerate(problem.unknowns):
            constant_partials[index] = partials.get(name, 0.0)
        yield JacobianBlock(
            evaluator=group.evaluator,
            jets=group.jets,
            points=points,
            tape=tape,
            cotangent=group.assemble_cotangent(partials, scale),
            constant_partials=constant_partials,
            values=sum_pairs(_evaluate_scaled(residual.value, scale, scope), is_paired),
            is_paired=is_paired,
        )


def _compute_point_scale(group: TermGroup, term_batch: TermBatch) -> Tensor:
    """Return sqrt(term weight * quadrature weight) for each point."""
    term = group.terms[term_batch.term_index]
    scale = (term.weight * term_batch.batch[-1]).sqrt()
    if term.is_paired:
        # A pair is one row: the difference of its two values, with the sum of their weights.
        scale *= 2**0.5
        scale[1::2] *= -1
    return scale


def _evaluate_scaled(formula: Formula, scale: Tensor, scope: Scope) -> Tensor:
    return scale * evaluate_formula(formula, scope, torch)


@dataclass(frozen=True)
class DataResiduals:
    """scale * (fields - targets), as a function of the parameters.

    Attributes:
        evaluator: Computes the fields without derivatives.
        points: The coordinates, (axes, n).
        targets: The target values, (fields, n).
        scale: The square roots of the weights, (fields, n). An entry of 0 has no row.
        constant_count: The number of fitted constants.
        row_counts: Each field's number of nonzero entries in `scale`. If None, they are counted
            on first use, with a synchronization.
    """

    evaluator: DerivativeEvaluator
    points: Tensor
    targets: Tensor
    scale: Tensor
    constant_count: int
    row_counts: Sequence[int] | None = None

    def compute_differences(self, parameters: Tensor) -> Tensor:
        """Return the fields at `parameters` minus the targets, (fields, n)."""
        return self.evaluator.forward(parameters, self.points)[0][:, 0] - self.targets

    def __call__(self, parameters: Tensor) -> Tensor:
        """Return the residuals at `parameters`, (rows,), ordered by field and point."""
        residuals = self.scale * self.compute_differences(parameters)
        rows = (residuals[field, indices] for field, indices in self._point_indices.items())
        return torch.cat([parameters[:0], *rows])

    def compute_mean_absolute(self, parameters: Tensor) -> float:
        """Return the sum of the absolute differences at `parameters`, weighted by scale^2."""
        return float((self.scale**2 * self.compute_differences(parameters)).abs().sum())

    def select_points(self, indices: Tensor | slice) -> "DataResiduals":
        """Return the residuals of the points at `indices`."""
        arrays = {name: getattr(self, name)[:, indices] for name in ("points", "targets", "scale")}
        return replace(self, row_counts=None, **arrays)

    def iter_blocks(self, parameters: Tensor) -> Iterator[JacobianBlock]:
        """Yield the Jacobian at `parameters`, as one block for each field that has rows."""
        for field, indices in self._point_indices.items():
            points, scale = self.points[:, indices].contiguous(), self.scale[field, indices]
            outputs, tape = self.evaluator.forward(parameters, points)
            cotangent = torch.zeros_like(outputs)
            cotangent[field, 0] = scale
            constant_partials = parameters.new_zeros(self.constant_count, points.shape[1])
            values = scale * (outputs[field, 0] - self.targets[field, indices])
            yield JacobianBlock(
                self.evaluator, VALUE_JETS, points, tape, cotangent, constant_partials, values
            )

    @cached_property
    def _point_indices(self) -> dict[int, Tensor | slice]:
        """The points that have a row, for each field that has any."""
        row_counts = self.row_counts or self.scale.count_nonzero(1).tolist()
        return {
            field: slice(None) if count == len(scale) else scale.nonzero_static(size=count)[:, 0]
            for field, (scale, count) in enumerate(zip(self.scale, row_counts, strict=True))
            if count
        }


@dataclass(frozen=True)
class ResidualSystem:
    """The rows that a step minimizes: those of `loss`, then those of `regularization_terms`."""

    loss: ResidualTerm
    regularization_terms: Sequence[ResidualTerm] = ()

    def __call__(self, parameters: Tensor) -> Tensor:
        """Return all residuals at `parameters`, (rows,)."""
        return torch.cat([term(parameters) for term in (self.loss, *self.regularization_terms)])

    def compute_penalty(self, parameters: Tensor) -> Tensor:
        """Return the sum of squares of the regularization rows at `parameters`, as a scalar."""
        penalties = (term(parameters).square().sum() for term in self.regularization_terms)
        return sum(penalties, parameters.new_zeros(()))

    def compute_objective(self, parameters: Tensor) -> Tensor:
        """Return the sum of squares of all rows at `parameters`, as a scalar."""
        return self(parameters).square().sum()


class StepBatches(NamedTuple):
    """The system that defines a step, an independent one that accepts it, and the latter's loss."""

    training: ResidualSystem
    validation: ResidualSystem
    validation_loss: Tensor
