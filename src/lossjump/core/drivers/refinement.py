"""Linearized refinement (the "polish"): least squares in the network's tangent space.

Near a solution, a step is limited by the network's curvature in its weights, not by the range of
its Jacobian. So the MLP is replaced by its first-order expansion, which has no curvature. A step
then needs only enough damping for rounding, and enough points to constrain its many directions.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from lossjump.core.control.actions import Refinement
from lossjump.core.control.error_estimate import ErrorEstimator, ErrorEstimatorState
from lossjump.core.linalg.conjugate_residual import iter_conjugate_residual_steps
from lossjump.core.linalg.linearization import MAX_STEP_BYTES, LinearSolve, StepMemoryError
from lossjump.core.models.model import SupportsLinearization
from lossjump.core.optimizers.levenberg_marquardt import LinearizedProblem
from lossjump.core.random_streams import derive_stream_seed
from lossjump.core.residuals.pde_objective import PDEObjective
from lossjump.core.task import Task


@dataclass(frozen=True)
class RefinementOptions:
    """The options of the passes. A pass is one almost undamped step on new points.

    Attributes:
        max_passes: The most passes.
        rows_per_parameter: The rows of a pass, for a model with up to `max_dense_size` parameters.
        max_dense_size: A larger model gets this many rows. Either way, a pass takes under 2 GB.
        cheap_pass_divisor: The first pass and the cross-check have this many times fewer rows.
        relative_dampings: Fractions of the Gram matrix's diagonal, which are tried in turn.
        trial_iterations: The conjugate residual iterates that are tested on the validation batch.
        min_iteration_ratio: Iterating stops unless a tested iterate lowers the loss to this ratio.
        min_pass_reduction: A pass that lowers the loss by no more than this factor is rejected.
        min_continued_reduction: A pass after the first that lowers it by less is the last.
        predicted_error_reduction: The factor that the passes after the first usually gain.
        cross_check_divisor: The cross-check's step scatters, so it is divided by this.
        frozen_damping_scale: The damping multiplier of the parameters that stay nonlinear.
    """

    max_passes: int = 5
    rows_per_parameter: float = 2.4
    max_dense_size: int = 6000
    cheap_pass_divisor: float = 3
    relative_dampings: tuple[float, ...] = (1e-13, 1e-11, 1e-8)
    trial_iterations: tuple[int, ...] = (1, 3, 8, 20, 48)
    min_iteration_ratio: float = 0.8
    min_pass_reduction: float = 2
    min_continued_reduction: float = 3
    predicted_error_reduction: float = 30
    cross_check_divisor: float = 3
    frozen_damping_scale: float = 1e20


class LinearizedRefinement:
    """Refines the model of `task` from `parameters`.

    It copies the states of `objective` and `error_state`, so that its result can be rejected.
    """

    options = RefinementOptions()

    def __init__(
        self,
        task: Task,
        parameters: Tensor,
        objective: PDEObjective,
        error_state: ErrorEstimatorState,
    ) -> None:
        model = task.network
        assert isinstance(model, SupportsLinearization)
        self._task, self._parameters = (
            replace(task, network=model.linearize(parameters)),
            parameters,
        )
        self._loss_reduction, self._min_sample_factor = 1.0, objective.settings.sample_factor
        # The expansion is invalid at the parameters of the switch, so the proximal centre moves.
        regularizer_state = replace(objective.regularizer.state, reference_parameters=parameters)
        self._objective = PDEObjective(
            self._task, objective.settings, regularizer_state, replace(objective.sampler_state)
        )
        self._estimator = estimator = ErrorEstimator(self._task, parameters)
        estimator.state = replace(error_state, reference_fields=estimator.state.reference_fields)
        is_nonlinear = model.find_nonlinear_parameters(parameters)
        damping_scale = 1 + self.options.frozen_damping_scale * is_nonlinear
        self._damping_scale = damping_scale if is_nonlinear.any() else None

    def run(self, epoch: int, abort_error_ratio: float) -> Refinement:
        """Run the passes, with random streams that follow from `epoch`.

        They stop early at a predicted error over `abort_error_ratio` times the tolerance, or if a
        pass would exceed the memory limit.
        """
        try:
            predicted_error_ratio = self._run_passes(epoch, abort_error_ratio)
        except StepMemoryError:
            predicted_error_ratio = self._compute_error_ratio()
        return Refinement(
            self._task.network,
            self._parameters,
            self._estimator.state,
            self._loss_reduction,
            self._compute_error_ratio(),
            predicted_error_ratio,
        )

    def _run_passes(self, epoch: int, abort_error_ratio: float) -> float:
        options, points, size = self.options, self._task.config.stage.points, len(self._parameters)
        is_dense = size <= options.max_dense_size
        row_count = options.rows_per_parameter * size if is_dense else options.max_dense_size
        factor = row_count / (points.residual + points.initial + points.boundary)
        cheap_factor = factor / options.cheap_pass_divisor
        for index in range(options.max_passes):
            reduction = self._run_pass(
                self._sample_problem(factor if index else cheap_factor, epoch, index)
            )
            is_slow = index > 0 and reduction < options.min_continued_reduction
            is_last = is_slow or index == options.max_passes - 1
            if self._loss_reduction > 1 and (is_last or self._compute_error_ratio() <= 1):
                self._run_cross_check(self._sample_problem(cheap_factor, epoch, index, "check"))
            if (error_ratio := self._compute_error_ratio()) <= 1 or is_last:
                break
            predicted = error_ratio / (1 if index else options.predicted_error_reduction)
            if predicted > abort_error_ratio:
                return predicted
        return error_ratio

    def _compute_error_ratio(self) -> float:
        tolerance = self._task.config.stage.tolerance
        return self._estimator.estimate.compute_error_ratio(tolerance)

    def _sample_problem(self, sample_factor: float, *stream: int | str) -> LinearizedProblem:
        self._objective.sampler.resize(self._task, max(sample_factor, self._min_sample_factor))
        seed = derive_stream_seed(self._task.config.seed, "polish", *stream)
        generator = torch.Generator(self._parameters.device).manual_seed(seed)
        batches = self._objective.sample_batches(self._parameters, generator)
        return LinearizedProblem(batches, self._parameters, self._damping_scale, MAX_STEP_BYTES)

    def _run_pass(self, problem: LinearizedProblem) -> float:
        """Take the best step on `problem` if it gains enough; return its loss reduction."""
        parameters, loss = self._find_best_iterate(problem)
        reduction = problem.loss / (loss + 1e-300)
        if reduction > self.options.min_pass_reduction:
            self._parameters = parameters
            self._loss_reduction *= reduction
            self._objective.keep_candidates()
            mean_residual = problem.validation.loss.compute_mean_absolute(parameters)
            self._estimator.update_estimate(parameters, mean_residual, reduction**-0.5)
        return reduction

    def _find_best_iterate(self, problem: LinearizedProblem) -> tuple[Tensor, float]:
        """Return the parameters with the lowest validation loss, and that loss.

        The penalties only must not outweigh the gain: no step removes the data's noise from them.
        """
        options, validation = self.options, problem.validation
        best_parameters, best_loss = problem.parameters, problem.loss
        for solve in self._iter_solvers(problem):
            steps = iter_conjugate_residual_steps(problem.linearization, solve)
            for count, step in enumerate(islice(steps, options.trial_iterations[-1]), start=1):
                if count not in options.trial_iterations:
                    continue
                parameters, previous_loss = problem.parameters + step, best_loss
                loss = float(validation.loss(parameters).square().sum())
                if (
                    loss < best_loss
                    and loss + float(validation.compute_penalty(parameters)) < problem.objective
                ):
                    best_parameters, best_loss = parameters, loss
                if not best_loss < options.min_iteration_ratio * previous_loss:
                    break
            if best_loss < problem.loss:
                break
        return best_parameters, best_loss

    def _run_cross_check(self, problem: LinearizedProblem) -> None:
        """Widen the error estimate by the step on other points, which reveals amplification."""
        if (solve := next(self._iter_solvers(problem), None)) is None:
            return
        divisor, compute_residuals = self.options.cross_check_divisor, problem.validation.loss
        parameters, step = self._parameters, solve(problem.linearization.residuals) / divisor
        # Only the part of the step counts that leaves the residuals about as small as they are.
        change = float(
            (compute_residuals(parameters + step) - compute_residuals(parameters)).norm()
        )
        fraction = min(1.0, problem.loss**0.5 / (divisor * change + 1e-300))
        self._estimator.widen_estimate(parameters + step * fraction)

    def _iter_solvers(self, problem: LinearizedProblem) -> Iterator[LinearSolve]:
        for damping in self.options.relative_dampings:
            create_solver = problem.linearization.create_damped_solver
            solve = create_solver(damping * problem.loss, relative_jitter=damping)
            if not solve.has_failed():
                yield solve
