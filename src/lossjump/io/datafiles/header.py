"""Find the header line and the separator of a text table."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass

from lossjump.errors import InputError
from lossjump.io.datafiles.columns import ColumnSpec, fold_text, normalize_label, quote_text

# A spreadsheet's #N/A or #DIV/0! in the first column does not start a comment.
COMMENT_PATTERN = re.compile(r"\s*(#(?!N/A|[A-Z/0]+[!?])|%|//|```)")
SEPARATORS = "\t;, "
MAX_HEADER_LINE = 1000
_NUMERIC_PREFIX = re.compile(r"[-+\u2212]?[.,]?\d")


@dataclass(frozen=True)
class Header:
    """The column names of a text table, and how its rows are split."""

    line_number: int
    """Counted from 1."""
    labels: list[str]
    separator: str
    """The separator of the rows, which a commented header need not share."""
    width: int
    """The count of columns that may be non-empty, named or not."""


def is_blank(line: str) -> bool:
    """Return whether `line` holds only separators, quotes and whitespace."""
    return not line.strip(SEPARATORS + '"').strip()


def split_cells(line: str, separator: str) -> list[str]:
    """Return the stripped cells of `line`. A space as `separator` stands for any whitespace."""
    line = " ".join(line.split()) if separator == " " else line
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def split_labels(line: str, separator: str) -> list[str]:
    """Return the column names in the header `line`, split at `separator`."""
    if separator == " ":
        # A unit, and COMSOL's "@ t=0, k=1", belong to the preceding name.
        line = re.sub(r"\s(?=[(\[])", "", " ".join(line.split()))
        line = re.sub(
            r" ?@ ?(\d+: )?((\w+=\S+[,;] )*)", lambda match: "@" + match[2].replace(" ", ""), line
        )
    labels = split_cells(line.lstrip("#%/ "), separator)
    while labels and not labels[-1]:
        labels.pop()
    return labels


def _matches_width(row: str, separator: str, label_count: int, width: int) -> bool:
    cells = split_cells(row, separator)
    return len(cells) >= label_count and not any(cells[width:])


def _is_data_row(line: str, header: Header, aliases: set[str]) -> bool:
    """Return whether each column of `header` in `aliases` starts with a number in `line`."""
    cells = split_cells(line, header.separator)
    return all(
        index < len(cells) and _NUMERIC_PREFIX.match(cells[index])
        for index, label in enumerate(header.labels)
        if normalize_label(label) in aliases
    )


def find_header(lines: Sequence[str], spec: ColumnSpec, separators: str) -> Header:
    """Return the line of `lines` that best matches the names in `spec` and the next row's width.

    Each of `separators` is tried. A title can contain every name too, so the last of equally
    ranked lines is chosen, unless it repeats a header that already has data rows.
    """
    axis_aliases, field_aliases = (
        {alias for name in names for alias in spec.get_aliases(name)}
        for names in (spec.axes, spec.fields)
    )
    aliases = axis_aliases | field_aliases
    leading_lines = [
        (number, line)
        for number, line in enumerate(lines[:MAX_HEADER_LINE], 1)
        if not is_blank(line)
    ]
    rows = [(number, line) for number, line in leading_lines if not COMMENT_PATTERN.match(line)]
    best_header, best_rank = None, (False, False, False, 0, 0, False)
    is_final = has_data = False
    for line_number, line in leading_lines:
        next_row = next((row for number, row in rows if number > line_number), "")
        is_comment, is_candidate = bool(COMMENT_PATTERN.match(line)), False
        folded_line = fold_text(line)
        for separator in separators if any(alias in folded_line for alias in aliases) else "":
            labels = split_labels(line, separator)
            names = set(map(normalize_label, labels)) & aliases
            if not names:
                continue
            is_candidate = True
            if (
                best_header
                and has_data
                and names == set(map(normalize_label, best_header.labels)) & aliases
            ):
                continue
            # numpy's savetxt writes the header as given, whatever separates the rows.
            options = separator + (SEPARATORS if is_comment and separator not in next_row else "")
            # A sheet may have remarks beside its table. Between commas, those could be decimals.
            width = len(split_cells(line, separator) if separator in "\t;" else labels)
            row_separator = next(
                (
                    option
                    for option in options
                    if _matches_width(next_row, option, len(labels), width)
                ),
                "",
            )
            has_axes = [not names.isdisjoint(spec.get_aliases(axis)) for axis in spec.axes]
            is_complete = (any if spec.is_function else all)(has_axes) and len(labels) > 1
            has_width = bool(row_separator)
            rank = (is_complete, has_width, not is_comment, len(names), line_number, all(labels))
            if rank > best_rank:
                best_header = Header(line_number, labels, row_separator or separator, width)
                best_rank, has_data = rank, False
                is_final = is_complete and has_width and not names.isdisjoint(field_aliases)
        if best_header and not is_candidate and not is_comment:
            if is_final:
                break
            has_data = has_data or _is_data_row(line, best_header, aliases)
    if best_header:
        return best_header
    if not leading_lines:
        raise InputError("there is no header and no data. Export the file again.")
    line_number, line = (rows or leading_lines)[0]
    expected = [*spec.axes, *spec.fields]
    raise InputError(
        f"no header names the columns {', '.join(expected)}; line {line_number} "
        f"is {quote_text(line)}. Put such a header above one row per point, or set "
        f"`columns: {{{expected[0]}: NAME, ...}}` if the columns have other names."
    )
