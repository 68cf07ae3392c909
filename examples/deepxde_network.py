"""Fit a DeepXDE network to samples of the heat equation, then train it on the equation."""

import os

import numpy as np
import torch
from torch import Tensor, nn

import lossjump

os.environ["DDE_BACKEND"] = "pytorch"
import deepxde as dde

dde.config.set_random_seed(0)
DIFFUSIVITY, WAVENUMBER = 0.02, 3 * np.pi


def compute_solution(points: np.ndarray) -> np.ndarray:
    """Return the true solution at `points`, whose columns are x and t."""
    x, t = np.hsplit(points, 2)
    return np.exp(-DIFFUSIVITY * WAVENUMBER**2 * t) * np.sin(WAVENUMBER * x)


def compute_residual(points: Tensor, u: Tensor) -> Tensor:
    """Return the residual of the heat equation for the values `u` at `points`."""
    return dde.grad.jacobian(u, points, j=1) - DIFFUSIVITY * dde.grad.hessian(u, points, i=0, j=0)


points, test_points = np.random.default_rng(0).random((2, 400, 2), dtype=np.float32)
values, test_values = compute_solution(points), compute_solution(test_points)
network = dde.nn.FNN([2, 24, 24, 24, 1], "tanh", "Glorot normal")
model = dde.Model(dde.data.DataSet(points, values, test_points, test_values), network)
model.compile("adam", lr=1e-2, decay=("cosine", 2000, 1e-5), verbose=0)
validation_mse = model.train(iterations=2000, verbose=0)[1].loss_test.sum()

domain = dde.geometry.GeometryXTime(dde.geometry.Interval(0, 1), dde.geometry.TimeDomain(0, 1))
conditions = [
    dde.icbc.DirichletBC(domain, compute_solution, lambda _, on_boundary: on_boundary),
    dde.icbc.IC(domain, compute_solution, lambda _, on_initial: on_initial),
]
equations = dde.data.TimePDE(
    domain, compute_residual, conditions, num_domain=300, num_boundary=40, num_initial=40
)
inputs = torch.as_tensor(test_points)


def compute_residuals(module: nn.Module) -> list[Tensor]:
    """Return the residuals of `module` that DeepXDE's loss consists of."""
    x = torch.as_tensor(equations.train_x).requires_grad_()
    dde.grad.clear()
    residuals: list[Tensor] = []
    equations.losses_train(None, module(x), lambda _, error: residuals.append(error), x, model)
    return residuals


problem = lossjump.CallableProblem(compute_residuals, lambda m: m(inputs), target=test_values)
report = lossjump.measure_jump(network, problem, steps=600)
print(report)

errors = [validation_mse]


class ErrorRecorder(dde.callbacks.Callback):
    """Appends the test error to `errors` after each step."""

    def on_epoch_end(self) -> None:
        """Record the error."""
        errors.append(np.mean((self.model.predict(test_points) - test_values) ** 2))


adam = torch.optim.Adam(network.parameters(), lr=1e-3)
model = dde.Model(equations, network)
model.compile(lossjump.GuardedOptimizer(adam, lambda: network(inputs), validation_mse), verbose=0)
model.train(iterations=600, callbacks=[ErrorRecorder()], verbose=0)
peak_ratio, final_ratio = max(errors) / errors[0], errors[-1] / errors[0]
print(f"Guarded, it peaks at {peak_ratio:.2f} times that, and ends at {final_ratio:.2g} times.")
report.plot("deepxde_network.png", guarded=errors)
