"""Metrics of the loss jump: how far the error rises after the switch, and for how long.

A `history` is a DataFrame with one row per logged epoch and the columns `epoch`, `error` and
`model_loss`. Its first row is the state at the switch.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

# The sustained ratio from which a rise of the error counts as a jump.
JUMP_RATIO_THRESHOLD = 10

# A window must span this many epochs and this many rows, so that a brief spike is not counted.
MIN_WINDOW_EPOCHS, MIN_WINDOW_ROWS = 100, 10

# Column name -> the metric that it repeats on the dense grid, between the training time slices.
DENSE_COLUMNS = {
    f"dense_{metric}": metric
    for metric in ("error_at_switch", "peak_error", "peak_ratio", "sustained_ratio")
}


class SustainedRise(NamedTuple):
    """The rise of the error over the window in which its minimum is largest.

    Attributes:
        ratio: That minimum over the error at the switch. NaN if the history has no full window.
        model_loss_decreased: Whether the window's median model loss is below that at the switch.
    """

    ratio: float
    model_loss_decreased: bool


def compute_sustained_rise(history: pd.DataFrame) -> SustainedRise:
    """Return the maximum over windows of min(error in the window) / error at the switch.

    A window is a range of rows of `history` that spans at least MIN_WINDOW_EPOCHS epochs and
    MIN_WINDOW_ROWS rows.
    """
    epochs, errors = history["epoch"].to_numpy(), history["error"].to_numpy()
    starts = np.arange(len(epochs))
    # A longer window cannot have a larger minimum, so the shortest from each row is enough.
    stops = np.maximum(
        starts + MIN_WINDOW_ROWS, np.searchsorted(epochs, epochs + MIN_WINDOW_EPOCHS) + 1
    )
    windows = [
        slice(start, stop) for start, stop in zip(starts, stops, strict=True) if stop <= len(epochs)
    ]
    if not windows:
        return SustainedRise(np.nan, False)
    window = max(windows, key=lambda rows: errors[rows].min())
    model_losses = history["model_loss"].to_numpy()
    model_loss_decreased = bool(np.median(model_losses[window]) < model_losses[0])
    return SustainedRise(float(errors[window].min() / errors[0]), model_loss_decreased)


def is_jump(rise: SustainedRise, control_rise: SustainedRise) -> bool:
    """Return whether `rise` is a loss jump, given that of a control run that keeps the data loss.

    Its ratio must reach JUMP_RATIO_THRESHOLD, both absolutely and relative to the ratio of
    `control_rise`, while its model loss decreases.
    """
    return (
        rise.ratio >= JUMP_RATIO_THRESHOLD
        and rise.ratio >= JUMP_RATIO_THRESHOLD * control_rise.ratio
        and rise.model_loss_decreased
    )


def find_peak_epoch(history: pd.DataFrame) -> int:
    """Return the epoch at which the error in `history` is largest."""
    return int(history["epoch"].iloc[history["error"].to_numpy().argmax()])


def compute_jump_metrics(history: pd.DataFrame) -> dict[str, Any]:
    """Return the jump metrics of `history`, keyed by their column names in jumps.csv.

    Ratios are relative to the error at the switch. `recovery_epoch` is the first epoch after the
    peak from which the error stays at or below that at the switch, or None if there is none.
    """
    epochs, errors = history["epoch"].to_numpy(), history["error"].to_numpy()
    peak_index = int(errors.argmax())
    recovery_index = max([peak_index, *np.flatnonzero(errors > errors[0])]) + 1
    return {
        "switch_epoch": epochs[0],
        "error_at_switch": errors[0],
        "peak_error": errors[peak_index],
        "peak_epoch": epochs[peak_index],
        "peak_ratio": errors[peak_index] / errors[0],
        "sustained_ratio": compute_sustained_rise(history).ratio,
        "recovery_epoch": epochs[recovery_index] if recovery_index < len(epochs) else None,
    }


def compute_dense_jump_metrics(history: pd.DataFrame) -> dict[str, float]:
    """Return the DENSE_COLUMNS from the `dense_error` column of `history`, or {} without it."""
    if "dense_error" not in history:
        return {}
    metrics = compute_jump_metrics(history.assign(error=history["dense_error"]))
    return {column: metrics[metric] for column, metric in DENSE_COLUMNS.items()}
