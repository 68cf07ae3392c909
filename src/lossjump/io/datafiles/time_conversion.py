"""Infer a file's TimeAxis, and convert a t column to numbers on a TimeAxis."""

from dataclasses import replace
from typing import Any

import numpy as np

from lossjump.core.time_axis import TimeAxis
from lossjump.errors import InputError
from lossjump.io.datafiles.columns import quote_text
from lossjump.io.datafiles.limits import (
    COORDINATE_TOLERANCE,
    Span,
    describe_range,
    describe_span_violation,
    format_span,
    is_within_span,
)
from lossjump.io.datafiles.source import DataSource
from lossjump.io.datafiles.time_column import TimeColumn
from lossjump.io.datafiles.time_units import (
    NANOSECONDS,
    convert_time_unit,
    find_likelier_unit,
    parse_time_unit,
    reject_serial_dates,
)
from lossjump.io.datafiles.timestamps import DAY, Timestamps, parse_timestamps
from lossjump.io.datafiles.timezones import (
    convert_to_local,
    convert_to_utc,
    format_date,
    reject_clock_change,
)

UNIX_THRESHOLD = 1e8  # a domain that starts later, in 1973, is in Unix time
_MAX_INPUT_OVERRUN = 50  # an input that is this many times as long as the domain has another unit
_EPOCH, _MIDNIGHT = np.datetime64(0, "s"), np.timedelta64(0, "s")


def read_time(
    column: TimeColumn, source: DataSource, shared_axis: TimeAxis, span: Span | None, is_input: bool
) -> tuple[np.ndarray, TimeAxis]:
    """Return the column of one of the problem's files as numbers, and the axis that they are on.

    Args:
        column: The column t.
        source: The file's own options, which override `shared_axis`.
        shared_axis: The unit, time zone and origin that the problem's other files have set.
        span: The domain of t, if it is known.
        is_input: Whether the file is an input, which may extend beyond `span`.
    """
    axis = TimeAxis(
        unit=source.time_unit or shared_axis.unit,
        timezone=source.timezone or shared_axis.timezone,
        date_order=None if source.dates == "none" else source.dates,
    )
    if column.values.dtype.kind == "f":
        if span and source.dates != "none":
            reject_serial_dates(column.values, span)
        t, axis = _read_numbers(column, axis, span, is_input, bool(source.time_unit))
        return t, _parse_start(source.start, axis) if source.start else axis

    candidates = [column.unwrap_periods(times) for times in column.parse_values(axis)]
    if np.isnat(candidates[0].values).all():
        return np.full(len(column.values), np.nan), axis
    axis = replace(axis, unit=axis.unit or "s", minutes_first=bool(column.minutes_first))
    results = []
    for times in candidates:
        candidate_axis = replace(
            axis, date_order=times.date_order if len(candidates) == 1 else None
        )
        if times.kind == "date":
            times, candidate_axis = _resolve_timezone(column, times, candidate_axis)
        if source.start:
            candidate_axis = _align_start(_parse_start(source.start, candidate_axis), times)
        elif shared_axis.kind == times.kind == "date" and not shared_axis.month_first_origin:
            candidate_axis = replace(candidate_axis, kind="date", origin=shared_axis.origin)
        else:
            candidate_axis = _infer_origin(
                times, candidate_axis, span, column.columns.epoch, is_input
            )
        results.append((_subtract_origin(times.values, candidate_axis), candidate_axis))
    _reject_ambiguous_dates(column, candidates, [t for t, _ in results])
    t, axis = results[0]
    if (other_origin := results[-1][1].origin) != axis.origin:
        axis = replace(axis, month_first_origin=other_origin)
    if span:
        is_too_long = np.nanmax(t) - np.nanmin(t) > _MAX_INPUT_OVERRUN * np.ptp(span)
        has_unit = bool(source.time_unit or shared_axis.unit)
        if (is_too_long and not has_unit) if is_input else not is_within_span(t, span):
            raise InputError(
                f"counted {describe_axis(axis)}, t {describe_span_violation(t, span)}. Set "
                "`time_unit` (such as min or h), or `start`, the time at which t = 0. Times "
                "without a zone are UTC unless `timezone` is set, and 12:30 is 12 h 30 min unless "
                "the header says mm:ss."
            )
    return t, axis


