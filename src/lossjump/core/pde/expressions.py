"""Parses text into sympy expressions, without evaluating any of it as code."""

import ast
import math
import re
from collections.abc import Callable, Mapping
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import sympy

from lossjump.core.pde import functions
from lossjump.core.pde.calculus import DerivativeExpander, check_expression_size
from lossjump.core.pde.functions import make_symbol, to_precise_float
from lossjump.core.schema import format_value
from lossjump.errors import InputError

__all__ = ["FUNCTIONS", "ExpressionParser", "Inequality", "make_symbol", "parse_number"]

MAX_LENGTH = 2000
MAX_NESTING = 20

FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    **{
        name: getattr(functions, name)
        for name in ("sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "exp", "log", "erf")
    },
    "sqrt": lambda z: functions.power(z, to_precise_float(0.5)),
    "abs": functions.Abs,
    "sign": functions.sign,
    "sech": lambda z: 1 / functions.cosh(z),
}
# A constant may have one of these names too: only the function is followed by a bracket.
CALL_EXAMPLES = {
    "ln": "ln(z)",
    "sinc": "sinc(z)",
    "min": "min(a, b)",
    "max": "max(a, b)",
    "where": "where(x < 1, a, b)",
    "diff": "diff(k*u_x, x)",
    "grad": "grad(u)",
    "div": "div(k*grad(u))",
    "laplace": "laplace(u)",
}
NAMED_CONSTANTS = {"pi": to_precise_float(math.pi), "e": to_precise_float(math.e)}

_TOKEN = re.compile(
    r"\s*(?:(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
    r"|(?P<operator>\*\*|[<>=]=?|[-+*/^(),\N{MINUS SIGN}\N{EN DASH}≤≥]|(?:and|or)\b)"
    r"|(?P<name>[^\W\d]\w*)(?P<called>(?=\s*\())?|(?P<other>\S))"
)
_OPERATOR_ALIASES = {
    "^": "**",
    "\N{MINUS SIGN}": "-",
    "\N{EN DASH}": "-",
    "=": "==",
    "≤": "<=",
    "≥": ">=",
}
_DECIMAL_POINT_HINT = "write decimals with a point"


class Inequality(NamedTuple):
    """The set where `level_set` is positive, including its zeros if `is_closed`."""

    level_set: sympy.Expr
    is_closed: bool = False


type Vector = list[sympy.Expr]  # one component for each space axis
Value = Any  # an expression, a Vector or an Inequality


