"""The reduced ReLU^3 network against the dense one."""

import numpy as np
import pytest
import torch

from helpers import make_run
from lossjump.core.models.embedding import Embedding
from lossjump.core.models.jets import plan_jets
from lossjump.core.models.mlp import MLP
from lossjump.core.models.sparse_activation import (
    INTERVAL_POINT_COUNT,
    MonomialExpansion,
    SparseActivationMLP,
)
from lossjump.workflow.jobs.tasks import build_task

WIDTH = 100


def create_evaluators(order, depth, dtype=torch.float64):
    """Return the dense and the sparse evaluator of u + 2 u^(`order`), with two outputs."""
    problem = build_task(make_run("poisson")).problem
    jets, _ = plan_jets(problem, [problem.get_symbol(0) + 2 * problem.get_symbol(0, (0,) * order)])
    mlp = MLP(Embedding(("x",)), (WIDTH,) * depth, 2, "relu3")
    dense = mlp.create_evaluator(jets, torch.empty(0, dtype=dtype))
    return dense, SparseActivationMLP(dense)


def compute_outputs_and_gradient(evaluator, parameters, points):
    outputs, tape = evaluator.forward(parameters, points)
    cotangent = torch.arange(outputs.numel()).cos().view(outputs.shape).to(outputs)
    return outputs, torch.cat(evaluator.compute_gradient(parameters, tape, cotangent))


def assert_evaluators_agree(dense, sparse, parameters, points):
    for actual, expected in zip(
        compute_outputs_and_gradient(sparse, parameters, points),
        compute_outputs_and_gradient(dense, parameters, points),
        strict=True,
    ):
        assert (actual - expected).norm() <= 1e-12 * expected.norm()


# With "glorot" the biases are zero, so every first-layer neuron has its knot at x = 0.
@pytest.mark.parametrize("initialization", ["fan_in", "glorot"])
@pytest.mark.parametrize("interval", [(0.3, 0.5), (0, 0.2), (-0.2, 0), (-1, 1), (0.7, 0.7)])
@pytest.mark.parametrize(("order", "depth"), [(0, 2), (2, 3), (3, 4)])
def test_sparse_mlp_matches_dense_outputs_and_gradient(order, depth, interval, initialization):
    dense, sparse = create_evaluators(order, depth)
    parameters = dense.mlp.initialize_weights(initialization, torch.Generator().manual_seed(0))
    points = torch.linspace(*interval, 33, dtype=torch.float64)[None]
    assert_evaluators_agree(dense, sparse, parameters, points)


@pytest.mark.parametrize("last_interval_point_count", [1, 100, INTERVAL_POINT_COUNT])
@pytest.mark.parametrize(("order", "depth"), [(0, 2), (2, 3)])
def test_sparse_mlp_matches_dense_on_unsorted_points_of_several_intervals(
    order, depth, last_interval_point_count
):
    dense, sparse = create_evaluators(order, depth)
    generator = torch.Generator().manual_seed(0)
    parameters = dense.mlp.initialize_weights("fan_in", generator)
    point_count = 3 * INTERVAL_POINT_COUNT + last_interval_point_count
    points = torch.randn(1, point_count, generator=generator, dtype=torch.float64)
    assert_evaluators_agree(dense, sparse, parameters, points.round(decimals=2))  # with duplicates


def test_sparse_mlp_rounds_like_dense_mlp_in_float32():
    reference, _ = create_evaluators(2, 3)
    generator = torch.Generator().manual_seed(0)
    parameters = reference.mlp.initialize_weights("fan_in", generator).float()
    points = torch.linspace(5, 5.5, 500)[None]
    expected = compute_outputs_and_gradient(reference, parameters.double(), points.double())[0]
    dense_error, sparse_error = (
        (compute_outputs_and_gradient(evaluator, parameters, points)[0] - expected).norm()
        for evaluator in create_evaluators(2, 3, torch.float32)
    )
    assert sparse_error < 3 * dense_error


def test_monomial_expansion_keeps_only_neurons_with_knot_in_interval():
    knots = torch.arange(WIDTH, dtype=torch.float64)[:, None]
    bounds = np.array([[49.5, 54.5], [60.5, 70.5]])
    first, second = MonomialExpansion(torch.ones_like(knots), -knots, bounds).knot_neurons
    assert (len(first), len(second)) == (8, 16)  # with padding
    assert (first[:5].tolist(), second[:10].tolist()) == ([*range(50, 55)], [*range(61, 71)])
