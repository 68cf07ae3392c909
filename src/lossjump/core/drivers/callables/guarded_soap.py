"""Guarded SOAP, which trains any module on any residual."""

from typing import ClassVar

from lossjump.core.optimizers.guarded import GuardedOptimizer
from lossjump.core.optimizers.soap import create_soap
from lossjump.core.residuals.module_problem import ModuleProblem
from lossjump.core.termination import TerminationReason

STEP_COUNT = 2000
LEARNING_RATE = 3e-3  # the guard shortens the steps of a model for which this is too large


class GuardedSoap:
    """Trains `problem` for `max_steps` steps, or STEP_COUNT. In the last half, the rate decays."""

    name: ClassVar[str] = "guarded_soap"
    log_interval: ClassVar[int] = 10
    may_stop_early: ClassVar[bool] = False

    def __init__(self, problem: ModuleProblem, max_steps: int | None) -> None:
        self._problem, self.max_steps = problem, max_steps or STEP_COUNT
        self._optimizer = GuardedOptimizer(
            create_soap(problem.parameters, LEARNING_RATE),
            problem.call_predict,
            problem.validation_mse,
        )
        # SOAP's epsilon is absolute, so the loss is made independent of the residual's units.
        self._initial_loss = float(problem.compute_loss("training", 0).detach()) or 1.0

    def step(self, step_index: int) -> TerminationReason | None:
        """Take the step `step_index`."""
        rate_factor = min(1.0, 2 * (1 - step_index / self.max_steps))
        self._optimizer.param_groups[0]["lr"] = rate_factor * LEARNING_RATE
        self._optimizer.zero_grad()
        loss = self._problem.compute_loss("training", step_index) / self._initial_loss
        loss.backward(inputs=self._problem.parameters)
        self._optimizer.step(loss=loss)
        return None
