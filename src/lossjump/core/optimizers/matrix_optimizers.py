"""SOAP and Muon, which precondition each layer's matrix and so need views of the flat vector."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lossjump.core.models.model import Model
from lossjump.core.optimizers.first_order import FirstOrderOptimizer
from lossjump.core.optimizers.soap import create_soap
from lossjump.core.task import Task
from lossjump.errors import InputError

_STATE_KEY = "torch_optimizer"  # a key of the checkpoint format


def split_into_views(model: Model, parameters: Tensor) -> list[Tensor]:
    """Return views of the flat `parameters`: each tensor of `model`, then any fitted constants."""
    shapes = [*model.parameter_shapes, (len(parameters) - model.size,)]
    segments = parameters.split([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(segments, shapes, strict=True) if len(part)]


def set_gradients(views: Sequence[Tensor], gradient: Tensor) -> None:
    """Set the `grad` of `views`, from `split_into_views`, to their parts of the flat `gradient`."""
    for view, segment in zip(views, gradient.split([view.numel() for view in views]), strict=True):
        view.grad = segment.view_as(view)


def create_torch_optimizer(
    name: str, tensors: Sequence[Tensor], learning_rate: float
) -> torch.optim.Optimizer:
    """Return the optimizer `name`, "soap" or "muon", of `tensors`, without weight decay.

    `tensors` are in the order of the layers, and `learning_rate` is the initial rate of them all.
    SOAP's first `step` only initializes its preconditioner.
    """
    if name == "muon":
        return MuonWithAdam(tensors, learning_rate)
    return create_soap(tensors, learning_rate)


class _Float32Products(TorchFunctionMode):
    """Computes a CPU's bfloat16 matrix products in float32, and rounds them to bfloat16.

    Muon orthogonalizes in bfloat16, which most CPUs emulate many times more slowly than float32.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = func in (Tensor.matmul, torch.addmm)
        if is_product and args[0].is_cpu and args[0].dtype == torch.bfloat16:
            return func(*(matrix.float() for matrix in args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


class MuonWithAdam(torch.optim.Optimizer):
    """Muon on the matrices in `tensors` other than the first and the last, and Adam on the rest.

    Muon's updates are scaled to the root mean square of Adam's, so `learning_rate` suits both.

    Raises:
        InputError: `tensors` has fewer than three matrices.
    """

    def __init__(self, tensors: Sequence[Tensor], learning_rate: float) -> None:
        matrices = [tensor for tensor in tensors if tensor.ndim == 2]
        if not (hidden := matrices[1:-1]):
            raise InputError(
                "optimizer = 'muon': it updates the matrices between hidden layers, so the model "
                f"needs at least 3 weight matrices, and it has {len(matrices)}. Use adam or soap."
            )
        others = [tensor for tensor in tensors if not any(tensor is matrix for matrix in hidden)]
        self._optimizers = (
            torch.optim.Muon(
                hidden, lr=learning_rate, weight_decay=0.0, adjust_lr_fn="match_rms_adamw"
            ),
            torch.optim.Adam(others, lr=learning_rate),
        )
        groups = [optimizer.param_groups[0] for optimizer in self._optimizers]
        super().__init__(groups, {"lr": learning_rate})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply both updates, after calling `closure` if there is one, and return its result."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for optimizer, group in zip(self._optimizers, self.param_groups, strict=True):
            # `load_state_dict` replaces the groups and the state, so they are passed at each step.
            optimizer.param_groups, optimizer.state = [group], self.state
        muon, adam = self._optimizers
        with _Float32Products():
            muon.step()
        adam.step()
        return loss


class MatrixOptimizer(FirstOrderOptimizer):
    """SOAP or Muon, as `task` says, with the objective and the schedule of the base class.

    `parameters` is updated in place. `saved` is a `state_dict()`, or a checkpoint's part of one.
    """

    _supports_cuda_graph = False  # both libraries take the rate and the step count from the host

    def __init__(self, task: Task, parameters: Tensor, saved: Mapping[str, Any]) -> None:
        super().__init__(task, parameters, saved)
        stage = task.config.stage
        self._views = split_into_views(task.network, parameters)
        self._optimizer = create_torch_optimizer(stage.optimizer, self._views, stage.learning_rate)
        if _STATE_KEY in saved:
            self._optimizer.load_state_dict(saved[_STATE_KEY])

    def state_dict(self) -> dict[str, Any]:
        """Return the base class's state and that of the torch optimizer."""
        return super().state_dict() | {_STATE_KEY: self._optimizer.state_dict()}

    def _update_parameters(self, learning_rate: Any) -> None:
        self._objective.resample_points()
        set_gradients(self._views, self._objective.compute_gradient(self.parameters))
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        if self.task.config.stage.optimizer == "soap" and not self._optimizer.state:
            self._optimizer.step()  # initializes the preconditioner, and updates nothing
        self._optimizer.step()
