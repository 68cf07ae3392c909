"""Detect a truncated cell, by comparison with the cells above it."""

import re
import sys
from collections.abc import Sequence
from itertools import pairwise

from lossjump.io.datafiles.cells import NA_VALUES, NUMBER_PATTERN
from lossjump.io.datafiles.timestamps import is_timestamp

_MIN_SAMPLE_SIZE = 5  # Fewer cells do not establish a column's number format.
_MIN_LOST_DIGITS = 3  # The shortest form of a random number omits this many zeros once in 1,000.
_OUTLIER_STEP_RATIO = 3  # A step this many times the largest earlier step is an outlier.
_PREDICTION_TOLERANCE = 0.01  # For a linear extrapolation, in units of the last digit.
_FRACTION = re.compile(r"[.,].*")
_INTEGER = re.compile(r"[-+]?[1-9]\d*")


def is_truncated_cell(cell: str, previous_cells: Sequence[str]) -> bool:
    """Return whether `cell` is visibly the prefix of a cell like `previous_cells`, in row order."""
    values = [value for value in previous_cells if value not in NA_VALUES]
    if not values or not cell:
        return False
    if all(map(is_timestamp, values)):
        return _is_truncated_timestamp(cell, values)
    if not all(map(NUMBER_PATTERN.fullmatch, values)):
        return False
    if not NUMBER_PATTERN.fullmatch(cell):
        return bool(NUMBER_PATTERN.fullmatch(cell + "0")) and cell not in NA_VALUES
    if len(values) < _MIN_SAMPLE_SIZE:
        return False
    try:
        *numbers, number = (float(text.replace(",", ".")) for text in (*values, cell))
    except ValueError:  # digit grouping or a Fortran exponent
        return _is_fraction_truncated(cell, values, is_predicted=False)
    # An exact value, such as the 1.0 that ends a grid, is short without being truncated.
    resolution = 10.0 ** -len(_get_fraction(cell)[1:])
    is_predicted = abs(2 * numbers[-1] - numbers[-2] - number) < _PREDICTION_TOLERANCE * resolution
    return _is_fraction_truncated(cell, values, is_predicted=is_predicted) or (
        bool(_INTEGER.fullmatch(cell)) and _is_integer_truncated(number, numbers)
    )


def _is_truncated_timestamp(cell: str, values: Sequence[str]) -> bool:
    pattern, *previous_patterns = (re.sub(r"\d", "0", text) for text in (cell, *values))
    return pattern not in previous_patterns and previous_patterns[-1].startswith(pattern)


def _get_fraction(number: str) -> str:
    """Return the end of `number` from its decimal mark on, including any exponent."""
    match = _FRACTION.search(number)
    return match[0] if match else ""


def _is_fraction_truncated(cell: str, values: Sequence[str], *, is_predicted: bool) -> bool:
    """Return whether `cell` has fewer digits after the decimal mark than the format of `values`.

    `is_predicted` says that `cell` equals their linear extrapolation, and so may be exact.
    """
    fractions = list(map(_get_fraction, values))
    lengths = sorted(map(len, fractions))
    length = len(_get_fraction(cell))
    # A padding zero or an exponent shows that the writer uses a fixed format.
    if lengths[0] == lengths[-1] and any(re.search(r"0$|[eEdD]", text) for text in fractions):
        return length < lengths[0]
    return not is_predicted and length + _MIN_LOST_DIGITS <= lengths[0]


def _is_integer_truncated(prefix: float, numbers: Sequence[float]) -> bool:
    """Return whether `prefix` is an outlier that more digits would fit in: 7 after 81, 80, 79."""
    tolerance = _OUTLIER_STEP_RATIO * max(abs(b - a) for a, b in pairwise(numbers))
    magnitude, last = abs(prefix), abs(numbers[-1])
    return (
        prefix * numbers[-1] > 0
        and last - magnitude > tolerance
        and any(
            magnitude * 10.0**count - tolerance <= last <= (magnitude + 1) * 10.0**count + tolerance
            for count in range(1, sys.float_info.dig)
        )
    )
