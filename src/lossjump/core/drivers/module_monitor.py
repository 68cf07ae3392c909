"""The errors of a user's module as the user calls it: in its own precision, inputs included."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lossjump.core.control.error_estimate import MIN_SPREAD
from lossjump.core.drivers.monitor import MetricsMonitor
from lossjump.core.observations import ObservationTable
from lossjump.core.pde.problem import PDE
from lossjump.core.task import Task

type Predictor = Callable[[np.ndarray], np.ndarray]  # points (n, axes) to values (n, fields)

BATCH_SIZE = 10_000
ROUNDING_POINT_COUNT = 2000
# A rounding error over this fraction of a field's standard deviation rules out convergence.
MAX_RELATIVE_ROUNDING = 1e-3


def find_input_dtype(module: nn.Module, problem: PDE) -> torch.dtype:
    """Return the widest real dtype among the tensors of `module` that it accepts as input.

    Each is tried on points of `problem`.
    """
    tensors = [*module.parameters(), *module.buffers()]
    dtypes = {t.dtype.to_real() for t in tensors if t.is_floating_point() or t.is_complex()}
    points = torch.from_numpy(problem.sample_interior(2, np.random.default_rng(0)))
    for dtype in sorted(dtypes, key=lambda candidate: -candidate.itemsize):
        with suppress(RuntimeError), torch.no_grad():
            module(points.to(tensors[0].device, dtype, copy=True))
            return dtype
    return torch.float64


def create_predictor(module: nn.Module, dtype: torch.dtype) -> Predictor:
    """Return `module` as a function of NumPy arrays, which rounds its input to `dtype`."""
    device = next(module.parameters()).device

    def predict(points: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            batches = torch.tensor(points, dtype=dtype, device=device).split(BATCH_SIZE)
            return torch.cat([module(batch) for batch in batches]).cpu().double().numpy()

    return predict


class ModuleMonitor(MetricsMonitor):
    """Takes a history row's errors from `predictor`, and its model loss from the weights."""

    def __init__(self, task: Task, predictor: Predictor) -> None:
        super().__init__(task)
        self._predictor = predictor

    def predict(self, parameters: Tensor, rows: ObservationTable) -> np.ndarray:
        """Return the predictor's values at the points of `rows`, ignoring `parameters`."""
        return self._predictor(rows.points) if len(rows) else np.empty(rows.values.shape)


def add_rounding_error(
    diagnostics: dict[str, Any],
    task: Task,
    weights: Tensor,
    predictor: Predictor,
    dtype: torch.dtype,
) -> dict[str, Any]:
    """Return `diagnostics` with the rounding error of the returned module included.

    Args:
        diagnostics: The solver's diagnostics of `weights`.
        task: The task that was trained.
        weights: The trained weights, in float64.
        predictor: The returned module.
        dtype: The dtype of its input, for the message.
    """
    if "estimated_error" not in diagnostics:
        return diagnostics
    problem, units = task.original_problem, task.units
    points = problem.sample_interior(ROUNDING_POINT_COUNT, np.random.default_rng(0))
    scaled = task.evaluate_fields(weights, weights.new_tensor(units.axes.normalize(points).T))
    double_values = units.fields.denormalize(scaled.T.cpu().numpy())
    errors = np.sqrt(np.mean((predictor(points) - double_values) ** 2, axis=0))
    errors = np.nan_to_num(errors, nan=math.inf, posinf=math.inf)
    standard_deviations = np.maximum(
        double_values.std(axis=0), MIN_SPREAD * np.abs(units.fields.scale)
    )
    # A field that vanishes has no magnitude to divide by.
    magnitudes = np.maximum(np.sqrt(np.mean(double_values**2, axis=0)), standard_deviations)
    estimates = dict(diagnostics["estimated_error"])
    for name, relative_error in zip(problem.fields, (errors / magnitudes).tolist(), strict=True):
        if estimates.get(name) is not None:
            estimates[name] = math.hypot(estimates[name], relative_error)
    diagnostics = diagnostics | {"estimated_error": estimates}
    index = int(np.argmax(errors / standard_deviations))
    tolerance = max(MAX_RELATIVE_ROUNDING, task.config.stage.tolerance)
    if errors[index] > tolerance * standard_deviations[index]:
        reason = (
            f"Rounding the module and its inputs to {dtype} changes {problem.fields[index]} by "
            f"{errors[index]:.2g} (root mean square). Pass module.double(), or choose origins for "
            "the axes and the fields near their values."
        )
        accuracy_warning = " ".join(filter(None, [diagnostics.get("doubt"), reason]))
        diagnostics |= {"converged": False, "doubt": accuracy_warning}
    return diagnostics
