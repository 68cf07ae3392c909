"""The least-squares problem of one Gauss-Newton step, with its prior, constraints and bounds."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import null_space, pinv

from lossjump.core.inference.constant_transform import get_bounds
from lossjump.core.inference.linearized_model import LinearizedForwardModel
from lossjump.core.inference.smoothness_prior import choose_prior, compute_inverse_root
from lossjump.core.pde.problem import PDE

# A singular value of the column-normalized sensitivities below this may be their numerical error.
NULL_SPACE_TOLERANCE = 1e-3
# A constant with a larger component in that null space is unidentifiable.
MAX_NULL_SPACE_COMPONENT = 20 * NULL_SPACE_TOLERANCE
RANK_TOLERANCE = 1e-8  # of the constraints' singular values, relative to the largest
MIN_CONSTRAINT_NORM = 1e-6  # below which a reduced constraint does not involve the constants
MIN_SQUARED_SENSITIVITY = 1e-24  # of a constant, in units of its scale
# From this step length, in standard errors, even a weakly identified direction is fitted.
SIGNIFICANT_STEP_THRESHOLD = 4.0
MAX_RELATIVE_UNCERTAINTY = 10.0  # standard errors saturate at this multiple of a constant's scale
ZERO_GUESS_SCALE_FACTOR = 1e3  # an initial guess of 0 says nothing about a constant's scale
ACTIVE_SET_ITERATIONS_PER_CONSTANT = 4


@dataclass(frozen=True)
class ParameterStep:
    """A step of q parameters, of which the first k are constants.

    Attributes:
        change: (q,). The step.
        prior: (q - k, q). |prior @ parameters|^2 is added to chi-square.
        fitted_directions: (q, any). The directions that were fitted, each one standard error long.
        covariance_factor: (q, any). U such that U U' is the covariance, ignoring the bounds.
        unidentifiable_directions: (k, any). Unit vectors that the data do not determine.
        null_directions: (q, any). The directions with no effect, which the covariance omits.
        unidentifiable_mask: (k,). True for each constant that the data do not determine.
    """

    change: np.ndarray
    prior: np.ndarray
    fitted_directions: np.ndarray
    covariance_factor: np.ndarray
    unidentifiable_directions: np.ndarray
    null_directions: np.ndarray
    unidentifiable_mask: np.ndarray


def solve_parameter_step(
    problem: PDE, forward_model: LinearizedForwardModel, gram: np.ndarray, rhs: np.ndarray
) -> ParameterStep:
    """Return the change d of the parameters that minimizes d' gram d - 2 rhs' d plus the prior.

    `gram`, (q, q), and `rhs`, (q,), are the weighted normal equations. The step satisfies the
    constraints of `forward_model` and the bounds of `problem`.
    """
    parameters, k = forward_model.parameters, len(problem.unknowns)
    constants = parameters[:k]
    low, high = get_bounds(problem)
    guesses = np.abs(list(problem.unknowns.values()))
    scales = np.maximum(guesses, np.abs(constants))
    scales = np.where(guesses, scales, ZERO_GUESS_SCALE_FACTOR * np.maximum(scales, 1))
    scales = np.minimum(scales, (high - low) / 2)
    scales = np.where(scales > 0, scales, 1.0)
    offset, constant_basis, series_basis, constraints = _reduce_constraints(forward_model, scales)

    prior = np.zeros((len(parameters) - k, len(parameters)))
    if forward_model.series:
        basis = np.hstack([constant_basis, series_basis])
        prior[:, k:] = choose_prior(
            forward_model.series,
            gram=basis.T @ gram @ basis,
            rhs=basis.T @ (rhs - gram @ offset),
            offset=(parameters + offset)[k:],
            basis=basis[k:],
            constant_count=k,
        )
    hessian = gram + prior.T @ prior
    rhs = rhs - prior.T @ (prior @ parameters)

    # Eliminating the series' coefficients leaves the Schur complement, in the constants alone.
    series_basis = series_basis @ compute_inverse_root(series_basis.T @ hessian @ series_basis)
    offset = offset + series_basis @ (series_basis.T @ (rhs - hessian @ offset))
    squared_norms = np.einsum("ij,ij->j", constant_basis, hessian @ constant_basis)
    norms = np.sqrt(np.maximum(squared_norms, MIN_SQUARED_SENSITIVITY / scales**2))
    constant_basis = constant_basis - series_basis @ (series_basis.T @ (hessian @ constant_basis))
    reduced = _ReducedProblem(
        hessian=constant_basis.T @ hessian @ constant_basis,
        rhs=constant_basis.T @ (rhs - hessian @ offset),
        sensitivity_norms=norms,
        scales=scales,
    )
    change, fitted_directions = reduced.solve_bounded(
        low - constants, high - constants, constraints
    )

    directions, null_directions = reduced.split_directions(constraints[:, :k])
    relative_lengths = np.linalg.norm(directions / scales[:, None], axis=0)
    covariance_factor = directions / np.hypot(1, relative_lengths / MAX_RELATIVE_UNCERTAINTY)
    errors = np.linalg.norm(covariance_factor, axis=1)
    unidentifiable = np.hstack(
        [null_directions / norms[:, None], directions[:, relative_lengths > 1]]
    )
    return ParameterStep(
        change=offset + constant_basis @ change,
        prior=prior,
        fitted_directions=np.hstack([constant_basis @ fitted_directions, series_basis]),
        covariance_factor=np.hstack([constant_basis @ covariance_factor, series_basis]),
        unidentifiable_directions=unidentifiable / np.linalg.norm(unidentifiable, axis=0),
        null_directions=constant_basis @ (null_directions / norms[:, None]),
        unidentifiable_mask=(np.linalg.norm(null_directions, axis=1) > MAX_NULL_SPACE_COMPONENT)
        | (errors > np.maximum(scales, np.abs(constants + change)))
        | (errors > (high - low) / 2),
    )


def _reduce_constraints(
    forward_model: LinearizedForwardModel, scales: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Parametrize the feasible steps, given the typical magnitudes `scales` of the k constants.

    Returns:
        (offset, constant_basis, series_basis, constraints). The feasible steps are
        offset + constant_basis @ c + series_basis @ z, for any z and any change c of the constants
        with constraints @ [c, 1] = 0.
    """
    q, k = len(forward_model.parameters), len(scales)
    rows = np.zeros((0, q + 1)) if forward_model.constraints is None else forward_model.constraints
    norms = np.linalg.norm(rows[:, :q] * np.concatenate([scales, np.ones(q - k)]), axis=1)
    rows = rows[norms > 0] / norms[norms > 0, None]
    series_columns, affine_columns = rows[:, k:q], np.delete(rows, np.s_[k:q], axis=1)
    null_basis = _compute_null_space(series_columns)
    series_response = -pinv(series_columns, rtol=RANK_TOLERANCE) @ affine_columns
    constraints = affine_columns + series_columns @ series_response
    constraint_norms = np.linalg.norm(constraints[:, :k] * scales, axis=1)
    constraints = constraints[constraint_norms > MIN_CONSTRAINT_NORM]
    affine_map = np.vstack([np.eye(k, k + 1), series_response])
    series_basis = np.vstack([np.zeros((k, null_basis.shape[1])), null_basis])
    return affine_map[:, k], affine_map[:, :k], series_basis, constraints


