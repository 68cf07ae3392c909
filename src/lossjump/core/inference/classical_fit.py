"""Noise-weighted least squares on all rows, over a classical forward model."""

from dataclasses import dataclass

import numpy as np

from lossjump.core.inference.censoring import censor_readings
from lossjump.core.inference.classical_model import ClassicalModel, SolveError
from lossjump.core.inference.constant_transform import ConstantTransform
from lossjump.core.inference.estimate import ParameterEstimate, estimate_parameters
from lossjump.core.inference.linearized_model import LinearizedForwardModel
from lossjump.core.inference.local_fit import Minimum, Objective, minimize_objective
from lossjump.core.inference.ode_model import ODEModel, find_explicit_system
from lossjump.core.inference.spline_forward_model import SplineForwardModel
from lossjump.core.observations import ObservationTable
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.structure import find_gauge_fields
from lossjump.core.pde.units import Units
from lossjump.core.splines.marching import InitialGuess
from lossjump.core.splines.solver import supports_problem

RIDGE = 0.02  # a factor of 100 from the guess adds 0.01 to chi-square
MAX_EVALUATIONS, MAX_REWEIGHTINGS = 60, 6
# The fit has converged at a step of this many standard errors, or at this fraction of the step that
# the solver's error can cause.
STEP_TOLERANCE, SOLVER_ERROR_FRACTION = 0.03, 0.2
CURVATURE_STEP = 0.1  # of the change along which a second derivative is taken


@dataclass
class ClassicalFit:
    """Fits the constants of `problem` to `table` by `model`, all in the user's units.

    Attributes:
        transform: Gives the coordinates of the minimization.
        level: The accuracy level of the solves.
        numerical_error: (fields,). The RMS error at the rows at that level.
    """

    problem: PDE
    table: ObservationTable
    model: ClassicalModel
    transform: ConstantTransform
    level: int
    numerical_error: np.ndarray

    def linearize(self, constants: np.ndarray) -> LinearizedForwardModel:
        """Return the forward model at `constants`.

        Raises:
            SolveError: The solve failed.
        """

        def predict_rows(constants: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            values, compute_sensitivity = self.model.predict(
                constants, self.table.points, self.level
            )
            return values, compute_sensitivity()

        predicted, sensitivity = predict_rows(constants)

        def compute_curvature(change: np.ndarray) -> np.ndarray:
            step, (low, high) = CURVATURE_STEP, self.transform.bounds
            if ((constants + step * change < low) | (constants + step * change > high)).any():
                step = -step
            try:
                shifted = predict_rows((constants + step * change).clip(low, high))[1]
            except SolveError:
                return np.zeros_like(predicted)
            return np.asarray((shifted - sensitivity) @ change / step)

        return LinearizedForwardModel(
            constants,
            predicted,
            sensitivity,
            self.numerical_error,
            second_directional_derivative=compute_curvature,
            minimize_chi_square=self.minimize_chi_square,
        )

    def estimate_step(self, constants: np.ndarray) -> ParameterEstimate:
        """Return the Gauss-Newton step from `constants`, with the noise and the outliers."""
        linearized = self.linearize(constants)
        table = censor_readings(self.problem, self.table, linearized)[0]
        return estimate_parameters(self.problem, table, linearized)

    def minimize_chi_square(
        self,
        values: np.ndarray,
        weights: np.ndarray,
        start: np.ndarray,
        fixed_index: int | None = None,
    ) -> Minimum:
        """Minimize the squares of `weights` * (prediction - `values`), both (n, fields).

        The constants begin at `start`, and the one at `fixed_index` stays there.
        """
        objective = Objective(
            self.model,
            self.transform,
            self.table.points,
            lambda predicted: (weights * (predicted - values), weights),
            self.level,
            RIDGE,
        )
        tolerance = self.compute_step_tolerance(weights) ** 2 / np.count_nonzero(weights) / 2
        return minimize_objective(
            objective, start, MAX_EVALUATIONS, min(tolerance, 0.1), fixed_index=fixed_index
        )

    def refine_minimum(self, constants: np.ndarray) -> tuple[np.ndarray, ParameterEstimate]:
        """Alternate between estimating the noise and minimizing, from `constants`.

        Returns:
            The last constants, and the step from them.
        """
        estimate = self.estimate_step(constants)
        for _ in range(MAX_REWEIGHTINGS):
            if estimate.standardized_step_length < self.compute_step_tolerance(estimate.weights):
                break
            previous = constants
            constants = self.minimize_chi_square(estimate.values, estimate.weights, constants)[0]
            if (constants == previous).all():
                break
            estimate = self.estimate_step(constants)
        return constants, estimate

    def compute_step_tolerance(self, weights: np.ndarray) -> float:
        """Return the length in standard errors of a negligible step, given the data's `weights`."""
        solver_step = float(np.linalg.norm(self.numerical_error * weights))
        return max(STEP_TOLERANCE, SOLVER_ERROR_FRACTION * solver_step)


def supports_classical_fit(problem: PDE, table: ObservationTable) -> bool:
    """Return whether a classical forward model can fit the constants of `problem` to `table`."""
    if not (problem.unknowns and np.isfinite(table.values).any()):
        return False
    is_gauge_observed = np.isfinite(table.values[:, list(find_gauge_fields(problem))]).any()
    return not is_gauge_observed and supports_problem(problem)


def create_classical_fit(
    problem: PDE, table: ObservationTable, units: Units, initial_guess: InitialGuess | None
) -> ClassicalFit:
    """Return the fit of `problem` to `table` by the cheapest model. One must apply.

    `units` gives the typical sizes of the fields and constants. A steady solve starts from
    `initial_guess`.
    """
    transform = ConstantTransform.from_problem(problem, np.abs(units.unknowns.scale))
    model: ClassicalModel
    if system := find_explicit_system(problem):
        model = ODEModel(problem, system, units.fields, transform)
    else:
        model = SplineForwardModel(problem, units, initial_guess)
    no_error = np.zeros(len(problem.fields))
    return ClassicalFit(problem, table, model, transform, model.levels[0], no_error)
