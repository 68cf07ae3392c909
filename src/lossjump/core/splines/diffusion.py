"""Artificial diffusion, which is driven back to zero: for shocks, and for steady convection."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import sympy

from lossjump.core.pde.calculus import apply_chain_rule, differentiate
from lossjump.core.pde.formula import evaluate_expression
from lossjump.core.pde.functions import make_symbol
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.units import AffineMap

VISCOSITY, DIFFUSION_FACTOR = "#viscosity", "#diffusion_factor"  # symbol names

_SAMPLE_SIZE = 64
_START_PECLET_NUMBER = 40.0  # at which Gauss-Newton converges from constant fields
_CONTINUATION_RATIO = 2.0
_MAX_CONTINUATION_STEPS = 12


def is_first_order_system(problem: PDE) -> bool:
    """Return whether `problem` evolves each field in t with first derivatives only.

    A solution of such a system can have shocks.
    """
    time_axis, fields = len(problem.axes) - 1, range(len(problem.fields))
    multi_indices = {item[1] for item in problem.find_derivatives(*problem.equations).values()}
    return (
        len(problem.equations) == len(fields)
        and all(problem.get_derivative_order(field, time_axis) for field in fields)
        and max(map(len, multi_indices)) == 1
        and bool(multi_indices - {(), (time_axis,)})
    )


def add_viscosity(problem: PDE) -> PDE:
    """Return the first-order system `problem` with the viscosity `VISCOSITY`.

    An equation A u_t + ... = 0 gets the term -viscosity div(A grad u). In the conservation law
    m(u)_t + div f(u) = 0, that is -viscosity laplace(m). So m stays conserved, and a shock has the
    speed of the Rankine-Hugoniot condition.
    """
    time_axis = len(problem.axes) - 1

    def differentiate_along(expression: sympy.Expr, axis: int) -> sympy.Expr:
        def differentiate_symbol(symbol: sympy.Symbol) -> sympy.Expr:
            if derivative := problem.derivatives.get(symbol):
                multi_index = tuple(sorted((*derivative.multi_index, axis)))
                return problem.get_symbol(derivative.field, multi_index)
            return sympy.Integer(symbol.name == problem.axes[axis])

        return apply_chain_rule(expression, differentiate_symbol)

    equations = []
    for equation in problem.equations:
        fluxes = [
            differentiate(equation, problem.get_symbol(field, (time_axis,)))
            * problem.get_symbol(field, (axis,))
            for axis in range(time_axis)
            for field in range(len(problem.fields))
        ]
        divergence = sum(
            differentiate_along(flux, index // len(problem.fields))
            for index, flux in enumerate(fluxes)
        )
        equations.append(equation - make_symbol(VISCOSITY) * divergence)
    return replace(problem, equations=tuple(equations))


def estimate_wave_speed(problem: PDE, points: np.ndarray, values: np.ndarray) -> float:
    """Return the largest characteristic speed of the first-order system `problem`.

    The fields have `values`, (n, fields), at `points`, (n, axes).
    """
    scope = _build_scope(problem, points, values, problem.unknowns)
    time_axis, fields = len(problem.axes) - 1, range(len(problem.fields))
    *flux_jacobians, mass_matrix = (
        np.array(
            [
                [
                    evaluate_expression(differentiate(equation, symbol), scope, len(points))
                    for symbol in (problem.get_symbol(field, (axis,)) for field in fields)
                ]
                for equation in problem.equations
            ]
        ).transpose(2, 0, 1)
        for axis in range(time_axis + 1)
    )
    matrices = np.linalg.pinv(np.nan_to_num(mass_matrix)) @ np.nan_to_num(flux_jacobians)
    return float(np.abs(np.linalg.eigvals(matrices)).max())


def has_convection(problem: PDE) -> bool:
    """Return whether a field of `problem` multiplies a first derivative in an equation."""
    return any(
        problem.find_derivatives(differentiate(equation, symbol))
        for equation in problem.equations
        for symbol, (_, multi_index) in problem.find_derivatives(equation).items()
        if len(multi_index) == 1
    )


def scale_diffusion(problem: PDE) -> PDE:
    """Return `problem` with each second derivative of its equations times `DIFFUSION_FACTOR`."""
    substitutions = {
        symbol: make_symbol(DIFFUSION_FACTOR) * symbol
        for symbol, (_, multi_index) in problem.find_derivatives(*problem.equations).items()
        if len(multi_index) == 2
    }
    return replace(problem, equations=tuple(e.xreplace(substitutions) for e in problem.equations))


def compute_diffusion_factors(
    problem: PDE, fields: AffineMap, constants: Mapping[str, float]
) -> list[float]:
    """Return the decreasing values of `DIFFUSION_FACTOR` above 1 that lead to the steady `problem`.

    From constant fields, Gauss-Newton can end at a wrong flow if convection dominates. The Peclet
    number follows from the typical `fields` and the `constants`.
    """
    if not any(equation.has(make_symbol(DIFFUSION_FACTOR)) for equation in problem.equations):
        return []
    points = problem.sample_interior(_SAMPLE_SIZE, np.random.default_rng(0))
    values = np.tile(np.abs(fields.shift) + np.abs(fields.scale), (len(points), 1))
    scope = _build_scope(problem, points, values, {**constants, DIFFUSION_FACTOR: 1.0})
    peclet_number = 0.0
    for equation in problem.equations:
        gains = np.zeros(3)  # of the derivatives of orders 0 to 2, over the whole box
        for symbol, (field, multi_index) in problem.find_derivatives(equation).items():
            partial = differentiate(equation, symbol)
            if len(multi_index) == 2 or (
                len(multi_index) == 1 and problem.find_derivatives(partial)
            ):
                size = np.median(np.abs(evaluate_expression(partial, scope, len(points))))
                size *= abs(fields.scale[field]) / problem.region.span[list(multi_index)].prod()
                gains[len(multi_index)] += size
        if gains[2] > 0:
            peclet_number = max(peclet_number, gains[1] / gains[2])
    factors = _CONTINUATION_RATIO ** np.arange(_MAX_CONTINUATION_STEPS, 0, -1)
    return [
        float(f) for f in factors if f * _START_PECLET_NUMBER < _CONTINUATION_RATIO * peclet_number
    ]


def _build_scope(
    problem: PDE, points: np.ndarray, values: np.ndarray, constants: Mapping[str, float]
) -> dict[str, np.ndarray | float]:
    """Return the symbols at `points`, for fields that have `values` and no slope."""
    scope: dict[str, np.ndarray | float] = {
        symbol.name: 0.0 if multi_index else values[:, field]
        for symbol, (field, multi_index) in problem.find_derivatives(*problem.equations).items()
    }
    return scope | problem.split_coordinates(points) | dict(constants)
