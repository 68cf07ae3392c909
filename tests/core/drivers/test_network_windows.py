"""Time windows of small networks, on problems with known solutions."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch

from helpers import make_problem_file, make_run
from lossjump.core.drivers.loop import TrainingLoop, TrainingState, create_initial_state
from lossjump.core.drivers.network_windows import NetworkWindows, supports_windows
from lossjump.core.termination import TerminationReason
from lossjump.io.build import build_problem
from lossjump.workflow.jobs.tasks import build_task

NETWORK = {"depth": 2, "width": 8, "units": "scaled", "initialisation": "spread"}
STAGE = {"loss": "model", "optimizer": "gauss_newton", "tolerance": 1e-5, "log_every": 1}
# A second-order equation whose solution, and so whose error, grows by a factor of 3,000.
GROWTH = {
    "domain": {"t": [0, 8]},
    "equations": "u_tt = u",
    "conditions": {"t = 0": ["u = 1e-9", "u_t = 1e-9"]},
    "solution": "1e-9*exp(t)",
}
HEAT = {
    "domain": {"x": [0, 1], "t": [0, 0.2]},
    "equations": "u_t = u_xx",
    "conditions": {"t = 0": "u = sin(pi*x)", "boundary": "u = 0"},
    "solution": "sin(pi*x)*exp(-pi^2*t)",
}


def create_training(problem, epochs, state=None, **stage):
    task = build_task(make_run(problem, NETWORK, None, **STAGE | {"epochs": epochs} | stage))
    return TrainingLoop(task, state or create_initial_state(task, None), NetworkWindows)


def save_state(state):
    buffer = io.BytesIO()
    torch.save(state.to_payload(), buffer)
    return buffer.getvalue()


def compute_true_errors(solver, profile):
    """Return the RMS error of the single field in each interval of `profile`."""
    task, errors = solver.task, []
    problem = task.original_problem
    for start, end in zip([profile.start_time, *profile.times], profile.times, strict=False):
        window = replace(problem, low=(*problem.low[:-1], start), high=(*problem.high[:-1], end))
        points = window.sample_interior(500, np.random.default_rng(0))
        scaled = torch.tensor(task.units.axes.normalize(points).T)
        values = task.units.fields.denormalize(
            task.evaluate_fields(solver.parameters, scaled).T.numpy()
        )
        errors.append(np.sqrt(np.mean((values - problem.evaluate_solution(points)) ** 2)))
    return np.array(errors)


def test_windows_resolve_growth_and_carry_its_error_forward():
    training = create_training(GROWTH, 40, points={"residual": 200, "initial": 4})
    list(training)
    profile = training.optimizer.estimate_errors()
    errors = compute_true_errors(training.optimizer, profile)
    assert training.termination == TerminationReason.CONVERGED
    assert training.optimizer.window_count == len(profile.times) > 2 and profile.times[-1] == 8
    relative_errors = (profile.errors / profile.sizes)[:, 0]
    assert (errors < 10 * profile.errors[:, 0]).all() and (relative_errors < 1e-3).all()
    # An error of this equation grows as its solution does.
    assert (relative_errors[1:] > 0.5 * relative_errors[:-1]).all()


def test_unfinished_windows_resume_bit_for_bit_and_report_the_unsolved_time():
    stage = {"tolerance": 1e-3, "points": {"residual": 60, "initial": 10, "boundary": 20}}
    training = create_training(HEAT, 2, **stage)
    saved_states = [save_state(training.state) for _ in training]
    state = TrainingState.from_payload(torch.load(io.BytesIO(saved_states[0]), weights_only=True))
    resumed = create_training(HEAT, 2, state, **stage)
    profile = resumed.optimizer.estimate_errors()
    assert profile.times.tolist() == [0.05, 0.2]
    assert profile.errors[0, 0] < 1e-2 * profile.sizes[0, 0]
    assert profile.errors[1, 0] >= compute_true_errors(resumed.optimizer, profile)[1]
    list(resumed)
    profile = resumed.optimizer.estimate_errors()
    assert resumed.optimizer.window_count == 2
    assert compute_true_errors(resumed.optimizer, profile)[1] < 1e-2 * profile.sizes[1, 0]
    assert torch.equal(resumed.state.weights, training.state.weights)
    assert resumed.optimizer.state.errors == training.optimizer.state.errors


def test_windows_stall_and_keep_the_given_model_if_none_can_be_solved(monkeypatch):
    solve_path = "lossjump.core.drivers.window_solver.WindowSolver.solve"
    monkeypatch.setattr(solve_path, lambda _: np.array([np.inf]))
    training = create_training(GROWTH, 40)
    training.optimizer.controller.state.length = 1e-8
    list(training)
    profile = training.optimizer.estimate_errors()
    assert training.termination == TerminationReason.STALLED
    assert training.optimizer.window_count == 0
    assert torch.equal(training.state.weights, training.task.initialize_weights())
    assert np.array_equal(profile.errors, profile.sizes)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        ({"conditions": {"t = 0": "u = 0", "t = 8": "u = 1"}}, False),
        ({"conditions": {"t = 0": "u = 1"}}, False),
        ({"equations": "u_tt = k*u", "constants": {"k": {"fit": 1}}}, False),
    ],
)
def test_windows_support_only_determined_initial_value_problems(changes, expected):
    keys = GROWTH | {"solution": None} | changes
    assert supports_windows(build_problem(make_problem_file(keys))) == expected
