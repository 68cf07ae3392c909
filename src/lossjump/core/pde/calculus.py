"""Symbolic differentiation, with a limit on the size of the resulting expressions."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial

import sympy

from lossjump.core.pde.coordinates import CoordinateSystem
from lossjump.core.pde.functions import Diff, ElementaryFunction, make_symbol
from lossjump.errors import InputError

MAX_EXPRESSION_SIZE = 5000
MAX_EXPRESSION_DEPTH = 100


@lru_cache(maxsize=2**16)
def measure_expression(expression: sympy.Expr) -> tuple[int, int]:
    """Return the node count and the depth of `expression` as a tree, without shared subtrees."""
    sizes, depths = zip((0, 0), *map(measure_expression, expression.args), strict=True)
    return 1 + sum(sizes), 1 + max(depths)


def check_expression_size(expression: sympy.Expr, size_limit_factor: float = 1) -> sympy.Expr:
    """Return `expression` unchanged.

    Raises:
        InputError: Its node count or depth is over `size_limit_factor` times the limit.
    """
    size, depth = measure_expression(expression)
    if (
        size > size_limit_factor * MAX_EXPRESSION_SIZE
        or depth > size_limit_factor * MAX_EXPRESSION_DEPTH
    ):
        raise InputError(
            f"too large: with definitions and derivatives written out, the limits are "
            f"{MAX_EXPRESSION_SIZE:,} operations, nested {MAX_EXPRESSION_DEPTH} deep"
        )
    return expression


def apply_chain_rule(
    expression: sympy.Expr,
    differentiate_symbol: Callable[[sympy.Symbol], sympy.Expr],
    size_limit_factor: float = 1,
) -> sympy.Expr:
    """Return the derivative of `expression`. A piecewise function is differentiated by branch.

    Args:
        expression: An expression without `Diff` nodes.
        differentiate_symbol: Returns the derivative of a symbol.
        size_limit_factor: As in `check_expression_size`, for each subexpression's derivative.
    """
    derivatives: dict[sympy.Expr, sympy.Expr] = {}

    def differentiate_node(node: sympy.Expr) -> sympy.Expr:
        if node.is_Atom:
            return differentiate_symbol(node) if node.is_Symbol else sympy.S.Zero
        if node not in derivatives:
            derivatives[node] = check_expression_size(
                _combine_derivatives(node, [differentiate_node(arg) for arg in node.args]),
                size_limit_factor,
            )
        return derivatives[node]

    return differentiate_node(expression)


def _combine_derivatives(node: sympy.Expr, argument_derivatives: list[sympy.Expr]) -> sympy.Expr:
    """Return the derivative of `node`, given the derivative of each of its arguments."""
    args = node.args
    if all(derivative == 0 for derivative in argument_derivatives):
        return sympy.S.Zero
    if isinstance(node, ElementaryFunction):
        return node.apply_chain_rule(argument_derivatives)
    if node.is_Pow:
        return args[1] * args[0] ** (args[1] - 1) * argument_derivatives[0]
    terms = argument_derivatives
    if node.is_Mul:
        terms = [
            sympy.Mul(*args[:index], derivative, *args[index + 1 :])
            for index, derivative in enumerate(argument_derivatives)
            if derivative != 0
        ]
    return sympy.Add(*terms)


def _differentiate_symbol(variable: sympy.Symbol, symbol: sympy.Symbol) -> sympy.Expr:
    return sympy.Integer(symbol == variable)


@lru_cache(maxsize=2**12)
def differentiate(
    expression: sympy.Expr, *variables: sympy.Symbol, size_limit_factor: float = 50
) -> sympy.Expr:
    """Return the partial derivative of `expression` with respect to each of `variables` in turn.

    All other symbols are constant. The default `size_limit_factor` allows for the nodes that
    nondimensionalization adds to an expression that was within the limit.
    """
    for variable in variables:
        expression = apply_chain_rule(
            expression, partial(_differentiate_symbol, variable), size_limit_factor
        )
    return expression


class DerivativeExpander:
    """Replaces each `Diff` node of an expression by the total derivative that it denotes.

    Args:
        axes: The names of the independent variables.
        differentiate_symbol: Maps a symbol other than an axis, and an axis index, to the
            derivative of that symbol along that axis.
        coordinate_system: Defines grad, div and laplace. By default there is no space axis.

    Attributes:
        expand_derivatives: The memoized function that returns an expression without `Diff` nodes.
    """

    def __init__(
        self,
        axes: Sequence[str],
        differentiate_symbol: Callable[[sympy.Symbol, int], sympy.Expr],
        coordinate_system: CoordinateSystem | None = None,
    ) -> None:
        self.axes = [make_symbol(axis) for axis in axes]
        self.coordinate_system = coordinate_system or CoordinateSystem()
        self._differentiate_symbol = differentiate_symbol
        self.expand_derivatives = cache(self._expand_node)

    def _expand_node(self, node: sympy.Expr) -> sympy.Expr:
        if node.is_Atom:
            return node
        args = tuple(self.expand_derivatives(arg) for arg in node.args)
        if isinstance(node, Diff):
            return self._differentiate_along(*args)
        return check_expression_size(node if args == node.args else node.func(*args))

    def _differentiate_along(self, expression: sympy.Expr, axis: sympy.Symbol) -> sympy.Expr:
        def differentiate_symbol(symbol: sympy.Symbol) -> sympy.Expr:
            if symbol in self.axes:
                return sympy.Integer(symbol == axis)
            return self._differentiate_symbol(symbol, self.axes.index(axis))

        return apply_chain_rule(expression, differentiate_symbol)
