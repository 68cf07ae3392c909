"""The elementary functions from which expressions are built.

They define their derivatives and no simplification rules. The functions of sympy rewrite their
arguments, which turns exp(1000*x - 1000) into 0 times infinity and can take exponential time.

A class's lowercase name is its operator in a `Formula`. Names also determine how sympy orders the
terms of a sum, so renaming a class can change the rounding of results.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import sympy

from lossjump.core.pde.formula import evaluate_formula

_PRECISION_BITS = 200
_MAX_SYMPY_EXPONENT = 4


def to_precise_float(value: float) -> sympy.Expr:
    """Return `value` as an extended-precision sympy number, or NaN if it is not finite.

    The extra bits keep the expansion of a product such as c*(t - 1.8e9) free of rounding error.
    """
    if math.isfinite(value):
        return sympy.Float(float(value), precision=_PRECISION_BITS)
    return sympy.nan


def make_symbol(name: str) -> sympy.Symbol:
    """Return the real symbol called `name`."""
    return sympy.Symbol(name, real=True)


class ElementaryFunction(sympy.Function):
    """A function that is evaluated if all its arguments are numbers, and is otherwise inert."""

    # Maps the arguments to the partial derivative with respect to each of them.
    compute_partials: ClassVar[Callable[..., tuple[Any, ...]]]

    @classmethod
    def eval(cls, *args: sympy.Expr) -> sympy.Expr | None:
        """Return the value if all `args` are numbers, else None. sympy calls it on construction."""
        if not all(arg.is_Number for arg in args):
            return None
        scope, operands = {"z": np.array([float(args[0])])}, ["z", *map(float, args[1:])]
        operator = getattr(cls, "interpolant", cls.__name__.lower())
        with np.errstate(all="ignore"):
            return to_precise_float(evaluate_formula((operator, *operands), scope)[0])

    def apply_chain_rule(self, argument_derivatives: list[sympy.Expr]) -> sympy.Expr:
        """Return the derivative of this call, given `argument_derivatives`, one per argument."""
        partials = type(self).compute_partials(*self.args)
        return sympy.Add(
            *(
                partial * derivative
                for partial, derivative in zip(partials, argument_derivatives, strict=True)
                if derivative != 0
            )
        )

    def _eval_derivative(self, variable: sympy.Symbol) -> sympy.Expr:
        return self.apply_chain_rule([arg.diff(variable) for arg in self.args])


def _define_function(name: str, compute_partials: Callable[..., tuple[Any, ...]]) -> Any:
    members = {"compute_partials": compute_partials, "__module__": __name__}
    return type(name, (ElementaryFunction,), members)


sin: Any = _define_function("sin", lambda z: (cos(z),))
cos: Any = _define_function("cos", lambda z: (-sin(z),))
tan: Any = _define_function("tan", lambda z: (1 + tan(z) ** 2,))
atan: Any = _define_function("atan", lambda z: (1 / (1 + z**2),))
sinh: Any = _define_function("sinh", lambda z: (cosh(z),))
cosh: Any = _define_function("cosh", lambda z: (sinh(z),))
tanh: Any = _define_function("tanh", lambda z: (1 - tanh(z) ** 2,))
exp: Any = _define_function("exp", lambda z: (exp(z),))
log: Any = _define_function("log", lambda z: (1 / z,))
erf: Any = _define_function(
    "erf", lambda z: (to_precise_float(2 / math.sqrt(math.pi)) * exp(-(z**2)),)
)
# sinc(z, order) is the derivative of sin(z)/z of that order.
sinc: Any = _define_function("sinc", lambda z, order: (sinc(z, order + 1), 0))
sign: Any = _define_function("sign", lambda z: (0,))
Abs: Any = _define_function("Abs", lambda z: (sign(z),))
power: Any = _define_function(
    "power", lambda z, p: (p * make_power(z, p - 1), power(z, p) * log(z))
)
# These two equal z^p and log(z) above a small positive threshold, and are finite below it.
odd_power: Any = _define_function(
    "odd_power",
    lambda z, p, threshold: (
        where(Abs(z) - threshold, p, 1) * power(most(Abs(z), threshold), p - 1),
        odd_power(z, p, threshold) * log(most(Abs(z), threshold)),
        0,
    ),
)
soft_log: Any = _define_function(
    "soft_log", lambda z, threshold: (1 / (threshold + Abs(z - threshold)), 0)
)
# The value of z at the other point of a pair from `Region.sample_pairs`.
across: Any = _define_function("across", lambda z: (0,))


def make_power(base: sympy.Expr, exponent: Any) -> sympy.Expr:
    """Return `base` to the power `exponent`.

    Only small integer exponents use sympy's `Pow`, because it distributes over a product's factors.
    """
    exponent = sympy.sympify(exponent)
    small_integers = range(-_MAX_SYMPY_EXPONENT, _MAX_SYMPY_EXPONENT + 1)
    if exponent.is_Number and float(exponent) in small_integers:
        return base ** int(exponent)
    return power(base, exponent)


class where(ElementaryFunction):
    """where(level_set, a, b) is a where `level_set` is positive, and b elsewhere."""

    @classmethod
    def eval(cls, *args: sympy.Expr) -> sympy.Expr | None:
        """Return the selected branch if `args` determine it, else None."""
        level_set, if_positive, otherwise = args
        if level_set is sympy.nan:
            return level_set
        if level_set.is_Number:
            return if_positive if level_set > 0 else otherwise
        return if_positive if if_positive == otherwise else None

    def apply_chain_rule(self, argument_derivatives: list[sympy.Expr]) -> sympy.Expr:
        """Return the active branch's entry of `argument_derivatives`, without a Dirac delta."""
        return where(self.args[0], *argument_derivatives[1:])


class least(ElementaryFunction):
    """The elementwise minimum of two expressions."""

    def apply_chain_rule(self, argument_derivatives: list[sympy.Expr]) -> sympy.Expr:
        """Return the smaller argument's entry of `argument_derivatives`."""
        return where(self.args[1] - self.args[0], *argument_derivatives)


class most(ElementaryFunction):
    """The elementwise maximum of two expressions."""

    def apply_chain_rule(self, argument_derivatives: list[sympy.Expr]) -> sympy.Expr:
        """Return the larger argument's entry of `argument_derivatives`."""
        return where(self.args[0] - self.args[1], *argument_derivatives)


class Diff(sympy.Function):
    """Diff(expression, axis) is an unexpanded derivative.

    It preserves the form of an equation, which determines what is continuous at an interface.
    """


DISCONTINUOUS_FUNCTIONS = (where, sign)
PIECEWISE_FUNCTIONS = (*DISCONTINUOUS_FUNCTIONS, Abs, least, most)


def get_level_set(piecewise_term: sympy.Expr) -> sympy.Expr:
    """Return the expression that is zero where `piecewise_term` changes its branch."""
    first = piecewise_term.args[0]
    return first - piecewise_term.args[1] if isinstance(piecewise_term, least | most) else first
