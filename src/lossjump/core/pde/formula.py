"""Expressions as nested tuples, which NumPy, torch and torch.compile can all evaluate."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import sympy

# A number, a symbol's name, or (operator, *operands). The operator is a name or a callable.
Formula = float | str | tuple[Any, ...]

_SINC_SERIES_DEGREE = 28
_SINC_SERIES_RADIUS = 2


def to_formula(expression: sympy.Expr) -> Formula:
    """Return `expression` as a `Formula`. A number that is not real becomes NaN."""
    if expression.is_Symbol:
        return str(expression.name)
    if expression.is_Atom:
        return float(expression) if expression.is_extended_real else math.nan
    # The operator of a table is its interpolant, not a name.
    operator = getattr(expression, "interpolant", type(expression).__name__.lower())
    return (operator, *map(to_formula, expression.args))


def evaluate_formula(formula: Formula, scope: Mapping[str, Any], library: Any = np) -> Any:
    """Return the value of `formula`, which is a float if the formula is constant.

    `scope` maps each symbol's name to its value. `library` is the module numpy or torch.
    """
    if isinstance(formula, float):
        return formula
    if isinstance(formula, str):
        return scope[formula]
    operator = formula[0]
    result, *operands = [evaluate_formula(operand, scope, library) for operand in formula[1:]]
    if operator in ("pow", "power"):
        return result ** operands[0]
    if operator in ("add", "mul"):
        for operand in operands:
            result = result + operand if operator == "add" else result * operand
        return result
    if not isinstance(operator, str):
        return operator(result, *operands)
    if operator in _CUSTOM_FUNCTIONS:
        return _CUSTOM_FUNCTIONS[operator](library, result, *operands)
    return getattr(library, operator)(result)


def evaluate_expression(
    expression: sympy.Expr, scope: Mapping[str, Any], point_count: int
) -> np.ndarray:
    """Return the values of `expression`, (point_count,), with NaN where it is not real.

    `scope` maps each symbol's name to a number or to an array of length `point_count`.
    """
    arrays = {name: np.asarray(value, dtype=float) for name, value in scope.items()}
    with np.errstate(all="ignore"):
        values = evaluate_formula(to_formula(expression), arrays)
        return np.broadcast_to(values, (point_count,)).astype(float)


def _evaluate_where(library: Any, level_set: Any, if_positive: Any, otherwise: Any) -> Any:
    # Adding this zero propagates NaN, and gives two scalar branches the dtype of `level_set`.
    zero = 0 * level_set.clip(-1, 1)
    return library.where(level_set > 0, if_positive + zero, otherwise + zero)


def _evaluate_soft_log(library: Any, z: Any, threshold: float) -> Any:
    """Return log(z) above `threshold`, and its point reflection about `threshold` below."""
    mirrored = library.log(threshold + abs(z - threshold))
    return library.where(z > threshold, mirrored, 2 * math.log(threshold) - mirrored)


def _evaluate_erf(library: Any, z: Any) -> Any:
    if library is not np:
        return library.erf(z)
    from scipy.special import erf  # slow to import, and rarely needed

    return erf(z)


def _evaluate_sinc(library: Any, z: Any, order: float) -> Any:
    """Return the derivative of sin(z)/z of the given `order`.

    Near 0 the recurrence suffers from cancellation, so the Taylor series is used there.
    """
    n = int(order)
    series = 0 * z
    for k in range(_SINC_SERIES_DEGREE + n % 2, -1, -2):
        series = series * z * z + (-1) ** ((k + n) // 2) / (math.factorial(k) * (k + n + 1))
    sine_derivatives = (library.sin(z), library.cos(z), -library.sin(z), -library.cos(z))
    recurrence = sine_derivatives[0] / z
    for k in range(1, n + 1):
        recurrence = (sine_derivatives[k % 4] - k * recurrence) / z
    return library.where(abs(z) < _SINC_SERIES_RADIUS, series * z if n % 2 else series, recurrence)


# The operators that are not a plain call of the library's function of the same name.
_CUSTOM_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "where": _evaluate_where,
    "least": lambda library, a, b: _evaluate_where(library, a - b, b, a),
    "most": lambda library, a, b: _evaluate_where(library, a - b, a, b),
    "odd_power": lambda _, z, p, threshold: z * abs(z).clip(min=threshold) ** (p - 1),
    "soft_log": _evaluate_soft_log,
    "erf": _evaluate_erf,
    "sinc": _evaluate_sinc,
    "across": lambda _, z: z.reshape(-1, 2)[:, ::-1].ravel(),
}
