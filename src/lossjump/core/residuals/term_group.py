"""Values and gradients of loss terms that are evaluated in one forward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lossjump.core.models.jets import format_output_name, plan_jets
from lossjump.core.pde.expressions import make_symbol
from lossjump.core.pde.formula import Formula, evaluate_formula, to_formula
from lossjump.core.residuals.terms import LossTerm
from lossjump.core.task import Task

type Scope = dict[str, Tensor]  # the value at each point of every name that a term's formulas use

_QUADRATURE_WEIGHT_KEY = "#quadrature_weight"  # in a scope


class ResidualFormulas(NamedTuple):
    """An expression's `value`, and its `partials` by each named output and fitted constant."""

    value: Formula
    partials: dict[str, Formula]


class TermBatch(NamedTuple):
    """A `batch` of points for the term at `term_index` of a `TermGroup`."""

    term_index: int
    batch: Tensor


class TermGroup:
    """Evaluates `terms` for the model of `task`, with one forward pass for all their points.

    Attributes:
        jets: The derivatives that the model computes for the terms.
        evaluator: Computes them.
        outputs: The (field, channel) of each of the model's outputs, by its name in the formulas.
        residuals: For each term, the formulas of each of its expressions.
    """

    def __init__(self, task: Task, terms: Sequence[LossTerm]) -> None:
        self.terms = terms
        problem = task.problem
        self.jets, rewritten = plan_jets(problem, [e for term in terms for e in term.expressions])
        self.set_task(task)
        self.outputs = {
            format_output_name(field, channel): (field, channel)
            for field in range(len(problem.fields))
            for channel in range(len(self.jets.rules))
        }
        variables = [make_symbol(name) for name in (*self.outputs, *problem.unknowns)]
        formulas = (
            ResidualFormulas(
                to_formula(expression),
                {v.name: to_formula(expression.diff(v)) for v in variables if expression.has(v)},
            )
            for expression in rewritten
        )
        self.residuals = [[next(formulas) for _ in term.expressions] for term in terms]

    def set_task(self, task: Task) -> None:
        """Evaluate the model of `task` from now on; its problem must be the same."""
        self.task, self.evaluator = task, task.create_evaluator(self.jets)

    def forward(
        self, parameters: Tensor, term_batches: Sequence[TermBatch]
    ) -> tuple[list[Scope], Any]:
        """Return the scope of each of `term_batches` at `parameters`, and the evaluator's tape."""
        problem = self.task.problem
        points = [batch[: len(problem.axes)] for _, batch in term_batches]
        all_points = torch.cat(points, dim=1) if len(points) > 1 else points[0]
        outputs, tape = self.evaluator.forward(parameters, all_points)
        batch_outputs = outputs.flatten(0, 1).split_with_sizes([p.shape[1] for p in points], dim=1)
        constants = {
            name: parameters[index]
            for index, name in enumerate(problem.unknowns, self.task.network.size)
        }
        scopes = []
        for (term_index, batch), values in zip(term_batches, batch_outputs, strict=True):
            known_columns = self.terms[term_index].known_columns
            names = (*self.outputs, *problem.axes, *known_columns, _QUADRATURE_WEIGHT_KEY)
            scope = dict(zip(names, values.unbind() + batch.unbind(), strict=True))
            scopes.append(scope | constants)
        return scopes, tape

    def assemble_cotangent(self, cotangents: dict[str, Tensor], template: Tensor) -> Tensor:
        """Return the outputs' entries of `cotangents` as one tensor, (fields, channels, n).

        An output that is missing gets zeros. `template`, (n,), gives the size, dtype and device.
        """
        field_count, channel_count = len(self.task.problem.fields), len(self.jets.rules)
        cotangent = template.new_zeros(field_count, channel_count, len(template))
        for name, index in self.outputs.items():
            if name in cotangents:
                cotangent[index] = cotangents[name]
        return cotangent

    def compute_term_mean(self, term_index: int, scope: Scope) -> Any:
        """Return what the points of `scope` add to the unweighted mean of term `term_index`."""
        term = self.terms[term_index]
        values = (
            _apply_mixing_matrix(term, evaluate_formula(residual.value, scope, torch))
            for residual in self.residuals[term_index]
        )
        return sum(
            scope[_QUADRATURE_WEIGHT_KEY] @ (r * r if term.is_squared else r) for r in values
        )

    def compute_gradient(
        self, parameters: Tensor, term_batches: Sequence[TermBatch], with_loss: bool
    ) -> Tensor:
        """Return the gradient at `parameters` of the loss on `term_batches`.

        With `with_loss`, that loss is appended as a last entry.
        """
        scopes, tape = self.forward(parameters, term_batches)
        unknowns = self.task.problem.unknowns
        batch_cotangents = []
        # The gradient by the fitted constants, then the loss.
        trailing_entries = parameters.new_zeros(len(unknowns) + with_loss)
        for (term_index, _), scope in zip(term_batches, scopes, strict=True):
            cotangents = self._compute_cotangents(term_index, scope)
            template = scope[_QUADRATURE_WEIGHT_KEY]
            batch_cotangents.append(self.assemble_cotangent(cotangents, template))
            for index, name in enumerate(unknowns):
                if name in cotangents:
                    trailing_entries[index] += cotangents[name].sum()
            if with_loss:
                mean = self.compute_term_mean(term_index, scope)
                trailing_entries[-1] += self.terms[term_index].weight * mean
        cotangent = (
            torch.cat(batch_cotangents, dim=2) if len(batch_cotangents) > 1 else batch_cotangents[0]
        )
        weight_gradients = self.evaluator.compute_gradient(parameters, tape, cotangent)
        return torch.cat([*weight_gradients, trailing_entries])

    def _compute_cotangents(self, term_index: int, scope: Scope) -> dict[str, Tensor]:
        """Return the weighted term's derivative by each output and constant, at each point."""
        term = self.terms[term_index]
        weights = scope[_QUADRATURE_WEIGHT_KEY] * (term.weight * (1 + term.is_squared))
        cotangents: dict[str, Tensor] = {}
        for residual in self.residuals[term_index]:
            upstream = weights  # the derivative by the residual
            if term.is_squared:
                values = _apply_mixing_matrix(term, evaluate_formula(residual.value, scope, torch))
                upstream = _apply_mixing_matrix(term, weights * values)
            for name, partial in residual.partials.items():
                product = upstream
                if partial != 1.0:
                    product = upstream * evaluate_formula(partial, scope, torch)
                cotangents[name] = cotangents[name] + product if name in cotangents else product
        return cotangents


def _apply_mixing_matrix(term: LossTerm, values: Tensor) -> Tensor:
    """Multiply each group of consecutive `values` by the mixing matrix of `term`, if it has one."""
    if term.is_paired:
        return values - values.reshape(-1, 2).flip(1).flatten()
    if term.mixing_matrix is None:
        return values
    return (values.reshape(-1, len(term.mixing_matrix)) @ term.mixing_matrix).flatten()
