"""Outlier detection: isolated large residuals, and a data logger's sentinel values."""

import numpy as np
from scipy.special import stdtrit

from lossjump.core.inference.field_observations import FieldObservations

FALSE_OUTLIER_RATE = 2e-3  # the probability of any outlier in a field with Gaussian noise
MIN_OUTLIER_DOF = 8  # residual degrees of freedom, below which nothing is an outlier

# A large residual is part of a pattern, and no outlier, if both of these are true. Of its 6 nearest
# neighbors, 3 exceed a third of it with the same sign, or 5 do with either sign. Of its 2 nearest,
# one exceeds a fifth of it.
NEIGHBOR_COUNT = 6
NEIGHBOR_RATIO = 1 / 3
MIN_SAME_SIGN_NEIGHBORS = 3
MIN_ANY_SIGN_NEIGHBORS = 5
ADJACENT_COUNT = 2
ADJACENT_RATIO = 1 / 5

# A sentinel value occurs at least this often. Its distance from all other values exceeds the
# inliers' range over SENTINEL_RANGE_DIVISOR, and SENTINEL_GAP_STEPS quantization steps.
MIN_SENTINEL_COUNT = 3
SENTINEL_RANGE_DIVISOR = 5
SENTINEL_GAP_STEPS = 3


def detect_outliers(
    observations: FieldObservations,
    residuals: np.ndarray,
    deviation: np.ndarray,
    min_residual: float,
    effective_dof: float,
) -> np.ndarray:
    """Return a mask, (m,), of the outliers among the m `observations`.

    A candidate's residual exceeds a Bonferroni-corrected quantile of Student's t. It is an outlier
    if its neighbors' residuals are not also large, or if its value is a sentinel such as -999.

    Args:
        observations: One field's observations.
        residuals: (m,). Data minus prediction.
        deviation: (m,). The noise's standard deviation.
        min_residual: The magnitude up to which a residual is never an outlier.
        effective_dof: The degrees of freedom that the fit used on these observations.
    """
    dof = len(observations) - effective_dof
    if dof < MIN_OUTLIER_DOF:
        return np.zeros(len(observations), bool)
    t_quantile = -stdtrit(dof, FALSE_OUTLIER_RATE / 2 / len(observations))
    threshold = np.maximum(t_quantile * deviation + observations.resolution, min_residual)
    outlier_mask = np.abs(residuals) > threshold
    candidates = np.flatnonzero(outlier_mask)
    if not len(candidates) or outlier_mask.all():
        return np.zeros(len(observations), bool)

    is_in_pattern = _detect_patterns(observations, residuals, candidates)
    is_sentinel = _detect_sentinels(observations, residuals, outlier_mask)
    outlier_mask[candidates] = ~is_in_pattern | is_sentinel
    return outlier_mask


def _detect_patterns(
    observations: FieldObservations, residuals: np.ndarray, candidates: np.ndarray
) -> np.ndarray:
    """Return, for each index in `candidates`, whether its neighbors' residuals are also large."""
    adjacent_ratios, ratios = (
        residuals[observations.find_neighbors(candidates, count)] / residuals[candidates, None]
        for count in (ADJACENT_COUNT, NEIGHBOR_COUNT)
    )
    has_same_sign = (ratios > NEIGHBOR_RATIO).sum(axis=1) >= MIN_SAME_SIGN_NEIGHBORS
    has_any_sign = (np.abs(ratios) > NEIGHBOR_RATIO).sum(axis=1) >= MIN_ANY_SIGN_NEIGHBORS
    return (has_same_sign | has_any_sign) & (np.abs(adjacent_ratios) > ADJACENT_RATIO).any(axis=1)


def _detect_sentinels(
    observations: FieldObservations, residuals: np.ndarray, candidate_mask: np.ndarray
) -> np.ndarray:
    """Return, for each candidate, whether its value repeats exactly and is far from all others.

    Such a value may fill a run of consecutive rows, which would otherwise count as a pattern.
    """
    inlier_values = observations.values[~candidate_mask]
    values, inverse, counts = np.unique(
        observations.values[candidate_mask], return_inverse=True, return_counts=True
    )
    predicted = (observations.values - residuals)[candidate_mask]
    levels = np.unique(np.concatenate([values, inlier_values, predicted]))
    gaps = np.diff(levels, prepend=-np.inf, append=np.inf)
    distances = np.minimum(gaps[:-1], gaps[1:])[np.searchsorted(levels, values)]
    min_distance = max(
        np.ptp(inlier_values) / SENTINEL_RANGE_DIVISOR, SENTINEL_GAP_STEPS * observations.resolution
    )
    return ((counts >= MIN_SENTINEL_COUNT) & (distances > min_distance))[inverse]
