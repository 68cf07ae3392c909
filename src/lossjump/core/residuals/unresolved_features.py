"""Residuals at features of the formulas that are too narrow for random points to sample.

A feature, such as a pulse, lies where the argument of a function or the base of a power is near 0.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import sympy
import torch
from torch import Tensor

from lossjump.core.models.jets import format_output_name, plan_jets
from lossjump.core.pde.formula import evaluate_expression
from lossjump.core.pde.functions import make_symbol, to_precise_float
from lossjump.core.pde.subset_simulation import (
    find_inner_expressions,
    sample_near_minimum,
    sample_near_zero,
)
from lossjump.core.residuals.collocation import CollocationBuilder
from lossjump.core.residuals.system import PDEResiduals
from lossjump.core.residuals.term_group import TermBatch, TermGroup
from lossjump.core.task import Task

# A residual of one sign causes this many times the error of one that oscillates.
NET_RESIDUAL_WEIGHT = 10


class UnresolvedFeature(NamedTuple):
    """The residual at one feature.

    Attributes:
        mean_absolute_residual: The feature's contribution to the mean absolute residual.
        error_indicator: That, plus NET_RESIDUAL_WEIGHT times the size of the signed contribution.
        point: The normalized coordinates of the point that contributes most.
        term_index: The term that has the feature.
        batch: Points that resolve it.
    """

    mean_absolute_residual: float
    error_indicator: float
    point: list[float]
    term_index: int
    batch: Tensor


def find_unresolved_features(
    group: TermGroup, parameters: Tensor, first_term_index: int, include_field_dependent: bool
) -> Iterator[UnresolvedFeature]:
    """Yield a feature for each inner expression of each term of `group`.

    Args:
        group: The terms to examine. Those on pairs, grids or discrete points are skipped.
        parameters: Where the residuals are evaluated.
        first_term_index: The `term_index` that is reported for the group's first term.
        include_field_dependent: Whether to include inner expressions that contain a field. Their
            zeros move with the solution, so each call must locate them again.
    """
    task, region = group.task, group.task.problem.region
    axes = set(map(make_symbol, region.axes))
    fitted = zip(task.problem.unknowns, parameters[task.network.size :].tolist(), strict=True)
    constants = {make_symbol(name): to_precise_float(value) for name, value in fitted}
    for term_index, term in enumerate(group.terms):
        term_region = term.condition_region
        if not term_region or term_region.is_paired or region.is_discrete(term_region):
            continue
        conditions = (condition.xreplace(constants) for condition in term_region.conditions)
        for expression in find_inner_expressions(conditions):
            symbols = expression.free_symbols
            if symbols <= axes:
                sample, weights = sample_near_zero(region, term_region, expression)
            elif include_field_dependent and symbols <= axes | set(task.problem.derivatives):
                function = _create_expression_evaluator(task, parameters, expression)
                sample, weights = sample_near_minimum(region, term_region, function)
            else:
                continue
            builder = CollocationBuilder(task, "features")
            sampler = builder.build_for_sample(term_region, sample, weights).sampler
            batch = sampler.sample_batch(torch.Generator())
            residuals = PDEResiduals([(group, [TermBatch(term_index, batch)])])
            contributions = residuals(parameters).view(-1, len(weights))
            # The residuals already include the other square root of the weights.
            contributions *= (term.weight * batch[-1]).sqrt()
            absolute_sum = float(contributions.abs().sum())
            net_sum = float(contributions.sum(1).abs().sum())
            yield UnresolvedFeature(
                mean_absolute_residual=absolute_sum,
                error_indicator=absolute_sum + NET_RESIDUAL_WEIGHT * net_sum,
                point=sample.points[int(contributions.abs().sum(0).argmax())].tolist(),
                term_index=first_term_index + term_index,
                batch=batch,
            )


def _create_expression_evaluator(
    task: Task, parameters: Tensor, expression: sympy.Expr
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from points, (n, axes), to `expression` of the fields at `parameters`."""
    jets, (rewritten,) = plan_jets(task.problem, [expression])
    evaluator = replace(task, compile=False).create_evaluator(jets)

    def evaluate_at(points: np.ndarray) -> np.ndarray:
        coordinates = parameters.new_tensor(points.T.copy())
        outputs = evaluator.forward(parameters, coordinates)[0].cpu().numpy()
        scope = {
            format_output_name(*index): outputs[index] for index in np.ndindex(outputs.shape[:2])
        }
        scope |= task.problem.split_coordinates(points)
        return evaluate_expression(rewritten, scope, len(points))

    return evaluate_at
