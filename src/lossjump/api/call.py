"""The steps that `solve` and `switch` share: validate the arguments, train, build the result."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from lossjump.api.problem import Problem
from lossjump.api.result import Result
from lossjump.core.config_validation import check_training_config
from lossjump.core.defaults import PRIMARY_BRANCH, SolverDefaults, require_data
from lossjump.core.drivers.callables.guarded_soap import LEARNING_RATE, STEP_COUNT
from lossjump.core.drivers.diagnostics import compute_diagnostics
from lossjump.core.drivers.loop import TrainingLoop, TrainingState, build_checkpoint
from lossjump.core.drivers.module_monitor import Predictor
from lossjump.core.inference.verdict import build_verdict
from lossjump.core.observations import Dataset
from lossjump.core.pde.structure import needs_data
from lossjump.core.schema import (
    NonNegativeInt,
    PositiveInt,
    Settings,
    merge_mappings,
    validate_settings,
)
from lossjump.core.settings import Device, SampleSettings, Stage, TrainingConfig
from lossjump.core.task import Task
from lossjump.core.unused_settings import CallScope, find_unused_settings
from lossjump.errors import InputError, LossjumpError
from lossjump.io.build import build_problem
from lossjump.io.check import check_problem
from lossjump.io.checkpoints import create_alternative_models
from lossjump.io.datafiles.source import DataSource
from lossjump.io.dataset import load_dataset
from lossjump.io.problem_file import ExperimentSpec, ProblemFile
from lossjump.io.saving import compute_problem_key
from lossjump.messages import describe_termination
from lossjump.progress import TimeEstimator, track_epochs

# Warnings skip the stack frames in these directories, so that they name the caller's line.
_INTERNAL_PATH_PREFIXES = (
    str(Path(__file__).parents[1]) + os.sep,
    str(Path(np.__file__).parent) + os.sep,
)


_GAUSS_NEWTON_KEYS = {"optimizer", "tolerance", "without"}
_DECAY_FACTOR, _DECAY_COUNT = 0.86, 20  # guarded SOAP's rate ends at a twentieth of its first value

type StepCallback = Callable[[int, nn.Module], Any]


class _CallOptions(Settings):
    seed: NonNegativeInt
    device: Device
    steps: PositiveInt | None


def check_arguments(seed: int, device: str, steps: int | None, callback: Any = None) -> None:
    """Raise InputError unless `seed`, `device`, `steps` and `callback` are valid for `solve`."""
    arguments = {"seed": seed, "device": str(device), "steps": steps}
    validate_settings(_CallOptions, arguments, "arguments")
    if callback is not None and not callable(callback):
        raise InputError(f"callback = {callback!r}: expected a function of (step, model)")


class TrainingCall:
    """One call of `solve` or `switch`, with its settings validated and its data loaded.

    Args:
        problem: As in `solve`, and so are `data`, `seed`, `device`, `steps` and `progress`.
        has_module: Whether the caller supplies a pretrained module. The solution is then sampled
            as data only if the problem sets `samples`.
        trains_primary_branch: Whether to refuse the settings that have no effect on that branch.

    Attributes:
        pde: The problem in the user's units.
        data: The loaded or sampled data.
        defaults: The solver's settings, with the problem's overrides and `steps` applied.
        device: "cpu" or "cuda".

    Raises:
        InputError: An argument is invalid, or a setting would have no effect.
    """

    def __init__(
        self,
        problem: Problem,
        data: Any,
        seed: int,
        device: str,
        steps: int | None,
        progress: bool,
        *,
        has_module: bool,
        trains_primary_branch: bool = True,
    ) -> None:
        if not isinstance(problem, Problem):
            raise InputError(
                "expected a lossjump.Problem; Problem.load(path) reads one from a file. "
                "`switch` and `measure_jump` also take a CallableProblem."
            )
        self.device = _select_device(str(device))
        self._seed, self._shows_progress = seed, progress
        file = _replace_data_source(problem._file, data)
        # The time options of the data apply to the input tables too.
        pde = problem._pde if data is None else build_problem(file)
        self.pde, self._source = pde, str(file.path)
        if has_module and pde.observed_definitions:
            raise InputError(
                f"{file.path}: the data observe the definition {pde.observed_definitions[0]}, "
                "which is not an output of the module. Use `solve`, or leave that column out."
            )
        step_limit = {} if steps is None else {"branches": {PRIMARY_BRANCH: {"epochs": steps}}}
        overrides = merge_mappings(problem._overrides, step_limit)
        self.defaults = SolverDefaults.from_overrides(overrides, self._source)
        self._primary_overrides = overrides.get("branches", {}).get(PRIMARY_BRANCH, {})
        can_sample = not has_module or "samples" in problem._overrides
        samples = self.defaults.samples if can_sample else SampleSettings(rows=0)
        for warning in check_problem(file, pde).warnings:
            warnings.warn(warning, skip_file_prefixes=_INTERNAL_PATH_PREFIXES)
        is_sampled = bool(not file.spec.has_data and pde.has_solution and samples.rows)
        has_data = is_sampled or file.spec.has_data
        if not has_data:
            require_data(pde, self._source)
        if has_module and pde.unknowns and not has_data:
            raise InputError(
                f"{self._source}: data is missing. `solve` determines {', '.join(pde.unknowns)} "
                "from the conditions alone, but it trains no module of yours."
            )

        config = self.build_primary_config(is_pretrained=has_data or has_module)
        scope = CallScope(self.defaults, config.stage, has_module, has_data, is_sampled)
        if trains_primary_branch:
            _check_unused_settings(problem, scope)
        if scope.pretrains:
            pretraining_config = self.defaults.build_pretraining_config(seed)
            check_training_config(pretraining_config, pde, f"{self._source}: pretrain")
        location = f"{self._source}: branches.{PRIMARY_BRANCH}"
        check_training_config(config, pde, location)
        if config.stage.loss == "data" and not has_data:
            raise InputError(f"{location}: loss = 'data': there are no data")
        self.data: Dataset = load_dataset(file, pde, config, samples)

    def build_primary_config(self, is_pretrained: bool) -> TrainingConfig:
        """Return the primary branch's config, for a network that `is_pretrained` or is new."""
        return self.defaults.build_primary_config(self._seed, is_pretrained, self._source)

    def select_first_order_config(self, config: TrainingConfig) -> TrainingConfig:
        """Return `config` with guarded SOAP, unless the user's settings imply its optimizer."""
        overrides = self._primary_overrides
        if _GAUSS_NEWTON_KEYS & overrides.keys():
            return config
        data_weight = {"weights": {"data": 1}} if needs_data(self.pde) else {}
        values = merge_mappings(self.defaults.switch.model_dump(), data_weight, overrides)
        epochs = overrides.get("epochs", STEP_COUNT)
        decay = {"factor": _DECAY_FACTOR, "every": max(1, epochs // _DECAY_COUNT)}
        values |= {"optimizer": "guarded_soap", "epochs": epochs}
        values |= {"learning_rate": LEARNING_RATE, "decay": decay}
        return config.model_copy(update={"stage": validate_settings(Stage, values, self._source)})

    def run_stage(
        self,
        name: str,
        task: Task,
        state: TrainingState,
        on_step: Callable[[TrainingLoop], Any] | None = None,
    ) -> TrainingLoop:
        """Train `task` from `state`, which is updated in place, and return the finished loop.

        `name` labels the stage in the progress display and in error messages. `on_step` is called
        with the loop after each step.

        Raises:
            LossjumpError: The training diverged.
        """
        with torch.no_grad():
            training, stage = TrainingLoop(task, state), task.config.stage
            epochs: Iterable[int] = training
            if self._shows_progress:
                column = "data_loss" if stage.loss == "data" else "model_loss"
                may_stop_early = not stage.is_first_order or bool(stage.patience)
                estimator = TimeEstimator(stage.epochs, is_upper_bound=may_stop_early)
                epochs = track_epochs(
                    training,
                    name,
                    estimator,
                    lambda: f"{column} {state.history.rows[-1][column]:.2e}",
                )
            for _ in epochs:
                if on_step:
                    with torch.enable_grad():
                        on_step(training)
            if training.has_diverged:
                raise LossjumpError(f"{name} stopped: {describe_termination(training)}.")
            if training.is_assessable:
                state.findings = compute_diagnostics(training.optimizer, state.done)
        return training

    def build_result(
        self,
        training: TrainingLoop,
        model: nn.Module,
        final_predictor: Predictor,
        initial_predictor: Predictor | None,
        checkpoint: dict[str, Any] | None,
    ) -> Result:
        """Return the result of the call, with its verdict.

        Args:
            training: The finished loop of the last stage.
            model: The trained module.
            final_predictor: `model` as a function of NumPy arrays.
            initial_predictor: The network before the switch, or None without pretraining.
            checkpoint: What `Result.save` writes, or None for a user's module.
        """
        pde = training.task.original_problem
        history = pd.DataFrame(training.state.history.rows).astype({"epoch": int})
        verdict = build_verdict(
            pde,
            self.data,
            final_predictor,
            training.state.findings,
            initial_predictor,
            history["error"].tolist(),
        )
        alternatives = create_alternative_models(build_checkpoint(training.task, training.state))
        return Result(model, history, verdict, alternatives, checkpoint, compute_problem_key(pde))


def _select_device(device: str) -> str:
    """Return "cuda" if `device` allows a GPU and one is available, and otherwise "cpu"."""
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError(f"device = 'cuda': torch {torch.__version__} finds no GPU to use")
    return "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"


def _check_unused_settings(problem: Problem, scope: CallScope) -> None:
    """Reject a setting without effect in `scope`. Only warn if a file sets it for other runs."""
    source, ignored_settings = problem._file.path, []
    for setting in find_unused_settings(problem._overrides, scope):
        section = setting.key.partition(".")[0]
        if section not in problem._file_keys:
            raise InputError(f"{source}: {setting}.")
        if not setting.is_for_other_runs:
            raise InputError(
                f"{source}: {setting}. Problem.load(path, {section}=None) leaves out the file's "
                f"`{section}`."
            )
        ignored_settings.append(str(setting))
    if ignored_settings:
        heading = f"{source}: these settings are for other runs than this call."
        message = "\n  ".join([heading, *ignored_settings])
        warnings.warn(message, skip_file_prefixes=_INTERNAL_PATH_PREFIXES)


def _replace_data_source(file: ProblemFile, data: Any) -> ProblemFile:
    """Return `file` with `data` as its data. With experiments, `data` maps names to their data."""
    if data is None:
        return file
    if not (experiments := file.spec.experiments):
        return file.model_copy(update={"spec": _with_data(file.spec, data)})
    if not (isinstance(data, Mapping) and data.keys() <= experiments.keys()):
        raise InputError(
            "arguments: data: expected a dict from the names of experiments "
            f"({', '.join(experiments)}) to their data"
        )
    changed = {name: _with_data(experiments[name], part, name) for name, part in data.items()}
    spec = file.spec.model_copy(update={"experiments": experiments | changed})
    return file.model_copy(update={"spec": spec})


def _with_data[Spec: ExperimentSpec](spec: Spec, data: Any, *key_path: str) -> Spec:
    """Return `spec` with `data`. It keeps its reading options unless `data` has any.

    `key_path` locates `data` within the argument of that name, for error messages.
    """
    if isinstance(data, str | os.PathLike):
        data = Path(data).absolute()
    source = validate_settings(DataSource, data, "arguments", "data", *key_path)
    if spec.data and not source.model_fields_set - {"file", "table"}:
        source = spec.data.model_copy(update={"file": source.file, "table": source.table})
    return spec.model_copy(update={"data": source})
