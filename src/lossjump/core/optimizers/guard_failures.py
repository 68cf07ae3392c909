"""The failures of `GuardedOptimizer`, and how they reach the host without a synchronization."""

from enum import IntEnum

import torch
from torch import Tensor

from lossjump.core.termination import TerminationReason
from lossjump.errors import InputError, LossjumpError


class Failure(IntEnum):
    """Why the guard cannot take a step."""

    NONE = 0
    NON_FINITE_LOSS = 1
    NON_FINITE_OUTPUTS = 2
    BLOCKED = 3


class GuardError(LossjumpError):
    """The guard cannot take a step. `reason` is the cause, as the end of a training run."""

    reason = TerminationReason.NON_FINITE_LOSS


class _BlockedError(GuardError, InputError):
    reason = TerminationReason.STALLED


class FailureFlag:
    """A `Failure` as the tensor `code` on `device`, with a host copy that is read at once."""

    def __init__(self, device: torch.device) -> None:
        self.code = torch.zeros((), dtype=torch.int64, device=device)
        self._host_code = torch.zeros(
            (), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda"
        )
        self._host_view = self._host_code.numpy()

    def raise_if(self, has_failed: Tensor, failure: Failure, validation_mse: float) -> None:
        """Record `failure` if `has_failed`, and raise the first one that has reached the host.

        `validation_mse` is for the message.
        """
        self.code.masked_fill_(has_failed & (self.code == Failure.NONE), failure.value)
        self._host_code.copy_(self.code, non_blocking=True)
        if reported := Failure(int(self._host_view)):
            self._host_code.copy_(self.code.zero_())
            error_type = _BlockedError if reported == Failure.BLOCKED else GuardError
            raise error_type(_describe_failure(reported, validation_mse))


def _describe_failure(failure: Failure, validation_mse: float) -> str:
    unchanged = "The parameters keep their values from before that step."
    if failure == Failure.NON_FINITE_LOSS:
        return (
            "The loss or its gradient is NaN or infinite. Look for a root, logarithm or division "
            f"that leaves its domain. {unchanged}"
        )
    if failure == Failure.NON_FINITE_OUTPUTS:
        return f"An update made the result of `predict` NaN or infinite. {unchanged}"
    return (
        f"validation_mse = {validation_mse:.3g} is far too small: within it, the loss does not "
        "fall. Give the error on rows that were not trained on. This also happens if the inputs "
        "of `predict` change between steps, or if the loss is already at its minimum."
    )
