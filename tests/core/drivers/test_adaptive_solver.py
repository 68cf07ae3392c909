"""The hand-over from a failing network to splines, and what the user gets from it."""

import io

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import lossjump
from helpers import make_run
from lossjump.core.drivers import spline_levels
from lossjump.core.drivers.adaptive_solver import Method, list_fallback_methods
from lossjump.core.drivers.loop import TrainingLoop, TrainingState, create_initial_state
from lossjump.study.summary import summarize_verdict
from lossjump.workflow.jobs.tasks import build_task

SMALL_NETWORK = {"network": {"depth": 1, "width": 6, "waves": 0}}
OSCILLATOR = {
    "domain": {"t": [0, 80]},
    "equations": "u_tt = -u",
    "conditions": {"t = 0": ["u = 1", "u_t = 0"]},
}


def solve_with_small_network(keys, **overrides):
    return lossjump.solve(lossjump.Problem(**keys, **SMALL_NETWORK, **overrides), progress=False)


def make_task(keys=OSCILLATOR, **stage):
    stage = {"loss": "model", "optimizer": "gauss_newton", "tolerance": 1e-6, "epochs": 60} | stage
    run = make_run(keys, {"units": "scaled"}, grid=None, **stage)
    return build_task(run.model_copy(update={"samples": None}))


def test_spline_result_saves_loads_and_differentiates(tmp_path):
    result = solve_with_small_network(OSCILLATOR)
    verdict = result.verdict
    assert verdict["converged"] and verdict["method"] == "splines" and verdict["window_count"] > 3
    assert "classical splines" in " ".join(summarize_verdict(verdict))
    result.save(tmp_path)
    times = torch.linspace(0, 80, 500, dtype=torch.float64, requires_grad=True)
    values = lossjump.load(tmp_path)(times[:, None])[:, 0]
    (slopes,) = torch.autograd.grad(values.sum(), times)
    assert torch.allclose(values, times.cos(), atol=1e-6)
    assert torch.allclose(slopes, -times.sin(), atol=1e-5)


def test_verdict_says_how_long_chaotic_solution_holds(monkeypatch):
    monkeypatch.setattr("lossjump.core.splines.levels.MIN_TOLERANCE", 1e-7)
    keys = {
        "domain": {"t": [0, 40]},
        "fields": ["a", "b", "c"],
        "equations": ["a_t = 10*(b - a)", "b_t = a*(40 - c) - b", "c_t = a*b - 8/3*c"],
        "conditions": {"t = 0": ["a = 5", "b = -3", "c = 30"]},
    }
    result = solve_with_small_network(keys)
    valid_time = result.verdict["valid_until"]
    assert not result.verdict["converged"] and 3 < valid_time < 35
    assert f"up to t = {valid_time:g}" in " ".join(summarize_verdict(result.verdict))

    def compute_rates(_, state):
        a, b, c = state
        return 10 * (b - a), a * (40 - c) - b, a * b - 8 / 3 * c

    times = np.linspace(0, valid_time, 200)
    reference = solve_ivp(
        compute_rates, times[[0, -1]], [5, -3, 30], "DOP853", times, rtol=1e-12, atol=1e-12
    )
    assert result.model(times[:, None]).detach().numpy() == pytest.approx(reference.y.T, abs=0.3)


def test_shock_result_saves_and_is_not_called_converged(tmp_path):
    keys = {
        "domain": {"x": [-0.2, 0.4], "t": [0, 0.2]},
        "equations": "u_t + u*u_x = 0",
        "conditions": {"t = 0": "u = where(x < 0, 1, 0)", "x = -0.2": "u = 1"},
    }
    result = solve_with_small_network(keys, branches={"guarded": {"tolerance": 2e-2}})
    result.save(tmp_path)
    assert result.verdict["has_shock"] and not result.verdict["converged"]
    values = lossjump.load(tmp_path)([[0.08, 0.2], [0.12, 0.2]]).detach()
    assert values[:, 0].tolist() == pytest.approx([1, 0], abs=0.02)


def test_problem_without_solution_is_not_called_converged():
    # The source adds heat, and no face lets it out.
    keys = {
        "domain": {"x": [0, 1]},
        "equations": "u_xx = -1",
        "conditions": {"boundary": "u_n = 0", "x = 0.5": "u = 0"},
    }
    verdict = solve_with_small_network(keys).verdict
    assert verdict["method"] == "splines" and not verdict["converged"]


def test_run_resumes_inside_level_bit_for_bit(monkeypatch):
    monkeypatch.setattr(spline_levels, "STEP_WORK", 0.02)
    task, snapshots = make_task(), []
    training = TrainingLoop(task, create_initial_state(task, None))
    for _ in training:
        if training.optimizer.fallback:
            torch.save(training.state.to_payload(), buffer := io.BytesIO())
            snapshots.append(buffer.getvalue())
    assert training.optimizer.method == Method.SPLINES and len(snapshots) > 3
    for snapshot in (snapshots[0], snapshots[-2]):
        state = TrainingState.from_payload(torch.load(io.BytesIO(snapshot), weights_only=True))
        list(TrainingLoop(task, state))
        assert state.done == training.state.done
        assert torch.equal(state.weights, training.state.weights)


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ({}, [Method.SPLINES, Method.NETWORK_WINDOWS]),
        ({"without": ["splines"]}, [Method.NETWORK_WINDOWS]),
        ({"without": ["horizon"]}, []),
        ({"tolerance": 0}, []),
    ],
)
def test_settings_select_fallback_methods(stage, expected):
    assert list_fallback_methods(make_task(**stage)) == expected
