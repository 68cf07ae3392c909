"""The mapping between timestamps and the numeric axis t."""

from dataclasses import dataclass
from typing import Literal

TimeKind = Literal["date", "clock", "duration"]
DateOrder = Literal["day first", "month first"]


@dataclass(frozen=True)
class TimeAxis:
    """The origin, unit and time zone of t: t = (timestamp - origin) / unit.

    The fields are plain values, because a checkpoint stores them.

    Attributes:
        unit: The unit of t, such as s or min. None if neither the problem nor its files name one.
        kind: The type of timestamp that `origin` is. None if the files contain only numbers, so
            that there is no origin.
        origin: The timestamp of t = 0 in microseconds: since 1970-01-01 UTC for a date, else since
            0:00.
        timezone: The IANA zone of dates without a UTC offset. With None, they are not converted.
        has_utc_offsets: Whether the dates that set `origin` have UTC offsets.
        date_order: How 01/02/2027 is parsed, if the options or the data determine it.
        month_first_origin: The origin parsed month first, if the date order is ambiguous. `origin`
            is then parsed day first.
        minutes_first: Whether 12:30 means minutes and seconds, rather than hours and minutes.
    """

    unit: str | None = None
    kind: TimeKind | None = None
    origin: int = 0
    timezone: str | None = None
    has_utc_offsets: bool = False
    date_order: DateOrder | None = None
    month_first_origin: int | None = None
    minutes_first: bool = False
