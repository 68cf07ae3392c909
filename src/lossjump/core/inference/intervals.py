"""Confidence intervals of the constants: Student's t, or a skewed profile likelihood."""

import numpy as np
from scipy.special import stdtrit

from lossjump.core.inference.estimate import ParameterEstimate
from lossjump.core.inference.linearized_model import LinearizedForwardModel

CONFIDENCE_LEVEL = 0.95
# The profile is followed if the skew moves an end by more than this fraction of the half-width.
MIN_RELATIVE_SHIFT = 0.03
PROFILE_TOLERANCE = 0.02  # of the profile's signed root, relative to its target
MAX_PROFILE_POINTS = 12  # on each side
MAX_EXTRAPOLATION = 3.0  # of one profile point's distance over the last
ZERO_APPROACH = 0.1  # the fraction of the distance to zero that is left after a step toward it
MIN_RELATIVE_VALUE = 1e-2  # below which a constant may cross zero


def compute_interval(
    forward_model: LinearizedForwardModel,
    estimate: ParameterEstimate,
    covariance: np.ndarray,
    index: int,
    skew: float,
    residual_dof: float,
    bounds: np.ndarray,
) -> list[float | None]:
    """Return the ends of the interval of constant `index`, with None for an unbounded side.

    Args:
        forward_model: The fit, linearized at its optimum.
        estimate: The step from there.
        covariance: Of all its parameters.
        index: Of the constant.
        skew: The relative growth of its sensitivity over one standard error.
        residual_dof: The degrees of freedom of the noise's estimate; infinite if it is given.
        bounds: (2, k). The lower and upper bounds of all constants.
    """
    quantile = float(stdtrit(residual_dof, (1 + CONFIDENCE_LEVEL) / 2))
    error, ends = max(covariance[index, index], 0) ** 0.5, []
    for side, bound in zip((-1, 1), bounds[:, index], strict=True):
        growth = side * skew * quantile
        if abs(growth) / 2 <= MIN_RELATIVE_SHIFT:
            distance = quantile * error
        elif forward_model.minimize_chi_square:
            distance = _follow_profile(
                forward_model, estimate, covariance, index, side * quantile, bounds
            )
        else:  # The profile of a sensitivity that changes exponentially.
            distance = quantile * error * np.log1p(growth) / growth if growth > -1 else np.inf
        end = side * min(side * forward_model.parameters[index] + distance, side * bound)
        ends.append(float(end) if np.isfinite(end) else None)
    return ends


def _follow_profile(
    forward_model: LinearizedForwardModel,
    estimate: ParameterEstimate,
    covariance: np.ndarray,
    index: int,
    signed_quantile: float,
    bounds: np.ndarray,
) -> float:
    """Return how far constant `index` moves until the profile's signed root is `signed_quantile`.

    The search is a safeguarded secant method. The result is infinite if the profile levels off.
    """
    minimize, optimum = forward_model.minimize_chi_square, forward_model.parameters
    assert minimize
    side, error = np.sign(signed_quantile), covariance[index, index] ** 0.5
    # What widens the standard error, such as correlated noise, widens the profile as much.
    target = abs(signed_quantile) * error / np.linalg.norm(estimate.step.covariance_factor[index])
    min_cost = estimate.compute_objective(forward_model.predicted, optimum)
    max_distance = side * (bounds[int(side > 0), index] - optimum[index])
    zero_distance = -side * optimum[index]
    inner, inner_root, outer, outer_root = 0.0, 0.0, np.inf, np.inf
    distance, constants, tangent = (
        abs(signed_quantile) * error,
        optimum,
        covariance[index] / error**2,
    )
    for _ in range(MAX_PROFILE_POINTS):
        # Beyond zero, a rate or a size has another meaning, if it has any.
        if MIN_RELATIVE_VALUE * zero_distance < zero_distance - inner > 0:
            distance = min(distance, zero_distance - ZERO_APPROACH * (zero_distance - inner))
        distance = min(distance, max_distance)
        change = tangent * side * (distance - inner)
        # The other constants follow the last tangent, but keep at least half of their value.
        start = np.where(
            change * constants < -(constants**2) / 2, constants / 2, constants + change
        )
        start[index] = optimum[index] + side * distance
        point, cost = minimize(estimate.values, estimate.weights, start.clip(*bounds), index)
        root = max(cost - min_cost, 0) ** 0.5
        if abs(root - target) < PROFILE_TOLERANCE * target:
            return float(distance * target / root)
        if root > target:
            outer, outer_root = distance, root
        elif distance == max_distance:
            return np.inf
        else:
            tangent = side * (point - constants) / (distance - inner)
            slope = max(root - inner_root, 0) / (distance - inner)
            inner, inner_root, constants = distance, root, point
            distance += min((target - root) / (slope or 1e-300), MAX_EXTRAPOLATION * distance)
        if np.isfinite(outer):
            fraction = (target - inner_root) / (outer_root - inner_root)
            distance = inner + (outer - inner) * float(np.clip(fraction, 0.2, 0.8))
    return float(outer)
