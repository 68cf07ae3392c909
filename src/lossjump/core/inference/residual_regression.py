"""Generalized least squares on the residuals at the optimum, under candidate noise models.

A record is one sensor's time series of one field. A deviance is -2 log(restricted likelihood).
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from lossjump.core.inference.correlation import OUNoiseModel, list_candidate_noise_models
from lossjump.core.inference.estimate import ParameterEstimate
from lossjump.core.inference.field_observations import FieldObservations
from lossjump.core.inference.linearized_model import LinearizedForwardModel

# The reductions in deviance from which correlated noise, and a drift, are accepted.
CORRELATION_DEVIANCE_THRESHOLD = 7.0
DRIFT_DEVIANCE_THRESHOLD = 10.0
DRIFT_TIME_FRACTION = 1 / 3  # of the record: a longer correlation time is a drift, not noise
MAX_WHITE_NOISE_DOF = 16  # up to this many residual degrees of freedom, the noise is assumed white
MIN_RELATIVE_LIKELIHOOD = 1e-2  # of a noise model that takes part in model averaging
MAX_AGGREGATED_ROWS = 6_000  # longer records are averaged in blocks, to about this many in all
COLLINEARITY_TOLERANCE = 3e-3  # relative distance of a column from the span of the fitted ones
# Floors that keep the logarithm of a sum of squares finite.
MIN_SUM_OF_SQUARES = 1e-30
MIN_UNEXPLAINED_FRACTION = 1e-12
MIN_COHERENCE_OBSERVATIONS = 3


class ModelScores(NamedTuple):
    """Two tables, (noise models, 1 + candidate terms). Column 0 is the fit with no term added."""

    sums_of_squares: np.ndarray
    deviances: np.ndarray


class ResidualRegression:
    """The standardized residuals of the inliers of all fields, as one vector of m blocks.

    A block is a run of consecutive observations of a record, summed and scaled to unit variance.
    It is a single observation unless there are more than MAX_AGGREGATED_ROWS.

    Attributes:
        estimate: The fit whose residuals these are.
        forward_model: The linearization from which `estimate` was computed.
        rows, fields, weights: Each inlier's row, field and inverse standard deviation.
        block_starts, block_sizes: (m,). Each block's first inlier, and its number of inliers.
        time_gaps: (m,). The time since the previous block; infinite at a record's start.
        duration: The length in time of the longest record.
        values: (m, 1). The residuals.
        sensitivity: (m, q). The predictions' derivatives by the q parameters, scaled likewise.
        fitted_directions: (m, any). The same along the directions that the step fitted.
        residual_dof: The residual degrees of freedom.
    """

    def __init__(self, estimate: ParameterEstimate, forward_model: LinearizedForwardModel) -> None:
        self.estimate, self.forward_model, step = estimate, forward_model, estimate.step
        observation_count = sum(len(observations) for observations, _ in estimate.fields)
        block_size = -(-observation_count // MAX_AGGREGATED_ROWS)
        partitions = [
            _partition_inliers(observations, noise.inlier_mask, block_size)
            for observations, noise in estimate.fields
        ]
        self.rows, self.fields, is_block_start, times, has_predecessor = map(
            np.concatenate, zip(*partitions, strict=True)
        )
        self.block_starts = np.flatnonzero(is_block_start)
        self.block_sizes = np.diff(self.block_starts, append=len(is_block_start))
        times = np.add.reduceat(times, self.block_starts) / self.block_sizes
        self.time_gaps = np.where(
            has_predecessor[self.block_starts], np.abs(np.diff(times, prepend=0)), np.inf
        )
        record_starts = np.flatnonzero(np.isinf(self.time_gaps))
        records = np.split(times, record_starts[1:]) if has_predecessor.any() else []
        self.duration = max((float(np.ptp(record)) for record in records), default=0.0)
        self.weights = estimate.weights[self.rows, self.fields]
        self.values = self.aggregate_columns(estimate.residuals[self.rows, self.fields, None])
        self.sensitivity = self.aggregate_columns(forward_model.sensitivity[self.rows, self.fields])
        self.fitted_directions = self.sensitivity @ step.fitted_directions
        # The prior enters as pseudo-observations, to which the noise model does not apply.
        self._prior_rows = step.prior @ np.c_[step.fitted_directions, -estimate.parameters]
        coefficient_count = len(forward_model.parameters) - len(step.unidentifiable_mask)
        fitted_count = step.fitted_directions.shape[1]
        prior_dof = min(coefficient_count, fitted_count)
        self.residual_dof = (
            len(self.block_starts) - fitted_count + prior_dof - forward_model.effective_dof
        )

    def aggregate_columns(self, columns: np.ndarray) -> np.ndarray:
        """Return the standardized block sums, (m, any), of `columns`.

        `columns` has a row for each inlier, in the user's units.
        """
        sums = np.add.reduceat(columns * self.weights[:, None], self.block_starts)
        return sums / np.sqrt(self.block_sizes)[:, None]

    def compute_projected_gram(
        self, noise_model: OUNoiseModel, columns: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Whiten [residuals, `columns`] by `noise_model`, and project out the fitted directions.

        Returns:
            Their Gram matrix, with zeros for columns that are collinear with the fitted ones; and
            the log-determinant terms of the deviance, which do not depend on it.
        """
        k = self.fitted_directions.shape[1]
        whitened = noise_model.whiten_columns(
            np.hstack([self.fitted_directions, self.values, columns])
        )
        gram = whitened.T @ whitened
        gram[: k + 1, : k + 1] += self._prior_rows.T @ self._prior_rows
        projected = gram[k:, k:] - gram[k:, :k] @ np.linalg.solve(gram[:k, :k], gram[:k, k:])
        is_collinear = projected.diagonal() <= COLLINEARITY_TOLERANCE**2 * gram.diagonal()[k:]
        is_collinear[0] = False  # The residuals' own column.
        projected[is_collinear], projected[:, is_collinear] = 0, 0
        projected[0, 0] = max(projected[0, 0], MIN_SUM_OF_SQUARES)
        return projected, noise_model.log_determinant + np.linalg.slogdet(gram[:k, :k])[1]

    @cached_property
    def candidate_term_columns(self) -> np.ndarray:
        """The sensitivity to each candidate term, (m, terms); zero for one that is not finite."""
        terms = self.forward_model.candidate_terms or {}
        columns = [sensitivity[self.rows, self.fields] for sensitivity in terms.values()]
        matrix = np.reshape(columns, (len(columns), len(self.rows))).T
        return self.aggregate_columns(np.where(np.isfinite(matrix).all(axis=0), matrix, 0))

    @cached_property
    def candidate_noise_models(self) -> np.ndarray:
        """Each model's correlation time and correlated fraction, (models, 2); white noise first."""
        return np.array(
            list_candidate_noise_models(self.time_gaps, self.duration)
            if self.residual_dof > MAX_WHITE_NOISE_DOF
            else [(0, 0)]
        )

    @property
    def drift_model_mask(self) -> np.ndarray:
        """True for each noise model whose correlation time is long enough to count as a drift."""
        return self.candidate_noise_models[:, 0] > DRIFT_TIME_FRACTION * self.duration

    @cached_property
    def scores(self) -> ModelScores:
        """The fit under each noise model, alone and with each candidate term added."""
        sums_of_squares, log_determinants = [], []
        for index in range(len(self.candidate_noise_models)):
            gram, log_determinant = self.compute_projected_gram(
                self._create_noise_model(index), self.candidate_term_columns
            )
            total, explained = (
                gram[0, 0],
                gram[0, 1:] ** 2 / np.maximum(gram.diagonal()[1:], 1e-300),
            )
            sums_of_squares.append(
                np.maximum(total - np.append(0, explained), MIN_UNEXPLAINED_FRACTION * total)
            )
            log_determinants.append([log_determinant])
        deviances = max(self.residual_dof, 1) * np.log(sums_of_squares) + log_determinants
        return ModelScores(np.array(sums_of_squares), deviances)

    @cached_property
    def best_noise_model(self) -> OUNoiseModel:
        """The noise model with the lowest deviance."""
        return self._create_noise_model(int(self.scores.deviances[:, 0].argmin()))

    @property
    def is_correlated(self) -> bool:
        """Whether the best noise model is significantly more likely than white noise."""
        deviances = self.scores.deviances[:, 0]
        return bool(deviances[0] - deviances.min() > CORRELATION_DEVIANCE_THRESHOLD)

    def compute_noise_covariance(self, columns: np.ndarray) -> np.ndarray:
        """Return the covariance of X' noise, where X is `columns`, (m, any).

        It is averaged over the noise models, weighted by their likelihoods.
        """
        sums_of_squares, deviances = (matrix[:, 0] for matrix in self.scores)
        deviances = deviances + DRIFT_DEVIANCE_THRESHOLD * self.drift_model_mask
        likelihoods = np.exp((deviances.min() - deviances) / 2)
        indices = np.flatnonzero(likelihoods > MIN_RELATIVE_LIKELIHOOD)
        total = sum(
            likelihoods[index]
            * sums_of_squares[index]
            * self._create_noise_model(int(index)).project_covariance(columns)
            for index in indices
        )
        return total / likelihoods[indices].sum() / self.residual_dof

    def _create_noise_model(self, index: int) -> OUNoiseModel:
        return OUNoiseModel(self.time_gaps, *self.candidate_noise_models[index])


