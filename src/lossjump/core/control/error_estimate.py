"""An estimate of each field's error that needs no true solution.

At each *review*, the fields are evaluated at fixed monitor points. A field's error is estimated as
the larger of its change since the previous review and a multiple of the mean absolute residual.
The second catches a run that has stopped moving without solving the equations.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lossjump.core.pde.structure import find_gauge_fields
from lossjump.core.random_streams import derive_stream_seed
from lossjump.core.task import Task

REVIEW_INTERVAL = 10  # steps
MONITOR_POINT_COUNT = 2000
ERROR_PER_RESIDUAL = 0.2  # the error that a mean absolute residual of 1 stands for
MIN_SPREAD = 0.01  # in the network's units, so that a constant field has a tolerance too


@dataclass(frozen=True)
class ErrorEstimate:
    """The result of a review. Each array has an entry for each field, in the network's units.

    Attributes:
        errors: The estimated RMS error.
        spreads: The standard deviation, or `MIN_SPREAD` if that is larger.
        sizes: The RMS value, including the offset that the network's units remove.
        mean_residual: The mean absolute residual.
    """

    errors: np.ndarray
    spreads: np.ndarray
    sizes: np.ndarray
    mean_residual: float

    def compute_error_ratio(self, tolerance: float) -> float:
        """Return the largest error over its spread, as a multiple of `tolerance`."""
        return float((self.errors / self.spreads).max() / tolerance)

    def is_significant(self, errors: np.ndarray | float, fraction: float) -> np.ndarray:
        """Return whether `errors` exceed `fraction` of each spread, or of the largest size."""
        return errors > fraction * np.minimum(self.spreads, self.sizes.max())


@dataclass(frozen=True)
class ErrorEstimatorState:
    """The fields at the last review, (fields, n), their RMS change then, and the mean residual."""

    reference_fields: Tensor
    field_changes: tuple[float, ...]
    mean_residual: float = 1.0


class ErrorEstimator:
    """Reviews the model of `task`, starting from `parameters`.

    Attributes:
        task: May be replaced by one with another model.
        monitor_points: Shape (axes, n).
        estimate: Follows from `state`, and is recomputed only when that is assigned.
    """

    def __init__(self, task: Task, parameters: Tensor) -> None:
        self.task, gauge_fields = task, list(find_gauge_fields(task.problem))
        self._gauge_fields = parameters.new_tensor(gauge_fields, dtype=torch.long)
        rng = np.random.default_rng(derive_stream_seed(task.config.seed, "probes"))
        points = task.problem.sample_interior(MONITOR_POINT_COUNT, rng)
        self.monitor_points = parameters.new_tensor(points.T.copy())
        unknown_changes = (1.0,) * len(task.problem.fields)
        self.state = ErrorEstimatorState(self._evaluate_fields(parameters), unknown_changes)

    @property
    def state(self) -> ErrorEstimatorState:
        """What a resumed run needs."""
        return self._state

    @state.setter
    def state(self, state: ErrorEstimatorState) -> None:
        self._state, units = state, self.task.units.fields
        values = units.denormalize(state.reference_fields.T.cpu().numpy())
        self.estimate = ErrorEstimate(
            errors=np.maximum(state.field_changes, ERROR_PER_RESIDUAL * state.mean_residual),
            spreads=np.maximum(state.reference_fields.std(1).cpu().numpy(), MIN_SPREAD),
            sizes=np.sqrt(np.mean(values**2, axis=0)) / np.abs(units.scale),
            mean_residual=state.mean_residual,
        )

    def update_estimate(
        self, parameters: Tensor, mean_residual: float, contraction_factor: float = 1.0
    ) -> None:
        """Store `mean_residual`, and each field's RMS change times `contraction_factor`.

        The fields at `parameters` become the new reference.
        """
        fields = self._evaluate_fields(parameters)
        changes = contraction_factor * self._compute_distances(fields)
        self.state = ErrorEstimatorState(fields, tuple(changes.tolist()), mean_residual)

    def widen_estimate(self, parameters: Tensor) -> None:
        """Raise the changes to the distance from the fields at `parameters`, which fit as well."""
        distances = self._compute_distances(self._evaluate_fields(parameters)).tolist()
        changes = tuple(np.fmax(self.state.field_changes, distances).tolist())
        self.state = replace(self.state, field_changes=changes)

    def reset_reference(self, parameters: Tensor) -> None:
        """Make the fields at `parameters` the reference, after a change that was not a step."""
        self.state = replace(self.state, reference_fields=self._evaluate_fields(parameters))

    def _compute_distances(self, fields: Tensor) -> Tensor:
        return (fields - self.state.reference_fields).square().mean(1).sqrt()

    def _evaluate_fields(self, parameters: Tensor) -> Tensor:
        values = self.task.evaluate_fields(parameters, self.monitor_points)
        values[self._gauge_fields] -= values[self._gauge_fields].mean(1, keepdim=True)
        return values
