"""The logging schedule of a run, and its logged metrics and predictions."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from lossjump.core.settings import Stage

# The error jumps soon after a switch. So every epoch is logged up to the first limit, and every
# _SWITCH_LOG_INTERVAL epochs up to the second.
_SWITCH_DENSE_LOG_EPOCHS, _SWITCH_LOG_EPOCHS = 200, 2000
_SWITCH_LOG_INTERVAL = 10


def _is_round_number(epoch: int) -> bool:
    """Return whether `epoch` is 0, or 1, 2 or 5 times a power of 10."""
    return str(epoch).rstrip("0") in ("", "1", "2", "5")


def is_logged(stage: Stage, is_switched: bool, epoch: int) -> bool:
    """Return whether `epoch`, counted from the start of `stage`, gets a row in the history.

    `is_switched` says whether the run continues from a trained parent.
    """
    if not stage.is_first_order or stage.is_checkpoint_epoch(epoch):
        return True
    if is_switched and epoch <= _SWITCH_LOG_EPOCHS:
        return epoch <= _SWITCH_DENSE_LOG_EPOCHS or epoch % _SWITCH_LOG_INTERVAL == 0
    return epoch % stage.log_every == 0 or _is_round_number(epoch)


def should_keep_prediction(stage: Stage, epoch: int) -> bool:
    """Return whether the prediction at `epoch`, counted from the start of `stage`, is stored.

    `History` also keeps the predictions of the row with the peak error and of the last row.
    """
    return stage.predictions == "all" or _is_round_number(epoch) or stage.is_checkpoint_epoch(epoch)


@dataclass
class History:
    """The logged rows of a run.

    Attributes:
        rows: The metrics of each logged epoch, by column name.
        predictions: The fields at the scoring points, (n, fields), by row index.
        retained_rows: The indices of the rows whose predictions are kept permanently.
        peak_row: The index of the row with the largest error.
    """

    rows: list[dict[str, float]] = field(default_factory=list)
    predictions: dict[int, np.ndarray] = field(default_factory=dict)
    retained_rows: list[int] = field(default_factory=list)
    peak_row: int = 0

    def append_row(
        self, row: dict[str, float], prediction: np.ndarray, keep_prediction: bool
    ) -> None:
        """Append `row` and its `prediction`.

        Without `keep_prediction`, that is dropped once the row is neither the last nor the peak.
        """
        index = len(self.rows)
        self.rows.append(row)
        self.predictions[index] = prediction
        eviction_candidates = {self.peak_row, index - 1}
        if row["error"] > self.rows[self.peak_row]["error"]:
            self.peak_row = index
        if keep_prediction:
            self.retained_rows.append(index)
        for evicted_index in eviction_candidates - {self.peak_row, index, *self.retained_rows}:
            self.predictions.pop(evicted_index, None)

    def truncate_at(self, index: int, prediction: np.ndarray) -> None:
        """Delete the rows after `index`, and store `prediction` for the row at `index`."""
        del self.rows[index + 1 :]
        self.predictions = {row: values for row, values in self.predictions.items() if row < index}
        self.predictions[index] = prediction

    def to_state(self) -> dict[str, Any]:
        """Return the fields as plain values and tensors, under the state file's keys."""
        return {
            "columns": list(self.rows[0]),
            "rows": torch.from_numpy(np.array([list(row.values()) for row in self.rows], float)),
            "predicted": list(self.predictions),
            "predictions": torch.from_numpy(np.stack(list(self.predictions.values()))),
            "kept": self.retained_rows,
            "peak": self.peak_row,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "History":
        """Return the history whose `to_state()` is `state`."""
        rows = [dict(zip(state["columns"], row, strict=True)) for row in state["rows"].tolist()]
        predictions = dict(zip(state["predicted"], state["predictions"].numpy(), strict=True))
        return cls(rows, predictions, state["kept"], state["peak"])