def _compute_null_space(matrix: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the null space of `matrix`, which may have many rows."""
    # The triangular factor has the same null space, and avoids a (rows, rows) matrix in the SVD.
    return null_space(np.linalg.qr(matrix, mode="r"), RANK_TOLERANCE)


@dataclass(frozen=True)
class _ReducedProblem:
    """The minimization of c' hessian c - 2 rhs' c over the change c of the k constants.

    Attributes:
        hessian: (k, k).
        rhs: (k,).
        sensitivity_norms: (k,). The norm of each constant's weighted sensitivity.
        scales: (k,). Each constant's typical magnitude.
    """

    hessian: np.ndarray
    rhs: np.ndarray
    sensitivity_norms: np.ndarray
    scales: np.ndarray

    def split_directions(self, constraints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return two sets of columns that together span the solutions of `constraints` @ c = 0.

        The first are the principal axes of the covariance, each one standard error long. The
        second span the Hessian's numerical null space, in units of 1 / `sensitivity_norms`.
        """
        norms = self.sensitivity_norms
        constraints = constraints / norms
        constraints = constraints / np.linalg.norm(constraints, axis=1, keepdims=True)
        feasible_basis = _compute_null_space(constraints)
        unit_hessian = self.hessian / np.outer(norms, norms)
        eigenvalues, eigenvectors = np.linalg.eigh(feasible_basis.T @ unit_hessian @ feasible_basis)
        is_nonzero = eigenvalues > NULL_SPACE_TOLERANCE**2
        eigenvectors = feasible_basis @ eigenvectors
        directions = eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero]) / norms[:, None]
        rotation = np.linalg.svd(directions / self.scales[:, None], full_matrices=False)[2]
        return directions @ rotation.T, eigenvectors[:, ~is_nonzero]

    def solve_constrained(self, constraints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the minimizer c with `constraints` @ [c, 1] = 0, and the directions it fits."""
        inverse = np.linalg.pinv(constraints[:, :-1] * self.scales, RANK_TOLERANCE)
        offset = -self.scales * (inverse @ constraints[:, -1])
        directions = self.split_directions(constraints[:, :-1])[0]
        z_scores = directions.T @ (self.rhs - self.hessian @ offset)
        is_fitted = np.linalg.norm(directions / self.scales[:, None], axis=0) <= 1
        # A standard error above a constant's scale may only mean that its initial guess is far too
        # small. Such a direction is fitted once the others have converged, if its step is
        # significant.
        if np.linalg.norm(z_scores[is_fitted]) < SIGNIFICANT_STEP_THRESHOLD:
            is_fitted |= np.abs(z_scores) > SIGNIFICANT_STEP_THRESHOLD
        return offset + directions[:, is_fitted] @ z_scores[is_fitted], directions[:, is_fitted]

    def solve_bounded(
        self, low: np.ndarray, high: np.ndarray, constraints: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Like `solve_constrained`, with `low` <= c <= `high`, by an active-set method."""
        k = len(low)
        change, active_mask = np.clip(np.zeros(k), low, high), low == high

        def solve_subproblem(fixed_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Solve with the constants in `fixed_mask` fixed at their current `change`."""
            equalities = np.column_stack([np.eye(k), -change]) / self.scales[:, None]
            target, directions = self.solve_constrained(
                np.vstack([constraints, equalities[fixed_mask]])
            )
            return np.where(fixed_mask, change, target), directions

        for _ in range(ACTIVE_SET_ITERATIONS_PER_CONSTANT * k + 1):
            target, fitted_directions = solve_subproblem(active_mask)
            clipped = np.clip(target, low, high)
            if (violated := np.flatnonzero(clipped != target)).size:
                fractions = (clipped - change)[violated] / (target - change)[violated]
                blocking = violated[fractions.argmin()]
                change = np.clip(change + fractions.min() * (target - change), low, high)
                change[blocking], active_mask[blocking] = clipped[blocking], True
                continue
            change = target
            for index in np.flatnonzero(active_mask):
                released = solve_subproblem(active_mask & (np.arange(k) != index))[0][index]
                if np.clip(released, low[index], high[index]) != change[index]:
                    active_mask[index] = False
                    break
            else:
                break
        return change, fitted_directions