class ExpressionParser:
    """Parses one expression, equation or inequality.

    Args:
        text: The source text.
        lookup: Returns the value of a name, or None if the name is undefined.
        expected_names: Describes the defined names, for the message about an undefined one.
        expander: Defines the axes and coordinate system of derivatives. By default there are none.

    Attributes:
        tree: The syntax tree, with a placeholder for each name and number.

    Raises:
        InputError: `text` is invalid or over a size limit. Each `parse_` method raises it too.
    """

    def __init__(
        self,
        text: str,
        lookup: Callable[[str], Value],
        expected_names: str,
        expander: DerivativeExpander | None = None,
    ) -> None:
        if len(text) > MAX_LENGTH:
            raise InputError(f"longer than the limit of {MAX_LENGTH} characters")
        self._lookup, self._expected_names = lookup, expected_names
        self._expander = expander or DerivativeExpander((), lambda *_: sympy.S.Zero)
        self._atoms: dict[str, Value] = {}
        try:
            self.tree = ast.parse(self._substitute_placeholders(text), mode="eval").body
        except SyntaxError:
            raise _create_syntax_error() from None
        except (RecursionError, MemoryError):
            raise InputError("too many operations in one formula") from None

    def _substitute_placeholders(self, text: str) -> str:
        """Return `text` with a placeholder for each name and number.

        Python's parser then accepts a keyword such as `lambda` as an ordinary name.
        """
        lexemes: list[str] = []
        nesting = 0
        for token in _TOKEN.finditer(text.strip()):
            lexeme, placeholder = token.group().strip(), f"a{len(lexemes)}"
            nesting += (lexeme == "(") - (lexeme == ")")
            if nesting > MAX_NESTING:
                raise InputError(f"more than {MAX_NESTING} levels of brackets")
            if token["other"]:
                raise InputError(f"the character {lexeme!r} is not allowed")
            if token["number"]:
                self._atoms[placeholder] = to_precise_float(float(lexeme))
            elif token["called"] is not None and (lexeme in FUNCTIONS or lexeme in CALL_EXAMPLES):
                self._atoms[placeholder] = lexeme
            elif token["name"]:
                self._atoms[placeholder] = self._lookup(lexeme)
                if self._atoms[placeholder] is None:
                    raise InputError(
                        f"unknown name {format_value(lexeme)}; expected {self._expected_names}, "
                        f"or a call of {', '.join([*FUNCTIONS, *CALL_EXAMPLES])}"
                    )
            lexemes.append(
                _OPERATOR_ALIASES.get(lexeme, lexeme) if token["operator"] else placeholder
            )
        return " ".join(lexemes)

    def parse_value(self, node: ast.expr | None = None) -> Value:
        """Return the scalar, vector or inequality at `node` of `tree`, by default its root."""
        try:
            return self._evaluate_node(node or self.tree)
        except RecursionError:
            raise InputError("too many operations in one formula") from None
        except (OverflowError, ZeroDivisionError):
            raise InputError("part of it is not a finite real number") from None

    def parse_scalar(self, node: ast.expr | None = None) -> sympy.Expr:
        """Return the value at `node`, as `parse_value` does. It must be a scalar."""
        return _require_scalar(self.parse_value(node))

    def parse_inequality(self, node: ast.expr | None = None) -> Inequality:
        """Return the value at `node`, as `parse_value` does. It must be an inequality."""
        return _require_inequality(self.parse_value(node))

    def parse_equation(self) -> tuple[sympy.Expr, sympy.Expr]:
        """Return the left and right sides of the text, which must be one equation."""
        match self.tree:
            case ast.Compare(left=left, ops=[ast.Eq()], comparators=[right]):
                return self.parse_scalar(left), self.parse_scalar(right)
            case ast.Tuple():
                raise InputError(
                    f"{_DECIMAL_POINT_HINT}, and several equations as a list: [u = 0, v = 0]"
                )
        raise InputError("expected an equation with one = sign")

    def _evaluate_node(self, node: ast.expr) -> Value:
        match node:
            case ast.Name(id=name) if not isinstance(self._atoms[name], str):
                result = self._atoms[name]
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):
                result = self._evaluate_call(
                    self._atoms[name], [self._evaluate_node(arg) for arg in args]
                )
            case ast.UnaryOp(op=sign, operand=inner):
                factor = sympy.Integer(-1 if isinstance(sign, ast.USub) else 1)
                result = _apply_operator(ast.Mult(), factor, self._evaluate_node(inner))
            case ast.BinOp(left=left, op=operator, right=right):
                result = _apply_operator(
                    operator, self._evaluate_node(left), self._evaluate_node(right)
                )
            case ast.Compare(left=left, ops=operators, comparators=comparators):
                sides = pairwise(
                    _require_scalar(self._evaluate_node(side)) for side in (left, *comparators)
                )
                parts = [
                    _build_inequality(op, *pair) for op, pair in zip(operators, sides, strict=True)
                ]
                result = _join_inequalities(functions.least, parts)
            case ast.BoolOp(op=connective, values=values):
                parts = [_require_inequality(self._evaluate_node(part)) for part in values]
                result = _join_inequalities(
                    functions.least if isinstance(connective, ast.And) else functions.most, parts
                )
            case ast.Tuple(elts=[_, *_]):
                raise InputError(f"a comma outside a function's brackets; {_DECIMAL_POINT_HINT}")
            case _:
                raise _create_syntax_error()
        if isinstance(result, Inequality):
            return result._replace(level_set=self._validate_expression(result.level_set))
        if isinstance(result, list):
            return [self._validate_expression(component) for component in result]
        return self._validate_expression(result) if isinstance(result, sympy.Expr) else result

    def _validate_expression(self, expression: sympy.Expr) -> sympy.Expr:
        """Return `expression`, after checking its size and that its numbers are finite."""
        # Rounding each number to a double keeps sympy from computing with huge values.
        if expression.is_Number:
            expression = to_precise_float(float(expression))
        expanded = self._expander.expand_derivatives(check_expression_size(expression))
        for part in (
            expanded,
            *expanded.args,
            *(inner for arg in expanded.args for inner in arg.args),
        ):
            if part is sympy.zoo or (part.is_Number and not math.isfinite(part)):
                raise InputError("part of it is not a finite real number")
        return expression

    def _evaluate_call(self, name: Value, args: list[Value]) -> Value:
        coordinate_system = self._expander.coordinate_system
        if not isinstance(name, str):
            raise _create_syntax_error()
        if name in ("grad", "div", "laplace"):
            coordinate_system.check_operator(name)
        match name, args:
            case _, [z] if name in FUNCTIONS:
                return FUNCTIONS[name](_require_scalar(z))
            case "ln", [z]:
                return functions.log(_require_scalar(z))
            case "sinc", [z]:
                return functions.sinc(_require_scalar(z), 0)
            case "min" | "max", [_, _, *_]:
                return reduce(
                    functions.least if name == "min" else functions.most, map(_require_scalar, args)
                )
            case "where", [Inequality(level_set, is_closed), a, b]:
                a, b = _require_scalar(a), _require_scalar(b)
                return (
                    functions.where(-level_set, b, a)
                    if is_closed
                    else functions.where(level_set, a, b)
                )
            case "diff", [z, axis, sympy.Float() as order] if float(order) in (1, 2, 3, 4):
                return self._build_derivative(z, [axis] * int(order))
            case "diff", [z, _, *_]:
                return self._build_derivative(z, args[1:])
            case "grad", [z]:
                return coordinate_system.compute_gradient(_require_scalar(z))
            case "div", [list() as vector]:
                return coordinate_system.compute_divergence(vector)
            case "laplace", [z]:
                gradient = coordinate_system.compute_gradient(_require_scalar(z))
                return coordinate_system.compute_divergence(gradient)
        hint = (
            f"; {_DECIMAL_POINT_HINT}"
            if len(args) > 1 and isinstance(args[-1], sympy.Number)
            else ""
        )
        raise InputError(f"expected a call such as {CALL_EXAMPLES.get(name, f'{name}(z)')}{hint}")

    def _build_derivative(self, inner: Value, axes: list[Value]) -> sympy.Expr:
        result = _require_scalar(inner)
        for axis in axes:
            if axis not in self._expander.axes:
                raise InputError(
                    f"diff needs an axis after its comma, as in {CALL_EXAMPLES['diff']}"
                )
            result = self._validate_expression(functions.Diff(result, axis))
        return result


