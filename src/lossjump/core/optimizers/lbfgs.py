"""torch's L-BFGS on fixed points."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lossjump.core.optimizers.optimizer import Optimizer
from lossjump.core.residuals.objective import Objective
from lossjump.core.task import Task
from lossjump.core.termination import TerminationReason

# torch drops curvature pairs below an absolute 1e-10, so the loss is scaled to start at this value.
_INITIAL_SCALED_LOSS = 1e6


class LBFGS(Optimizer):
    """L-BFGS with a strong Wolfe line search on the loss of `task`. One epoch is ten iterations.

    `parameters` is updated in place. `saved` is a `state_dict()`, or empty.
    """

    def __init__(self, task: Task, parameters: Tensor, saved: Mapping[str, Any]) -> None:
        super().__init__(task, parameters)
        self._objective = Objective(task)
        loss = float(self._objective.compute_gradient(parameters, with_loss=True)[-1].abs())
        initial_scale = _INITIAL_SCALED_LOSS / loss if 0 < loss < math.inf else 1.0
        self._loss_scale: float = saved.get("gain", initial_scale)
        self._optimizer = torch.optim.LBFGS(
            [parameters],
            max_iter=10,
            max_eval=50,
            history_size=50,
            tolerance_grad=0,
            tolerance_change=1e-15,
            line_search_fn="strong_wolfe",
        )
        if "memory" in saved:
            groups = self._optimizer.state_dict()["param_groups"]
            self._optimizer.load_state_dict({"state": {0: saved["memory"]}, "param_groups": groups})

    def state_dict(self) -> dict[str, Any]:
        """Return the loss's scale as `gain`, and torch's own state as `memory`."""
        return {"gain": self._loss_scale, "memory": self._optimizer.state[self.parameters]}

    def step(self, epoch: int) -> TerminationReason | None:
        """Run ten iterations. They do not depend on `epoch`."""
        previous = self.parameters.clone()
        self._optimizer.step(self._evaluate_loss)
        is_unchanged = torch.equal(previous, self.parameters)
        return TerminationReason.LINE_SEARCH_FAILED if is_unchanged else None

    def _evaluate_loss(self) -> float:
        scaled = self._loss_scale * self._objective.compute_gradient(
            self.parameters, with_loss=True
        )
        self.parameters.grad = scaled[:-1]
        return float(scaled[-1])
