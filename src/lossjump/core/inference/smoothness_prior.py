"""The Gaussian prior on the coefficients of unknown fields, chosen by marginal likelihood.

Two families are compared. In the first, a coefficient of degree d >= 1 has the standard deviation
s exp(-r (d^g - 1) / g): near g = 0 the power law of a field with a kink, from g = 1 the decay of an
analytic one. In the second, the field has the squared-exponential covariance
s^2 exp(-distance^2 / (2 length^2)).
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.polynomial import chebyshev
from scipy.linalg import block_diag
from scipy.linalg.lapack import dtrtri

from lossjump.core.series import ChebyshevSeries

MEAN_PRIOR_STD = 30.0  # of the constant term, in the first family
MEAN_RELATIVE_VARIANCE = 10.0  # added for the unknown mean in the second family, in units of s^2
MIN_PRIOR_STD = 1e-5  # of any coefficient

LOG_AMPLITUDE_BOUNDS = (np.log(1e-4), np.log(30.0))
# The first family's hyperparameters are (log s, log r, g).
DECAY_BOUNDS = (LOG_AMPLITUDE_BOUNDS, (np.log(0.02), np.log(8.0)), (0.05, 3.0))
DECAY_INITIAL_GUESSES = ((-1.0, 0.5, 0.3), (-1.0, -2.0, 1.5))
# The second family's length is searched on a grid, then within a radius of the grid's best point.
LOG_LENGTH_GRID = np.log([0.1, 0.2, 0.4, 0.8, 1.6, 3.2])  # each axis runs from -1 to 1
LOG_LENGTH_RADIUS = 0.7
LOG_LENGTH_TOLERANCE = 0.02
LBFGS_OPTIONS = {"maxfun": 40, "ftol": 1e-13, "gtol": 2e-2}
EXTRA_NODE_COUNT = 40  # Chebyshev nodes beyond the degree, at which the kernel is sampled

# A ridge on the constants keeps the marginal likelihood finite if they are unidentifiable.
RELATIVE_RIDGE = 1e-6
ABSOLUTE_RIDGE = 1e-12
RELATIVE_CHOLESKY_JITTER = 1e-13

# Maps the h hyperparameters of each of c coefficients, (h, c), to the variances, (c,), and to the
# derivatives of their logarithms, (h, c).
type VarianceFamily = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def choose_prior(
    series: tuple[ChebyshevSeries, ...],
    gram: np.ndarray,
    rhs: np.ndarray,
    offset: np.ndarray,
    basis: np.ndarray,
    constant_count: int,
) -> np.ndarray:
    """Return R, (c, c), whose penalty |R coefficients|^2 maximizes the marginal likelihood.

    The c coefficients of `series` are `offset` + `basis` @ z, and chi-square is
    z' `gram` z - 2 `rhs`' z up to a constant. The first `constant_count` entries of z are the
    problem's constants, which have no prior.
    """
    from scipy.optimize import minimize, minimize_scalar  # slow to import

    is_constant = np.arange(len(gram)) < constant_count
    gram = gram + np.diag(is_constant * (RELATIVE_RIDGE * gram.diagonal() + ABSOLUTE_RIDGE))
    series_indices = np.repeat(np.arange(len(series)), list(map(len, series)))
    candidates: list[tuple[float, np.ndarray]] = []  # (deviance, R)

    def fit_family(
        rotation: np.ndarray,
        family: VarianceFamily,
        initial_guess: tuple[float, ...],
        bounds: tuple[tuple[float, float], ...],
    ) -> float:
        """Append the best prior of `family` to `candidates`, and return its deviance.

        The family's independent variables are `rotation` @ coefficients.
        """
        rotated_offset, rotated_basis = rotation @ offset, rotation @ basis

        def evaluate_family(hyperparameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return family(hyperparameters.reshape(len(series), -1)[series_indices].T)

        def compute_deviance(hyperparameters: np.ndarray) -> tuple[float, np.ndarray]:
            variance, log_partials = evaluate_family(hyperparameters)
            precision = 1 / (variance + MIN_PRIOR_STD**2)
            joint_deviance, joint_gradient = _integrate_gaussian(
                gram, rhs, rotated_offset, rotated_basis, precision
            )
            # The prior's normalization, given the constraints, is the same integral without data.
            prior_deviance, prior_gradient = _integrate_gaussian(
                0.0, 0.0, rotated_offset, rotated_basis[:, constant_count:], precision
            )
            partials = log_partials * variance * precision**2 * (prior_gradient - joint_gradient)
            gradient = np.array([np.bincount(series_indices, row) for row in partials]).T.ravel()
            return joint_deviance - prior_deviance, gradient

        optimum = minimize(
            compute_deviance,
            np.tile(initial_guess, len(series)),
            jac=True,
            bounds=bounds * len(series),
            options=dict(LBFGS_OPTIONS),
        )
        variance = evaluate_family(optimum.x)[0]
        candidates.append((optimum.fun, rotation / np.sqrt(variance + MIN_PRIOR_STD**2)[:, None]))
        return float(optimum.fun)

    def fit_stationary_family(log_length: float) -> float:
        eigenvalues, eigenvectors = zip(
            *(_decompose_kernel(field_series, np.exp(log_length)) for field_series in series),
            strict=True,
        )
        family = partial(_compute_scaled_variances, np.concatenate(eigenvalues))
        return fit_family(block_diag(*eigenvectors).T, family, (0.0,), (LOG_AMPLITUDE_BOUNDS,))

    degrees = np.concatenate(
        [np.linalg.norm(field_series.degrees, axis=1) for field_series in series]
    )
    decay_family = partial(_compute_decaying_variances, degrees)
    for initial_guess in DECAY_INITIAL_GUESSES:
        fit_family(np.eye(len(series_indices)), decay_family, initial_guess, DECAY_BOUNDS)
    log_length = min(LOG_LENGTH_GRID, key=fit_stationary_family)
    minimize_scalar(
        fit_stationary_family,
        bounds=(log_length - LOG_LENGTH_RADIUS, log_length + LOG_LENGTH_RADIUS),
        options={"xatol": LOG_LENGTH_TOLERANCE},
    )
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _compute_decaying_variances(
    degrees: np.ndarray, hyperparameters: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Evaluate the first VarianceFamily, for coefficients of `degrees`."""
    log_amplitude, log_rate, exponent = hyperparameters
    log_degrees = np.log(np.maximum(degrees, 1))
    decay = np.exp(log_rate) * np.expm1(exponent * log_degrees) / exponent
    decay_by_exponent = (np.exp(log_rate + exponent * log_degrees) * log_degrees - decay) / exponent
    log_partials = 2 * (degrees > 0) * np.stack([np.ones(len(degrees)), -decay, -decay_by_exponent])
    return np.where(degrees, np.exp(2 * (log_amplitude - decay)), MEAN_PRIOR_STD**2), log_partials


