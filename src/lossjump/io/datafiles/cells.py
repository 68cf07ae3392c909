"""Parse the cells of a text table as numbers.

Cells come in blocks, each one string joined by NUL, which takes a fraction of a list's memory.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from lossjump.errors import InputError
from lossjump.io.datafiles.columns import quote_text

NA_VALUES = {
    convert_case(token): "nan"
    for token in ("", "-", "--", "na", "n/a", "#n/a", "nan", "null", "none", "missing")
    for convert_case in (str.lower, str.upper, str.title)
}
NUMBER_PATTERN = re.compile(r"[-+\u2212]?[.,]?\d[\d.,]*([eEdD][-+\u2212]?\d+)?")
_MARK_NAMES = {".": "point", ",": "comma"}
_GROUPED_NUMBER = {
    mark: re.compile(rf"[-+\u2212]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+([{other}]\d*)?")
    for mark, other in (".,", ",.")
}
_UNGROUPED_INTEGER = re.compile(r"[-+\u2212]?\d{1,3}")
_SPACED_NUMBER = re.compile(r"[-+\u2212]?[1-9]\d{0,2}(\s\d{3})+([.,]\d*)?")
_FULLWIDTH_TO_ASCII = str.maketrans("\uff0b\uff0d\uff0e", "+-.")
_TO_PYTHON_FLOAT = str.maketrans(",\u2212d", ".-e")


def _iterate_cells(blocks: Sequence[str]) -> Iterator[str]:
    return (cell.strip() for block in blocks for cell in block.split("\0"))


def detect_decimal_separator(
    blocks: Sequence[str],
    separator: str,
    format_location: Callable[[int], str],
    column_count: int = 1,
) -> str:
    """Return the mark of the first number in which it cannot be a thousands separator.

    Without such a number, the mark is a point, unless the cells suggest digit grouping.

    Args:
        blocks: The cells, row by row.
        separator: The table's column separator.
        format_location: Names the cell with a given index, for messages.
        column_count: Cells per row.

    Raises:
        InputError: Every mark may separate thousands, and one is a comma, a point between
            semicolons, or a point in a column that also holds integers, as in 800 and 1.000.
    """
    suspect_marks = "," if separator == "," else ",."
    if not any(mark in block for block in blocks for mark in suspect_marks):
        return "."
    examples: dict[tuple[str, int], tuple[int, str]] = {}  # (mark, column) -> first index and cell
    integer_columns = set()
    for index, cell in enumerate(_iterate_cells(blocks)):
        if _UNGROUPED_INTEGER.fullmatch(cell):
            integer_columns.add(index % column_count)
        for mark in _MARK_NAMES:
            if mark in cell and (NUMBER_PATTERN.fullmatch(cell) or _SPACED_NUMBER.fullmatch(cell)):
                if not _GROUPED_NUMBER[mark].fullmatch(cell):
                    return mark
                examples.setdefault((mark, index % column_count), (index, cell))
    for (mark, column), (index, cell) in examples.items():
        if mark in suspect_marks and (mark == "," or separator == ";" or column in integer_columns):
            raise InputError(
                f"{format_location(index)}: the {_MARK_NAMES[mark]} in {quote_text(cell)} may mark "
                'decimals or thousands. Set `decimal: ","` or `decimal: "."`.'
            )
    return "."


def parse_numbers(
    blocks: Sequence[str],
    decimal_separator: str,
    allow_grouping: bool,
    format_location: Callable[[int], str],
) -> np.ndarray:
    """Return every cell in `blocks` as a float, or NaN for a missing value.

    With `allow_grouping`, the mark that is not the `decimal_separator` may separate thousands;
    without, only in a cell that has both marks.
    `format_location` names the cell with a given index, for messages.
    """
    other_mark = "," if decimal_separator == "." else "."
    grouped_number = _GROUPED_NUMBER[other_mark]

    def parse_cell(index: int, cell: str) -> float:
        text = cell.lower() if cell.isascii() else cell.lower().translate(_FULLWIDTH_TO_ASCII)
        if text in NA_VALUES:
            return np.nan
        if (allow_grouping or decimal_separator in text) and grouped_number.fullmatch(text):
            text = text.replace(other_mark, "")
        elif _SPACED_NUMBER.fullmatch(text):
            text = "".join(text.split())
        if other_mark not in text and "_" not in text:
            with suppress(ValueError):
                return float(text.translate(_TO_PYTHON_FLOAT))
        hint = "Write a plain number such as -1.5e3, or leave the cell empty for a gap."
        if NUMBER_PATTERN.fullmatch(cell) and other_mark in cell:
            hint = (
                f"The file is read with a decimal {_MARK_NAMES[decimal_separator]}. Use one mark "
                f'throughout, or set `decimal: "{decimal_separator}"` if the '
                f"{_MARK_NAMES[other_mark]} separates thousands."
            )
        raise InputError(f"{format_location(index)}: {quote_text(cell)} is not a number. {hint}")

    arrays, offset = [], 0
    for block in blocks:
        numbers = None
        if other_mark not in block and "_" not in block:
            cells = block.replace(",", ".").split("\0")
            with suppress(ValueError):
                numbers = [float(NA_VALUES.get(cell, cell)) for cell in cells]
        numbers = numbers or [
            parse_cell(*item) for item in enumerate(_iterate_cells([block]), offset)
        ]
        arrays.append(np.array(numbers))
        offset += len(numbers)
    return np.concatenate(arrays)
