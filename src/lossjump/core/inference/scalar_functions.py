"""Compiles formulas to Python functions of floats, for an integrator's inner loop.

The generated source contains no user text: variables and functions are numbered, and the rest is
numbers and operators.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lossjump.core.pde.formula import Formula, evaluate_formula

# The work of a call, of each node of a formula, and of a function that NumPy evaluates.
CALL_WORK, NODE_WORK, NUMPY_WORK = 2.5e-6, 3e-8, 5e-5


def _compute_power(base: float, exponent: float) -> float:
    """Return `base` ** `exponent`, where a root of a base that overshot zero is a root of zero."""
    return math.pow(base if base >= 0 or exponent == round(exponent) else 0.0, exponent)


_INFIX_OPERATORS = {"add": " + ", "mul": " * ", "pow": " ** "}
_FUNCTIONS: dict[Any, Callable[..., float]] = {
    **{
        name: getattr(math, name)
        for name in ("sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "exp", "log", "erf")
    },
    "abs": abs,
    "least": min,
    "most": max,
    "power": _compute_power,
    "sign": lambda z: (z > 0) - (z < 0),
}


class ScalarFunction(NamedTuple):
    """`evaluate` may raise ArithmeticError or ValueError. `work` is the cost of one call."""

    evaluate: Callable[..., list[float]]
    work: float


def compile_scalar_function(
    arguments: Sequence[str], assignments: Mapping[str, Formula], results: Sequence[Formula]
) -> ScalarFunction:
    """Return a function of the symbols `arguments` that returns the values of `results`.

    `assignments` defines further symbols, each from the arguments and the symbols before it.
    """
    variables = {name: f"v{index}" for index, name in enumerate([*arguments, *assignments])}
    namespace: dict[str, Any] = {"inf": math.inf, "nan": math.nan}
    work = CALL_WORK

    def format_formula(formula: Formula) -> str:
        nonlocal work
        work += NODE_WORK
        if not isinstance(formula, tuple):
            return variables[formula] if isinstance(formula, str) else f"({formula!r})"
        operator, operands = formula[0], [format_formula(operand) for operand in formula[1:]]
        if operator in _INFIX_OPERATORS:
            return f"({_INFIX_OPERATORS[operator].join(operands)})"
        if operator == "where":
            return f"({operands[1]} if {operands[0]} > 0 else {operands[2]})"
        work += 0 if operator in _FUNCTIONS else NUMPY_WORK
        name = f"f{len(namespace)}"
        namespace[name] = _FUNCTIONS.get(operator) or _wrap_array_operator(operator)
        return f"{name}({', '.join(operands)})"

    lines = [
        f"def evaluate({', '.join(variables[name] for name in arguments)}):",
        *(f"{variables[name]} = {format_formula(each)}" for name, each in assignments.items()),
        f"return [{', '.join(map(format_formula, results))}]",
    ]
    exec("\n    ".join(lines), namespace)
    return ScalarFunction(namespace["evaluate"], work)


def _wrap_array_operator(operator: Any) -> Callable[..., float]:
    """Return the `operator` of a `Formula`, such as a table's interpolant, for float operands."""
    return lambda first, *others: float(
        evaluate_formula((operator, "z", *map(float, others)), {"z": np.array([first])})[0]
    )
