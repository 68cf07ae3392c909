"""Structural analysis of a problem: which losses apply, and whether its solution is unique."""

from collections.abc import Iterator

import numpy as np
import sympy

from lossjump.core.pde.calculus import differentiate
from lossjump.core.pde.conditions import ConditionCounter, Instability
from lossjump.core.pde.matching import ABSENT_GAIN, find_matching
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.tables import TableFunction

# Terms of the gain for matching an equation to a field. Each derivative order adds 1.
_DEFINITION_GAIN = 1e4  # the field is an observed definition, and so occurs in one equation alone
_AXIS_GAIN = 100  # per axis of the field
_TIME_DERIVATIVE_GAIN = 1.5
_LINEAR_DERIVATIVE_GAIN = 0.2  # the derivative's coefficient contains no field
_CONDITION_GAIN = 0.1  # the field occurs in a condition
_FIELD_INDEX_PENALTY = 1e-3  # breaks the remaining ties


def find_poisson_source(problem: PDE) -> sympy.Expr | None:
    """Return f if `problem` is Laplace(u) = f(x) on a box with Dirichlet faces, else None."""
    if len(problem.equations) > 1 or "t" in problem.axes or not _has_dirichlet_boundary(problem):
        return None
    (equation,) = problem.equations
    second_derivatives = [problem.get_symbol(0, (axis, axis)) for axis in range(len(problem.axes))]
    coefficients = [differentiate(equation, symbol) for symbol in second_derivatives]
    if set(problem.find_derivatives(equation)) != set(second_derivatives) or not all(
        coefficient.is_Number for coefficient in coefficients
    ):
        return None
    is_isotropic = len(set(map(float, coefficients))) == 1
    if not is_isotropic:
        return None
    return -equation.xreplace(dict.fromkeys(second_derivatives, 0)) / coefficients[0]


def has_sine_modes(problem: PDE) -> bool:
    """Return whether the errors of `problem` can be expanded in a sine series.

    That requires one space axis with Dirichlet conditions at both ends, and no table.
    """
    has_table = any(equation.has(TableFunction) for equation in problem.equations)
    has_one_space_axis = len(problem.axes) - ("t" in problem.axes) == 1
    return has_one_space_axis and not has_table and _has_dirichlet_boundary(problem)


def _has_dirichlet_boundary(problem: PDE) -> bool:
    """Return whether every face of the space axes has only Dirichlet conditions."""
    dirichlet_faces = {
        condition_region.face
        for condition_region in problem.condition_regions
        if condition_region.face
        and problem.region.is_box(condition_region)
        and not problem.is_initial(condition_region)
        and not any(
            multi_index
            for _, multi_index in problem.find_derivatives(*condition_region.conditions).values()
        )
    }
    return len(dirichlet_faces) == 2 * (len(problem.axes) - ("t" in problem.axes))


def match_equations_to_fields(problem: PDE) -> dict[int, int]:
    """Return the equation index of each matched field, as in Pryce's structural analysis.

    An equation of `problem` prefers the field with the most axes, then the one that it
    differentiates most. Ties go to a field with a time derivative, to one with conditions, and to
    one that is not a coefficient.
    """
    gains = np.full((len(problem.equations), len(problem.fields)), ABSENT_GAIN)
    conditioned_fields = problem.find_fields(*problem.conditions)
    for row, equation in enumerate(problem.equations):
        for symbol, (field, multi_index) in problem.find_derivatives(equation).items():
            gain: float = _AXIS_GAIN * len(problem.get_field_axes(field)) + len(multi_index)
            gain += _DEFINITION_GAIN * (problem.fields[field] in problem.observed_definitions)
            gain += _CONDITION_GAIN * (field in conditioned_fields)
            gain += _TIME_DERIVATIVE_GAIN * any(problem.axes[axis] == "t" for axis in multi_index)
            gain += _LINEAR_DERIVATIVE_GAIN * (
                bool(multi_index) and not problem.find_derivatives(differentiate(equation, symbol))
            )
            gains[row, field] = max(gains[row, field], gain - _FIELD_INDEX_PENALTY * field)
    return find_matching(gains)


