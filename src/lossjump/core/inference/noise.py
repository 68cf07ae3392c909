"""The standard deviation of each observation's noise, estimated from the residuals of a fit."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from lossjump.core.inference.field_observations import FieldObservations
from lossjump.core.inference.outliers import detect_outliers

RELATIVE_NOISE_FLOOR = 1e-4  # of a field's spread: simulated data are seldom more accurate
MIN_RELATIVE_DEVIATION = 1e-12  # of a field's spread: keeps the weights of exact data finite
MIN_RESIDUAL_DOF = 0.999  # 1, less rounding error
# The initial, robust scale: this quantile of |residuals|, over its value for unit Gaussian noise.
ROBUST_SCALE_QUANTILE = 0.7
GAUSSIAN_QUANTILE_VALUE = 1.036
# An outlier exceeds the sum of these multiples of the solver's error and of the noise floor.
OUTLIER_SOLVER_ERROR_FACTOR = 30
OUTLIER_NOISE_FLOOR_FACTOR = 10
POOLING_SIGNIFICANCE = 0.01  # at which the experiments get separate noise levels

# The number of observations from which the variance model is selected.
MIN_NOISE_SAMPLES = 20
MAX_NOISE_SAMPLES = 20_000
# The reduction in deviance from which the noise is taken to depend on the signal.
SIGNAL_DEPENDENCE_DEVIANCE = 12.0
# Separate levels for s sensors must reduce the deviance by s + PENALTY * (sqrt(s) + 1).
PER_SENSOR_PENALTY = 5
# A sensor's variance is shrunk to the sensors' median, with the weight of this many observations.
SENSOR_PRIOR_COUNT = 2
# This fraction of the residuals' smooth part is added to every variance. Where it dominates the
# noise, all observations then have equal weights.
SMOOTH_VARIANCE_FRACTION = 0.1
# The variance is proportional to offset + magnitude**exponent, for a signal magnitude in [0, 1].
# An entry is (index of the magnitude: 0 from zero, 1 from the signal's minimum; exponent; offset).
# The first entry is the constant variance.
VARIANCE_FUNCTIONS = [(0, 0, 0.0)] + [
    (magnitude_index, exponent, offset)
    for magnitude_index in (0, 1)
    for exponent in (1, 2)
    for offset in np.geomspace(1e-2**exponent / 4, 1, 12)
]


@dataclass(frozen=True)
class NoiseEstimate:
    """The noise of one field's m observations.

    Attributes:
        deviation: (m,). Standard deviations.
        inlier_mask: (m,). False for outliers.
        is_per_sensor: Whether each sensor has its own estimated level.
        is_signal_dependent: Whether the estimated noise grows with the signal.
        sum_of_squares: Of the inliers' residuals, if one estimated level describes them; else None.
        residual_dof: Its degrees of freedom.
        floor: The smallest standard deviation.
    """

    deviation: np.ndarray
    inlier_mask: np.ndarray
    is_per_sensor: bool = False
    is_signal_dependent: bool = False
    sum_of_squares: float | None = None
    residual_dof: float = 0.0
    floor: float = 0.0


class _VarianceFit(NamedTuple):
    """One of VARIANCE_FUNCTIONS, times a fitted level for each sensor."""

    deviance: float
    sensor_levels: np.ndarray
    is_per_sensor: bool
    magnitude_index: int
    exponent: int
    offset: float


def estimate_noise(
    observations: FieldObservations,
    residuals: np.ndarray,
    specified_noise: np.ndarray,
    solver_error: float,
    effective_dof: float,
    inlier_mask: np.ndarray | None,
) -> NoiseEstimate:
    """Return the noise and the outliers of one field.

    Args:
        observations: The field's m observations.
        residuals: (m,). Data minus prediction.
        specified_noise: (m,). The user's standard deviations; NaN where they are to be estimated.
        solver_error: The estimated RMS error of the prediction.
        effective_dof: The degrees of freedom that the fit used on these observations.
        inlier_mask: (m,). The observations that were fitted; None before the first fit.
    """
    spread = observations.spread
    floor = max(observations.resolution / 12**0.5, solver_error, MIN_RELATIVE_DEVIATION * spread)
    min_outlier_residual = (
        OUTLIER_SOLVER_ERROR_FACTOR * solver_error
        + OUTLIER_NOISE_FLOOR_FACTOR * RELATIVE_NOISE_FLOOR * spread
    )

    def find_inliers(deviation: np.ndarray) -> np.ndarray:
        return ~detect_outliers(
            observations, residuals, deviation, min_outlier_residual, effective_dof
        )

    if inlier_mask is None:
        scale = np.quantile(np.abs(residuals), ROBUST_SCALE_QUANTILE) / GAUSSIAN_QUANTILE_VALUE
        inlier_mask = find_inliers(np.full(len(residuals), max(scale, floor)))
    is_estimated = np.isnan(specified_noise)
    profile, unpenalized_profile, is_per_sensor, is_signal_dependent = _estimate_noise_profile(
        observations, residuals, inlier_mask & is_estimated, floor
    )
    residual_dof = inlier_mask.sum() - effective_dof
    is_uniform = is_estimated.all() and not (is_per_sensor or is_signal_dependent)
    sum_of_squares = float(np.sum(residuals[inlier_mask] ** 2)) if is_uniform else None
    pooling_terms = sum_of_squares, residual_dof, floor
    if residual_dof < MIN_RESIDUAL_DOF:  # The fit interpolates, so its residuals show no noise.
        deviation = np.where(is_estimated, spread, np.maximum(specified_noise, floor))
        return NoiseEstimate(deviation, inlier_mask, False, False, *pooling_terms)
    dof_correction = inlier_mask.sum() / residual_dof

    def scale_to_residuals(profile: np.ndarray, mask: np.ndarray) -> np.ndarray:
        squares = (residuals / profile)[inlier_mask & mask] ** 2
        return profile * np.sqrt(dof_correction * squares.sum() / max(len(squares), 1))

    deviation = np.maximum(
        np.where(is_estimated, scale_to_residuals(profile, is_estimated), specified_noise), floor
    )
    # A specified noise that is too small must not turn ordinary observations into outliers.
    empirical_deviation = np.where(
        is_estimated,
        scale_to_residuals(unpenalized_profile, is_estimated),
        scale_to_residuals(deviation, ~is_estimated),
    )
    new_inlier_mask = find_inliers(np.maximum(deviation, empirical_deviation))
    return NoiseEstimate(
        deviation, new_inlier_mask, is_per_sensor, is_signal_dependent, *pooling_terms
    )


def pool_noise(estimates: list[NoiseEstimate]) -> list[NoiseEstimate]:
    """Return `estimates` with one common level, unless Bartlett's test shows that they differ."""
    sums = np.array([each.sum_of_squares for each in estimates], float)
    dofs = np.maximum([each.residual_dof for each in estimates], 0)
    if len(estimates) < 2 or not sums.sum() > 0 or dofs.sum() < MIN_RESIDUAL_DOF:
        return estimates
    is_tested = (dofs >= MIN_RESIDUAL_DOF) & (sums > 0)
    if (dof := is_tested.sum() - 1) > 0:
        tested_sums, tested_dofs = sums[is_tested], dofs[is_tested]
        variance = tested_sums.sum() / tested_dofs.sum()
        statistic = tested_dofs @ np.log(variance * tested_dofs / tested_sums)
        correction = 1 + (np.sum(1 / tested_dofs) - 1 / tested_dofs.sum()) / (3 * dof)
        if chdtrc(dof, max(statistic, 0) / correction) < POOLING_SIGNIFICANCE:
            return estimates
    level = np.sqrt(sums.sum() / dofs.sum())
    return [
        replace(each, deviation=np.full(len(each.deviation), max(level, each.floor)))
        for each in estimates
    ]


