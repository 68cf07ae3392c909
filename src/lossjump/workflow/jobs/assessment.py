"""The diagnostics of a trained run. They have their own key, so a change retrains nothing."""

from typing import Any

import torch

from lossjump.core.drivers.diagnostics import compute_diagnostics
from lossjump.core.drivers.loop import OPTIMIZERS, TrainingLoop
from lossjump.core.optimizers.optimizer import Optimizer
from lossjump.errors import InputError
from lossjump.io import checkpoints
from lossjump.workflow.jobs.tasks import build_task
from lossjump.workflow.run import Run
from lossjump.workflow.store.entry import StoreEntry
from lossjump.workflow.store.results import CHECKPOINT_FILE


def save_final_state(entry: StoreEntry, training: TrainingLoop) -> None:
    """Store in `entry` the solver state of the finished `training`, for its diagnostics."""
    state = training.state
    content = {"done": state.done, "optimizer": state.optimizer if training.is_assessable else None}
    checkpoints.save_archive(entry.final_state_path, "state", entry.key, content)


def has_final_state(entry: StoreEntry) -> bool:
    """Return whether `entry` has an intact final state. If not, the run's end is repeated."""
    try:
        checkpoints.read_archive(entry.final_state_path, "state", entry.key)
    except InputError:
        return False
    return True


def compute_run_findings(
    run: Run, entry: StoreEntry, solver: Optimizer | None = None
) -> dict[str, Any]:
    """Return the findings of `run`, which was trained in `entry`.

    `solver` is the run's own, if it has just ended. Otherwise it is restored on the CPU.
    """
    final_state = checkpoints.read_archive(entry.final_state_path, "state", entry.key)
    if final_state["optimizer"] is None:
        return {}
    with torch.no_grad():
        if solver is None:
            checkpoint = checkpoints.read_archive(
                entry.directory / CHECKPOINT_FILE, "checkpoint", entry.key
            )
            task = build_task(run.without_reference(), parent=checkpoint)
            solver = OPTIMIZERS[run.stage.optimizer](
                task, checkpoint["weights"], final_state["optimizer"]
            )
        return compute_diagnostics(solver, final_state["done"])
