"""Carries the uncertainty of a fit's estimates to the whole region."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossjump.core.models.bands import Bands, compute_null_thresholds
from lossjump.core.models.definitions import restore_definitions, serialize_definitions
from lossjump.core.models.outputs import OutputEvaluator
from lossjump.core.pde.structure import (
    find_coefficient_fields,
    find_gauge_fields,
    is_underdetermined,
)
from lossjump.core.task import Task

POINT_COUNT = 2000  # over which the variance is averaged


def propagate_uncertainty(
    task: Task,
    parameters: Tensor,
    directions: Tensor,
    statistics: Mapping[str, Any],
    solver_errors: np.ndarray,
) -> dict[str, Any]:
    """Return two findings of a fit, or none if nothing is estimated.

    bands               the fields of `Bands`
    domain_uncertainty  {field: {absolute, relative}}: its RMS standard error over the region

    Args:
        task: The fitted problem and its model.
        parameters: The model's parameter vector at the optimum.
        directions: Its derivative by each estimate in the user's units, (parameters, estimates).
        statistics: The result of `compute_fit_diagnostics`.
        solver_errors: Each field's estimated RMS error, in the network's units.
    """
    if not directions.shape[1]:
        return {}
    problem, estimates = task.original_problem, statistics["estimates"]
    definitions = restore_definitions(serialize_definitions(problem))
    outputs = OutputEvaluator(problem, definitions, task.network, task.units, parameters.double())
    points = problem.sample_interior(POINT_COUNT, np.random.default_rng(0))
    values = outputs.evaluate(points)
    sensitivity = outputs.differentiate(points, directions.double())
    gauge_fields = find_gauge_fields(problem)
    for field in gauge_fields:
        column = outputs.names.index(problem.fields[field])
        sensitivity[:, column] -= sensitivity[:, column].mean(axis=0)

    null_directions = _scale_null_directions(task, parameters, estimates["null_directions"])
    # Without enough conditions, the noise also enters the weights, and no estimate describes that.
    depends_on_data = is_underdetermined(problem)
    is_error_known = [
        not depends_on_data or field in find_coefficient_fields(problem)
        for field in range(len(problem.fields))
    ]
    covariance = torch.tensor(estimates["covariance"], dtype=torch.float64)
    if estimates["residual_dof"] < 1:  # the fit interpolates, so the noise is unknown
        covariance[:] = math.nan
    bands = Bands(
        directions=directions.double().cpu(),
        covariance=covariance,
        null_directions=torch.tensor(null_directions),
        null_thresholds=torch.tensor(compute_null_thresholds(values, sensitivity, null_directions)),
        field_errors=tuple(np.where(is_error_known, solver_errors, math.nan).tolist()),
        gauge_fields=gauge_fields,
        residual_dof=float(estimates["residual_dof"]),
    )
    variances = bands.compute_fit_variance(sensitivity).mean(axis=0)
    uncertainty = {}
    for name, is_known in zip(problem.fields, is_error_known, strict=True):
        column = outputs.names.index(name)
        error, rms = math.sqrt(variances[column]), math.sqrt(np.mean(values[:, column] ** 2))
        if not is_known:
            error = max(error, statistics["uncertainty"].get(name, {}).get("absolute", 0.0))
        uncertainty[name] = {"absolute": error, "relative": error / rms if rms else 0.0}
    return {"bands": dict(vars(bands)), "domain_uncertainty": uncertainty}


def _scale_null_directions(
    task: Task, parameters: Tensor, null_directions: list[list[float]]
) -> np.ndarray:
    """Return `null_directions`, (q, m), scaled so that each changes a constant by its own size."""
    directions, units = np.array(null_directions, float), task.units.unknowns
    constants = units.denormalize(parameters[task.network.size :].cpu().numpy())
    sizes = np.maximum(np.abs(constants), np.abs(units.scale))
    relative_changes = np.abs(directions[: len(sizes)]) / sizes[:, None]
    return np.asarray(directions / relative_changes.max(axis=0, initial=0))
