"""The cases of solve.py, and the timer and error metric that all implementations share."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

BENCHMARK_DIRECTORY = Path(__file__).parent


class Case(NamedTuple):
    """A problem `file`, and the relative L2 error at which its run stops."""

    file: Path
    target_error: float


CASES = {
    "burgers": Case(BENCHMARK_DIRECTORY.parent / "config/problems/burgers.yaml", 1e-4),
    "heat": Case(BENCHMARK_DIRECTORY.parent / "config/problems/heat.yaml", 1e-6),
    "wave1d": Case(BENCHMARK_DIRECTORY / "two_modes.yaml", 1e-5),
}


class TimedRun:
    """Times one implementation on `case`, until the target error or `time_limit` seconds.

    The error is measured against the values `expected` at `points`. Scoring is not timed.

    Attributes:
        error: The smallest relative L2 error so far.
        seconds: The training time.
        startup_seconds: The time from construction to `start_training`.
        is_finished: Whether the target error or the time limit has been reached.
    """

    def __init__(
        self, case: str, time_limit: float, points: np.ndarray, expected: np.ndarray
    ) -> None:
        self.case, self._time_limit, self._points, self._expected = (
            case,
            time_limit,
            points,
            expected,
        )
        self.error, self.seconds, self.startup_seconds = math.inf, 0.0, 0.0
        self.is_finished = False
        self._interval_start = time.perf_counter()

    def start_training(self) -> None:
        """End the startup time, and start the training time."""
        self.startup_seconds = time.perf_counter() - self._interval_start
        self._interval_start = time.perf_counter()

    def score_model(
        self, predict: Callable[[np.ndarray], Any], seconds: float | None = None
    ) -> None:
        """Update the error from `predict`, which maps points (n, 2), as (x, t), to values (n, 1).

        A loop that also scores its model itself passes its total training time as `seconds`.
        """
        if seconds is None:
            seconds = self.seconds + time.perf_counter() - self._interval_start
        if seconds <= self._time_limit:
            values = np.asarray(predict(self._points)).reshape(self._expected.shape)
            error = np.linalg.norm(values - self._expected) / np.linalg.norm(self._expected)
            self.error = float(np.fmin(self.error, error))
        self.seconds = min(seconds, self._time_limit)
        self.is_finished = (
            self.error <= CASES[self.case].target_error or seconds >= self._time_limit
        )
        self._interval_start = time.perf_counter()