def _compute_scaled_variances(
    eigenvalues: np.ndarray, hyperparameters: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Evaluate the second VarianceFamily, s^2 `eigenvalues`, whose hyperparameter is log s."""
    return eigenvalues * np.exp(2 * hyperparameters[0]), np.full(hyperparameters.shape, 2.0)


def _decompose_kernel(series: ChebyshevSeries, length: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues and eigenvectors of the covariance of the coefficients of `series`.

    The field has a squared-exponential kernel with unit variance and the length scale `length`.
    """
    nodes = chebyshev.chebpts1(series.degree + EXTRA_NODE_COUNT)
    kernel = np.exp(-((nodes - nodes[:, None]) ** 2) / 2 / length**2)
    axis_covariance = chebyshev.chebfit(
        nodes, chebyshev.chebfit(nodes, kernel, series.degree).T, series.degree
    )
    covariance = np.ones((len(series), len(series)))
    for degrees in series.degrees.T:
        covariance *= axis_covariance[np.ix_(degrees, degrees)]
    covariance[0, 0] += MEAN_RELATIVE_VARIANCE
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return np.maximum(eigenvalues, 0), eigenvectors


def _integrate_gaussian(
    gram: np.ndarray | float,
    rhs: np.ndarray | float,
    offset: np.ndarray,
    basis: np.ndarray,
    precision: np.ndarray,
) -> tuple[float, np.ndarray]:
    """Return -2 log(integral of exp(-Q / 2) dz) up to a constant, and its gradient by `precision`.

    Q = z' gram z - 2 rhs' z + sum(precision * (offset + basis @ z)^2).
    """
    root = compute_inverse_root(gram + basis.T @ (precision[:, None] * basis))
    z = root @ (root.T @ (rhs - basis.T @ (precision * offset)))
    mean = offset + basis @ z
    minimum = z @ (np.dot(gram, z) - 2 * rhs) + precision @ mean**2
    return minimum - 2 * np.log(root.diagonal()).sum(), mean**2 + ((basis @ root) ** 2).sum(axis=1)


def compute_inverse_root(matrix: np.ndarray) -> np.ndarray:
    """Return the upper triangular R with R R' = inverse(`matrix`).

    `matrix` must be positive definite up to rounding error.
    """
    if not len(matrix):
        return matrix
    lower = np.linalg.cholesky(matrix + np.diag(RELATIVE_CHOLESKY_JITTER * matrix.diagonal()))
    return dtrtri(lower, lower=1)[0].T
