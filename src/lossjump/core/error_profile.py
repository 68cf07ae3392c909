"""The estimated error of a solution, as a function of time."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ErrorProfile:
    """Each field's RMS error and RMS value in consecutive time intervals, in the user's units.

    A steady problem has one interval, from 0 to 1.

    Attributes:
        start_time: The start of the first interval.
        times: The end of each interval, (intervals,).
        errors: The RMS errors, (intervals, fields).
        sizes: The RMS values, (intervals, fields).
    """

    start_time: float
    times: np.ndarray
    errors: np.ndarray
    sizes: np.ndarray

    def compute_rms(self, values: np.ndarray) -> np.ndarray:
        """Return the RMS over time of `values`, (intervals, fields), as (fields,)."""
        durations = np.diff(self.times, prepend=self.start_time)
        return np.sqrt(np.average(values**2, axis=0, weights=durations))

    def find_valid_time(self, fraction: float, min_sizes: np.ndarray) -> float:
        """Return the time up to which no field's error exceeds `fraction` of its size.

        That size is the largest so far, and at least its median and its entry of `min_sizes`.
        """
        sizes = np.maximum(np.maximum.accumulate(self.sizes), np.median(self.sizes, axis=0))
        is_accurate = self.errors <= fraction * np.maximum(sizes, min_sizes)
        is_valid = np.logical_and.accumulate(is_accurate.all(axis=1))
        return float(self.times[is_valid].max(initial=self.start_time))
