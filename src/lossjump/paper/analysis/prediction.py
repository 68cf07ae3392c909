"""Claim 8: compares a branch with its prediction, the same training of the linearized network."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lossjump.analysis.jumps import compute_jump_metrics, compute_sustained_rise
from lossjump.paper.analysis.runs import RunCollection
from lossjump.workflow.store.results import StoredRun

# A predicted mean square is correct within this factor, which is a factor of 2 in amplitude.
PREDICTION_FACTOR = 4
# The cosine between the predicted and the measured error from which their modes agree.
MIN_MODE_COSINE = 0.9
# The curves are compared by their medians over intervals of this length, which ignore spikes.
INTERVAL_EPOCHS = 100
# The epochs after the switch at which the modes may be compared. Every run stores these snapshots.
SNAPSHOT_EPOCHS = (100, 200, 500, 1000)
# For the diagnosis, not the verdict: the epochs after the switch that early_gradient_error covers.
EARLY_EPOCHS = 20

PREDICTION_COLUMNS = (
    "label",
    "seed",
    "measured_peak_ratio",
    "predicted_peak_ratio",
    "measured_sustained_ratio",
    "predicted_sustained_ratio",
    "curve_factor",
    "mode_cosine",
    "snapshot_epoch",
    "early_gradient_error",
    "worst_epoch",
    "weight_change",
    "kernel_change",
    "network_loss_ratio",
)


@dataclass(frozen=True)
class PredictedBranch:
    """A `measured` branch, and the `predicted` run that repeats it on the linearized network.

    They are compared over the epochs that `predicted` was configured to run. A comparison is NaN
    if it needs an epoch that either run did not reach.
    """

    measured: StoredRun
    predicted: StoredRun

    @property
    def switch_epoch(self) -> int:
        """The epoch at which both runs start."""
        return int(self.measured.history["epoch"].iloc[0])

    def get_histories(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the compared rows of both histories, with `epoch` counted from the switch."""
        measured, predicted = (
            run.history.assign(epoch=run.history["epoch"] - self.switch_epoch)
            for run in (self.measured, self.predicted)
        )
        return measured[measured["epoch"] <= self.predicted.stage["epochs"]], predicted

    def compute_height_ratio(self) -> float:
        """Return the predicted sustained ratio over the measured one."""
        measured, predicted = self.get_histories()
        if measured["epoch"].iloc[-1] != predicted["epoch"].iloc[-1]:
            return np.nan
        return compute_sustained_rise(predicted).ratio / compute_sustained_rise(measured).ratio

    def compute_interval_factors(self) -> pd.Series:
        """Return the factor, at least 1, between the median errors, by interval's last epoch."""
        measured, predicted = (
            _compute_interval_medians(history)["error"] for history in self.get_histories()
        )
        ratios = predicted / measured
        return ratios.clip(lower=1 / ratios)

    def compute_curve_factor(self) -> float:
        """Return the largest of `compute_interval_factors()`."""
        return float(self.compute_interval_factors().max(skipna=False))

    def find_snapshot_epoch(self) -> int | None:
        """Return the one of SNAPSHOT_EPOCHS with the largest measured error, if both reached it."""
        measured, predicted = self.get_histories()
        errors = measured.set_index("epoch")["error"].reindex(SNAPSHOT_EPOCHS).dropna()
        if errors.empty:
            return None
        epoch = int(errors.index[int(errors.argmax())])
        return epoch if epoch <= predicted["epoch"].iloc[-1] else None

    def compute_mode_cosine(self) -> float:
        """Return the cosine between the two errors on the test grid, at `find_snapshot_epoch()`.

        It equals the cosine between their signed coefficients in any orthonormal basis of modes.
        """
        if (epoch := self.find_snapshot_epoch()) is None:
            return np.nan
        measured, predicted = (
            (run.predictions.get_at_epoch(self.switch_epoch + epoch) - run.predictions.truth)
            for run in (self.measured, self.predicted)
        )
        norms = np.linalg.norm(measured) * np.linalg.norm(predicted)
        return float(np.vdot(measured, predicted) / norms)


def iterate_predictions(
    runs: RunCollection, layout: Mapping[str, Any]
) -> Iterator[tuple[Mapping[str, Any], list[PredictedBranch]]]:
    """Yield each entry of `layout["controls"]` that has a prediction, with its `runs` by seed."""
    for comparison in layout["controls"]:
        if comparison["prediction"]:
            measured_runs, predicted_runs = (
                runs.get_runs(comparison["experiment"], comparison[role])
                for role in ("branch", "prediction")
            )
            pairs = zip(measured_runs, predicted_runs, strict=True)
            yield comparison, [PredictedBranch(*pair) for pair in pairs]


def build_prediction_table(runs: RunCollection, layout: Mapping[str, Any]) -> pd.DataFrame:
    """Return prediction.csv: a row for each of `iterate_predictions(runs, layout)` and each seed.

    It has the measures of claim 8, and the size of the terms that the linearization omits.
    docs/claims.md defines the columns.
    """
    rows = [
        {"label": comparison["label"], "seed": branch.measured.seed} | _build_row(branch)
        for comparison, branches in iterate_predictions(runs, layout)
        for branch in branches
    ]
    epoch_columns = [column for column in PREDICTION_COLUMNS if column.endswith("_epoch")]
    table = pd.DataFrame(rows, columns=PREDICTION_COLUMNS)
    return table.astype(dict.fromkeys(epoch_columns, "Int64"))


def _build_row(branch: PredictedBranch) -> dict[str, Any]:
    measured, predicted = branch.get_histories()
    early_rows = predicted[predicted["epoch"].between(1, EARLY_EPOCHS)]
    row = {
        "measured_peak_ratio": compute_jump_metrics(measured)["peak_ratio"],
        "predicted_peak_ratio": compute_jump_metrics(predicted)["peak_ratio"],
        "measured_sustained_ratio": compute_sustained_rise(measured).ratio,
        "predicted_sustained_ratio": compute_sustained_rise(predicted).ratio,
        "curve_factor": branch.compute_curve_factor(),
        "mode_cosine": branch.compute_mode_cosine(),
        "snapshot_epoch": branch.find_snapshot_epoch(),
        "early_gradient_error": early_rows["gradient_error"].median(),
    }
    if len(factors := branch.compute_interval_factors().dropna()):
        worst_epoch = int(factors.index[int(factors.argmax())])
        worst = _compute_interval_medians(predicted).loc[worst_epoch]
        row |= {
            "worst_epoch": worst_epoch,
            "weight_change": worst["weight_change"],
            "kernel_change": worst["kernel_change"],
            "network_loss_ratio": worst["network_model_loss"] / worst["model_loss"],
        }
    return row


def _compute_interval_medians(history: pd.DataFrame) -> pd.DataFrame:
    """Return the medians of `history` after epoch 0, by the last epoch of each interval."""
    rows = history[history["epoch"] > 0]
    return rows.groupby(np.ceil(rows["epoch"] / INTERVAL_EPOCHS) * INTERVAL_EPOCHS).median()
