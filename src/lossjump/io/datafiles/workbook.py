"""Convert a workbook's sheet to the lines of a text table, so that one parser reads both."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from itertools import chain
from pathlib import Path
from typing import Any
from unicodedata import normalize

from lossjump.errors import InputError
from lossjump.io.datafiles import limits
from lossjump.io.datafiles.body import is_caption
from lossjump.io.datafiles.columns import ColumnSpec, quote_all, quote_text
from lossjump.io.datafiles.comsol import parse_wide_layout
from lossjump.io.datafiles.formulas import find_uncalculated_formulas
from lossjump.io.datafiles.header import MAX_HEADER_LINE, Header, find_header

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_XLSX_SUFFIXES = (".xlsx", ".xlsm")
_EPOCH_1900, _EPOCH_1904 = datetime(1899, 12, 31), datetime(1904, 1, 1)
# Excel counts a 29 February 1900, so its days 59 and 60 are read as the same date.
_FIRST_AMBIGUOUS_DATE = datetime(1900, 2, 28)


def load_workbook(path: Path, spec: ColumnSpec, notes: list[str], sheet: str | None) -> list[str]:
    """Return a sheet of the workbook `path` as tab-separated lines, followed by an empty one.

    The sheet is named `sheet`, or else is the only one with the columns in `spec`, in which case
    `notes` receives its name.
    """
    from python_calamine import CalamineWorkbook, SheetTypeEnum

    with CalamineWorkbook.from_path(path) as book:
        names = [item.name for item in book.sheets_metadata if item.typ == SheetTypeEnum.WorkSheet]
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=False)
            for name in names
            if sheet is None or normalize("NFC", sheet) == normalize("NFC", name)
        }
    if sheet is not None and not sheets:
        raise InputError(f"no sheet is named {quote_text(sheet)}. It has {quote_all(names)}.")
    name = _select_sheet(sheets, spec)
    if len(sheets) > 1:
        notes.append(f"Read the sheet {quote_text(name)}.")
    header = _find_sheet_header(sheets[name], spec)
    layout = parse_wide_layout(header.labels, spec.axes)
    column_names = layout.map_columns(spec.match_columns(layout.labels, "column", []))
    rows = _read_rows(sheets[name])
    if path.suffix.lower() in _XLSX_SUFFIXES:
        _check_formulas(
            find_uncalculated_formulas(path, name), rows, header, column_names, spec.axes
        )
    head, body = rows[: header.line_number], rows[header.line_number :]
    for column in [index for index in column_names if column_names[index] == "t"]:
        _restore_durations(body, column)
    return _join_rows(chain((map(_format_cell, row) for row in head), map(_format_data_row, body)))


def _select_sheet(sheets: dict[str, Any], spec: ColumnSpec) -> str:
    """Return the name of the only sheet that is not empty, or that has the columns in `spec`."""
    names = [name for name, sheet in sheets.items() if sheet.height] or list(sheets)[:1]
    if len(names) == 1:
        return names[0]
    errors = {}
    for name in names:
        try:
            spec.match_columns(_find_sheet_header(sheets[name], spec).labels, "column", [])
        except InputError as error:
            errors[name] = error
    matching = [name for name in names if name not in errors]
    if len(matching) != 1:
        expected = ", ".join([*spec.axes, *spec.fields])
        cause = "" if matching or not names else f" In {quote_text(names[0])}, {errors[names[0]]}"
        raise InputError(
            f"{'each' if matching else 'none'} of the sheets {quote_all(matching or names)} has "
            f"the columns {expected}. Choose with `sheet: NAME`.{cause}"
        )
    return matching[0]


def _find_sheet_header(sheet: Any, spec: ColumnSpec) -> Header:
    rows = _read_rows(sheet, MAX_HEADER_LINE)
    return find_header(_join_rows(map(_format_cell, row) for row in rows), spec, "\t")


def _check_formulas(
    formulas: Iterable[tuple[int, int, str]],
    rows: list[list[Any]],
    header: Header,
    column_names: Mapping[int, str],
    axes: Sequence[str],
) -> None:
    """Raise InputError for the first of the uncalculated `formulas` that is in a data cell."""
    axis_columns = [index for index, name in column_names.items() if name in axes]
    for row, column, formula in formulas:
        # A caption in place of a coordinate marks a closing line, such as a mean.
        cells = rows[row] if row < len(rows) else []
        has_caption = any(is_caption(str(cells[i])) for i in axis_columns if i < len(cells))
        if row >= header.line_number and column in column_names and not has_caption:
            raise InputError(
                f"line {row + 1}, column {quote_text(header.labels[column])}: the formula "
                f"{quote_text(str(formula))} has no stored value. Open the workbook in a "
                "spreadsheet program, recalculate it and save it, or write numbers in place of "
                "formulas."
            )


def _read_rows(sheet: Any, max_count: int | None = None) -> list[list[Any]]:
    row_count, column_count = sheet.end or (0, 0)
    limits.check_size(8 * row_count * column_count, limits.MAX_ARRAY_BYTES, "bytes of cells")
    return sheet.to_python(skip_empty_area=False, nrows=max_count, preserve_errors=True)


def _restore_durations(rows: list[list[Any]], column: int) -> None:
    """Replace the dates in `column` by durations if they are elapsed times past 24 hours.

    Under the format h:mm:ss, 20 hours is read as a time, but 30 hours as 1 January 1900, 6:00.
    """
    dated_rows = [row for row in rows if isinstance(row[column], date)]
    if not dated_rows:
        return
    dates = [
        cell if isinstance(cell, datetime) else datetime.combine(cell, time())
        for cell in (row[column] for row in dated_rows)
    ]
    epoch = _EPOCH_1904 if min(dates) >= _EPOCH_1904 else _EPOCH_1900
    if any(isinstance(row[column], time) for row in rows):
        if min(dates).year not in (1900, 1904):
            return
        if epoch == _EPOCH_1900 and max(dates) >= _FIRST_AMBIGUOUS_DATE:
            raise InputError(
                "t holds elapsed times of 59 days or more in a time-of-day format. "
                "Give the column the format [h]:mm:ss."
            )
    elif max(dates) >= _FIRST_AMBIGUOUS_DATE or min(dates) <= _EPOCH_1900:
        return
    for row, cell in zip(dated_rows, dates, strict=True):
        row[column] = cell - epoch


def _join_rows(rows: Iterable[Iterable[str]]) -> list[str]:
    buffer = io.StringIO()
    csv.writer(buffer, delimiter="\t", lineterminator="\n").writerows(rows)
    return buffer.getvalue().split("\n")


def _format_data_row(row: list[Any]) -> list[str]:
    return [_format_number(cell) if type(cell) is float else _format_cell(cell) for cell in row]


def _format_number(number: float) -> str:
    """Return `number` exactly and without a decimal mark, so that `decimal` cannot affect it.

    3.125 becomes "3125e-3".
    """
    mantissa, _, exponent = repr(number).removesuffix(".0").partition("e")
    whole, _, fraction = mantissa.partition(".")
    return (
        f"{whole}{fraction}e{int(exponent or 0) - len(fraction)}" if fraction or exponent else whole
    )


def _format_cell(cell: Any) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(abs(cell).total_seconds(), 60)
        sign = "-" if cell < timedelta() else ""
        return f"{sign}{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    return " ".join(str(getattr(cell, "value", cell)).replace("\0", "").split())