def _estimate_noise_profile(
    observations: FieldObservations, residuals: np.ndarray, usable_mask: np.ndarray, floor: float
) -> tuple[np.ndarray, np.ndarray, bool, bool]:
    """Select a variance model from the differences between neighboring `residuals`.

    A smooth model error cancels in those differences. Only the observations in `usable_mask` are
    used, and `floor` is the smallest standard deviation.

    Returns:
        The standard deviations up to a factor, (m,); the same without the penalty on signal
        dependence; whether the first differs by sensor; and whether it depends on the signal.
    """
    uniform = np.ones(len(observations))
    indices = np.flatnonzero(usable_mask)
    if len(indices) < MIN_NOISE_SAMPLES:
        return uniform, uniform, False, False
    indices = indices[:: -(-len(indices) // MAX_NOISE_SAMPLES)]
    neighbors = observations.find_neighbors(indices, 1)[:, 0]
    indices, neighbors = indices[usable_mask[neighbors]], neighbors[usable_mask[neighbors]]
    if not len(indices):
        return uniform, uniform, False, False
    squares = (residuals[indices] - residuals[neighbors]) ** 2 / 2
    smooth_variance = max(np.mean(residuals[indices] ** 2) - 2 * squares.mean(), 0)
    squares += floor**2 + SMOOTH_VARIANCE_FRACTION * smooth_variance

    sensor_ids, sensor_count = observations.sensor[indices], observations.sensor[-1] + 1
    counts = np.bincount(sensor_ids, minlength=sensor_count)
    sensor_penalty = sensor_count + PER_SENSOR_PENALTY * sensor_count**0.5 + PER_SENSOR_PENALTY

    def fit_sensor_levels(variance: np.ndarray, is_per_sensor: bool) -> tuple[float, np.ndarray]:
        """Return the penalized deviance, and each sensor's multiplier of `variance`."""
        ratios = squares / variance
        levels = np.full(sensor_count, ratios.mean())
        if is_per_sensor:
            sums = np.bincount(sensor_ids, ratios, sensor_count)
            median_level = np.median(sums[counts > 0] / counts[counts > 0])
            levels = (sums + SENSOR_PRIOR_COUNT * median_level) / (counts + SENSOR_PRIOR_COUNT)
        fitted_variance = variance * levels[sensor_ids]
        # Consecutive differences have an observation in common, so three count as two.
        deviance = 2 / 3 * np.sum(squares / fitted_variance + np.log(fitted_variance))
        return deviance + is_per_sensor * sensor_penalty, levels

    signal = observations.values - residuals
    magnitudes = [
        magnitude / (magnitude[indices].max() or 1)
        for magnitude in (np.abs(signal), signal - signal.min())
    ]
    sampled_magnitudes = [magnitude[indices] for magnitude in magnitudes]
    fits = []
    for is_per_sensor in (False, True) if sensor_count > 1 else (False,):
        for index, exponent, offset in VARIANCE_FUNCTIONS:
            variance = offset + sampled_magnitudes[index] ** exponent
            deviance, levels = fit_sensor_levels(variance, is_per_sensor)
            fits.append(_VarianceFit(deviance, levels, is_per_sensor, index, exponent, offset))

    def evaluate_profile(fit: _VarianceFit) -> np.ndarray:
        variance = fit.offset + magnitudes[fit.magnitude_index] ** fit.exponent
        return np.sqrt(fit.sensor_levels[observations.sensor] * variance)

    best = min(fits, key=lambda fit: fit.deviance + SIGNAL_DEPENDENCE_DEVIANCE * bool(fit.exponent))
    unpenalized_profile = evaluate_profile(min(fits, key=lambda fit: fit.deviance))
    return evaluate_profile(best), unpenalized_profile, best.is_per_sensor, bool(best.exponent)
