"""Guarded Gauss-Newton for a pointwise network whose residual is a Python function."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from lossjump.core.control.regularization_schedule import RegularizationOptions, predict_loss_ratio
from lossjump.core.models.autograd_factors import (
    ParameterGroups,
    compute_row_factors,
    group_parameters,
)
from lossjump.core.optimizers.levenberg_marquardt import (
    LevenbergMarquardt,
    LevenbergMarquardtOptions,
    LevenbergMarquardtState,
    LinearizedProblem,
    LMStep,
)
from lossjump.core.random_streams import derive_stream_seed
from lossjump.core.residuals.callable_residuals import (
    CallableResiduals,
    ModuleParameters,
    select_rows,
)
from lossjump.core.residuals.module_problem import ModuleProblem, are_terms_equal
from lossjump.core.residuals.output_checks import to_real_outputs
from lossjump.core.residuals.system import ResidualSystem, StepBatches
from lossjump.core.termination import TerminationReason

MAX_WEIGHT_COUNT = 2_000_000  # a step keeps about ten float64 copies of the weights


@dataclass(frozen=True)
class CallableGaussNewtonOptions:
    """The solver's constants. R is the radius of the proximal term, as in `ProximalRegularizer`.

    Attributes:
        max_steps: The default limit on the steps.
        loss_rows: The number of residuals that a step samples.
        output_rows: The number of outputs that it samples for the proximal term.
        probe_rows: The number of residuals on which the Jacobian's factors are verified.
        max_gram_operations: The most floating-point operations for a step's Gram matrix.
        initial_radius: The first R^2, over `validation_mse`.
        max_output_change: The largest mean square change of the outputs in a step, over the
            larger of `validation_mse` and their mean square drift so far.
        difference_fraction: That of `LevenbergMarquardtOptions`. It is larger here, because a
            float32 module's rounding would swamp a short difference.
        blocked_steps: If the loss has hardly fallen after this many steps, `validation_mse` was
            too small, and R grows at each step.
        stall_reduction: The run ends if the loss falls by less than this factor over a window.
        stall_window: That window's number of steps.
        early_stall_window: The same until the loss has fallen by `early_reduction`, as a network
            that has to form new features starts with a plateau.
        early_reduction: See `early_stall_window`.
    """

    max_steps: int = 300
    loss_rows: int = 800
    output_rows: int = 128
    probe_rows: int = 2000
    max_gram_operations: float = 2e11
    initial_radius: float = 2.0
    max_output_change: float = 0.15
    difference_fraction: float = 0.5
    blocked_steps: int = 15
    stall_reduction: float = 2.0
    stall_window: int = 15
    early_stall_window: int = 60
    early_reduction: float = 1e3


@dataclass(frozen=True, kw_only=True)
class _BoundedSystem(ResidualSystem):
    """A system whose objective is infinite where `is_allowed`, after its evaluation, is false."""

    is_allowed: Callable[[], Tensor]

    def compute_objective(self, parameters: Tensor) -> Tensor:
        objective = super().compute_objective(parameters)
        return objective.where(self.is_allowed(), math.inf)


class CallableGaussNewton:
    """Levenberg-Marquardt on `problem`, with a proximal term on its outputs.

    `groups` say how its parameters are differentiated. It takes at most `max_steps` steps, or by
    default those of its options.
    """

    name: ClassVar[str] = "gauss_newton"
    log_interval: ClassVar[int] = 1
    may_stop_early: ClassVar[bool] = True
    options = CallableGaussNewtonOptions()
    relaxation = RegularizationOptions()

    def __init__(
        self, problem: ModuleProblem, groups: ParameterGroups, max_steps: int | None
    ) -> None:
        self._problem, self.max_steps = problem, max_steps or self.options.max_steps
        self._module = ModuleParameters(problem.parameters, groups)
        self._parameters = self._module.flatten()
        self._method = LevenbergMarquardt(
            LevenbergMarquardtOptions(difference_fraction=self.options.difference_fraction),
            LevenbergMarquardtState(),
        )
        self._radius_squared = self.options.initial_radius * problem.validation_mse
        self._latest_outputs = problem.initial_outputs
        self._losses: list[float] = []

    @classmethod
    def try_create(cls, problem: ModuleProblem, max_steps: int | None) -> Self | None:
        """Return the solver of `problem` with `max_steps`, or None unless its steps are cheap."""
        options, parameters = cls.options, problem.parameters
        is_precise = all(p.dtype in (torch.float32, torch.float64) for p in parameters)
        if not is_precise or sum(p.numel() for p in parameters) > MAX_WEIGHT_COUNT:
            return None
        terms, outputs = problem.compute_terms("probe"), to_real_outputs(problem.call_predict())
        # A step evaluates the same points several times.
        if not are_terms_equal(terms, problem.compute_terms("probe")):
            return None
        blocks = [
            *select_rows(terms, options.loss_rows, seed=0),
            *select_rows([outputs], options.output_rows, seed=0),
        ]
        try:
            probe_blocks = select_rows([*terms, outputs], options.probe_rows, seed=0)
            if (groups := group_parameters(probe_blocks, parameters)) is None:
                return None
            layers_by_block = [compute_row_factors(b, parameters, groups).layers for b in blocks]
        except RuntimeError:  # an operation has no higher derivative, or its graph is opaque
            return None
        operation_count = sum(
            sum(g[0].numel() for g, _ in layer) ** 2 * sum(map(len, layer[0]))
            for layer in zip(*layers_by_block, strict=True)
        )
        is_cheap = operation_count <= options.max_gram_operations
        return cls(problem, groups, max_steps) if is_cheap else None

    def step(self, step_index: int) -> TerminationReason | None:
        """Take the step `step_index`, and return the reason if it was the last."""
        problem = LinearizedProblem(self._create_batches(step_index), self._parameters)
        if not math.isfinite(problem.objective):
            return TerminationReason.NON_FINITE_LOSS
        step = self._method.step(problem)
        self._parameters = step.parameters
        self._module.load(step.parameters)
        self._losses.append(problem.loss)
        self._relax_proximal_term(step)
        return TerminationReason.STALLED if self._has_stalled() else None

    def _create_batches(self, step_index: int) -> StepBatches:
        """Return a sample of rows that defines a step, and all rows at other points to judge it."""
        problem, options, module = self._problem, self.options, self._module
        seed = derive_stream_seed(problem.seed, "rows", step_index)

        def create_loss(stream: str, row_count: int | None) -> CallableResiduals:
            return CallableResiduals(
                module,
                lambda: select_rows(problem.compute_terms(stream, step_index), row_count, seed),
            )

        validation_residuals = create_loss("validation", None)
        loss = validation_residuals(self._parameters).square().sum()
        scale, start_outputs = math.sqrt(loss / self._radius_squared), problem.compute_outputs()

        def create_penalty(row_count: int | None) -> CallableResiduals:
            @torch.enable_grad()
            def compute_blocks() -> list[Tensor]:
                outputs = to_real_outputs(problem.call_predict())
                self._latest_outputs = outputs.detach()
                return select_rows([scale * (outputs - problem.initial_outputs)], row_count, seed)

            return CallableResiduals(module, compute_blocks)

        drift = (start_outputs - problem.initial_outputs).square().mean()
        max_change = options.max_output_change * drift.clamp(min=problem.validation_mse)

        def is_change_allowed() -> Tensor:
            return (self._latest_outputs - start_outputs).square().mean() <= max_change

        training = _BoundedSystem(
            create_loss("training", options.loss_rows),
            [create_penalty(options.output_rows)],
            is_allowed=is_change_allowed,
        )
        validation = _BoundedSystem(
            validation_residuals, [create_penalty(None)], is_allowed=is_change_allowed
        )
        return StepBatches(training, validation, loss)

    def _relax_proximal_term(self, step: LMStep) -> None:
        """Enlarge the radius if progress is slow, and `step` would gain without the term."""
        options, losses = self.relaxation, self._losses
        is_blocked = losses[-1] * options.stalled_reduction > losses[0]
        if is_blocked and len(losses) > self.options.blocked_steps:
            self._radius_squared *= options.strong_factor
        elif len(losses) > 1 and losses[-1] > options.slow_step_ratio * losses[-2]:
            loss_ratio = predict_loss_ratio(step, options.tikhonov_iterations)
            if loss_ratio <= options.max_loss_ratio:
                is_strong = loss_ratio <= options.strong_loss_ratio
                self._radius_squared *= options.strong_factor if is_strong else options.factor

    def _has_stalled(self) -> bool:
        options, losses = self.options, self._losses
        is_early = min(losses) * options.early_reduction > losses[0]
        window = options.early_stall_window if is_early else options.stall_window
        if len(losses) <= window:
            return False
        return min(losses[-window:]) * options.stall_reduction >= min(losses[:-window])
