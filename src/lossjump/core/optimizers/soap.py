"""SOAP for any module: `pytorch_optimizer`'s, extended to complex parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lossjump.core.models.module_adapter import to_real_view

# A longer axis of a parameter is not preconditioned, which bounds a step's memory and time.
MAX_PRECONDITIONER_SIZE = 512


def create_soap(parameters: Sequence[Tensor], learning_rate: float) -> torch.optim.Optimizer:
    """Return SOAP for `parameters` at `learning_rate`, without weight decay.

    Its first step only initializes the preconditioner.
    """
    return _RealViewSoap(parameters, learning_rate)


class _RealViewSoap(torch.optim.Optimizer):
    """Steps SOAP on real views of `parameters`, at the `learning_rate` of its one group."""

    def __init__(self, parameters: Sequence[Tensor], learning_rate: float) -> None:
        from pytorch_optimizer import SOAP  # slow to import

        super().__init__(list(parameters), {"lr": learning_rate})
        self._views = [_to_real_view(parameter.detach()) for parameter in parameters]
        self._soap: Any = SOAP(
            self._views,
            lr=learning_rate,
            weight_decay=0.0,
            max_precondition_dim=MAX_PRECONDITIONER_SIZE,
        )
        self._share_state()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply one update, after calling `closure` if there is one, and return its result."""
        loss = closure() if closure else None
        (group,) = self.param_groups
        for view, parameter in zip(self._views, group["params"], strict=True):
            view.grad = None if parameter.grad is None else _to_real_view(parameter.grad)
        self._soap.param_groups[0]["lr"] = group["lr"]
        self._soap.step()
        self._soap.zero_grad()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Return SOAP's state."""
        return self._soap.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the result `state_dict` of `state_dict()`."""
        self._soap.load_state_dict(state_dict)
        self._share_state()

    def _share_state(self) -> None:
        self.state = self._soap.state


def _to_real_view(tensor: Tensor) -> Tensor:
    return torch.atleast_1d(to_real_view(tensor.resolve_conj()))
