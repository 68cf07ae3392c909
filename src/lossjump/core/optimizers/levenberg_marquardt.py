"""One stochastic Levenberg-Marquardt step.

The step is computed on a training batch and accepted on an independent validation batch, so
overfitting the training points does not count as progress.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lossjump.core.linalg.linearization import Linearization
from lossjump.core.residuals.system import StepBatches
from lossjump.core.residuals.transfers import read_tensors


@dataclass(frozen=True)
class LevenbergMarquardtOptions:
    """The step's options. A damping is given as a multiple of the objective.

    Attributes:
        min_damping: The lower bound of the damping.
        max_damping: Its upper bound.
        damping_factor: The ratio between the damping and that which is factorized.
        momentum: The damping pulls the step towards this multiple of the previous step.
        use_geodesic_acceleration: Whether a step cancels the residuals' second derivative.
        difference_fraction: The fraction of a step over which that derivative is differenced.
        max_halvings: The most times that the line search halves a step.
        max_successful_halvings: A step that needs more halvings does not lower the damping.
    """

    min_damping: float = 1e-5
    max_damping: float = 1e6
    damping_factor: float = 2.5
    momentum: float = 0.9
    use_geodesic_acceleration: bool = True
    difference_fraction: float = 0.1
    max_halvings: int = 3
    max_successful_halvings: int = 1


@dataclass
class LevenbergMarquardtState:
    """The damping as a multiple of the objective, and the previous step if there was one."""

    relative_damping: float = 3.0
    previous_step: Tensor | None = None


class LinearizedProblem:
    """`batches`, with the training system linearized at `parameters`.

    `damping_scale` and `max_bytes` are those of `Linearization`.

    Attributes:
        loss: The loss on the validation batch.
        objective: That plus the penalties on the same batch. It is never zero.
    """

    def __init__(
        self,
        batches: StepBatches,
        parameters: Tensor,
        damping_scale: Tensor | None = None,
        max_bytes: float = math.inf,
    ) -> None:
        self.training, self.validation, loss = batches
        self.parameters = parameters
        self.free_count = len(parameters if damping_scale is None else damping_scale)
        self.linearization = Linearization(self.training, parameters, damping_scale, max_bytes)
        self.loss, penalty = read_tensors([loss, self.validation.compute_penalty(parameters)])
        self.objective = self.loss + penalty + 1e-300


@dataclass(frozen=True)
class LMStep:
    """The result of a step on `problem`.

    Attributes:
        parameters: The new parameters, or the old ones if no trial lowered the objective.
        factorized_damping: The absolute damping whose Cholesky factor the linearization holds.
        next_damping: The absolute damping that the step recommends, before its bounds.
    """

    problem: LinearizedProblem
    parameters: Tensor
    factorized_damping: float
    next_damping: float


class _Trial(NamedTuple):
    objective: float
    parameters: Tensor
    halvings: int


class LevenbergMarquardt:
    """Minimizes |r + J d|^2 + damping |d - momentum d_previous|^2, by `options`.

    A batch has fewer rows than there are parameters. In the null space of its J, the step continues
    the previous one, which was computed on other points. `state` is updated in place.
    """

    def __init__(self, options: LevenbergMarquardtOptions, state: LevenbergMarquardtState) -> None:
        self.options, self.state = options, state

    def step(self, problem: LinearizedProblem) -> LMStep:
        """Return the trial with the lowest validation objective on `problem`."""
        options, state = self.options, self.state
        damping = state.relative_damping * problem.objective
        factorized_damping = damping * options.damping_factor
        momentum = torch.zeros_like(problem.parameters)
        if state.previous_step is not None:
            free = slice(problem.free_count)
            momentum[free] = options.momentum * state.previous_step[free]
        residuals = problem.linearization.residuals + problem.linearization.matvec(momentum)
        trials: list[_Trial] = []
        full_steps: list[Tensor] = []
        # Iterated Tikhonov gives a lower damping from the same factor, so that is tried first.
        for iterations in (round(options.damping_factor**2), 1):
            failed_steps = full_steps.copy()
            velocity, acceleration = self._compute_path(
                problem, residuals, momentum, factorized_damping, iterations
            )
            trials += self._search_line(problem, velocity, acceleration)
            full_steps.append(problem.parameters + velocity + acceleration / 2)
            # Keep the lowest damping that succeeds; that of the best trial would only ever grow.
            if any(trial.halvings <= options.max_successful_halvings for trial in trials):
                if not _has_training_decrease(problem, failed_steps):
                    damping = factorized_damping / iterations
                break
        else:
            if not _has_training_decrease(problem, full_steps):
                damping *= options.damping_factor**2
        best = min(trials, key=lambda trial: trial.objective, default=None)
        parameters = best.parameters if best else problem.parameters
        state.previous_step = parameters - problem.parameters
        state.relative_damping = min(
            max(damping / problem.objective, options.min_damping), options.max_damping
        )
        return LMStep(problem, parameters, factorized_damping, damping)

    def _compute_path(
        self,
        problem: LinearizedProblem,
        residuals: Tensor,
        momentum: Tensor,
        damping: float,
        iterations: int,
    ) -> tuple[Tensor, Tensor]:
        """Return the velocity and the geodesic acceleration.

        If Cholesky fails, the velocity is NaN, so no trial is accepted.
        """
        linearization = problem.linearization
        solve = linearization.create_damped_solver(damping, tikhonov_iterations=iterations)
        velocity = momentum + solve(residuals)
        if not self.options.use_geodesic_acceleration:
            return velocity, torch.zeros_like(velocity)
        fraction = self.options.difference_fraction
        perturbed = problem.training(problem.parameters + fraction * velocity)
        secant = (perturbed - linearization.residuals) / fraction
        return velocity, solve(2 * (secant - linearization.matvec(velocity)) / fraction)

    def _search_line(
        self, problem: LinearizedProblem, velocity: Tensor, acceleration: Tensor
    ) -> list[_Trial]:
        """Halve the step while that lowers the objective, until a halved step is acceptable."""
        trials, previous_objective = [], math.inf
        for trial in self._iter_trials(problem, velocity, acceleration):
            if trial.objective > previous_objective:
                break
            if math.isfinite(trial.objective):
                previous_objective = trial.objective
            if trial.objective < problem.objective:
                trials.append(trial)
                if trial.halvings:
                    break
        return trials

    def _iter_trials(
        self, problem: LinearizedProblem, velocity: Tensor, acceleration: Tensor
    ) -> Iterator[_Trial]:
        """Yield the full step, then each halving. Every search needs two, so those share a read."""
        halving_counts = range(self.options.max_halvings + 1)
        for group in (halving_counts[:2], *([count] for count in halving_counts[2:])):
            candidates = [
                problem.parameters + 0.5**count * velocity + 0.25**count / 2 * acceleration
                for count in group
            ]
            objectives = [problem.validation.compute_objective(each) for each in candidates]
            yield from map(_Trial, read_tensors(objectives), candidates, group)


def _has_training_decrease(problem: LinearizedProblem, candidates: list[Tensor]) -> bool:
    """A step that fails only on the validation batch needs more points, not more damping."""
    residuals = problem.linearization.residuals
    return any(
        problem.training.compute_objective(each) < residuals @ residuals for each in candidates
    )
