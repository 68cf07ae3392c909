"""Nondimensionalization: invariance to the user's units, and scales from few or no data."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from lossjump.core.observations import ObservationTable
from lossjump.core.pde.calculus import differentiate
from lossjump.core.pde.formula import evaluate_expression, evaluate_formula, to_formula
from lossjump.core.pde.functions import make_symbol
from lossjump.core.pde.units import choose_units, nondimensionalize_problem
from problem_builders import (
    INTERVAL_DOMAIN,
    SPACE_TIME_DOMAIN,
    SQUARE_DOMAIN,
    build_problem_from_yaml,
    make_empty_observations,
)


def choose_scaled_units(problem, rows=None):
    """Return the scaled units of `problem`, given the observations `rows` or none."""
    return choose_units("scaled", problem, rows or make_empty_observations(problem))


def build_rescaled_problem(unit_changes, factor, has_data):
    """Return one fixed problem, stated in other units and then nondimensionalized.

    Args:
        unit_changes: (exponent, offset) for each of x, t, u and v. The variable is stated as
            10^exponent * (offset + its reference value).
        factor: The multiplier of both sides of each equation.
        has_data: Whether there are observations of u.
    """
    units = {name: 10.0**exponent for name, (exponent, _) in zip("xtuv", unit_changes, strict=True)}
    origins = {
        name: units[name] * offset for name, (_, offset) in zip("xtuv", unit_changes, strict=True)
    }
    constants = {f"{n}0": v for n, v in origins.items()} | {f"{n}1": v for n, v in units.items()}
    problem = build_problem_from_yaml(
        """
        domain: {x: [x0, x0 + x1], t: [t0, t0 + t1]}
        fields: [u, v]
        equations:
          - c*t1*diff(U, t) = c*(x1^2*diff(where(X < 0.4, 1, 3)*diff(U, x), x) + k*U*V + exp(-3*T))
          - c*t1*diff(V, t) = c*(x1^2*diff(V, x, 2) + sqrt(1 + U^2) + sin(5*X))
        conditions:
          t = t0: [U = sin(pi*X), V = 0]
          x = x0: [U = 0, V = 0]
          x = x0 + x1: [x1*u_n/u1 = -2*U, V = 0]
        """,
        constants=constants | {"c": factor, "k": {"fit": 0}},
        definitions={name.upper(): f"({name} - {name}0)/{name}1" for name in "xtuv"},
    )
    x, t = np.random.default_rng(0).random((2, 200))
    reference = np.column_stack([x, t, np.sin(3 * x) * np.exp(-t), np.full(200, np.nan)])
    table = reference * list(units.values()) + list(origins.values())
    rows = ObservationTable(table[:, :2], table[:, 2:]) if has_data else None
    return nondimensionalize_problem(problem, choose_scaled_units(problem, rows))


def evaluate_residuals(problem):
    """Return the residuals of the equations and conditions of `problem` at fixed random values."""
    rng = np.random.default_rng(0)
    scope = {name.name: rng.uniform(-1, 1, 50) for name in problem.derivatives}
    scope |= {name: rng.uniform(-1, 1, 50) for name in ("x", "t", "k")} | {"#n0": 1.0}
    expressions = (*problem.equations, *problem.conditions)
    values = [evaluate_expression(expression, scope, 50) for expression in expressions]
    # Only the jump of an interface condition matters, so its mean is removed.
    for condition in problem.interfaces[0].conditions:
        value = evaluate_expression(condition, scope, 50)
        values.append(value - value.mean())
    return np.array(values)


@cache
def compute_reference_residuals(has_data):
    """Return the residuals of the problem in its reference units."""
    return evaluate_residuals(build_rescaled_problem([(0, 0)] * 4, 1, has_data))


UNIT_CHANGE = st.tuples(st.floats(-12, 20), st.sampled_from([0, -3.7, 1e3, -1e6, 1e9]))


# An example is too slow to shrink.
@settings(max_examples=15, phases=[Phase.explicit, Phase.generate])
@example(((12.934222719568929, 1e9), (0, 1e9), (14, 0), (18, 1e9)), -20, False)
@given(st.tuples(*[UNIT_CHANGE] * 4), st.floats(-20, 20), st.booleans())
def test_nondimensionalization_is_invariant_to_units_origins_and_factors(
    unit_changes, exponent, has_data
):
    expected = compute_reference_residuals(has_data)
    actual = evaluate_residuals(build_rescaled_problem(unit_changes, 10.0**exponent, has_data))
    # The user's numbers are rounded in proportion to their distance from 0.
    tolerance = 1e-10 + 1e-14 * max(abs(offset) for _, offset in unit_changes)
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


def test_large_origin_adds_no_rounding_error():
    problem = build_problem_from_yaml(
        "domain: {t: [1798761600, 1798762200]}\nequations: u_t = 0\n",
        solution="exp(-0.003*(t - 1798761600))",
    )
    units, t = choose_scaled_units(problem), np.linspace(-1, 1, 9)
    scaled_solution = nondimensionalize_problem(problem, units).evaluate_solution(t[:, None])
    actual = units.fields.denormalize(scaled_solution)[:, 0]
    np.testing.assert_allclose(actual, np.exp(-0.9 * (t + 1)), rtol=1e-15)


def test_large_fields_do_not_overflow_float32():
    problem = build_problem_from_yaml(
        SPACE_TIME_DOMAIN + "equations: u_t = u_xx - 1e-57*u^4 + 1e-19*u*u_x\n"
        "conditions: {t = 0: u = 1e19*(2 + sin(pi*x))}"
    )
    (equation,) = nondimensionalize_problem(problem, choose_scaled_units(problem)).equations
    scope = {name.name: torch.ones(1) for name in equation.free_symbols}
    exact = evaluate_formula(to_formula(equation), dict.fromkeys(scope, 1.0))
    assert evaluate_formula(to_formula(equation), scope, torch).item() == pytest.approx(
        exact, rel=1e-5
    )


def test_field_scale_is_robust_to_outliers():
    problem = build_problem_from_yaml(INTERVAL_DOMAIN + "equations: u_x = 0")
    rng = np.random.default_rng(0)
    clean = ObservationTable(
        rng.random((100, 1)), rng.uniform(20, 30, (100, 1)), line_numbers=np.arange(100)
    )
    values = clean.values.copy()
    values[[3, 50, 70], 0] = -999, -999, 1e9
    units = choose_scaled_units(problem, replace(clean, values=values))
    assert units.fields.shift[0] == pytest.approx(clean.values.mean(), abs=0.3)
    assert units.fields.scale[0] == pytest.approx(clean.values.std(), rel=0.05)
    assert units.normalize_observations(clean).line_numbers is clean.line_numbers


# Each problem, and the largest variation of each field, from a textbook or a classical solver.
PROBLEMS_WITHOUT_DATA = {
    "beam": (
        "domain: {x: [0, 4]}\nequations: 2e7*u_xxxx = 3000\n"
        "conditions: {boundary: [u = 0, u_xx = 0]}",
        [5 * 3000 * 4**4 / (384 * 2e7)],
    ),
    "short waves": (
        SQUARE_DOMAIN
        + "equations: laplace(u) = sin(9*pi*x)*sin(7*pi*y)\nconditions: {boundary: u = 0}",
        [1 / (130 * np.pi**2)],
    ),
    "zero but for rounding": (
        INTERVAL_DOMAIN + "equations: u_xx = 8e5\nconditions: {boundary: u = sin(pi*x)}",
        [1e5],
    ),
    "flux": (
        "domain: {x: [0, 0.01]}\nequations: u_xx = 0\n"
        "conditions: {x = 0: u = 293, x = 0.01: 200*u_n = 1e3}",
        [0.05],
    ),
    "slow flow": (
        "domain: {x: [0, 1e-3], y: [0, 1e-3]}\nfields: [u, v, p]\n"
        "equations: [p_x = 10*laplace(u), p_y = 10*laplace(v), u_x + v_y = 0]\n"
        "conditions: {y = 1e-3: [u = 0.01*sin(1e3*pi*x)^2, v = 0], boundary: [u = 0, v = 0]}",
        [0.01, 0.003, 500],
    ),
    "growth": (
        "domain: {t: [0, 30]}\nequations: u_t = u*(1 - u/1e6)\nconditions: {t = 0: u = 1}",
        [5e5],
    ),
    "stiff kinetics": (
        "domain: {t: [0, 40]}\nfields: [a, b, c]\nconditions: {t = 0: [a = 1, b = 0, c = 0]}\n"
        "equations: [a_t = 1e4*b*c - 0.04*a, b_t = -a_t - c_t, c_t = 3e7*b^2]",
        [0.28, 2.7e-5, 0.28],
    ),
    "plucked": (
        "domain: {t: [0, 0.1]}\nequations: u_tt = -1e4*u\nconditions: {t = 0: [u = 0, u_t = 3]}",
        [0.03],
    ),
}


@pytest.mark.parametrize("name", PROBLEMS_WITHOUT_DATA)
def test_field_scale_without_data_has_correct_magnitude(name):
    text, variations = PROBLEMS_WITHOUT_DATA[name]
    ratios = np.array(choose_scaled_units(build_problem_from_yaml(text)).fields.scale) / variations
    assert ((ratios > 0.1) & (ratios < 3)).all(), ratios


def test_unobserved_coefficient_and_zero_guess_get_physical_scales():
    x = np.linspace(0, 0.1, 50)[:, None]
    values = np.column_stack([300 + 1e5 / 40 * x * (0.1 - x), np.full(50, np.nan)])
    domain = "domain: {x: [0, 0.1]}\n"
    problem = build_problem_from_yaml(domain + "fields: [T, k]\nequations: diff(k*T_x, x) = -1e5")
    fields = choose_scaled_units(problem, ObservationTable(x, values)).fields
    assert 5 < fields.shift[1] < 80 and fields.scale[1] <= fields.shift[1] / 2
    problem = build_problem_from_yaml(
        domain + "constants: {q: {fit: 0, min: -1e7}}\nequations: 20*u_xx = -q"
    )
    units = choose_scaled_units(problem, ObservationTable(x, values[:, :1]))
    assert 2e4 < units.unknowns.scale[0] < 5e5
    assert nondimensionalize_problem(problem, units).bounds == (
        (-1e7 / units.unknowns.scale[0], np.inf),
    )


@pytest.mark.parametrize(
    ("text", "function"),
    [("sqrt(u)", np.sqrt), ("log(u)", np.log), ("u^1.5", lambda u: u**1.5), ("u^n", np.cbrt)],
)
def test_domain_extension_is_exact_above_zero_and_monotonic_below(text, function):
    constants = {"n": {"fit": 1 / 3}} if "n" in text else {}
    problem = build_problem_from_yaml(
        INTERVAL_DOMAIN, equations=f"{text} = u_x", constants=constants
    )
    (equation,) = nondimensionalize_problem(
        problem, choose_units("given", problem, make_empty_observations(problem))
    ).equations
    u = torch.tensor([-3, -1e-3, -1e-12, 0, 1e-12, 1e-6, 0.2, 5], dtype=torch.float64)
    scope = {"u": u, "u_x": 0 * u, "n": u.new_zeros(())}
    values = evaluate_formula(to_formula(equation), scope, torch)
    np.testing.assert_allclose(values[-3:], function(u[-3:].numpy()), rtol=1e-14)
    assert (values.diff() > 0).all()
    derivative = evaluate_formula(
        to_formula(differentiate(equation, make_symbol("u"))), scope, torch
    )
    assert (derivative > 0).all() and derivative.isfinite().all()
    above, below = (
        evaluate_formula(to_formula(equation), scope | {"u": u * s}, torch) for s in (1.001, 0.999)
    )
    np.testing.assert_allclose(
        ((above - below) / (0.002 * u))[u != 0], derivative[u != 0], rtol=1e-4
    )
