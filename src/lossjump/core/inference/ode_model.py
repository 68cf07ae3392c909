"""An explicit ODE initial value problem as a classical forward model, integrated by LSODA.

The sensitivities are finite differences, which are also right where a solution crosses a jump in
its own right-hand side. The variational equations would omit that jump's effect.
"""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import sympy
from scipy.integrate import ODEintWarning, odeint

from lossjump.core.inference.classical_model import MAX_SOLVE_WORK, Prediction, SolveError
from lossjump.core.inference.constant_transform import ConstantTransform
from lossjump.core.inference.scalar_functions import compile_scalar_function
from lossjump.core.pde.calculus import differentiate
from lossjump.core.pde.formula import Formula, evaluate_formula, to_formula
from lossjump.core.pde.functions import make_symbol
from lossjump.core.pde.problem import PDE, Derivative
from lossjump.core.pde.subset_simulation import find_inner_expressions
from lossjump.core.pde.tables import TableFunction
from lossjump.core.pde.units import AffineMap
from lossjump.core.splines.formulation import Formulation

type Assignments = dict[str, Formula]  # each formula may use the symbols before it

# By level: the relative tolerance, and the step of a finite difference in a constant's coordinate.
TOLERANCES = (1e-6, 1e-9, 1e-11, 1e-13)
DIFFERENCE_STEPS = (1e-3, 3e-4, 1e-4, 1e-4)
ABSOLUTE_TOLERANCE_RATIO = 1e-3  # a smaller fraction of a state's scale has no relative accuracy
# The fewest steps of a non-autonomous system, and of one with a table. Narrower features are
# critical times, on which a step must end.
MIN_STEP_COUNT, MIN_TABLE_STEP_COUNT = 50, 250
TIME_RESOLUTION = 1e-12  # of the domain; LSODA fails on output times that differ by rounding only
SOLVE_WORK, POINT_WORK = 3e-4, 1e-6  # besides that of the right-hand side


class ExplicitSystem(NamedTuple):
    """An ODE system in explicit form.

    Attributes:
        states: Each field's derivatives below its highest.
        initial_values: The states at the start, from the fitted constants.
        highest_derivatives: Each field's highest derivative, or the field if it is algebraic.
    """

    states: list[Derivative]
    initial_values: Assignments
    highest_derivatives: Assignments


def find_explicit_system(problem: PDE) -> ExplicitSystem | None:
    """Return `problem` in explicit form, or None if it is no such initial value problem."""
    regions = [region for region in problem.condition_regions if region.conditions]
    is_initial = (region.fixed_coordinates == ((0, problem.low[0]),) for region in regions)
    if len(problem.axes) > 1 or problem.periodic or problem.excluded_regions or not all(is_initial):
        return None
    orders = [problem.get_derivative_order(field, 0) for field in range(len(problem.fields))]
    states = [Derivative(f, (0,) * n) for f, order in enumerate(orders) for n in range(order)]
    state_symbols = {problem.get_symbol(*state) for state in states}
    highest = {problem.get_symbol(field, (0,) * order) for field, order in enumerate(orders)}
    known = set(map(make_symbol, [*problem.axes, *problem.unknowns]))
    initial_values = _solve_by_substitution(problem.conditions, state_symbols, known)
    derivatives = _solve_by_substitution(problem.equations, highest, known | state_symbols)
    return (
        ExplicitSystem(states, initial_values, derivatives)
        if initial_values and derivatives
        else None
    )


def _solve_by_substitution(
    expressions: Sequence[sympy.Expr], unknowns: set[sympy.Symbol], known: set[sympy.Symbol]
) -> Assignments | None:
    """Solve `expressions` = 0 for `unknowns` one at a time; None unless each step is linear."""
    if len(expressions) != len(unknowns):
        return None
    pending, known, assignments = list(expressions), set(known), {}
    while pending:
        expression = min(pending, key=lambda each: len(each.free_symbols - known))
        symbols = expression.free_symbols - known
        if len(symbols) != 1 or not symbols <= unknowns:
            return None
        (symbol,) = (each for each in unknowns if each in symbols)
        coefficient = differentiate(expression, symbol)
        if coefficient == 0 or coefficient.has(symbol):
            return None
        assignments[symbol.name] = to_formula(-expression.xreplace({symbol: 0}) / coefficient)
        known.add(symbol)
        pending.remove(expression)
    return assignments


