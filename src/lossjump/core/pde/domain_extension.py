"""Extends roots, powers and logarithms to the negative arguments that occur during training."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import sympy

from lossjump.core.pde.formula import evaluate_expression
from lossjump.core.pde.functions import (
    Abs,
    log,
    make_symbol,
    most,
    odd_power,
    power,
    soft_log,
    to_precise_float,
)
from lossjump.core.pde.problem import PDE

# Relative to an argument's typical magnitude. Above it, each function keeps its values.
EXTENSION_THRESHOLD = 1e-8


def extend_domain(
    problem: PDE, expression: sympy.Expr, scope: Mapping[str, Any], point_count: int
) -> sympy.Expr:
    """Return `expression` with finite values and derivatives for any values of the fields.

    A positive power is extended as an odd function, and a logarithm by point reflection. Both
    remain increasing, so the residual's gradient drives a negative network output upward.

    Args:
        problem: Defines the fields and fitted constants. Only functions of those are extended.
        expression: An equation or a condition.
        scope: Typical values of each symbol, which set the magnitude of each argument.
        point_count: The length of the arrays in `scope`.
    """
    if expression.is_Atom:
        return expression
    args = [extend_domain(problem, arg, scope, point_count) for arg in expression.args]
    base, exponent = args[0], args[-1]
    is_fractional_power = isinstance(expression, power) and not (
        exponent.is_Number and float(exponent).is_integer()
    )
    needs_positive_base = is_fractional_power or isinstance(expression, log)
    if not (
        needs_positive_base
        and (problem.find_derivatives(base) or base.has(*map(make_symbol, problem.unknowns)))
    ):
        return expression if tuple(args) == expression.args else expression.func(*args)
    magnitudes = np.abs(evaluate_expression(base, scope, point_count))
    magnitudes = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]
    scale = to_precise_float(np.median(magnitudes) if len(magnitudes) else 1.0)
    threshold = to_precise_float(EXTENSION_THRESHOLD)
    if not is_fractional_power:
        return log(scale) + soft_log(base / scale, threshold)
    if not exponent.is_Number:
        return odd_power(base, exponent, scale * threshold)
    base = base / scale
    return scale**exponent * (
        power(most(Abs(base), threshold), exponent)
        if exponent < 0
        else odd_power(base, exponent, threshold)
    )