def _create_syntax_error() -> InputError:
    return InputError("not a formula; check the brackets, and write products with *")


def _require_scalar(value: Value) -> sympy.Expr:
    if isinstance(value, list):
        raise InputError("grad gives a vector, which can only be scaled, added and passed to div")
    if not isinstance(value, sympy.Expr):
        raise InputError("an inequality has no value; use it as in where(x < 1, a, b)")
    return value


def _require_inequality(value: Value) -> Inequality:
    if not isinstance(value, Inequality):
        raise InputError("expected inequalities such as x < 1, joined by `and` and `or`")
    return value


def _build_inequality(operator: ast.cmpop, left: sympy.Expr, right: sympy.Expr) -> Inequality:
    if isinstance(operator, ast.Eq):
        raise InputError("expected an inequality in place of this = sign")
    level_set = right - left if isinstance(operator, ast.Lt | ast.LtE) else left - right
    return Inequality(level_set, isinstance(operator, ast.LtE | ast.GtE))


def _join_inequalities(join: Any, parts: list[Inequality]) -> Inequality:
    """Return the intersection of `parts` if `join` is `least`, or their union if it is `most`."""
    level_set = reduce(
        lambda a, b: check_expression_size(join(a, b)), (part.level_set for part in parts)
    )
    return Inequality(level_set, all(part.is_closed for part in parts))


def _apply_operator(operator: ast.operator, left: Value, right: Value) -> Value:
    match operator, left, right:
        case ast.Add() | ast.Sub(), list(), list():
            return [_apply_operator(operator, a, b) for a, b in zip(left, right, strict=True)]
        case ast.Mult() | ast.Div(), list(), sympy.Expr():
            return [_apply_operator(operator, a, right) for a in left]
        case ast.Mult(), sympy.Expr(), list():
            return [left * b for b in right]
    left, right = _require_scalar(left), _require_scalar(right)
    match operator:
        case ast.Add():
            return left + right
        case ast.Sub():
            return left - right
        case ast.Mult():
            return left * right
        case ast.Div():
            return left / right
        case ast.Pow():
            return functions.make_power(left, right)
    raise _create_syntax_error()


def parse_number(text: str, constants: Mapping[str, Any] | None = None) -> float:
    """Return the value of `text`, such as 2*pi/3, which may use the names in `constants`."""
    if re.match(r"\s*\d{4}-\d\d-\d\d", text):
        raise InputError("a date; give t as a number, since a file's dates count from its `start`")
    names = {**NAMED_CONSTANTS, **(constants or {})}
    value = ExpressionParser(text, names.get, "pi or a constant defined above").parse_scalar()
    if not value.is_Number:
        raise InputError("expected a number, which cannot depend on a fitted constant")
    return float(value)
