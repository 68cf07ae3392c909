"""The one training loop."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossjump.core.drivers.data_fit import DataFitSolver
from lossjump.core.drivers.history import History, is_logged, should_keep_prediction
from lossjump.core.drivers.linearization_monitor import LinearizationMonitor
from lossjump.core.drivers.monitor import MetricsMonitor
from lossjump.core.drivers.solver_selection import create_equation_solver
from lossjump.core.models.definitions import serialize_definitions
from lossjump.core.models.loading import load_model, serialize_model
from lossjump.core.optimizers.first_order import FirstOrderOptimizer
from lossjump.core.optimizers.guarded_stage import GuardedStage
from lossjump.core.optimizers.lbfgs import LBFGS
from lossjump.core.optimizers.matrix_optimizers import MatrixOptimizer
from lossjump.core.optimizers.optimizer import Optimizer
from lossjump.core.pde.formula import to_formula
from lossjump.core.settings import STATEFUL_OPTIMIZERS
from lossjump.core.task import Task
from lossjump.core.termination import TerminationReason
from lossjump.errors import LossjumpError

type OptimizerFactory = Callable[[Task, Tensor, Mapping[str, Any]], Optimizer]

# An error this many times both the first row's and the solution's mean square has diverged.
DIVERGENCE_RATIO = 1e12
# Early stopping waits until a new network's validation loss has fallen by this factor, because on
# oscillatory data it starts with a long plateau.
MIN_VALIDATION_REDUCTION = 2
# The entries of an optimizer's state that a branch with `restart: false` continues from.
_CHECKPOINT_OPTIMIZER_KEYS = ("mean", "square", "count", "torch_optimizer")


def _create_least_squares_solver(
    task: Task, parameters: Tensor, saved: Mapping[str, Any]
) -> Optimizer:
    create_solver = DataFitSolver if task.config.stage.loss == "data" else create_equation_solver
    return create_solver(task, parameters, saved)


OPTIMIZERS: dict[str, OptimizerFactory] = {
    "adam": FirstOrderOptimizer,
    "sgd": FirstOrderOptimizer,
    "soap": MatrixOptimizer,
    "muon": MatrixOptimizer,
    "guarded_adam": GuardedStage,
    "guarded_soap": GuardedStage,
    "lbfgs": LBFGS,
    "gauss_newton": _create_least_squares_solver,
    "guarded": _create_least_squares_solver,
}


@dataclass
class TrainingState:
    """All that a run needs to resume. The field names are keys of the state file's format.

    Attributes:
        weights: The parameter vector.
        start: The parent's epochs.
        done: This run's updates. Schedules and random streams follow from it.
        seconds: The time spent on them.
        optimizer: The optimizer's `state_dict()`.
        history: The logged rows.
        fallback: The weights of the last finite row or, with early stopping, the best one.
        fallback_row: That row's index.
        architecture: The model, if it has changed since the start.
        fallback_architecture: The model of `fallback`.
        findings: The diagnostics of a finished run, which the caller computes.
    """

    weights: Tensor
    start: int = 0
    done: int = 0
    seconds: float = 0.0
    optimizer: dict[str, Any] = field(default_factory=dict)
    history: History = field(default_factory=History)
    fallback: Tensor | None = None
    fallback_row: int = 0
    architecture: dict[str, Any] | None = None
    fallback_architecture: dict[str, Any] | None = None
    findings: dict[str, Any] = field(default_factory=dict)

    def to_payload(self) -> dict[str, Any]:
        """Return the fields as plain values and tensors."""
        return vars(self) | {"history": self.history.to_state()}

    @classmethod
    def from_payload(cls, payload: dict[str, Any]) -> "TrainingState":
        """Return the state whose `to_payload()` is `payload`."""
        return replace(cls(**payload), history=History.from_state(payload["history"]))


def create_initial_state(task: Task, parent: dict[str, Any] | None) -> TrainingState:
    """Return the initial state of `task`: a new network, or that of the checkpoint `parent`."""
    if parent is None:
        return TrainingState(task.initialize_weights())
    state = TrainingState(parent["weights"].clone(), start=parent["epoch"])
    if task.config.stage.optimizer in STATEFUL_OPTIMIZERS and not task.config.stage.restart:
        state.optimizer = copy.deepcopy(parent["optimizer"])
    return state


def _replace_model(task: Task, architecture: dict[str, Any] | None) -> Task:
    if architecture in (None, serialize_model(task.network)):
        return task
    return replace(task, network=load_model(architecture or {}))


class TrainingLoop:
    """Iterating trains `task` from `state`, and yields the number of updates so far.

    At each yield, `state` is consistent and may be saved. `create_optimizer` replaces the stage's
    entry in `OPTIMIZERS`.

    Attributes:
        termination: Why the run ended, or None while it has not.
        last_epoch: The epoch at which it ended, counted on from the parent's.
    """

    def __init__(
        self, task: Task, state: TrainingState, create_optimizer: OptimizerFactory | None = None
    ) -> None:
        self.task = task = _replace_model(task, state.architecture)
        self.state, stage = state, task.config.stage
        self.termination: TerminationReason | None = None
        self.last_epoch = state.start + state.done
        state.weights = state.weights.to(task.tensor_template)
        self._monitor = (LinearizationMonitor if stage.linearized else MetricsMonitor)(task)
        # With very few rows, none are set aside for validation.
        self._max_epochs_without_improvement = stage.patience if task.data.validation else None
        create_optimizer = create_optimizer or OPTIMIZERS[stage.optimizer]
        self.optimizer = create_optimizer(task, state.weights, state.optimizer)
        state.optimizer = self.optimizer.state_dict()
        truth_mean_square = np.nan_to_num(task.data.scoring.values**2).mean()
        self._typical_mean_square = max(task.units.fields.scale) ** 2 + truth_mean_square
        self._timer_start = time.perf_counter()

    @property
    def has_diverged(self) -> bool:
        """Whether the run ended with a logged value that was huge or not finite."""
        return self.termination == TerminationReason.DIVERGED

    @property
    def is_assessable(self) -> bool:
        """Whether the result is the optimizer's last iterate, which the diagnostics describe."""
        return not (self.has_diverged or self._max_epochs_without_improvement)

    def __iter__(self) -> Iterator[int]:
        stage, state = self.task.config.stage, self.state
        if not state.history.rows:
            self._log_row()
        while state.done < stage.epochs and not self.termination:
            if reason := self.optimizer.step(state.done):
                self.termination = reason
                break
            state.done += 1
            self._copy_optimizer_state()
            if is_logged(stage, state.start > 0, state.done):
                self._log_row()
            if not self.termination:
                yield state.done
        if not self.termination and self.optimizer.finalize(state.done):
            self._copy_optimizer_state()
            state.history.rows.pop()
            self._log_row()
        self.termination = self.termination or TerminationReason.MAX_EPOCHS
        self.last_epoch = state.start + state.done
        if not self.is_assessable:
            self._restore_fallback()

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        """Stop the timer, since `seconds` counts only updates: no compiling, scoring or saving."""
        if self.state.weights.is_cuda:
            torch.cuda.current_stream().synchronize()
        self.state.seconds += time.perf_counter() - self._timer_start
        yield
        self._timer_start = time.perf_counter()

    def _copy_optimizer_state(self) -> None:
        self.state.weights = self.optimizer.parameters
        self.state.optimizer = self.optimizer.state_dict()
        if self.optimizer.task.network is not self.task.network:
            self._set_model(serialize_model(self.optimizer.task.network))

    def _set_model(self, architecture: dict[str, Any] | None) -> None:
        self.state.architecture = architecture
        self.task = _replace_model(self.optimizer.task, architecture)
        self._monitor.set_task(self.task)

    def _log_row(self) -> None:
        state, rows = self.state, self.state.history.rows
        with self.pause_timer(), np.errstate(all="ignore"):
            metrics, prediction = self._monitor.compute_metrics(state.weights)
            if self._is_divergent(metrics):
                self.termination = TerminationReason.DIVERGED
                return
            row: dict[str, float] = {"epoch": state.start + state.done}
            row |= {name: metrics[name] for name in ("error", "data_loss", "model_loss")}
            row["learning_rate"] = self.optimizer.get_learning_rate(state.done)
            row["seconds"] = state.seconds
            keep = should_keep_prediction(self.task.config.stage, state.done)
            state.history.append_row(row | metrics, self._cast_prediction(prediction), keep)
            best, max_epochs = rows[state.fallback_row], self._max_epochs_without_improvement
            if not max_epochs or metrics["validation"] <= best["validation"]:
                state.fallback, state.fallback_row = state.weights.clone(), len(rows) - 1
                state.fallback_architecture = serialize_model(self.task.network)
            elif row["epoch"] - best["epoch"] >= max_epochs and self._has_left_plateau(best):
                self.termination = TerminationReason.VALIDATION_PLATEAU

    def _has_left_plateau(self, best: dict[str, float]) -> bool:
        threshold = self.state.history.rows[0]["validation"] / MIN_VALIDATION_REDUCTION
        return self.state.start > 0 or best["validation"] < threshold

    def _is_divergent(self, metrics: dict[str, float]) -> bool:
        rows, data = self.state.history.rows, self.task.data
        is_undefined = {
            "error": not np.isfinite(data.scoring.values).any(),
            "data_loss": not data.training,
        }
        non_finite = [
            name
            for name, value in metrics.items()
            if not (math.isfinite(value) or is_undefined.get(name))
        ]
        if self.task.config.stage.loss == "data":
            # An equation such as log(u) need not be defined for a network that only fits data.
            non_finite = [name for name in non_finite if name in ("error", "data_loss")]
        if not rows and non_finite:
            raise LossjumpError(
                f"{', '.join(non_finite)} not finite before any "
                "training; look for a root, logarithm or division that leaves its domain"
            )
        reference = max(self._typical_mean_square, rows[0]["error"]) if rows else math.inf
        return bool(non_finite) or metrics["error"] > DIVERGENCE_RATIO * reference

    def _restore_fallback(self) -> None:
        state = self.state
        assert state.fallback is not None
        epoch = int(state.history.rows[state.fallback_row]["epoch"]) - state.start
        if epoch != state.done:
            state.weights, state.done = state.fallback.to(self.task.tensor_template), epoch
            state.optimizer = {}
            self._set_model(state.fallback_architecture)
            prediction = self._monitor.predict(state.weights, self.task.data.scoring)
            state.history.truncate_at(state.fallback_row, self._cast_prediction(prediction))

    def _cast_prediction(self, prediction: np.ndarray) -> np.ndarray:
        # In scaled units, a field can be a small variation on a large mean, which float32 loses.
        if self.task.units.balanced:
            return prediction
        return prediction.astype(self.task.config.precision)


def build_checkpoint(task: Task, state: TrainingState) -> dict[str, Any]:
    """Return what is needed of `task` and `state` to branch from the model, or to evaluate it."""
    original = task.original_problem
    moments = {k: v for k, v in state.optimizer.items() if k in _CHECKPOINT_OPTIMIZER_KEYS}
    return {
        "epoch": state.start + state.done,
        "weights": state.weights,
        "optimizer": moments,
        "architecture": serialize_model(task.network),
        "domain": original.domain,
        "cuts": [to_formula(cut.level_set) for cut in original.excluded_regions],
        "periodic": tuple(original.axes[index] for index in original.periodic),
        "time_axis": asdict(task.data.time_axis),
        "source_digests": task.data.source_digests,
        "findings": state.findings,
        "axes": task.problem.axes,
        "fields": task.problem.fields,
        "unknowns": tuple(task.problem.unknowns),
        "experiments": {name: names for name, _, names in original.experiments},
        "definitions": serialize_definitions(original),
        "units": asdict(task.units),
    }
