"""Convert local dates to UTC, and detect a daylight saving transition in dates without a zone."""

from collections.abc import Callable, Sequence

import numpy as np

from lossjump.errors import InputError

_MINUTE = np.timedelta64(1, "m")
_TRANSITION_MINUTES = 60
_JITTER_MINUTES = 15  # by which neighbouring intervals of a regular log may differ
# One zone for each schedule of transitions. Zones that share a schedule change at the same
# local time, as all of North America does.
_REPRESENTATIVE_ZONES = (
    "Europe/Berlin",
    "Europe/London",
    "Europe/Athens",
    "America/New_York",
    "Australia/Sydney",
    "Pacific/Auckland",
    "America/Santiago",
    "America/Mexico_City",
    "America/Sao_Paulo",
    "America/Havana",
    "Asia/Jerusalem",
    "Asia/Beirut",
    "Asia/Tehran",
    "Africa/Cairo",
    "Africa/Casablanca",
)


def convert_to_utc(
    local: np.ndarray,
    timezone: str,
    coordinates: Sequence[np.ndarray],
    format_location: Callable[[int], str],
) -> np.ndarray:
    """Return the datetime64 values `local`, which are in `timezone`, in UTC. NaT stays NaT.

    Row order resolves the hour that is repeated in autumn. `coordinates` holds the other axes'
    columns, and `format_location(row_index)` names a row in an error.
    """
    earlier, later = _list_utc_candidates(local, timezone)
    rows = np.flatnonzero(~np.isnat(local))
    if (nonexistent := rows[np.isnat(earlier[rows])]).size:
        raise InputError(
            f"{format_location(nonexistent[0])}: {format_date(local[nonexistent[0]])} does not "
            f"exist in {timezone}, where the clocks skip that hour. If the logger does not change "
            "to summer time, set `timezone: UTC`."
        )
    is_ambiguous = earlier[rows] != later[rows]
    if not is_ambiguous.any():
        return earlier
    if np.sign(np.diff(local[rows]) / _MINUTE).sum() < 0:  # the newest row is first
        rows, is_ambiguous = rows[::-1], is_ambiguous[::-1]
    times, occurrences = local[rows], _count_occurrences(local[rows], coordinates, rows)
    has_duplicates = occurrences[~is_ambiguous].any()
    for start, stop in np.flatnonzero(np.diff(np.r_[0, is_ambiguous, 0])).reshape(-1, 2):
        backward_steps = np.cumsum(np.r_[False, times[start + 1 : stop] < times[start : stop - 1]])
        is_preceded = start > 0 and times[start - 1] < times[start]
        is_followed = stop < len(times) and times[stop] > times[stop - 1]
        if backward_steps[-1] == 1:
            is_second_pass = backward_steps == 1
        elif not backward_steps[-1] and occurrences[start:stop].max() == 1 and not has_duplicates:
            is_second_pass = occurrences[start:stop] == 1
        elif not backward_steps[-1] and is_preceded != is_followed:
            is_second_pass = np.full(stop - start, is_followed)
        else:
            raise InputError(
                f"{format_location(int(rows[start]))}: {format_date(times[start])} occurs twice in "
                f"{timezone}, and the order of the rows does not decide which is meant. Add its "
                "UTC offset, such as +01:00, or set `timezone: UTC` if the logger does not change "
                "to summer time."
            )
        second_pass = rows[start:stop][is_second_pass]
        earlier[second_pass] = later[second_pass]
    return earlier


def convert_to_local(utc: np.datetime64, timezone: str | None) -> np.datetime64:
    """Return the wall-clock time in `timezone` at the instant `utc`. None leaves it unchanged."""
    if not timezone:
        return utc
    import pandas as pd  # slow to import

    return pd.Timestamp(utc, tz="UTC").tz_convert(timezone).tz_localize(None).to_datetime64()


def reject_clock_change(
    local: np.ndarray, coordinates: Sequence[np.ndarray], format_location: Callable[[int], str]
) -> None:
    """Raise InputError if an interval of `local` is an hour off just where some zone changes.

    `local` holds datetime64 values without a zone, and `coordinates` the other axes' columns.
    `format_location(row_index)` names a row in the error.
    """
    rows = np.flatnonzero(~np.isnat(local))
    # The log as a whole has one row for each time, and each position has a series of its own.
    distinct = rows[np.r_[True, local[rows][1:] != local[rows][:-1]][: len(rows)]]
    for order, is_same_series in ((distinct, True), sort_by_position(rows, coordinates)):
        intervals = np.where(is_same_series, np.diff(local[order]) / _MINUTE, np.nan)
        padded = np.r_[np.nan, intervals, np.nan]
        neighbors = np.stack([padded[:-2], padded[2:]])
        is_hour_off = abs(abs(intervals - neighbors) - _TRANSITION_MINUTES) <= _JITTER_MINUTES
        candidate_indices = np.flatnonzero(
            (is_hour_off | np.isnan(neighbors)).all(0) & is_hour_off.any(0)
        )
        for timezone in _REPRESENTATIVE_ZONES if candidate_indices.size else ():
            before = np.stack(_list_utc_candidates(local[order[candidate_indices]], timezone))
            after = np.stack(_list_utc_candidates(local[order[candidate_indices + 1]], timezone))
            elapsed = ((after[:, None] - before) / _MINUTE).reshape(4, 1, -1)
            is_regular = (abs(elapsed - neighbors[:, candidate_indices]) <= _JITTER_MINUTES).any(
                (0, 1)
            )
            if is_regular.any():
                previous, row = order[candidate_indices[is_regular.argmax()] :][:2]
                raise InputError(
                    f"{format_location(row)}: {format_date(local[row])} follows "
                    f"{format_date(local[previous])}, like a change to or from summer time. Set "
                    f"`timezone` to the logger's zone, such as `timezone: {timezone}`, or to UTC "
                    "if its clock did not change."
                )


def sort_by_position(
    rows: np.ndarray, coordinates: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return `rows` sorted stably by `coordinates`, and which neighbours share a position."""
    rows = rows[np.lexsort([np.arange(len(rows)), *(column[rows] for column in coordinates)])]
    is_same_position = np.ones(max(len(rows) - 1, 0), bool)
    for column in coordinates:
        is_same_position &= np.diff(column[rows]) == 0
    return rows, is_same_position


def format_date(date: np.datetime64) -> str:
    """Return `date` as 2027-01-31 13:05:00."""
    return str(date.astype("M8[us]").item())


def _list_utc_candidates(local: np.ndarray, timezone: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the earlier and the later instant of each local time; NaT for a skipped one."""
    import pandas as pd  # slow to import

    first, second = (
        pd.DatetimeIndex(local)
        .tz_localize(timezone, ambiguous=np.full(len(local), is_summer), nonexistent="NaT")
        .tz_convert(None)
        .to_numpy()
        for is_summer in (True, False)
    )
    return np.minimum(first, second), np.maximum(first, second)


def _count_occurrences(
    times: np.ndarray, coordinates: Sequence[np.ndarray], rows: np.ndarray
) -> np.ndarray:
    """Return how many earlier entries have each entry's time and position."""
    import pandas as pd  # slow to import

    keys = pd.DataFrame(dict(enumerate([times, *(column[rows] for column in coordinates)])))
    return keys.groupby(list(keys.columns), dropna=False).cumcount().to_numpy()
