"""Checks that a problem's declared solution satisfies its equations and conditions.

The solution is differentiated symbolically if the result stays within the limit on an expression's
size. Finite differences are used otherwise, and for the Cole-Hopf quadrature.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import sympy

from lossjump.core.pde.calculus import differentiate
from lossjump.core.pde.formula import evaluate_expression
from lossjump.core.pde.functions import make_symbol
from lossjump.core.pde.grids import make_cartesian_grid
from lossjump.core.pde.problem import PDE, MultiIndex
from lossjump.core.pde.region import ConditionRegion, PointSample
from lossjump.errors import InputError

TOLERANCE = 1e-4  # of a residual, relative to the size of the equation's terms
CHECK_POINT_COUNT = 64
FINITE_DIFFERENCE_STEPS = tuple(2.0**-k for k in (8, 4, 6, 10, 12, 14))  # of each axis's length
_STENCIL_OFFSETS = np.arange(-4.0, 5.0)
_INWARD_SHIFT = 1e-7  # of the distance to the domain's center, to evaluate a limit
_SCALE_POINT_COUNT = 4096
# Lower bounds on a scale: relative to the absolute values that it describes, and absolute.
_MIN_RELATIVE_SCALE, _MIN_SCALE = 1e-10, 1e-300
# For the least-squares fit of the constants, which needs finite residuals.
_NAN_RESIDUAL, _MAX_RESIDUAL = 1e6, 1e100
_FIT_STEP_TOLERANCE, _MAX_FIT_EVALUATIONS = 1e-15, 200

type Scope = dict[str, Any]  # the values of an expression's symbols, by name


class SolutionViolation(NamedTuple):
    """A violated equation or condition: `region.conditions[condition_index]`.

    `residual` is its absolute residual at `point`, where the relative residual is largest.
    """

    region: ConditionRegion
    condition_index: int
    residual: float
    point: np.ndarray


class _SampledCondition(NamedTuple):
    """An equation or condition at `points`, with one scope per way to compute its derivatives."""

    region: ConditionRegion
    condition_index: int
    points: np.ndarray
    scopes: list[Scope]

    @property
    def expression(self) -> sympy.Expr:
        return self.region.conditions[self.condition_index]


def find_solution_violations(problem: PDE) -> Iterator[SolutionViolation]:
    """Yield each equation or condition of `problem` that its solution violates.

    Interface and periodicity conditions are included. Fitted constants take the values that
    minimize the solution's residuals.
    """
    rng = np.random.default_rng(0)
    conditions = list(_sample_conditions(problem, rng))
    values = problem.evaluate_solution(problem.sample_interior(_SCALE_POINT_COUNT, rng))
    # A constant offset does not count toward a field's scale, unless the field is constant.
    field_scales = np.maximum(
        np.ptp(values, axis=0), _MIN_RELATIVE_SCALE * np.abs(values).max(axis=0)
    )
    constants = _fit_constants(problem, conditions, field_scales)
    for condition in conditions:
        region, expression = condition.region, condition.expression
        absolute_residuals, relative_residuals = [], []
        for solution_scope in condition.scopes:
            scope = solution_scope | constants
            scales = _compute_residual_scales(problem, expression, scope, field_scales)
            absolute_residuals.append(
                np.abs(_evaluate_residuals(problem, region, expression, scope))
            )
            relative_residuals.append(absolute_residuals[-1] / scales)
        # A point passes if it does so in any scope.
        absolute, relative = np.fmin.reduce(absolute_residuals), np.fmin.reduce(relative_residuals)
        worst_index = relative.argmax()  # NaN counts as the maximum
        if not relative[worst_index] <= TOLERANCE:
            point = condition.points[worst_index]
            yield SolutionViolation(region, condition.condition_index, absolute[worst_index], point)


def _sample_conditions(problem: PDE, rng: np.random.Generator) -> Iterator[_SampledCondition]:
    """Yield every equation and condition of `problem`, at random points of its region."""
    periodic_regions = [
        ConditionRegion(
            f"periodic {problem.axes[axis]}",
            ((axis, problem.low[axis]),),
            conditions=tuple(problem.get_periodic_symbols(axis)),
            is_paired=True,
        )
        for axis in problem.periodic
        if not any(region.face and region.face[0] == axis for region in problem.interfaces)
    ]
    interior, domain = ConditionRegion(conditions=problem.equations), problem.region
    for region in (interior, *problem.condition_regions, *problem.interfaces, *periodic_regions):
        draw_sample = domain.sample_pairs if region.is_paired else domain.sample_points
        sample = draw_sample(region, CHECK_POINT_COUNT, rng)
        for index, expression in enumerate(region.conditions):
            scopes = list(_build_scopes(problem, expression, sample))
            yield _SampledCondition(region, index, sample.points, scopes)


def _build_scopes(problem: PDE, expression: sympy.Expr, sample: PointSample) -> Iterator[Scope]:
    """Yield alternative values, at `sample`, of the solution's derivatives in `expression`."""
    domain, derivatives, points = (
        problem.region,
        problem.find_derivatives(expression),
        sample.points,
    )
    symbolic_derivatives = {}
    with suppress(InputError):  # a derivative exceeds the size limit
        symbolic_derivatives = {
            symbol.name: differentiate(
                problem.solution[field],
                *(make_symbol(problem.axes[axis]) for axis in multi_index),
                size_limit_factor=1,
            )
            for symbol, (field, multi_index) in derivatives.items()
            if problem.solution
        }
    if symbolic_derivatives:
        # sin(r)/r has no value at r = 0, only a limit.
        center = np.add(problem.low, problem.high) / 2
        for evaluation_points in (points, points + _INWARD_SHIFT * (center - points)):
            yield domain.build_scope(sample) | {
                name: domain.evaluate_at(derivative, evaluation_points)
                for name, derivative in symbolic_derivatives.items()
            }
        return
    for step in FINITE_DIFFERENCE_STEPS:
        yield domain.build_scope(sample) | {
            symbol.name: _compute_finite_difference(problem, points, multi_index, step)[:, field]
            for symbol, (field, multi_index) in derivatives.items()
        }