def convert_time(column: TimeColumn, axis: TimeAxis | None, span: Span | None) -> np.ndarray:
    """Return `column` as numbers on the `axis` of a trained model, whose t has the domain `span`.

    The origin is never inferred from `column`. `axis` is None for a checkpoint that has none.
    """
    if column.values.dtype.kind == "f":
        unit = parse_time_unit(column.unit_text)
        if unit and axis and axis.unit:
            return convert_time_unit(column.values, unit, axis.unit)
        if unit and unit != "s" and span and find_likelier_unit(column.values, unit, span, False):
            raise InputError(
                f"t is in {unit} and {_describe_ranges(column.values, span)}, and the checkpoint "
                "does not record the domain's unit. Give t in that unit, and name none."
            )
        return column.values
    if axis is None:
        raise InputError(
            "t holds dates, clock times or durations, but this checkpoint is of format 1 or 2 and "
            "does not record the origin and unit of t. Give t as numbers, or solve again."
        )
    candidates = column.parse_values(axis)
    origins = {"day first": axis.origin, "month first": axis.month_first_origin or axis.origin}
    results = [
        _convert_timestamps(column, times, replace(axis, origin=origin), span)
        for times in candidates
        for origin in ([origins[times.date_order]] if times.date_order else {*origins.values()})
    ]
    if len(results) > 1 and span and sum(is_within_span(t, span) for t in results) == 1:
        return next(t for t in results if is_within_span(t, span))
    if axis.month_first_origin and not np.array_equal(results[0], results[-1], equal_nan=True):
        raise InputError(
            "the date of t = 0 is unclear: the model's data may have the day or the month first. "
            "Solve with `dates: day first` or `dates: month first`."
        )
    _reject_ambiguous_dates(column, candidates, results, "Write it as 2027-01-31.")
    return results[0]


def describe_axis(axis: TimeAxis) -> str:
    """Return the unit and origin of `axis`, such as "in s from 2027-01-31 13:05:00"."""
    if axis.kind != "date":
        days, time_of_day = divmod(_get_origin(axis), DAY)
        clock = format_date(_EPOCH + time_of_day).split()[1]
        return f"in {axis.unit} from {f'{days} days ' * bool(days)}{clock}"
    origin = format_date(convert_to_local(_get_origin(axis), axis.timezone))
    return f"in {axis.unit} from {origin} {axis.timezone or ''}".strip()


def _read_numbers(
    column: TimeColumn, axis: TimeAxis, span: Span | None, is_input: bool, has_unit_option: bool
) -> tuple[np.ndarray, TimeAxis]:
    """Return the numeric `column` in the unit of `axis`, which adopts the column's if it has none.

    `has_unit_option` says whether the column's source sets `time_unit`.
    """
    t, unit = column.values, parse_time_unit(column.unit_text)
    if unit and axis.unit:
        return convert_time_unit(t, unit, axis.unit), axis
    if has_unit_option and column.unit_text.strip("-"):
        raise InputError(
            f"t has the unit {quote_text(column.unit_text)}, which cannot be converted to "
            f"`time_unit: {axis.unit}`. Name one of {', '.join(NANOSECONDS)} in the file, or "
            "remove the key."
        )
    if not unit or np.isnan(t).all():
        return t, axis
    if span and (likelier_unit := find_likelier_unit(t, unit, span, is_input)):
        raise InputError(
            f"t is in {unit} and {_describe_ranges(t, span)}. Set `time_unit` to the domain's "
            f"unit: `time_unit: {likelier_unit}` converts the column, and `time_unit: {unit}` "
            "reads it as it is."
        )
    return t, replace(axis, unit=unit)


