"""Finds the fitted constants on a classical forward model, and then solves for the fields."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossjump.core.control.network_trial import NetworkTrial
from lossjump.core.drivers.pde_solver import PDEResidualSolver
from lossjump.core.drivers.spline_levels import SplineLevels
from lossjump.core.inference.best_fit import SearchResult, search_constants
from lossjump.core.inference.classical_fit import (
    ClassicalFit,
    create_classical_fit,
    supports_classical_fit,
)
from lossjump.core.optimizers.optimizer import Optimizer
from lossjump.core.random_streams import derive_stream_seed
from lossjump.core.serialization import restore_state, serialize_state
from lossjump.core.splines.formulation import is_initial_value_problem
from lossjump.core.splines.verification import measure_distances
from lossjump.core.task import Task
from lossjump.core.termination import TerminationReason

# Experiments with more fields in all skip the network's trial, whose steps would be slow.
_MAX_MERGED_FIELDS = 8
_MAX_BRANCH_DISTANCE = 0.05  # between two solutions on one branch, in the network's units


def is_search_task(task: Task) -> bool:
    """Return whether `task` has constants that a classical forward model can fit to its data."""
    config, table = task.config, task.data.measured
    is_allowed = "search" not in config.stage.without and not config.grid
    return is_allowed and supports_classical_fit(task.original_problem, table)


class FitSolver(Optimizer):
    """Searches for the constants of `task` in its first step, and trains the network at them.

    If the guarded network does not approach the classical solution, splines replace it.
    `parameters` are those of the model of `task`. `saved` is a `state_dict()`, or empty.

    Attributes:
        search: The result of the search.
        network: The solver of the network, or None once splines have replaced it.
        fallback: The solver of the splines, if they are being tried or have replaced the network.
    """

    def __init__(self, task: Task, parameters: Tensor, saved: Mapping[str, Any]) -> None:
        super().__init__(task, parameters)
        self.search = restore_state(SearchResult(), saved.get("search"), parameters)
        self._has_tried_splines = saved.get("has_tried_splines", False)
        self._trial = NetworkTrial(is_next_method_costly=False)
        self.network: PDEResidualSolver | None = None
        if not saved or "network" in saved:
            self.network = self._create_network_solver(saved.get("network", {}))
        self.fallback: SplineLevels | None = None
        if "fallback" in saved:
            self.fallback = SplineLevels(task, parameters, saved["fallback"])

    def create_fit(self) -> ClassicalFit:
        """Return the classical fit at the search's level. Steady solves start from the model."""
        task, parameters, search = self.task, self.parameters, self.search
        evaluate_model = partial(_evaluate_model, task, parameters)
        fit = create_classical_fit(
            task.original_problem, task.data.measured, task.units, evaluate_model
        )
        if search.numerical_error is not None:
            fit.level, fit.numerical_error = search.level, search.numerical_error
        return fit

    def step(self, epoch: int) -> TerminationReason | None:
        """Take step number `epoch`, or return the reason why there is none."""
        if not self.search.is_finished:
            self._run_search()
        if self.network and self._should_fall_back(self.network):
            self._has_tried_splines = True
            self.fallback = SplineLevels(self.task, self.parameters, {})
        solver = self.fallback or self.network
        assert solver
        reason = solver.step(epoch)
        if self.fallback and self.network:
            has_solution = bool(self.fallback.window_count)
            if has_solution and self._is_on_fitted_branch(self.fallback, self.network):
                self.network = None
            elif has_solution or reason:
                self.fallback = None
                return self.step(epoch)
        self.task, self.parameters = solver.task, solver.parameters
        return reason

    def state_dict(self) -> dict[str, Any]:
        """Return the search's result, and the state of each solver that is in use."""
        solvers = {"network": self.network, "fallback": self.fallback}
        return {name: solver.state_dict() for name, solver in solvers.items() if solver} | {
            "search": serialize_state(self.search),
            "has_tried_splines": self._has_tried_splines,
        }

    def _run_search(self) -> None:
        task, units = self.task, self.task.units
        assert self.network
        self.search = search_constants(
            self.create_fit(),
            np.abs(units.unknowns.scale),
            _get_monitor_points(self.network),
            np.random.default_rng(derive_stream_seed(task.config.seed, "multi-start")),
        )
        if self.search.minima is not None:
            constants = self.parameters.new_tensor(units.unknowns.normalize(self.search.minima[0]))
            self.parameters = torch.cat([self.parameters[: task.network.size], constants])
            self.network = self._create_network_solver({})

    def _create_network_solver(self, saved: Mapping[str, Any]) -> PDEResidualSolver:
        return PDEResidualSolver(self.task, self.parameters, saved, [self._trial], self.search)

    def _is_on_fitted_branch(self, splines: SplineLevels, network: PDEResidualSolver) -> bool:
        """Return False if `splines` found another steady state than the one that was fitted."""
        task, reference = self.task, self.search.reference
        if reference is None or is_initial_value_problem(task.original_problem):
            return True
        values = _evaluate_model(splines.task, splines.parameters, _get_monitor_points(network))
        distances = measure_distances(task.original_problem, values - reference)
        return bool((distances < _MAX_BRANCH_DISTANCE * np.abs(task.units.fields.scale)).all())

    def _should_fall_back(self, network: PDEResidualSolver) -> bool:
        stage, search = self.task.config.stage, self.search
        is_allowed = stage.optimizer == "guarded" and "splines" not in stage.without
        if self._has_tried_splines or not (is_allowed and network.has_error_control):
            return False
        problem = self.task.original_problem
        is_too_large = bool(problem.experiments) and len(problem.fields) > _MAX_MERGED_FIELDS
        has_failed = self._trial.state.has_failed or bool(network.termination) or is_too_large
        is_converged = network.termination == TerminationReason.CONVERGED
        return (
            search.is_accurate and search.reference is not None and has_failed and not is_converged
        )


def _evaluate_model(task: Task, parameters: Tensor, points: np.ndarray) -> np.ndarray:
    """Return the fields, (n, fields), at `points`, (n, axes), both in the user's units."""
    scaled_points = parameters.new_tensor(task.units.axes.normalize(points).T)
    values = task.evaluate_fields(parameters, scaled_points)
    return task.units.fields.denormalize(values.T.cpu().numpy())


def _get_monitor_points(network: PDEResidualSolver) -> np.ndarray:
    """Return the points, (n, axes), at which `network` measures its error, in the user's units."""
    return network.task.units.axes.denormalize(
        network.error_estimator.monitor_points.T.cpu().numpy()
    )
