"""Parse the text of dates, clock times and durations."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from dateutil import parser

from lossjump.core.time_axis import DateOrder, TimeKind
from lossjump.errors import InputError
from lossjump.io.datafiles.cells import NA_VALUES
from lossjump.io.datafiles.columns import quote_text

DAY = np.timedelta64(1, "D")

_DATE = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d)"
    r"|\d\d?[-. ]+(?!day)[a-z]{3,9}[-., ]+(?:\d{4}|\d\d)|[a-z]{3,9}\.? \d\d?,? \d{4}"
)
# 20270131, or a spreadsheet's day number. Alone, these are plain numbers.
_NUMERIC_DATE = r"(?:19|20)\d{6}|[345]\d{4}"
_DATE_LABEL = r"date|datum|day|tag|fecha"
_TIME_OF_DAY_LABEL = r"(local |clock |utc )?(time|hour|clock|zeit|uhrzeit|heure|hora)\b"
_SPREADSHEET_EPOCH = np.datetime64("1899-12-30")
_CLOCK = r"(\d{1,5}):([0-5]\d)(?::([0-5]\d))?(?:[.,](\d+))?\s*([ap]m)?"
_UTC_OFFSET = r"(z|utc|gmt)?(?:([-+])(\d\d):?(\d\d)?)?"
# pandas writes "-1 days +23:59:00", Python "1 day, 0:01:00" and a spreadsheet "-0:01:00".
_DURATION_PREFIX = r"-?\d{1,5} days?(?:$|,? \+?)|-(?=\d)"
_TIMESTAMP = re.compile(
    rf"(?:({_DURATION_PREFIX})|({_DATE}|(?:{_NUMERIC_DATE})(?=[t ]\s*\d+:))(?:$|[t_, ]\s*))?"
    rf"(?:{_CLOCK}\s*{_UTC_OFFSET})?",
    re.IGNORECASE | re.ASCII,
)
_DAY_AND_MONTH = re.compile(r"(\d\d?)([-/.])(\d\d?)\2")
_MICROSECONDS_PER_DAY = 86_400_000_000


@dataclass(frozen=True)
class Timestamps:
    """A column of dates (datetime64), or of clock times or durations (timedelta64)."""

    values: np.ndarray
    """NaT where a value is missing. A date with a UTC offset is in UTC; any other is as written."""
    kind: TimeKind
    utc_offsets: np.ndarray
    """Each row's UTC offset in minutes, or NaN if it has none."""
    date_order: DateOrder | None = None
    """The order of day and month with which `values` were parsed, if any date needs one."""


def is_timestamp(cell: str) -> bool:
    """Return whether `cell` is a date, a clock time or a duration."""
    return bool(cell.strip() and _TIMESTAMP.fullmatch(cell.strip()))


def find_timestamp_columns(row: Sequence[str], labels: Sequence[str], index: int) -> list[int]:
    """Return the indices of the cells of `row` that form the timestamp in the column `index`.

    That is [date, time of day] where those are two columns, and else [index]. `labels` are the
    columns' names.
    """

    def find_cells(cell_pattern: str, label_pattern: str = "") -> list[int]:
        return [
            position
            for position, (cell, label) in enumerate(zip(row, labels, strict=False))
            if re.fullmatch(cell_pattern, cell.strip(), re.IGNORECASE)
            and re.match(label_pattern, label.strip(), re.IGNORECASE)
        ]

    clock = rf"{_CLOCK}\s*{_UTC_OFFSET}"
    if re.fullmatch(clock, row[index].strip(), re.IGNORECASE):
        return [*(find_cells(_DATE) or find_cells(_NUMERIC_DATE, _DATE_LABEL))[:1], index]
    if re.fullmatch(_DATE, row[index].strip(), re.IGNORECASE):
        return [index, *find_cells(clock, _TIME_OF_DAY_LABEL)[:1]]
    return [index]