def _describe_ranges(t: np.ndarray, span: Span) -> str:
    return f"{describe_range(t)}, but the domain is {format_span(span)}"


def _resolve_timezone(
    column: TimeColumn, dates: Timestamps, axis: TimeAxis
) -> tuple[Timestamps, TimeAxis]:
    """Return `dates` in UTC, and `axis` with the time zone that their UTC offsets imply."""
    offsets = dates.utc_offsets[~np.isnat(dates.values)]
    if axis.timezone:
        return column.convert_to_utc(dates, axis.timezone), axis
    if (offsets == 0).all():
        return dates, replace(axis, timezone="UTC")
    if np.isnan(offsets).all():
        reject_clock_change(dates.values, column.coordinates, column.format_location)
        return dates, axis
    if np.isnan(offsets).any() and np.nan_to_num(offsets).any():
        row = int((np.isnan(dates.utc_offsets) & ~np.isnat(dates.values)).argmax())
        raise InputError(
            f"{column.format_location(row)}: this date has no UTC offset, and others have one. "
            "Add it, or set `timezone`."
        )
    return dates, replace(axis, has_utc_offsets=True)


def _parse_start(start: str, axis: TimeAxis) -> TimeAxis:
    """Return `axis` with the option `start` as its origin."""

    def format_location(_: int) -> str:
        return "`start`"

    first, *others = parse_timestamps(
        [start], axis.date_order, format_location, axis.minutes_first or None
    )
    if np.isnat(first.values[0]) or any(other.values != first.values for other in others):
        raise InputError(
            f"`start` is {quote_text(start)}. Write it as 2027-01-31 13:05:00 or 13:05:00."
        )
    origin = first.values
    if first.kind == "date" and axis.timezone and np.isnan(first.utc_offsets[0]):
        origin = convert_to_utc(origin, axis.timezone, [], format_location)
    return _replace_origin(replace(axis, kind=first.kind), origin[0])


def _align_start(axis: TimeAxis, times: Timestamps) -> TimeAxis:
    """Return `axis`, whose origin is the option `start`, with the kind and first day of `times`."""
    if (axis.kind == "date") != (times.kind == "date"):
        example = "2027-01-31 13:05:00" if times.kind == "date" else "13:05:00"
        raise InputError(f"`start` should be of the same kind as t, such as {example}.")
    origin = _get_origin(axis)
    if times.kind != "date" and origin - np.nanmin(times.values) > DAY.astype("m8[h]") // 2:
        origin -= DAY  # a log that begins after midnight was started the day before
    return _replace_origin(replace(axis, kind=times.kind), origin)


def _infer_origin(
    times: Timestamps,
    axis: TimeAxis,
    span: Span | None,
    epoch: np.datetime64 | None,
    is_input: bool,
) -> TimeAxis:
    """Return `axis` with the first origin that suits the domain `span`.

    The candidates are the Unix epoch, the file's `epoch` (0:00 without dates), and min(`times`).
    """
    axis = replace(axis, kind=times.kind)
    if span and times.kind == "date" and span[0] >= UNIX_THRESHOLD:
        return _replace_origin(axis, _EPOCH)
    file_origin = epoch if times.kind == "date" else _MIDNIGHT
    if span and file_origin is not None:
        t = _subtract_origin(times.values, _replace_origin(axis, file_origin))
        if np.nanmin(t) < span[1] if is_input else is_within_span(t, span):
            return _replace_origin(axis, file_origin)
    return _replace_origin(axis, np.nanmin(times.values))


