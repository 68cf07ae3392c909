"""A problem's equations and conditions, sorted and differentiated for the spline solver."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import sympy

from lossjump.core.pde.calculus import differentiate
from lossjump.core.pde.formula import Formula, to_formula
from lossjump.core.pde.functions import make_symbol
from lossjump.core.pde.problem import PDE, Derivative
from lossjump.core.pde.region import ConditionRegion
from lossjump.core.pde.subset_simulation import find_inner_expressions
from lossjump.core.splines.diffusion import (
    VISCOSITY,
    has_convection,
    scale_diffusion,
)
from lossjump.core.splines.geometry import measure_cut_edges

_SCAN_POINT_COUNT = 4097  # along an axis, to find the minima of an inner expression's magnitude
_ZOOM_POINT_COUNT, _ZOOM_STEP_COUNT = 17, 15  # each step narrows a minimum's interval 8 times
_MAX_ROOT_RATIO = 1e-2  # of the magnitude at a root to the change over one scan interval
# Least squares conserves nothing exactly, which misplaces a shock, weakens a vortex and smooths a
# reentrant corner. A far larger conservation weight makes an unresolved shock oscillate.
_TRANSIENT_WEIGHT, _STEADY_WEIGHT = 2.0, 6.0
_DISTINCT_DECIMALS = 10  # of two roots' positions, relative to the axis


@dataclass(frozen=True, eq=False)
class Term:
    """The `conditions` of `region`, with their partial derivatives.

    Attributes:
        region: Where they apply. With no arguments, it is the interior.
        derivatives: The fields and derivatives that occur, by symbol name.
        values: Each condition's formula.
        partials: For each condition, its derivative by each symbol of `derivatives` in it.
        constant_partials: For each condition, its derivative by each fitted constant.
        is_initial: Whether they apply at the start of a window alone.
    """

    region: ConditionRegion
    derivatives: dict[str, Derivative]
    values: tuple[Formula, ...]
    partials: tuple[dict[str, Formula], ...]
    constant_partials: tuple[tuple[Formula, ...], ...]
    is_initial: bool = False

    @classmethod
    def from_region(cls, problem: PDE, region: ConditionRegion, is_initial: bool = False) -> "Term":
        """Return the term of `region`, whose conditions use the symbols of `problem`."""
        conditions = region.conditions
        constants = [make_symbol(name) for name in problem.unknowns]
        return cls(
            region,
            {symbol.name: item for symbol, item in problem.find_derivatives(*conditions).items()},
            tuple(map(to_formula, conditions)),
            tuple(
                {s.name: to_formula(differentiate(each, s)) for s in problem.find_derivatives(each)}
                for each in conditions
            ),
            tuple(tuple(to_formula(differentiate(c, s)) for s in constants) for c in conditions),
            is_initial,
        )


def is_initial_value_problem(problem: PDE) -> bool:
    """Return whether `problem` evolves in t from conditions at its first time, and no other."""
    time_axis = len(problem.axes) - 1
    times = {dict(region.fixed_coordinates).get(time_axis) for region in problem.condition_regions}
    is_bounded_time = problem.axes[-1] == "t" and time_axis not in problem.periodic
    return is_bounded_time and times - {None} == {problem.low[-1]}


def _choose_conservation_weight(problem: PDE) -> float:
    """Return the extra weight of a residual's mean over an element, for `problem`.

    It slows the modal preconditioner, so a smooth evolution on a box has none.
    """
    if not is_initial_value_problem(problem):
        return _STEADY_WEIGHT
    has_viscosity = sympy.Tuple(*problem.equations).has(make_symbol(VISCOSITY))
    has_subset = any(each.subset_level_set is not None for each in problem.condition_regions)
    return _TRANSIENT_WEIGHT * bool(has_viscosity or has_subset or problem.excluded_regions)


def format_state_name(index: int) -> str:
    """Return the symbol name of entry `index` of the previous window's final state."""
    return f"#state{index}"


