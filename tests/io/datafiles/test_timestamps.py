"""Dates, clock times and durations convert to values of t, or raise InputError if ambiguous."""

import numpy as np
import pandas as pd
import pytest

from lossjump.errors import InputError
from lossjump.io.datafiles.read import DataReader
from lossjump.io.datafiles.source import DataSource

UNIX_TIME = 1798761600  # 2027-01-01 00:00 UTC
JANUARY = (UNIX_TIME, UNIX_TIME + 31 * 86400)
HOURS = {"time_unit": "h"}
BERLIN = {"timezone": "Europe/Berlin"}


@pytest.fixture
def read_times(tmp_path):
    """Return a function that reads t from a table whose rows are `cells`, separated by "|"."""

    def read_times(cells, span=(0, 600), header="Time", **options):
        text = f"{header};u\n" + "".join(f"{cell};1\n" for cell in cells.split("|"))
        (tmp_path / "a.csv").write_text(text)
        source = DataSource(**options if "table" in options else {"file": "a.csv", **options})
        axes = "xt" if header.startswith("x") else "t"
        return (
            DataReader(tmp_path, axes, {"t": span})
            .read_observations(source, "u")
            .points[:, -1]
            .tolist()
        )

    return read_times


@pytest.mark.parametrize(
    "cell",
    [
        "2027-01-13 13:05:00",
        "2027-01-13T13:05:00.000Z",
        "2027-01-13T15:35+02:30",
        "2027-01-13 08:05:00 -0500",
        "2027/1/13 13:05",
        "13.01.2027 13:05:00,0",
        "13/01/27 13:05",
        "1/13/2027 1:05:00 PM",
        "13-Jan-2027 13:05:00",
        "January 13, 2027 1:05 pm",
    ],
)
def test_timestamp_formats_parse_to_same_instant(read_times, cell):
    assert read_times(cell, JANUARY) == [UNIX_TIME + 12 * 86400 + 13 * 3600 + 300]


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        ("2027-01-01 10:01|2027-01-01 10:00:00.5", {}, [59.5, 0]),
        ("2027-01-01 10:01", {"start": "2027-01-01 10:00"}, [60]),
        ("2027-02-28|2027-03-02", {"time_unit": "d"}, [0, 2]),
        ("01/02/2027 10:00|01/02/2027 10:01", {}, [0, 60]),
        ("01/02/2027|01/03/2027", {"time_unit": "d", "dates": "day first"}, [0, 28]),
        ("01/02/2027|01/03/2027", {"time_unit": "d", "dates": "month first"}, [0, 1]),
        ("01/02/2027|01/13/2027", {"time_unit": "d"}, [0, 11]),
        ("46399.5|46399.6", {"span": (0, 86400), "dates": "none"}, [46399.5, 46399.6]),
        ("00:00:15|00:00:30", {}, [15, 30]),
        ("20270103;8:00|20270104;9:00", {"header": "Date;Time", "time_unit": "h"}, [0, 25]),
        ("46390;8:00|46391;9:00", {"header": "Date;Time", "start": "2027-01-03", **HOURS}, [8, 33]),
        ("46390;8:00|46391;9:00", {"header": "Record;Time", **HOURS}, [8, 9]),
        ("3.1.2027;8:00|4.1.2027;9:00", {"header": "Date;Time of day", **HOURS}, [0, 25]),
        ("3.1.2027;8:00|4.1.2027;9:00", {"header": "Date;Sunrise", **HOURS}, [0, 24]),
        ("00:10|10:00|75:00", {"header": "Time (mm:ss)", "span": (0, 36000)}, [10, 600, 4500]),
        ("59:00|01:00", {"header": "Time [min:sec]", "span": (0, 4000)}, [3540, 3660]),
        ("0:01.5", {"header": "Time (hh:mm)"}, [90]),
        ("01/02/2027|01/03/2027", {"header": "Date (dd/mm/yyyy)", "time_unit": "d"}, [0, 28]),
        ("0 days 00:01:00|1 days 01:00:00|2 days", {"time_unit": "h"}, [1 / 60, 25, 48]),
        ("23:00:00|1 day, 1:00:00|2 days, 0:30:00", {"time_unit": "h"}, [23, 25, 48.5]),
        ("23:00:00|1:00:00|49:00:00.000000", {"time_unit": "h"}, [23, 1, 49]),
        ("-1 days +23:59:00|-0:00:05", {"span": (-60, 60)}, [-60, -5]),
        ("0.5|10", {"header": "t [min]", "time_unit": "s"}, [30, 600]),
        ("min|0.5|10", {"header": "t", "time_unit": "s"}, [30, 600]),
        ("300|600000", {"header": "Time (ms)", "time_unit": "s"}, [0.3, 600]),
        ("0.5|10", {"header": "t [min]", "time_unit": "min"}, [0.5, 10]),
        ("0.5|10", {"time_unit": "min"}, [0.5, 10]),
        ("0.5|100", {"header": "t [min]"}, [0.5, 100]),
        ("0.5|10", {"header": "t [s]"}, [0.5, 10]),
        ("2026-03-29 03:00", {"start": "2026-03-29 01:59", **BERLIN}, [60]),
        ("2026-10-25 01:59|2026-10-25 02:01", BERLIN, [0, 120]),
        ("2026-10-25 02:59|2026-10-25 03:01", BERLIN, [0, 120]),
        ("01:02.5|01:03.5", {}, [62.5, 63.5]),
        ("11:59 PM|12:01 AM", {}, [0, 120]),
        ("00:01:00", {"start": "23:59"}, [120]),
        ("18:00|2:00|10:00|18:00|2:00", {"time_unit": "h", "start": "18:00"}, [0, 8, 16, 24, 32]),
        ("1;23:59|1;00:01|2;23:59|2;00:01", {"header": "x;t"}, [0, 120, 0, 120]),
        ("1.1.2027;10:00|3.1.2027;10:00", {"header": "Tag;Time", "time_unit": "h"}, [0, 48]),
    ],
)
def test_time_column_converts_to_expected_values(read_times, cells, options, expected):
    assert read_times(cells, **options) == expected


