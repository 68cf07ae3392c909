"""Decides when to try the linearized refinement (the "polish"), and whether to accept it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from lossjump.core.control.actions import Action, Refinement, Terminate
from lossjump.core.control.controller import StepInfo
from lossjump.core.control.error_estimate import ErrorEstimate
from lossjump.core.termination import TerminationReason


@dataclass(frozen=True)
class RefinementScheduleOptions:
    """The thresholds for a *trial* during the run, and for the *final* refinement at its end.

    Attributes:
        max_trial_error: A trial needs an estimated error under this fraction of the spreads.
        max_final_error: The same for the final refinement.
        abort_error_ratio: A trial is aborted once it predicts this many times the tolerance.
        min_loss_reduction: A refinement that lowers the loss by less is rejected.
        max_error_growth: So is a final one that raises the estimated error by more. That happens
            where the equations amplify rounding, which only the damping had suppressed.
        retry_exponent: After a rejected trial, the loss must fall by its error ratio to this power.
        min_retry_reduction: The lower bound of that factor.
        max_retry_reduction: Its upper bound.
        recent_loss_count: The factor applies to the lowest of this many last losses.
    """

    max_trial_error: float = 0.01
    max_final_error: float = 0.1
    abort_error_ratio: float = 3
    min_loss_reduction: float = 4
    max_error_growth: float = 10
    retry_exponent: float = 1.5
    min_retry_reduction: float = 3
    max_retry_reduction: float = 300
    recent_loss_count: int = 3


@dataclass
class RefinementScheduleState:
    """The loss below which the next trial is made."""

    trial_loss: float = math.inf


@dataclass
class RefinementSchedule:
    """A refinement ends the run, so a trial is accepted only if it meets `tolerance`.

    `refine` takes the step's index and the error ratio at which to abort. It works on a copy.
    """

    tolerance: float
    refine: Callable[[int, float], Refinement]
    options: RefinementScheduleOptions = field(default_factory=RefinementScheduleOptions)
    state: RefinementScheduleState = field(default_factory=RefinementScheduleState)

    def update(self, info: StepInfo) -> list[Action]:
        """Refine a run that has stalled, or make a trial if one is due after the review `info`."""
        if info.termination == TerminationReason.STALLED:
            refinement = self.finalize(info.index, info.error)
        elif info.is_review_step and not info.termination:
            refinement = self._try_refinement(info)
        else:
            return []
        if refinement and refinement.error_ratio <= 1:
            return [refinement, Terminate(TerminationReason.CONVERGED)]
        return [refinement] if refinement else []

    def finalize(self, index: int, error: ErrorEstimate) -> Refinement | None:
        """Return an acceptable refinement of a run that ends at step `index` with `error`."""
        options, error_ratio = self.options, error.compute_error_ratio(self.tolerance)
        if error_ratio * self.tolerance > options.max_final_error:
            return None
        refinement = self.refine(index, math.inf)
        max_error_ratio = options.max_error_growth * error_ratio
        return refinement if self._is_acceptable(refinement, max_error_ratio) else None

    def _try_refinement(self, info: StepInfo) -> Refinement | None:
        options = self.options
        relative_error = info.error.compute_error_ratio(self.tolerance) * self.tolerance
        if info.losses[-1] >= self.state.trial_loss or relative_error > options.max_trial_error:
            return None
        refinement = self.refine(info.index, options.abort_error_ratio)
        if self._is_acceptable(refinement, max_error_ratio=1):
            return refinement
        reduction = refinement.predicted_error_ratio**options.retry_exponent
        reduction = min(max(reduction, options.min_retry_reduction), options.max_retry_reduction)
        self.state.trial_loss = min(info.losses[-options.recent_loss_count :]) / reduction
        return None

    def _is_acceptable(self, refinement: Refinement, max_error_ratio: float) -> bool:
        has_gained = refinement.loss_reduction >= self.options.min_loss_reduction
        return has_gained and refinement.error_ratio <= max_error_ratio
