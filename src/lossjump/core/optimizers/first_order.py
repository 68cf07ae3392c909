"""Adam and gradient descent, with a CUDA graph for each step on a GPU."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from lossjump.core.models.composite import CompositeModel
from lossjump.core.optimizers.optimizer import Optimizer
from lossjump.core.residuals.objective import INITIAL_NODE_COUNT, AdaptiveGaussQuadrature, Objective
from lossjump.core.settings import Stage
from lossjump.core.task import Task
from lossjump.core.termination import TerminationReason

logger = logging.getLogger(__name__)

_ADAM_OPTIONS: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}
_GRAPH_WARMUP_STEPS = 3


def compute_learning_rate(stage: Stage, epoch: int) -> float:
    """Return the rate of update number `epoch`: the warm-up times the decay of `stage`."""
    ramp = min(1.0, (epoch + 1) / stage.warmup) if stage.warmup else 1.0
    return stage.learning_rate * ramp * stage.decay.factor ** (epoch // stage.decay.every)


@dataclass(frozen=True)
class AdamMoments:
    """The running `mean` and mean `square` of the gradient, and the step `count`.

    The field names are keys of the checkpoint format.
    """

    mean: Tensor
    square: Tensor
    count: Tensor


class FirstOrderOptimizer(Optimizer):
    """Adam, with betas 0.9 and 0.999 and eps 1e-8, or gradient descent, as `task` says.

    `parameters` is updated in place. `saved` is a `state_dict()`, or a checkpoint's Adam moments.
    """

    _supports_cuda_graph = True

    def __init__(self, task: Task, parameters: Tensor, saved: Mapping[str, Any]) -> None:
        super().__init__(task, parameters)
        self._moments = None
        if task.config.stage.optimizer == "adam":
            self._moments = AdamMoments(
                saved.get("mean", torch.zeros_like(parameters)).to(parameters),
                saved.get("square", torch.zeros_like(parameters)).to(parameters),
                saved.get("count", torch.zeros(())).to(parameters.device),
            )
        # Waves and series copy small tables from the host, which no graph records.
        model = task.network
        is_plain_mlp = isinstance(model, CompositeModel) and model.is_plain_mlp
        uses_graph = self._supports_cuda_graph and parameters.is_cuda and is_plain_mlp
        self._graph_rate = parameters.new_zeros((), dtype=torch.float32) if uses_graph else None
        self._quadrature = (
            AdaptiveGaussQuadrature(task) if AdaptiveGaussQuadrature.is_applicable(task) else None
        )
        self.node_count: int | None = saved.get("nodes")
        if self._quadrature and "nodes" not in saved:
            self.node_count = self._quadrature.select_node_count(parameters, INITIAL_NODE_COUNT)
        self._build_objective()

    def state_dict(self) -> dict[str, Any]:
        """Return Adam's moments, and under `nodes` the size of the grid's Gauss rule."""
        moments = vars(self._moments) if self._moments else {}
        return moments | ({"nodes": self.node_count} if self._quadrature else {})

    def get_learning_rate(self, epoch: int) -> float:
        """Return the rate of update number `epoch`."""
        return compute_learning_rate(self.task.config.stage, epoch)

    def step(self, epoch: int) -> TerminationReason | None:
        """Apply update number `epoch`."""
        if self._quadrature and self._objective.node_count and self._quadrature.is_check_due(epoch):
            self.node_count = self._quadrature.select_node_count(
                self.parameters, self._objective.node_count
            )
            if self.node_count != self._objective.node_count:
                logger.info("Grid nodes per long axis: %s", self.node_count or "all")
                self._build_objective()
        self._objective.begin_epoch(epoch)
        if self._graph_rate is None:
            self._update_parameters(self.get_learning_rate(epoch))
        else:
            self._graph_rate.fill_(self.get_learning_rate(epoch))
            self._graph.replay()
        return None

    def _build_objective(self) -> None:
        self._objective = Objective(self.task, self.node_count, self.task.config.stage.epochs)
        if self._graph_rate is not None:
            self._record_graph()

    def _record_graph(self) -> None:
        tensors = [self.parameters, *(vars(self._moments).values() if self._moments else ())]
        backups = [tensor.clone() for tensor in tensors]
        # Libraries initialize themselves on first use, which must not be recorded.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_GRAPH_WARMUP_STEPS):
                self._update_parameters(self._graph_rate)
        torch.cuda.current_stream().wait_stream(stream)
        self._graph = torch.cuda.CUDAGraph()
        if torch.__version__ < "2.14":  # later versions register a generator on first use
            self._graph.register_generator_state(self._objective.generator)
        with torch.cuda.graph(self._graph, stream=stream):
            self._update_parameters(self._graph_rate)
        for tensor, backup in zip(tensors, backups, strict=True):
            tensor.copy_(backup)

    def _update_parameters(self, learning_rate: Any) -> None:
        self._objective.resample_points()
        gradient, moments = self._objective.compute_gradient(self.parameters), self._moments
        if moments is None:
            self.parameters -= learning_rate * gradient
            return
        counts = [moments.count]
        tensors: Any = [self.parameters], [gradient], [moments.mean], [moments.square], [], counts
        if self.task.compile:
            # The same kernel without its wrapper. Only compiled runs use torch's private names.
            counts[0] += 1
            torch._fused_adam_(*tensors, lr=learning_rate, **_ADAM_OPTIONS)
        else:
            options: dict[str, Any] = {"fused": True, "lr": learning_rate, **_ADAM_OPTIONS}
            adam(*tensors, **options)
