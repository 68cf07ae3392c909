"""Load columns from a DataFrame or a dict of arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from lossjump.errors import InputError
from lossjump.io.datafiles.cells import detect_decimal_separator, parse_numbers
from lossjump.io.datafiles.columns import ColumnSpec, extract_unit, quote_text
from lossjump.io.datafiles.grid import LabeledArray
from lossjump.io.datafiles.timestamps import find_timestamp_columns, is_timestamp


def load_table(
    table: Any, spec: ColumnSpec, decimal: str | None, notes: list[str]
) -> dict[str, LabeledArray]:
    """Return the columns of `table` that `spec` names. `notes` receives what was interpreted.

    `decimal` is the decimal separator of numbers that are text, or None to infer it.
    """
    labels, columns = list_columns(table)
    arrays = {}
    for name, i in spec.match_columns(labels, "column", notes).items():
        values = convert_column(labels, columns, i, name == "t", decimal)
        arrays[name] = LabeledArray(labels[i], values, is_time=name == "t")
    return arrays


def list_columns(table: Any) -> tuple[list[str], list[Any]]:
    """Return the labels and columns of `table`. An index counts if it is named or holds times."""
    if not isinstance(table, Mapping | pd.Series):
        if isinstance(table.index, pd.DatetimeIndex | pd.TimedeltaIndex) and not table.index.name:
            table = table.rename_axis("timestamp")
        levels = [
            name for name in table.index.names if name is not None and name not in table.columns
        ]
        table = table.reset_index(levels) if levels else table
    items = list(table.items())
    return [str(label).strip() for label, _ in items], [column for _, column in items]


def convert_column(
    labels: list[str], columns: list[Any], index: int, is_time: bool, decimal: str | None
) -> np.ndarray:
    """Return `columns[index]` as numbers or, with `is_time`, as timestamps or their text.

    `labels` name the columns, and `decimal` is the decimal separator of numbers that are text.
    """
    values = _convert_to_array(labels[index], columns[index])
    if values.dtype.kind not in "OU" or not values.size:
        return values
    if is_time and pd.api.types.infer_dtype(values.ravel()) == "timedelta":
        return pd.to_timedelta(values.ravel()).to_numpy().reshape(values.shape)
    cells = np.where(pd.isna(values), "", values).astype(str)
    if not (is_time and is_timestamp(next(filter(None, cells.flat), ""))):
        return _parse_text_column(labels[index], cells, decimal)
    first_row = [_format_first_cell(column) for column in columns]
    indices = find_timestamp_columns(first_row, labels, index)
    if len(indices) == 1:
        return cells
    dates, times = (_convert_to_array(labels[i], columns[i]) for i in indices)
    dates = dates.astype("M8[D]") if dates.dtype.kind == "M" else dates
    return np.asarray(dates.astype(str) + " " + times.astype(str))


def get_time_metadata(table: Any, spec: ColumnSpec) -> tuple[str, float]:
    """Return the unit in the label of t, and its UTC offset in minutes (NaN if it has none).

    `spec` selects the column of `table`.
    """
    labels, columns = list_columns(table)
    index = spec.match_columns(labels, "column", [])["t"]
    return extract_unit(labels[index]), get_utc_offset(columns[index])


def get_utc_offset(column: Any) -> float:
    """Return the UTC offset in minutes of a zone-aware pandas `column`, else NaN."""
    if not isinstance(getattr(column, "dtype", None), pd.DatetimeTZDtype):
        return np.nan
    dates = pd.DatetimeIndex(column)
    return float((dates.tz_localize(None) - dates.tz_convert(None)).max() / pd.Timedelta("1min"))


def _format_first_cell(column: Any) -> str:
    """Return the first cell of `column` as text, and a datetime64 at midnight as its date."""
    if hasattr(column, "detach") or not np.size(column):
        return ""
    first = np.ravel(column)[0]
    return np.datetime_as_string(first, "auto") if isinstance(first, np.datetime64) else str(first)


def _convert_to_array(label: str, column: Any) -> np.ndarray:
    """Return a sequence, Series or tensor as an array, with dates in UTC and NaN where masked."""
    if isinstance(getattr(column, "dtype", None), pd.DatetimeTZDtype):
        column = pd.DatetimeIndex(column).tz_convert(None)
    if np.ma.isMaskedArray(column):
        column = np.ma.filled(column * 1.0, np.nan)
    try:
        return np.asarray(column.detach().cpu() if hasattr(column, "detach") else column)
    except (ValueError, TypeError) as error:
        raise InputError(f"column {quote_text(label)} is not an array ({error}).") from None


def _parse_text_column(label: str, cells: np.ndarray, decimal: str | None) -> np.ndarray:
    """Return the strings `cells` of the column `label` as floats, in the same shape."""

    def format_location(row: int) -> str:
        return f"position {row}, column {quote_text(label)}"

    blocks = ["\0".join(cell.replace("\0", "?") for cell in cells.flat)]
    decimal_separator = decimal or detect_decimal_separator(blocks, ",", format_location)
    return parse_numbers(blocks, decimal_separator, decimal is not None, format_location).reshape(
        cells.shape
    )
