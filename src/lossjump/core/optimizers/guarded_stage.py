"""`GuardedOptimizer` around Adam or SOAP, as a stage of the training loop."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossjump.core.models.jets import VALUE_JETS
from lossjump.core.optimizers.first_order import FirstOrderOptimizer
from lossjump.core.optimizers.guard_failures import GuardError
from lossjump.core.optimizers.guarded import GuardedOptimizer
from lossjump.core.optimizers.matrix_optimizers import set_gradients, split_into_views
from lossjump.core.optimizers.soap import create_soap
from lossjump.core.random_streams import derive_stream_seed
from lossjump.core.residuals.observations import create_data_residuals
from lossjump.core.residuals.output_checks import compute_min_mse
from lossjump.core.residuals.regularization import MAX_MISFIT_ROWS, NO_DATA_MISFIT_LOSS_RATIO
from lossjump.core.residuals.system import DataResiduals
from lossjump.core.task import Task
from lossjump.core.termination import TerminationReason

PROTECTED_POINT_COUNT = 512
_STATE_KEY = "guarded_optimizer"  # a key of the state file's format


class _Fields(torch.autograd.Function):
    """The masked fields at the points of `rows`, differentiable in the `views` of `parameters`."""

    @staticmethod
    def forward(context: Any, rows: DataResiduals, parameters: Tensor, *views: Tensor) -> Tensor:
        outputs, context.tape = rows.evaluator.forward(parameters, rows.points)
        context.inputs = rows, parameters, [view.shape for view in views]
        return rows.scale * outputs[:, 0]

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        rows, parameters, shapes = context.inputs
        segments = rows.evaluator.compute_gradient(
            parameters, context.tape, (rows.scale * cotangent)[:, None]
        )
        constant_gradient = parameters.new_zeros(rows.constant_count)
        gradient = torch.cat([*(segment.flatten() for segment in segments), constant_gradient])
        parts = gradient.split([shape.numel() for shape in shapes])
        return None, None, *(part.view(shape) for part, shape in zip(parts, shapes, strict=True))


class GuardedStage(FirstOrderOptimizer):
    """Guarded Adam or SOAP, as `task` says, with the objective and the schedule of the base class.

    It protects the fields at the data's rows, where their error is known. `parameters` is updated
    in place, and `saved` is a `state_dict()`.
    """

    _supports_cuda_graph = False

    def __init__(self, task: Task, parameters: Tensor, saved: Mapping[str, Any]) -> None:
        super().__init__(task, parameters, saved)
        stage = task.config.stage
        views = split_into_views(task.network, parameters)
        self._views = [view.detach().requires_grad_() for view in views]
        rows, validation_mse = self._select_protected_rows()

        def predict() -> Tensor:
            return _Fields.apply(rows, parameters, *self._views)

        if stage.optimizer == "guarded_soap":
            inner = create_soap(self._views, stage.learning_rate)
        else:
            inner = torch.optim.Adam(self._views, stage.learning_rate, fused=True)
        validation_mse = max(validation_mse, compute_min_mse(predict()))
        self._optimizer = GuardedOptimizer(inner, predict, validation_mse)
        if _STATE_KEY in saved:
            self._optimizer.load_state_dict(saved[_STATE_KEY])

    def state_dict(self) -> dict[str, Any]:
        """Return the base class's state and that of the guarded optimizer."""
        return super().state_dict() | {_STATE_KEY: self._optimizer.state_dict()}

    def step(self, epoch: int) -> TerminationReason | None:
        """Apply update number `epoch`, or return the reason why the guard cannot."""
        try:
            return super().step(epoch)
        except GuardError as error:
            return error.reason

    def _update_parameters(self, learning_rate: Any) -> None:
        self._objective.resample_points()
        result = self._objective.compute_gradient(self.parameters, with_loss=True)
        set_gradients(self._views, result[:-1])
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step(loss=result[-1])

    def _select_protected_rows(self) -> tuple[DataResiduals, float]:
        """Return the rows whose fields are protected, and those fields' mean squared error."""
        task, data, template = self.task, self.task.data, self.task.tensor_template
        rng = np.random.default_rng(derive_stream_seed(task.config.seed, "protected points"))
        if data.training:
            misfits = (
                create_data_residuals(task, table.subsample_rows(MAX_MISFIT_ROWS))
                for table in filter(None, (data.training, data.validation))
            )
            mse = max(
                float((rows.scale * rows.compute_differences(self.parameters)).square().mean())
                for rows in misfits
            )
            indices = torch.as_tensor(rng.permutation(len(data.training))[:PROTECTED_POINT_COUNT])
            return create_data_residuals(task, data.training).select_points(indices), mse
        points = template.new_tensor(task.problem.sample_interior(PROTECTED_POINT_COUNT, rng).T)
        ones = template.new_ones(len(task.problem.fields), PROTECTED_POINT_COUNT)
        evaluator, constant_count = task.create_evaluator(VALUE_JETS), len(task.problem.unknowns)
        loss = float(self._objective.compute_gradient(self.parameters, with_loss=True)[-1])
        rows = DataResiduals(evaluator, points.contiguous(), ones, ones, constant_count)
        return rows, NO_DATA_MISFIT_LOSS_RATIO * min(abs(loss), 1.0)