def _partition_inliers(
    observations: FieldObservations, inlier_mask: np.ndarray, block_size: int
) -> tuple[np.ndarray, ...]:
    """Split each record's inliers into blocks of `block_size`.

    Returns:
        For each inlier: its row, its field, whether it starts a block, its time, and whether it
        has a predecessor in its record.
    """
    sensor_ids = observations.sensor[inlier_mask]
    count = len(sensor_ids)
    has_predecessor = np.diff(sensor_ids, prepend=-1) == 0
    # Averaging scattered rows over time would hide their pattern in space.
    if observations.time is None or (block_size > 1 and not observations.is_sequential):
        has_predecessor, times = np.zeros(count, bool), np.zeros(count)
    else:
        times = observations.time[inlier_mask]
    index_in_record = np.arange(count) - np.searchsorted(sensor_ids, sensor_ids)
    is_block_start = ~has_predecessor | (index_in_record % block_size == 0)
    fields = np.full(count, observations.field)
    return observations.rows[inlier_mask], fields, is_block_start, times, has_predecessor


def compute_quantization_coherence(
    observations: FieldObservations, residuals: np.ndarray, inlier_mask: np.ndarray
) -> float:
    """Return 1 if the quantization error depends only on the signal, and 0 if noise dithers it.

    It is exp(-2 pi^2 variance), with the noise's variance in squared quantization steps of
    `observations`. That is estimated from the differences of `residuals` within `inlier_mask`.
    """
    if not observations.resolution or inlier_mask.sum() < MIN_COHERENCE_OBSERVATIONS:
        return 0.0
    total_variance = np.mean(np.diff(residuals[inlier_mask]) ** 2) / 2 / observations.resolution**2
    return float(np.exp(-2 * np.pi**2 * max(total_variance - 1 / 12, 0)))
