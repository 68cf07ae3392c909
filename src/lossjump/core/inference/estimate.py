"""One Gauss-Newton step of iteratively reweighted least squares, over all rows of the data."""

from dataclasses import dataclass

import numpy as np

from lossjump.core.inference.field_observations import FieldObservations, collect_field_observations
from lossjump.core.inference.linearized_model import LinearizedForwardModel
from lossjump.core.inference.noise import NoiseEstimate, estimate_noise, pool_noise
from lossjump.core.inference.parameter_step import ParameterStep, solve_parameter_step
from lossjump.core.observations import ObservationTable
from lossjump.core.pde.problem import PDE

# Noise estimation and the weighted fit alternate until the weights agree to this tolerance.
WEIGHT_RTOL = 5e-3
MAX_REWEIGHTING_ITERATIONS = 8
# The normal equations are accumulated in chunks of this many rows, to limit memory use.
CHUNK_ROW_COUNT = 20_000


@dataclass(frozen=True)
class ParameterEstimate:
    """The result of one step, for n rows and q parameters.

    Attributes:
        parameters: (q,). The parameters after the step.
        inlier_mask: (n, fields). True where a value is observed and is not an outlier.
        noise: (n, fields). Standard deviations; 1 where a field is not observed.
        standardized_step_length: The step's length, in standard errors.
        weights: (n, fields). 1 / noise for inliers; 0 elsewhere, and for duplicate rows.
        values: (n, fields). The data, or 0 where the weight is 0.
        residuals: (n, fields). Data minus prediction after the step, to first order.
        step: The solution of the linear least-squares problem.
        fields: The observations and the noise of each observed field.
    """

    parameters: np.ndarray
    inlier_mask: np.ndarray
    noise: np.ndarray
    standardized_step_length: float
    weights: np.ndarray
    values: np.ndarray
    residuals: np.ndarray
    step: ParameterStep
    fields: tuple[tuple[FieldObservations, NoiseEstimate], ...]

    def compute_objective(self, predicted: np.ndarray, parameters: np.ndarray) -> float:
        """Return the chi-square of `predicted` plus the prior's penalty on `parameters`.

        It is infinite if `predicted` is not finite.
        """
        mask = self.weights > 0
        residuals = (self.values - predicted)[mask] * self.weights[mask]
        total = float(residuals @ residuals + np.sum((self.step.prior @ parameters) ** 2))
        return total if np.isfinite(total) else np.inf


def estimate_parameters(
    problem: PDE, table: ObservationTable, forward_model: LinearizedForwardModel
) -> ParameterEstimate:
    """Return the Gauss-Newton step from `forward_model` that fits `problem` to `table`.

    The noise and the outliers are estimated from the residuals that remain after the step.
    """
    observed_fields = collect_field_observations(problem, table)
    shape = table.values.shape
    specified_noise = np.full(shape, np.nan) if table.noise is None else table.noise
    initial_residuals = np.nan_to_num(table.values - forward_model.predicted, nan=0.0)
    residuals, noise_estimates = initial_residuals, list[NoiseEstimate]()
    parameter_dof = np.zeros(len(problem.fields))
    mean_leverage = forward_model.effective_dof / max(sum(map(len, observed_fields)), 1)
    weights = np.zeros(shape)
    for iteration in range(MAX_REWEIGHTING_ITERATIONS):
        noise_estimates = [
            estimate_noise(
                observations,
                residuals[observations.rows, observations.field],
                specified_noise[observations.rows, observations.field],
                float(np.nan_to_num(forward_model.numerical_error[observations.field], posinf=0.0)),
                parameter_dof[observations.field] + mean_leverage * len(observations),
                noise_estimates[index].inlier_mask if iteration else None,
            )
            for index, observations in enumerate(observed_fields)
        ]
        for copies in _group_field_copies(problem, observed_fields):
            pooled = pool_noise([noise_estimates[index] for index in copies])
            for index, noise in zip(copies, pooled, strict=True):
                noise_estimates[index] = noise
        previous_weights, weights = weights, np.zeros(shape)
        for observations, noise in zip(observed_fields, noise_estimates, strict=True):
            weights[observations.rows, observations.field] = noise.inlier_mask / noise.deviation
        if iteration and np.allclose(weights, previous_weights, rtol=WEIGHT_RTOL, atol=0):
            weights = previous_weights
            break
        grams, rhs = _build_normal_equations(forward_model.sensitivity, weights, initial_residuals)
        step = solve_parameter_step(problem, forward_model, grams.sum(axis=0), rhs)
        residuals = initial_residuals - forward_model.sensitivity @ step.change
        # The trace of each field's block of the hat matrix.
        parameter_dof = ((grams @ step.fitted_directions) * step.fitted_directions).sum(axis=(1, 2))

    inlier_mask, deviation = np.zeros(shape, bool), np.ones(shape)
    for observations, noise in zip(observed_fields, noise_estimates, strict=True):
        entries = observations.all_rows, observations.field
        inlier_mask[entries] = noise.inlier_mask[observations.observation_indices]
        deviation[entries] = noise.deviation[observations.observation_indices]
    parameters = forward_model.parameters + step.change
    if problem.bounds:
        count = len(problem.bounds)
        parameters[:count] = np.clip(parameters[:count], *np.array(problem.bounds).T)
    squared_length = step.change @ (grams.sum(axis=0) + step.prior.T @ step.prior) @ step.change
    return ParameterEstimate(
        parameters=parameters,
        inlier_mask=inlier_mask,
        noise=deviation,
        standardized_step_length=float(np.sqrt(max(squared_length, 0))),
        weights=weights,
        values=np.where(weights > 0, table.values, 0),
        residuals=residuals,
        step=step,
        fields=tuple(zip(observed_fields, noise_estimates, strict=True)),
    )


def _group_field_copies(problem: PDE, observed_fields: list[FieldObservations]) -> list[list[int]]:
    """Return, for each field of the experiments, the indices of its copies in `observed_fields`."""
    originals = {copy: name for *_, names in problem.experiments for name, copy in names.items()}
    groups: dict[str, list[int]] = {}
    for index, observations in enumerate(observed_fields):
        if name := originals.get(problem.fields[observations.field]):
            groups.setdefault(name, []).append(index)
    return list(groups.values())


def _build_normal_equations(
    sensitivity: np.ndarray, weights: np.ndarray, residuals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return J'WJ of each field, (fields, q, q), and J'W `residuals`, (q,).

    J is `sensitivity`, (n, fields, q), and W is diagonal with the squares of `weights`.
    """
    row_count, field_count, parameter_count = sensitivity.shape
    grams = np.zeros((field_count, parameter_count, parameter_count))
    rhs = np.zeros(parameter_count)
    for field in np.flatnonzero(weights.any(axis=0)):
        for start in range(0, row_count, CHUNK_ROW_COUNT):
            chunk = np.s_[start : start + CHUNK_ROW_COUNT, field]
            jacobian = sensitivity[chunk] * weights[chunk][:, None]
            grams[field] += jacobian.T @ jacobian
            rhs += jacobian.T @ (weights[chunk] * residuals[chunk])
    return grams, rhs
