"""Reproduce, test and remove the loss jump of neural PDE solvers."""

import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lossjump.errors import InputError, LossjumpError

# Importing the package must not import torch: plotting and `lossjump check` run without it.
if TYPE_CHECKING:
    from lossjump.api import (
        CallableProblem,
        GuardedOptimizer,
        JumpReport,
        Problem,
        Result,
        measure_jump,
        solve,
        switch,
    )
    from lossjump.io.model import TrainedModel

__all__ = [
    "CallableProblem",
    "GuardedOptimizer",
    "InputError",
    "JumpReport",
    "LossjumpError",
    "Problem",
    "Result",
    "__version__",
    "load",
    "measure_jump",
    "solve",
    "switch",
]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Import `lossjump.api`, and with it torch, on the first access to a public `name`."""
    if name not in __all__:
        raise AttributeError(f"module 'lossjump' has no attribute {name!r}")
    return getattr(import_module("lossjump.api"), name)


def load(path: str | os.PathLike[str], *, alternative: int | None = None) -> "TrainedModel":
    """Return the model in a checkpoint, as a float64 torch module in the user's units.

    `path` is the checkpoint file, or the directory that contains it. `alternative` is an index into
    the verdict's `alternatives`, and selects that solution instead of the reported one.
    """
    from lossjump.io.checkpoints import read_model

    return read_model(Path(path), alternative)
