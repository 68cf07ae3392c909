"""Searches a nonlinear steady problem for more solutions, by deflation (Farrell et al., 2015).

Each known solution is perturbed along a few modes. Where the residual's component along a mode
changes sign, Newton's method starts, on a residual that has a pole at every known solution. A
monotone problem has no such sign change, so its search ends at once.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import scipy.linalg
from scipy import sparse

from lossjump.core.pde.problem import PDE
from lossjump.core.pde.structure import find_gauge_fields, is_linear
from lossjump.core.pde.units import Units
from lossjump.core.splines.coarse_system import (
    MAX_SIZE,
    CoarseSystem,
    count_coefficients,
    create_coarse_mesh,
    factor_gram,
    find_near_null_modes,
)
from lossjump.core.splines.formulation import is_initial_value_problem
from lossjump.core.splines.marching import InitialGuess
from lossjump.core.splines.solver import SplineSolver, supports_problem
from lossjump.core.splines.verification import (
    VerifiedSolution,
    measure_distances,
    sample_comparison_points,
    verify_solution,
)
from lossjump.core.splines.window import interpolate_function
from lossjump.core.splines.work import WorkCounter, WorkLimitError

MAX_ALTERNATIVES = 8
_MAX_SEARCH_WORK, _MAX_VERIFICATION_WORK = 2.0, 10.0  # in all
_MAX_CANDIDATE_WORK = 3.0  # of one verification
_MODE_COUNT = 3  # of the Jacobian, and again of its principal part
_AMPLITUDES = np.geomspace(1e-2, 1e6, 28)  # of a mode, in units of the fields' scales
_MAX_LINE_STARTS = 2  # in each direction
_MAX_ITERATIONS, _MAX_HALVINGS = 30, 7
_STEP_TOLERANCE = 1e-3  # of the RMS step, over the distance to the nearest known solution
_TOLERANCE = 1e-5  # of an alternative's relative error
_MAX_RELATIVE_ERROR = 1e-2  # an alternative with a larger error is not reported
# Two solutions are distinct if a field differs by this many times their errors, and by this
# fraction of its scale.
_MIN_ERROR_RATIO, _MIN_RELATIVE_DISTANCE = 10, 1e-3
_SAMPLING_ERROR = 0.15  # of the sorted values at random points, over their standard deviation


def may_have_several_solutions(problem: PDE) -> bool:
    """Return whether `problem` is nonlinear and steady, and `find_other_solutions` applies."""
    return not (
        problem.unknowns or is_initial_value_problem(problem) or is_linear(problem)
    ) and supports_problem(problem)


def find_other_solutions(
    problem: PDE, units: Units, solution: InitialGuess, errors: np.ndarray
) -> list[VerifiedSolution]:
    """Return the solutions of `problem`, other than `solution`, that a limited search confirms.

    `units` gives the fields' typical sizes, and `errors` the RMS error of each field of `solution`.
    """
    solver, scales = SplineSolver(problem, units), np.abs(units.fields.scale)
    mesh = create_coarse_mesh(solver.formulation)
    if count_coefficients(solver.formulation, mesh) > MAX_SIZE:
        return []
    points = sample_comparison_points(problem)
    known, found, work = [(solution(points), errors)], [], 0.0
    search = _DeflatedSearch(problem, CoarseSystem(solver.formulation, mesh, scales))
    with np.errstate(all="ignore"), suppress(WorkLimitError):
        start = search.system.flatten_window(interpolate_function(solution, mesh))
        for root in search.iter_roots(start):
            guess = search.system.create_window(root)
            max_work = min(_MAX_CANDIDATE_WORK, _MAX_VERIFICATION_WORK - work)
            verified, spent = verify_solution(solver, guess, scales, _TOLERANCE, max_work)
            work += spent
            if verified:
                candidate = verified.window.evaluate(points), verified.errors
                max_errors = _MAX_RELATIVE_ERROR * np.maximum(verified.sizes, scales)
                if (verified.errors < max_errors).all() and all(
                    _are_distinct(problem, scales, candidate, other) for other in known
                ):
                    known.append(candidate)
                    found.append(verified)
            if len(found) == MAX_ALTERNATIVES:
                break
    return found


def _are_distinct(
    problem: PDE,
    scales: np.ndarray,
    first: tuple[np.ndarray, np.ndarray],
    second: tuple[np.ndarray, np.ndarray],
) -> bool:
    """Return whether two solutions, each as its values (n, fields) and its errors, differ."""
    margins = np.maximum(_MIN_ERROR_RATIO * (first[1] + second[1]), _MIN_RELATIVE_DISTANCE * scales)
    values = first[0], second[0]
    if problem.periodic:  # a translation is no other solution, and leaves the sorted values equal
        values = np.sort(first[0], axis=0), np.sort(second[0], axis=0)
        margins = np.maximum(margins, _SAMPLING_ERROR * first[0].std(axis=0))
    return bool((measure_distances(problem, values[0] - values[1]) > margins).any())


class _DeflatedSearch:
    """Finds roots of `system`, which discretizes `problem`, within `_MAX_SEARCH_WORK`."""

    def __init__(self, problem: PDE, system: CoarseSystem) -> None:
        self.system, self._work = system, WorkCounter(_MAX_SEARCH_WORK)
        self._is_gauge = np.isin(np.arange(len(problem.fields)), find_gauge_fields(problem))
        self._roots: list[np.ndarray] = []

    def iter_roots(self, first: np.ndarray) -> Iterator[np.ndarray]:
        """Yield new roots, in breadth-first order from the approximate root `first`.

        Raises:
            WorkLimitError: The search has reached its limit.
        """
        polished = self._run_newton(first)
        self._roots.append(first if polished is None else polished)
        for origin in self._roots:  # grows during the loop
            for start in self._create_starts(origin):
                if (root := self._run_newton(start)) is not None:
                    self._roots.append(root)
                    yield root

    def _create_starts(self, origin: np.ndarray) -> list[np.ndarray]:
        """Return the points on lines through `origin` at which a projected residual is zero."""
        system, starts = self.system, []
        identity = sparse.eye_array(system.size, format="csr")
        system.linearize(origin)
        jacobian = system.build_jacobian()
        try:
            directions = [origin / (np.abs(origin).max() or 1.0)]
            for matrix in (system.build_jacobian(principal_only=True), jacobian):
                self._work.add_work(calls=60, flops=system.size**3, entries=100 * system.size**2)
                directions += list(find_near_null_modes(matrix, identity, _MODE_COUNT))
        except np.linalg.LinAlgError:
            return []
        residuals = self._compute_residuals(origin)
        for direction in (sign * direction for direction in directions for sign in (1, -1)):
            response = jacobian @ direction
            ratios = np.array(
                [
                    response @ (self._compute_residuals(origin + a * direction) - residuals) / a
                    for a in _AMPLITUDES
                ]
            )
            for index in np.flatnonzero(ratios[:-1] * ratios[1:] < 0)[:_MAX_LINE_STARTS]:
                fraction = np.nan_to_num(ratios[index] / (ratios[index] - ratios[index + 1]))
                amplitude = np.interp(fraction, [0, 1], _AMPLITUDES[index : index + 2])
                starts.append(origin + amplitude * direction)
        return starts

    def _run_newton(self, vector: np.ndarray) -> np.ndarray | None:
        """Return the new root that the deflated Gauss-Newton iteration finds from `vector`."""
        system = self.system
        for _ in range(_MAX_ITERATIONS):
            system.linearize(vector)
            jacobian, residuals = system.build_jacobian(), self._compute_residuals(vector)
            self._work.add_work(calls=15, entries=50 * jacobian.nnz, flops=system.size**3 / 3)
            try:
                factor = factor_gram(jacobian)
            except np.linalg.LinAlgError:
                return None
            gradient = jacobian.T @ residuals
            step = -scipy.linalg.cho_solve((factor, False), gradient, check_finite=False)
            multiplier, log_gradient, distance = self._compute_deflation(vector)
            if np.sqrt(np.mean(self._remove_gauge(step) ** 2)) < _STEP_TOLERANCE * distance:
                return vector + step
            # By Sherman and Morrison, deflation only rescales the step.
            step /= 1 - log_gradient @ step
            merit = multiplier * np.linalg.norm(residuals)
            for halvings in range(_MAX_HALVINGS + 1):
                trial = vector + step / 2**halvings
                norm = np.linalg.norm(self._compute_residuals(trial))
                if self._compute_deflation(trial)[0] * norm < merit:
                    vector = trial
                    break
            else:
                return None
        return None

    def _compute_deflation(self, vector: np.ndarray) -> tuple[float, np.ndarray, float]:
        """Return m = prod(1 + 1/d^2) at `vector`, the gradient of log m, and the least d.

        d is the RMS distance from a known root. With no root, the least counts as 1.
        """
        differences = [self._remove_gauge(vector - root) for root in self._roots]
        offsets = np.reshape(differences, (-1, len(vector)))
        squares = np.mean(offsets**2, axis=1)
        gradient = -2 / (len(vector) * squares * (1 + squares)) @ offsets
        return np.prod(1 + 1 / squares), gradient, np.sqrt(min(squares, default=1))

    def _remove_gauge(self, vector: np.ndarray) -> np.ndarray:
        columns = vector.reshape(-1, len(self._is_gauge))
        return np.ravel(columns - self._is_gauge * columns.mean(axis=0))

    def _compute_residuals(self, vector: np.ndarray) -> np.ndarray:
        residuals = self.system.compute_residuals(vector)
        self._work.add_work(calls=2, entries=100 * len(residuals))
        return residuals
