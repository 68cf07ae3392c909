"""The objective of a step on the equations: residuals at new points, and the two penalties."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lossjump.core.residuals.adaptive_sampling import AdaptiveCollocationSampler
from lossjump.core.residuals.objective_settings import ObjectiveSettings
from lossjump.core.residuals.regularization import ProximalRegularizer, RegularizerState
from lossjump.core.residuals.system import ResidualSystem, StepBatches
from lossjump.core.task import Task

PENALTY_POINT_FRACTION = 0.25  # of a step's interior points


@dataclass
class SamplerState:
    """The candidate collocation points of the last steps, newest first."""

    candidates: tuple[Tensor, ...] = ()


class PDEObjective:
    """Samples the residual systems of `task` that `settings` define.

    `regularizer_state` and `sampler_state` are updated in place.
    """

    def __init__(
        self,
        task: Task,
        settings: ObjectiveSettings,
        regularizer_state: RegularizerState,
        sampler_state: SamplerState,
    ) -> None:
        self._task, self.settings, self.sampler_state = task, settings, sampler_state
        self.regularizer = ProximalRegularizer(task, regularizer_state)
        self.sampler = AdaptiveCollocationSampler(task, settings.sample_factor)
        self._new_candidates = sampler_state.candidates

    def set_task(self, task: Task) -> None:
        """Evaluate the model of `task` from now on; its problem must be the same."""
        self._task = task
        self.sampler.resize(task, self.settings.sample_factor)
        self.regularizer = ProximalRegularizer(task, self.regularizer.state)

    def apply_settings(self, settings: ObjectiveSettings) -> None:
        """Sample by `settings` from now on."""
        if settings.sample_factor != self.settings.sample_factor:
            self.sampler.resize(self._task, settings.sample_factor)
        self.settings = settings

    def sample_batches(self, parameters: Tensor, generator: torch.Generator) -> StepBatches:
        """Return systems at new points from `generator`, adapted to the model at `parameters`."""
        sampler, previous = self.sampler, list(self.sampler_state.candidates)
        candidates, batches = sampler.update_candidates(parameters, generator, previous)
        self._new_candidates = tuple(batches)
        losses = sampler.sample_residuals(
            candidates, generator, (False, True), self.settings.feature_batches
        )
        validation_loss = losses[1](parameters).square().sum()
        self.settings = self.regularizer.update_weights(parameters, validation_loss, self.settings)
        size = math.ceil(PENALTY_POINT_FRACTION * sampler.size)
        penalties = self.regularizer.sample_penalties(
            parameters, candidates, (size, 2 * size), generator
        )
        training, validation = map(ResidualSystem, losses, penalties)
        return StepBatches(training, validation, validation_loss)

    def keep_candidates(self) -> None:
        """Add the last sample's candidates to the state. Only a sample that gave a step does so."""
        self.sampler_state.candidates = self._new_candidates