def _convert_timestamps(
    column: TimeColumn, times: Timestamps, axis: TimeAxis, span: Span | None
) -> np.ndarray:
    """Return `times`, one candidate parse of `column`, as numbers on a trained model's `axis`."""
    axis = replace(axis, unit=axis.unit or "s")
    if times.kind == "duration" or axis.kind in (None, "duration"):
        if times.kind != "date":
            # A duration is the time since t = 0, unless the data's own durations began later.
            origin = axis.origin if axis.kind == "duration" else 0
            elapsed = replace(axis, kind="duration", origin=origin)
            return _subtract_origin(column.unwrap_periods(times).values, elapsed)
        if axis.kind is None and span and span[0] >= UNIX_THRESHOLD:
            axis = replace(axis, kind="date", timezone=axis.timezone or "UTC")
    if times.kind == "clock":
        times = _assign_days(column, times, axis, span)
    elif axis.kind != "date":
        raise InputError(
            "t holds dates, but the model's data had none, so the date of t = 0 is unknown. Give t "
            "as numbers, or solve with a date as `start`."
        )
    if times.kind == "date":
        offsets = times.utc_offsets[~np.isnat(times.values)]
        is_mixed = np.isnan(offsets) if axis.has_utc_offsets else np.nan_to_num(offsets)
        if not axis.timezone and is_mixed.any():
            raise InputError(
                f"the model's data have {'' if axis.has_utc_offsets else 'no '}UTC offsets, unlike "
                "these times. Write t as in the data, or solve with `timezone`."
            )
        times = column.convert_to_utc(times, axis.timezone)
    return _subtract_origin(times.values, axis)


def _assign_days(
    column: TimeColumn, clock: Timestamps, axis: TimeAxis, span: Span | None
) -> Timestamps:
    """Return each clock time's first occurrence in `span`, as the kind of `axis`."""
    low, high = span or (0, np.inf)
    step = NANOSECONDS[axis.unit or "s"]
    tolerance = COORDINATE_TOLERANCE * (high - low) if span else 0
    lower_bound = _get_origin(axis) + np.timedelta64(round((low - tolerance) * step / 1e3), "us")
    midnight: Any = _MIDNIGHT
    if axis.kind == "date":
        if np.isnan(clock.utc_offsets).all():
            lower_bound = convert_to_local(lower_bound, axis.timezone)
        midnight = lower_bound.astype("M8[D]")
    if (high - low + 2 * tolerance) * step < NANOSECONDS["d"]:
        values = lower_bound + (midnight + clock.values - lower_bound) % DAY
    else:
        # In a longer domain a clock time recurs, so the rows are taken to be in order.
        values = midnight + column.unwrap_periods(clock).values
        values -= (np.nanmin(values) - lower_bound) // DAY * DAY
    return replace(clock, values=values, kind=axis.kind or "clock")


def _reject_ambiguous_dates(
    column: TimeColumn,
    candidates: list[Timestamps],
    results: list[np.ndarray],
    hint: str = "Set `dates: day first` or `dates: month first`.",
) -> None:
    """Raise InputError if the day-first and month-first `candidates` give different `results`."""
    if not np.array_equal(results[0], results[-1], equal_nan=True):
        first, last = candidates[0].values, candidates[-1].values
        row = int(((first != last) & ~np.isnat(first)).argmax())
        raise InputError(
            f"{column.format_location(row)}: {quote_text(column.values[row].split()[0])} may "
            f"have the day or the month first. {hint}"
        )


def _replace_origin(axis: TimeAxis, origin: Any) -> TimeAxis:
    return replace(axis, origin=int(origin.astype(f"{origin.dtype.kind}8[us]").astype(np.int64)))


def _get_origin(axis: TimeAxis) -> Any:
    return (np.datetime64 if axis.kind == "date" else np.timedelta64)(axis.origin, "us")


def _subtract_origin(values: np.ndarray, axis: TimeAxis) -> np.ndarray:
    elapsed = values - _get_origin(axis)
    unit = axis.unit or "s"
    if unit == "ns":
        return np.asarray(elapsed / np.timedelta64(1, "ns"))
    return np.asarray(elapsed / np.timedelta64(NANOSECONDS[unit] // 1000, "us"))
