"""Trains an operator by fitting it to the outputs that solve its residual."""

import math
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from lossjump.core.drivers.callables.output_targets import OutputSpace
from lossjump.core.optimizers.soap import create_soap
from lossjump.core.residuals.module_problem import ModuleProblem
from lossjump.core.termination import TerminationReason


@dataclass(frozen=True)
class OutputFitOptions:
    """The solver's constants. The *misfit* is the outputs' mean square distance from the targets.

    Attributes:
        max_steps: The default limit on the steps.
        learning_rate: SOAP's rate at the first misfit.
        warmup_steps: The number of steps over which the rate rises to that.
        rate_exponent: The rate is proportional to this power of the lowest misfit.
        rate_reduction: The divisor of the rate after a step is undone, or after an oscillation.
        oscillation_steps: This many steps without a new lowest misfit are an oscillation.
        max_misfit_ratio: A step is undone if its misfit is over this multiple of the first.
        refresh_reduction: The targets are recomputed once the misfit has fallen by this factor.
        stall_window: They are also recomputed after this many steps without progress.
        stall_reduction: The factor by which a misfit must fall to count as progress.
    """

    max_steps: int = 2000
    learning_rate: float = 1e-3
    warmup_steps: int = 20
    rate_exponent: float = 0.25
    rate_reduction: float = 2.0
    oscillation_steps: int = 20
    max_misfit_ratio: float = 1.2
    refresh_reduction: float = 300.0
    stall_window: int = 100
    stall_reduction: float = 1.3


class OutputFit:
    """Alternates between a Gauss-Newton step in `space` and fitting the module of `problem` to it.

    The misfit weighs every mode of the error equally, as a data loss does, so there is no jump. It
    takes at most `max_steps` steps, or by default those of its options.
    """

    name: ClassVar[str] = "output_fit"
    log_interval: ClassVar[int] = 10
    may_stop_early: ClassVar[bool] = True
    options = OutputFitOptions()

    def __init__(self, problem: ModuleProblem, space: OutputSpace, max_steps: int | None) -> None:
        self._problem, self._space = problem, space
        self.max_steps = max_steps or self.options.max_steps
        self._optimizer = create_soap(problem.parameters, self.options.learning_rate)
        self._rate = self.options.learning_rate
        self._steps_without_progress = self._steps_since_lowest = 0
        self._reference_misfit = math.inf
        self._initial_misfit = self._refresh_targets()

    @classmethod
    def try_create(cls, problem: ModuleProblem, max_steps: int | None) -> Self | None:
        """Return the solver of `problem` with `max_steps`, or None if it has no output space."""
        space = OutputSpace.try_create(problem)
        solver = cls(problem, space, max_steps) if space else None
        return solver if solver and solver._initial_misfit else None

    def step(self, step_index: int) -> TerminationReason | None:
        """Take the step `step_index`, and return the reason if it was the last."""
        options = self.options
        self._update_parameters(step_index)
        misfit = self._evaluate_misfit()
        self._steps_without_progress += 1
        self._steps_since_lowest += 1
        if misfit < self._lowest_misfit:
            self._record_lowest_misfit(misfit)
        elif not misfit <= options.max_misfit_ratio * max(self._initial_misfit, self._start_misfit):
            self._rate /= options.rate_reduction
            self._restore_best_parameters()
        elif self._steps_since_lowest % options.oscillation_steps == 0:
            self._rate /= options.rate_reduction
        if misfit * options.stall_reduction < self._reference_misfit:
            self._reference_misfit, self._steps_without_progress = misfit, 0

        is_fitted = self._lowest_misfit * options.refresh_reduction <= self._start_misfit
        if step_index + 1 == self.max_steps:
            self._restore_best_parameters()
        elif is_fitted or self._steps_without_progress >= options.stall_window:
            self._restore_best_parameters()
            previous_start_misfit = self._start_misfit
            start_misfit = self._refresh_targets()
            has_gained = is_fitted or start_misfit * options.stall_reduction < previous_start_misfit
            if not (start_misfit and has_gained):
                return TerminationReason.STALLED
        return None

    def _update_parameters(self, step_index: int) -> None:
        options = self.options
        warmup = min(1.0, (step_index + 1) / options.warmup_steps)
        decay = min(1.0, self._lowest_misfit / self._initial_misfit) ** options.rate_exponent
        self._optimizer.param_groups[0]["lr"] = self._rate * warmup * decay
        self._optimizer.zero_grad()
        # SOAP's epsilon is absolute, so the loss is made independent of the outputs' units.
        (self._misfit / self._initial_misfit).backward(inputs=self._problem.parameters)
        self._optimizer.step()

    def _evaluate_misfit(self) -> float:
        """Return the misfit, and keep its graph for the next update."""
        self._misfit: Tensor = (self._space.compute_outputs() - self._targets).square().mean()
        return float(self._misfit.detach())

    def _refresh_targets(self) -> float:
        """Compute new targets at the current weights, and return their misfit."""
        self._targets = self._space.compute_targets()
        self._start_misfit = self._reference_misfit = misfit = self._evaluate_misfit()
        self._steps_without_progress = 0
        self._record_lowest_misfit(misfit)
        return misfit if math.isfinite(misfit) else 0.0

    def _record_lowest_misfit(self, misfit: float) -> None:
        self._lowest_misfit, self._steps_since_lowest = misfit, 0
        self._best_parameters = [each.detach().clone() for each in self._problem.parameters]

    def _restore_best_parameters(self) -> None:
        with torch.no_grad():
            for each, best in zip(self._problem.parameters, self._best_parameters, strict=True):
                each.copy_(best)
        self._evaluate_misfit()
