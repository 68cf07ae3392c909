"""Training on a GPU."""

import warnings

import pytest
import torch

import lossjump
from helpers import PROBLEM_DIRECTORY, get_history, make_run, train_in_memory
from lossjump.core.drivers.loop import TrainingLoop, create_initial_state
from lossjump.core.drivers.pde_solver import PDEResidualSolver
from lossjump.core.models.kernels.compiler import get_compilation_status
from lossjump.workflow.jobs.tasks import build_task
from pretrained_models import (
    GRID,
    compute_error,
    compute_loss,
    create_pretrained_network,
    create_problem,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")


@pytest.mark.parametrize("compile", [False, True])
def test_graph_replay_matches_cpu(compile):
    stage = {"sampling": "fixed", "decay": {"factor": 0.5, "every": 7}, "anneal": 0.1, "epochs": 30}
    run = make_run("burgers", loss="model", weights={"data": 1}, **stage)
    on_gpu = train_in_memory(run, device="cuda", compile=compile).state.weights.cpu()
    torch.testing.assert_close(on_gpu, train_in_memory(run).state.weights, rtol=1e-5, atol=1e-7)
    assert not compile or get_compilation_status() is True


def test_step_samples_new_points_without_host_synchronization():
    task = build_task(make_run("heat", loss="model", optimizer="sgd", learning_rate=1e-8), "cuda")
    training = TrainingLoop(task, create_initial_state(task, None))
    iterates = [training.state.weights.clone()]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for epoch in (0, 1, 0):
            training.optimizer.step(epoch)
            iterates.append(training.state.weights.clone())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    first, second, repeated = torch.stack(iterates).diff(dim=0)
    assert (first - repeated).norm() < 1e-3 * (first - second).norm()


@torch.no_grad()
def test_ordinary_guarded_step_has_at_most_five_cuda_synchronizations():
    network = {"width": 16, "units": "scaled", "initialisation": "spread"}
    task = build_task(make_run("burgers", network, None, loss="model", optimizer="guarded"), "cuda")
    solver, counts = PDEResidualSolver(task, task.initialize_weights(), {}), []
    torch.cuda.set_sync_debug_mode("warn")
    try:
        for epoch in range(9):
            with warnings.catch_warnings(record=True, action="always") as caught:
                solver.step(epoch)
            counts.append(sum("synchroniz" in str(warning.message) for warning in caught))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 0 < min(counts) <= 5, counts


@pytest.mark.parametrize(("parent_device", "branch_device"), [("cpu", "cuda"), ("cuda", "cpu")])
@pytest.mark.parametrize("stage", [{"restart": False}, {"optimizer": "guarded"}])
def test_branch_continues_on_other_device(parent_device, branch_device, stage):
    parent = train_in_memory(make_run("heat"), device=parent_device)
    rows = get_history(
        train_in_memory(make_run("heat", loss="model", **stage), parent, device=branch_device)
    )
    assert rows["error"].iloc[0] == pytest.approx(get_history(parent)["error"].iloc[-1])
    assert rows["model_loss"].iloc[-1] < rows["model_loss"].iloc[0]


@pytest.mark.parametrize("optimizer", ["adam", "gauss_newton"])
def test_periodic_inverse_problem_reduces_loss(optimizer):
    problem = {
        "domain": {"x": [0, 1], "t": [0, 1]},
        "constants": {"c": {"fit": 2}},
        "equations": "u_t + c*u_x = 0",
        "conditions": {"t = 0": "u = sin(2*pi*x)"},
        "periodic": "x",
        "solution": "sin(2*pi*(x - 3*t))",
    }
    network = {"units": "scaled", "waves": 4}
    run = make_run(problem, network, None, loss="model", optimizer=optimizer, epochs=30)
    losses = get_history(train_in_memory(run, device="cuda"))["model_loss"]
    assert losses.iloc[-1] < losses.iloc[0]


def test_default_solve_is_refined_and_accurate():
    problem = lossjump.Problem.load(PROBLEM_DIRECTORY / "burgers.yaml")
    result = lossjump.solve(problem, device="cuda", progress=False)
    assert result.model.architecture.mlp.base and result.verdict["peak_ratio"] < 3
    assert result.verdict["fields"]["u"]["relative_l2"] < 1e-5


def test_guarded_optimizer_steps_without_host_synchronization():
    model = create_pretrained_network().cuda()
    inputs, initial_error = GRID.cuda(), compute_error(model)
    adam = torch.optim.Adam(model.parameters(), fused=True)
    optimizer = lossjump.GuardedOptimizer(adam, lambda: model(inputs), initial_error)
    for step in range(300):
        optimizer.zero_grad()
        (loss := compute_loss(model)).backward()
        torch.cuda.set_sync_debug_mode("error" if step else "default")
        try:
            optimizer.step(loss=loss)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert compute_error(model) < 3 * initial_error


def test_callable_problem_trains_on_module_device():
    result = lossjump.switch(create_pretrained_network().cuda(), create_problem(), progress=False)
    assert next(result.model.parameters()).is_cuda
    assert result.verdict["final_ratio"] < 1e-3