def parse_timestamps(
    cells: Sequence[str],
    date_order: DateOrder | None,
    format_location: Callable[[int], str],
    minutes_first: bool | None = None,
) -> list[Timestamps]:
    """Parse `cells`, which are all dates or all without a date.

    `minutes_first` says whether 12:30 without a date is minutes and seconds. With None, only a
    value with a fraction is, as a stopwatch writes 12:30.5.

    Returns:
        One candidate, or the day-first and month-first candidates if `date_order` is None and
        the cells do not decide it.

    Raises:
        InputError: A cell is not a timestamp. `format_location(row_index)` names it.
    """
    first_rows: dict[str | None, int] = {}  # of each distinct date
    date_rows, microseconds = np.full(len(cells), -1), np.zeros(len(cells), np.int64)
    utc_offsets, is_duration = np.full(len(cells), np.nan), False
    for row, cell in enumerate(map(str.strip, cells)):
        if cell in NA_VALUES:
            continue
        match = _TIMESTAMP.fullmatch(cell)
        if not match or (first_rows and bool(match[2]) == (None in first_rows)):
            raise InputError(
                f"{format_location(row)}: {quote_text(cell)} is not a date or time like the "
                "others. Write it as 2027-01-31 13:05:00."
            )
        prefix, date, *clock, utc_name, sign, offset_hours, offset_minutes = match.groups()
        elapsed = _count_microseconds(clock, None if date else minutes_first)
        if utc_name or sign:
            offset = 60 * int(offset_hours or 0) + int(offset_minutes or 0)
            utc_offsets[row] = offset = -offset if sign == "-" else offset
            elapsed -= 60_000_000 * offset
        if prefix == "-":
            elapsed = -elapsed
        elif prefix:
            elapsed += _MICROSECONDS_PER_DAY * int(prefix.split()[0])
        is_duration = is_duration or bool(prefix or (minutes_first and not clock[2]))
        date_rows[row], microseconds[row] = first_rows.setdefault(date, row), elapsed
    times = np.where(date_rows < 0, np.timedelta64("NaT", "us"), microseconds.astype("m8[us]"))
    dates = {date: row for date, row in first_rows.items() if date}
    if not dates:
        is_duration = is_duration or bool((times > DAY).any())
        return [Timestamps(times, "duration" if is_duration else "clock", utc_offsets)]
    candidates = []
    for order in [date_order] if date_order else _infer_date_orders(list(dates)):
        midnights = np.zeros(len(cells), "M8[us]")
        for date, row in dates.items():
            midnights[row] = _parse_date(date, order == "day first", format_location(row))
        candidates.append(Timestamps(midnights[date_rows] + times, "date", utc_offsets, order))
    return candidates


def _count_microseconds(clock: Sequence[str | None], minutes_first: bool | None) -> int:
    """Return the microseconds in `clock`, which contains the five groups of _CLOCK."""
    first, second, third, fraction, meridiem = clock
    if not (first and second):
        return 0
    hours, minutes, seconds = int(first), int(second), int(third or 0)
    fraction_scale = 1e6
    if not third and (bool(fraction) if minutes_first is None else minutes_first):
        hours, minutes, seconds = 0, hours, minutes
    elif not third:
        fraction_scale = 60e6
    if meridiem:
        hours = hours % 12 + 12 * (meridiem.lower() == "pm")
    whole_seconds = 60 * (60 * hours + minutes) + seconds
    return 1_000_000 * whole_seconds + round(fraction_scale * float(f".{fraction or 0}"))


def _infer_date_orders(dates: Sequence[str]) -> list[DateOrder | None]:
    """Return the orders that `dates` allow. Dates with points are day first in every locale."""
    matches = list(filter(None, map(_DAY_AND_MONTH.match, dates)))
    for match in matches:
        if match[2] == "." or int(match[1]) > 12:
            return ["day first"]
        if int(match[3]) > 12:
            return ["month first"]
    return ["day first", "month first"] if matches else [None]


def _parse_date(date: str, day_first: bool, location: str) -> np.datetime64:
    """Return the midnight of `date`. An InputError starts with `location`."""
    if re.fullmatch(r"\d{5}", date):
        return _SPREADSHEET_EPOCH + int(date) * DAY
    numeric = _DAY_AND_MONTH.match(date)
    with suppress(ValueError):
        parsed = parser.parse(date, dayfirst=day_first and bool(numeric))
        # dateutil swaps day and month where the given order fails.
        if not numeric or parsed.day == int(numeric[1 if day_first else 3]):
            return np.datetime64(parsed)
    order = f", read with the {'day' if day_first else 'month'} first," if numeric else ""
    raise InputError(f"{location}: {quote_text(date)}{order} is no date. Write it as 2027-01-31.")
