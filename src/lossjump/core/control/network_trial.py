"""Ends the trial of a single network that is not converging, so that another method takes over."""

import math
from dataclasses import dataclass, field

from lossjump.core.control.actions import Action
from lossjump.core.control.controller import StepInfo


@dataclass(frozen=True)
class NetworkTrialOptions:
    """When the trial has failed. Errors are estimated ones, as fractions of the fields' spreads.

    Attributes:
        min_steps: The network gets at least this many steps.
        min_reduction: It then continues while each review divides its error by this.
        large_error: If the next method is costly, it also continues with an error under this.
        max_final_error: A network that has converged by its own estimate has still failed if an
            error that its residuals hide exceeds this, and 100 times the tolerance.
    """

    min_steps: int = 30
    min_reduction: float = 3.0
    large_error: float = 1e-2
    max_final_error: float = 1e-4


@dataclass
class NetworkTrialState:
    """The error at the last review, and whether the trial has failed."""

    error: float = math.inf
    has_failed: bool = False


@dataclass
class NetworkTrial:
    """Sets `state.has_failed`. `is_next_method_costly` selects the option `large_error`."""

    is_next_method_costly: bool
    options: NetworkTrialOptions = field(default_factory=NetworkTrialOptions)
    state: NetworkTrialState = field(default_factory=NetworkTrialState)

    def update(self, info: StepInfo) -> list[Action]:
        """Compare the error in `info` with that of the review before, if `info` is of a review."""
        if not info.is_review_step:
            return []
        options, error = self.options, info.error.compute_error_ratio(1.0)
        is_converging = error * options.min_reduction <= self.state.error
        is_tolerated = self.is_next_method_costly and error < options.large_error
        has_failed = info.index + 1 >= options.min_steps and not (is_converging or is_tolerated)
        self.state = NetworkTrialState(error, has_failed)
        return []
