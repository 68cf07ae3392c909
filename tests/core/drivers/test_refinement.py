"""The final least-squares refinement of the network that is linearized in its weights."""

import numpy as np
import pytest
import torch

import lossjump
from helpers import make_run, train_in_memory
from lossjump.core.drivers.loop import TrainingLoop, create_initial_state
from lossjump.workflow.jobs.tasks import build_task

BUMP = {
    "domain": {"x": [-1, 1], "y": [-1, 1]},
    "definitions": {"g": "1/(1 + 9*(x^2 + y^2))"},
    "equations": "laplace(u) - u^3 = laplace(g) - g^3",
    "conditions": {"boundary": "u = g"},
    "solution": "g",
}
POINTS = {"residual": 200, "boundary": 60}


def solve_bump(data=None, steps=30, rows=0, noise=0, guarded=None, **keys):
    problem = lossjump.Problem(
        **BUMP | keys,
        samples={"rows": rows, "noise": noise},
        network={"depth": 3, "width": 16, "waves": 0},
        branches={"guarded": {"points": POINTS} | (guarded or {})},
    )
    return lossjump.solve(problem, data, steps=steps, progress=False)


def get_relative_error(result):
    return result.verdict["fields"]["u"]["relative_l2"]


@pytest.fixture(scope="module")
def refined():
    return solve_bump()


def test_refinement_reduces_and_estimates_error_without_extra_steps(refined):
    unrefined = solve_bump(guarded={"without": "polish"})
    assert get_relative_error(refined) < get_relative_error(unrefined) / 30
    assert refined.history["epoch"].tolist() == unrefined.history["epoch"].tolist()
    assert refined.history["error"][:-1].tolist() == unrefined.history["error"][:-1].tolist()
    estimate = refined.verdict["fields"]["u"]["estimated_error"]
    assert get_relative_error(refined) / 10 < estimate < 100 * get_relative_error(refined)


def test_refined_model_is_saved_and_accurate_in_float32(refined, tmp_path):
    refined.save(tmp_path)
    loaded, points = lossjump.load(tmp_path), np.random.default_rng(0).uniform(-1, 1, (500, 2))
    exact = torch.tensor(1 / (1 + 9 * (points**2).sum(1, keepdims=True)))
    assert torch.equal(loaded(points), refined.model(points))
    assert (loaded(points) - exact).norm() < 3 * get_relative_error(refined) * exact.norm()
    assert (loaded.float()(points) - exact).abs().max() < 1e-4


def test_refinement_that_meets_tolerance_ends_run():
    result = solve_bump(steps=200, guarded={"tolerance": 1e-4})
    assert (
        len(result.history) < 60
        and get_relative_error(result) < 3e-4
        and result.verdict["converged"]
    )


@pytest.mark.parametrize("noise", [0, 0.01])
def test_refinement_with_data_does_not_jump(noise):
    result = solve_bump(rows=400, noise=noise)
    assert result.model.architecture.mlp.base and result.verdict["peak_ratio"] < 3
    assert result.history["error"].iloc[-1] < result.history["error"].iloc[-2] / 100


@pytest.mark.filterwarnings("ignore:too few conditions")
def test_refinement_is_skipped_for_underdetermined_problem():
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 400))
    noisy = 1 / (1 + 9 * (x**2 + y**2)) + np.random.default_rng(1).normal(0, 0.01, 400)
    result = solve_bump({"x": x, "y": y, "u": noisy}, conditions={})
    assert not result.model.architecture.mlp.base and get_relative_error(result) < 0.02


def test_switched_module_error_matches_history():
    torch.manual_seed(2)
    module = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    problem = lossjump.Problem(
        domain={"x": [0, 1]},
        equations="u_xx = -2",
        conditions={"boundary": "u = 0"},
        solution="x*(1 - x)",
    )
    result = lossjump.switch(module.double(), problem, steps=40, progress=False)
    x = torch.linspace(0, 1, 500, dtype=torch.float64)[:, None]
    mean_squared_error = (result.model(x) - x * (1 - x)).square().mean().item()
    assert mean_squared_error < 1e-10 and mean_squared_error == pytest.approx(
        result.history["error"].iloc[-1], rel=0.2
    )


def test_refinement_estimate_includes_resonant_amplification():
    keys = {
        "domain": {"x": [0, 1], "y": [0, 1]},
        "definitions": {"g": "1/(1 + x^2 + 3*y^2)", "k": "5*pi^2*1.00001"},
        "equations": "laplace(u) + k*u = laplace(g) + k*g",
    }
    result = solve_bump(**keys)
    assert result.model.architecture.mlp.base
    assert result.verdict["fields"]["u"]["estimated_error"] > get_relative_error(result) / 10


def test_extended_run_resumes_from_unrefined_state():
    network = {"depth": 3, "width": 16, "units": "scaled", "initialisation": "spread"}
    stage = {"loss": "model", "optimizer": "gauss_newton", "points": POINTS, "tolerance": 1e-9}
    short, long = (make_run(BUMP, network, None, epochs=n, **stage) for n in (30, 34))
    uninterrupted = train_in_memory(long)
    training = TrainingLoop(task := build_task(short), create_initial_state(task, None))
    assert next(done for done in training if done == 30)
    resumed = TrainingLoop(build_task(long), training.state)
    assert list(resumed) == [31, 32, 33, 34]
    assert resumed.task.network.mlp.base
    assert torch.equal(resumed.state.weights, uninterrupted.state.weights)
