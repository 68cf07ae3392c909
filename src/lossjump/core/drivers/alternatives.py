"""Other solutions of a finished run's problem, in the form in which its findings store them.

An entry's `checkpoint` overrides keys of the run's checkpoint, and so gives a model of its own.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossjump.core.models.spline_model import convert_solution
from lossjump.core.splines.deflation import find_other_solutions, may_have_several_solutions
from lossjump.core.splines.solver import SplineSolver, supports_problem
from lossjump.core.splines.verification import sample_comparison_points
from lossjump.core.splines.window import Window
from lossjump.core.task import Task

_TOLERANCE, _MAX_WORK = 1e-5, 10.0  # of the solve at another minimum's constants


def create_alternative_checkpoint(task: Task, constants: Mapping[str, float]) -> dict | None:
    """Return the `checkpoint` of the solution of `task` for these values of its fitted `constants`.

    It is None if the spline solver does not apply, or fails.
    """
    problem = task.original_problem
    if not supports_problem(problem):
        return None
    solution = SplineSolver(problem, task.units).solve(_TOLERANCE, constants, max_work=_MAX_WORK)
    values = [constants[name] for name in problem.unknowns]
    return _create_checkpoint(task, solution.windows, values) if solution.is_complete else None


def find_other_steady_states(
    task: Task, parameters: Tensor, findings: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Return an entry for each other solution of `task`, if it is steady and has no data.

    `parameters` give the solution that `findings` describe. It must have converged or be zero.
    """
    problem, units = task.original_problem, task.units
    is_solved = findings.get("converged") or findings.get("zero_within")
    if not is_solved or len(task.data.measured) or not may_have_several_solutions(problem):
        return []

    def evaluate_solution(points: np.ndarray) -> np.ndarray:
        scaled_points = parameters.new_tensor(units.axes.normalize(points).T)
        values = task.evaluate_fields(parameters, scaled_points)
        return units.fields.denormalize(values.T.cpu().numpy())

    errors = np.array([findings["estimated_error"][n] * findings["rms"][n] for n in problem.fields])
    points, entries = sample_comparison_points(problem), []
    for solution in find_other_solutions(problem, units, evaluate_solution, errors):
        values = solution.window.evaluate(points)
        relative_errors = solution.errors / np.maximum(solution.sizes, solution.errors)
        columns = zip(values.T.tolist(), relative_errors.tolist(), strict=True)
        fields = {
            name: {"min": min(column), "max": max(column), "estimated_error": error}
            for name, (column, error) in zip(problem.fields, columns, strict=True)
        }
        checkpoint = _create_checkpoint(task, [solution.window], [])
        entries.append({"constants": {}, "fields": fields, "checkpoint": checkpoint})
    return entries


def _create_checkpoint(task: Task, windows: Sequence[Window], constants: list[float]) -> dict:
    """Return the keys that replace the model of `task` by `windows` and the fitted `constants`."""
    model, weights = convert_solution(windows, task.units)
    scaled_constants = torch.from_numpy(task.units.unknowns.normalize(np.array(constants)))
    parameters = torch.cat([weights, scaled_constants])
    return {"architecture": model.to_dict(), "weights": parameters, "findings": {}}
