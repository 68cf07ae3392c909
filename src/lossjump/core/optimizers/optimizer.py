"""The interface between the training loop and an optimizer."""

import math
from typing import Any

from torch import Tensor

from lossjump.core.task import Task
from lossjump.core.termination import TerminationReason


class Optimizer:
    """Updates `parameters`, and replaces `task` if its model changes.

    A subclass takes a third argument, `saved`: an earlier `state_dict()`, or an empty mapping for
    a new run. It seeds its random draws from the epoch, so that a run resumes bit for bit.
    """

    def __init__(self, task: Task, parameters: Tensor) -> None:
        self.task, self.parameters = task, parameters

    def step(self, epoch: int) -> TerminationReason | None:
        """Apply update number `epoch`, counted from 0, or return the reason why there is none."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Return all that a resumed run needs besides `parameters`, as plain values and tensors."""
        raise NotImplementedError

    def get_learning_rate(self, epoch: int) -> float:
        """Return the learning rate of update number `epoch`, or NaN if the method has none."""
        return math.nan

    def finalize(self, epoch: int) -> bool:
        """Refine the result of a run that ends after `epoch` updates; return whether it changed."""
        return False
