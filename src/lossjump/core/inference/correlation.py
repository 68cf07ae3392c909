"""Noise that is correlated in time: white noise plus an Ornstein-Uhlenbeck (OU) process per sensor.

The noise has unit variance, and two observations of one sensor that are dt apart have the
covariance correlated_fraction * exp(-|dt| / correlation_time).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import cholesky_banded
from scipy.linalg.lapack import dtbtrs

CORRELATED_FRACTIONS = (0.03, 0.08, 0.18, 0.33, 0.5, 0.67, 0.82, 0.92, 0.98, 0.998, 1.0)
CHOLESKY_JITTER = 1e-9
# With fewer positive time gaps than this, white noise is the only candidate.
MIN_TIME_GAP_COUNT = 16
# The grid of correlation times: its upper end in record durations, its step in log(time), its size.
MAX_CORRELATION_DURATIONS = 6
CORRELATION_TIME_LOG_STEP = 0.45
MAX_CORRELATION_TIME_COUNT = 18


@dataclass(frozen=True)
class OUNoiseModel:
    """The covariance C of m observations, with operations on it that cost O(m).

    Attributes:
        time_gaps: (m,). The time since the previous observation; infinite at a record's start.
        correlation_time: The time constant of the OU process.
        correlated_fraction: Its fraction of the variance. At 0 the noise is white.
    """

    time_gaps: np.ndarray
    correlation_time: float = 0.0
    correlated_fraction: float = 0.0

    @cached_property
    def _factors(self) -> tuple[np.ndarray, np.ndarray]:
        """Lower bidiagonal B and L, in LAPACK's band storage, with B C B' = L L'."""
        autocorrelation = np.exp(-self.time_gaps / self.correlation_time)
        subdiagonal = np.append(-autocorrelation[1:], 0)
        diagonal = 1 + autocorrelation**2 * (1 - 2 * self.correlated_fraction) + CHOLESKY_JITTER
        lower = cholesky_banded(
            [diagonal, (1 - self.correlated_fraction) * subdiagonal], lower=True
        )
        return np.stack([np.ones(len(subdiagonal)), subdiagonal]), lower

    @property
    def log_determinant(self) -> float:
        """log det C."""
        return 2 * float(np.log(self._factors[1][0]).sum()) if self.correlated_fraction else 0.0

    def whiten_columns(self, columns: np.ndarray) -> np.ndarray:
        """Return W @ `columns`, (m, any), where W'W is the inverse of C."""
        if not self.correlated_fraction or not columns.size:
            return columns

        difference, lower = self._factors
        innovations = columns.copy(order="F")
        innovations[1:] += difference[1, :-1, None] * columns[:-1]
        return dtbtrs(lower, innovations, uplo="L", overwrite_b=True)[0]

    def project_covariance(self, columns: np.ndarray) -> np.ndarray:
        """Return X' C X, where X is `columns`, (m, any)."""
        if self.correlated_fraction and columns.size:
            difference, lower = self._factors
            filtered = dtbtrs(difference, columns, uplo="L", trans="T")[0]
            columns = lower[0, :, None] * filtered
            columns[:-1] += lower[1, :-1, None] * filtered[1:]
        return columns.T @ columns


def list_candidate_noise_models(
    time_gaps: np.ndarray, duration: float
) -> list[tuple[float, float]]:
    """Return a grid of (correlation_time, correlated_fraction), with white noise first.

    Correlation times run from half the median of `time_gaps` to a multiple of `duration`, the
    length of the longest record.
    """
    positive_gaps = time_gaps[np.isfinite(time_gaps) & (time_gaps > 0)]
    if len(positive_gaps) < MIN_TIME_GAP_COUNT:
        return [(0.0, 0.0)]
    min_time, max_time = np.median(positive_gaps) / 2, MAX_CORRELATION_DURATIONS * duration
    time_count = min(
        int(np.log(max_time / min_time) / CORRELATION_TIME_LOG_STEP), MAX_CORRELATION_TIME_COUNT
    )
    return [(0.0, 0.0)] + [
        (float(correlation_time), fraction)
        for correlation_time in np.geomspace(min_time, max_time, time_count)
        for fraction in CORRELATED_FRACTIONS
    ]
