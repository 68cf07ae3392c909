"""Interleaves parameter estimation with the solver's steps, where no classical model serves.

In the *joint phase*, the estimated parameters move with the weights, which brings a poor first
guess near the best fit. They are then frozen during the steps, and each review is followed by one
iteration of the outer loop, `ParameterEstimator`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from lossjump.core.control.actions import (
    Action,
    ChangeObjective,
    FitStatus,
    SetParameters,
)
from lossjump.core.control.controller import StepInfo
from lossjump.core.control.error_estimate import REVIEW_INTERVAL
from lossjump.core.inference.estimator import ForwardModel, ParameterEstimator
from lossjump.core.residuals.regularization import ProximalRegularizer


class NetworkModel(ForwardModel, Protocol):
    """A forward model whose `parameters` are the solver's whole parameter vector."""

    parameters: Tensor


@dataclass(frozen=True)
class EstimationOptions:
    """When the joint phase ends, and how a step is measured.

    Attributes:
        steady_change: The joint phase can end once no estimate changed by this much, relative to
            its size, since the last review.
        min_joint_steps: Before this many steps, the loss must also be under the data's misfit.
        max_joint_steps: After this many, the joint phase ends in any case.
        parameters_per_unit_step: A step's length is divided by the square root of the number of
            estimates over this, where that exceeds 1.
    """

    steady_change: float = 0.05
    min_joint_steps: int = 4 * REVIEW_INTERVAL
    max_joint_steps: int = 7 * REVIEW_INTERVAL
    parameters_per_unit_step: int = 2


@dataclass
class EstimationState:
    """The estimates at the last review."""

    previous_estimates: Tensor | None = None


@dataclass
class EstimationSchedule:
    """Ends the joint phase, and then runs `estimator`.

    Attributes:
        field_scales: Each field's scale, which converts the noise to the network's units.
        get_estimates: Returns the estimated entries of a parameter vector.
        get_regularizer: Returns the regularizer, which knows the data's misfit.
        create_forward_model: Returns the forward model that a step has linearized.
    """

    estimator: ParameterEstimator
    field_scales: np.ndarray
    get_estimates: Callable[[Tensor], Tensor]
    get_regularizer: Callable[[], ProximalRegularizer]
    create_forward_model: Callable[[StepInfo], NetworkModel]
    options: EstimationOptions = field(default_factory=EstimationOptions)
    state: EstimationState = field(default_factory=EstimationState)

    def update(self, info: StepInfo) -> list[Action]:
        """Freeze or move the estimates, if `info` is of a review."""
        if not info.is_review_step:
            return []
        if info.objective.are_estimates_frozen:
            return self._run_iteration(info)
        if self._has_joint_phase_ended(info):
            return [ChangeObjective(replace(info.objective, are_estimates_frozen=True))]
        return []

    def _has_joint_phase_ended(self, info: StepInfo) -> bool:
        options, estimates = self.options, self.get_estimates(info.parameters).clone()
        previous, self.state.previous_estimates = self.state.previous_estimates, estimates
        # In the network's units, a constant is 0 at its first guess and -1 where it vanishes.
        change = estimates - (torch.zeros_like(estimates) if previous is None else previous)
        is_steady = bool((change.abs() / (1 + estimates).abs()).max() < options.steady_change)
        min_misfit = float(self.get_regularizer().misfit.nan_to_num(math.inf).min())
        is_solved = info.losses[-1] < min_misfit or info.index > options.min_joint_steps
        return (is_steady and is_solved) or info.index > options.max_joint_steps

    def _run_iteration(self, info: StepInfo) -> list[Action]:
        options, model = self.options, self.create_forward_model(info)
        result = self.estimator.step(model)
        data_error = float(
            (result.inlier_mask / (result.noise / self.field_scales) ** 2).sum() ** -0.5
        )
        unit_count = max(1.0, len(result.parameters) / options.parameters_per_unit_step)
        status = FitStatus(data_error, result.standardized_step_length / unit_count**0.5)
        return [status, SetParameters(model.parameters)]
