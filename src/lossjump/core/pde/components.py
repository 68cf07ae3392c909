"""Finds connected components of an inequality that are too small for its surface's samples."""

import numpy as np
import sympy

from lossjump.core.pde.functions import least, make_symbol, most
from lossjump.core.pde.region import ConditionRegion, Region

MIN_SAMPLE_FRACTION = 2e-3  # of a surface's points, that each component must have
MAX_OPERAND_COUNT = 64
_START_COUNT, _ITERATION_COUNT = 48, 120  # of the search for local maxima
_INITIAL_STEP_SIZE, _STEP_GROWTH, _STEP_DECAY = 0.02, 1.5, 0.75
_DISTINCT_POINT_DECIMALS = 4  # of coordinates relative to the box
_PROPOSAL_COUNT = 4  # per start and iteration
_SAMPLE_COUNT = 8192
_DIRECTION_COUNT = 256
_RADII = 2.0 ** np.arange(-26, -2.5, 0.5)  # of the spheres that may enclose a component


def find_unsampled_component(
    region: Region, condition_region: ConditionRegion, sign: int = 1
) -> np.ndarray | None:
    """Return a point in an undersampled component of {`sign` * surface > 0}, or None.

    Each local maximum of the level set function lies in a component. The smallest sphere around
    it on which the function is nowhere positive encloses that component, and must contain
    `MIN_SAMPLE_FRACTION` of the points that `region` samples on the surface of `condition_region`.
    Lengths are relative to the box.
    """
    assert condition_region.surface is not None
    level_set, rng = sign * condition_region.surface, np.random.default_rng(0)
    samples = region.sample_points(condition_region, _SAMPLE_COUNT, rng).points
    for operand in _split_union(level_set):
        is_varying = np.array([operand.has(make_symbol(axis)) for axis in region.axes])
        if not is_varying.any():
            continue
        directions = rng.normal(size=(_DIRECTION_COUNT, len(region.axes))) * is_varying
        directions *= region.span / np.linalg.norm(directions, axis=1, keepdims=True)
        for center in _find_positive_maxima(region, operand, is_varying, rng):
            distances = np.linalg.norm((samples - center) / region.span * is_varying, axis=1)
            # A larger sphere contains enough points.
            radii = _RADII[np.quantile(distances, MIN_SAMPLE_FRACTION) > _RADII]
            spheres = (center + radii[:, None, None] * directions).reshape(-1, len(center))
            is_in_box = ((spheres > region.low) & (spheres < region.high)).all(axis=1)
            is_inside = is_in_box & (region.evaluate_at(level_set, spheres) > 0)
            is_enclosing = ~is_inside.reshape(-1, _DIRECTION_COUNT).any(axis=1)
            sphere_points = spheres.reshape(-1, _DIRECTION_COUNT, len(center))[is_enclosing]
            # A component within a cut has no surface in the region.
            if len(sphere_points) and region.contains(sphere_points[0]).any():
                return np.asarray(center)
    return None


def _split_union(level_set: sympy.Expr) -> list[sympy.Expr]:
    """Return functions whose maximum is `level_set`, so that none masks another's maxima."""
    operands = [level_set]
    if isinstance(level_set, most):
        operands = [operand for argument in level_set.args for operand in _split_union(argument)]
    elif isinstance(level_set, least):
        left, right = map(_split_union, level_set.args)
        operands = [least(first, second) for first in left for second in right]
    else:
        for term in sympy.Add.make_args(level_set):
            factor, function = term.as_coeff_Mul()
            if isinstance(function, most if factor > 0 else least):
                operands = [
                    level_set - term + operand
                    for argument in function.args
                    for operand in _split_union(factor * argument)
                ]
                break
    return operands if len(operands) <= MAX_OPERAND_COUNT else [level_set]


def _find_positive_maxima(
    region: Region, level_set: sympy.Expr, is_varying: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return distinct positive local maxima of `level_set`, by adaptive random search."""
    # A maximum that rounds onto a face would have its smallest spheres outside the open box.
    margin = region.compute_edge_margins()
    low, high = region.low + margin, region.high - margin
    points = rng.uniform(low, high, (_START_COUNT, len(low)))
    step_sizes, starts = np.full((_START_COUNT, 1), _INITIAL_STEP_SIZE), np.arange(_START_COUNT)
    for _ in range(_ITERATION_COUNT):
        steps = rng.normal(size=(_PROPOSAL_COUNT + 1, *points.shape)) * is_varying
        steps[0] = 0
        proposals = (points + step_sizes * region.span * steps).clip(low, high)
        values = region.evaluate_at(level_set, proposals.reshape(-1, len(low))).reshape(
            -1, _START_COUNT
        )
        best = np.nan_to_num(values, nan=-np.inf).argmax(axis=0)
        points = proposals[best, starts]
        step_sizes *= np.where(best > 0, _STEP_GROWTH, _STEP_DECAY)[:, None]
    points = points[region.evaluate_at(level_set, points) > 0]
    rounded = ((points - low) / region.span * is_varying).round(_DISTINCT_POINT_DECIMALS)
    return np.asarray(points[np.unique(rounded, axis=0, return_index=True)[1]])
