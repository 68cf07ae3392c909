"""The search for other steady states, and the verification of a candidate."""

import numpy as np
import pytest
from scipy.optimize import brentq

from lossjump.core.pde.units import choose_units
from lossjump.core.splines.coarse_system import create_coarse_mesh
from lossjump.core.splines.deflation import find_other_solutions, may_have_several_solutions
from lossjump.core.splines.solver import SplineSolver
from lossjump.core.splines.verification import verify_solution
from lossjump.core.splines.window import interpolate_function
from problem_builders import INTERVAL_DOMAIN, build_problem_from_yaml, make_empty_observations

CENTER = np.array([[0.5]])


def build_interval_problem(equation, conditions="{boundary: u = 0}", **overrides):
    text = f"{INTERVAL_DOMAIN}equations: {equation}\nconditions: {conditions}"
    problem = build_problem_from_yaml(text, **overrides)
    return problem, choose_units("scaled", problem, make_empty_observations(problem))


def search_other_solutions(*arguments, **overrides):
    problem, units = build_interval_problem(*arguments, **overrides)
    first = SplineSolver(problem, units).solve(1e-4)
    return find_other_solutions(problem, units, first.evaluate, 1e-4 * np.array(units.fields.scale))


@pytest.mark.parametrize("coefficient", [0.05, 3.4])
def test_search_finds_upper_bratu_solution(coefficient):
    (solution,) = search_other_solutions(f"u_xx + {coefficient}*exp(u) = 0")
    theta = brentq(lambda z: z - np.sqrt(2 * coefficient) * np.cosh(z / 4), 4.8, 50)
    assert solution.window.evaluate(CENTER) == pytest.approx(2 * np.log(np.cosh(theta / 4)), 1e-5)


def test_search_finds_both_buckled_states():
    solutions = search_other_solutions("u_xx + 15*sin(u) = 0")
    lower, upper = sorted(each.window.evaluate(CENTER).item() for each in solutions)
    assert upper == pytest.approx(-lower) and upper > 1


def test_translations_count_as_one_solution():
    solutions = search_other_solutions("0.02*u_xx + u - u^3 = 0", "{}", periodic="x")
    assert sorted(each.sizes[0] > 0.99 for each in solutions) == [False, True, True]


@pytest.mark.parametrize(
    ("equation", "conditions"),
    [("u_xx = u^3 - 10", "{boundary: u = 0}"), ("u_x + u_x^3 = 2", "{x = 0: u_x = 1}")],
    ids=["monotone", "gauge"],
)
def test_unique_solution_has_no_alternatives(equation, conditions):
    assert search_other_solutions(equation, conditions) == []


def test_linear_and_initial_value_problems_are_not_searched():
    assert may_have_several_solutions(build_interval_problem("u_xx = u^2")[0])
    assert not may_have_several_solutions(build_interval_problem("u_xx = x^2*u")[0])
    text = "domain: {t: [0, 1]}\nequations: u_t = u^2\nconditions: {t = 0: u = 0.5}"
    assert not may_have_several_solutions(build_problem_from_yaml(text))


@pytest.mark.parametrize(("coefficient", "has_solution"), [(3.51, True), (3.52, False)])
def test_verification_rejects_least_squares_minimum_beyond_fold(coefficient, has_solution):
    problem, units = build_interval_problem(f"u_xx + {coefficient}*exp(u) = 0")
    solver = SplineSolver(problem, units)
    guess = interpolate_function(
        lambda x: np.sin(np.pi * x), create_coarse_mesh(solver.formulation)
    )
    solution, _ = verify_solution(solver, guess, np.ones(1), 1e-5, max_work=2)
    assert (solution is not None) == has_solution


def test_search_handles_convection():
    assert not search_other_solutions("u*u_x = u_xx/5", "{x = 0: u = 1, x = 1: u = 0}")
