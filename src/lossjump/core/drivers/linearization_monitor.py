"""Measures how far a linearized network is from the network that it expands."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lossjump.core.drivers.monitor import MetricsMonitor
from lossjump.core.models.composite import CompositeModel
from lossjump.core.models.jets import VALUE_JETS
from lossjump.core.residuals.chunked_evaluator import ChunkedEvaluator
from lossjump.core.residuals.terms import LossTermBuilder
from lossjump.core.settings import PointCounts
from lossjump.core.task import Task

KERNEL_POINT_COUNT = 128  # scoring points at which the tangent kernel is evaluated
# Fewer than other runs are monitored at, since each row needs the loss and two of its gradients.
MODEL_LOSS_POINTS = PointCounts(residual=512, initial=32, boundary=32)


class LinearizationMonitor(MetricsMonitor):
    """A `MetricsMonitor` for a `task` whose network is linearized.

    It omits dense_error, and evaluates the model loss at MODEL_LOSS_POINTS. Its additional metrics
    evaluate the nonlinear network at the weights that the linearized one has reached:

    - weight_change: |weights - initial weights| / |initial weights|.
    - kernel_change: The same for the MLP's tangent kernel, in the Frobenius norm.
    - network_model_loss: The model loss of the nonlinear network.
    - gradient_error: |g - G| / |G|, where g and G are the model loss's gradients for the linearized
      and for the nonlinear network.
    """

    def __init__(self, task: Task) -> None:
        super().__init__(replace(task, data=replace(task.data, dense=None)))
        assert isinstance(task.network, CompositeModel)
        template, mlp = task.tensor_template, replace(task.network.mlp, base=())
        linearized_task = self._model_loss.term_group.task.with_stage(points=MODEL_LOSS_POINTS)
        network_task = replace(linearized_task, network=replace(task.network, mlp=mlp))
        terms = LossTermBuilder(linearized_task).build_model_terms()
        self._model_loss = ChunkedEvaluator(linearized_task, terms)
        self._network_model_loss = ChunkedEvaluator(network_task, terms)
        for evaluator in (self._model_loss, self._network_model_loss):
            evaluator.resample_points(torch.Generator(template.device))
        self._mlp_evaluator = mlp.create_evaluator(VALUE_JETS, template)
        points = task.data.scoring.subsample_rows(KERNEL_POINT_COUNT).points
        self._kernel_points = template.new_tensor(task.units.axes.normalize(points).T)
        self._initial_weights = template.new_tensor(task.network.mlp.base)
        self._initial_kernel = self._compute_tangent_kernel(self._initial_weights)

    def compute_metrics(self, parameters: Tensor) -> tuple[dict[str, float], np.ndarray]:
        """Return `MetricsMonitor.compute_metrics(parameters)`, with the additional metrics."""
        metrics, prediction = super().compute_metrics(parameters)
        weights = parameters[: len(self._initial_weights)]
        kernel = self._compute_tangent_kernel(weights)
        gradient = self._model_loss.compute_gradient(parameters, with_loss=False)
        gradient_and_loss = self._network_model_loss.compute_gradient(parameters, with_loss=True)
        return metrics | {
            "weight_change": _compute_relative_distance(weights, self._initial_weights),
            "kernel_change": _compute_relative_distance(kernel, self._initial_kernel),
            "network_model_loss": float(gradient_and_loss[-1]),
            "gradient_error": _compute_relative_distance(gradient, gradient_and_loss[:-1]),
        }, prediction

    def _compute_tangent_kernel(self, weights: Tensor) -> Tensor:
        """Return J J^T, (n, n), where J is the Jacobian of the outputs' sum by `weights`."""
        outputs, tape = self._mlp_evaluator.forward(weights, self._kernel_points)
        factors = self._mlp_evaluator.compute_jacobian_factors(
            weights, tape, torch.ones_like(outputs)
        )
        # A layer's matrix has the gradient g h^T, and its bias has g.
        layer_kernels = [
            (g[:, 0].T @ g[:, 0]) * (h[:, 0].T @ h[:, 0] + 1) for g, h in factors.layers
        ]
        return torch.stack(layer_kernels).sum(0)


def _compute_relative_distance(values: Tensor, reference: Tensor) -> float:
    return float((values - reference).norm() / reference.norm())
