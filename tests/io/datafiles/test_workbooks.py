"""Workbooks: sheet selection, and the values of numbers, formulas, dates and elapsed times."""

import re
import zipfile
from datetime import date, datetime, time, timedelta

import numpy as np
import pytest
from reader_helpers import assert_linear_field, read_rows

from lossjump.errors import InputError
from lossjump.io.datafiles.columns import ColumnSpec
from lossjump.io.datafiles.read import DataReader
from lossjump.io.datafiles.source import DataSource
from lossjump.io.datafiles.table import read_table
from lossjump.io.datafiles.workbook import load_workbook

openpyxl = pytest.importorskip("openpyxl")
pytest.importorskip("python_calamine")
SPEC = ColumnSpec(["t"], ["u"], {})
TABLE = [["x", "t", "u"], [1, 4, 14], [2, 0.1, 20.1]]


@pytest.fixture
def write_workbook(tmp_path):
    def write_workbook(rows, time_format=None, epoch=None):
        book = openpyxl.Workbook()
        book.epoch = epoch or book.epoch
        for row in rows:
            book.active.append(row)
        for cell in book.active["A"][1:] if time_format else ():
            cell.number_format = time_format
        book.save(tmp_path / "log.xlsx")
        return tmp_path / "log.xlsx"

    return write_workbook


def read_numbers(path, decimal=None):
    """Read `path` without the subprocess, whose start takes longer than a test."""
    return read_table(load_workbook(path, SPEC, [], None), SPEC, decimal, [], "\t").numbers


def store_formula_value(path, value, data_type="n"):
    """Give each formula in `path` the stored `value`, which openpyxl cannot write."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    replacement = rf' t="{data_type}">\1<v>{value}</v>'.encode()
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, re.sub(rb">(<f>[^<]*</f>)<v ?(/>|></v>)", replacement, data))


@pytest.mark.parametrize(("decimal", "expected"), [(",", 4.125), (".", 4125)])
def test_decimal_applies_to_text_cells_only(write_workbook, decimal, expected):
    values = [3.125, 1, -0.25, 1.5e-7, 2.5e20, 1e22, 0.1]
    path = write_workbook([["t", "u"], *enumerate([*values, "4,125"])])
    assert read_numbers(path, decimal)["u"].tolist() == [*values, expected]


def test_numeric_cells_do_not_decide_decimal_mark(write_workbook):
    path = write_workbook([["t", "u"], [800, 0.5], [1.125, "4,5"]])
    numbers = read_numbers(path)
    assert (numbers["t"].tolist(), numbers["u"].tolist()) == ([800, 1.125], [0.5, 4.5])


@pytest.mark.parametrize("placeholder", [None, 0])
def test_uncalculated_formula_is_refused(write_workbook, placeholder):
    path = write_workbook([["t", "u"], [0, 1], ["=A2+1", "=A3*2"]])
    if placeholder is not None:
        store_formula_value(path, placeholder)
    with pytest.raises(InputError, match=r"line 3, column 't': the formula '=A2\+1' has no stored"):
        read_numbers(path)


@pytest.mark.parametrize(("value", "data_type", "expected"), [(2.5, "n", 2.5), ("", "str", np.nan)])
def test_calculated_formula_gives_stored_value(write_workbook, value, data_type, expected):
    path = write_workbook([["t", "u"], [0, 1], [1, "=A3*2.5"]])
    store_formula_value(path, value, data_type)
    np.testing.assert_array_equal(read_numbers(path)["u"], [1, expected])


def test_formula_outside_data_is_ignored(write_workbook):
    rows = [["=TODAY()"], ["t", "u", "twice"], [0, 1, "=B3*2"], ["Mean", "=AVERAGE(B3:B3)"]]
    assert read_numbers(write_workbook(rows))["u"].tolist() == [1]


@pytest.mark.parametrize("epoch", [None, datetime(1904, 1, 1)])
@pytest.mark.parametrize("time_format", ["h:mm:ss", "[h]:mm:ss"])
def test_elapsed_times_continue_past_24_hours(write_workbook, time_format, epoch):
    path = write_workbook([["t", "u"], [0.5, 1], [1, 2], [1.25, 3]], time_format, epoch)
    times = [text.partition(".")[0] for text in read_numbers(path)["t"]]
    assert times == ["12:00:00", "24:00:00", "30:00:00"]


def test_ambiguous_elapsed_days_are_refused(write_workbook):
    with pytest.raises(InputError, match=r"format \[h\]:mm:ss"):
        read_numbers(write_workbook([["t", "u"], [0.5, 1], [60.5, 2]], "h:mm:ss"))


def test_reader_counts_elapsed_times_in_seconds(write_workbook):
    path = write_workbook([["t", "u"], [0, 1], [0.75, 2], [1.25, 3]], "h:mm:ss")
    rows = DataReader(path.parent, ["t"]).read_observations(DataSource(file=path.name), ["u"])
    assert rows.points[:, 0].tolist() == [0, 64800, 108000]


def write_sheets(directory, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(directory / "a.xlsx")
    return directory / "a.xlsx"


def test_workbook_selects_the_sheet_with_the_columns(tmp_path):
    shifted = [
        [],
        ["Run 1"],
        *([None, *row] for row in TABLE),
        [None, 3, 3, "#N/A", None, "lid open"],
    ]
    rows = read_rows(write_sheets(tmp_path, Notes=[["u at x"]], Run=shifted))
    assert_linear_field(rows, 2)
    assert rows.line_numbers.tolist() == [4, 5]
    assert "Read the sheet 'Run'." in rows.notes


def test_workbook_errors_name_the_sheet_or_cell(tmp_path, in_process_readers):
    path = write_sheets(tmp_path, A=TABLE, B=TABLE[:2], C=[*TABLE, [1, 1, "#DIV/0!"]])
    assert_linear_field(read_rows(path, sheet="B"), 1)
    for sheet, expected_message in (
        (None, "each of the sheets 'A', 'B', 'C' has"),
        ("D", "no sheet is named 'D'"),
        ("C", "line 4, column 'u': '#DIV/0!' is not a number"),
    ):
        with pytest.raises(InputError, match=expected_message):
            read_rows(path, sheet=sheet)


@pytest.mark.parametrize(
    ("first", "second", "seconds"),
    [
        (datetime(2027, 1, 2, 23, 59, 59), datetime(2027, 1, 3), 1),
        (date(2027, 1, 2), date(2027, 1, 3), 86400),
        (time(23, 59), time(0, 1), 120),
        (timedelta(hours=23), timedelta(hours=49, seconds=0.5), 26 * 3600 + 0.5),
    ],
)
def test_workbook_reads_date_cells(tmp_path, in_process_readers, first, second, seconds):
    path = write_sheets(tmp_path, A=[["Time", "u"], [first, 1], [second, 2]])
    assert read_rows(path, "t").points.tolist() == [[0], [seconds]]
