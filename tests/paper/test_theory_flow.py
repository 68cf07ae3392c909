"""The linearised flow, and an example in which the model loss does not bound the error."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm

from lossjump.paper.theory import flow
from lossjump.paper.theory.flow import LeastSquaresLoss


@pytest.mark.parametrize("shape", [(4, 7), (7, 4)])
def test_gradient_flow_matches_matrix_exponential(shape):
    rng = np.random.default_rng(0)
    matrix, target, start = rng.normal(size=shape), rng.normal(size=shape[0]), np.ones(shape[1])
    matrix[:, 0] = 0
    gradient = 2 * matrix.T @ np.column_stack([matrix, -target])
    generator = -np.vstack([gradient, np.zeros(shape[1] + 1)])
    times = np.array([0, 0.03, 2])
    expected = [(expm(t * generator) @ np.append(start, 1))[:-1] for t in times]
    assert_allclose(
        LeastSquaresLoss(matrix, target).solve_gradient_flow(start, times), expected, atol=1e-10
    )


@pytest.mark.parametrize("seed", range(5))
def test_flow_error_jumps_only_with_coupled_modes(seed):
    table = flow.build_flow_table(seed)
    switch, peak, end = table.iloc[[0, table["data_loss"].argmax(), -1]].itertuples()
    assert peak.data_loss > 100 * switch.data_loss
    assert peak.low_mode_loss > 0.9 * peak.data_loss
    assert switch.low_mode_loss < 0.1 * switch.data_loss
    assert end.data_loss < switch.data_loss / 100
    assert table["model_loss"].is_monotonic_decreasing
    assert switch.uncoupled_data_loss == pytest.approx(switch.data_loss)
    assert table["uncoupled_data_loss"].is_monotonic_decreasing
    assert end.uncoupled_data_loss < switch.data_loss / 10


@pytest.mark.parametrize("k", [1, 2, 20])
def test_mode_decay_rates_match_full_flow(k):
    """A residual that is one sine mode starts to decay at that mode's uncoupled rate."""
    _, model_loss = flow.create_poisson_losses(0)
    mode = np.append(
        np.sin(k * np.pi * (np.arange(flow.POINT_COUNT) + 0.5) / flow.POINT_COUNT), [0, 0]
    )
    loss, time_step = LeastSquaresLoss(model_loss.matrix, -mode), 1e-7
    theta = loss.solve_gradient_flow(np.zeros(model_loss.matrix.shape[1]), np.array([time_step]))[0]
    remaining_fraction = loss.compute_residual(theta) @ mode / (mode @ mode)
    assert (1 - remaining_fraction) / time_step == pytest.approx(
        flow.compute_mode_decay_rates(model_loss)[k - 1], rel=1e-4
    )


@pytest.mark.parametrize("epsilon", [1e-1, 1e-2, 1e-3])
def test_small_model_loss_allows_large_error(epsilon):
    """Section 2.2: the output 0 against sin(epsilon x) on [-1 / epsilon, 1 / epsilon].

    The first-derivative loss is of order epsilon^2. The paper's O(epsilon) is its square root.
    """
    x = np.linspace(-1, 1, 20_001) / epsilon
    error = np.sin(epsilon * x)
    model_loss, data_loss = np.mean(np.gradient(error, x) ** 2), np.mean(error**2)
    assert model_loss == pytest.approx((1 / 2 + np.sin(2) / 4) * epsilon**2, rel=1e-3)
    assert data_loss == pytest.approx(1 / 2 - np.sin(2) / 4, rel=1e-3)
