"""The interface of a controller: one rule that acts between two steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from lossjump.core.control.actions import Action, FitStatus
from lossjump.core.control.error_estimate import ErrorEstimate
from lossjump.core.optimizers.levenberg_marquardt import LMStep
from lossjump.core.residuals.objective_settings import ObjectiveSettings
from lossjump.core.termination import TerminationReason


@dataclass(frozen=True)
class StepInfo:
    """The run after a step, and after the actions of the controllers before this one.

    Attributes:
        index: The step's number, counted from 0.
        step: The step, with its batches and linearization.
        parameters: The current parameters.
        losses: The validation loss of each step since the objective last changed.
        objective: The settings of the objective.
        error: The error estimate of the last review.
        fit: The result of the last iteration of parameter estimation.
        is_review_step: Whether this step updated `error`, and `losses` was not emptied since.
        termination: Why the run ends after this step, or None.
    """

    index: int
    step: LMStep
    parameters: Tensor
    losses: tuple[float, ...]
    objective: ObjectiveSettings
    error: ErrorEstimate
    fit: FitStatus
    is_review_step: bool
    termination: TerminationReason | None


@dataclass
class NoState:
    """The state of a controller that needs nothing but `StepInfo`."""


class Controller(Protocol):
    """`state` is a dataclass of numbers, tensors and tuples, which is saved with the run.

    No controller may depend on the stage's number of epochs: a longer run continues a shorter one.
    """

    state: Any

    def update(self, info: StepInfo) -> Sequence[Action]:
        """Update `state` from `info`, and return the actions for the solver to apply in order."""
