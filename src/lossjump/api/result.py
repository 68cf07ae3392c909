"""The public `Result` class, which `solve` and `switch` return."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from torch import nn

from lossjump.errors import LossjumpError
from lossjump.io.model import TrainedModel
from lossjump.io.saving import save_checkpoint


@dataclass(frozen=True)
class Result:
    """The outcome of `solve` or `switch`.

    Attributes:
        model: The trained module, which maps points to field values in the user's units.
        history: The losses and errors of the last training stage, by epoch.
        verdict: The convergence status, the error estimates and the fitted constants.
        alternatives: The model of each entry of `verdict["alternatives"]`, or None if it has none.
    """

    model: nn.Module
    history: pd.DataFrame
    verdict: dict[str, Any]
    alternatives: list[TrainedModel | None]
    _checkpoint: dict[str, Any] | None = field(repr=False)
    _problem_key: str = field(repr=False)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the checkpoint into the directory `path`, which `lossjump.load` opens.

        A checkpoint of the same problem is replaced. Replacing any other requires `overwrite`.

        Raises:
            LossjumpError: The result is from `switch`, and so has no checkpoint.
        """
        if self._checkpoint is None:
            raise LossjumpError("The model is your own: save result.model.state_dict() with torch.")
        save_checkpoint(Path(path), self._problem_key, self._checkpoint, overwrite)
