"""Solves the equations with one network or, if that fails, with splines or time windows."""

from collections.abc import Mapping
from enum import StrEnum, auto
from typing import Any

import numpy as np
from torch import Tensor

from lossjump.core.control.network_trial import NetworkTrial
from lossjump.core.drivers.a_posteriori import estimate_a_posteriori_errors
from lossjump.core.drivers.network_windows import NetworkWindows, supports_windows
from lossjump.core.drivers.pde_solver import PDEResidualSolver
from lossjump.core.drivers.spline_levels import SplineLevels
from lossjump.core.optimizers.optimizer import Optimizer
from lossjump.core.splines.formulation import is_initial_value_problem
from lossjump.core.splines.solver import supports_problem
from lossjump.core.task import Task
from lossjump.core.termination import TerminationReason

_MAX_CHEAP_SPACE_COUNT = 2  # with more space axes, splines are as costly as the network
_FINAL_TOLERANCE_FACTOR = 100


class Method(StrEnum):
    """What represents the solution. The values are those of the verdict's `method`."""

    NETWORK = auto()
    SPLINES = auto()
    NETWORK_WINDOWS = auto()


def list_fallback_methods(task: Task) -> list[Method]:
    """Return the methods that may follow a failed network on `task`, in the order of trial."""
    stage, problem = task.config.stage, task.original_problem
    is_new_network = stage.optimizer == "gauss_newton" and not len(task.data.measured)
    if not (
        is_new_network and stage.loss == "model" and stage.tolerance and stage.sampling == "fresh"
    ):
        return []
    allows_windows = "horizon" not in stage.without
    allows_splines = "splines" not in stage.without and (
        allows_windows or not is_initial_value_problem(problem)
    )
    methods = {
        Method.SPLINES: allows_splines and supports_problem(problem),
        Method.NETWORK_WINDOWS: allows_windows and supports_windows(problem),
    }
    return [method for method, is_available in methods.items() if is_available]


class AdaptiveSolver(Optimizer):
    """Gives the network of `task` a trial, and then each of `list_fallback_methods` in turn.

    The network keeps its state until a fallback has a solution, and continues if none finds one.
    `parameters` are those of the model of `task`. `saved` is a `state_dict()`, or empty.

    Attributes:
        network: The solver of the single network, or None once another method has replaced it.
        fallback: The solver of the method that is being tried or has replaced it, if any.
    """

    def __init__(self, task: Task, parameters: Tensor, saved: Mapping[str, Any]) -> None:
        super().__init__(task, parameters)
        self._methods, self._trial_count = list_fallback_methods(task), saved.get("trial_count", 0)
        problem = task.original_problem
        space_count = len(problem.axes) - is_initial_value_problem(problem)
        is_cheap = Method.SPLINES in self._methods and space_count <= _MAX_CHEAP_SPACE_COUNT
        self._trial = NetworkTrial(is_next_method_costly=not is_cheap)
        self.network: PDEResidualSolver | None = None
        if not saved or "network" in saved:
            extra_controllers = [self._trial] if self._methods else []
            self.network = PDEResidualSolver(
                task, parameters, saved.get("network", {}), extra_controllers
            )
            self.task, self.parameters = self.network.task, self.network.parameters
        self.fallback = self._create_fallback(saved["fallback"]) if "fallback" in saved else None

    @property
    def method(self) -> Method:
        """That of the current model."""
        return Method.NETWORK if self.network else self._methods[self._trial_count - 1]

    def step(self, epoch: int) -> TerminationReason | None:
        """Take step number `epoch`, or return the reason why there is none."""
        if self.network and not self.fallback and self._should_fall_back(self.network):
            self._trial_count += 1
            self.fallback = self._create_fallback({})
        solver = self.fallback or self.network
        assert solver
        reason = solver.step(epoch)
        if self.fallback and self.fallback.window_count:
            self.network = None
        elif self.fallback and reason:
            self.fallback = None
            return self.step(epoch)
        self.task, self.parameters = solver.task, solver.parameters
        return reason

    def finalize(self, epoch: int) -> bool:
        """Refine a network that has used its `epoch` steps; return whether it changed."""
        if not (self.network and self.network.finalize(epoch)):
            return False
        self.task, self.parameters = self.network.task, self.network.parameters
        return True

    def state_dict(self) -> dict[str, Any]:
        """Return the state of each solver that is in use, and the number of fallbacks tried."""
        solvers = {"network": self.network, "fallback": self.fallback}
        states = {name: solver.state_dict() for name, solver in solvers.items() if solver}
        return states | {"trial_count": self._trial_count}

    def _create_fallback(self, saved: Mapping[str, Any]) -> SplineLevels | NetworkWindows:
        is_splines = self._methods[self._trial_count - 1] == Method.SPLINES
        return (SplineLevels if is_splines else NetworkWindows)(self.task, self.parameters, saved)

    def _should_fall_back(self, network: PDEResidualSolver) -> bool:
        if self._trial_count == len(self._methods):
            return False
        if network.termination != TerminationReason.CONVERGED:
            return self._trial.state.has_failed or bool(network.termination)
        # Small residuals hide an outbreak that never starts, or a beam that does not bend.
        estimate, options = network.error_estimator.estimate, self._trial.options
        errors = [estimate.errors, *(each.errors for each in estimate_a_posteriori_errors(network))]
        tolerance = _FINAL_TOLERANCE_FACTOR * self.task.config.stage.tolerance
        max_error = (
            options.large_error if self._trial.is_next_method_costly else options.max_final_error
        )
        return bool(
            estimate.is_significant(np.fmax.reduce(errors), max(max_error, tolerance)).any()
        )
