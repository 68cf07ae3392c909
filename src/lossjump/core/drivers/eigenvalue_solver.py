"""The eigenvalue solver as an optimizer of the training loop, and the findings of its runs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossjump.core.models.spline_model import convert_solution
from lossjump.core.optimizers.optimizer import Optimizer
from lossjump.core.pde.structure import is_eigenproblem
from lossjump.core.splines.eigenvalues import EigenvalueResult, solve_eigenproblem
from lossjump.core.task import Task
from lossjump.core.termination import TerminationReason

_DEFAULT_TOLERANCE = 1e-6  # for a stage that has none
_ACCEPTABLE_ERROR = 1e-3  # a run with smaller relative errors has converged
_MAX_ZERO_SIZE = 1e-6  # of a field that is zero, to the largest field, in their scales

_NO_SOLUTION = (
    "No solution other than zero was found. Check that a condition such as u = 1 at a point fixes "
    "the amplitude, and that the guess and its bounds allow a real value."
)
_UNCONFIRMED = (
    "A coarse mesh has a mode near {:.2g}, but it does not converge as the mesh is refined. A "
    "re-entrant corner can cause that."
)
_UNDETERMINED = "The extra conditions hold for other values of the fitted constants too."
_UNKNOWN_AMPLITUDE = (
    "The solution's amplitude is uncertain. Fix it at a point where the solution is not small."
)
_INACCURATE = "The solution still changes when its mesh is refined."


def is_eigenvalue_task(task: Task) -> bool:
    """Return whether extra conditions, and no data, determine the fitted constants of `task`."""
    return not len(task.data.measured) and is_eigenproblem(task.original_problem)


class EigenvalueSolver(Optimizer):
    """Solves `task` for its fields and constants in one step, which replaces `parameters`.

    `saved` is a `state_dict()`, or empty.

    Attributes:
        findings: As `compute_diagnostics` describes them. They are empty before the step.
    """

    def __init__(self, task: Task, parameters: Tensor, saved: Mapping[str, Any]) -> None:
        super().__init__(task, parameters)
        self.findings: dict[str, Any] = saved.get("findings", {})

    def step(self, epoch: int) -> TerminationReason | None:
        """Solve the problem, or return the outcome if that is done. `epoch` is not used."""
        if self.findings:
            is_converged = self.findings["converged"]
            return TerminationReason.CONVERGED if is_converged else TerminationReason.STALLED
        task, tolerance = self.task, self.task.config.stage.tolerance or _DEFAULT_TOLERANCE
        result = solve_eigenproblem(task.original_problem, task.units, tolerance)
        self.findings = _summarize_result(task, result)
        if pair := result.pair:
            model, weights = convert_solution([pair.window], task.units)
            constants = torch.from_numpy(task.units.unknowns.normalize(pair.constants))
            self.task = replace(task, network=model)
            self.parameters = torch.cat([weights, constants]).to(self.parameters)
        return None

    def state_dict(self) -> dict[str, Any]:
        """Return the findings, which are plain values."""
        return {"findings": self.findings}


def _summarize_result(task: Task, result: EigenvalueResult) -> dict[str, Any]:
    """Return the findings of `result`, which solves the problem of `task`."""
    problem, pair = task.original_problem, result.pair
    shared_entries = {
        "source": "conditions",
        "skipped_values": list(result.skipped_values),
        "is_nearest": result.is_resolved,
    }
    constants: dict[str, Any] = {name: dict(shared_entries) for name in problem.unknowns}
    findings = {"method": "splines", "converged": False, "constants": constants}
    if result.unconfirmed_value is not None:
        return findings | {"doubt": _UNCONFIRMED.format(result.unconfirmed_value)}
    if not pair:
        return findings | {"doubt": _NO_SOLUTION}
    for name, value, error in zip(
        problem.unknowns, pair.constants.tolist(), pair.constant_errors.tolist(), strict=True
    ):
        if np.isfinite(error):
            interval = [value - error, value + error]
            constants[name] |= {"value": value, "standard_error": error, "interval": interval}
            constants[name]["determined"] = True
    magnitudes = np.maximum(np.abs(pair.constants), task.units.unknowns.scale)
    relative_sizes = pair.sizes / np.abs(task.units.fields.scale)
    is_zero = relative_sizes < _MAX_ZERO_SIZE * relative_sizes.max()
    relative_errors = pair.errors / np.maximum(pair.sizes, pair.errors)
    doubt = None
    if not np.isfinite(pair.constant_errors).all():
        doubt = _UNDETERMINED
    elif pair.amplitude_error > max(_ACCEPTABLE_ERROR, relative_errors[~is_zero].max() / 2):
        doubt = _UNKNOWN_AMPLITUDE
    elif max(*pair.constant_errors / magnitudes, *relative_errors[~is_zero]) > _ACCEPTABLE_ERROR:
        doubt = _INACCURATE
    bounds = (pair.sizes + pair.errors).tolist()
    return findings | {
        "converged": not doubt,
        "doubt": doubt,
        "estimated_error": dict(zip(problem.fields, relative_errors.tolist(), strict=True)),
        "rms": dict(zip(problem.fields, pair.sizes.tolist(), strict=True)),
        "zero_within": {problem.fields[index]: bounds[index] for index in np.flatnonzero(is_zero)},
    }
