"""Size limits on data files, and the tolerance for coordinates outside the domain."""

import numpy as np

from lossjump.core.observations import DOMAIN_TOLERANCE
from lossjump.errors import InputError

MAX_FILE_BYTES = 1_000_000_000
MAX_ARRAY_BYTES = 1_000_000_000
MAX_ROWS = 10_000_000
COORDINATE_TOLERANCE = DOMAIN_TOLERANCE

type Span = tuple[float, float]


def is_within_span(values: np.ndarray, span: Span) -> bool:
    """Return whether all non-NaN `values` are in `span`, to COORDINATE_TOLERANCE of its length."""
    tolerance = COORDINATE_TOLERANCE * (span[1] - span[0])
    return bool(
        span[0] - tolerance <= np.nanmin(values) and np.nanmax(values) <= span[1] + tolerance
    )


def describe_span_violation(values: np.ndarray, span: Span) -> str:
    """Return a message fragment that gives the range of `values` and the domain `span`."""
    return f"{describe_range(values)}, outside the domain {format_span(span)}"


def describe_range(values: np.ndarray) -> str:
    """Return "runs from MIN to MAX" for the non-NaN `values`."""
    return f"runs from {np.nanmin(values):.12g} to {np.nanmax(values):.12g}"


def format_span(span: Span) -> str:
    """Return `span` as "[LOW, HIGH]"."""
    return f"[{span[0]:.12g}, {span[1]:.12g}]"


def check_size(size: int, limit: int, unit: str) -> None:
    """Raise InputError if `size` exceeds `limit`. `unit` names what is counted, such as "bytes"."""
    if size > limit:
        raise InputError(f"{size:,} {unit} is over the limit of {limit:,}. Save a subsample.")
