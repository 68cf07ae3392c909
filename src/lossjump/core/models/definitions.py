"""A problem's definitions in a form that a checkpoint can store, and that needs no parser."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from lossjump.core.pde.formula import Formula, to_formula
from lossjump.core.pde.functions import make_symbol
from lossjump.core.pde.problem import PDE, Derivative
from lossjump.core.pde.tables import TableFunction, build_table_function


@dataclass(frozen=True)
class Definitions:
    """Formulas of the axes, the fitted constants, and the fields and their derivatives.

    Attributes:
        formulas: Each definition's formula, by name.
        derivatives: The fields and derivatives that occur in them, by symbol name.
        interface_level_sets: A field's derivative may jump where one of these is zero.
    """

    formulas: dict[str, Formula] = field(default_factory=dict)
    derivatives: dict[str, Derivative] = field(default_factory=dict)
    interface_level_sets: tuple[Formula, ...] = ()


def serialize_definitions(problem: PDE) -> dict[str, Any]:
    """Return the definitions of `problem` as plain values, with the input tables that they use.

    A table's operator in a formula is the pair (index in "tables", axis of its derivative or None).
    """
    expressions = dict(problem.definitions)
    calls = {call for each in expressions.values() for call in each.atoms(TableFunction)}
    tables: dict[int, dict[str, Any]] = {}
    operators = {}
    for call in sorted(calls, key=str):
        points, values = map(torch.tensor, call.rows)
        tables.setdefault(id(call.rows), {"points": points, "values": values})
        operators[call.interpolant] = list(tables).index(id(call.rows)), call.derivative_axis
    derivatives = problem.find_derivatives(*expressions.values())
    return {
        "formulas": {
            name: _replace_table_operators(to_formula(expression), operators.__getitem__)
            for name, expression in expressions.items()
        },
        "derivatives": {symbol.name: tuple(item) for symbol, item in derivatives.items()},
        "interface_level_sets": tuple(map(to_formula, problem.interface_level_sets)),
        "tables": list(tables.values()),
    }


def restore_definitions(stored: dict[str, Any]) -> Definitions:
    """Return the definitions that `serialize_definitions` gave as `stored`."""
    functions = [
        build_table_function(
            f"stored{index}",
            [make_symbol(f"x{axis}") for axis in range(table["points"].shape[1])],
            table["points"].numpy(),
            table["values"].numpy(),
        )
        for index, table in enumerate(stored["tables"])
    ]

    def get_interpolant(operator: tuple[int, int | None]) -> Any:
        index, axis = operator
        function: Any = functions[index]
        return (function if axis is None else function.diff(function.args[axis])).interpolant

    return Definitions(
        {
            name: _replace_table_operators(formula, get_interpolant)
            for name, formula in stored["formulas"].items()
        },
        {name: Derivative(*item) for name, item in stored["derivatives"].items()},
        stored["interface_level_sets"],
    )


def _replace_table_operators(formula: Formula, convert: Callable[[Any], Any]) -> Formula:
    """Return `formula` with `convert` applied to each operator that is not a function's name."""
    if not isinstance(formula, tuple):
        return formula
    operator, *operands = formula
    return (
        operator if isinstance(operator, str) else convert(operator),
        *(_replace_table_operators(operand, convert) for operand in operands),
    )
