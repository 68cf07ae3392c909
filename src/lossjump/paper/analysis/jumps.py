"""The tables jumps.csv and remedies.csv."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lossjump.analysis.jumps import DENSE_COLUMNS, compute_dense_jump_metrics, compute_jump_metrics
from lossjump.workflow.store.results import PRETRAIN, StoredRun

JUMP_COLUMNS = (
    "experiment",
    "seed",
    "branch",
    "switch_epoch",
    "learning_rate",
    "error_at_switch",
    "peak_error",
    "peak_epoch",
    "peak_ratio",
    "sustained_ratio",
    "recovery_epoch",
    "final_error",
    "status",
    *DENSE_COLUMNS,
)


def build_jump_table(runs: Iterable[StoredRun]) -> pd.DataFrame:
    """Return the JUMP_COLUMNS for each of `runs` that is not a pretraining run.

    The DENSE_COLUMNS are included only if some run has them. A run trained from scratch has
    missing values for the jump metrics.
    """
    rows = [_build_jump_row(run) for run in runs if run.name != PRETRAIN]
    columns = [
        column
        for column in JUMP_COLUMNS
        if column not in DENSE_COLUMNS or any(column in row for row in rows)
    ]
    nullable_integers = dict.fromkeys(("switch_epoch", "peak_epoch", "recovery_epoch"), "Int64")
    return pd.DataFrame(rows, columns=columns).astype(nullable_integers)


def _build_jump_row(run: StoredRun) -> dict[str, Any]:
    row = {
        "experiment": run.experiment,
        "seed": run.seed,
        "branch": run.name,
        "learning_rate": run.learning_rate,
        "final_error": run.history["error"].iloc[-1],
        "status": run.settings["status"],
    }
    if run.switched:
        row |= compute_jump_metrics(run.history) | compute_dense_jump_metrics(run.history)
    return row


def build_remedy_table(runs: Sequence[StoredRun]) -> pd.DataFrame:
    """Return the jump table of the branches `runs`, plus `seconds` and the final `relative_l2`."""
    table = build_jump_table(runs)
    table["seconds"] = [run.history["seconds"].iloc[-1] for run in runs]
    truth_mean_squares = [np.nanmean(run.predictions.truth**2) for run in runs]
    table["relative_l2"] = np.sqrt(table["final_error"] / truth_mean_squares)
    return table
