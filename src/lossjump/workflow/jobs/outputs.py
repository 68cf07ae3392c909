"""Writes the files of a finished run into its store entry."""

import io
import platform
from importlib.metadata import version
from typing import Any

import numpy as np
import yaml

from lossjump import __version__
from lossjump.core.drivers.history import History
from lossjump.core.drivers.loop import TrainingLoop, TrainingState, build_checkpoint
from lossjump.core.task import Task
from lossjump.io import checkpoints
from lossjump.io.files import write_atomically
from lossjump.io.formats import FORMAT_VERSION
from lossjump.messages import describe_termination
from lossjump.workflow.run import Run
from lossjump.workflow.store.entry import StoreEntry, compute_file_digests
from lossjump.workflow.store.keys import compute_result_key
from lossjump.workflow.store.results import (
    CHECKPOINT_FILE,
    HISTORY_FILE,
    PREDICTIONS_FILE,
    SETTINGS_FILE,
)


def save_checkpoint(entry: StoreEntry, name: str, task: Task, state: TrainingState) -> None:
    """Write the network of `task` at `state` to the file `name` in `entry`."""
    checkpoints.save_archive(
        entry.directory / name, "checkpoint", entry.key, build_checkpoint(task, state)
    )


def save_results(
    entry: StoreEntry, run: Run, training: TrainingLoop, machine_record: dict[str, Any]
) -> None:
    """Write the result files of `run` into `entry`, from the finished `training`.

    `machine_record` describes the hardware, and goes into settings.yaml.
    """
    task, state = training.task, training.state
    save_checkpoint(entry, CHECKPOINT_FILE, task, state)
    save_history(entry, task, state.history)
    library_versions = {name: version(name) for name in ("torch", "numpy", "sympy")}
    outcome = {
        "status": "diverged" if training.has_diverged else "ok",
        "stopped_because": describe_termination(training),
        "machine": machine_record,
        "versions": {
            "lossjump": __version__,
            "python": platform.python_version(),
            **library_versions,
        },
    }
    save_settings(entry, run, outcome)


def save_history(entry: StoreEntry, task: Task, history: History) -> None:
    """Write `history` into `entry`, with its predictions at the scoring points of `task`."""
    write_atomically(entry.directory / HISTORY_FILE, _serialize_history(history))
    write_atomically(entry.directory / PREDICTIONS_FILE, _serialize_predictions(task, history))


def save_settings(entry: StoreEntry, run: Run, outcome: dict[str, Any]) -> None:
    """Write settings.yaml into `entry`: `run`, `outcome` and the digests of the other files.

    It must be written last, since it marks the entry as finished.
    """
    settings = {
        "format": FORMAT_VERSION,
        "key": entry.key,
        "parent_key": run.parent and compute_result_key(run.parent),
        "run": run.model_dump(mode="json", exclude={"parent": True, "problem": {"path"}}),
        "files": compute_file_digests(entry.directory),
    }
    settings |= {name: value for name, value in outcome.items() if name not in settings}
    settings["files"] = settings.pop("files")  # last, so that truncation is always detected
    write_atomically(
        entry.directory / SETTINGS_FILE, yaml.safe_dump(settings, sort_keys=False).encode()
    )


def _serialize_history(history: History) -> bytes:
    """Return `history` as CSV, with round-trip precision and empty cells for NaN."""
    import pandas as pd

    table = pd.DataFrame(history.rows, dtype=float).astype({"epoch": int})
    return table.to_csv(index=False, lineterminator="\n").encode()


def _serialize_predictions(task: Task, history: History) -> bytes:
    scoring = task.data.scoring
    shape, row_indices = scoring.shape or (len(scoring),), sorted(history.predictions)
    buffer = io.BytesIO()
    np.savez(
        buffer,
        epochs=np.array([int(history.rows[index]["epoch"]) for index in row_indices]),
        points=scoring.points.reshape(*shape, -1),
        truth=scoring.values.reshape(*shape, -1),
        values=np.stack([history.predictions[index].reshape(*shape, -1) for index in row_indices]),
    )
    return buffer.getvalue()
