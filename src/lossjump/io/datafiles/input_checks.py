"""Reject input tables whose interpolation would be wrong: missing-value codes and long gaps."""

import numpy as np

from lossjump.errors import InputError
from lossjump.io.datafiles.columns import Columns
from lossjump.io.datafiles.limits import Span

# Sentinel values that loggers and file formats write for a missing value.
_SENTINELS = (
    *(-999, -999.9, -999.99, -999.25, -7999, -6999, 32767, -32767, -32768, 65535, -9999.9),
    *(sign * (10**digits - 1) for digits in range(4, 8) for sign in (1, -1)),
)
# These are also plausible levels of a step or a pulse.
_AMBIGUOUS_SENTINELS = (-99, -99.9, -99.99, -127, 999, 999.9, 999.99, 9999.9)
_MIN_FILL_VALUE = 1e30  # NetCDF's 9.97e36 and the largest float32 lie beyond it
_MIN_JUMP = 3  # a code's distance from the other values, over the largest jump between those
_MIN_DISTANCE = 0.5  # the same distance, over their range

_MAX_EMPTY_INTERVALS = 4  # empty cells may span this many of the column's median intervals
_MAX_ABSENT_INTERVALS = 10  # the same, where a regular log has no rows at all
_MIN_GAP_FRACTION = 0.05  # of the domain: a shorter gap is interpolated
_MAX_GAP_FRACTION = 1 / 3  # of the domain: a longer run of empty cells is never interpolated
_REGULAR_FRACTION = 0.8  # of a regular log's intervals equal their median, to this tolerance:
_INTERVAL_RELATIVE_TOLERANCE = 0.1
_MIN_CHANGE = 0.01  # of the column's range: absent rows between closer values are a plateau


def reject_missing_value_codes(columns: Columns, name: str) -> None:
    """Raise InputError if the input `name` holds a code such as -999, far from its other values.

    `columns` is the input's table.
    """
    values = columns.numbers[name]
    is_sentinel, is_ambiguous_sentinel = (
        np.isin(
            values.clip(-_MIN_FILL_VALUE, _MIN_FILL_VALUE).astype("f4"), np.array(sentinels, "f4")
        )
        for sentinels in ((*_SENTINELS, _MIN_FILL_VALUE, -_MIN_FILL_VALUE), _AMBIGUOUS_SENTINELS)
    )
    levels = np.unique(values[np.isfinite(values) & ~is_sentinel & ~is_ambiguous_sentinel])
    if len(levels) > 2:
        is_sentinel |= is_ambiguous_sentinel
    elif not len(levels):
        return
    distance = np.maximum(levels[0] - values, values - levels[-1])
    limit = max(_MIN_DISTANCE * np.ptp(levels), _MIN_JUMP * np.diff(levels).max(initial=0))
    is_rejected = is_sentinel & ((distance > limit) | ((values < 0) & (levels[0] >= 0)))
    if is_rejected.any():
        row = int(is_rejected.argmax())
        raise InputError(
            f"{columns.format_location(name, row)}: {values[row]:g} looks like a code for a "
            f"missing value, as the other values run from {levels[0]:.6g} to {levels[-1]:.6g}. "
            f"Write nan in its place (rows affected: {is_rejected.sum():,}), or change its last "
            "digit if it is real."
        )


def reject_long_gaps(columns: Columns, name: str, axes: tuple[str, ...], span: Span) -> None:
    """Raise InputError if the input `name` lacks values on a long interval of `span`.

    `span` is the domain of the last of `axes`. Each position on the other axes is one series.
    `columns` is the input's table.
    """
    *other_axes, axis = axes
    coordinates, values = columns.numbers[axis], columns.numbers[name]
    rows = np.flatnonzero(np.isfinite(coordinates))
    if other_axes and not np.isnan(values[rows]).any():
        return
    rows = rows[np.lexsort([columns.numbers[key][rows] for key in reversed(axes)])]
    is_new_series = np.zeros(len(rows) - 1, bool)
    for other_axis in other_axes:
        is_new_series |= np.diff(columns.numbers[other_axis][rows]) != 0
    for series in np.split(rows, np.flatnonzero(is_new_series) + 1):
        if gap := _find_long_gap(coordinates[series], values[series], span):
            before, after = gap
            row = series[before + (not np.isnan(values[series[before]]))]
            raise InputError(
                f"{columns.format_location(name, row)}: {name} has no value between {axis} = "
                f"{coordinates[series[before]]:.12g} and {coordinates[series[after]]:.12g}, which "
                "is too long to interpolate. Fill in values there, or shorten the domain."
            )


def _find_long_gap(
    coordinates: np.ndarray, values: np.ndarray, span: Span
) -> tuple[int, int] | None:
    """Return the indices on both sides of the first long gap. `coordinates` are sorted."""
    observed_indices = np.flatnonzero(~np.isnan(values))
    intervals = np.diff(np.unique(coordinates[observed_indices]))
    if not intervals.size:
        return None
    median_interval = np.median(intervals)
    bounds = np.unique(np.r_[0, observed_indices, len(values) - 1])
    lengths, empty_counts = np.diff(coordinates[bounds]), np.diff(bounds) - 1
    fractions = np.diff(coordinates[bounds].clip(*span)) / (span[1] - span[0])
    is_long = (empty_counts > 0) & (lengths > _MAX_EMPTY_INTERVALS * median_interval)
    is_long |= (empty_counts >= _MAX_EMPTY_INTERVALS) & (fractions > _MAX_GAP_FRACTION)
    # A table of steps or ramps has long intervals by design, so absent rows count only inside a
    # regular log.
    is_regular = np.isclose(lengths, median_interval, rtol=_INTERVAL_RELATIVE_TOLERANCE, atol=0)
    if is_regular.mean() >= _REGULAR_FRACTION:
        is_inside = np.r_[False, is_regular[:-1]] & np.r_[is_regular[1:], False]
        has_changed = abs(np.diff(values[bounds])) > _MIN_CHANGE * np.ptp(values[observed_indices])
        is_long |= is_inside & has_changed & (lengths > _MAX_ABSENT_INTERVALS * median_interval)
    gaps = np.flatnonzero(is_long & (fractions > _MIN_GAP_FRACTION))
    return (int(bounds[gaps[0]]), int(bounds[gaps[0] + 1])) if gaps.size else None
