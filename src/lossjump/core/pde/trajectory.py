"""Coarse integration of an initial value problem, to estimate how large its fields grow."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import sympy

from lossjump.core.pde.calculus import differentiate
from lossjump.core.pde.formula import evaluate_formula, to_formula
from lossjump.core.pde.problem import PDE

_STEP_COUNT = 400
# The first step is subdivided geometrically, to resolve a stiff system's initial transient.
_INITIAL_STEP_COUNT, _INITIAL_STEP_RATIO = 50, 0.7


def integrate_coarse_trajectory(problem: PDE) -> np.ndarray | None:
    """Return the implicit Euler solution of `problem`, (time_count, field_count).

    The result is None unless `problem` is an ODE system with all its initial values, and the
    integration stays finite.
    """
    if problem.axes != ("t",):
        return None
    fields = range(len(problem.fields))
    orders = [problem.get_derivative_order(field, 0) for field in fields]
    # A field's jet is the list u, u_t, ... up to its highest derivative.
    jets = [
        [problem.get_symbol(field, (0,) * order) for order in range(orders[field] + 1)]
        for field in fields
    ]
    state_symbols = [symbol for jet in jets for symbol in jet[:-1]]
    initial_conditions = [
        condition
        for condition_region in problem.condition_regions
        if condition_region.face == (0, problem.low[0])
        for condition in condition_region.conditions
    ]
    if not (
        len(problem.equations) == len(fields)
        and 0 < len(state_symbols) == len(initial_conditions)
        and problem.find_derivatives(*initial_conditions).keys() <= set(state_symbols)
    ):
        return None
    symbols = [symbol for jet in jets for symbol in jet]
    field_mask = np.array([[symbol in jet for jet in jets] for symbol in symbols])
    # How often its field's highest derivative is integrated to give each symbol.
    integration_counts = np.concatenate([np.arange(len(jet))[::-1] for jet in jets])
    initial_step = _NewtonStep(problem, initial_conditions, symbols)
    newton_step = _NewtonStep(problem, problem.equations, symbols)
    fractions = np.linspace(0, 1, _STEP_COUNT + 1)
    subdivisions = fractions[1] * _INITIAL_STEP_RATIO ** np.arange(_INITIAL_STEP_COUNT, 0, -1)
    fractions = np.concatenate([[0], subdivisions, fractions[1:]])
    duration, rows = problem.high[0] - problem.low[0], []
    try:
        with np.errstate(all="ignore"):
            state_directions = np.eye(len(symbols))[:, integration_counts > 0]
            values = initial_step(np.zeros(len(symbols)), 0, state_directions)
            for previous_fraction, fraction in pairwise(fractions):
                step = (fraction - previous_fraction) * duration
                for index in np.flatnonzero(integration_counts)[::-1]:
                    values[index] += step * values[index + 1]
                # Changing a field's highest derivative changes each lower one by a power of step.
                directions = field_mask * step ** integration_counts[:, None]
                t = problem.low[0] + fraction * duration
                values = newton_step(newton_step(values, t, directions), t, directions)
                rows.append(values[[symbols.index(jet[0]) for jet in jets]])
    except np.linalg.LinAlgError:
        return None
    trajectory = np.array(rows)
    return trajectory[-_STEP_COUNT - 1 :] if np.isfinite(trajectory).all() else None


class _NewtonStep:
    """One Newton iteration for `expressions` = 0 in the variables `symbols`."""

    def __init__(
        self, problem: PDE, expressions: Sequence[sympy.Expr], symbols: list[sympy.Symbol]
    ) -> None:
        self._names, self._constants = [symbol.name for symbol in symbols], problem.unknowns
        # Each row is a residual, followed by its partial derivatives.
        self._formulas = [
            [
                to_formula(expression),
                *(to_formula(differentiate(expression, symbol)) for symbol in symbols),
            ]
            for expression in expressions
        ]

    def __call__(self, values: np.ndarray, t: float, directions: np.ndarray) -> np.ndarray:
        """Return `values` after one step at time `t`, within the column span of `directions`."""
        inputs = dict(zip(self._names, values, strict=True)) | self._constants | {"t": t}
        scope = {name: np.float64(value) for name, value in inputs.items()}
        table = np.array(
            [[float(evaluate_formula(formula, scope)) for formula in row] for row in self._formulas]
        )
        residuals, jacobian = table[:, 0], table[:, 1:]
        return values - directions @ np.linalg.solve(jacobian @ directions, residuals)
