"""Relaxes the proximal penalty, and after it the data penalty, when they limit the steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import Tensor

from lossjump.core.control.actions import Action, ChangeObjective
from lossjump.core.control.controller import StepInfo
from lossjump.core.control.error_estimate import REVIEW_INTERVAL
from lossjump.core.control.loss_history import compute_loss_reduction
from lossjump.core.optimizers.levenberg_marquardt import LMStep
from lossjump.core.residuals.transfers import read_tensors


@dataclass(frozen=True)
class RegularizationOptions:
    """When a penalty is relaxed, and by how much.

    The *loss ratio* is the predicted loss after a step without the penalties, over that with them.

    Attributes:
        check_interval: Steps between two checks, unless the last one relaxed the proximal term.
        slow_step_ratio: Only a step that leaves more than this fraction of the loss is checked.
        max_loss_ratio: A penalty is relaxed at a loss ratio up to this.
        strong_loss_ratio: At a loss ratio up to this, it is relaxed by `strong_factor`.
        factor: The usual divisor of the penalty's weight.
        strong_factor: The larger divisor.
        stalled_reduction: If the loss fell by less over a review interval, a dominant proximal
            term is relaxed at any loss ratio: it keeps the damping high, and so hides the gain.
        data_reduction: The data term is relaxed only if the loss fell by less over that interval.
        negligible_proximal_ratio: The data term's turn comes once the proximal weight is under this
            fraction of its own.
        tikhonov_iterations: Those of the two predicted steps.
    """

    check_interval: int = 4
    slow_step_ratio: float = 0.5
    max_loss_ratio: float = 0.6
    strong_loss_ratio: float = 0.3
    factor: float = 3
    strong_factor: float = 10
    stalled_reduction: float = 1.3
    data_reduction: float = 3.0
    negligible_proximal_ratio: float = 1e-3
    tikhonov_iterations: int = 3


@dataclass
class RegularizationState:
    """The number of steps that count towards `check_interval`."""

    steps_since_check: int = 0


def predict_loss_ratio(step: LMStep, tikhonov_iterations: int) -> float:
    """Return the linearized loss after `step` without its penalties, over that with them.

    Both solves take `tikhonov_iterations`. The result is 1 if either fails.
    """
    linearization, losses = step.problem.linearization, []
    for include_regularization in (True, False):
        solve = linearization.create_damped_solver(
            step.factorized_damping,
            include_regularization=include_regularization,
            tikhonov_iterations=tikhonov_iterations,
        )
        residuals = linearization.residuals + linearization.matvec(solve(linearization.residuals))
        losses.append(residuals[: linearization.loss_row_count].square().sum())
    regularized, unregularized = read_tensors(losses)
    if math.isnan(regularized + unregularized):
        return 1.0
    return unregularized / regularized if regularized else 0.0


@dataclass
class RegularizationSchedule:
    """Multiplies R^2, or divides the data weight factor.

    Attributes:
        get_weights: Returns the weights of the proximal term and of the data term, (2, fields).
        can_relax_data: Returns whether the data are the only remaining explanation of a stall. They
            must not yield to wrong constants, nor while new waves may still help.
        predict_loss_ratio: Takes a step and the Tikhonov iterations.
    """

    get_weights: Callable[[], Tensor]
    can_relax_data: Callable[[], bool]
    predict_loss_ratio: Callable[[LMStep, int], float] = predict_loss_ratio
    options: RegularizationOptions = field(default_factory=RegularizationOptions)
    state: RegularizationState = field(default_factory=RegularizationState)

    def update(self, info: StepInfo) -> list[Action]:
        """Relax one penalty if the step in `info` was slow, and would gain without them."""
        options, state, losses, settings = self.options, self.state, info.losses, info.objective
        state.steps_since_check += 1
        is_slow = len(losses) > 1 and losses[-1] > options.slow_step_ratio * losses[-2]
        is_due = state.steps_since_check >= options.check_interval
        if not (info.step.problem.training.regularization_terms and is_slow and is_due):
            return []
        state.steps_since_check = 0
        loss_ratio = self.predict_loss_ratio(info.step, options.tikhonov_iterations)
        reduction = compute_loss_reduction(losses, REVIEW_INTERVAL)
        proximal_weight, data_weight = self.get_weights().amax(1).tolist()
        is_blocked = reduction < options.stalled_reduction and proximal_weight > 1 + data_weight
        if loss_ratio > options.max_loss_ratio and not is_blocked:
            return []
        factor = options.factor if loss_ratio > options.strong_loss_ratio else options.strong_factor
        if proximal_weight > options.negligible_proximal_ratio * data_weight:
            state.steps_since_check = options.check_interval - 1
            radius_squared = tuple(factor * each for each in settings.proximal_radius_squared)
            return [ChangeObjective(replace(settings, proximal_radius_squared=radius_squared))]
        if reduction < options.data_reduction and self.can_relax_data():
            relaxed = settings.data_weight_factor / factor
            return [ChangeObjective(replace(settings, data_weight_factor=relaxed))]
        return []
