"""The loss switch on Eq. 7 under exact gradient flow, for a network linear in its parameters.

Both losses are then least squares, |A theta - y|^2, whose flow has a closed form. No optimiser,
step size or sampling is involved.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.fft import dst

from lossjump.paper.theory.network import TwoLayerNetwork

NEURON_COUNT, POINT_COUNT = 300, 512
BOUNDARY_WEIGHT = 10.0
SWITCH_TIME = 1e6
LOW_MODE_COUNT = 2


@dataclass(frozen=True)
class LeastSquaresLoss:
    """The loss |matrix theta - target|^2, with matrix (n, p) and target (n,)."""

    matrix: NDArray
    target: NDArray

    def compute_residual(self, theta: NDArray) -> NDArray:
        """Return matrix theta - target, (..., n), for `theta`, (..., p)."""
        return theta @ self.matrix.T - self.target

    def solve_gradient_flow(self, initial_theta: NDArray, times: NDArray) -> NDArray:
        """Return theta, (k, p), at `times`, (k,), under d theta / dt = -grad loss.

        With matrix = U s V^T and r the residual at `initial_theta`, (p,), the solution is
        initial_theta + V (exp(-2 s^2 t) - 1) / s U^T r.
        """
        left, s, right = np.linalg.svd(self.matrix, full_matrices=False)
        gain = np.expm1(-2 * np.outer(times, s**2)) / np.where(s > 0, s, 1)
        return initial_theta + (gain * (self.compute_residual(initial_theta) @ left)) @ right


def create_poisson_losses(seed: int) -> tuple[LeastSquaresLoss, LeastSquaresLoss]:
    """Return the data loss and the model loss of Eq. 7 for u(x) = J(x - pi) theta.

    J is the parameter Jacobian of a random network drawn from `seed`.
    The model loss has one row per point for the residual, then one for each end of [0, 2 pi].
    """
    a, w, b = np.random.default_rng(seed).normal(scale=[[1], [3], [10]], size=(3, NEURON_COUNT))
    network = TwoLayerNetwork(a, w, b)
    x = 2 * np.pi * (np.arange(POINT_COUNT) + 0.5) / POINT_COUNT
    solution, source = np.sin(x) + np.sin(10 * x), -np.sin(x) - 100 * np.sin(10 * x)
    interior_scale, boundary_scale = np.sqrt(1 / POINT_COUNT), np.sqrt(BOUNDARY_WEIGHT / 2)
    data_loss = LeastSquaresLoss(
        interior_scale * network.compute_jacobian(x - np.pi, 0), interior_scale * solution
    )
    residual = interior_scale * network.compute_jacobian(x - np.pi, 2)
    boundary = boundary_scale * network.compute_jacobian(np.array([-np.pi, np.pi]), 0)
    return data_loss, LeastSquaresLoss(
        np.vstack([residual, boundary]), np.append(interior_scale * source, [0, 0])
    )


def compute_sine_coefficients(values: NDArray) -> NDArray:
    """Return the orthonormal coefficients of sin(k x / 2), k >= 1, on the last axis of `values`."""
    return dst(values, type=2, norm="ortho")


def compute_mode_decay_rates(model_loss: LeastSquaresLoss) -> NDArray:
    """Return the decay rate of each sine mode of the residual of `model_loss`, in isolation.

    These POINT_COUNT rates are the diagonal of 2 K1 in the sine basis, which is the part of the
    dynamics that Eq. 20 keeps.
    """
    return 2 * np.sum(compute_sine_coefficients(model_loss.matrix[:POINT_COUNT].T) ** 2, axis=0)


def build_flow_table(seed: int) -> pd.DataFrame:
    """Return the losses by `time` since the switch, for the random network drawn from `seed`.

    The first row, at time 0, is the state after gradient flow on the data loss.
    `data_loss` and `model_loss` follow the model loss's flow, and `low_mode_loss` is the part of
    the data loss in sin(x / 2) and sin(x). The columns `uncoupled_data_loss` and
    `uncoupled_low_mode_loss` start from the same error, but each of its sine modes decays at its
    own rate from `compute_mode_decay_rates`, with no coupling to the others.
    """
    data_loss, model_loss = create_poisson_losses(seed)
    initial_theta = data_loss.solve_gradient_flow(
        np.zeros(3 * NEURON_COUNT), np.array([SWITCH_TIME])
    )[0]
    times = np.append(0, np.logspace(-4, 6, 201))
    trajectory = model_loss.solve_gradient_flow(initial_theta, times)
    coupled_energy = compute_sine_coefficients(data_loss.compute_residual(trajectory)) ** 2
    uncoupled_energy = coupled_energy[0] * np.exp(
        -2 * np.outer(times, compute_mode_decay_rates(model_loss))
    )
    return pd.DataFrame(
        {
            "time": times,
            "data_loss": coupled_energy.sum(axis=1),
            "model_loss": np.sum(model_loss.compute_residual(trajectory) ** 2, axis=1),
            "low_mode_loss": coupled_energy[:, :LOW_MODE_COUNT].sum(axis=1),
            "uncoupled_data_loss": uncoupled_energy.sum(axis=1),
            "uncoupled_low_mode_loss": uncoupled_energy[:, :LOW_MODE_COUNT].sum(axis=1),
        }
    )
