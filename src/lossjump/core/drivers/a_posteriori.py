"""Two estimates, at the end of a run, of errors that its sampled residuals do not show."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lossjump.core.control.error_estimate import ERROR_PER_RESIDUAL
from lossjump.core.drivers.pde_solver import PDEResidualSolver
from lossjump.core.linalg.conditioning import estimate_amplified_errors
from lossjump.core.pde.structure import find_coefficient_fields
from lossjump.core.random_streams import derive_stream_seed
from lossjump.core.residuals.adaptive_sampling import AdaptiveCollocationSampler
from lossjump.core.residuals.observations import Observations
from lossjump.core.residuals.system import JacobianBlock
from lossjump.core.task import Task

# An a posteriori error this many times the run's own estimate contradicts that estimate.
CONTRADICTION_RATIO = 3
_DATA_ROWS_PER_SAMPLE = 200
_MIN_MISFIT = 1e-15


class APosterioriError(NamedTuple):
    """Each field's RMS error in the network's units, and the warning to give if it is large."""

    errors: np.ndarray
    warning: str


def estimate_feature_errors(
    task: Task, sampler: AdaptiveCollocationSampler, parameters: Tensor
) -> Iterator[APosterioriError]:
    """Yield the error from the worst narrow feature that `sampler` finds in the model of `task`."""
    if feature := sampler.find_worst_feature(parameters, include_field_dependent=True):
        point = zip(
            task.problem.axes, task.units.axes.denormalize(np.array(feature.point)), strict=True
        )
        location = ", ".join(f"{axis} = {value:.6g}" for axis, value in point)
        yield APosterioriError(
            np.full(len(task.problem.fields), ERROR_PER_RESIDUAL * feature.error_indicator),
            f"The answer misses a feature near {location} that is too narrow for its points. "
            "Widen it, or solve a smaller region around it.",
        )


def estimate_a_posteriori_errors(solver: PDEResidualSolver) -> Iterator[APosterioriError]:
    """Yield the errors of the solution of `solver` from narrow features and ill-conditioning."""
    task, regularizer = solver.task, solver.objective.regularizer
    yield from estimate_feature_errors(task, solver.objective.sampler, solver.parameters)
    # A solution that only the data determine has its standard errors instead.
    if regularizer.is_underdetermined or find_coefficient_fields(task.problem):
        return
    errors = _estimate_conditioning_errors(solver, None)
    max_errors = CONTRADICTION_RATIO * solver.error_estimator.estimate.errors
    # Data can only constrain a mode, although their noise can make it seem larger.
    if regularizer.observations and not (errors < max_errors).all():
        errors = np.fmin(errors, _estimate_conditioning_errors(solver, regularizer.observations))
    yield APosterioriError(
        errors,
        "The equations and conditions hardly fix this answer: one that differs from it by the "
        "estimated error meets them as well. Data can pin it down.",
    )


def _estimate_conditioning_errors(
    solver: PDEResidualSolver, observations: Observations | None
) -> np.ndarray:
    task, sampler, parameters = solver.task, solver.objective.sampler, solver.parameters
    seed = derive_stream_seed(task.config.seed, "audit")
    generator = torch.Generator(parameters.device).manual_seed(seed)

    def sample_blocks() -> Iterator[JacobianBlock]:
        """Yield the equations at new points and, with the same total weight, the data."""
        candidates = sampler.update_candidates(parameters, generator, [])[0]
        (residuals,) = sampler.sample_residuals(candidates, generator, [True])
        blocks = list(residuals.iter_blocks(parameters))
        yield from blocks
        if observations:
            sample = observations.sample_rows(_DATA_ROWS_PER_SAMPLE, generator)
            data, mean_squares = sample.apply_robust_weights(parameters)
            loss = sum(float(block.values.square().sum()) for block in blocks)
            misfit = mean_squares.nan_to_num(1.0).sqrt()[:, None] + _MIN_MISFIT
            # Noise of the same size replaces the misfit: biased data do not measure solver error.
            noise = misfit * torch.empty_like(data.targets).normal_(generator=generator)
            targets = task.evaluate_fields(parameters, data.points) + noise
            scale = loss**0.5 / misfit * data.scale
            yield from replace(data, targets=targets, scale=scale).iter_blocks(parameters)

    monitor_points = solver.error_estimator.monitor_points
    return estimate_amplified_errors(task.problem, sample_blocks, monitor_points).cpu().numpy()
