"""The spline solver as an optimizer of the training loop, which saves and resumes it."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossjump.core.error_profile import ErrorProfile
from lossjump.core.models.spline_model import convert_solution
from lossjump.core.optimizers.optimizer import Optimizer
from lossjump.core.splines.basis import SplineAxis
from lossjump.core.splines.levels import LevelSequence, LevelState
from lossjump.core.splines.marching import MarchingState
from lossjump.core.splines.window import Window
from lossjump.core.task import Task
from lossjump.core.termination import TerminationReason

STEP_WORK = 4.0  # a step ends with the first window that takes its work over this

_STATE_CLASSES = {each.__name__: each for each in (LevelState, MarchingState, Window, SplineAxis)}
_CLASS_KEY = "class"


class SplineLevels(Optimizer):
    """Each step is a level of the spline solver on the problem of `task`, or a part of a long one.

    The model of `task`, with `parameters`, remains the result until two levels give an error
    estimate. `saved` is a `state_dict()`, or empty. Fitted constants keep their values.

    Attributes:
        levels: The solver, in the user's units.
    """

    def __init__(self, task: Task, parameters: Tensor, saved: Mapping[str, Any]) -> None:
        super().__init__(task, parameters)
        self._constants = parameters[task.network.size :]
        values = task.units.unknowns.denormalize(self._constants.cpu().numpy()).tolist()
        problem = task.original_problem
        problem = replace(problem, unknowns=dict(zip(problem.unknowns, values, strict=True)))
        state = _restore_value(saved["levels"]) if saved else LevelState()
        self.levels = LevelSequence(problem, task.units.fields, task.config.stage.tolerance, state)

    @property
    def window_count(self) -> int:
        """The number of windows in the model, or 0 while that is still the network."""
        state = self.levels.state
        return len(state.windows) if state.differences else 0

    @property
    def termination(self) -> TerminationReason | None:
        """Why no further step is needed, or None."""
        if not self.levels.state.is_finished:
            return None
        is_converged = self.levels.error <= self.task.config.stage.tolerance
        return TerminationReason.CONVERGED if is_converged else TerminationReason.RESOLUTION_LIMIT

    def step(self, epoch: int) -> TerminationReason | None:
        """Continue the level, or return the reason why there is none. `epoch` is not used."""
        if self.termination:
            return self.termination
        levels, state = self.levels, self.levels.state
        max_work, windows = levels.work + STEP_WORK, state.windows
        while levels.work < max_work and state.windows is windows and not state.is_finished:
            levels.advance()
        if self.window_count and state.windows is not windows:
            self.task, self.parameters = self.convert_windows(state.windows)
        return None

    def convert_windows(self, windows: tuple[Window, ...]) -> tuple[Task, Tensor]:
        """Return the task whose model is `windows`, and its parameters."""
        model, weights = convert_solution(windows, self.task.units)
        parameters = torch.cat([weights.to(self._constants), self._constants])
        return replace(self.task, network=model), parameters

    def estimate_errors(self) -> ErrorProfile:
        """Return the errors of the model, from its difference to the level before."""
        return self.levels.estimate_errors()

    def state_dict(self) -> dict[str, Any]:
        """Return the levels' state as plain values and tensors."""
        return {"levels": _serialize_value(self.levels.state)}


def _serialize_value(value: Any) -> Any:
    if is_dataclass(value):
        entries = {item.name: _serialize_value(getattr(value, item.name)) for item in fields(value)}
        return entries | {_CLASS_KEY: type(value).__name__}
    if isinstance(value, list | tuple):
        return type(value)(map(_serialize_value, value))
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    return value.item() if isinstance(value, np.generic) else value


def _restore_value(value: Any) -> Any:
    if isinstance(value, dict):
        entries = {name: _restore_value(item) for name, item in value.items() if name != _CLASS_KEY}
        return _STATE_CLASSES[value[_CLASS_KEY]](**entries)
    if isinstance(value, list | tuple):
        return type(value)(map(_restore_value, value))
    return value.numpy() if isinstance(value, Tensor) else value
