"""Finds the zero set of a function by scanning random lines parallel to the axes."""

from collections.abc import Callable, Sequence

import numpy as np

type Function = Callable[[np.ndarray], np.ndarray]  # (point_count, axis_count) -> (point_count,)

# Lines in total, and steps per line. The first pass finds the surface's bounding box, and the
# second samples the surface within that box.
_SEARCH_LINE_COUNT, _SEARCH_STEP_COUNT = 1024, 384
_SAMPLE_LINE_COUNT, _MIN_SAMPLE_STEP_COUNT = 6144, 96
_SINGLE_LINE_STEP_COUNT = 2**16  # for a function of one axis
# The padding of that bounding box, relative to its own size and to the whole box.
_SURFACE_PADDING, _BOX_PADDING = 0.1, 0.02
_CHUNK_SIZE = 2**15  # points per call of the function
_MAX_CROSSING_COUNT = 2**16  # per scan; lines are dropped in proportion to any excess
_BISECTION_STEP_COUNT = 48


def find_zero_crossings(
    function: Function,
    low: np.ndarray,
    high: np.ndarray,
    axes: Sequence[int],
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the points at which `function` changes sign on random lines through a box.

    Args:
        function: The level set function.
        low: The box's lower corner.
        high: The box's upper corner.
        axes: The indices of the axes on which `function` depends. Lines run along these.
        rng: The source of the lines' positions.

    Returns:
        The points, (point_count, axis_count), and the line density of each axis: the number of
        lines along it per cross-section of the whole box.
    """
    density = np.zeros(len(low))
    if not axes:
        return np.empty((0, len(low))), density
    if len(axes) == 1:
        # The zeros are the same on every line.
        axis = axes[0]
        zeros = _scan_lines(function, low, high, axis, 1, _SINGLE_LINE_STEP_COUNT, rng)[:, axis]
        line_count = -(-_SAMPLE_LINE_COUNT // max(1, len(zeros)))
        points = rng.uniform(low, high, (line_count * len(zeros), len(low)))
        points[:, axis], density[axis] = np.tile(zeros, line_count), line_count
        return points, density

    line_count = _SEARCH_LINE_COUNT // len(axes)
    points = np.concatenate(
        [
            _scan_lines(function, low, high, axis, line_count, _SEARCH_STEP_COUNT, rng)
            for axis in axes
        ]
    )
    if not len(points):
        return points, density
    margin = _SURFACE_PADDING * np.ptp(points, axis=0) + _BOX_PADDING * (high - low)
    inner_low, inner_high = low.copy(), high.copy()
    inner_low[axes] = np.maximum(low, points.min(axis=0) - margin)[axes]
    inner_high[axes] = np.minimum(high, points.max(axis=0) + margin)[axes]
    fractions = (inner_high - inner_low) / (high - low)
    # Every axis gets the same line density and the same step length.
    total_cross_section = (fractions.prod() / fractions[axes]).sum()
    density[axes] = _SAMPLE_LINE_COUNT * min(len(axes) - 1, 2) / total_cross_section
    crossings = []
    for axis in axes:
        line_count = max(1, round(density[axis] * fractions.prod() / fractions[axis]))
        step_count = max(_MIN_SAMPLE_STEP_COUNT, int(_SEARCH_STEP_COUNT * fractions[axis]))
        crossings.append(
            _scan_lines(function, inner_low, inner_high, axis, line_count, step_count, rng)
        )
    return np.concatenate(crossings), density


def _scan_lines(
    function: Function,
    low: np.ndarray,
    high: np.ndarray,
    axis: int,
    line_count: int,
    step_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the sign changes of `function` on random lines along `axis`, refined by bisection."""
    points = np.asfortranarray(rng.uniform(low, high, (line_count, len(low))))
    nodes = np.linspace(low[axis], high[axis], step_count + 1)
    is_positive = np.empty((step_count + 1, line_count), dtype=bool)
    chunk_count = 1 + line_count * step_count // _CHUNK_SIZE
    for chunk in np.array_split(np.arange(step_count + 1), chunk_count):
        coordinates = np.tile(points.T, len(chunk))
        coordinates[axis] = nodes[chunk].repeat(line_count)
        is_positive[chunk] = function(coordinates.T).reshape(len(chunk), line_count) > 0
    steps, lines = np.nonzero(is_positive[1:] != is_positive[:-1])
    if len(lines) > _MAX_CROSSING_COUNT:
        is_retained = lines < line_count * _MAX_CROSSING_COUNT / len(lines)
        steps, lines = steps[is_retained], lines[is_retained]
    points, is_left_positive = np.asfortranarray(points[lines]), is_positive[steps, lines]
    left, right = nodes[steps], nodes[steps + 1]
    for _ in range(_BISECTION_STEP_COUNT):
        points[:, axis] = (left + right) / 2
        has_left_sign = (function(points) > 0) == is_left_positive
        left = np.where(has_left_sign, points[:, axis], left)
        right = np.where(has_left_sign, right, points[:, axis])
    # Take the bracket's nonpositive end, which for an excluded region is on the retained side.
    points[:, axis] = np.where(is_left_positive, right, left)
    return points
