"""How often a Gauss-Newton step would make the host wait for a GPU.

As a script, with tests/ in PYTHONPATH, this prints the count of each step of a default solve.
"""

from statistics import mean, median
from unittest.mock import patch

import pytest
import torch

import lossjump
from helpers import PROBLEM_DIRECTORY, make_run
from host_synchronizations import count_synchronizations
from lossjump.core.control.actions import AddWaves
from lossjump.core.control.error_estimate import REVIEW_INTERVAL
from lossjump.core.drivers.pde_solver import PDEResidualSolver
from lossjump.core.linalg.linearization import Linearization
from lossjump.core.residuals.system import ResidualSystem
from lossjump.workflow.jobs.tasks import build_task

NETWORK = {"units": "scaled", "initialisation": "spread"}
FITTED_SYSTEM = {
    "domain": {"t": [0, 1]},
    "fields": ["u", "v"],
    "constants": {"k": {"fit": 1.1, "max": 2}},
    "equations": ["u_t = v", "v_t = -k*u"],
    "conditions": {"t = 0": ["u = 0", "v = 1"]},
    "solution": {"u": "sin(t)", "v": "cos(t)"},
}
SERIES = {
    "domain": {"x": [0, 1]},
    "fields": ["u", "q"],
    "equations": "u_x = q",
    "conditions": {"x = 0": "u = 0"},
    "solution": {"u": "sin(x)", "q": "cos(x)"},
}
PERIODIC = {
    "domain": {"x": [0, 1], "t": [0, 1]},
    "equations": "u_t + u_x = 0",
    "conditions": {"t = 0": "u = sin(2*pi*x)"},
    "periodic": "x",
    "solution": "sin(2*pi*(x - t))",
}


def create_solver(problem, **network):
    run = make_run(problem, NETWORK | network, None, loss="model", optimizer="guarded")
    task = build_task(run)
    return PDEResidualSolver(task, task.initialize_weights(), {})


def spy_on(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.parametrize(
    ("problem", "width"),
    [("burgers", 16), (FITTED_SYSTEM, 4), (SERIES, 6), (PERIODIC, 6)],
    ids=["factored Jacobian", "fitted constant, two fields", "unknown field", "periodic"],
)
@torch.no_grad()
def test_ordinary_guarded_step_synchronizes_at_most_five_times(problem, width):
    """An ordinary step accepts one of its first two trials, and no controller acts after it."""
    solver = create_solver(problem, width=width)
    wave_vector = torch.full((len(solver.task.problem.axes),), torch.pi * 1j, dtype=torch.cdouble)
    solver._apply_action(AddWaves([wave_vector]))
    solver.step(0)
    for epoch in range(1, REVIEW_INTERVAL - 1):
        with (
            spy_on(ResidualSystem, "compute_objective") as compute_objective,
            spy_on(Linearization, "create_damped_solver") as create_damped_solver,
            count_synchronizations() as events,
        ):
            solver.step(epoch)
        if (compute_objective.call_count, create_damped_solver.call_count) == (2, 1):
            break
    else:
        pytest.fail("no step before the first review was ordinary")
    validation_system = compute_objective.call_args.args[0]
    assert len(validation_system.regularization_terms) == 2
    assert 0 < len(events) <= 5, events


@torch.no_grad()
def test_error_estimate_is_recomputed_only_at_review():
    solver = create_solver("burgers")
    initial_estimate = solver.error_estimator.estimate
    with spy_on(type(solver.enrichment), "update") as update:
        for epoch in range(REVIEW_INTERVAL):
            solver.step(epoch)
    *before_review, at_review = (call.args[1].error for call in update.call_args_list)
    assert all(estimate is initial_estimate for estimate in before_review)
    assert at_review.mean_residual != initial_estimate.mean_residual


def print_default_solve_counts():
    counts, take_step = [], PDEResidualSolver.step

    def count_step(solver, epoch):
        with count_synchronizations() as events:
            termination = take_step(solver, epoch)
        if termination is None:
            counts.append(len(events))
        return termination

    with patch.object(PDEResidualSolver, "step", count_step):
        problem = lossjump.Problem.load(PROBLEM_DIRECTORY / "burgers.yaml")
        lossjump.solve(problem, device="cpu", progress=False)
    print(counts, f"median {median(counts)}, mean {mean(counts):.1f}")


if __name__ == "__main__":
    print_default_solve_counts()
