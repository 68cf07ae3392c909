"""Split a text table's data lines into rows of cells."""

import csv
from array import array
from collections.abc import Iterator

from lossjump.errors import InputError
from lossjump.io.datafiles.body import TableBody
from lossjump.io.datafiles.cells import NA_VALUES, NUMBER_PATTERN
from lossjump.io.datafiles.columns import quote_text


def iterate_rows(
    body: TableBody, line_numbers: "array[int]", notes: list[str]
) -> Iterator[list[str]]:
    """Yield the rows of `body`, each with a cell for every column that is read.

    Each row's line number is appended to `line_numbers`, and any irregularity to `notes`.

    Raises:
        InputError: A row's cell count makes the assignment of cells to columns ambiguous.
    """
    header = body.header
    reader = csv.reader(body.lines, delimiter=header.separator, skipinitialspace=True, strict=True)
    width, line_number = len(header.labels), body.first_line_number
    multiline_rows, ragged_rows = [], []
    ragged_widths: range | None = None
    try:
        for row in reader:
            if len(row) == width or (len(row) > width and not "".join(row[header.width :]).strip()):
                line_numbers.append(line_number)
                yield row
            elif row:
                ragged_widths = (
                    _find_ragged_widths(body) if ragged_widths is None else ragged_widths
                )
                if len(row) not in ragged_widths:
                    text = quote_text(body.lines[line_number - body.first_line_number])
                    raise InputError(
                        f"line {line_number}, {text}, has {len(row)} cells "
                        f"but the header names {width}. Give each column a name and each row a "
                        "cell for it (nan for a gap), start comments with #, and use semicolons "
                        "between numbers that have decimal commas."
                    )
                ragged_rows.append(line_number)
                line_numbers.append(line_number)
                yield row
            next_line_number = body.first_line_number + reader.line_num
            if next_line_number > line_number + 1:
                multiline_rows.append(line_number)
            line_number = next_line_number
    except csv.Error as error:
        raise InputError(
            f"line {line_number} cannot be split into cells ({error}). Check its quotation marks."
        ) from error
    for description, rows in (
        ("Rows that quotes carry past a line", multiline_rows),
        ("Rows that omit or split a final column of text", ragged_rows),
    ):
        if rows:
            notes.append(f"{description}: {len(rows):,}, from line {rows[0]}.")


def _find_ragged_widths(body: TableBody) -> range:
    """Return the cell counts at which no cell can have shifted into a column that is read.

    Rows may omit the final columns if these hold no number in any row, as with notes. A missing
    or extra cell further left would move text into a numeric column, or a number into a note.
    """
    header = body.header
    width = len(header.labels)
    first_unused = max(body.column_names, default=-1) + 1
    numeric_columns, text_columns, max_width = set[int](), set[int](), 0
    for row in csv.reader(body.lines, delimiter=header.separator, skipinitialspace=True):
        max_width = max(max_width, len(row))
        for column, cell in enumerate(map(str.strip, row[first_unused:width]), first_unused):
            if NUMBER_PATTERN.fullmatch(cell):
                numeric_columns.add(column)
            elif len(row) < width and cell not in NA_VALUES:
                text_columns.add(column)
    min_width = max(numeric_columns, default=first_unused - 1) + 1
    # Between spaces, a header that no row fills may have a name of two words, at any position.
    is_header_split = header.separator == " " and max_width < width
    if min_width == width or numeric_columns & text_columns or is_header_split:
        return range(0)
    return range(min_width, max_width + 1)
