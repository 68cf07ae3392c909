"""A run's state.pt, from which it resumes, is extended by more steps, or is scored again."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from lossjump.core.drivers.history import should_keep_prediction
from lossjump.core.drivers.loop import TrainingLoop, TrainingState, build_checkpoint
from lossjump.errors import InputError
from lossjump.io import checkpoints
from lossjump.io.files import quarantine_file, write_atomically
from lossjump.workflow.run import Run
from lossjump.workflow.store.entry import StoreEntry
from lossjump.workflow.store.keys import compute_run_key

logger = logging.getLogger(__name__)


@dataclass
class ResumeState:
    """The content of state.pt. The field names are keys of the file format."""

    state: TrainingState
    networks: list[dict[str, Any]] = field(default_factory=list)  # a checkpoint per logged row
    ended: tuple[str, int] | None = None  # the termination and its epoch, if it stopped by itself

    def record_network(self, training: TrainingLoop) -> None:
        """Append the network of `training` if a history row is new, or about to be the first."""
        if len(self.networks) < max(1, len(training.state.history.rows)):
            checkpoint = build_checkpoint(training.task, training.state)
            weights = checkpoint["weights"].cpu().clone()
            checkpoint |= {"weights": weights, "optimizer": {}}
            # A large spline model stays the same for many steps, and is then stored only once.
            if self.networks and torch.equal(weights, self.networks[-1]["weights"]):
                checkpoint |= {key: self.networks[-1][key] for key in ("weights", "architecture")}
            self.networks.append(checkpoint)

    def write_to(self, entry: StoreEntry) -> None:
        """Write this state into `entry`, atomically."""
        content = vars(self) | {"state": self.state.to_payload()}
        checkpoints.save_archive(entry.state_path, "state", entry.key, content)

    @classmethod
    def read_from(cls, entry: StoreEntry) -> "ResumeState | None":
        """Return the state in `entry`, or None if it has none. An invalid one is quarantined."""
        if not entry.state_path.exists():
            return None
        try:
            content = checkpoints.read_archive(entry.state_path, "state", entry.key)
        except InputError as error:
            quarantine_file(entry.state_path, str(error))
            return None
        return cls(
            TrainingState.from_payload(content["state"]), content["networks"], content["ended"]
        )


def is_extendable(run: Run) -> bool:
    """Return whether `run` can continue from a run with fewer epochs.

    Gauss-Newton steps do not depend on the total number of epochs.
    """
    return run.stage.is_least_squares and not run.stage.checkpoint_every


def register_run_length(run: Run, entry: StoreEntry) -> None:
    """Record in the store of `entry` that `run` has finished, so that longer runs find it."""
    write_atomically(_get_length_directory(run, entry) / str(run.stage.epochs), b"")


def find_resumable_prefix(run: Run, entry: StoreEntry) -> ResumeState | None:
    """Return the last state of the longest finished run that is `run` with fewer epochs.

    The store of `entry` is searched. The result is None if it has no such run.
    """
    lengths = [
        int(path.name)
        for path in _get_length_directory(run, entry).glob("*")
        if path.name.isdecimal()
    ]
    for epochs in sorted((length for length in lengths if length < run.stage.epochs), reverse=True):
        if resume_state := ResumeState.read_from(
            StoreEntry(entry.store, _compute_key_with_epochs(run, epochs))
        ):
            history = resume_state.state.history
            if not resume_state.ended and not should_keep_prediction(
                run.stage, resume_state.state.done
            ):
                history.retained_rows = [
                    row for row in history.retained_rows if row != len(history.rows) - 1
                ]
            return resume_state
    return None


def _compute_key_with_epochs(run: Run, epochs: int) -> str:
    stage = run.stage.model_copy(update={"epochs": epochs})
    return compute_run_key(run.model_copy(update={"stage": stage}))


def _get_length_directory(run: Run, entry: StoreEntry) -> Path:
    """Return the directory that has an empty file named <epochs> per finished length of `run`."""
    return entry.store / "lengths" / _compute_key_with_epochs(run, 1)