def _compute_finite_difference(
    problem: PDE, points: np.ndarray, multi_index: MultiIndex, relative_step: float
) -> np.ndarray:
    """Return the solution's derivative `multi_index` at `points`, with shape (n, fields).

    Each axis has a nine-point central stencil, spaced by `relative_step` times its length.
    """
    shifts, weights = [np.zeros(1)] * len(problem.axes), [np.ones(1)] * len(problem.axes)
    vandermonde = np.vander(_STENCIL_OFFSETS, increasing=True).T
    for axis, order in Counter(multi_index).items():
        step = relative_step * (problem.high[axis] - problem.low[axis])
        moments = math.factorial(order) * np.eye(len(_STENCIL_OFFSETS))[order]
        shifts[axis] = step * _STENCIL_OFFSETS
        weights[axis] = np.linalg.solve(vandermonde, moments) / step**order
    stencil = (points[:, None] + make_cartesian_grid(shifts)).reshape(-1, len(problem.axes))
    with np.errstate(all="ignore"):
        values = problem.evaluate_solution(stencil).reshape(len(points), -1, len(problem.fields))
        return make_cartesian_grid(weights).prod(axis=1) @ values


def _evaluate_residuals(
    problem: PDE, region: ConditionRegion, expression: sympy.Expr, scope: Scope
) -> np.ndarray:
    """Return `expression` at each point or, if `region` is paired, its difference in each pair."""
    values = evaluate_expression(expression, scope, len(scope[problem.axes[0]]))
    return (values[::2] - values[1::2]).repeat(2) if region.is_paired else values


def _compute_residual_scales(
    problem: PDE, expression: sympy.Expr, scope: Scope, field_scales: np.ndarray
) -> np.ndarray:
    """Return the scale of the residual `expression` at each point; NaN where it is not finite.

    It is the sum of |d expression / d v| times the magnitude of v, over the fields and their
    derivatives v, plus a term for rounding errors.
    """
    count = len(scope[problem.axes[0]])
    terms = (evaluate_expression(term, scope, count) for term in sympy.Add.make_args(expression))
    scales = _MIN_SCALE + _MIN_RELATIVE_SCALE * sum(np.abs(term) for term in terms)
    for symbol, (field, multi_index) in problem.find_derivatives(expression).items():
        magnitude = field_scales[field] / problem.region.span[list(multi_index)].prod()
        sensitivity = np.abs(evaluate_expression(differentiate(expression, symbol), scope, count))
        magnitude = magnitude + np.abs(scope[symbol.name]) * bool(multi_index)
        scales = scales + magnitude * np.where(np.isfinite(sensitivity), sensitivity, 0)
    return np.where(np.isfinite(scales), scales, np.nan)


def _fit_constants(
    problem: PDE, conditions: list[_SampledCondition], field_scales: np.ndarray
) -> dict[str, float]:
    """Return the fitted constants that minimize the scaled residuals of `conditions`, by name."""
    names, initial_guesses = list(problem.unknowns), np.array(list(problem.unknowns.values()))
    symbols = list(map(make_symbol, names))
    conditions = [condition for condition in conditions if condition.expression.has(*symbols)]
    if not conditions:
        return dict(problem.unknowns)
    from scipy.optimize import least_squares  # slow to import

    expressions = [condition.expression for condition in conditions]
    partials = [
        [differentiate(expression, symbol) for expression in expressions] for symbol in symbols
    ]
    weights = []
    for condition in conditions:
        scope = condition.scopes[0] | problem.unknowns
        scales = _compute_residual_scales(problem, condition.expression, scope, field_scales)
        weights.append(np.nanmedian(np.append(1 / scales, 1.0)))

    def stack_weighted_values(
        values: np.ndarray, block_expressions: list[sympy.Expr]
    ) -> np.ndarray:
        constants = dict(zip(names, values, strict=True))
        blocks = [
            weight * _evaluate_residuals(problem, region, expression, scopes[0] | constants)
            for (region, _, _, scopes), expression, weight in zip(
                conditions, block_expressions, weights, strict=True
            )
        ]
        stacked = np.nan_to_num(np.concatenate(blocks), nan=_NAN_RESIDUAL)
        return stacked.clip(-_MAX_RESIDUAL, _MAX_RESIDUAL)

    def compute_jacobian(values: np.ndarray) -> np.ndarray:
        return np.column_stack([stack_weighted_values(values, column) for column in partials])

    with np.errstate(all="ignore"):
        result = least_squares(
            lambda values: stack_weighted_values(values, expressions),
            initial_guesses,
            compute_jacobian,
            x_scale="jac",
            gtol=None,
            xtol=_FIT_STEP_TOLERANCE,
            max_nfev=_MAX_FIT_EVALUATIONS,
        )
    return dict(zip(names, result.x, strict=True))
