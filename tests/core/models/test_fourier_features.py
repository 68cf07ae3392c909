"""Random Fourier features: their seed, their periodicity, and their storage in checkpoints."""

import numpy as np
import pandas as pd
import pytest
import torch

import lossjump
from helpers import (
    compute_autograd_derivative,
    evaluate_reference_network,
    make_run,
    train_in_memory,
)
from lossjump.core.drivers.loop import build_checkpoint
from lossjump.core.models.jets import VALUE_JETS, plan_jets
from lossjump.io.checkpoints import save_archive
from lossjump.io.export import export_model
from lossjump.workflow.jobs.tasks import build_task

NETWORK = {"fourier_features": {"count": 6, "scale": 4}}
PERIODIC_PROBLEM = {
    "domain": {"x": [0, 3], "t": [0, 1]},
    "equations": "u_t = u_xxx",
    "periodic": ["x"],
    "solution": "sin(2*pi*x/3)",
}


def test_wave_vectors_depend_on_seed_and_have_requested_scale():
    network = {"fourier_features": {"count": 1000, "scale": 4}}
    first, repeated, other = (
        build_task(make_run("heat", network, seed=seed)).network.mlp.embedding.wave_vectors
        for seed in (0, 0, 1)
    )
    assert first == repeated != other
    assert np.shape(first) == (1000, 2)
    np.testing.assert_allclose(np.std(first, axis=0), 4, rtol=0.1)


def test_features_keep_network_and_derivative_periodic():
    task = build_task(make_run(PERIODIC_PROBLEM, NETWORK | {"units": "scaled"}))
    assert task.is_exactly_periodic
    assert np.any(task.network.mlp.embedding.wave_vectors, axis=0).all()
    parameters = task.initialize_weights()
    points = parameters.new_tensor([[-1, 1, 0.4], [0.3, 0.3, 0.3]]).requires_grad_()
    jets, _ = plan_jets(task.problem, task.problem.equations)
    channels = task.create_evaluator(jets).forward(parameters, points)[0][0]
    torch.testing.assert_close(channels[:, 0], channels[:, 1])

    values = task.create_evaluator(VALUE_JETS).forward(parameters, points)[0]
    (gradient,) = torch.autograd.grad(values.sum(), points)
    torch.testing.assert_close(channels[jets.channels.index((((0,), 1.0),))], gradient[0])


@pytest.mark.parametrize("activation", ["gelu", "silu", "softplus"])
def test_checkpoint_with_features_loads_differentiates_and_exports(tmp_path, activation):
    training = train_in_memory(make_run("heat", NETWORK | {"activation": activation}, seed=3))
    task, weights, path = training.task, training.state.weights, tmp_path / "checkpoint.pt"
    save_archive(path, "checkpoint", "key", build_checkpoint(task, training.state))

    model = lossjump.load(path)
    assert model.architecture == task.network
    points = weights.new_tensor([[0.2, 0.3], [0.9, 0.6]])
    hessians = torch.vmap(torch.func.hessian(lambda point: model(point)[0]))(points)
    expected = compute_autograd_derivative(task, weights, points, 0, (0, 0))
    torch.testing.assert_close(hessians[:, 0, 0], expected)

    export_model(path, tmp_path / "fields.csv", grid={"x": 4, "t": 3})
    table = pd.read_csv(tmp_path / "fields.csv")
    expected = evaluate_reference_network(task, weights, torch.tensor(table[["x", "t"]].to_numpy()))
    np.testing.assert_allclose(table[["u"]], expected, rtol=1e-12)
