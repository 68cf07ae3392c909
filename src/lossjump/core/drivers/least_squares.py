"""What the two Levenberg-Marquardt solvers share: the step, its random stream, and new waves."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lossjump.core.control.basis_enrichment import BasisEnrichment
from lossjump.core.linalg.linearization import MAX_STEP_BYTES
from lossjump.core.models.model import SupportsWaves
from lossjump.core.optimizers.levenberg_marquardt import (
    LevenbergMarquardt,
    LevenbergMarquardtOptions,
    LevenbergMarquardtState,
    LinearizedProblem,
    LMStep,
)
from lossjump.core.optimizers.optimizer import Optimizer
from lossjump.core.random_streams import derive_stream_seed
from lossjump.core.serialization import restore_state, serialize_state
from lossjump.core.task import Task
from lossjump.core.termination import TerminationReason


@dataclass
class SolverState:
    """The losses since the objective last changed, and a `TerminationReason`'s value or ""."""

    losses: tuple[float, ...] = ()
    termination: str = ""


class LeastSquaresSolver(Optimizer):
    """Takes Levenberg-Marquardt steps on the model of `task`, from `parameters`.

    `saved` is a `state_dict()`, or empty. A subclass defines the objective, and the rules that act
    after each step.
    """

    def __init__(self, task: Task, parameters: Tensor, saved: Mapping[str, Any]) -> None:
        super().__init__(task, parameters)
        stage, options = task.config.stage, LevenbergMarquardtOptions()
        if "momentum" in stage.without:
            options = replace(options, momentum=0.0)
        if "geodesic" in stage.without:
            options = replace(options, use_geodesic_acceleration=False)
        step_state = restore_state(LevenbergMarquardtState(), saved.get("step"), parameters)
        self.method = LevenbergMarquardt(options, step_state)
        self.state = restore_state(SolverState(), saved.get("solver"), parameters)
        self.enrichment = BasisEnrichment(stage.tolerance, self._search_waves, self._get_capacity)

    @property
    def termination(self) -> TerminationReason | None:
        """Why no further step is needed, or None."""
        return TerminationReason(self.state.termination) if self.state.termination else None

    def state_dict(self) -> dict[str, Any]:
        """Return the state of each component by its name."""
        return {"step": serialize_state(self.method.state), "solver": serialize_state(self.state)}

    def step(self, epoch: int) -> TerminationReason | None:
        """Take step number `epoch`, or return the reason why there is none."""
        if self.termination:
            return self.termination
        # Only the first step can be refused for its memory. Later ones grow only within the limit.
        problem = self.linearize(epoch, math.inf if epoch else MAX_STEP_BYTES)
        if not math.isfinite(problem.objective):
            return TerminationReason.NON_FINITE_LOSS
        step = self.method.step(problem)
        self.parameters = step.parameters
        self.state.losses += (problem.loss,)
        self._run_controllers(epoch, step)
        return None

    def linearize(self, epoch: int, max_bytes: float = math.inf) -> LinearizedProblem:
        """Return the problem of step number `epoch`, which may take `max_bytes` of memory."""
        raise NotImplementedError

    def _run_controllers(self, epoch: int, step: LMStep) -> None:
        raise NotImplementedError

    def _search_waves(self, step: LMStep) -> list[Tensor]:
        raise NotImplementedError

    def _set_task(self, task: Task) -> None:
        raise NotImplementedError

    def _create_generator(self, epoch: int) -> torch.Generator:
        seed = derive_stream_seed(self.task.config.seed, "gauss-newton", epoch)
        return torch.Generator(self.parameters.device).manual_seed(seed)

    def _get_wave_model(self) -> SupportsWaves:
        assert isinstance(self.task.network, SupportsWaves)
        return self.task.network

    def _get_capacity(self) -> int:
        model = self.task.network
        if not isinstance(model, SupportsWaves):
            return 0
        return self.task.config.network.waves - model.waves.count

    def _add_waves(self, vectors: list[Tensor]) -> None:
        model, self.parameters = self._get_wave_model().with_waves(self.parameters, vectors)
        self.method.state.previous_step = None
        self._set_task(replace(self.task, network=model))
