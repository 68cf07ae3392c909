"""The spline solver as a classical forward model."""

from functools import partial

import numpy as np

from lossjump.core.inference.classical_model import MAX_SOLVE_WORK, Prediction, SolveError
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.units import Units
from lossjump.core.splines.marching import InitialGuess
from lossjump.core.splines.resolution import MIN_TOLERANCE, compute_level_tolerance
from lossjump.core.splines.solution import SplineSolution
from lossjump.core.splines.solver import SplineSolver

CACHE_SIZE = 32  # solutions


class SplineForwardModel:
    """A `ClassicalModel` of `problem`, whose fields' typical sizes are in `units`.

    A steady solve starts from `initial_guess`, which selects the branch of a nonlinear problem.
    """

    min_work_limit, levels, is_incremental = 0.5, range(4), False

    def __init__(self, problem: PDE, units: Units, initial_guess: InitialGuess | None) -> None:
        self.work, self._solver = 0.0, SplineSolver(problem, units)
        self._initial_guess = None if self._solver.formulation.is_transient else initial_guess
        self._cache: dict[tuple[bytes, int], SplineSolution] = {}

    def predict(
        self,
        constants: np.ndarray,
        points: np.ndarray,
        level: int,
        max_work: float = MAX_SOLVE_WORK,
        is_differentiable: bool = True,
    ) -> Prediction:
        """See `ClassicalModel.predict`."""
        formulation, key = self._solver.formulation, (constants.tobytes(), level)
        solution = self._cache.get(key)
        if solution is None or (is_differentiable and not solution.sensitivities):
            solution = self._solver.solve(
                max(compute_level_tolerance(formulation, level), MIN_TOLERANCE),
                dict(zip(formulation.problem.unknowns, constants, strict=True)),
                initial_guess=self._initial_guess,
                with_sensitivities=is_differentiable,
                max_work=max_work,
            )
            self.work += solution.work
            if not solution.is_complete:
                raise SolveError
            self._cache = dict([*self._cache.items(), (key, solution)][-CACHE_SIZE:])
        return Prediction(
            solution.evaluate(points), partial(solution.evaluate_sensitivities, points)
        )
