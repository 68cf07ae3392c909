"""Read a t column that holds dates, clock times or durations."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lossjump.core.time_axis import DateOrder, TimeAxis
from lossjump.errors import InputError
from lossjump.io.datafiles.columns import Columns, quote_text
from lossjump.io.datafiles.timestamps import DAY, Timestamps, parse_timestamps
from lossjump.io.datafiles.timezones import convert_to_utc, sort_by_position

_HOUR = np.timedelta64(1, "h")
_MINUTES_FIRST = r"(m+|mins?|minutes?)(:(s+|secs?|seconds?)([.,]\w+)?)?"
_HOURS_FIRST = r"(h+|hrs?|hours?)(:(m+|mins?|minutes?))?"


@dataclass(frozen=True)
class TimeColumn:
    """The column t of `columns`, among the problem's `axes`."""

    columns: Columns
    axes: Sequence[str]
    utc_offset: float = np.nan
    """For datetime64 values that are already in UTC: their zone's offset in minutes."""

    @property
    def values(self) -> np.ndarray:
        """Numbers, datetime64, timedelta64 or text."""
        return self.columns.numbers["t"]

    @property
    def unit_text(self) -> str:
        """The unit or format that the header or the unit row gives, or ""."""
        return self.columns.units.get("t", "")

    @property
    def coordinates(self) -> list[np.ndarray]:
        """The columns of the other axes."""
        numbers = self.columns.numbers
        return [numbers[axis] for axis in self.axes if axis != "t" and axis in numbers]

    @property
    def minutes_first(self) -> bool | None:
        """Whether the header declares 12:30 as mm:ss; None if it declares no format."""
        clock_format = self.unit_text.casefold().replace(" ", "")
        if re.fullmatch(r"(m+|min):(s+|sec):\w+", clock_format):
            raise InputError(
                f"t has the format {quote_text(self.unit_text)}, whose last part has no fixed "
                "unit. Write the times as mm:ss.fff."
            )
        if re.fullmatch(_MINUTES_FIRST, clock_format):
            return True
        return False if re.fullmatch(_HOURS_FIRST, clock_format) else None

    def format_location(self, row: int) -> str:
        """Return the line and column of `row`, for a message."""
        return self.columns.format_location("t", row)

    def parse_values(self, axis: TimeAxis) -> list[Timestamps]:
        """Return the candidates of `parse_timestamps`. The header's format overrides `axis`."""
        values = self.values
        if values.dtype.kind in "Mm":
            offsets = np.broadcast_to(self.utc_offset, len(values))
            return [Timestamps(values, "date" if values.dtype.kind == "M" else "duration", offsets)]
        minutes_first = self.minutes_first
        if minutes_first is None and axis.minutes_first:
            minutes_first = True
        date_order = self._get_declared_date_order() or axis.date_order
        return parse_timestamps(values.tolist(), date_order, self.format_location, minutes_first)

    def convert_to_utc(self, dates: Timestamps, timezone: str | None) -> Timestamps:
        """Return `dates` with those that have no UTC offset converted from `timezone`."""
        is_local = np.isnan(dates.utc_offsets)
        if not (timezone and is_local.any()):
            return dates
        local = np.where(is_local, dates.values, np.datetime64("NaT", "us"))
        utc = convert_to_utc(local, timezone, self.coordinates, self.format_location)
        return replace(dates, values=np.where(is_local, utc, dates.values))

    def unwrap_periods(self, times: Timestamps) -> Timestamps:
        """Return `times` with a period added wherever they drop by over half a period.

        The period is a day for clock times and an hour for mm:ss. Other values are unchanged.
        """
        is_stopwatch = self.values.dtype.kind in "OU" and self.minutes_first
        period = DAY if times.kind == "clock" else _HOUR if is_stopwatch else None
        rows = np.flatnonzero(~np.isnat(times.values))
        if period is None or times.kind == "date" or not rows.size:
            return times
        values, phases = times.values.copy(), times.values[rows] / period
        if phases.max() > 1:
            return times
        if (np.diff(phases) < -0.5).any():
            periods = np.rint(np.unwrap(phases, period=1) - phases).astype(int)
            values[rows] += (periods - periods.min()) * period
        # Where the rows of one position are out of order, their days cannot be inferred.
        rows, is_same_position = sort_by_position(rows, self.coordinates)
        steps = is_same_position * (np.diff(values[rows]) / period)
        if (steps < 0).any() and (steps > 0).any():
            raise InputError(
                f"{self.format_location(rows[1:][steps < 0][0])}: the clock goes back, so the day "
                "is unclear. Sort the rows by time, or add a column with the date."
            )
        return replace(times, values=values)

    def _get_declared_date_order(self) -> DateOrder | None:
        match = re.match(r"(dd?|tt)[-/.]mm?[-/.]|(mm?)[-/.]dd?[-/.]", self.unit_text.casefold())
        return match and ("month first" if match[2] else "day first")
