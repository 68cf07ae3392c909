"""Ends a run that has converged or stalled."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from lossjump.core.control.actions import Action, Terminate
from lossjump.core.control.controller import NoState, StepInfo
from lossjump.core.control.error_estimate import REVIEW_INTERVAL
from lossjump.core.control.loss_history import compute_loss_reduction
from lossjump.core.termination import TerminationReason


@dataclass(frozen=True)
class StoppingOptions:
    """The thresholds besides the tolerance.

    Attributes:
        data_error_fraction: With estimated parameters, an error under this fraction of the data's
            standard error is small enough.
        max_fit_step: The estimates have converged once they move by at most this many standard
            errors.
        stalled_reduction: The run has stalled if its loss fell by less over `stalled_step_count`
            steps, and it cannot take more points.
        stalled_step_count: The length of that comparison.
    """

    data_error_fraction: float = 0.4
    max_fit_step: float = 0.2
    stalled_reduction: float = 1.15
    stalled_step_count: int = 6 * REVIEW_INTERVAL


@dataclass
class StoppingCriterion:
    """`tolerance` is the target error, as a fraction of each field's spread.

    `can_add_samples` returns whether a slow run can still take more points.
    """

    tolerance: float
    can_add_samples: Callable[[StepInfo], bool]
    options: StoppingOptions = field(default_factory=StoppingOptions)
    state: NoState = field(default_factory=NoState)

    def update(self, info: StepInfo) -> list[Action]:
        """Terminate if `info` is of a review that shows convergence or a stall."""
        if not info.is_review_step:
            return []
        options, fit = self.options, info.fit
        target_errors = self.tolerance * info.error.spreads
        max_errors = np.maximum(target_errors, options.data_error_fraction * fit.data_error)
        # For exact data, a standard error is smaller than any step that the solver can resolve.
        are_data_exact = 0 < fit.data_error <= target_errors.min()
        has_fit_converged = fit.step_length <= options.max_fit_step or are_data_exact
        if (info.error.errors <= max_errors).all() and has_fit_converged:
            return [Terminate(TerminationReason.CONVERGED)]
        reduction = compute_loss_reduction(info.losses, options.stalled_step_count)
        if reduction < options.stalled_reduction and not self.can_add_samples(info):
            return [Terminate(TerminationReason.STALLED)]
        return []
