"""The training loop, with each kind of optimizer and loss."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch

from helpers import (
    compute_autograd_derivative,
    evaluate_reference_network,
    get_history,
    make_run,
    train_in_memory,
)
from lossjump.core.drivers.history import is_logged
from lossjump.core.drivers.loop import TrainingLoop, create_initial_state
from lossjump.core.models.kernels import compiler
from lossjump.core.observations import ObservationTable
from lossjump.core.settings import Stage
from lossjump.workflow.jobs.tasks import build_task

WEIGHTS = {"residual": 1, "boundary": 10, "supervised": 3}


@pytest.mark.parametrize(("optimizer", "restart"), [("adam", True), ("adam", False), ("sgd", True)])
def test_trajectory_matches_plain_torch_loop(optimizer, restart):
    decay, grid = {"factor": 0.5, "every": 10}, {"x": 30}
    pretraining = train_in_memory(
        make_run("poisson", grid=grid, epochs=25, learning_rate=1e-2, decay=decay)
    )
    stage = {"optimizer": optimizer, "restart": restart, "learning_rate": 1e-4, "sampling": "grid"}
    stage |= {"weights": WEIGHTS, "supervised": [{"x": "2*pi/3"}]}
    branch = train_in_memory(
        make_run("poisson", grid=grid, loss="model", epochs=15, **stage), pretraining
    )

    task = pretraining.task
    parameters = task.initialize_weights().requires_grad_()
    x = torch.linspace(0, 2 * np.pi, 30, dtype=torch.float64)[:, None]
    supervised_point = torch.tensor([[2 * np.pi / 3]], dtype=torch.float64)

    def compute_error():
        return (
            (evaluate_reference_network(task, parameters, x) - x.sin() - (10 * x).sin())
            .square()
            .mean()
        )

    def compute_model_loss():
        source = -x[:, 0].sin() - 100 * (10 * x[:, 0]).sin()
        residual = (
            (compute_autograd_derivative(task, parameters, x, 0, (0, 0)) - source).square().mean()
        )
        boundary_loss = evaluate_reference_network(task, parameters, x[[0, -1]]).square().mean()
        return (
            residual
            + 10 * boundary_loss
            + 3
            * (evaluate_reference_network(task, parameters, supervised_point) - 3**0.5)
            .square()
            .sum()
        )

    torch_optimizer = torch.optim.Adam([parameters], lr=1e-2)
    schedule = torch.optim.lr_scheduler.StepLR(torch_optimizer, 10, 0.5)
    for _ in range(25):
        torch_optimizer.zero_grad()
        compute_error().backward()
        torch_optimizer.step()
        schedule.step()
    torch.testing.assert_close(
        pretraining.state.weights, parameters.detach(), rtol=1e-9, atol=1e-11
    )

    if restart:
        torch_optimizer = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[optimizer](
            [parameters]
        )
    torch_optimizer.param_groups[0]["lr"] = 1e-4
    rows = []
    for _ in range(16):
        rows.append((compute_error().item(), compute_model_loss().item()))
        torch_optimizer.zero_grad()
        compute_model_loss().backward()
        torch_optimizer.step()
    logged = get_history(branch)
    assert logged["epoch"].tolist() == list(range(25, 41))
    np.testing.assert_allclose(logged[["error", "model_loss"]], rows, rtol=1e-9)
    total = sum(weight * logged[name] for name, weight in WEIGHTS.items())
    np.testing.assert_allclose(total, logged["model_loss"])


def test_history_logs_densely_after_switch():
    stage = Stage(epochs=2450)
    epochs = [epoch for epoch in range(2451) if is_logged(stage, True, epoch)]
    assert epochs == [*range(201), *range(210, 2001, 10), 2100, 2200, 2300, 2400, 2450]


def test_ritz_loss_converges_to_solution():
    problem = {
        "domain": {"x": [0, 1]},
        "equations": "-2*u_xx = 2*pi^2*sin(pi*x)",
        "conditions": {"x = 0": "u = 0", "x = 1": "u = 0"},
        "solution": "sin(pi*x)",
    }
    stage = {"optimizer": "lbfgs", "sampling": "grid", "weights": {"boundary": 1e3}, "epochs": 25}
    assert (
        get_history(train_in_memory(make_run(problem, grid={"x": 200}, loss="ritz", **stage)))[
            "error"
        ].iloc[-1]
        < 1e-4
    )


def test_missing_compiler_gives_same_weights_and_one_warning(monkeypatch, caplog):
    from torch._inductor import config

    from lossjump.core.models.taylor import build_taylor_rule

    caches = (compiler.is_compiler_available, build_taylor_rule)
    monkeypatch.setattr(logging.getLogger("lossjump"), "propagate", True)
    run = make_run("heat", loss="model")
    try:
        for cached in caches:
            cached.cache_clear()
        with config.patch({"cpp.cxx": ("no-such-compiler",)}):
            weights = train_in_memory(run, compile=True).state.weights
    finally:
        for cached in caches:
            cached.cache_clear()
    assert torch.equal(weights, train_in_memory(run).state.weights)
    assert caplog.text.count("No C++ compiler") == 1


@pytest.fixture(scope="module")
def pretrained():
    network, grid = {"width": 16, "initialisation": "glorot"}, {"x": 20, "t": 21}
    decay = {"factor": 0.7, "every": 200}
    return train_in_memory(
        make_run("heat", network, grid, epochs=2000, learning_rate=2e-2, decay=decay)
    )


def make_branch_run(parent, **stage):
    points = {"residual": 200, "initial": 30, "boundary": 40}
    stage = Stage(**{"loss": "model", "points": points, "scoring": {"x": 30, "t": 30}} | stage)
    return parent.task.config.model_copy(update={"stage": stage})


def test_guarded_switch_does_not_jump(pretrained):
    plain = get_history(train_in_memory(make_branch_run(pretrained, epochs=100), pretrained))[
        "error"
    ]
    guarded = get_history(
        train_in_memory(make_branch_run(pretrained, optimizer="guarded", epochs=70), pretrained)
    )["error"]
    assert plain.max() > 10 * plain[0]
    assert guarded.max() < 2 * guarded[0]
    assert guarded.iloc[-1] < 1e-3 * guarded[0]


def test_guarded_switch_uses_neither_data_nor_solution(pretrained):
    task = build_task(make_branch_run(pretrained, optimizer="guarded", epochs=6))
    shifted_rows = ObservationTable(task.data.scoring.points, task.data.scoring.values + 5)
    corrupted_task = replace(
        task,
        data=replace(task.data, training=shifted_rows, scoring=shifted_rows),
        original_problem=replace(task.original_problem, solution=None),
        problem=replace(task.problem, solution=None),
    )
    weights = []
    for variant in (task, corrupted_task):
        training = TrainingLoop(
            variant,
            create_initial_state(variant, {"weights": pretrained.state.weights, "epoch": 0}),
        )
        list(training)
        weights.append(training.state.weights)
    assert torch.equal(*weights)
    assert not torch.equal(weights[0], pretrained.state.weights)


def test_early_stopping_restores_best_validation_row():
    run = make_run("heat", grid=None, epochs=5000, learning_rate=0.3, patience=20, log_every=5)
    training = train_in_memory(run)
    rows = get_history(training)
    assert training.termination == "validation_plateau"
    assert rows["validation"].idxmin() == len(rows) - 1
    data = training.task.data
    predicted = evaluate_reference_network(
        training.task, training.state.weights, torch.tensor(data.scoring.points)
    )
    assert np.mean((predicted.numpy() - data.scoring.values) ** 2) == pytest.approx(
        rows["error"].iloc[-1]
    )
    point_sets = [
        {tuple(p) for p in split.points}
        for split in (data.training, data.validation, data.held_out)
    ]
    assert len(set.union(*point_sets)) == sum(map(len, point_sets)) == 200
