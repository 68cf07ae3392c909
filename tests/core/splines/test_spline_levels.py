"""The spline solver's results and error estimates, on problems with known solutions."""

import numpy as np
import pytest

from lossjump.core.pde.units import choose_units
from lossjump.core.splines import system
from lossjump.core.splines.levels import LevelSequence, LevelState
from lossjump.core.splines.solution import SplineSolution
from lossjump.core.splines.solver import SplineSolver, supports_problem
from problem_builders import build_problem_from_yaml, make_empty_observations

SMOOTH_PROBLEMS = {
    "growth from 1e-12": """
domain: {t: [0, 60]}
equations: u_t = u*(1 - u)
conditions: {t = 0: u = 1e-12}
solution: 1/(1 + (1e12 - 1)*exp(-t))""",
    "stiff start": """
domain: {t: [0, 100]}
fields: [u, v]
equations: [u_t = -1e6*(u - v), v_t = -v/50]
conditions: {t = 0: [u = 0, v = 1]}
solution: {u: (exp(-t/50) - exp(-1e6*t))/(1 - 2e-8), v: exp(-t/50)}""",
    "narrow pulse": """
domain: {t: [0, 10]}
equations: u_t = exp(-((t - 3.7)/1e-4)^2)/1e-4
conditions: {t = 0: u = 1}
solution: 1 + sqrt(pi)/2*(1 + erf((t - 3.7)/1e-4))""",
    "switched source": """
domain: {t: [0, 10]}
equations: u_t = -u + where(t > 2 and t < 3, 1, 0)
conditions: {t = 0: u = 0}
solution: where(t < 2, 0, where(t < 3, 1 - exp(2 - t), (1 - exp(-1))*exp(3 - t)))""",
    "algebraic equation": """
domain: {t: [0, 20]}
fields: [u, v]
equations: [u_t = -v, v^3 + v = u^3 + u]
conditions: {t = 0: u = 1}
solution: {u: exp(-t), v: exp(-t)}""",
    "second order on a Unix clock": """
domain: {t: [1.8e9, 1.8e9 + 600]}
equations: u_tt = -u/100
conditions: {t = 1.8e9: [u = 1, u_t = 0]}
solution: cos((t - 1.8e9)/10)""",
    "thin layer": """
domain: {x: [0, 1]}
equations: 1e-5*u_xx + u_x = 0
conditions: {x = 0: u = 0, x = 1: u = 1}
solution: 1 - exp(-x/1e-5)""",
    "periodic dispersion": """
domain: {x: [0, 2*pi], t: [0, 1]}
equations: u_t + u_xxx = 0
conditions: {t = 0: u = sin(2*x)}
periodic: x
solution: sin(2*x + 8*t)""",
    "hole with a Robin condition": """
domain: {x: [-1, 1], y: [-1, 1]}
cut: {hole: x^2 + y^2 < 0.25}
equations: laplace(u) = 0
conditions: {hole: u_n + u = log(0.25) - 4, boundary: u = log(x^2 + y^2)}
solution: log(x^2 + y^2)""",
}
PERIODIC_HEAT = """
domain: {x: [0, 2*pi], y: [0, 1], t: [0, 0.1]}
equations: u_t = laplace(u)
conditions: {t = 0: u = cos(x)*sin(pi*y), boundary: u = 0}
periodic: x
solution: cos(x)*sin(pi*y)*exp(-(1 + pi^2)*t)"""
HEAT_AROUND_HOLE = """
domain: {x: [-1, 1], y: [-1, 1], t: [0, 0.2]}
cut: {hole: x^2 + y^2 < 0.25}
definitions: {s: cos(x + 2*y)*exp(-5*t)}
equations: u_t = laplace(u)
conditions: {t = 0: u = s, hole: u = s, boundary: u = s}
solution: s"""


def build_problem_and_units(text):
    problem = build_problem_from_yaml(text)
    return problem, choose_units("scaled", problem, make_empty_observations(problem))


def run_levels(text, tolerance):
    problem, units = build_problem_and_units(text)
    assert supports_problem(problem)
    levels = LevelSequence(problem, units.fields, tolerance, LevelState())
    while not levels.state.is_finished:
        levels.advance()
    return problem, levels, SplineSolution(levels.state.windows, levels.state.is_complete)


def compute_relative_error(problem, solution):
    points = problem.sample_interior(20_000, np.random.default_rng(1))
    expected = problem.evaluate_solution(points)
    errors = np.linalg.norm(solution.evaluate(points) - expected, axis=0)
    return (errors / np.linalg.norm(expected, axis=0)).max()


@pytest.mark.parametrize("name", SMOOTH_PROBLEMS)
def test_levels_meet_tolerance(name):
    problem, levels, solution = run_levels(SMOOTH_PROBLEMS[name], 1e-5)
    assert solution.is_complete and levels.error <= 1e-5
    assert compute_relative_error(problem, solution) < 1e-5


