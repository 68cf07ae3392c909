"""The choice of a solver from the structure of a problem's residual."""

from lossjump.core.drivers.callables.gauss_newton import CallableGaussNewton
from lossjump.core.drivers.callables.guarded_soap import GuardedSoap
from lossjump.core.drivers.callables.output_fit import OutputFit
from lossjump.core.drivers.callables.solver import ModuleSolver
from lossjump.core.residuals.module_problem import ModuleProblem


def select_solver(problem: ModuleProblem, max_steps: int | None) -> ModuleSolver:
    """Return the first solver that applies to `problem`, limited to `max_steps` if that is set.

    The choice depends on operation counts and never on timings, so a run is reproducible.
    """
    return (
        CallableGaussNewton.try_create(problem, max_steps)
        or OutputFit.try_create(problem, max_steps)
        or GuardedSoap(problem, max_steps)
    )
