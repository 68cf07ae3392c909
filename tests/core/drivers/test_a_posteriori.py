"""Error estimates of solutions that are wrong although their sampled residuals are small."""

import numpy as np
import pytest
import torch

import lossjump
from helpers import make_run, train_in_memory
from lossjump.core.drivers.loop import TrainingLoop, create_initial_state
from lossjump.study.summary import describe_warnings
from lossjump.workflow.jobs.tasks import build_task

POINTS = {"residual": 150, "initial": 30, "boundary": 30}
NETWORK = {"depth": 3, "width": 16}
PULSE = {
    "domain": {"t": [0, 10]},
    "constants": {"w": 1e-4},
    "equations": "u_t = -u + exp(-((t - 3.7)/w)^2)/w",
    "conditions": {"t = 0": "u = 1"},
    "solution": "exp(-t) + exp(3.7 - t + w^2/4)*sqrt(pi)/2*(1 + erf((t - 3.7)/w - w/2))",
}
UNSTABLE = {
    "domain": {"t": [0, 30]},
    "equations": "u_t = u - sin(t) + cos(t)",
    "conditions": {"t = 0": "u = 0"},
    "solution": "sin(t)",
}


def solve_for_verdict(keys, steps=60, rows=0, noise=0):
    problem = lossjump.Problem(
        **keys,
        samples={"rows": rows, "noise": noise},
        network=NETWORK,
        branches={"guarded": {"points": POINTS, "without": ["splines", "horizon"]}},
    )
    return lossjump.solve(problem, steps=steps, progress=False).verdict


def get_true_and_estimated_error(verdict):
    return verdict["fields"]["u"]["relative_l2"], verdict["fields"]["u"]["estimated_error"]


@pytest.mark.parametrize(
    "keys",
    [
        {
            "domain": {"x": [0, 1], "t": [0, 1]},
            "definitions": {"f": "1/(1 + x + t)", "g": "f + 1e-7*sin(pi*x)*exp((26 - pi^2)*t)"},
            "equations": "u_t - u_xx - 26*u = diff(f, t) - laplace(f) - 26*f",
            "conditions": {"t = 0": "u = g", "boundary": "u = g"},
            "solution": "g",
        },
        {
            "domain": {"x": [0, "2*pi"], "t": [0, 1]},
            "periodic": ["x"],
            "equations": "u_t = u_xx + 20*u - 20*sin(5*x)*exp(-25*t)",
            "conditions": {"t = 0": "u = sin(5*x) + 1e-9*cos(x)"},
            "solution": "sin(5*x)*exp(-25*t) + 1e-9*cos(x)*exp(19*t)",
        },
    ],
    ids=["dirichlet", "periodic"],
)
def test_estimate_includes_missing_unstable_mode(keys):
    verdict = solve_for_verdict(keys)
    true_error, estimated_error = get_true_and_estimated_error(verdict)
    assert true_error > 0.05 and true_error / 3 < estimated_error < 3 * true_error
    assert not verdict["converged"]


def test_resonant_problem_is_not_converged_and_warns():
    resonant = {
        "domain": {"x": [0, 1]},
        "equations": "u_xx + pi^2*u = -3*pi^2*sin(2*pi*x)",
        "conditions": {"boundary": "u = 0"},
    }
    verdict = solve_for_verdict(resonant)
    assert not verdict["converged"]
    (warning,) = describe_warnings(verdict)
    assert "hardly fix this answer" in warning


def test_estimate_of_unstable_mode_is_limited_by_data_noise():
    verdict = solve_for_verdict(UNSTABLE, rows=300, noise=0.01)
    true_error, estimated_error = get_true_and_estimated_error(verdict)
    assert verdict["converged"] and true_error / 10 < estimated_error < 3e-3


def test_estimate_ignores_free_additive_constant():
    verdict = solve_for_verdict(
        {
            "domain": {"x": [0, 1]},
            "equations": "u_xx = -pi^2*cos(pi*x)",
            "conditions": {"boundary": "u_x = 0"},
            "solution": "cos(pi*x)",
        }
    )
    assert verdict["converged"] and get_true_and_estimated_error(verdict)[1] < 1e-5


def test_feature_sampling_resolves_narrow_pulse():
    true_error, estimated_error = get_true_and_estimated_error(solve_for_verdict(PULSE, steps=120))
    assert true_error < 0.05 and estimated_error > true_error / 10  # 0.86 without the pulse


def test_estimate_includes_unresolved_pulse():
    verdict = solve_for_verdict(PULSE | {"constants": {"w": 1e-7}}, steps=9)
    assert not verdict["converged"] and get_true_and_estimated_error(verdict)[1] > 0.1


def test_estimate_includes_narrow_peak_in_input_table(tmp_path):
    t = np.linspace(0, 10, 100_001)
    np.savez(tmp_path / "q.npz", t=t, q=1e4 * (np.abs(t - 3.7) < 5e-5))
    keys = {"inputs": {"q": str(tmp_path / "q.npz")}, "equations": "u_t = -u + q"}
    verdict = solve_for_verdict(
        {"domain": PULSE["domain"], "conditions": PULSE["conditions"]} | keys, steps=30
    )
    assert (
        not verdict["converged"] and get_true_and_estimated_error(verdict)[1] > 0.05
    )  # exp(-t) has the error 0.7


def test_estimate_includes_field_dependent_feature():
    verdict = solve_for_verdict(
        {
            "domain": {"t": [0, 4]},
            "equations": "(1 + 2000*exp(-((u - 0.5)/1e-5)^2)/sqrt(pi))*u_t = -u",
            "conditions": {"t = 0": "u = 1"},
        }
    )
    # The plateau at t = log 2 lasts 0.04, so exp(-t) has an error of 2%.
    assert not verdict["converged"] and 0.01 < get_true_and_estimated_error(verdict)[1] < 0.06
    assert "near t = 0.693" in verdict["doubt"]


def test_feature_sampling_resumes_bit_for_bit():
    network = NETWORK | {"units": "scaled", "initialisation": "spread"}
    stage = {"loss": "model", "optimizer": "gauss_newton", "points": POINTS, "tolerance": 1e-6}
    run = make_run(PULSE, network, None, epochs=24, **stage)
    training = TrainingLoop(task := build_task(run), create_initial_state(task, None))
    assert next(done for done in training if done == 21)
    assert training.state.optimizer["objective"]["feature_batches"]
    resumed = TrainingLoop(build_task(run), training.state)
    assert list(resumed) == [22, 23, 24]
    assert torch.equal(resumed.state.weights, train_in_memory(run).state.weights)
