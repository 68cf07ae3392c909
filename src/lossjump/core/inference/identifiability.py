"""Identifiable sums and products of constants that are not identifiable individually."""

from typing import Any

import numpy as np
from scipy.linalg import null_space

from lossjump.core.pde.expressions import make_symbol
from lossjump.core.pde.problem import PDE

# A constant takes part in a combination from this fraction of its largest coefficient.
MIN_RELATIVE_COEFFICIENT = 0.02
SINGULAR_VALUE_TOLERANCE = 1e-6  # relative to the largest, of a matrix with unit columns
MIN_PIVOT = 0.05
# Integer coefficients are at most this large, and match the computed ones to this tolerance.
MAX_INTEGER_COEFFICIENT = 4
INTEGER_RTOL = 0.01


def find_identifiable_combinations(
    problem: PDE,
    values: np.ndarray,
    unidentifiable_directions: np.ndarray,
    unidentifiable_mask: np.ndarray,
    covariance: np.ndarray,
) -> list[dict[str, Any]]:
    """Return the combinations of unidentifiable constants that the data determine.

    Args:
        problem: The problem, with k unknown constants.
        values: (k,). Their estimates.
        unidentifiable_directions: (k, any). Spans the changes to which the data are insensitive.
        unidentifiable_mask: (k,). True for each constant that is not identifiable.
        covariance: (k, k). The covariance of `values`.

    Returns:
        For each combination, its `constants`, and an `expression` such as "h/k" with its `value`
        and `standard_error`. The last three are None if it is no simple sum or product.
    """
    mask = unidentifiable_mask
    names = np.array(list(problem.unknowns))[mask]
    scale = np.where(values, np.abs(values), 1)[mask]
    values, covariance = values[mask], covariance[np.ix_(mask, mask)]
    combinations = []
    for row in _compute_complement_basis(unidentifiable_directions[mask] / scale[:, None]):
        support = np.abs(row) > MIN_RELATIVE_COEFFICIENT * np.abs(row).max()
        if support.sum() < 2:
            continue
        entry: dict[str, Any] = dict.fromkeys(("expression", "value", "standard_error"))
        gradient = np.zeros(len(row))
        coefficients = _scale_to_integers((row / scale)[support])
        exponents = _scale_to_integers((row * np.sign(values))[support])
        if coefficients is not None and _depends_only_on_sum(problem, names[support], coefficients):
            expression = _format_sum(names[support], coefficients)
            entry.update(expression=expression, value=coefficients @ values[support])
            gradient[support] = coefficients
        elif exponents is not None and values[support].all():
            product = np.prod(values[support] ** exponents)
            entry.update(expression=_format_product(names[support], exponents), value=product)
            gradient[support] = product * exponents / values[support]
        if gradient.any():
            error = float(np.sqrt(max(gradient @ covariance @ gradient, 0)))
            entry.update(value=float(entry["value"]), standard_error=error)
        combinations.append({"constants": names[support].tolist(), **entry})
    return combinations


def _compute_complement_basis(columns: np.ndarray) -> np.ndarray:
    """Return rows in reduced echelon form that span the orthogonal complement of `columns`."""
    unit_columns = columns / np.maximum(np.linalg.norm(columns, axis=0), 1e-300)
    rows = null_space(unit_columns.T, SINGULAR_VALUE_TOLERANCE).T
    for index in range(len(rows)):
        pivot_column = np.argmax(np.abs(rows[index:]).max(axis=0) > MIN_PIVOT)
        pivot_index = index + int(np.abs(rows[index:, pivot_column]).argmax())
        rows[[index, pivot_index]] = rows[[pivot_index, index]]
        pivot_row = rows[index] / rows[index, pivot_column]
        rows -= np.outer(rows[:, pivot_column], pivot_row)
        rows[index] = pivot_row
    return rows


def _scale_to_integers(row: np.ndarray) -> np.ndarray | None:
    """Return a multiple of `row` in small nonzero integers, or None if there is none."""
    if not row.all():
        return None
    for smallest_entry in (1, 2):
        scaled = smallest_entry * row / np.abs(row).min() * np.sign(row[0])
        is_small = np.abs(scaled).max() < MAX_INTEGER_COEFFICIENT + 0.5
        if is_small and np.allclose(scaled, scaled.round(), rtol=INTEGER_RTOL):
            return scaled.round().astype(int)
    return None


def _depends_only_on_sum(problem: PDE, names: np.ndarray, coefficients: np.ndarray) -> bool:
    """Return whether `problem` contains the constants `names` only as sum(coefficients * names).

    At equal values a sum and a product have parallel gradients, so this is decided symbolically.
    """
    first, *others = (make_symbol(str(name)) for name in names)
    expressions = [
        expression
        for expression in (*problem.equations, *problem.conditions)
        if expression.has(first, *others)
    ]
    return bool(expressions) and all(
        (
            int(coefficient) * expression.diff(first)
            - int(coefficients[0]) * expression.diff(other)
        ).expand()
        == 0
        for expression in expressions
        for other, coefficient in zip(others, coefficients[1:], strict=True)
    )


def _format_sum(names: np.ndarray, coefficients: np.ndarray) -> str:
    """Return text such as "h - 2*k"."""
    terms = (
        f"{'-' if factor < 0 else '+'} {f'{abs(factor)}*' if abs(factor) > 1 else ''}{name}"
        for name, factor in zip(names, coefficients, strict=True)
    )
    return " ".join(terms).removeprefix("+ ")


def _format_product(names: np.ndarray, exponents: np.ndarray) -> str:
    """Return text such as "h^2/k"."""
    terms = (
        f"{'/' if power < 0 else '*'}{name}{f'^{abs(power)}' if abs(power) > 1 else ''}"
        for name, power in sorted(zip(names, exponents, strict=True), key=lambda term: term[1] < 0)
    )
    return "".join(terms).removeprefix("*")
