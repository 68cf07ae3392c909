"""Solves an initial value problem in adaptive time windows, with one network for each."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossjump.core.control.window_length import WindowLengthController
from lossjump.core.drivers.error_propagation import propagate_errors
from lossjump.core.drivers.window_solver import SolvedWindow, WindowSolver
from lossjump.core.error_profile import ErrorProfile
from lossjump.core.models.composite import CompositeModel
from lossjump.core.models.piecewise import Piece, PiecewiseModel
from lossjump.core.optimizers.optimizer import Optimizer
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.structure import needs_data
from lossjump.core.pde.time_window import list_state_derivatives
from lossjump.core.pde.units import AffineMap
from lossjump.core.random_streams import derive_stream_seed
from lossjump.core.serialization import restore_state, serialize_state
from lossjump.core.splines.formulation import is_initial_value_problem
from lossjump.core.task import Task
from lossjump.core.termination import TerminationReason

_MIN_WINDOW_ULP_COUNT = 1e4  # a window's length, in rounding units of its times
_SIZE_POINT_COUNT = 2000  # at which the RMS values after the last window are computed


def supports_windows(problem: PDE) -> bool:
    """Return whether `problem` is an initial value problem that can be solved without data."""
    has_state = is_initial_value_problem(problem) and bool(list_state_derivatives(problem))
    return has_state and not needs_data(problem)


@dataclass
class WindowsState:
    """What the model does not hold of the accepted windows, in the user's units.

    Attributes:
        end_times: The end of each window.
        errors: For each window, each field's RMS error.
        sizes: For each window, each field's RMS value.
        last_axes: The shift and the scale of the last window's axes.
        last_fields: The same for its fields.
        last_local_errors: Its `SolvedWindow.local_errors`.
        last_perturbations: Its `SolvedWindow.perturbations`.
    """

    end_times: tuple[float, ...] = ()
    errors: tuple[tuple[float, ...], ...] = ()
    sizes: tuple[tuple[float, ...], ...] = ()
    last_axes: tuple[tuple[float, ...], ...] = ()
    last_fields: tuple[tuple[float, ...], ...] = ()
    last_local_errors: tuple[float, ...] = ()
    last_perturbations: Tensor | None = None


class NetworkWindows(Optimizer):
    """Each step is an attempt at the next time window of the problem in `task`.

    The model of `task`, with `parameters`, remains the result until a window is accepted. From
    then on, the model is a `PiecewiseModel`. `saved` is a `state_dict()`, or empty.
    """

    def __init__(self, task: Task, parameters: Tensor, saved: Mapping[str, Any]) -> None:
        super().__init__(task, parameters)
        self.state = restore_state(WindowsState(), saved.get("windows"), parameters)
        self.controller = controller = WindowLengthController()
        controller.state = restore_state(controller.state, saved.get("length"), parameters)

    @property
    def window_count(self) -> int:
        """The number of accepted windows."""
        return len(self.state.end_times)

    @property
    def termination(self) -> TerminationReason | None:
        """Why no further step is needed, or None."""
        if self.controller.is_complete:
            return TerminationReason.CONVERGED
        start, end = self._propose_interval()
        is_unresolvable = end - start < _MIN_WINDOW_ULP_COUNT * np.spacing(abs(start))
        return TerminationReason.STALLED if is_unresolvable or self.controller.has_stalled else None

    def state_dict(self) -> dict[str, Any]:
        """Return the state of each component by its name."""
        states = {"windows": self.state, "length": self.controller.state}
        return {name: serialize_state(state) for name, state in states.items()}

    def step(self, epoch: int) -> TerminationReason | None:
        """Attempt a window, or return the reason why there is none. `epoch` is not used."""
        if self.termination:
            return self.termination
        interval, previous = self._propose_interval(), self._get_last_window()
        seed = derive_stream_seed(
            self.task.config.seed, "window", self.controller.state.attempt_count
        )
        attempt = WindowSolver(self.task, interval, previous, seed)
        local_errors, solver = attempt.solve(), attempt.solver
        relative_error = float((local_errors / solver.error_estimator.estimate.spreads).max())
        if self.controller.update(
            relative_error, solver.task.config.stage.tolerance, attempt.step_count
        ):
            self._append_window(attempt, local_errors, previous)
        return None

    def estimate_errors(self) -> ErrorProfile:
        """Return the errors in each window, including those inherited from earlier windows.

        If the windows end early, the remaining time is one more interval. Each field's error in
        it is that field's largest RMS value in any interval.
        """
        problem, state = self.task.original_problem, self.state
        times = list(state.end_times)
        errors, sizes = list(map(np.array, state.errors)), list(map(np.array, state.sizes))
        if not self.controller.is_complete:
            start, units = self._propose_interval()[0], self.task.units
            remainder = replace(problem, low=(*problem.low[:-1], start))
            points = remainder.sample_interior(_SIZE_POINT_COUNT, np.random.default_rng(0))
            outputs = self.task.evaluate_fields(
                self.parameters, self.parameters.new_tensor(units.axes.normalize(points).T)
            )
            values = units.fields.denormalize(outputs.T.cpu().numpy())
            times.append(problem.high[-1])
            sizes.append(np.sqrt(np.mean(values**2, axis=0)))
            errors.append(np.max(sizes, axis=0))
        return ErrorProfile(problem.low[-1], np.array(times), np.array(errors), np.array(sizes))

    def _propose_interval(self) -> tuple[float, float]:
        """Return the start and the end of the next attempt, in the user's units."""
        problem = self.task.original_problem
        time_range = problem.low[-1], problem.high[-1]
        start, end = np.interp(self.controller.propose_window(), (0, 1), time_range).tolist()
        return start, end

    def _get_last_window(self) -> SolvedWindow | None:
        state, model = self.state, self.task.network
        if state.last_perturbations is None:
            return None
        assert isinstance(model, PiecewiseModel)
        network = model.pieces[-1].network
        return SolvedWindow(
            Piece(network, AffineMap(*state.last_axes), AffineMap(*state.last_fields)),
            self.parameters[-network.size :].clone(),
            state.last_perturbations,
            np.array(state.last_local_errors),
            np.array(state.errors[-1]),
        )

    def _append_window(
        self, attempt: WindowSolver, local_errors: np.ndarray, previous: SolvedWindow | None
    ) -> None:
        solver, state, model = attempt.solver, self.state, self.task.network
        units, network = solver.task.units, solver.task.network
        assert isinstance(network, CompositeModel)
        errors, perturbations = propagate_errors(solver, local_errors, previous)

        def convert_to_user_units(values: np.ndarray) -> tuple[float, ...]:
            return tuple((values * units.fields.scale).tolist())

        self.state = WindowsState(
            end_times=(*state.end_times, solver.task.original_problem.high[-1]),
            errors=(*state.errors, convert_to_user_units(errors)),
            sizes=(*state.sizes, convert_to_user_units(solver.error_estimator.estimate.sizes)),
            last_axes=(units.axes.shift, units.axes.scale),
            last_fields=(units.fields.shift, units.fields.scale),
            last_local_errors=convert_to_user_units(local_errors),
            last_perturbations=perturbations,
        )
        piece = Piece(network, units.axes, units.fields).convert_units(self.task.units)
        pieces: tuple[Piece, ...] = (piece,)
        parameters = solver.parameters
        if previous:
            assert isinstance(model, PiecewiseModel)
            pieces, parameters = model.pieces + pieces, torch.cat([self.parameters, parameters])
        self.task = replace(self.task, network=PiecewiseModel(pieces, self.controller.is_complete))
        self.parameters = parameters
