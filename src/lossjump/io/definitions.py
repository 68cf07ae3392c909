"""A problem's definitions as outputs, and as quantities that its data observe.

An observed definition q becomes one more field, with the equation q = definition. Every solver and
statistic then treats it like any other measured field.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import sympy

from lossjump.core.pde.formula import evaluate_expression
from lossjump.core.pde.functions import make_symbol
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.structure import find_gauge_fields
from lossjump.errors import InputError
from lossjump.io.problem_file import ProblemFile
from lossjump.io.sources import create_reader
from lossjump.io.symbol_table import SymbolTable

_PERIODICITY_POINT_COUNT, _PERIODICITY_TOLERANCE = 64, 1e-3  # of the definition's largest magnitude


def with_definitions(problem: PDE, file: ProblemFile, symbols: SymbolTable) -> PDE:
    """Return `problem` with the definitions of `file`, and a field for each that its data observe.

    `problem` has its equations and conditions, and `symbols` has parsed the definitions.

    Raises:
        InputError: The data are unreadable, or observe a definition that has no unique value.
    """
    definitions = dict(_iter_scalar_definitions(file, symbols))
    observed = {name: definitions[name] for name in _find_observed(problem, file, definitions)}
    for name, expression in observed.items():
        _check_observable(name, expression, problem, symbols)
    all_axes = tuple(range(len(problem.axes)))
    return replace(
        problem,
        fields=(*problem.fields, *observed),
        equations=(
            *problem.equations,
            *(make_symbol(name) - expression for name, expression in observed.items()),
        ),
        field_axes=problem.field_axes and (*problem.field_axes, *[all_axes] * len(observed)),
        # The true value of a fitted constant in the definition is not known.
        solution=problem.solution and (*problem.solution, *[sympy.nan] * len(observed)),
        definitions=tuple(
            (name, expression)
            for name, expression in definitions.items()
            if not symbols.find_normal_names(expression)
        ),
        observed_definitions=tuple(observed),
    )


def _iter_scalar_definitions(
    file: ProblemFile, symbols: SymbolTable
) -> Iterator[tuple[str, sympy.Expr]]:
    """Yield (name, expression) of each scalar definition, and of each component of a vector.

    The components of q are q_x, q_y and so on, unless that name has another meaning.
    """
    expand, space_axes = (
        symbols.expander.expand_derivatives,
        symbols.expander.coordinate_system.axes,
    )
    for name in file.spec.definitions:
        value = symbols.values_by_name[name]
        if isinstance(value, sympy.Expr):
            yield name, expand(value)
        elif isinstance(value, list):
            for axis, component in zip(space_axes, value, strict=True):
                if (component_name := f"{name}_{axis.symbol}") not in symbols.values_by_name:
                    yield component_name, expand(component)


def _find_observed(
    problem: PDE, file: ProblemFile, definitions: dict[str, sympy.Expr]
) -> list[str]:
    """Return the names of the `definitions` of which the data of `file` have a value.

    A definition of the axes and inputs alone is known, so a column of its name is ignored.
    """
    axes = set(map(make_symbol, problem.axes))
    candidates = [
        name for name, expression in definitions.items() if expression.free_symbols - axes
    ]
    if not (candidates and file.spec.data):
        return []
    reader = create_reader(file.spec, file.path.parent, problem)
    rows = reader.read_observations(file.spec.data, [*problem.fields, *candidates], candidates)
    is_observed = np.isfinite(rows.values[:, len(problem.fields) :]).any(axis=0)
    return [name for name, flag in zip(candidates, is_observed, strict=True) if flag]


def _check_observable(
    name: str, expression: sympy.Expr, problem: PDE, symbols: SymbolTable
) -> None:
    """Raise InputError unless the definition `name` = `expression` can be a field of `problem`."""
    prefix = f"definitions.{name}: the data observe it, but"
    if normal_names := symbols.find_normal_names(expression):
        raise InputError(
            f"{prefix} {normal_names[0]} has no value inside the region; write out the normal at "
            f"the sensor, as in -{problem.fields[0]}_{problem.axes[0]} on the lower face"
        )
    for field in find_gauge_fields(problem):
        if expression.has(problem.get_symbol(field)):
            field_name = problem.fields[field]
            raise InputError(
                f"{prefix} it depends on the level of {field_name}, which nothing fixes; add a "
                f"condition at a point, in which {field_name} equals a number or a fitted constant"
            )
    for axis in problem.periodic:
        if not _is_periodic(expression, problem, axis):
            raise InputError(
                f"{prefix} it is not periodic in {problem.axes[axis]}, as the fields are; subtract "
                "its known part from the data, and define the remainder"
            )


def _is_periodic(expression: sympy.Expr, problem: PDE, axis: int) -> bool:
    """Return whether `expression` is equal at both ends of `axis`, given equal fields there."""
    rng, count = np.random.default_rng(0), _PERIODICITY_POINT_COUNT
    scope = {
        str(symbol): 1 + rng.random(count) for symbol in sorted(expression.free_symbols, key=str)
    }
    scope |= problem.split_coordinates(problem.sample_interior(count, rng))
    name = problem.axes[axis]
    interior, low, high = (
        evaluate_expression(expression, scope | {name: position}, count)
        for position in (scope[name], problem.low[axis], problem.high[axis])
    )
    return not (np.abs(high - low) > _PERIODICITY_TOLERANCE * np.abs(interior).max()).any()
