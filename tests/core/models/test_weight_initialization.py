"""The distributions of an MLP's initial weights."""

import pytest
import torch

from helpers import (
    make_run,
)
from lossjump.core.models.embedding import Embedding
from lossjump.core.models.mlp import MLP
from lossjump.workflow.jobs.tasks import build_task


def test_initial_weights_follow_scheme_and_seed():
    network = MLP(Embedding(("x", "t")), (300, 300), 1, "tanh")
    generator = torch.Generator().manual_seed(0)
    matrix, bias = network.split_layers(network.initialize_weights("glorot", generator))[1]
    assert matrix.std().item() == pytest.approx((2 / 600) ** 0.5, rel=0.02)
    assert not bias.any()
    for values in network.split_layers(network.initialize_weights("fan_in", generator))[1]:
        assert values.abs().max().item() == pytest.approx(300**-0.5, rel=0.03)
    seeded = [build_task(make_run("heat", seed=seed)).initialize_weights() for seed in (0, 1)]
    assert not torch.equal(*seeded)
