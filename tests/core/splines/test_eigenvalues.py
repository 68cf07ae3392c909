"""Constants that extra conditions determine, against closed forms."""

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import ellipk, jn_zeros

from lossjump.core.pde.structure import is_eigenproblem
from lossjump.core.pde.units import choose_units
from lossjump.core.splines.eigenvalues import solve_eigenproblem
from problem_builders import build_problem_from_yaml, make_empty_observations

STRING = "u_xx + E*u = 0"
FIXED_ENDS = "x = 0: [u = 0, u_x = 1], x = 1: u = 0"
SQUARE = {"x": [0, 1], "y": [0, 1]}


def build_eigenproblem(equation, conditions, guess=1, domain=None, **bounds):
    return build_problem_from_yaml(
        f"equations: {equation}\nconditions: {{{conditions}}}",
        domain=domain or {"x": [0, 1]},
        constants={"E": {"fit": guess, **bounds}},
    )


def solve_from_yaml(*arguments, **options):
    problem = build_eigenproblem(*arguments, **options)
    assert is_eigenproblem(problem)
    units = choose_units("scaled", problem, make_empty_observations(problem))
    return solve_eigenproblem(problem, units, 1e-6)


def assert_eigenvalue(result, expected):
    (value,), (error,) = result.pair.constants, result.pair.constant_errors
    assert abs(value - expected) <= error <= 1e-6 * abs(expected)


@pytest.mark.parametrize(
    ("guess", "index"), [(-200, 1), (0, 1), (24, 1), (25.5, 2), (4 * np.pi**2, 2), (16_000, 40)]
)
def test_eigenvalue_is_nearest_to_guess(guess, index):
    assert_eigenvalue(solve_from_yaml(STRING, FIXED_ENDS, guess), (index * np.pi) ** 2)


def test_eigenvalue_stays_within_bounds():
    assert_eigenvalue(solve_from_yaml(STRING, FIXED_ENDS, 15, min=12), 4 * np.pi**2)


def test_eigenfunction_meets_normalization():
    pair, points = solve_from_yaml(STRING, FIXED_ENDS, 8).pair, np.linspace(0, 1, 9)[:, None]
    assert pair.window.evaluate(points) == pytest.approx(np.sin(np.pi * points) / np.pi, abs=1e-9)


def compute_well_residual(energy):
    inner, outer = np.sqrt(energy), np.sqrt(30 - energy)
    return inner * np.tan(inner / 2) - outer / np.tanh(outer / 2)


@pytest.mark.parametrize(
    ("equation", "conditions", "guess", "expected"),
    [
        ("u_xx + E^2*u = 0", FIXED_ENDS, 8, 3 * np.pi),
        ("u_xx + u_x/x + E*u = 0", "x = 0: u = 1, x = 1: u = 0", 25, jn_zeros(0, 2)[1] ** 2),
        ("u_xx = u", "x = 0: [u = 0, u_x = 1], x = 1: u_x = E*u", 9, 1 / np.tanh(1)),
        ("u_x = -E*u", "x = 0: u = 1, x = 1: u = 0.2", 20, np.log(5)),
        (
            "u_xx + E*sin(u) = 0",
            "x = 0: [u = 1, u_x = 0], x = 1: u_x = 0",
            9,
            4 * ellipk(np.sin(0.5) ** 2) ** 2,
        ),
        (
            "-u_xx + where(x < 0.5, 0, 30)*u = E*u",
            "x = 0: [u = 1, u_x = 0], x = 1: u = 0",
            2,
            brentq(compute_well_residual, 1, 9),
        ),
    ],
    ids=["squared", "singular", "in_condition", "inhomogeneous", "nonlinear", "jump"],
)
def test_constant_matches_closed_form(equation, conditions, guess, expected):
    assert_eigenvalue(solve_from_yaml(equation, conditions, guess), expected)


def test_eigenvalue_of_square():
    result = solve_from_yaml(
        "laplace(u) + E*u = 0", "boundary: u = 0, x = 0.5 and y = 0.5: u = 1", 5, SQUARE
    )
    assert_eigenvalue(result, 2 * np.pi**2)


def test_mode_with_node_at_normalization_is_skipped():
    result = solve_from_yaml(STRING, "boundary: u = 0, x = 1/3: u = 1", 85)
    assert result.skipped_values == pytest.approx([9 * np.pi**2])
    assert_eigenvalue(result, 4 * np.pi**2)


def test_normalization_in_tail_gives_eigenvalue_and_large_field_error():
    conditions = "x = -10: [u = 0, u_x = 1], x = 10: u = 0"
    result = solve_from_yaml("-u_xx + x^2*u = E*u", conditions, 0.5, {"x": [-10, 10]})
    assert_eigenvalue(result, 1)
    assert result.pair.errors > 0.1 * result.pair.sizes


@pytest.mark.parametrize(
    "conditions",
    ["x = 0: [u = 0, u_x = 0], x = 1: u = 0", "x = 0: [u = 1, u_x = 0], x = 1: u = 1.5"],
    ids=["only_zero", "contradictory"],
)
def test_problem_without_nonzero_solution_has_no_pair(conditions):
    assert solve_from_yaml("u_xx + E^2*u = 0", conditions, 6).pair is None


def test_constant_without_effect_has_infinite_error():
    pair = solve_from_yaml("E*u_xx = 0", "x = 0: [u = 0, u_x = 1], x = 1: u = 1").pair
    assert np.isinf(pair.constant_errors).all()


@pytest.mark.parametrize(
    ("equation", "conditions", "domain"),
    [
        (STRING, "x = 0: u = 0, x = 1: u = 1", None),
        ("u_xx + u_x/x + E*u = 0", "x = 0: u_x = 0, x = 1: u = 1", None),
        ("laplace(u) + E*u = 0", "boundary: u = 1", SQUARE),
        ("E*laplace(u) = x - 0.5", "boundary: u_n = 0, x = 0 and y = 0: u = 1", SQUARE),
    ],
)
def test_needed_conditions_are_not_extra(equation, conditions, domain):
    assert not is_eigenproblem(build_eigenproblem(equation, conditions, domain=domain))
