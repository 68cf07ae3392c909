"""The learning rate schedule of the first-order optimizers."""

import pytest

from lossjump.core.optimizers.first_order import compute_learning_rate
from lossjump.core.settings import Stage


def test_learning_rate_warms_up_then_decays_in_steps():
    stage = Stage(epochs=3000, learning_rate=1e-3, warmup=10, decay={"factor": 0.92, "every": 1000})
    rates = [compute_learning_rate(stage, epoch) for epoch in (0, 4, 9, 999, 1000, 2500)]
    assert rates == pytest.approx([1e-4, 5e-4, 1e-3, 1e-3, 9.2e-4, 8.464e-4])
