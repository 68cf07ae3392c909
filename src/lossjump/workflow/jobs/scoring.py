"""A trained run's results: its diagnostics, and its history scored against a reference."""

import logging
from pathlib import Path
from typing import Any, cast

import numpy as np

from lossjump.core.drivers.history import History, should_keep_prediction
from lossjump.core.drivers.monitor import MetricsMonitor
from lossjump.core.task import Task
from lossjump.io import checkpoints
from lossjump.io.files import write_atomically
from lossjump.workflow.jobs.outputs import save_history, save_settings
from lossjump.workflow.jobs.resume_state import ResumeState
from lossjump.workflow.jobs.tasks import build_task
from lossjump.workflow.run import Run
from lossjump.workflow.store.entry import StoreEntry
from lossjump.workflow.store.results import (
    CHECKPOINT_FILE,
    HISTORY_FILE,
    PREDICTIONS_FILE,
    read_settings,
)

logger = logging.getLogger(__name__)


def derive_results(
    run: Run,
    trained_entry: StoreEntry,
    resume_state: ResumeState,
    result_entry: StoreEntry,
    findings: dict[str, Any],
) -> None:
    """Write the files of `run` into `result_entry`, with `findings` in its final checkpoint.

    `trained_entry` and `resume_state` contain the run as it was trained, without its reference.
    """
    final_checkpoint = checkpoints.read_archive(
        trained_entry.directory / CHECKPOINT_FILE, "checkpoint", trained_entry.key
    )
    paths_to_copy = [
        path.relative_to(trained_entry.directory)
        for path in trained_entry.directory.glob("checkpoints/*.pt")
    ]
    if run.has_reference:
        logger.info("Scoring against the reference.")
        _score_history(run, trained_entry, resume_state, final_checkpoint, result_entry)
    else:
        paths_to_copy += [Path(HISTORY_FILE), Path(PREDICTIONS_FILE)]
    for path in paths_to_copy:
        write_atomically(
            result_entry.directory / path, (trained_entry.directory / path).read_bytes()
        )
    content = final_checkpoint | {"findings": findings}
    checkpoints.save_archive(
        result_entry.directory / CHECKPOINT_FILE, "checkpoint", trained_entry.key, content
    )
    save_settings(result_entry, run, read_settings(trained_entry.directory))


def _score_history(
    run: Run,
    trained_entry: StoreEntry,
    resume_state: ResumeState,
    final_checkpoint: dict[str, Any],
    result_entry: StoreEntry,
) -> None:
    """Recompute each history row's metrics against the reference, and save the new history."""
    import pandas as pd

    # `float` is exact. The default parser of pandas 2 is not, and 3.1 deprecates `float_precision`.
    table = pd.read_csv(trained_entry.directory / HISTORY_FILE, dtype=str).map(float)
    rows = cast("list[dict[str, float]]", table.to_dict("records"))
    networks = [*resume_state.networks[: len(rows) - 1], final_checkpoint]
    task, history, structure = build_task(run, parent=final_checkpoint), History(), None
    for row, network in zip(rows, networks, strict=True):
        if structure != (structure := _describe_structure(network)):
            monitor = MetricsMonitor(
                Task.from_problem(task.original_problem, task.data, run, parent=network)
            )
        with np.errstate(all="ignore"):
            metrics, prediction = monitor.compute_metrics(
                network["weights"].to(task.tensor_template)
            )
        training_columns = {
            name: value for name, value in row.items() if not name.startswith("error_")
        }
        should_keep = should_keep_prediction(run.stage, int(row["epoch"] - rows[0]["epoch"]))
        history.append_row(training_columns | metrics, prediction, should_keep)

    save_history(result_entry, task, history)


def _describe_structure(network: dict[str, Any]) -> str:
    """Return the checkpoint `network` as text, without the values that every step changes.

    The text changes when the network grows.
    """
    metadata = {
        key: value for key, value in network.items() if key not in ("epoch", "weights", "optimizer")
    }
    return repr((metadata, network["weights"].shape))
