"""Reads a finished run's files, without importing torch."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from lossjump.core.settings import FIRST_ORDER_OPTIMIZERS
from lossjump.errors import InputError
from lossjump.io.formats import CHECKPOINT_FILE, check_format

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

PRETRAIN = "pretrain"  # the name of the run that an experiment's branches start from
GUARDED = "guarded"  # the branch that gives the solution of a user's problem
FAILED = "failed"  # the status of a branch that raised an error or was killed, and has no results

HISTORY_FILE, PREDICTIONS_FILE, SETTINGS_FILE = "history.csv", "predictions.npz", "settings.yaml"
RESULT_FILES = (HISTORY_FILE, PREDICTIONS_FILE, CHECKPOINT_FILE, SETTINGS_FILE)


def get_checkpoint_name(epoch: int | None) -> str:
    """Return the relative path of the checkpoint at `epoch`, or of the final one for None."""
    return CHECKPOINT_FILE if epoch is None else f"checkpoints/epoch{epoch}.pt"


def read_settings(directory: Path) -> dict[str, Any]:
    """Return settings.yaml in `directory`. Raise InputError if it is unreadable or too new."""
    path = directory / SETTINGS_FILE
    try:
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        settings = yaml.load(path.read_bytes(), loader)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None
    except yaml.YAMLError:
        settings = None
    if not isinstance(settings, dict) or "files" not in settings:
        raise InputError(f"{path}: truncated, damaged or not written by lossjump.")
    check_format(path, settings.get("format"))
    return settings


@dataclass(frozen=True)
class Predictions:
    """The arrays of predictions.npz: the network's values at the scoring points, by epoch."""

    epochs: "np.ndarray"  # (retained rows,)
    points: "np.ndarray"  # (*grid, axes); scattered points are a grid of one dimension
    truth: "np.ndarray"  # (*grid, fields)
    values: "np.ndarray"  # (retained rows, *grid, fields)

    def get_at_epoch(self, epoch: int) -> "np.ndarray":
        """Return the (*grid, fields) values at `epoch`, which must be in `epochs`."""
        return self.values[self.epochs.tolist().index(epoch)]


@dataclass(frozen=True)
class StoredRun:
    """A finished run in `directory`, which is results/<scale>/runs/<experiment>/seed<k>/<name>."""

    directory: Path

    @property
    def name(self) -> str:
        """The run's name: "pretrain" or that of a branch."""
        return self.directory.name

    @property
    def experiment(self) -> str:
        """The name of the run's experiment."""
        return self.directory.parent.parent.name

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The content of settings.yaml."""
        return read_settings(self.directory)

    @property
    def seed(self) -> int:
        """The run's random seed."""
        return int(self.settings["run"]["seed"])

    @property
    def stage(self) -> dict[str, Any]:
        """The run's `Stage`, as plain values."""
        return dict(self.settings["run"]["stage"])

    @property
    def learning_rate(self) -> float | None:
        """The stage's learning rate, or None if its optimizer has none."""
        return (
            self.stage["learning_rate"]
            if self.stage["optimizer"] in FIRST_ORDER_OPTIMIZERS
            else None
        )

    @property
    def switched(self) -> bool:
        """Whether the run started from a parent's checkpoint."""
        return self.settings["parent_key"] is not None

    @property
    def diverged(self) -> bool:
        """Whether training stopped because it diverged."""
        return bool(self.settings["status"] == "diverged")

    @property
    def failure(self) -> str | None:
        """The error message of a failed branch, or None if it has results."""
        return self.settings["stopped_because"] if self.settings["status"] == FAILED else None

    @cached_property
    def history(self) -> "pd.DataFrame":
        """The content of history.csv: one row per logged epoch."""
        import pandas as pd

        return pd.read_csv(self.directory / HISTORY_FILE)

    @cached_property
    def predictions(self) -> Predictions:
        """The content of predictions.npz."""
        import numpy as np

        with np.load(self.directory / PREDICTIONS_FILE) as arrays:
            return Predictions(**arrays)
