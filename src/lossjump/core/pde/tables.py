"""Interpolation of tabulated inputs, as functions that expressions can contain."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, ClassVar

import numpy as np
import sympy

from lossjump.core.pde.functions import ElementaryFunction, to_precise_float
from lossjump.errors import InputError

# Maps points in the unit cube, and the axis of a first derivative or None, to values.
type Interpolant = Callable[[np.ndarray, int | None], np.ndarray]

_PEAK_WIDTH = 2e-3  # relative to a table's range; uniform points resolve wider peaks
_MAX_PEAK_COUNT = 32
_BACKGROUND_POINT_COUNT = 1000
_NOISE_QUANTILE = 0.9  # of the prominence at random points
# A peak's prominence exceeds the sum of these multiples of the interquartile range, the noise level
# and the largest magnitude.
_SPREAD_FACTOR, _NOISE_FACTOR, _ROUNDING_TOLERANCE = 0.05, 5, 1e-9
_MIN_AXIS_PROMINENCE = 0.1  # relative to the peak's largest, for an axis to count as narrow
_COLLINEARITY_TOLERANCE = 1e-6


class TableFunction(ElementaryFunction):
    """A table, or its first derivative, as a function of its axes. Only NumPy can evaluate it."""

    # Returns each narrow peak's center and axis weights: 1 / range if narrow along it, else 0.
    find_peaks: ClassVar[Callable[[], list[tuple[np.ndarray, np.ndarray]]]]
    # The `points` and `values` that `build_table_function` was given. Derivatives share the tuple.
    rows: ClassVar[tuple[np.ndarray, np.ndarray]]
    derivative_axis: ClassVar[int | None]
    interpolant: ClassVar[Callable[..., np.ndarray]]

    def build_peak_distances(self) -> list[sympy.Expr]:
        """Return the weighted squared distance from each of the table's narrow peaks."""
        return [
            sympy.Add(
                *(
                    (to_precise_float(weight) * (arg - to_precise_float(position))) ** 2
                    for arg, position, weight in zip(self.args, center, weights, strict=True)
                )
            )
            for center, weights in type(self).find_peaks()
        ]


def build_table_function(
    name: str, axes: Sequence[sympy.Symbol], points: np.ndarray, values: np.ndarray
) -> sympy.Expr:
    """Return an expression in `axes` that interpolates the table called `name`.

    `points` are distinct, (row_count, axis_count), and `values` is (row_count,).

    Raises:
        InputError: The points do not span `axes`, or are scattered over more than two axes.
    """
    rows, order = (points, values), np.lexsort(points.T[::-1])
    points, values = points[order], values[order]
    low, span = points.min(axis=0), np.ptp(points, axis=0)
    if not span.all():
        raise InputError(f"has only one value of {axes[span.argmin()]}; leave that column out")
    points = (points - low) / span
    grid_axes = [np.unique(column) for column in points.T]
    is_grid = np.prod([float(len(nodes)) for nodes in grid_axes]) == len(points)
    if not is_grid and len(axes) > 2:
        raise InputError("a table over three or more axes must be a full grid")
    if len(axes) == 1:
        interpolant = _build_curve_interpolant(grid_axes[0], values)
    elif is_grid:
        interpolant = _build_grid_interpolant(grid_axes, values)
    else:
        interpolant = _build_scattered_interpolant(points, values)

    @cache
    def find_peaks() -> list[tuple[np.ndarray, np.ndarray]]:
        return [
            (low + span * center, is_narrow / span)
            for center, is_narrow in _find_narrow_peaks(interpolant, points)
        ]

    @cache
    def create_function_class(derivative_axis: int | None) -> Any:
        def interpolate_values(*coordinates: Any) -> np.ndarray:
            queries = np.stack(np.broadcast_arrays(*coordinates), axis=-1)
            divisor = 1 if derivative_axis is None else span[derivative_axis]
            return interpolant((queries - low) / span, derivative_axis) / divisor

        def compute_partials(*args: sympy.Expr) -> tuple[sympy.Expr, ...]:
            if derivative_axis is not None or not is_grid:
                raise InputError(
                    f"the table {name} cannot be differentiated "
                    + ("twice" if is_grid else "unless it is a full grid")
                    + "; give that derivative as a table of its own"
                )
            return tuple(create_function_class(axis)(*args) for axis in range(len(axes)))

        members = {
            "interpolant": staticmethod(interpolate_values),
            "find_peaks": staticmethod(find_peaks),
            "compute_partials": compute_partials,
            "rows": rows,
            "derivative_axis": derivative_axis,
        }
        return type(f"table_{name}_{derivative_axis}", (TableFunction,), members)

    return create_function_class(None)(*axes)


