"""DeepXDE on PyTorch in float64: Adam, then L-BFGS.

As for scimba, the conditions are hard constraints of the network, and the wave has a sine network.
"""

import math
from typing import NamedTuple

import deepxde as dde
import numpy as np
import torch
from torch import Tensor

from timed_run import TimedRun

ADAM_STEPS, SCORING_INTERVAL, MAX_ITERATIONS = 1000, 100, 10**9
# torch's L-BFGS drops curvature below an absolute 1e-10, and would stall on a small loss.
LOSS_SCALE = 1e8


class Setup(NamedTuple):
    """A case's problem, network and loss weights."""

    data: dde.data.TimePDE
    network: dde.nn.FNN
    weights: list[float]  # of the equation, then of each condition


def _create_geometry(low: float) -> dde.geometry.GeometryXTime:
    return dde.geometry.GeometryXTime(dde.geometry.Interval(low, 1), dde.geometry.TimeDomain(0, 1))


def build_burgers() -> Setup:
    """Return the setup for Burgers' equation, with hard constraints."""

    def compute_residual(points: Tensor, u: Tensor) -> Tensor:
        u_x, u_t = (dde.grad.jacobian(u, points, j=axis) for axis in (0, 1))
        return u_t + u * u_x - 0.01 / math.pi * dde.grad.hessian(u, points)

    network = dde.nn.FNN([2, 20, 20, 20, 1], "tanh", "Glorot normal")
    network.apply_output_transform(
        lambda points, u: (
            points[:, 1:] * (1 - points[:, :1] ** 2) * u - torch.sin(math.pi * points[:, :1])
        )
    )
    return Setup(
        dde.data.TimePDE(_create_geometry(-1), compute_residual, [], 4000, num_test=100),
        network,
        [1],
    )


def build_heat() -> Setup:
    """Return the setup for the heat equation, with hard constraints."""

    def compute_residual(points: Tensor, u: Tensor) -> Tensor:
        return dde.grad.jacobian(u, points, j=1) - dde.grad.hessian(u, points)

    network = dde.nn.FNN([2, 20, 20, 20, 1], "tanh", "Glorot normal")
    network.apply_output_transform(
        lambda points, u: (
            points[:, 1:] * points[:, :1] * (1 - points[:, :1]) * u
            + torch.sin(math.pi * points[:, :1])
        )
    )
    return Setup(
        dde.data.TimePDE(_create_geometry(0), compute_residual, [], 1000, num_test=100),
        network,
        [1],
    )


def build_wave1d() -> Setup:
    """Return the setup for the wave equation: a sine network, with its conditions in the loss."""

    def compute_residual(points: Tensor, u: Tensor) -> Tensor:
        return dde.grad.hessian(u, points, i=1, j=1) - 4 * dde.grad.hessian(u, points)

    def compute_initial_value(points: np.ndarray) -> np.ndarray:
        return np.sin(np.pi * points[:, :1]) + np.sin(4 * np.pi * points[:, :1]) / 2

    geometry = _create_geometry(0)
    conditions = [
        dde.icbc.DirichletBC(geometry, lambda points: 0, lambda points, on_boundary: on_boundary),
        dde.icbc.IC(geometry, compute_initial_value, lambda points, on_initial: on_initial),
        dde.icbc.OperatorBC(
            geometry,
            lambda points, u, _: dde.grad.jacobian(u, points, j=1),
            lambda points, _: points[1] == 0,
        ),
    ]
    network = dde.nn.FNN([2, 32, 32, 1], "sin", "Glorot normal")
    network.apply_feature_transform(lambda points: 24 * points - 12)
    data = dde.data.TimePDE(geometry, compute_residual, conditions, 1500, 200, 100, num_test=100)
    return Setup(data, network, [1e-3, 10, 10, 0.1])


SETUP_BUILDERS = {"burgers": build_burgers, "heat": build_heat, "wave1d": build_wave1d}


class ScoringCallback(dde.callbacks.Callback):
    """Scores the model every `SCORING_INTERVAL` steps, and stops it when `run` is finished."""

    def __init__(self, run: TimedRun) -> None:
        super().__init__()
        self._run, self._last_scored_step = run, 0

    def on_epoch_end(self) -> None:
        model = self.model
        if model.train_state.step >= self._last_scored_step + SCORING_INTERVAL:
            self._last_scored_step = model.train_state.step
            self._run.score_model(model.predict)
            model.stop_training = self._run.is_finished


def train_model(run: TimedRun) -> None:
    """Train on `run.case` until `run` is finished."""
    dde.config.set_default_float("float64")
    dde.config.set_random_seed(0)
    dde.optimizers.set_LBFGS_options(gtol=0, maxiter=MAX_ITERATIONS)
    dde.optimizers.LBFGS_options.update(
        iter_per_step=SCORING_INTERVAL, fun_per_step=2 * SCORING_INTERVAL
    )
    data, network, weights = SETUP_BUILDERS[run.case]()
    model, callbacks = dde.Model(data, network), [ScoringCallback(run)]
    model.compile("adam", lr=3e-3, loss_weights=weights, verbose=0)
    run.start_training()
    model.train(iterations=ADAM_STEPS, callbacks=callbacks, verbose=0)
    if not run.is_finished:
        model.compile("L-BFGS", loss_weights=[LOSS_SCALE * weight for weight in weights], verbose=0)
        model.train(callbacks=callbacks, verbose=0)
        run.score_model(model.predict)
