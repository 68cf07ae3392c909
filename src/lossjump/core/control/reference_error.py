"""The network's true error, where a classical solver has already solved the problem."""

import math
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from lossjump.core.control.actions import Action, Terminate
from lossjump.core.control.controller import NoState, StepInfo
from lossjump.core.control.error_estimate import ErrorEstimator, ErrorEstimatorState
from lossjump.core.task import Task
from lossjump.core.termination import TerminationReason


class ReferenceErrorEstimator(ErrorEstimator):
    """Measures the model of `task` against a classical solution, starting from `parameters`.

    `reference`, (n, fields), is that solution at the monitor points, and `reference_errors` is its
    own RMS error. Both are in the network's units.
    """

    def __init__(
        self, task: Task, parameters: Tensor, reference: np.ndarray, reference_errors: np.ndarray
    ) -> None:
        super().__init__(task, parameters)
        self._reference, self.reference_errors = (
            parameters.new_tensor(reference.T),
            reference_errors,
        )
        gauge_fields = self._gauge_fields
        self._reference[gauge_fields] -= self._reference[gauge_fields].mean(1, keepdim=True)

    def update_estimate(
        self, parameters: Tensor, mean_residual: float, contraction_factor: float = 1.0
    ) -> None:
        """Store each field's error at `parameters`. The other arguments are not used."""
        fields = self._evaluate_fields(parameters)
        distances = (fields - self._reference).square().mean(1).sqrt().cpu().numpy()
        errors = np.hypot(distances, self.reference_errors)
        self.state = ErrorEstimatorState(fields, tuple(errors.tolist()), mean_residual=0.0)


@dataclass(frozen=True)
class ErrorTargetOptions:
    """The error at which a network is accurate enough for the data's noise.

    Attributes:
        fit_error_fraction: The target, as a fraction of the error that the noise causes in the fit:
            the standard error of the data's mean, times the root of the number of constants.
        max_error: It is at most this fraction of each field's spread.
        reference_error_ratio: It is at least this multiple of the classical solution's error.
    """

    fit_error_fraction: float = 0.7
    max_error: float = 1e-3
    reference_error_ratio: float = 2


@dataclass
class ErrorTarget:
    """Ends a run at the first step at which its true error is small enough.

    `reference_errors` are those of the classical solution, in the network's units, and
    `constant_count` is the number of fitted constants.
    """

    reference_errors: np.ndarray
    constant_count: int
    options: ErrorTargetOptions = field(default_factory=ErrorTargetOptions)
    state: NoState = field(default_factory=NoState)

    def update(self, info: StepInfo) -> list[Action]:
        """Terminate if each error in `info` meets its target."""
        options = self.options
        targets = np.minimum(
            options.fit_error_fraction * info.fit.data_error * math.sqrt(self.constant_count),
            options.max_error * info.error.spreads,
        )
        targets = np.maximum(targets, options.reference_error_ratio * self.reference_errors)
        is_met = (info.error.errors <= targets).all()
        return [Terminate(TerminationReason.CONVERGED)] if is_met else []
