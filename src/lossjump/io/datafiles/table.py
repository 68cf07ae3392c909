"""Read a text table with one row per point."""

import csv
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, compress, count, islice, pairwise

import numpy as np

from lossjump.errors import InputError
from lossjump.io.datafiles.body import TableBody
from lossjump.io.datafiles.cells import NA_VALUES, detect_decimal_separator, parse_numbers
from lossjump.io.datafiles.columns import Columns, ColumnSpec, extract_unit, quote_all, quote_text
from lossjump.io.datafiles.comsol import parse_wide_layout
from lossjump.io.datafiles.header import SEPARATORS, find_header, is_blank
from lossjump.io.datafiles.records import iterate_rows
from lossjump.io.datafiles.timestamps import find_timestamp_columns, is_timestamp

_BLOCK_ROWS = 500

type ParsedColumns = tuple[dict[int, np.ndarray], np.ndarray]  # by column index; line numbers


def read_table(
    lines: list[str],
    spec: ColumnSpec,
    decimal: str | None,
    notes: list[str],
    separators: str = SEPARATORS,
) -> Columns:
    """Return the columns of a text table that `spec` names.

    Args:
        lines: The whole file. The last is empty if the file ends with a line break.
        spec: The problem's axes and fields.
        decimal: The decimal separator, or None to infer it.
        notes: Receives a note on everything that is skipped or interpreted.
        separators: The candidate column separators.
    """
    try:
        header = find_header(lines, spec, separators)
        if titles := [line for line in lines[: header.line_number - 1] if not is_blank(line)]:
            notes.append(
                f"Skipped lines above the header on line {header.line_number}: {quote_all(titles)}."
            )
        layout = parse_wide_layout(header.labels, spec.axes)
        label_indices = spec.match_columns(layout.labels, "column", notes)
        column_names = layout.map_columns(label_indices)
        body = TableBody(lines, header, column_names, spec, notes)
    except csv.Error as error:
        raise InputError(f"not a table ({error}). Write one row per point.") from error
    parsed = _parse_with_numpy(body, spec.fields, decimal)
    columns, line_numbers = parsed or _parse_cells(body, decimal, notes)
    row_count = len(line_numbers)
    column_indices = layout.get_columns(label_indices)
    coordinates = {
        axis: columns[column_indices[axis][0]] for axis in spec.axes if axis in column_indices
    }
    _check_time_restart(coordinates, line_numbers, body.repeated_header_lines)
    numbers = {
        name: np.concatenate([columns[i] for i in indices])
        for name, indices in column_indices.items()
    }
    numbers |= {axis: np.repeat(values, row_count) for axis, values in layout.coordinates.items()}
    labels = {name: layout.labels[index] for name, index in label_indices.items()}
    units = {
        name: unit
        for name, indices in column_indices.items()
        if (unit := extract_unit(labels[name]) or body.units.get(indices[0]))
    }

    def format_location(name: str, row: int) -> str:
        label = (
            header.labels[column_indices[name][row // row_count]]
            if name in column_indices
            else name
        )
        return f"line {line_numbers[row % row_count]}, column {quote_text(label)}"

    point_lines = np.tile(line_numbers, len(layout.column_indices))
    return Columns(numbers, point_lines, format_location, units=units, labels=labels)


def _check_time_restart(
    coordinates: Mapping[str, np.ndarray], line_numbers: np.ndarray, header_lines: Sequence[int]
) -> None:
    """Raise InputError if t restarts at one position below any of the repeated `header_lines`."""
    times = coordinates.get("t")
    if times is None or times.dtype.kind != "f":
        return
    starts = np.unique(np.searchsorted(line_numbers, [0, *header_lines]))
    for previous, start in pairwise(starts[starts < len(times)]):
        is_same_position = np.ones(start - previous, bool)
        for axis in coordinates.keys() - {"t"}:
            is_same_position &= coordinates[axis][previous:start] == coordinates[axis][start]
        previous_times = times[previous:start][is_same_position]
        if (
            previous_times.size > 1
            and (np.diff(previous_times) >= 0).all()
            and times[start] < previous_times[-1]
        ):
            raise InputError(
                f"line {line_numbers[start]}: below a repeated header, t restarts at "
                f"{times[start]:.12g} after {previous_times[-1]:.12g}. Add the time of the "
                "restart to t, or remove the repeated header if all rows count t from the same "
                "origin."
            )


def _parse_cells(body: TableBody, decimal: str | None, notes: list[str]) -> ParsedColumns:
    """Parse `body` cell by cell. A column of timestamps is returned as text."""
    header, line_numbers = body.header, array("q")
    rows = iterate_rows(body, line_numbers, notes)
    if not (first_rows := list(islice(rows, _BLOCK_ROWS))):
        raise InputError(f"no rows below the header on line {header.line_number}. Export it again.")
    time_columns: list[int] = []
    for index in [index for index, name in body.column_names.items() if name == "t"]:
        sample = next((row for row in first_rows if row[index].strip() not in NA_VALUES), None)
        if sample and is_timestamp(sample[index]):
            time_columns = find_timestamp_columns(sample, header.labels, index)
            if len(time_columns) > 1:
                date, time = (quote_text(header.labels[i]) for i in time_columns)
                notes.append(f"Read the day of t from the column {date}, and its time from {time}.")
    numeric_columns = [index for index in body.column_names if index not in time_columns]

    def format_location(index: int) -> str:
        row, column = divmod(index, len(numeric_columns))
        return (
            f"line {line_numbers[row]}, column {quote_text(header.labels[numeric_columns[column]])}"
        )

    rows, blocks, timestamps = chain(first_rows, rows), [], []
    while block := list(islice(rows, _BLOCK_ROWS)):
        blocks.append("\0".join([row[i] for row in block for i in numeric_columns]))
        if time_columns:
            timestamps += [
                " ".join([row[i] for i in time_columns if i < len(row)]) for row in block
            ]
    columns = {index: np.array(timestamps, object) for index in time_columns}
    if numeric_columns:
        decimal_separator = decimal or detect_decimal_separator(
            blocks, header.separator, format_location, len(numeric_columns)
        )
        if decimal_separator == ",":
            notes.append("Read commas as decimal marks.")
        numbers = parse_numbers(blocks, decimal_separator, decimal is not None, format_location)
        columns.update(zip(numeric_columns, numbers.reshape(len(line_numbers), -1).T, strict=True))
    return columns, np.array(line_numbers)


def _parse_with_numpy(
    body: TableBody, fields: Sequence[str], decimal: str | None
) -> ParsedColumns | None:
    """Parse `body` with numpy's faster parser, or return None if any cell needs interpretation."""
    header, lines = body.header, body.lines
    if decimal == "," or header.separator == ";":
        return None
    if not any(lines) or any('"' in line for line in lines):
        return None
    unused_converters: dict[int | str, Callable[[str], float]] = {
        i: len for i in range(len(header.labels)) if i not in body.column_names
    }
    gap_converters: dict[int | str, Callable[[str], float]] = {
        i: _parse_field_cell for i, name in body.column_names.items() if name in fields
    }
    delimiter = None if header.separator == " " else header.separator
    # Converters are slow, so fields get them only if they have gaps.
    for converters in (unused_converters, unused_converters | gap_converters):
        with suppress(ValueError):
            table = np.loadtxt(
                lines, delimiter=delimiter, comments=None, converters=converters, ndmin=2
            )
            break
    else:
        return None
    if table.shape[1] != len(header.labels):
        return None
    columns = {index: table[:, index] for index in body.column_names}
    is_decimal_unknown = not decimal and header.separator != ","
    if (
        is_decimal_unknown
        and all(map(_is_grouping_possible, columns.values()))
        and any("." in line for line in lines)
    ):
        return None
    return columns, np.fromiter(compress(count(body.first_line_number), lines), np.int64)


def _is_grouping_possible(numbers: np.ndarray) -> bool:
    """Return whether each of `numbers` is whole or has the value of a cell such as 1.200."""
    magnitudes = np.abs(numbers[np.isfinite(numbers)])
    fractional = magnitudes[magnitudes != np.rint(magnitudes)]
    return bool(
        np.all((fractional > 1) & (fractional < 1000) & (fractional == fractional.round(3)))
    )


def _parse_field_cell(cell: str) -> float:
    if "_" in cell:  # float() would read 1_2 as 12
        raise ValueError(cell)
    return float(NA_VALUES.get(cell, cell))
