"""Levenberg-Marquardt on the data alone: the pretraining."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lossjump.core.drivers.least_squares import LeastSquaresSolver
from lossjump.core.linalg.matching_pursuit import select_wave_vectors
from lossjump.core.optimizers.levenberg_marquardt import LinearizedProblem, LMStep
from lossjump.core.residuals.observations import Observations
from lossjump.core.residuals.system import ResidualSystem, StepBatches
from lossjump.core.serialization import restore_state, serialize_state
from lossjump.core.task import Task
from lossjump.core.termination import TerminationReason

VALIDATION_SIZE_RATIO = 3  # rows of the validation batch for each of the training batch
# A wave that changes faster could vanish at all rows and still be large between them.
ROWS_PER_UNIT_RATE = 3


class DataFitSolver(LeastSquaresSolver):
    """Fits the training rows of `task`. The arguments are those of `LeastSquaresSolver`."""

    def __init__(self, task: Task, parameters: Tensor, saved: Mapping[str, Any]) -> None:
        super().__init__(task, parameters, saved)
        enrichment = self.enrichment
        enrichment.state = restore_state(enrichment.state, saved.get("enrichment"), parameters)
        self._set_task(task)

    def state_dict(self) -> dict[str, Any]:
        """Return the state of each component by its name."""
        return super().state_dict() | {"enrichment": serialize_state(self.enrichment.state)}

    def linearize(self, epoch: int, max_bytes: float = math.inf) -> LinearizedProblem:
        """Return the problem of step number `epoch`, which may take `max_bytes` of memory."""
        observations, generator = self._observations, self._create_generator(epoch)
        size = math.ceil(self.task.config.stage.points.data / self._observed_field_count)
        samples = [
            observations.sample_rows(n * size, generator) for n in (1, VALIDATION_SIZE_RATIO)
        ]
        training, validation = (
            ResidualSystem(sample.apply_robust_weights(self.parameters)[0]) for sample in samples
        )
        batches = StepBatches(training, validation, validation.compute_objective(self.parameters))
        return LinearizedProblem(batches, self.parameters, max_bytes=max_bytes)

    def _run_controllers(self, epoch: int, step: LMStep) -> None:
        if step.problem.loss < self.task.config.stage.tolerance**2:
            self.state.termination = TerminationReason.DATA_FITTED.value
        elif vectors := self.enrichment.select_waves(step):
            self._add_waves(vectors)

    def _search_waves(self, step: LMStep) -> list[Tensor]:
        points = self._observations.residuals.points
        distinct_counts = points.new_tensor([len(axis.unique()) for axis in points])
        rows_per_axis = distinct_counts.clamp(max=points.shape[1] ** (1 / len(points)))
        limits = torch.stack([rows_per_axis, distinct_counts * math.pi]) / ROWS_PER_UNIT_RATE
        systems = step.problem.training, step.problem.validation
        model, damping = self._get_wave_model(), step.next_damping
        return select_wave_vectors(model, *systems, self.parameters, damping, limits)

    def _set_task(self, task: Task) -> None:
        self.task, self._observations = task, Observations.from_rows(task, task.data.training)
        self._observed_field_count = int(self._observations.residuals.scale.any(1).sum())