def _find_narrow_peaks(
    interpolant: Interpolant, points: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the most prominent `points`, each with a mask of the axes along which it is narrow."""
    background = np.random.default_rng(0).random((_BACKGROUND_POINT_COUNT, points.shape[1]))
    spread = np.ptp(np.quantile(interpolant(background, None), [0.25, 0.75]))
    # Noise is prominent everywhere, so random points measure it. A quantile ignores a few peaks.
    noise = np.quantile(_compute_prominence(interpolant, background).max(axis=1), _NOISE_QUANTILE)
    prominence = _compute_prominence(interpolant, points)
    rounding_error = _ROUNDING_TOLERANCE * np.abs(interpolant(points, None)).max()
    threshold = _SPREAD_FACTOR * spread + _NOISE_FACTOR * noise + rounding_error
    is_peak = prominence.max(axis=1) > threshold
    points, prominence = points[is_peak], prominence[is_peak]
    for _ in range(_MAX_PEAK_COUNT):
        if not len(points):
            return
        index = prominence.max(axis=1).argmax()
        is_narrow = prominence[index] > _MIN_AXIS_PROMINENCE * prominence[index].max()
        yield points[index], is_narrow
        is_separate = (np.abs(points - points[index])[:, is_narrow] > _PEAK_WIDTH).any(axis=1)
        points, prominence = points[is_separate], prominence[is_separate]


def _compute_prominence(interpolant: Interpolant, points: np.ndarray) -> np.ndarray:
    """Return how far each value lies outside the range of its two neighbors along each axis.

    The neighbors are at the distance `_PEAK_WIDTH`. The result has the shape of `points`.
    """
    values, prominence = interpolant(points, None), []
    for step in _PEAK_WIDTH * np.eye(points.shape[1]):
        # Neighbors are reflected at the ends, so that a peak or a steep rise there counts too.
        neighbors = [
            interpolant(1 - np.abs(1 - np.abs(points + offset)), None) for offset in (step, -step)
        ]
        prominence.append(np.abs(values - np.median([values, *neighbors], axis=0)))
    return np.stack(prominence, axis=1)


def _build_curve_interpolant(nodes: np.ndarray, values: np.ndarray) -> Interpolant:
    """Return a cubic spline with Hyman's derivative filter applied where `values` are monotone.

    A smooth signal keeps the spline's fourth order, and a step or a ramp does not overshoot.
    """
    from scipy.interpolate import CubicHermiteSpline, CubicSpline  # slow to import

    secants = np.pad(np.diff(values) / np.diff(nodes), 2, mode="edge")
    windows = np.lib.stride_tricks.sliding_window_view(secants, 4)
    limit = 3 * np.abs(windows[:, 1:3]).min(axis=1)
    is_increasing, is_decreasing = (windows >= 0).all(axis=1), (windows <= 0).all(axis=1)
    derivatives = CubicSpline(nodes, values)(nodes, 1)
    derivatives = np.where(is_increasing, derivatives.clip(0, limit), derivatives)
    derivatives = np.where(is_decreasing, derivatives.clip(-limit, 0), derivatives)
    spline = CubicHermiteSpline(nodes, values, derivatives)
    return lambda points, derivative_axis: spline(points[..., 0], int(derivative_axis is not None))


def _build_grid_interpolant(grid_axes: list[np.ndarray], values: np.ndarray) -> Interpolant:
    """Return a tensor-product spline, cubic along each axis that has at least four nodes."""
    from scipy.interpolate import NdBSpline, make_interp_spline

    coefficients, knots = values.reshape([len(nodes) for nodes in grid_axes]), []
    degrees = tuple(min(3, len(nodes) - 1) for nodes in grid_axes)
    for axis, (nodes, degree) in enumerate(zip(grid_axes, degrees, strict=True)):
        axis_spline = make_interp_spline(nodes, coefficients, degree, axis=axis)
        coefficients = np.moveaxis(axis_spline.c, 0, axis)
        knots.append(axis_spline.t)
    spline = NdBSpline(tuple(knots), coefficients, degrees)
    return lambda points, derivative_axis: spline(
        points, nu=[int(axis == derivative_axis) for axis in range(len(grid_axes))]
    )


def _build_scattered_interpolant(points: np.ndarray, values: np.ndarray) -> Interpolant:
    """Return a Clough-Tocher interpolant, with the nearest value outside the convex hull."""
    from scipy.interpolate import CloughTocher2DInterpolator, NearestNDInterpolator

    if np.linalg.matrix_rank(points - points.mean(axis=0), tol=_COLLINEARITY_TOLERANCE) < 2:
        raise InputError("its rows lie on one line, so one of its two axes is enough")
    cubic = CloughTocher2DInterpolator(points, values)
    nearest = NearestNDInterpolator(points, values)

    def interpolate_values(queries: np.ndarray, _: int | None) -> np.ndarray:
        cubic_values = cubic(queries)
        return np.where(np.isnan(cubic_values), nearest(queries), cubic_values)

    return interpolate_values
