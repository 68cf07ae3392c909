"""Parse and convert the unit of a numeric t column, and check it against the domain."""

import re

import numpy as np

from lossjump.errors import InputError
from lossjump.io.datafiles.limits import Span, describe_range

NANOSECONDS = {
    "ns": 1,
    "us": 10**3,
    "ms": 10**6,
    "s": 10**9,
    "min": 60 * 10**9,
    "h": 3600 * 10**9,
    "d": 86400 * 10**9,
    "week": 7 * 86400 * 10**9,
    "year": 31_557_600 * 10**9,  # 365.25 days
}
_SPELLINGS = {
    "ns": "ns|nsecs?|nanoseconds?",
    "us": "[uμ]s|[uμ]secs?|microseconds?",
    "ms": "ms|msecs?|millis|milliseconds?",
    "s": "s|se[ck]s?|seconds?|secondes|sekunden?",
    "min": "mins?|minutes?|minuten",
    "h": "h|hrs?|hours?|heures|std|stunden",
    "d": "d|days?|jours|tage",
    "week": "wks?|weeks?",
    "year": "yrs?|years?",
}
# A column is taken to be in another unit than the domain if their extents differ by this factor.
_MISMATCH_FACTOR = 20
_MAX_OVERRUN = 3  # a log in the right unit may be this many times as long as the domain
_MIN_COVERAGE = 0.9  # an input in the right unit covers this fraction of the domain
_SERIAL_DAYS = (36526, 54789)  # the years 2000 to 2050 in a spreadsheet
_MAX_SERIAL_FRACTION = 1e-3  # of the domain: a column that spans more is not day numbers


def parse_time_unit(text: str) -> str | None:
    """Return the key of NANOSECONDS that `text` names, as in "sec" or "hours since 2020"."""
    name = re.sub(r"\b(since|from|after)\b.*|\b(elapsed|in)\b", "", text.casefold()).strip(" .,")
    return next((unit for unit, pattern in _SPELLINGS.items() if re.fullmatch(pattern, name)), None)


def convert_time_unit(t: np.ndarray, from_unit: str, to_unit: str) -> np.ndarray:
    """Return the numbers `t`, which are in `from_unit`, in `to_unit`."""
    source, target = NANOSECONDS[from_unit], NANOSECONDS[to_unit]
    return t * (source / target) if source >= target else t / (target / source)


def find_likelier_unit(t: np.ndarray, unit: str, span: Span, is_input: bool) -> str | None:
    """Return the unit in which the domain `span` best fits the range of `t`, which is in `unit`.

    None if `unit` fits. An input (`is_input`) has to cover the domain, and may extend beyond it.
    """
    extent = np.nanmax(np.abs(t)) / max(map(abs, span))
    extents = {other: extent * NANOSECONDS[unit] / size for other, size in NANOSECONDS.items()}
    if 0 < extent < 1 / _MISMATCH_FACTOR:
        candidate_units = [other for other, ratio in extents.items() if ratio <= _MAX_OVERRUN]
    elif extent > (_MISMATCH_FACTOR if is_input else _MAX_OVERRUN):
        candidate_units = [
            other for other, ratio in extents.items() if ratio >= _MIN_COVERAGE * is_input
        ]
    else:
        return None
    best_unit = min(candidate_units, key=lambda other: abs(np.log(extents[other])))
    return None if best_unit == unit else best_unit


def reject_serial_dates(t: np.ndarray, span: Span) -> None:
    """Raise InputError if `t` looks like spreadsheet day numbers, with a range far below `span`."""
    t = t[~np.isnan(t)]
    if not (t.size and _SERIAL_DAYS[0] < t.min() < t.max() < _SERIAL_DAYS[1]):
        return
    if np.ptp(t) < _MAX_SERIAL_FRACTION * (span[1] - span[0]) and (t % 1).any():
        raise InputError(
            f"t {describe_range(t)}, like a spreadsheet's dates without their format. Format the "
            "column as dates, or set `dates: none` if they are not."
        )
