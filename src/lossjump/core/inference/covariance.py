"""The covariance of the estimated parameters, allowing for errors other than white noise."""

import numpy as np

from lossjump.core.inference.estimate import ParameterEstimate
from lossjump.core.inference.residual_regression import (
    ResidualRegression,
    compute_quantization_coherence,
)

# A reduced chi-square this many standard deviations above 1 shows a given noise to be too small.
CHI_SQUARE_Z_THRESHOLD = 3
# Below this coherence, the quantization error counts as white noise.
MIN_QUANTIZATION_COHERENCE = 0.05
QUANTIZATION_HARMONIC_COUNT = 4
# The solver's error is smooth, so it does not average out. This fraction of its squared norm is
# assumed to lie along any one direction.
SOLVER_ERROR_VARIANCE_FRACTION = 0.25


def compute_parameter_covariance(
    estimate: ParameterEstimate, regression: ResidualRegression | None
) -> np.ndarray:
    """Return the sandwich covariance U (I - X'X + S) U' of the q parameters, (q, q).

    U is the covariance factor of `estimate`, X the weighted sensitivity times U, and S the
    covariance of the score X' errors. For white noise S = X'X, which gives the classical U U'.
    `regression` is None if nothing was observed.
    """
    factor = estimate.step.covariance_factor
    if regression is None:
        return factor @ factor.T
    design = regression.sensitivity @ factor
    gram = design.T @ design
    if regression.is_correlated:
        score_covariance = regression.compute_noise_covariance(design)
    else:
        dof = max(regression.residual_dof, 1)
        reduced_chi_square = regression.scores.sums_of_squares[0, 0] / dof
        is_noise_too_small = reduced_chi_square > 1 + CHI_SQUARE_Z_THRESHOLD * (2 / dof) ** 0.5
        score_covariance = gram * (reduced_chi_square if is_noise_too_small else 1)

    # Without noise to dither it, the quantization error is a sawtooth function of the signal, of
    # unknown phase. Each of its Fourier harmonics shifts the score.
    forward_model = regression.forward_model
    for observations, noise in estimate.fields:
        field_mask = regression.fields == observations.field
        residuals = estimate.residuals[observations.rows, observations.field]
        coherence = compute_quantization_coherence(observations, residuals, noise.inlier_mask)
        if coherence > MIN_QUANTIZATION_COHERENCE:
            resolution = observations.resolution
            phases = forward_model.predicted[regression.rows, regression.fields] / resolution
            orders = np.arange(1, QUANTIZATION_HARMONIC_COUNT + 1)
            amplitudes = resolution / (2**0.5 * np.pi * orders) * coherence ** (orders**2)
            harmonics = (
                field_mask[:, None] * amplitudes * np.exp(2j * np.pi * phases[:, None] * orders)
            )
            shifts = design.T @ regression.aggregate_columns(
                np.hstack([harmonics.real, harmonics.imag])
            )
            score_covariance = _compute_upper_bound(score_covariance, shifts @ shifts.T)

    solver_errors = np.nan_to_num(forward_model.numerical_error, posinf=0.0)
    solver_chi_square = np.sum((solver_errors * estimate.weights) ** 2)
    score_covariance = score_covariance + gram * solver_chi_square * SOLVER_ERROR_VARIANCE_FRACTION
    return factor @ (np.eye(len(gram)) - gram + score_covariance) @ factor.T


def _compute_upper_bound(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a covariance that is at least `first` and at least `second` in the Loewner order."""
    eigenvalues, eigenvectors = np.linalg.eigh(second - first)
    return first + eigenvectors * np.maximum(eigenvalues, 0) @ eigenvectors.T
