"""Resolves the names in a problem's expressions."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sympy

from lossjump.core.pde.calculus import (
    MAX_EXPRESSION_SIZE,
    DerivativeExpander,
    check_expression_size,
    differentiate,
    measure_expression,
)
from lossjump.core.pde.coordinates import CoordinateSystem
from lossjump.core.pde.expressions import NAMED_CONSTANTS, ExpressionParser, Value
from lossjump.core.pde.functions import make_symbol
from lossjump.core.pde.interfaces import check_discontinuities
from lossjump.core.pde.problem import MAX_ORDER, PDE, MultiIndex
from lossjump.core.schema import format_value
from lossjump.errors import InputError

MAX_TOTAL_SIZE = 4 * MAX_EXPRESSION_SIZE


@contextmanager
def annotate_errors(key: str, value: Any) -> Iterator[None]:
    """Prefix the message of an InputError in the block with "`key` = `value`"."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key} = {format_value(value)}: {error}") from None


class SymbolTable:
    """Parses expressions over the axes, fields and constants of `problem`, and limits their size.

    Attributes:
        expander: Expands derivatives and vector operators in `coordinate_system`.
        normal_derivatives: The field index of each placeholder symbol for u_n.
        normal_components: The axis index of each placeholder symbol for n_x, n_y and so on.
        values_by_name: The value of each name, except for derivatives such as u_x.
    """

    def __init__(self, problem: PDE, coordinate_system: CoordinateSystem) -> None:
        self._problem, self._total_size = problem, 0
        self.expander = DerivativeExpander(
            problem.axes, self._differentiate_symbol, coordinate_system
        )
        # Each condition region replaces these by the derivative along its own normal.
        self.normal_derivatives = {
            make_symbol(f"#{name}_n"): field for field, name in enumerate(problem.fields)
        }
        self.normal_components = {
            make_symbol(f"#n_{axis.symbol}"): problem.axes.index(axis.symbol.name)
            for axis in coordinate_system.axes
        }
        self._normal_symbols = {*self.normal_derivatives, *self.normal_components}
        # The user's own names, and the derivatives of a field n, take precedence over these.
        self.values_by_name: dict[str, Value] = NAMED_CONSTANTS | {
            symbol.name[1:]: symbol
            for symbol in (*self.normal_components, *self.normal_derivatives)
        }
        self.values_by_name |= {
            name: make_symbol(name) for name in (*problem.axes, *problem.fields)
        }
        self.values_by_name |= dict(problem.constants)
        self._expected_names = (
            f"an axis ({', '.join(problem.axes)}), a constant, an input, an earlier definition, a "
            f"field ({', '.join(problem.fields)}), a derivative up to order {MAX_ORDER} such as "
            f"{problem.fields[0]}_{problem.axes[0] * 2}"
        )

    def create_parser(self, text: str, /, **extra_values: Value) -> ExpressionParser:
        """Return a parser of `text` that resolves this table's names and `extra_values`."""

        def resolve_name(name: str) -> Value:
            derivative = self.resolve_derivative(name)
            return (
                (self.values_by_name | extra_values).get(name) if derivative is None else derivative
            )

        return ExpressionParser(text, resolve_name, self._expected_names, self.expander)

    def add_definition(self, name: str, text: str) -> None:
        """Parse `text`, and bind its value to `name` for later expressions."""
        value = self.values_by_name[name] = self.create_parser(text).parse_value()
        for component in value if isinstance(value, list | tuple) else [value]:
            if isinstance(component, sympy.Expr):
                self._record_size(self.expander.expand_derivatives(component))

    def resolve_derivative(self, name: str) -> sympy.Expr | None:
        """Return the derivative that `name` denotes, such as u_xt, u_tx or u_x1x2, or None.

        Raises:
            InputError: `name` is ambiguous.
        """
        candidates = {
            self.get_derivative_symbol(field, multi_index)
            for field, field_name in enumerate(self._problem.fields)
            if name.startswith(f"{field_name}_")
            for multi_index in self._parse_multi_indices(name[len(field_name) + 1 :], MAX_ORDER)
            if multi_index
        }
        if len(candidates) > 1:
            raise InputError(f"{name} can be read in two ways; write it with diff")
        return candidates.pop() if candidates else None

    def _parse_multi_indices(self, suffix: str, max_order: int) -> Iterator[MultiIndex]:
        """Yield each way to split `suffix` into at most `max_order` axis names."""
        if not suffix:
            yield ()
        for index, axis in enumerate(self._problem.axes if max_order else ()):
            if suffix.startswith(axis):
                yield from (
                    (index, *tail)
                    for tail in self._parse_multi_indices(suffix[len(axis) :], max_order - 1)
                )

    def get_derivative_symbol(self, field: int, multi_index: MultiIndex) -> sympy.Expr:
        """Return the symbol for the derivative of `field` along the axes `multi_index`.

        The result is zero if the field does not depend on one of these axes.
        """
        if not set(multi_index) <= set(self._problem.get_field_axes(field)):
            return sympy.S.Zero
        if len(multi_index) > MAX_ORDER:
            raise InputError(
                f"differentiates {self._problem.fields[field]} more than {MAX_ORDER} times; "
                "give one of its derivatives a field and an equation of its own"
            )
        return self._problem.get_symbol(field, tuple(sorted(multi_index)))

    def _differentiate_symbol(self, symbol: sympy.Symbol, axis: int) -> sympy.Expr:
        """Return the derivative of `symbol` along `axis`: zero unless it belongs to a field."""
        if symbol in self._normal_symbols:
            raise InputError(f"{symbol.name[1:]} cannot be differentiated")
        if symbol not in self._problem.derivatives:
            return sympy.S.Zero
        field, multi_index = self._problem.derivatives[symbol]
        return self.get_derivative_symbol(field, (*multi_index, axis))

    def find_normal_names(self, expression: sympy.Expr) -> list[str]:
        """Return the sorted names in `expression` that need a normal, such as u_n and n_x."""
        return sorted(symbol.name[1:] for symbol in expression.free_symbols & self._normal_symbols)

    def parse_equation(self, text: str, has_normal: bool = False) -> sympy.Expr:
        """Return the left side of `text` minus its right side, with each `Diff` unexpanded.

        u_n and n_x are errors unless the equation's region `has_normal`.
        """
        left, right = self.create_parser(text).parse_equation()
        unexpanded = left - right
        expanded = self._record_size(self.expander.expand_derivatives(unexpanded))
        if not has_normal and (normal_names := self.find_normal_names(expanded)):
            raise InputError(f"{normal_names[0]} needs a face or a cut's edge")
        if not (expanded.has(*self.normal_derivatives) or self._problem.find_derivatives(expanded)):
            raise InputError("no field appears in it")
        # Training needs these partial derivatives, so they count toward the size limit.
        for symbol in expanded.free_symbols - set(self.expander.axes):
            self._record_size(differentiate(expanded, symbol, size_limit_factor=1))
        check_discontinuities(self._problem, self.expander, unexpanded)
        return unexpanded

    def expand_coordinate_expression(self, unexpanded: sympy.Expr) -> sympy.Expr:
        """Return `unexpanded` with its derivatives expanded. It may depend only on the axes."""
        expanded = self._record_size(self.expander.expand_derivatives(unexpanded))
        names = {symbol.name.strip("#") for symbol in expanded.free_symbols}
        non_axis_names = names - set(self._problem.axes)
        if non_axis_names & set(self._problem.unknowns):
            raise InputError("uses a fitted constant; write its true value instead")
        if non_axis_names:
            raise InputError(
                f"uses {min(non_axis_names)}; expected only axes, constants and inputs"
            )
        return expanded

    def _record_size(self, expression: sympy.Expr) -> sympy.Expr:
        """Add the size of `expression` to the problem's limited total; return `expression`."""
        self._total_size += measure_expression(check_expression_size(expression))[0]
        if self._total_size > MAX_TOTAL_SIZE:
            raise InputError(f"the problem has more than {MAX_TOTAL_SIZE:,} operations in all")
        return expression