class ODEModel:
    """A `ClassicalModel` of `problem`, whose explicit form is `system`.

    `fields` gives the fields' typical values, and `transform` the steps of the finite differences.
    """

    min_work_limit, levels, is_incremental = 0.02, range(1, len(TOLERANCES) - 1), True

    def __init__(
        self, problem: PDE, system: ExplicitSystem, fields: AffineMap, transform: ConstantTransform
    ) -> None:
        self.work, self._problem, self._system, self._transform = 0.0, problem, system, transform
        self._state_names = [problem.get_symbol(*state).name for state in system.states]
        self._start, self._span = problem.low[0], problem.high[0] - problem.low[0]
        arguments = [*problem.axes, *problem.unknowns]
        rates = [problem.get_symbol(field, (0, *index)).name for field, index in system.states]
        self._rates = compile_scalar_function(
            [*arguments, *self._state_names], system.highest_derivatives, rates
        )
        self._initial_values = compile_scalar_function(
            arguments, system.initial_values, self._state_names
        )
        field_indices = [field for field, _ in system.states]
        orders = np.array([len(multi_index) for _, multi_index in system.states])
        scales, shifts = np.abs(fields.scale)[field_indices], np.abs(fields.shift)[field_indices]
        self._scales = scales / self._span**orders
        # A small variation on a large offset needs a lower relative tolerance.
        self._tolerance_factors = scales / np.maximum(scales, shifts * (orders == 0))
        self._fixed_features = Formulation(problem).features[0]
        self._moving_features = _find_moving_features(problem)
        equations, time = sympy.Tuple(*problem.equations), make_symbol(problem.axes[0])
        step_count = MIN_TABLE_STEP_COUNT if equations.has(TableFunction) else MIN_STEP_COUNT
        self._max_step = self._span / step_count if equations.has(time) else 0.0

    def predict(
        self,
        constants: np.ndarray,
        points: np.ndarray,
        level: int,
        max_work: float = MAX_SOLVE_WORK,
        is_differentiable: bool = True,
    ) -> Prediction:
        """See `ClassicalModel.predict`."""
        solve = partial(self._solve, points=points, level=level, max_work=max_work)
        values = solve(constants)

        def compute_sensitivity() -> np.ndarray:
            steps = DIFFERENCE_STEPS[level] * self._transform.compute_derivative(constants)
            columns, bounds = [], self._transform.bounds
            for step in np.diag(steps):
                above, below = (np.clip(constants + sign * step, *bounds) for sign in (1, -1))
                if not level and (above != constants).any():  # a forward difference is enough
                    below = constants
                ends = [values if end is constants else solve(end) for end in (above, below)]
                columns.append((ends[0] - ends[1]) / (above - below).sum())
            return np.stack(columns, axis=2)

        return Prediction(values, compute_sensitivity)

    def _solve(
        self, constants: np.ndarray, points: np.ndarray, level: int, max_work: float
    ) -> np.ndarray:
        """Return the fields at `points`, (n, fields)."""
        problem = self._problem
        self.work += SOLVE_WORK + POINT_WORK * len(points)
        scope = dict(zip(problem.unknowns, constants, strict=True))
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings():
                warnings.simplefilter("error", ODEintWarning)
                features = [evaluate_formula(root, scope) for root in self._moving_features]
                times = np.maximum(points[:, 0] - self._start, 0)
                states = self._integrate(constants.tolist(), times, features, level, max_work)
                scope |= dict(zip(self._state_names, states.T, strict=True))
                scope |= problem.split_coordinates(points)
                if not scope.keys() >= set(problem.fields):
                    for name, formula in self._system.highest_derivatives.items():
                        scope[name] = evaluate_formula(formula, scope) + np.zeros(len(points))
        except (ArithmeticError, ValueError, ODEintWarning) as error:
            raise SolveError from error
        values = np.column_stack([scope[name] for name in problem.fields])
        if not np.isfinite(values).all():
            raise SolveError
        return values

    def _integrate(
        self,
        constants: list[float],
        times: np.ndarray,
        features: list[float],
        level: int,
        max_work: float,
    ) -> np.ndarray:
        """Return the states, (n, states), at `times` after the start."""
        start, evaluate, call_count = self._start, self._rates.evaluate, 0
        max_call_count = int(max_work / self._rates.work)

        def compute_rates(state: np.ndarray, time: float) -> list[float]:
            nonlocal call_count
            call_count += 1
            if call_count > max_call_count:
                raise SolveError
            return evaluate(start + time, *constants, *state.tolist())

        resolution = TIME_RESOLUTION * self._span
        times = np.round(times / resolution) * resolution
        critical = np.unique([*self._fixed_features, *features]) - start
        # A rectangular pulse may be off at both of its edges.
        critical = np.append(critical, (critical[1:] + critical[:-1]) / 2)
        critical = np.round(critical / resolution) * resolution
        critical = np.unique([*critical[(critical > 0) & (critical < times.max())], times.max()])
        output_times = np.unique(np.concatenate([[0], times, critical]))
        initial = np.array(self._initial_values.evaluate(start, *constants), float)
        floors = ABSOLUTE_TOLERANCE_RATIO * self._scales
        floors = np.where(initial, floors.clip(max=abs(initial)), floors)
        try:
            states = odeint(
                compute_rates,
                initial,
                output_times,
                rtol=np.maximum(TOLERANCES[level] * self._tolerance_factors, TOLERANCES[-1]),
                atol=TOLERANCES[level] * np.maximum(floors, TOLERANCES[-1] * self._scales),
                tcrit=critical,
                hmax=self._max_step,
                mxstep=max_call_count,
            )
        finally:
            self.work += call_count * self._rates.work
        return np.asarray(states[np.searchsorted(output_times, times)])


def _find_moving_features(problem: PDE) -> list[Formula]:
    """Return the roots in time that depend on fitted constants, as t0 does in abs(t - t0)."""
    time, constants = make_symbol(problem.axes[0]), set(map(make_symbol, problem.unknowns))
    roots = (
        _solve_by_substitution([expression], {time}, constants)
        for expression in find_inner_expressions(problem.equations)
        if expression.free_symbols & constants
    )
    return [root[time.name] for root in roots if root]
