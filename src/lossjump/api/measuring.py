"""The public `measure_jump` function, which runs the paper's experiment on a user's module."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from lossjump.analysis.gridding import MIN_LINE_POINTS, arrange_grid_outputs, arrange_point_outputs
from lossjump.analysis.report import JumpReport
from lossjump.api.call import check_arguments
from lossjump.api.callable_problem import CallableProblem, bind_module_copy, reject_data
from lossjump.api.errstate import with_default_errstate
from lossjump.api.problem import Problem
from lossjump.api.problem_functions import convert_to_callable
from lossjump.core.residuals.module_problem import ModuleProblem, check_loss
from lossjump.core.schema import PositiveFloat, PositiveInt, Settings, validate_settings
from lossjump.errors import InputError, LossjumpError
from lossjump.progress import TimeEstimator, track_epochs

type OptimizerFactory = Callable[..., torch.optim.Optimizer]

DEFAULT_LEARNING_RATE = 1e-3
SNAPSHOT_COUNT = (
    30  # logarithmically spaced epochs with a spectrum, besides the switch and the peak
)


class _Options(Settings):
    learning_rate: PositiveFloat | None
    steps: PositiveInt


@with_default_errstate
def measure_jump(
    module: nn.Module,
    problem: Problem | CallableProblem,
    data: Any = None,
    *,
    learning_rate: float | None = None,
    steps: int = 500,
    optimizer: OptimizerFactory | None = None,
    seed: int = 0,
    progress: bool = True,
) -> JumpReport:
    """Train copies of `module` with no guard, and report what that does to its error.

    One copy switches to the physics loss. The control keeps the data loss, if there is one.

    Args:
        module: A module that was fitted to data. It is not modified.
        problem: Its equations, or the functions that compute their residuals.
        data: For a `Problem`, as in `solve`.
        learning_rate: The rate of both runs. The default is that of `optimizer`, or 1e-3 for Adam.
        steps: The number of steps in each run.
        optimizer: Maps the parameters to a torch optimizer, as `torch.optim.RMSprop` does. The
            default is Adam.
        seed: The seed of all sampling.
        progress: Whether to show progress on standard error.

    Raises:
        InputError: An argument is invalid.
        LossjumpError: A loss became NaN or infinite.
    """
    check_arguments(seed, "auto", None)
    validate_settings(_Options, {"learning_rate": learning_rate, "steps": steps}, "arguments")
    if isinstance(problem, CallableProblem):
        reject_data(data)
    else:
        problem = convert_to_callable(module, problem, data, seed)
    create_optimizer = partial(_create_optimizer, optimizer, learning_rate)
    data_loss = problem.data_loss
    with (
        bind_module_copy(problem, module, seed) as plain,
        bind_module_copy(problem, module, seed) as control,
    ):
        if data_loss:
            check_loss(data_loss(control.module), control.parameters, "data_loss")

        def compute_control_loss(stream: str, step: int) -> Tensor:
            assert data_loss
            control.seed_generators(stream, step)
            return data_loss(control.module)

        metric = "drift" if plain.target is None else "error"
        run = _PlainRun(plain, plain.compute_loss, _arrange_outputs(plain))
        run.train("switch", create_optimizer(plain.parameters), steps, progress)
        columns = {"epoch": range(steps + 1), metric: run.errors, "model_loss": run.losses}
        if data_loss:
            control_run = _PlainRun(control, compute_control_loss, None)
            control_run.train("control", create_optimizer(control.parameters), steps, progress)
            columns[f"control_{metric}"] = control_run.errors
    reference_mse = plain.validation_mse if plain.target is None else run.errors[0]
    return JumpReport.from_history(pd.DataFrame(columns), metric, reference_mse, run.snapshots)


class _PlainRun:
    """Trains the module of `problem` on `compute_loss`, which takes a random stream's key.

    Attributes:
        errors: The mean square distance from the target, or else from the first outputs, by epoch.
        losses: The loss by epoch.
        snapshots: That distance at `line_indices`, for some epochs and for the peak.
    """

    def __init__(
        self,
        problem: ModuleProblem,
        compute_loss: Callable[[str, int], Tensor],
        line_indices: Tensor | None,
    ) -> None:
        self._problem, self._compute_loss, self._line_indices = problem, compute_loss, line_indices
        self.errors: list[float] = []
        self.losses: list[float] = []
        self.snapshots: dict[int, np.ndarray] = {}

    def train(
        self, name: str, optimizer: torch.optim.Optimizer, steps: int, progress: bool
    ) -> None:
        """Take `steps` steps of `optimizer`. With `progress`, show them as the task `name`."""
        epochs: Iterable[int] = self._iter_epochs(name, optimizer, steps)
        if progress:
            estimator = TimeEstimator(steps, is_upper_bound=False)
            epochs = track_epochs(epochs, name, estimator, lambda: f"loss {self.losses[-1]:.2e}")
        for _ in epochs:
            pass

    def _iter_epochs(
        self, name: str, optimizer: torch.optim.Optimizer, steps: int
    ) -> Iterator[int]:
        problem = self._problem
        reference = problem.initial_outputs if problem.target is None else problem.target
        snapshot_epochs = {0, *np.geomspace(1, steps, SNAPSHOT_COUNT).round().astype(int)}
        peak_epoch = 0
        for epoch in range(steps + 1):
            differences = problem.compute_outputs() - reference
            self.errors.append(float(differences.square().mean()))
            if self.errors[-1] > self.errors[peak_epoch]:
                if peak_epoch not in snapshot_epochs:
                    self.snapshots.pop(peak_epoch, None)
                peak_epoch = epoch
            if self._line_indices is not None and epoch in (peak_epoch, *snapshot_epochs):
                self.snapshots[epoch] = differences.take(self._line_indices).cpu().double().numpy()
            losses: list[float] = []
            closure = partial(self._compute_gradient, optimizer, epoch, losses)
            if epoch < steps:
                optimizer.step(closure)
            else:
                closure()
            self.losses.append(losses[0])
            if not math.isfinite(self.losses[-1] + self.errors[-1]):
                raise LossjumpError(
                    f"The {name} run's loss or outputs are NaN or infinite after {epoch} steps. "
                    "Lower the learning rate, or look for a root, logarithm or division that "
                    "leaves its domain. Your model is unchanged."
                )
            if epoch < steps:
                yield epoch + 1

    @torch.enable_grad()
    def _compute_gradient(
        self, optimizer: torch.optim.Optimizer, epoch: int, losses: list[float]
    ) -> Any:
        """Be the closure of `optimizer` at `epoch`, and append each loss to `losses`."""
        optimizer.zero_grad()
        loss = self._compute_loss("training", epoch)
        loss.backward(inputs=self._problem.parameters)
        losses.append(float(loss.detach()))
        return loss.detach()


def _create_optimizer(
    factory: OptimizerFactory | None, learning_rate: float | None, parameters: list[Any]
) -> torch.optim.Optimizer:
    """Return the optimizer of `parameters` from `factory`, at `learning_rate` if that is set."""
    factory = factory or partial(torch.optim.Adam, lr=DEFAULT_LEARNING_RATE)
    optimizer = factory(parameters) if callable(factory) else None
    has_parameters = isinstance(optimizer, torch.optim.Optimizer) and {
        id(parameter) for group in optimizer.param_groups for parameter in group["params"]
    } <= set(map(id, parameters))
    if optimizer is None or not has_parameters:
        raise InputError(
            "optimizer: expected a function from the parameters to a torch optimizer of them, "
            "such as lambda parameters: torch.optim.SGD(parameters, lr=1e-4)"
        )
    if learning_rate is not None:
        for group in optimizer.param_groups:
            group["lr"] = learning_rate
    return optimizer


def _arrange_outputs(problem: ModuleProblem) -> Tensor | None:
    """Return the indices of the outputs of `problem` along lines, (points, slices), if any.

    Outputs with a long axis after the first are an operator's, on a grid. Others are one row for
    each point, whose coordinates are the tensors that `predict` passes to the module.
    """
    outputs = problem.initial_outputs
    indices = arrange_grid_outputs(tuple(outputs.shape))
    if indices is None and outputs.ndim and len(outputs) >= MIN_LINE_POINTS:
        calls = []
        with problem.module.register_forward_pre_hook(
            lambda _, args, kwargs: calls.append([*args, *kwargs.values()]), with_kwargs=True
        ):
            problem.call_predict()
        inputs = [each for call in calls[:1] for each in call if torch.is_tensor(each)]
        columns = [
            each.reshape(len(each), -1) for each in inputs if each.shape[:1] == (len(outputs),)
        ]
        if columns:
            points = np.hstack([column.detach().cpu().double().numpy() for column in columns])
            indices = arrange_point_outputs(points, outputs[0].numel())
    return None if indices is None else torch.as_tensor(indices, device=outputs.device)
