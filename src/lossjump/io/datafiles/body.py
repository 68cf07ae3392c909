"""Separate a text table's data lines from the other lines below its header."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from lossjump.errors import InputError
from lossjump.io.datafiles.cells import NA_VALUES, NUMBER_PATTERN
from lossjump.io.datafiles.columns import ColumnSpec, extract_unit, quote_all, quote_text
from lossjump.io.datafiles.header import (
    COMMENT_PATTERN,
    Header,
    is_blank,
    split_cells,
    split_labels,
)
from lossjump.io.datafiles.timestamps import is_timestamp
from lossjump.io.datafiles.truncation import is_truncated_cell

_MAX_TEXT_ROWS = 50  # A longer run of non-data rows is data in an unknown format.
_SAMPLE_ROWS = 100  # Rows from which a column's type and number format are inferred.
_LETTER = re.compile(r"[^\W\d_]")
_WORD = re.compile(r"[^\W\d_]{2}")
_DIGIT = re.compile(r"\d")


def is_value(cell: str) -> bool:
    """Return whether the stripped `cell` is a number or a timestamp."""
    return (
        bool(NUMBER_PATTERN.fullmatch(cell))
        or cell.lower().lstrip("+-") == "inf"
        or is_timestamp(cell)
    )


def is_caption(cell: str) -> bool:
    """Return whether `cell` starts with a letter and is neither a value nor a missing value."""
    return bool(_LETTER.match(cell)) and cell.lower() not in NA_VALUES and not is_value(cell)


class TableBody:
    """The lines below a header, in which every line that holds no data is replaced by "".

    Attributes:
        lines: Those lines. `first_line_number` is that of the first in the file.
        units: Column index -> the text in the unit row.
        repeated_header_lines: The line number of each repetition of the header.
    """

    def __init__(
        self,
        file_lines: Sequence[str],
        header: Header,
        column_names: Mapping[int, str],
        spec: ColumnSpec,
        notes: list[str],
    ) -> None:
        """Classify the lines, and append a note on each kind of skipped line to `notes`.

        Args:
            file_lines: The whole file. The last is empty if the file ends with a line break.
            header: The header among `file_lines`.
            column_names: Index of each column that is read -> the problem's name for it.
            spec: The problem's axes and fields.
            notes: Modified in place.
        """
        self.header, self.column_names = header, column_names
        self.first_line_number = header.line_number + 1
        self.lines = list(file_lines[header.line_number :])
        self.units: dict[int, str] = {}
        self.repeated_header_lines: list[int] = []
        self._spec, self._notes = spec, notes
        self._axis_columns = [i for i, name in column_names.items() if name in spec.axes]
        if is_terminated := self.lines[-1:] == [""]:
            self.lines.pop()
        if header.separator == " ":
            self.lines = [line.replace("\t", " ").strip() for line in self.lines]
        text_indices = self._skip_comments()
        extra_header_rows = self._skip_extra_header_rows()
        self._caption_columns = self._find_caption_columns()
        self._skip_repeated_headers(text_indices, file_lines, extra_header_rows)
        self._skip_footer()
        if not is_terminated and self.lines and self.lines[-1]:
            self._skip_truncated_line()

    def _split_row(self, index: int) -> list[str]:
        return split_cells(self.lines[index], self.header.separator)

    def _find_rows(self, indices: Iterable[int], max_count: int) -> list[int]:
        """Return the first `max_count` of `indices` whose lines have not been skipped."""
        return list(islice(filter(self.lines.__getitem__, indices), max_count))

    def _skip_lines(self, indices: Iterable[int]) -> None:
        for index in indices:
            self.lines[index] = ""

    def _skip_comments(self) -> list[int]:
        """Skip blank and comment lines. Return the others that do not start with a digit."""
        skipped_indices, text_indices = list[int](), list[int]()
        # The comparison passes over most data lines faster than the string methods do.
        for index in [i for i, line in enumerate(self.lines) if not "0" <= line < ":"]:
            line = self.lines[index]
            if not line.lstrip(' -"')[:1].isdigit():
                is_skipped = is_blank(line) or COMMENT_PATTERN.match(line)
                (skipped_indices if is_skipped else text_indices).append(index)
        if skipped_indices:
            self._skip_lines(skipped_indices)
            self._notes.append(
                f"Skipped empty or comment lines: {len(skipped_indices):,}, "
                f"from line {self.first_line_number + skipped_indices[0]}."
            )
        return text_indices

    def _is_extra_header_row(self, row: Sequence[str]) -> bool:
        axis_cells = [row[i] for i in self._axis_columns if i < len(row)]
        if any(_DIGIT.search(cell) for cell in axis_cells):
            return False
        cells = [row[i] for i in self.column_names if i < len(row)]
        return any(map(is_caption, axis_cells)) or not any(map(is_value, cells))

    def _skip_extra_header_rows(self) -> list[list[str]]:
        """Skip and return the rows of units and captions between the header and the data."""
        indices = self._find_rows(range(len(self.lines)), _MAX_TEXT_ROWS)
        rows = list(map(self._split_row, indices))
        count = next((i for i, row in enumerate(rows) if not self._is_extra_header_row(row)), 0)
        self._skip_lines(indices[:count])
        candidates = []
        for index, row in zip(indices[:count], rows, strict=False):
            cells = {i: row[i] for i in self.column_names if i < len(row)}
            self._notes.append(
                f"Skipped line {self.first_line_number + index} as units or captions: "
                f"{quote_all(list(cells.values()))}."
            )
            if text := "".join(cells.get(i, "") for i in self._axis_columns or cells):
                is_word = bool(_LETTER.search(text))
                candidates.append(((not is_word, not extract_unit(text), len(text)), cells))
        if candidates:
            # Units are bracketed, or else shorter than descriptions.
            _, cells = min(candidates, key=lambda candidate: candidate[0])
            self.units = {i: extract_unit(cell) or cell for i, cell in cells.items()}
        return rows[:count]

    def _find_caption_columns(self) -> set[int]:
        """Return the columns in which a caption marks a closing line.

        These are the columns that are read, those with values above any caption, and an unnamed,
        empty margin.
        """
        indices = self._find_rows(range(len(self.lines)), _SAMPLE_ROWS)
        rows = list(map(self._split_row, indices))
        first_cells = zip(self.header.labels, rows[0] if rows else (), strict=False)
        margin_columns = {column for column, cells in enumerate(first_cells) if not any(cells)}
        numeric_columns, caption_columns, mixed_columns = set[int](), set[int](), set[int]()
        for row in rows:
            for column, cell in enumerate(row):
                if is_caption(cell) and cell not in self.header.labels:
                    caption_columns.add(column)
                elif column not in self.column_names and is_value(cell):
                    (mixed_columns if column in caption_columns else numeric_columns).add(column)
        return (numeric_columns - mixed_columns) | margin_columns | self.column_names.keys()

    def _is_footer_row(self, index: int) -> bool:
        """Return whether a line is a remark (`End of data`) or a statistic (`Mean,84.5`)."""
        line, row = self.lines[index], self._split_row(index)
        if line.count('"') % 2:  # part of a cell that spans lines
            return False
        if not any(is_value(row[i]) for i in self.column_names if i < len(row)):
            return bool(_WORD.search(line)) or not _DIGIT.search(line)
        column, cell = next((i, cell) for i, cell in enumerate(row) if cell)
        return column in self._caption_columns and is_caption(cell)

    def _find_footer(self, end: int, titles: Sequence[str] = ()) -> list[int]:
        """Return the footer rows and `titles` between the index `end` and the data row above."""
        indices = self._find_rows(reversed(range(end)), _MAX_TEXT_ROWS)
        for count, index in enumerate(indices):
            if self.lines[index] not in titles and not self._is_footer_row(index):
                return sorted(indices[:count])
        return []

    def _skip_footer(self) -> None:
        if indices := self._find_footer(len(self.lines)):
            captions = [next(filter(None, self._split_row(index)), "") for index in indices]
            self._skip_lines(indices)
            self._notes.append(
                f"Skipped closing lines from line {self.first_line_number + indices[0]}: "
                f"{quote_all(captions)}."
            )

    def _skip_repeated_headers(
        self, text_indices: Sequence[int], file_lines: Sequence[str], extra_rows: list[list[str]]
    ) -> None:
        """Skip each copy of the header, with the titles above it and the `extra_rows` below it."""
        header = self.header
        label = header.labels[min(self.column_names, default=0)].partition("(")[0].partition("[")[0]
        titles = file_lines[: header.line_number - 1]
        for index in [i for i in text_indices if label in self.lines[i]]:
            labels = split_labels(self.lines[index].removeprefix("\ufeff"), header.separator)
            if not {header.labels[i] for i in self.column_names} <= set(labels):
                continue
            line_number = self.first_line_number + index
            next_indices = self._find_rows(range(index + 1, len(self.lines)), len(extra_rows))
            rows = list(map(self._split_row, next_indices))
            next_indices = [
                i for i, row in zip(next_indices, rows, strict=True) if row in extra_rows
            ]
            if labels != header.labels:
                raise InputError(
                    f"line {line_number} is a second header, with other columns than line "
                    f"{header.line_number}. Give every row the same columns, under one header."
                )
            self._skip_lines([*self._find_footer(index, titles), index, *next_indices])
            self.repeated_header_lines.append(line_number)
        if line_numbers := self.repeated_header_lines:
            self._notes.append(
                f"Skipped repetitions of the header, with any titles: {len(line_numbers):,}, "
                f"from line {line_numbers[0]}."
            )

    def _skip_truncated_line(self) -> None:
        """Skip the last line, which has no line break, if it is visibly incomplete."""
        index = len(self.lines) - 1
        line, row = self.lines[index], self._split_row(index)
        previous_indices = self._find_rows(reversed(range(index)), _SAMPLE_ROWS)
        previous_rows = [self._split_row(i) for i in reversed(previous_indices)]
        if line.count('"') % 2:
            lacks_cells = sum(text.count('"') for text in self.lines) % 2 == 1
        else:
            widths = [min(len(previous), len(self.header.labels)) for previous in previous_rows]
            lacks_cells = len(row) < min(widths, default=0)
        column = len(row) - 1
        previous_cells = [previous[column] for previous in previous_rows if column < len(previous)]
        if not lacks_cells and not (
            column in self.column_names
            and not line.endswith('"')
            and is_truncated_cell(row[column], previous_cells)
        ):
            return
        location = f"line {self.first_line_number + index}, {quote_text(line)}"
        # One observation fewer is harmless. A missing row changes a function or a list of points.
        if not self._spec.fields or (self._spec.is_function and not lacks_cells):
            raise InputError(
                f"{location}, has no line break and looks truncated. Remove it, or end it with a "
                "line break if it is complete."
            )
        self._skip_lines([index])
        self._notes.append(f"Skipped {location}, which has no line break and looks truncated.")
