"""Summarizes a problem file and its data, and checks them for consistency."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lossjump.core.observations import ObservationTable
from lossjump.core.pde.formula import evaluate_expression
from lossjump.core.pde.functions import make_symbol, where
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.region import ConditionRegion
from lossjump.core.pde.structure import (
    find_coefficient_fields,
    find_gauge_fields,
    find_instabilities,
    find_missing_conditions,
    find_unconstrained_gauge_fields,
)
from lossjump.core.schema import format_value
from lossjump.errors import InputError
from lossjump.io.build import read_coordinate_system
from lossjump.io.contradictions import (
    find_condition_conflicts,
    find_data_conflicts,
    format_position,
)
from lossjump.io.dataset import evaluate_finite_solution, read_observations
from lossjump.io.experiment_check import combine_summaries, combine_warnings
from lossjump.io.experiments import split_experiments
from lossjump.io.problem_file import FittedConstant, ProblemFile
from lossjump.io.solution_check import find_solution_violations
from lossjump.io.sources import describe_inputs

# Data stabilize an ill-posed problem if they reach the face that lacks a condition. Distances from
# that face are fractions of the axis's range.
MAX_DATA_GAP = 0.05  # to the nearest point
MIN_STABILIZING_POINTS, STABILIZING_DISTANCE = 5, 0.2

_FINITE_CHECK_POINT_COUNT = 4096  # on each region
_SOLUTION_CHECK_POINT_COUNT = 10_000
_UNKNOWN_TRUTH = "true error: unknown, since there is no solution and no reference"


@dataclass(frozen=True)
class CheckReport:
    """The lines that `lossjump check` prints: what was read, and suspected mistakes."""

    summary: list[str]
    warnings: list[str]


def check_problem(file: ProblemFile, problem: PDE) -> CheckReport:
    """Return the summary and the warnings for `file`, from which `problem` was built.

    Raises:
        InputError: An expression is not finite, the solution violates the problem, the data are
            invalid, or the problem is ill-posed and its data do not stabilize it.
    """
    if problem.experiments:
        return _check_experiments(file, problem)
    _check_finite(file, problem)
    summary = list(_describe_problem(file, problem))
    warnings: list[str] = []
    has_data = file.spec.data or problem.has_solution
    coefficient_fields = [problem.fields[field] for field in find_coefficient_fields(problem)]
    for reason in find_missing_conditions(problem):
        message = (
            f"too few conditions: {reason}. Many functions solve this, so only data can choose one."
        )
        # An inverse problem depends on its data in any case, so this is no warning there.
        (summary if coefficient_fields and has_data else warnings).append(message)
    for field in find_unconstrained_gauge_fields(problem):
        name, (axis,) = problem.fields[field], problem.get_field_axes(field)
        warnings.append(
            f"no condition gives a value of {name}, so any constant can be added to it. To fix its "
            f"level, add one such as '{problem.axes[axis]} = {problem.low[axis]:.10g}: {name} = 0'."
        )
    if coefficient_fields and not has_data:
        names = ", ".join(coefficient_fields)
        warnings.append(f"there are fewer equations than fields: only data can fix {names}.")
    warnings += find_condition_conflicts(problem)
    if not has_data:
        _check_stability(file, problem, np.empty((0, len(problem.axes))))
    if problem.has_solution:
        _check_solution(file, problem.declared)
        summary.append("solution: satisfies every equation and condition")
    for key in ("data", "reference"):
        if source := getattr(file.spec, key):
            rows = read_observations(file, problem, key)
            summary += _describe_rows(f"{key}: {source.name}", problem, rows)
            warnings += find_data_conflicts(key, problem, rows)
            if key == "data":
                _check_stability(file, problem, rows.points)
    if not (problem.has_solution or file.spec.reference):
        summary.append(_UNKNOWN_TRUTH)
    return CheckReport(summary, list(dict.fromkeys(warnings)))


def _check_experiments(file: ProblemFile, problem: PDE) -> CheckReport:
    """Check each experiment of the merged `problem` alone, and then the reference of `file`."""
    files, summaries, warnings = split_experiments(file), {}, {}
    for name, part, _ in problem.experiments:
        try:
            report = check_problem(files[name], part)
        except InputError as error:
            raise InputError(f"{error} (in the experiment {name})") from None
        summaries[name], warnings[name] = report.summary, report.warnings
    summary = list(combine_summaries(problem, summaries))
    if source := file.spec.reference:
        rows = read_observations(file, problem, "reference")
        summary = [line for line in summary if line != _UNKNOWN_TRUTH]
        summary += _describe_rows(f"reference: {source.name}", problem, rows)
    return CheckReport(summary, list(combine_warnings(warnings)))


def _check_stability(file: ProblemFile, problem: PDE, data_points: np.ndarray) -> None:
    """Refuse an ill-posed problem, unless `data_points` lie where it amplifies perturbations."""
    for axis, face_position, message in find_instabilities(problem):
        distances = np.abs(data_points[:, axis] - face_position) / problem.region.span[axis]
        point_count = len(np.unique(data_points[distances <= STABILIZING_DISTANCE], axis=0))
        if point_count < MIN_STABILIZING_POINTS or distances.min() > MAX_DATA_GAP:
            raise InputError(
                f"{file.path}: {message}: at least {MIN_STABILIZING_POINTS} points within "
                f"{STABILIZING_DISTANCE:.0%} of the range of {problem.axes[axis]}, and one within "
                f"{MAX_DATA_GAP:.0%}. If data end short of it, shorten the domain"
            )


def _describe_problem(file: ProblemFile, problem: PDE) -> Iterator[str]:
    spec = file.spec
    coordinate_system = read_coordinate_system(spec, problem)
    for axis, (name, (low, high)) in enumerate(problem.domain.items()):
        periodic = ", periodic" if axis in problem.periodic else ""
        space_axis = coordinate_system.get_axis(name)
        role = ", a parameter" if name in spec.parameters else ""
        if space_axis and space_axis.role:
            role = f", the {spec.coordinates} {space_axis.role}"
        yield f"{name} in [{low:.10g}, {high:.10g}]{role}{periodic}"
    yield from (f"cut: {name} removes {text}" for name, text in spec.cut.items())
    yield f"fields: {', '.join(problem.declared.fields)}"
    for field in find_coefficient_fields(problem):
        axes = ", ".join(problem.axes[axis] for axis in problem.get_field_axes(field))
        yield f"  {problem.fields[field]}({axes}) has no equation of its own, so it is fitted"
    for field in find_gauge_fields(problem):
        yield f"  the equations and conditions fix {problem.fields[field]} only up to a constant"
    for name, constant in spec.constants.items():
        if isinstance(constant, FittedConstant):
            limits = (("at least", constant.min), ("at most", constant.max))
            bounds = "".join(f", {relation} {limit}" for relation, limit in limits if limit)
            yield f"constant: {name} is fitted, from {problem.unknowns[name]:g}{bounds}"
        else:
            yield f"constant: {name} = {constant}"
    yield from describe_inputs(file, problem)
    yield from (f"definition: {name} = {text}" for name, text in spec.definitions.items())
    yield from (f"equation: {text}" for text in spec.equations)
    for label in dict.fromkeys(region.label for region in problem.condition_regions):
        yield from (f"at {label}: {text}" for text in spec.conditions[label])
    yield from (f"interface: {region.label}" for region in problem.interfaces if not region.face)


def _describe_rows(title: str, problem: PDE, rows: ObservationTable) -> Iterator[str]:
    yield f"{title}, {len(rows):,} rows"
    for name, column in zip(
        problem.axes + problem.fields, [*rows.points.T, *rows.values.T], strict=True
    ):
        values = column[np.isfinite(column)]
        if len(values):
            missing = f", {len(column) - len(values):,} gaps" if len(values) < len(column) else ""
            value_range = f"{values.min():.6g} to {values.max():.6g}"
            yield f"  {name}: {value_range}, mean {values.mean():.6g}{missing}"
    yield from (f"  {note}" for note in rows.notes)


def _format_entry(file: ProblemFile, problem: PDE, region: ConditionRegion, index: int) -> str:
    """Return "key = value" for the entry of `file` that defines `region.conditions[index]`."""
    if not region.label and index >= len(file.spec.equations):
        return f"definitions.{problem.observed_definitions[index - len(file.spec.equations)]}"
    if not region.label:
        return f"equations = {format_value(file.spec.equations[index])}"
    return f"conditions.{region.label} = {format_value(file.spec.conditions[region.label][index])}"


def _check_finite(file: ProblemFile, problem: PDE) -> None:
    """Reject a non-finite subexpression that contains no field, such as log(x - 2) on [0, 1]."""
    rng = np.random.default_rng(0)
    fitted_constants = list(map(make_symbol, problem.unknowns))
    for region in (ConditionRegion(conditions=problem.equations), *problem.condition_regions):
        sample = problem.region.sample_points(region, _FINITE_CHECK_POINT_COUNT, rng)
        scope = problem.region.build_scope(sample) | problem.unknowns
        for index, expression in enumerate(region.conditions):
            stack = [expression]
            while stack:
                node = stack.pop()
                if problem.find_derivatives(node):
                    # A branch of `where` need not be finite where it is not selected.
                    stack += [] if isinstance(node, where) else node.args
                    continue
                is_finite = np.isfinite(evaluate_expression(node, scope, len(sample.points)))
                if not is_finite.all():
                    position = format_position(problem, sample.points[is_finite.argmin()])
                    suffix = " with the first guesses" if node.has(*fitted_constants) else ""
                    raise InputError(
                        f"{file.path}: {_format_entry(file, problem, region, index)}: part of it "
                        f"has no finite value at {position}{suffix}"
                    )


def _check_solution(file: ProblemFile, problem: PDE) -> None:
    """Raise InputError if the solution is not finite, or violates an equation or a condition."""
    points = problem.sample_interior(_SOLUTION_CHECK_POINT_COUNT, np.random.default_rng(0))
    evaluate_finite_solution(file, problem, points)
    for region, index, residual, point in find_solution_violations(problem):
        position = format_position(problem, point)
        if region.is_paired:
            location = "between the two ends of" if region.face else "across the interface"
            raise InputError(
                f"{file.path}: solution: a field or its flux differs by {residual:.3g} {location} "
                f"{region.label}, at {position}"
            )
        cause = (
            f"its two sides differ by {residual:.3g}"
            if np.isfinite(residual)
            else "it has no value"
        )
        raise InputError(
            f"{file.path}: solution: does not satisfy "
            f"{_format_entry(file, problem, region, index)}; {cause} at {position}"
        )
