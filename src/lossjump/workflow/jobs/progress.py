"""Logs progress and the time left: twice a second for a display, less often for the log file."""

import logging
import math
import time
from collections.abc import Mapping

from lossjump.core.settings import Stage
from lossjump.progress import FIRST_LINE_SECONDS, UPDATE_SECONDS, TimeEstimator
from lossjump.workflow.run import Run

logger = logging.getLogger(__name__)

# Bounds on the interval between lines in the log file, which is a quarter of the time so far.
MIN_LOG_SECONDS, MAX_LOG_SECONDS = 10, 60


def format_bound_prefix(stage: Stage) -> str:
    """Return "at most " if `stage` can stop before its `epochs`, and otherwise ""."""
    return "" if stage.is_first_order and not stage.patience else "at most "


class ProgressLogger:
    """Logs the progress of the job that trains `run`, which includes its reference, if any."""

    def __init__(self, run: Run) -> None:
        self._stage = run.stage
        self._has_reference = run.problem.spec.reference is not None

    def start_timer(self, first_epoch: int) -> None:
        """Start timing at `first_epoch`, which is over 0 in a resumed run."""
        self._estimator = TimeEstimator(
            self._stage.epochs,
            is_upper_bound=bool(format_bound_prefix(self._stage)),
            first_epoch=first_epoch,
        )
        self._start_time = time.monotonic()
        self._next_display_time = self._start_time + UPDATE_SECONDS
        self._next_log_time = self._start_time + FIRST_LINE_SECONDS

    def update(self, epoch: int, row: Mapping[str, float]) -> None:
        """Log `epoch`, the time left and a metric of `row`, the last history row, if it is due."""
        now = time.monotonic()
        if now < self._next_display_time:
            return
        self._next_display_time = now + UPDATE_SECONDS
        line = self._estimator.format_status(epoch, self.format_metric(row))
        logger.debug(line, extra={"fraction": epoch / self._stage.epochs})
        if now >= self._next_log_time:
            interval = min(MAX_LOG_SECONDS, max(MIN_LOG_SECONDS, (now - self._start_time) / 4))
            self._next_log_time = now + interval
            logger.info(line)

    def format_metric(self, row: Mapping[str, float]) -> str:
        """Return the name and value of a column of `row` that history.csv will hold unchanged.

        That is `error` if possible, else the stage's loss. Training never sees the reference, so
        with one, `row["error"]` is measured on other values and is replaced after training.
        """
        column = "error"
        if self._has_reference or not math.isfinite(row[column]):
            column = "data_loss" if self._stage.loss == "data" else "model_loss"
        return f"{column} {row[column]:.2e}"
