"""Compression of a long grid axis to a discrete Gauss rule."""

import numpy as np
import pytest

from helpers import (
    get_history,
    make_run,
    train_in_memory,
)
from lossjump.core.residuals.objective import AdaptiveGaussQuadrature
from lossjump.core.residuals.quadrature import compute_gauss_rule
from lossjump.workflow.jobs.tasks import build_task


def test_gauss_rule_matches_grid_mean():
    points = np.linspace(-1, 3, 500)
    nodes, weights = compute_gauss_rule(points, 32)
    assert weights @ np.exp(np.sin(3 * nodes)) == pytest.approx(
        np.exp(np.sin(3 * points)).mean(), rel=1e-8
    )
    assert weights @ nodes**63 == pytest.approx((points**63).mean(), rel=1e-11)


def test_compressed_grid_reproduces_full_grid_history():
    stage = {"grid": {"x": 2000}, "network": {"units": "centred"}, "epochs": 120}
    compressed, full = (
        train_in_memory(make_run("poisson", compress=is_enabled, **stage))
        for is_enabled in (True, False)
    )
    assert 32 < compressed.state.optimizer["nodes"] <= 512
    assert "nodes" not in full.state.optimizer
    np.testing.assert_allclose(
        get_history(compressed)["error"], get_history(full)["error"], rtol=1e-11
    )


def test_node_selection_keeps_full_grid_for_nonsmooth_integrand():
    run = make_run(
        "poisson",
        {"activation": "relu3", "units": "centred"},
        {"x": 2000},
        loss="model",
        sampling="grid",
    )
    task = build_task(run)
    assert AdaptiveGaussQuadrature(task).select_node_count(task.initialize_weights(), 32) is None
