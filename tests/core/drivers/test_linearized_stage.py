"""A stage that trains the linearized network, against autograd on a plain MLP."""

import pytest
import torch

from helpers import evaluate_reference_network, make_run, train_in_memory
from lossjump.core.drivers.loop import TrainingLoop, build_checkpoint, create_initial_state
from lossjump.errors import InputError
from lossjump.io.build import build_problem
from lossjump.workflow.jobs.tasks import build_task
from lossjump.workflow.run_validation import check_run


@pytest.fixture(scope="module")
def checkpoint():
    pretraining = train_in_memory(make_run("burgers"))
    return build_checkpoint(pretraining.task, pretraining.state)


def train_branch(checkpoint, **stage):
    task = build_task(make_run("burgers", **stage), parent=checkpoint)
    training = TrainingLoop(task, create_initial_state(task, checkpoint))
    list(training)
    return training


def test_linearized_stage_and_its_metrics_match_autograd(checkpoint):
    training = train_branch(checkpoint, linearized=True, learning_rate=0.03)
    task, initial_weights = training.task, checkpoint["weights"]
    points, truth = map(torch.tensor, (task.data.scoring.points, task.data.scoring.values[:, 0]))

    def evaluate_network(weights):
        return evaluate_reference_network(task, weights, points)[:, 0]

    def compute_jacobian(weights):
        return torch.autograd.functional.jacobian(evaluate_network, weights)

    initial_jacobian, initial_values = (
        compute_jacobian(initial_weights),
        evaluate_network(initial_weights),
    )
    displacement = torch.zeros_like(initial_weights, requires_grad=True)
    optimizer = torch.optim.Adam([displacement], 0.03)
    for _ in range(task.config.stage.epochs):
        optimizer.zero_grad()
        (initial_values + initial_jacobian @ displacement - truth).square().mean().backward()
        optimizer.step()
    displacement = displacement.detach()
    weights = initial_weights + displacement
    values, jacobian = initial_values + initial_jacobian @ displacement, compute_jacobian(weights)
    initial_kernel = initial_jacobian @ initial_jacobian.T
    expected = {
        "error": (values - truth).square().mean(),
        "weight_change": displacement.norm() / initial_weights.norm(),
        "kernel_change": (jacobian @ jacobian.T - initial_kernel).norm() / initial_kernel.norm(),
    }
    last_row = training.state.history.rows[-1]
    for name, value in expected.items():
        assert last_row[name] == pytest.approx(float(value), rel=1e-6), name


def test_linearized_branch_shares_first_step_with_network(checkpoint):
    # The gradients agree at the switch only if both runs sample the same collocation points.
    measured, predicted = (
        train_branch(checkpoint, loss="model", epochs=1, linearized=linearized).state.weights
        for linearized in (False, True)
    )
    torch.testing.assert_close(predicted, measured)


def test_deviations_from_network_have_their_order_in_step_size(checkpoint):
    stage = {"loss": "model", "optimizer": "sgd", "epochs": 1, "linearized": True}
    long_step, short_step = (
        train_branch(checkpoint, learning_rate=rate, **stage).state.history.rows[-1]
        for rate in (2e-4, 1e-4)
    )
    assert long_step["gradient_error"] / short_step["gradient_error"] == pytest.approx(2, rel=0.01)
    long_difference, short_difference = (
        row["network_model_loss"] - row["model_loss"] for row in (long_step, short_step)
    )
    assert long_difference / short_difference == pytest.approx(4, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "starts from a pretrained network"),
        ({"optimizer": "gauss_newton"}, "first-order optimizer"),
        ({"grid": None}, "with a grid"),
    ],
)
def test_linearized_stage_is_refused_where_undefined(settings, message):
    run = make_run("heat", linearized=True, **settings)
    with pytest.raises(InputError, match=f"linearized = .*{message}"):
        check_run(run, build_problem(run.problem), None, "config")