@pytest.mark.parametrize("text", [PERIODIC_HEAT, HEAT_AROUND_HOLE], ids=["modal", "split time"])
def test_approximate_preconditioners_solve_windows(text, monkeypatch):
    monkeypatch.setattr(system, "_MAX_WINDOW_BAND_FLOPS", 0)
    problem, units = build_problem_and_units(text)
    solution = SplineSolver(problem, units).solve(3e-3)
    assert solution.is_complete and compute_relative_error(problem, solution) < 3e-3


def test_shock_has_rankine_hugoniot_speed_and_conserves_mass():
    # The square is the conserved quantity, so the speed is 2/3 (8 - 1)/(4 - 1), and not 3/2.
    problem, levels, solution = run_levels(
        """
domain: {x: [-0.5, 1], t: [0, 0.3]}
equations: diff(u^2/2, t) + diff(u^3/3, x) = 0
conditions: {t = 0: "u = where(x < 0, 2, 1)", x = -0.5: u = 2}
solution: where(x < 14/9*t, 2, 1)""",
        tolerance=2e-2,
    )
    x = np.linspace(-0.5, 1, 3001)
    final = solution.evaluate(np.column_stack([x, np.full_like(x, 0.3)]))[:, 0]
    assert levels.state.viscosity
    assert x[np.argmax(final < 1.55)] == pytest.approx(14 / 9 * 0.3, abs=3e-3)
    assert np.trapezoid(final**2, x) == pytest.approx(3 + 14 / 3 * 0.3, rel=1e-3)
    assert 1 / 3 < levels.error / compute_relative_error(problem, solution) < 3


def test_error_profile_ends_at_blow_up():
    text = "domain: {t: [0, 2]}\nequations: u_t = u^2\nconditions: {t = 0: u = 1}"
    _, levels, solution = run_levels(text, 1e-6)
    assert not solution.is_complete
    assert 0.95 < levels.estimate_errors().find_valid_time(1e-2, np.zeros(1)) <= 1


def test_steady_problem_without_solution_has_no_estimate():
    text = "domain: {x: [0, 1]}\nequations: u_xx + 5*exp(u) = 0\nconditions: {boundary: u = 0}"
    _, levels, solution = run_levels(text, 1e-6)
    assert not solution.is_complete and levels.error == 1


def test_sensitivities_carry_across_windows():
    problem, units = build_problem_and_units("""
domain: {x: [0, 1], t: [0, 1]}
constants: {k: {fit: 1}, a: {fit: 2}}
equations: u_t = k*u_xx
conditions: {t = 0: u = a*sin(pi*x), boundary: u = 0}""")
    solution = SplineSolver(problem, units).solve(1e-5, {"k": 0.2}, with_sensitivities=True)
    x, t = (points := problem.sample_interior(50, np.random.default_rng(0))).T
    mode = np.sin(np.pi * x) * np.exp(-0.2 * np.pi**2 * t)
    expected = np.column_stack([-2 * np.pi**2 * t * mode, mode])
    assert len(solution.windows) > 2
    assert solution.evaluate_sensitivities(points)[:, 0] == pytest.approx(expected, abs=1e-5)


def test_solve_stops_at_work_limit():
    problem, units = build_problem_and_units(SMOOTH_PROBLEMS["periodic dispersion"])
    solution = SplineSolver(problem, units).solve(1e-8, max_work=0.05)
    assert not solution.is_complete and 0 < solution.work <= 0.05


@pytest.mark.parametrize(
    "text",
    [
        'domain: {x: [0, 1]}\nequations: "diff(where(x < 0.5, 1, 9)*u_x, x) = 1"\n'
        "conditions: {boundary: u = 0}",
        "domain: {x: [0, 1], t: [0, 1]}\ncut: {solid: x > 0.5 + t/4}\nequations: u_t = u_xx\n"
        "conditions: {t = 0: u = 0, solid: u = t, boundary: u = 0}",
    ],
    ids=["jump in a coefficient", "moving boundary"],
)
def test_splines_refuse_what_they_cannot_represent(text):
    assert not supports_problem(build_problem_from_yaml(text))


def test_clamped_cantilever_carries_its_whole_load():
    _, _, solution = run_levels(
        """
domain: {x: [0, 1], y: [-0.05, 0.05]}
fields: [u, v]
definitions: {a: u_x + v_y/4, b: v_y + u_x/4, s: 3/8*(u_y + v_x)}
equations: ["diff(a, x) + diff(s, y) = 0", "diff(s, x) + diff(b, y) = 0"]
conditions:
  x = 0: [u = 0, v = 0]
  x = 1: [a = 0, s = 6000*(0.0025 - y^2)]
  boundary: [b = 0, s = 0]""",
        tolerance=1e-2,
    )
    # Beam theory gives P L^3 / (3 E I), with the load 1, the modulus 15/16 and I = 0.1^3 / 12.
    assert solution.evaluate(np.array([[1.0, 0]]))[0, 1] == pytest.approx(4000 * 16 / 15, rel=0.02)