def find_coefficient_fields(problem: PDE) -> tuple[int, ...]:
    """Return the fields of `problem` that match no equation: unknown coefficients and sources."""
    solved_fields = set(match_equations_to_fields(problem))
    # The equation of a tank or a lumped mass at a face is among that face's conditions.
    for condition_region in problem.condition_regions:
        if not (face := condition_region.face):
            continue
        for field, multi_index in problem.find_derivatives(*condition_region.conditions).values():
            if multi_index and face[0] not in problem.get_field_axes(field):
                solved_fields.add(field)
    return tuple(field for field in range(len(problem.fields)) if field not in solved_fields)


def find_gauge_fields(problem: PDE) -> tuple[int, ...]:
    """Return the gauge fields of `problem`: those that are defined only up to a constant.

    Only their derivatives occur in the equations and conditions.
    """
    derivatives = problem.find_derivatives(*problem.equations, *problem.conditions)
    return tuple(
        field
        for field in range(len(problem.fields))
        if problem.get_symbol(field) not in derivatives
    )


def find_unconstrained_gauge_fields(problem: PDE) -> Iterator[int]:
    """Yield the one-axis gauge fields of `problem` whose integration constant has no condition."""
    for field in find_gauge_fields(problem):
        axis, *other_axes = problem.get_field_axes(field)
        condition_count = sum(
            field in problem.find_fields(condition) for condition in problem.conditions
        )
        is_solved_along_one_axis = (
            field in match_equations_to_fields(problem)
            and not other_axes
            and axis not in problem.periodic
        )
        if is_solved_along_one_axis and condition_count < problem.get_derivative_order(field, axis):
            yield field


def find_missing_conditions(problem: PDE) -> list[str]:
    """Return a message for each shortage of conditions in `problem`, found by counting them.

    Each names the face and the field that lack a condition, and suggests one. Fitted constants and
    coefficient fields count as known, and a gauge field's constant needs no condition.
    """
    problem = problem.declared
    counter = ConditionCounter(problem, match_equations_to_fields(problem))
    gauge_axes = [
        problem.get_field_axes(field)[0] for field in find_unconstrained_gauge_fields(problem)
    ]
    messages = [
        message
        for axis in range(len(problem.axes))
        for message in counter.describe_missing(axis, gauge_axes.count(axis))
    ]
    return list(dict.fromkeys(messages))


def find_instabilities(problem: PDE) -> list[Instability]:
    """Return the faces toward which `problem` amplifies perturbations without bound."""
    problem = problem.declared
    counter = ConditionCounter(problem, match_equations_to_fields(problem))
    return [
        instability
        for axis in range(len(problem.axes))
        for instability in counter.find_instabilities(axis)
    ]


def is_underdetermined(problem: PDE) -> bool:
    """Return whether the conditions of `problem` fail to determine a stable solution.

    Fitted constants and coefficient fields count as known, and gauge constants are ignored.
    """
    return bool(find_missing_conditions(problem) or find_instabilities(problem))


def is_linear(problem: PDE) -> bool:
    """Return whether the equations and conditions of `problem` are linear in its fields."""
    return not any(
        problem.find_derivatives(differentiate(expression, symbol))
        for expression in (*problem.equations, *problem.conditions)
        for symbol in problem.find_derivatives(expression)
    )


def is_eigenproblem(problem: PDE) -> bool:
    """Return whether `problem` has an extra condition for each of its fitted constants.

    Without data, these conditions then determine the constants, as they do an eigenvalue.
    """
    if not problem.unknowns or find_coefficient_fields(problem):
        return False
    counter = ConditionCounter(problem, match_equations_to_fields(problem))
    return counter.count_extra_conditions() >= len(problem.unknowns)


def needs_data(problem: PDE) -> bool:
    """Return whether `problem` has unknowns besides its fields, or too few conditions."""
    return bool(problem.unknowns or find_coefficient_fields(problem) or is_underdetermined(problem))


def describe_data_requirement(problem: PDE) -> str | None:
    """Return why `problem` cannot be solved without data, or None if it can."""
    unknown_names = [
        *problem.unknowns,
        *(problem.fields[i] for i in find_coefficient_fields(problem)),
    ]
    if unknown_names and not is_eigenproblem(problem):
        return f"data is missing, and only data can determine {', '.join(unknown_names)}"
    if instabilities := find_instabilities(problem):
        return instabilities[0].message
    if messages := find_missing_conditions(problem):
        return f"too few conditions: {'. Also, '.join(messages)}"
    return None
