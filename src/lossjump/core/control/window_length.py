"""Accepts or rejects each attempt at a time window, and chooses the length of the next one."""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True)
class WindowLengthOptions:
    """The thresholds. An error is relative to the spreads, and a length to the time interval.

    Attributes:
        initial_length: The length of the first attempt.
        min_length: The run has stalled if it needs a shorter window.
        max_attempt_count: The run has stalled after this many attempts.
        max_error_ratio: A window is accepted with up to this many times its target error.
        max_accepted_error: No window is accepted with a larger error, unless it is short.
        short_length: A window up to this length adds little to the error over the whole interval.
        max_short_error: The bound for such a window. At a singular start, no length does better.
        error_order: The error is taken to grow with this power of the length.
        min_growth: The length's least multiplier after a window that needed no split.
        max_growth: Its largest multiplier.
        max_easy_step_count: A window that took more steps gets `min_growth`.
        split_factor: The length's divisor after a rejection.
        failure_split_factor: The divisor after a further rejection with an error over
            `max_accepted_error`.
        min_split_gain: If a split lowers the error by less, the length is not its cause.
        max_stretch: A window is lengthened by up to this fraction, to avoid a short last one.
    """

    initial_length: float = 0.25
    min_length: float = 1e-9
    max_attempt_count: int = 100
    max_error_ratio: float = 3
    max_accepted_error: float = 0.01
    short_length: float = 0.01
    max_short_error: float = 0.1
    error_order: float = 5
    min_growth: float = 1.2
    max_growth: float = 2
    max_easy_step_count: int = 40
    split_factor: float = 2
    failure_split_factor: float = 4
    min_split_gain: float = 2
    max_stretch: float = 0.2


@dataclass
class WindowLengthState:
    """The progress through the time interval, which runs from 0 to 1.

    Attributes:
        start: The end of the accepted windows.
        length: The proposed length of the next window, or 0 before the first attempt.
        attempt_count: The attempts so far.
        rejected_error: The error of the last attempt if that was split, or None.
        error_floor: The lowest error since a split last failed to lower it, or 0. It replaces
            a lower target error.
    """

    start: float = 0.0
    length: float = 0.0
    attempt_count: int = 0
    rejected_error: float | None = None
    error_floor: float = 0.0


@dataclass
class WindowLengthController:
    """The step size control of an adaptive integrator, applied to windows."""

    options: WindowLengthOptions = field(default_factory=WindowLengthOptions)
    state: WindowLengthState = field(default_factory=WindowLengthState)

    @property
    def is_complete(self) -> bool:
        """Whether the accepted windows cover the time interval."""
        return self.state.start == 1

    @property
    def has_stalled(self) -> bool:
        """Whether no further attempt is allowed."""
        options, state = self.options, self.state
        is_too_short = 0 < state.length < options.min_length
        return is_too_short or state.attempt_count >= options.max_attempt_count

    def propose_window(self) -> tuple[float, float]:
        """Return the start and the end of the next attempt."""
        start, length = self.state.start, self.state.length or self.options.initial_length
        count = math.ceil((1 - start) / length - self.options.max_stretch)
        return start, start + (1 - start) / count if count > 1 else 1.0

    def update(self, error: float, target_error: float, step_count: int) -> bool:
        """Return whether to accept the proposed window, and choose the next one.

        It reached the estimated `error` in `step_count` steps, and aimed at `target_error`.
        """
        options, state, (start, end) = self.options, self.state, self.propose_window()
        state.attempt_count += 1
        is_short = end - start <= options.short_length
        max_error = options.max_short_error if is_short else options.max_accepted_error
        rejected_error = math.inf if state.rejected_error is None else state.rejected_error
        is_split_useless = error > options.max_error_ratio * target_error and (
            rejected_error < min(options.min_split_gain * error, max_error)
        )
        if is_split_useless:
            state.error_floor = min(error, rejected_error)
        target_error = max(target_error, state.error_floor)
        is_accepted = error <= min(options.max_error_ratio * target_error, max_error)
        if is_split_useless:
            factor = options.split_factor
        elif is_accepted:
            factor = self._compute_growth(error / target_error, step_count)
        else:
            is_failure = state.rejected_error is not None and error > options.max_accepted_error
            factor = 1 / (options.failure_split_factor if is_failure else options.split_factor)
        state.length = factor * (end - start)
        state.rejected_error = None if is_accepted or is_split_useless else error
        if is_accepted:
            state.start, state.error_floor = end, min(state.error_floor, error)
        return is_accepted

    def _compute_growth(self, error_ratio: float, step_count: int) -> float:
        options = self.options
        if self.state.rejected_error is not None:
            return 1.0
        if step_count > options.max_easy_step_count:
            return options.min_growth
        growth = error_ratio ** (-1 / options.error_order) if error_ratio else math.inf
        return min(max(growth, options.min_growth), options.max_growth)