class Formulation:
    """The terms of `problem`, in the user's units.

    Attributes:
        is_transient: Whether it is solved in time windows. Otherwise t, if any, counts as space.
        space_count: The number of space axes, which are the leading ones.
        conservation_weight: The extra weight of each residual's mean over an element.
        cut_edges: Points on the cuts' edges, with their curvature.
        terms: The equations, and the conditions that apply at all times.
        initial_terms: The conditions of the first window.
        state: The fields and time derivatives that are continuous between windows.
    """

    def __init__(self, problem: PDE) -> None:
        self.is_transient = is_initial_value_problem(problem)
        if not self.is_transient and has_convection(problem):
            problem = scale_diffusion(problem)
        self.problem = problem
        self.conservation_weight = _choose_conservation_weight(problem)
        self.space_count = len(problem.axes) - self.is_transient
        regions = [region for region in problem.condition_regions if region.conditions]
        initial = [each for each in regions if self.space_count in dict(each.fixed_coordinates)]
        interior = ConditionRegion(conditions=problem.equations)
        # An element that a cut leaves little of may have no interior point.
        cut_edges = [replace(interior, surface=cut.level_set) for cut in problem.excluded_regions]
        cut_edges = [edge for edge in cut_edges if problem.region.compute_measure(edge)]
        self.cut_edges = measure_cut_edges(problem, cut_edges, self.space_count)
        boundary = [region for region in regions if region not in initial]
        self.terms = [Term.from_region(problem, each) for each in (interior, *cut_edges, *boundary)]
        self.initial_terms = [Term.from_region(problem, each, True) for each in initial]
        self.state = [
            Derivative(field, (self.space_count,) * order)
            for field in range(len(problem.fields))
            for order in range(problem.get_derivative_order(field, self.space_count))
        ]

    @cached_property
    def continuity_term(self) -> Term:
        """The conditions that a later window starts from the previous one's final state."""
        conditions = tuple(
            self.problem.get_symbol(*derivative) - make_symbol(format_state_name(index))
            for index, derivative in enumerate(self.state)
        )
        return Term.from_region(self.problem, ConditionRegion(conditions=conditions), True)

    @cached_property
    def initial_value_terms(self) -> list[Term]:
        """Those of the initial conditions that contain no time derivative."""
        terms = []
        for term in self.initial_terms:
            conditions = tuple(
                condition
                for condition, partials in zip(term.region.conditions, term.partials, strict=True)
                if not any(self.space_count in term.derivatives[n].multi_index for n in partials)
            )
            if conditions:
                region = replace(term.region, conditions=conditions)
                terms.append(Term.from_region(self.problem, region, True))
        return terms

    @cached_property
    def features(self) -> list[np.ndarray]:
        """For each axis, the positions at which a formula may have a jump or a narrow peak.

        They are the roots of the inner expressions that depend on that axis alone, as t - 3 does
        in exp(-((t - 3)/w)^2).
        """
        problem = self.problem
        subsets = [region.subset_level_set for region in problem.condition_regions]
        expressions = find_inner_expressions([*problem.equations, *problem.conditions])
        expressions += [subset for subset in subsets if subset is not None]
        return [
            _find_roots(
                problem, axis, [e for e in expressions if e.free_symbols == {make_symbol(name)}]
            )
            for axis, name in enumerate(problem.axes)
        ]


def _find_roots(problem: PDE, axis: int, expressions: Sequence[sympy.Expr]) -> np.ndarray:
    """Return the sorted roots, simple or multiple, of `expressions` along `axis` of `problem`."""
    low, high = problem.low[axis], problem.high[axis]

    def evaluate_magnitude(expression: sympy.Expr, coordinates: np.ndarray) -> np.ndarray:
        points = np.repeat(coordinates.reshape(-1, 1), len(problem.axes), axis=1)
        return np.abs(problem.region.evaluate_at(expression, points)).reshape(coordinates.shape)

    grid, roots = np.linspace(low, high, _SCAN_POINT_COUNT), [np.empty(0)]
    for expression in expressions:
        values = evaluate_magnitude(expression, grid)
        padded = np.pad(values, 1, mode="reflect")
        is_minimum = (values < padded[:-2]) & (values <= padded[2:])
        centers, radius = grid[is_minimum], grid[1] - grid[0]
        for _ in range(_ZOOM_STEP_COUNT if len(centers) else 0):
            trials = centers[:, None] + radius * np.linspace(-1, 1, _ZOOM_POINT_COUNT)
            trials, radius = trials.clip(low, high), 2 * radius / (_ZOOM_POINT_COUNT - 1)
            best = evaluate_magnitude(expression, trials).argmin(axis=1)
            centers = trials[np.arange(len(centers)), best]
        neighbors = np.maximum(padded[:-2], padded[2:])[is_minimum]
        roots.append(centers[evaluate_magnitude(expression, centers) < _MAX_ROOT_RATIO * neighbors])
    positions = np.concatenate(roots)
    rounded = ((positions - low) / (high - low)).round(_DISTINCT_DECIMALS)
    return positions[np.unique(rounded, return_index=True)[1]]
