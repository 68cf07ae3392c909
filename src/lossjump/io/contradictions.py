"""Finds Dirichlet values that contradict each other, a periodic axis, or the data."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from lossjump.core.observations import ObservationTable
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.region import ConditionRegion
from lossjump.core.pde.scales import ScaleEstimator, evaluate_dirichlet_values, remove_outliers

_POINTS_PER_REGION = 256
_MIN_SIGNIFICANT_DIGITS = 4

# A field's scale is the range of its Dirichlet values, with two lower bounds.
_MIN_RELATIVE_RANGE = 1e-10  # of the largest absolute value
_NEAR_ZERO = 1e-6  # if all values are below this, the bound is this times the estimated scale
# Tolerances relative to that scale. A slope is per length of the axis.
_VALUE_TOLERANCE, _SLOPE_TOLERANCE = 1e-3, 0.1
# The finite-difference step for a slope: a fraction of the axis, and at least so many ulps.
_RELATIVE_STEP, _MIN_STEP_ULPS = 1e-6, 1e4

# Distances of data from a face, as fractions of the axis's length.
_ON_FACE_DISTANCE, _NEAR_FACE_DISTANCE = 1e-4, 0.05
_MIN_DISTINCT_DISTANCES = 9  # to compare the nearest third of the rows with the farthest third
# The nearest rows conflict with a condition if their mean deviation from it exceeds both a
# fraction of the data's standard deviation (plus rounding) and a fraction of the farthest rows'.
_STD_FRACTION, _RELATIVE_ROUNDING_ERROR, _FAR_DEVIATION_FRACTION = 0.2, 1e-12, 0.6


def format_position(problem: PDE, point: np.ndarray) -> str:
    """Return `point`, of shape (axes,), as "x = ..., t = ...".

    A coordinate gets more digits the larger it is relative to its axis's length in `problem`.
    """
    extra_digits = np.log10(np.abs(point) / problem.region.span + 1).astype(int)
    return ", ".join(
        f"{axis} = {value:.{_MIN_SIGNIFICANT_DIGITS + count}g}"
        for axis, value, count in zip(problem.axes, point, extra_digits, strict=True)
    )


def find_condition_conflicts(problem: PDE) -> Iterator[str]:
    """Yield a warning for each conflict between the Dirichlet conditions of `problem`.

    Values are compared where two regions intersect, and between the ends of a periodic axis.
    """
    single_condition_regions = [
        replace(region, conditions=(condition,))
        for region in problem.condition_regions
        for condition in region.conditions
    ]
    for field in range(len(problem.fields)):
        values_by_region = {}
        for region in single_condition_regions:
            if region.conditions[0].has(problem.get_symbol(field)):
                points = _sample_region(problem, region)
                values = evaluate_dirichlet_values(problem, region, field, points)
                if np.isfinite(values).any():
                    values_by_region[region] = values[np.isfinite(values)]
        if not values_by_region:
            continue
        scale = _estimate_scale(problem, field, np.concatenate(list(values_by_region.values())))
        yield from _find_intersection_conflicts(problem, list(values_by_region), field, scale)
        for region in values_by_region:
            yield from _find_periodic_conflicts(problem, region, field, scale)


def find_data_conflicts(key: str, problem: PDE, rows: ObservationTable) -> Iterator[str]:
    """Yield a warning for each Dirichlet condition on a face of `problem` that `rows` contradict.

    Rows on a face should have its values, and rows near it should approach them. `key` names the
    rows in the warning: "data" or "reference".
    """
    for region in problem.condition_regions:
        if not region.face:
            continue
        axis, position = region.face
        distances = np.abs(rows.points[:, axis] - position) / problem.region.span[axis]
        near_indices = np.flatnonzero(distances < _NEAR_FACE_DISTANCE)
        near_indices = near_indices[np.argsort(distances[near_indices], kind="stable")]
        projected_points = _project_points(rows.points[near_indices], region.fixed_coordinates)
        for field, name in enumerate(problem.fields):
            values = rows.values[:, field]
            prescribed = _evaluate_prescribed_values(problem, region, field, projected_points)
            deviations = np.abs(values[near_indices] - prescribed)
            is_finite = np.isfinite(deviations)
            near_distances, deviations = distances[near_indices[is_finite]], deviations[is_finite]
            if (is_on_face := near_distances < _ON_FACE_DISTANCE).any():
                nearest = farthest = deviations[is_on_face]
            elif len(np.unique(near_distances)) >= _MIN_DISTINCT_DISTANCES:
                third = len(deviations) // 3
                nearest, farthest = deviations[:third], deviations[-third:]
            else:
                continue
            data_std = remove_outliers(values[np.isfinite(values)]).std()
            tolerance = max(
                _STD_FRACTION * data_std + _RELATIVE_ROUNDING_ERROR * _compute_max_abs(values),
                _FAR_DEVIATION_FRACTION * farthest.mean(),
            )
            if (deviation := remove_outliers(nearest).mean()) > tolerance:
                detail = f"{len(nearest):,} nearest rows are off by {deviation:.3g} on average"
                if len(nearest) == 1:
                    detail = f"one row there is off by {deviation:.3g}, which may be its noise"
                yield (
                    f"the condition on {name} at {region.label} contradicts the {key}: "
                    f"the {detail}."
                )


def _estimate_scale(problem: PDE, field: int, values: np.ndarray) -> float:
    """Return the scale for differences between the Dirichlet `values` of `field`."""
    max_abs = _compute_max_abs(values)
    scale = max(np.ptp(values), _MIN_RELATIVE_RANGE * max_abs)
    # The values may all be rounding errors, as those of sin(pi*x) at its zeros are.
    if 0 < max_abs < _NEAR_ZERO:
        no_rows = ObservationTable(
            np.empty((0, len(problem.axes))), np.empty((0, len(problem.fields)))
        )
        scale = max(scale, _NEAR_ZERO * ScaleEstimator(problem, no_rows).scale[field])
    return scale


def _find_intersection_conflicts(
    problem: PDE, regions: list[ConditionRegion], field: int, scale: float
) -> Iterator[str]:
    """Compare the values of `field` where `regions`, each with one condition, intersect."""
    # The first condition on each geometric region represents it. Its other conditions are
    # compared with that one only.
    representatives = {replace(region, conditions=()): region for region in reversed(regions)}
    same_region_pairs = [
        (representatives[replace(region, conditions=())], region) for region in regions
    ]
    for first, second in (*combinations(reversed(representatives.values()), 2), *same_region_pairs):
        if second.surface is not None:
            first, second = second, first
        if not _can_project(problem, first, second):
            continue
        points = _project_points(_sample_region(problem, first), second.fixed_coordinates)
        first_values, second_values = (
            _evaluate_prescribed_values(problem, region, field, points)
            for region in (first, second)
        )
        differences = first_values - second_values
        if _compute_max_abs(differences) > _VALUE_TOLERANCE * scale:
            index = np.nan_to_num(np.abs(differences)).argmax()
            yield (
                f"the conditions at {first.label} and at {second.label} contradict each other: "
                f"they give {problem.fields[field]} = {first_values[index]:.6g} and "
                f"{second_values[index]:.6g} at {format_position(problem, points[index])}."
            )


def _can_project(problem: PDE, source: ConditionRegion, target: ConditionRegion) -> bool:
    """Return whether points of `source`, projected onto `target`, sample their intersection."""
    source_coordinates = dict(source.fixed_coordinates)
    are_disjoint = any(
        source_coordinates.get(axis, position) != position
        for axis, position in target.fixed_coordinates
    )
    if are_disjoint or target.surface is not None:
        return False
    return source.surface is None or problem.is_initial(target)


def _find_periodic_conflicts(
    problem: PDE, region: ConditionRegion, field: int, scale: float
) -> Iterator[str]:
    """Compare the value and the slope of `field` on `region` between the ends of periodic axes."""
    if not region.fixed_coordinates:
        return
    name, points = problem.fields[field], _sample_region(problem, region)
    for axis in set(problem.periodic) - dict(region.fixed_coordinates).keys():
        low, high = problem.low[axis], problem.high[axis]
        step = max(_RELATIVE_STEP * (high - low), _MIN_STEP_ULPS * np.spacing(abs(high)))
        at_low, near_low, near_high, at_high = (
            _evaluate_prescribed_values(
                problem, region, field, _project_points(points, ((axis, position),))
            )
            for position in (low, low + step, high - step, high)
        )
        slope_jump = (
            _compute_max_abs((near_low - at_low) - (at_high - near_high)) * (high - low) / step
        )
        needs_smoothness = problem.get_derivative_order(field, axis) > 1
        if _compute_max_abs(at_low - at_high) > _VALUE_TOLERANCE * scale:
            yield (
                f"the condition on {name} at {region.label} contradicts periodic "
                f"{problem.axes[axis]}: it differs between the two ends."
            )
        elif needs_smoothness and slope_jump > _SLOPE_TOLERANCE * scale:
            yield (
                f"the condition on {name} at {region.label} has a kink where the ends of "
                f"periodic {problem.axes[axis]} meet, which a smooth network can only round off."
            )


def _sample_region(problem: PDE, region: ConditionRegion) -> np.ndarray:
    return problem.region.sample_points(region, _POINTS_PER_REGION, np.random.default_rng(0)).points


def _project_points(
    points: np.ndarray, fixed_coordinates: tuple[tuple[int, float], ...]
) -> np.ndarray:
    """Return a copy of `points`, with each (axis, position) of `fixed_coordinates` assigned."""
    points = points.copy()
    for axis, position in fixed_coordinates:
        points[:, axis] = position
    return points


def _evaluate_prescribed_values(
    problem: PDE, region: ConditionRegion, field: int, points: np.ndarray
) -> np.ndarray:
    """Return the Dirichlet values of `field` on `region` at `points`.

    They are NaN in a cut, and where an inequality of `region` is false.
    """
    is_inside = problem.contains(points)
    if region.subset_level_set is not None:
        is_inside &= problem.region.evaluate_at(region.subset_level_set, points) > 0
    return np.where(is_inside, evaluate_dirichlet_values(problem, region, field, points), np.nan)


def _compute_max_abs(values: np.ndarray) -> float:
    """Return the largest finite absolute value in `values`, or 0 if there is none."""
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))
