"""The spline bases and their torch model, against scipy's B-splines and autograd."""

import numpy as np
import pytest
import torch
from scipy.interpolate import BSpline

from lossjump.core.models.jets import VALUE_JETS, plan_jets
from lossjump.core.models.loading import load_model
from lossjump.core.models.spline_model import convert_solution
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.units import AffineMap, Units
from lossjump.core.splines.basis import SplineAxis
from lossjump.core.splines.solution import SplineSolution
from lossjump.core.splines.window import Window

BREAKPOINTS = np.array([1, 1.1, 1.3, 1.35, 1.8, 2.2, 2.6, 3.0])
UNITS = Units(
    AffineMap((2.0, 2.0, 5.0), (1.0, 1.0, 5.0)),
    AffineMap((3.0, -1.0), (2.0, 0.5)),
    AffineMap((), ()),
    balanced=True,
)


@pytest.fixture
def solution():
    """Random fields on x and a periodic y, in two windows with different meshes up to t = 8."""
    rng = np.random.default_rng(0)
    mesh = SplineAxis(BREAKPOINTS, 3, False), SplineAxis(BREAKPOINTS, 3, True)
    finer = tuple(SplineAxis(np.linspace(1, 3, 12), 3, axis.is_periodic) for axis in mesh)
    windows = [
        Window(each, start, end, rng.normal(size=(each[0].size * each[1].size, 2, 4)))
        for each, start, end in ((mesh, 0.0, 3.0), (finer, 3.0, 8.0))
    ]
    return SplineSolution(tuple(windows), is_complete=False)


def evaluate_model(solution, points, jets=VALUE_JETS):
    model, weights = convert_solution(solution.windows, UNITS)
    return load_model(model.to_dict()).create_evaluator(jets, weights).forward(weights, points)[0]


@pytest.mark.parametrize("order", range(6))
def test_bsplines_match_scipy(order):
    axis, points = SplineAxis(BREAKPOINTS, 4, False), np.linspace(1.01, 2.99, 37)
    expected = BSpline(np.pad(BREAKPOINTS, 4, "edge"), np.eye(axis.size), 4)(points, order)
    assert axis.build_matrix(points, order) == pytest.approx(expected, rel=1e-10, abs=1e-10)


@pytest.mark.parametrize("order", range(4))
def test_periodic_bsplines_are_smooth_across_ends(order):
    first, last = SplineAxis(BREAKPOINTS, 4, True).build_matrix(BREAKPOINTS[[0, -1]], order)
    assert first == pytest.approx(last, abs=1e-9) and np.abs(first).max() > 0.1


def test_model_matches_solution_and_holds_last_state(solution):
    points = np.random.default_rng(1).uniform((1, 1, 0), (3, 3, 10), (200, 3))
    values = evaluate_model(solution, torch.tensor(UNITS.axes.normalize(points).T))[:, 0].T
    assert UNITS.fields.denormalize(values.numpy()) == pytest.approx(solution.evaluate(points))


def test_model_derivatives_match_torch_func(solution):
    problem = PDE(("x", "y", "t"), (), (), ("u", "v"), {})
    jets, _ = plan_jets(problem, [problem.get_symbol(0, (0, 2))])
    points = 2 * torch.rand(20, 3, dtype=torch.float64, generator=torch.Generator()) - 1
    hessian = torch.func.hessian(lambda point: evaluate_model(solution, point[:, None])[0, 0, 0])
    channel = jets.channels.index((((0, 2), 1.0),))
    expected = torch.vmap(hessian)(points)[:, 0, 2]
    assert torch.allclose(evaluate_model(solution, points.T, jets)[0, channel], expected)
    assert expected.abs().max() > 1
