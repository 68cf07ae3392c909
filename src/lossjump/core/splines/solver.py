"""Solves a problem on splines to a tolerance, for any values of its fitted constants."""

from collections.abc import Mapping

from lossjump.core.pde.functions import PIECEWISE_FUNCTIONS, across, make_symbol
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.structure import find_coefficient_fields, is_underdetermined
from lossjump.core.pde.units import Units
from lossjump.core.splines.formulation import Formulation, is_initial_value_problem
from lossjump.core.splines.marching import InitialGuess, MarchingSolve
from lossjump.core.splines.resolution import MAX_SPACE_COUNT, Resolution
from lossjump.core.splines.solution import SplineSolution
from lossjump.core.splines.window import Window

DEFAULT_MAX_WORK = 30.0


def supports_problem(problem: PDE) -> bool:
    """Return whether `SplineSolver` applies to `problem`, with its fitted constants as known.

    The fields must be smooth functions of all axes, on a region that does not move.
    """
    is_transient, all_axes = is_initial_value_problem(problem), tuple(range(len(problem.axes)))
    surfaces = [cut.level_set for cut in problem.excluded_regions]
    surfaces += [each.surface for each in problem.condition_regions if each.surface is not None]
    # An interface across which only the fields and their derivatives are continuous needs no rows.
    jump_conditions = (condition for each in problem.interfaces for condition in each.conditions)
    return (
        len(problem.axes) - is_transient <= MAX_SPACE_COUNT
        and all(axes == all_axes for axes in problem.field_axes)
        and not (is_transient and any(surface.has(make_symbol("t")) for surface in surfaces))
        and not any(each.has(*PIECEWISE_FUNCTIONS, across) for each in jump_conditions)
        and not find_coefficient_fields(problem)
        and not is_underdetermined(problem)
    )


class SplineSolver:
    """Solves `problem`, which is in the user's units. `units` gives its fields' typical sizes."""

    def __init__(self, problem: PDE, units: Units) -> None:
        self.formulation, self._fields = Formulation(problem), units.fields

    def solve(
        self,
        tolerance: float,
        constants: Mapping[str, float] | None = None,
        initial_guess: InitialGuess | Window | None = None,
        with_sensitivities: bool = False,
        max_work: float = DEFAULT_MAX_WORK,
    ) -> SplineSolution:
        """Return the solution whose error indicators meet `tolerance`.

        The indicators are local, and overestimate a smooth solution's error. Only a second solve
        at another tolerance shows the global error.

        Args:
            tolerance: Relative to each field's size.
            constants: Values that replace the initial guesses of fitted constants.
            initial_guess: Where a steady solve starts. A `Window` gives the first mesh too.
            with_sensitivities: Whether to differentiate the solution by the fitted constants.
            max_work: The solve ends, incomplete, before it exceeds this.
        """
        formulation = self.formulation
        solve = MarchingSolve(
            formulation,
            self._fields,
            Resolution.from_tolerance(formulation, tolerance),
            {**formulation.problem.unknowns, **(constants or {})},
            max_work,
            initial_guess,
            with_sensitivities,
        )
        while not solve.state.is_finished:
            solve.advance()
        return solve.get_solution()
