"""Selects the Gauss-Newton solver of a stage that trains on the equations."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lossjump.core.drivers.adaptive_solver import AdaptiveSolver, list_fallback_methods
from lossjump.core.drivers.eigenvalue_solver import EigenvalueSolver, is_eigenvalue_task
from lossjump.core.drivers.fit_solver import FitSolver, is_search_task
from lossjump.core.drivers.pde_solver import PDEResidualSolver
from lossjump.core.optimizers.optimizer import Optimizer
from lossjump.core.task import Task


def create_equation_solver(task: Task, parameters: Tensor, saved: Mapping[str, Any]) -> Optimizer:
    """Return the solver for `task`, at `parameters`. `saved` is its `state_dict()`, or empty."""
    if is_eigenvalue_task(task):
        return EigenvalueSolver(task, parameters, saved)
    if is_search_task(task):
        return FitSolver(task, parameters, saved)
    solver = AdaptiveSolver if list_fallback_methods(task) else PDEResidualSolver
    return solver(task, parameters, saved)
