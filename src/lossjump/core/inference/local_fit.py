"""One local minimization over a classical forward model, by scipy's `least_squares`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from lossjump.core.inference.classical_model import MAX_SOLVE_WORK, ClassicalModel, SolveError
from lossjump.core.inference.constant_transform import ConstantTransform

# Maps predictions, (n, fields), to residuals and their derivatives by them, of the same shape.
type ResidualFunction = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

MIN_STEP = 1e-7  # in the constants' coordinates


class Minimum(NamedTuple):
    """The `constants`, (k,), at which a minimization ended, and its sum of squares there."""

    constants: np.ndarray
    cost: float


@dataclass(frozen=True)
class Objective:
    """The sum of squares of `compute_residuals`, for the predictions of `model` at `points`.

    Attributes:
        transform: Gives the coordinates of the minimization.
        level: The accuracy level of the solves.
        ridge: The weight of each coordinate's distance from the guess, as one more residual. It
            holds a constant that has no effect near its guess, and is not part of the cost.
        max_work: A solve that needs more has an infinite cost.
    """

    model: ClassicalModel
    transform: ConstantTransform
    points: np.ndarray
    compute_residuals: ResidualFunction
    level: int
    ridge: float
    max_work: float = MAX_SOLVE_WORK

    def evaluate_residuals(self, constants: np.ndarray) -> np.ndarray:
        """Return the residuals at `constants`, (n, fields), or infinity if the solve fails."""
        try:
            prediction = self.model.predict(
                constants, self.points, self.level, self.max_work, is_differentiable=False
            )
        except SolveError:
            return np.full((len(self.points), 1), np.inf)
        return self.compute_residuals(prediction.values)[0]

    def compute_cost(self, constants: np.ndarray) -> float:
        """Return the sum of squares at `constants`."""
        return float(np.sum(self.evaluate_residuals(constants) ** 2))


class _MinimizationFinished(Exception):
    """Ends `least_squares` from within its Jacobian function."""


def minimize_objective(
    objective: Objective,
    start: np.ndarray,
    max_evaluations: int,
    relative_tolerance: float,
    is_finished: Callable[[Minimum], bool] = lambda _: False,
    fixed_index: int | None = None,
) -> Minimum:
    """Return the best point that a trust-region method reaches; its cost is infinite if none.

    Args:
        objective: The function to minimize.
        start: The first constants, (k,).
        max_evaluations: The most trial points.
        relative_tolerance: It ends once a step gains, or promises, under this fraction of the cost.
        is_finished: It also ends at an iterate for which this returns True.
        fixed_index: The index of a constant that keeps its value in `start`.
    """
    transform, is_free = objective.transform, np.arange(len(start)) != fixed_index
    if not is_free.any():
        return Minimum(start, objective.compute_cost(start))
    # The first trust radius is the norm of the first variables, so these have norm 1.
    initial = np.full(is_free.sum(), is_free.sum() ** -0.5)
    origin, guess = transform.to_coordinates(np.stack([start, transform.guess]))
    best, trial = Minimum(start, np.inf), dict[str, Any]()

    def compute_residuals(variables: np.ndarray) -> np.ndarray:
        coordinates = origin.copy()
        coordinates[is_free] += variables - initial
        constants = np.where(coordinates == origin, start, transform.to_constants(coordinates))
        try:
            prediction = objective.model.predict(
                constants, objective.points, objective.level, objective.max_work
            )
        except SolveError:
            if not trial:
                raise
            return np.full_like(trial["residuals"], np.inf)
        residuals, slopes = objective.compute_residuals(prediction.values)
        penalties = objective.ridge * (coordinates - guess)[is_free]
        trial.update(
            minimum=Minimum(constants, float(np.sum(residuals**2))),
            residuals=np.append(residuals, penalties),
            slopes=slopes,
            prediction=prediction,
        )
        return np.asarray(trial["residuals"])

    def compute_jacobian(_: np.ndarray) -> np.ndarray:
        """Return the Jacobian at the last trial point, which `least_squares` has accepted."""
        nonlocal best
        best = trial["minimum"]
        if is_finished(best):
            raise _MinimizationFinished
        sensitivity = trial["prediction"].compute_sensitivity() * trial["slopes"][..., None]
        columns = sensitivity.reshape(-1, len(start)) * transform.compute_derivative(best.constants)
        jacobian = np.vstack([columns[:, is_free], objective.ridge * np.eye(is_free.sum())])
        if not np.isfinite(np.sum(jacobian**2)):
            raise SolveError
        step = np.linalg.lstsq(jacobian, trial["residuals"])[0]
        if np.sum((jacobian @ step) ** 2) <= relative_tolerance * best.cost:
            raise _MinimizationFinished
        return jacobian

    bounds = (transform.to_coordinates(transform.bounds) - origin)[:, is_free] + initial
    with suppress(SolveError, _MinimizationFinished), np.errstate(all="ignore"):
        least_squares(
            compute_residuals,
            initial,
            compute_jacobian,
            tuple(bounds),
            ftol=relative_tolerance,
            xtol=MIN_STEP,
            gtol=None,
            max_nfev=max_evaluations,
        )
    return best
