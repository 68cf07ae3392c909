"""The errors of a solution by splines or by time windows of networks, at the end of a run."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lossjump.core.control.error_estimate import ERROR_PER_RESIDUAL
from lossjump.core.drivers.a_posteriori import APosterioriError, estimate_feature_errors
from lossjump.core.drivers.spline_levels import SplineLevels
from lossjump.core.random_streams import derive_stream_seed
from lossjump.core.residuals.adaptive_sampling import AdaptiveCollocationSampler
from lossjump.core.task import Task

_MIN_RESIDUAL_REDUCTION = 1.3  # from one level to the next, if the problem has a solution
_SAMPLE_FACTOR = 8  # of the stage's points


def estimate_spline_errors(solver: SplineLevels) -> Iterator[APosterioriError]:
    """Yield the errors that all levels of `solver` may share, which no difference shows."""
    if solver.levels.state.viscosity:  # the residuals of the inviscid equations stay large
        return
    task, parameters = solver.task, solver.parameters
    sampler = AdaptiveCollocationSampler(task, _SAMPLE_FACTOR)
    yield from estimate_feature_errors(task, sampler, parameters)
    residual = _compute_mean_residual(task, sampler, parameters)
    task, parameters = solver.convert_windows(solver.levels.state.previous_windows)
    sampler.resize(task, _SAMPLE_FACTOR)
    previous_residual = _compute_mean_residual(task, sampler, parameters)
    if solver.levels.state.is_complete and previous_residual < _MIN_RESIDUAL_REDUCTION * residual:
        yield APosterioriError(
            np.full(len(task.problem.fields), ERROR_PER_RESIDUAL * residual),
            "The residuals do not fall on a finer mesh, so the equations and conditions may have "
            "no solution. Check that they agree with each other.",
        )


def _compute_mean_residual(
    task: Task, sampler: AdaptiveCollocationSampler, parameters: Tensor
) -> float:
    """Return the mean absolute residual of the model of `task`, at fixed points."""
    seed = derive_stream_seed(task.config.seed, "audit")
    generator = torch.Generator(parameters.device).manual_seed(seed)
    candidates = sampler.update_candidates(parameters, generator, [])[0]
    uniform = candidates._replace(probabilities=torch.ones_like(candidates.probabilities))
    (residuals,) = sampler.sample_residuals(uniform, generator, [True])
    return residuals.compute_mean_absolute(parameters)
