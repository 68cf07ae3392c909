"""The interface of a solver for a `ModuleProblem`."""

from typing import ClassVar, Protocol

from lossjump.core.termination import TerminationReason


class ModuleSolver(Protocol):
    """Trains a problem's module in place.

    Attributes:
        name: The verdict's `method`.
        log_interval: The number of steps between two rows of the history.
        may_stop_early: Whether a run can end before `max_steps`.
        max_steps: The most steps that it takes.
    """

    name: ClassVar[str]
    log_interval: ClassVar[int]
    may_stop_early: ClassVar[bool]
    max_steps: int

    def step(self, step_index: int) -> TerminationReason | None:
        """Take the step `step_index`, counted from 0, and return the reason if it was the last."""
