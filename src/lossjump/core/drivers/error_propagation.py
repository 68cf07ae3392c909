"""Carries samples of the error through a time window, by the linearized equations.

A sample is a direction in the weights. Its value at the end of one window perturbs the initial
conditions of the next, whose weights follow so that the linearized residuals stay the same. The
samples therefore grow and decay as a true error would.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lossjump.core.drivers.pde_solver import PDEResidualSolver
from lossjump.core.drivers.window_solver import SolvedWindow
from lossjump.core.linalg.linearization import Linearization, create_jacobian
from lossjump.core.models.jets import VALUE_JETS
from lossjump.core.models.piecewise import PieceEvaluator
from lossjump.core.pde.structure import find_gauge_fields
from lossjump.core.random_streams import derive_stream_seed
from lossjump.core.residuals.system import JacobianBlock

SAMPLE_COUNT = 8
_SAMPLE_FACTOR = 3  # the least number of collocation points, as a multiple of the stage's
_DAMPINGS = (1e-4, 1e-7, 1e-10, 1e-13)  # the one that does best on the validation batch is used
_MONITOR_POINT_COUNT = 500


class PropagatedErrors(NamedTuple):
    """Each field's RMS error in the window's units, and `SolvedWindow.perturbations`."""

    errors: np.ndarray
    perturbations: Tensor


def propagate_errors(
    solver: PDEResidualSolver, local_errors: np.ndarray, previous: SolvedWindow | None
) -> PropagatedErrors:
    """Return the errors of the window that `solver` has solved.

    Args:
        solver: Its points are resampled, so it must take no further steps.
        local_errors: Each field's RMS error in the window's units, for an exact initial state.
        previous: The window before it, whose error samples are propagated, or None.
    """
    parameters = solver.parameters
    rng = np.random.default_rng(derive_stream_seed(solver.task.config.seed, "error samples"))
    # The new samples are the responses to random changes of the initial state.
    random_directions = parameters.new_tensor(rng.normal(size=(len(parameters), SAMPLE_COUNT)))
    responses = _solve_responses(solver, random_directions, previous)
    new, inherited = responses[:, :SAMPLE_COUNT], responses[:, SAMPLE_COUNT:]
    new_sizes = _compute_rms_changes(solver, new)
    perturbations = new * float(np.linalg.norm(local_errors) / np.linalg.norm(new_sizes))
    if not previous:
        return PropagatedErrors(local_errors, perturbations)
    errors = np.hypot(local_errors, _compute_rms_changes(solver, inherited))
    return PropagatedErrors(errors, perturbations + inherited)


def _solve_responses(
    solver: PDEResidualSolver, directions: Tensor, previous: SolvedWindow | None
) -> Tensor:
    """Return the weights' response to changes of the initial state, (weights, changes).

    The changes are those along `directions`, then those along the perturbations of `previous`.
    """
    task, parameters, objective = solver.task, solver.parameters, solver.objective
    objective.sampler.resize(task, max(_SAMPLE_FACTOR, objective.settings.sample_factor))
    seed = derive_stream_seed(task.config.seed, "error propagation")
    batches = objective.sample_batches(
        parameters, torch.Generator(parameters.device).manual_seed(seed)
    )

    def compute_perturbations(block: JacobianBlock) -> Tensor:
        """Return the change of the rows of `block` for each change of the initial state."""
        if not (block.points[-1] == task.problem.low[-1]).all():
            return parameters.new_zeros(block.row_count, SAMPLE_COUNT * (1 + bool(previous)))
        changes = [create_jacobian([block], parameters).matmat(directions)]
        if previous:
            piece = previous.piece.convert_units(task.units)
            evaluator = PieceEvaluator(piece, block.jets, parameters)
            tape = evaluator.forward(previous.parameters, block.points)[1]
            jacobian = create_jacobian(
                [block._replace(evaluator=evaluator, tape=tape)], previous.parameters
            )
            changes.append(jacobian.matmat(previous.perturbations))
        return -torch.cat(changes, dim=1)

    linearization = Linearization(batches.training, parameters)
    validation_blocks = list(batches.validation.loss.iter_blocks(parameters))
    validation_jacobian = create_jacobian(validation_blocks, parameters)
    training_rows, validation_rows = (
        torch.cat([compute_perturbations(block) for block in blocks])
        for blocks in (linearization.blocks, validation_blocks)
    )

    def compute_relative_residual(responses: Tensor) -> float:
        residuals = validation_jacobian.matmat(responses) + validation_rows
        ratios = residuals.norm(dim=0) / validation_rows.norm(dim=0)
        return float(ratios.mean().nan_to_num(np.inf))

    candidates = (linearization.create_damped_solver(each)(training_rows) for each in _DAMPINGS)
    return min(candidates, key=compute_relative_residual)


def _compute_rms_changes(solver: PDEResidualSolver, directions: Tensor) -> np.ndarray:
    """Return each field's RMS derivative along the columns of `directions`, (fields,)."""
    task, parameters, sizes = solver.task, solver.parameters, []
    points = solver.error_estimator.monitor_points[:, :_MONITOR_POINT_COUNT].contiguous()
    evaluator = task.create_evaluator(VALUE_JETS)
    outputs, tape = evaluator.forward(parameters, points)
    jacobian = parameters.new_empty(len(parameters), points.shape[1])
    for field in range(len(outputs)):
        cotangent = torch.zeros_like(outputs)
        cotangent[field] = 1
        evaluator.compute_jacobian(parameters, tape, cotangent, jacobian)
        changes = directions.T @ jacobian
        if field in find_gauge_fields(task.problem):
            changes -= changes.mean(1, keepdim=True)
        sizes.append(float(changes.square().mean().sqrt()))
    return np.array(sizes)