@pytest.mark.parametrize(
    ("cells", "options", "expected_message"),
    [
        ("01/02/2027|01/03/2027", {}, "line 2, column 'Time': '01/02/2027' may have the day or"),
        ("13/02/2027|02/13/2027", {}, "line 3.* with the day first, is no date"),
        ("2027-02-30", {}, "is no date"),
        ("2027-01-01|2027-01-02", {}, "runs from 0 to 86400, outside .* `time_unit`"),
        ("2026-01-01", {"span": JANUARY}, "from 1970-01-01.* outside the domain"),
        ("2027-01-01 10:00|10:01", {}, "line 3.* not a date or time like the others"),
        ("10:00|soon|10:02", {}, "line 3.*'soon'"),
        ("10:00|", {}, "line 3.* no finite coordinate"),
        ("8:00|16:00|8:00", {"span": (0, 1e6)}, "line 4.* the clock goes back"),
        ("2027-01-01", {"start": "10:00"}, "same kind"),
        ("46399.5|46399.6", {"span": (0, 86400)}, "like a spreadsheet's dates"),
        ("0|5|10", {"header": "t [min]"}, r"0 to 10, but the domain is \[0, 600\].*time_unit: s"),
        ("0|5|11", {"header": "t [min]"}, "time_unit: s"),
        ("min|0|5.5", {"header": "t"}, "t is in min and runs from 0 to 5.5"),
        ("0|600000", {"header": "Time (ms)"}, "time_unit: s"),
        ("0|1", {"header": "t [months]", "time_unit": "d"}, "cannot be converted"),
        ("0:10:50", {"header": "t [mm:ss:ff]"}, "no fixed unit"),
        ("2027-01-01 10:00+01:00|2027-01-01 09:01", {}, "line 3.* no UTC offset"),
        ("2026-03-29 02:30", BERLIN, "line 2.* does not exist in Europe/Berlin"),
        ("2026-10-25 01:00|2026-10-25 02:30|2026-10-25 04:00", BERLIN, "line 3.* occurs twice"),
    ],
)
def test_ambiguous_time_column_raises_input_error(read_times, cells, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_times(cells, **options)


def test_dataframe_timestamps_convert_to_expected_values(read_times):
    local = pd.date_range("2027-01-01 01:00", periods=2, freq="min", tz="Europe/Berlin")
    for t in (local, local.astype(str), local.astype(object)):
        assert read_times("", JANUARY, table=pd.DataFrame({"t": t, "u": 1})) == [
            UNIX_TIME,
            UNIX_TIME + 60,
        ]
    assert read_times("", table=pd.DataFrame({"u": 1}, index=local)) == [0, 60]
    assert read_times("", table={"t": pd.to_timedelta([1, 2], "min"), "u": [1, 1]}) == [60, 120]
    assert read_times("", table={"t [min]": [1, 2], "u": [1, 1]}, time_unit="s") == [60, 120]
    dates = pd.to_datetime(["2027-01-01", "2027-01-03"])
    table = pd.DataFrame({"day": dates, "time": ["10:00", "11:00"], "u": 1})
    assert read_times("", table=table, time_unit="h") == [0, 49]


TRANSITIONS = [
    ("2026-03-28 21:00", "Europe/Berlin"),
    ("2026-10-24 21:00", "Europe/Berlin"),
    ("2026-03-07 21:00", "America/Denver"),
    ("2026-10-31 21:00", "America/Denver"),
    ("2026-04-04 21:00", "Australia/Adelaide"),
]


def create_local_dates(start, timezone, minutes):
    """Return 12 hours of wall-clock times as text, and their elapsed seconds."""
    seconds = np.arange(0, 43201, 60 * minutes)
    instants = pd.Timestamp(start, tz=timezone) + pd.to_timedelta(seconds, "s")
    return instants.strftime("%Y-%m-%d %H:%M").tolist(), seconds.tolist()


@pytest.mark.parametrize("minutes", [10, 60])
@pytest.mark.parametrize(("start", "timezone"), TRANSITIONS)
def test_clock_change_requires_timezone(read_times, start, timezone, minutes):
    dates, expected = create_local_dates(start, timezone, minutes)
    two_sensors = "|".join(f"{x};{date}" for date in dates for x in (1, 2))
    for cells, header, expected_times in (
        ("|".join(dates), "t", expected),
        ("|".join(dates[::-1]), "t", expected[::-1]),
        (two_sensors, "x;t", np.repeat(expected, 2).tolist()),
    ):
        assert read_times(cells, (0, 43200), header, timezone=timezone) == expected_times
        with pytest.raises(InputError, match=r"line \d+, column 't'.* Set `timezone`"):
            read_times(cells, (0, 50000), header)


def test_clock_change_error_names_first_row_after_it(read_times):
    dates, _ = create_local_dates("2026-03-29 01:30", "Europe/Berlin", 15)
    with pytest.raises(InputError, match=r"line 4, .*03:00:00 follows .*01:45:00"):
        read_times("|".join(dates), (0, 50000))


@pytest.mark.parametrize(("day", "skipped_hours"), [("2026-03-29", ()), ("2026-06-01", (2,))])
def test_dates_without_clock_change_need_no_timezone(read_times, day, skipped_hours):
    hours = [hour for hour in range(6) if hour not in skipped_hours]
    assert read_times("|".join(f"{day} 0{hour}:00" for hour in hours), time_unit="h") == hours


def test_unknown_timezone_is_rejected():
    with pytest.raises(ValueError, match="IANA time zone"):
        DataSource(file="a.csv", timezone="Berlin")
