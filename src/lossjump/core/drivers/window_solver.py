"""One attempt at one time window: its task, its initial weights, and its steps."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lossjump.core.control.error_estimate import REVIEW_INTERVAL
from lossjump.core.control.loss_history import compute_loss_reduction
from lossjump.core.control.refinement_schedule import RefinementSchedule
from lossjump.core.drivers.a_posteriori import estimate_a_posteriori_errors
from lossjump.core.drivers.pde_solver import PDEResidualSolver
from lossjump.core.models.composite import CompositeModel
from lossjump.core.models.jets import plan_jets
from lossjump.core.models.piecewise import Piece, PieceEvaluator
from lossjump.core.observations import Dataset
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.time_window import list_state_derivatives, restrict_to_window
from lossjump.core.pde.units import choose_units, nondimensionalize_problem
from lossjump.core.task import Task
from lossjump.core.termination import TerminationReason

_STATE_CHUNK_SIZE = 3000  # points in one forward pass


@dataclass(frozen=True)
class WindowSolverOptions:
    """The options of an attempt.

    Attributes:
        max_step_count: The most steps of an attempt, before its refinement.
        abort_step_count: From this many steps on, an attempt can be aborted.
        abort_error: It is aborted with an estimated error over this fraction of the spreads.
        max_refinement_error: With an estimated error under this fraction, the steps can end early.
        refinement_gain: They end once the RMS residual is under this many times the target error.
        min_loss_reduction: They also end if the loss fell by less since the last review.
        initial_point_factor: The multiplier of the stage's number of initial points.
        inherited_error_fraction: The target error is at least this fraction of the last window's
            error.
        max_target_error: The upper bound of that.
        min_scale_error_ratio: A field keeps its previous scale if the new one would be under this
            many times the last local error, as only that error is left of it.
    """

    max_step_count: int = 60
    abort_step_count: int = 30
    abort_error: float = 0.1
    max_refinement_error: float = 0.01
    refinement_gain: float = 100
    min_loss_reduction: float = 3
    initial_point_factor: int = 2
    inherited_error_fraction: float = 0.1
    max_target_error: float = 1e-3
    min_scale_error_ratio: float = 100


@dataclass(frozen=True)
class SolvedWindow:
    """What the next window needs of an accepted one. Errors are in the user's units.

    Attributes:
        piece: The model, in the user's units.
        parameters: Its weights.
        perturbations: Directions in the weights, (weights, k), along which the fields change by
            samples of their error.
        local_errors: Each field's RMS error, if the initial state were exact.
        errors: Each field's RMS error, including that of the initial state.
    """

    piece: Piece
    parameters: Tensor
    perturbations: Tensor
    local_errors: np.ndarray
    errors: np.ndarray

    def evaluate_state(self, problem: PDE, points: np.ndarray) -> np.ndarray:
        """Return the state derivatives of `problem` at `points`, as (derivatives, n)."""
        state = list_state_derivatives(problem)
        jets = plan_jets(problem, [problem.get_symbol(*derivative) for derivative in state])[0]
        evaluator = PieceEvaluator(self.piece, jets, self.parameters)
        chunks = self.parameters.new_tensor(points.T.copy()).split(_STATE_CHUNK_SIZE, dim=1)
        outputs = torch.cat([evaluator.forward(self.parameters, each)[0] for each in chunks], dim=2)
        rows = [outputs[field, jets.channels.index(((index, 1.0),))] for field, index in state]
        return torch.stack(rows).cpu().numpy()


class WindowSolver:
    """Solves the problem of `task` for the times in `interval`, with random streams from `seed`.

    `previous` is the window before it, or None for the first.

    Attributes:
        solver: The solver of the window's own task.
        step_count: The steps that `solve` took.
    """

    options = WindowSolverOptions()

    def __init__(
        self, task: Task, interval: tuple[float, float], previous: SolvedWindow | None, seed: int
    ) -> None:
        window_task = self._create_task(task, interval, previous, seed)
        self.solver = PDEResidualSolver(window_task, _initialize_weights(window_task, previous), {})
        self.step_count = 0
        # A refinement costs as much as all the steps, so there are no trials before the final one.
        controllers = self.solver.controllers
        self.solver.controllers = [c for c in controllers if not isinstance(c, RefinementSchedule)]
        self._can_refine = len(self.solver.controllers) < len(controllers)

    def solve(self) -> np.ndarray:
        """Take the steps, and return each field's estimated RMS error in the window's units."""
        options, solver = self.options, self.solver
        failure = np.full(len(solver.task.problem.fields), math.inf)
        while not solver.termination and self.step_count < options.max_step_count:
            if solver.step(self.step_count) == TerminationReason.NON_FINITE_LOSS:
                return failure
            self.step_count += 1
            relative_error = solver.error_estimator.estimate.compute_error_ratio(1.0)
            if self.step_count >= options.abort_step_count and relative_error > options.abort_error:
                return failure
            if relative_error <= options.max_refinement_error and self._is_refinement_due():
                break
        solver.finalize(self.step_count)
        others = (each.errors for each in estimate_a_posteriori_errors(solver))
        errors = np.fmax.reduce([solver.error_estimator.estimate.errors, *others])
        return np.where(np.isnan(errors), failure, errors)

    def _is_refinement_due(self) -> bool:
        options, losses = self.options, self.solver.state.losses
        if not (self._can_refine and losses) or self.step_count % REVIEW_INTERVAL:
            return False
        max_residual = options.refinement_gain * self.solver.task.config.stage.tolerance
        is_slow = compute_loss_reduction(losses, REVIEW_INTERVAL) < options.min_loss_reduction
        return is_slow or losses[-1] <= max_residual**2

    def _create_task(
        self, task: Task, interval: tuple[float, float], previous: SolvedWindow | None, seed: int
    ) -> Task:
        options, config, tolerance = self.options, task.config, task.config.stage.tolerance
        evaluate_state = (
            partial(previous.evaluate_state, task.original_problem) if previous else None
        )
        original = restrict_to_window(task.original_problem, *interval, evaluate_state)
        no_rows = task.data.scoring.select_rows(np.arange(0))
        units = choose_units("scaled", original, no_rows)
        if previous:
            is_noise = units.fields.scale < options.min_scale_error_ratio * previous.local_errors
            scale = np.where(is_noise, previous.piece.fields.scale, units.fields.scale)
            units = replace(units, fields=replace(units.fields, scale=tuple(scale.tolist())))
            inherited = options.inherited_error_fraction * float((previous.errors / scale).min())
            tolerance = max(tolerance, min(inherited, options.max_target_error))
        problem = nondimensionalize_problem(original, units)
        settings = config.network.model_copy(update={"units": "scaled"})
        initial_count = options.initial_point_factor * config.stage.points.initial
        return replace(
            task,
            config=config.model_copy(update={"network": settings, "seed": seed}),
            original_problem=original,
            problem=problem,
            data=Dataset(no_rows, no_rows, no_rows, truth_known=False),
            units=units,
            network=CompositeModel.from_settings(settings, problem, config.seed),
        ).with_stage(
            optimizer="gauss_newton",
            tolerance=tolerance,
            points=config.stage.points.model_copy(update={"initial": initial_count}),
        )


def _initialize_weights(task: Task, previous: SolvedWindow | None) -> Tensor:
    """Return new weights for `task`, with the MLP of `previous` from before its refinement."""
    weights = task.initialize_weights()
    assert isinstance(task.network, CompositeModel)
    # The first layer's shape changes with the number of interfaces in the window.
    if previous and (mlp := previous.piece.network.mlp).shapes == task.network.mlp.shapes:
        source = weights.new_tensor(mlp.base) if mlp.base else previous.parameters
        weights[: mlp.size] = source[: mlp.size]
    return weights
