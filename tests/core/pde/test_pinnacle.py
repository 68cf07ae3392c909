"""The solutions stated in samples/pinnacle.yaml, differentiated symbolically."""

from pathlib import Path

import numpy as np
import pytest
import sympy
import yaml

from lossjump.core.pde.functions import make_symbol
from lossjump.errors import InputError
from problem_builders import build_problem_from_yaml, check_problem_from_yaml

PROBLEMS = yaml.load(
    (Path(__file__).parents[2] / "samples/pinnacle.yaml").read_text(), yaml.BaseLoader
)


def compute_residuals(problem, points):
    """Return each equation's residual for `problem.solution` at `points`, as (equations, n)."""
    axes = [make_symbol(name) for name in problem.axes]
    derivatives = {
        name: problem.solution[field].diff(*(axes[axis] for axis in multi_index))
        if multi_index
        else problem.solution[field]
        for name, (field, multi_index) in problem.find_derivatives(*problem.equations).items()
    }
    residuals = [equation.xreplace(derivatives) for equation in problem.equations]
    return np.array([sympy.lambdify(axes, residual)(*points.T) for residual in residuals])


@pytest.mark.parametrize("name", [name for name in PROBLEMS if "solution" in PROBLEMS[name]])
def test_stated_solution_satisfies_equations(name):
    problem = build_problem_from_yaml("{}", **PROBLEMS[name])
    residuals = compute_residuals(problem, problem.sample_interior(100, np.random.default_rng(0)))
    assert np.abs(residuals).max() < 1e-10


def test_wave2d_ms_boundary_function_is_not_a_solution():
    values = PROBLEMS["wave2d_ms"] | {"solution": "g"}
    problem = build_problem_from_yaml("{}", **values)
    points = problem.sample_interior(100, np.random.default_rng(0))
    expected = -2 * np.pi**2 * problem.evaluate_solution(points).T
    np.testing.assert_allclose(compute_residuals(problem, points), expected, rtol=1e-9)
    with pytest.raises(InputError, match="solution: does not satisfy equations"):
        check_problem_from_yaml("{}", **values)
