"""A network that solves the equations, as the forward model of a parameter estimation.

The sensitivities follow from the implicit function theorem: when a parameter changes, the weights
change so that the linearized residuals stay the same.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lossjump.core.inference.linearized_model import LinearizedForwardModel
from lossjump.core.linalg.linearization import LinearSolve, create_jacobian
from lossjump.core.models.jets import VALUE_JETS, format_output_name
from lossjump.core.models.layout import ParameterLayout
from lossjump.core.optimizers.levenberg_marquardt import LinearizedProblem
from lossjump.core.pde.structure import find_coefficient_fields, find_gauge_fields
from lossjump.core.residuals.system import DataResiduals, PDEResiduals, sum_pairs
from lossjump.core.series import ChebyshevSeries
from lossjump.core.task import Task
from lossjump.errors import LossjumpError

_MAX_CHUNK_POINTS, _MAX_CHUNK_ENTRIES = 1000, 10**8  # of a Jacobian at the data's rows
_TIKHONOV_ITERATIONS = 4  # they reduce the damping's bias in the sensitivities
_DAMPING_FACTOR, _MAX_FACTORIZATIONS, _MIN_DAMPING = 10, 40, 1e-18
_DIFFERENCE_NORM = 1e-3  # of the parameter change in a second difference
_HUTCHINSON_SAMPLES = 16
_MAX_GAUGE_DEGREE, _ROWS_PER_GAUGE_DEGREE, _GAUGE_OUTLIER_RATIO = 12, 20, 10


class NetworkForwardModel:
    """The model of `task`, linearized in the estimated parameters.

    Args:
        problem: A linearization in which the estimates are frozen.
        parameters: The solver's current vector, which `move_parameters` replaces.
        damping: The absolute damping of the solver's steps.
        is_underdetermined: Whether the data term is needed to determine the solution.
        solver_errors: Each field's estimated RMS error, in the network's units.
    """

    def __init__(
        self,
        task: Task,
        problem: LinearizedProblem,
        parameters: Tensor,
        damping: float,
        is_underdetermined: bool,
        solver_errors: np.ndarray,
    ) -> None:
        self._task, self._problem, self.parameters = task, problem, parameters
        self._damping, self._is_underdetermined = damping, is_underdetermined
        self._solver_errors, self._jacobian = solver_errors, problem.linearization.jacobian
        self._layout = layout = ParameterLayout.from_model(task.network, task.problem)
        self._indices, units = layout.estimated_indices, task.units.unknowns
        coefficient_count = len(self._indices) - layout.constant_count
        self.parameter_scales = np.concatenate([units.scale, np.ones(coefficient_count)])
        self._shifts = np.concatenate([units.shift, np.zeros(coefficient_count)])
        self._unit_vectors = parameters.new_zeros(len(parameters), len(self._indices))
        self._unit_vectors[self._indices, range(len(self._indices))] = 1

    def linearize(self, include_candidate_terms: bool = False) -> LinearizedForwardModel:
        """Return the predictions and sensitivities at the data's rows, in the user's units.

        With `include_candidate_terms`, also the response to each term that the problem may lack.
        """
        task, parameters, count = self._task, self._problem.parameters, len(self._indices)
        points = parameters.new_tensor(
            task.units.axes.normalize(task.data.measured.points).T.copy()
        )
        names, directions = list[str](), self.state_sensitivity
        if include_candidate_terms:
            names, perturbations = self._create_candidate_terms()
            directions = torch.cat([directions, self._solve_sensitivity(perturbations)], dim=1)
        field_scales = np.array(task.units.fields.scale)
        derivatives = self._differentiate_fields(points, directions) * field_scales[:, None]
        predicted = task.units.fields.denormalize(
            task.evaluate_fields(parameters, points).T.cpu().numpy()
        )
        for field in find_gauge_fields(task.problem):
            _fit_gauge(task, field, predicted[:, field], derivatives[:, field])

        def compute_curvature(change: np.ndarray) -> np.ndarray:
            return self._compute_second_derivative(points, change) * field_scales

        estimates = parameters[self._indices].cpu().numpy()
        return LinearizedForwardModel(
            parameters=self._shifts + self.parameter_scales * estimates,
            predicted=predicted,
            sensitivity=derivatives[..., :count] / self.parameter_scales,
            numerical_error=self._solver_errors * field_scales,
            series=self._layout.series,
            constraints=self._find_constraints(),
            candidate_terms={
                name: derivatives[..., count + index] for index, name in enumerate(names)
            },
            effective_dof=self._estimate_effective_dof(),
            second_directional_derivative=None if self._is_underdetermined else compute_curvature,
        )

    def move_parameters(self, change: np.ndarray) -> None:
        """Add `change`, in the user's units, to the estimates, and let the weights follow."""
        step = self.parameters.new_tensor(change / self.parameter_scales)
        # Over a long step, the weights' first-order change can be worse than none.
        candidates = [
            self.parameters + directions @ step
            for directions in (self.state_sensitivity, self._unit_vectors)
        ]
        objective = self._problem.validation.compute_objective
        self.parameters = min(
            candidates, key=lambda each: np.nan_to_num(float(objective(each)), nan=1e300)
        )

    @cached_property
    def state_sensitivity(self) -> Tensor:
        """The derivative of the whole vector by each estimate, (parameters, estimates)."""
        return self._unit_vectors + self._solve_sensitivity(
            self._jacobian.matmat(self._unit_vectors)
        )

    @cached_property
    def _solve(self) -> LinearSolve:
        damping = self._damping / _DAMPING_FACTOR
        for _ in range(_MAX_FACTORIZATIONS):
            solve = self._problem.linearization.create_damped_solver(
                damping, include_regularization=self._is_underdetermined
            )
            if not solve.has_failed():
                return solve
            damping = _DAMPING_FACTOR * damping + _MIN_DAMPING
        raise LossjumpError("The equations' Jacobian is not finite at the network's solution.")

    def _solve_sensitivity(self, residual_perturbations: Tensor) -> Tensor:
        """Solve J X = -`residual_perturbations`, (rows, k), in the least-squares sense."""
        column_count = residual_perturbations.shape[1]
        solution = self.parameters.new_zeros(len(self.parameters), column_count)
        for _ in range(_TIKHONOV_ITERATIONS if column_count else 0):
            solution += self._solve(residual_perturbations + self._jacobian.matmat(solution))
        return solution

    def _differentiate_fields(self, points: Tensor, directions: Tensor) -> np.ndarray:
        """Return the fields' derivative at `points` along each column, (n, fields, directions)."""
        task, parameters, chunks = self._task, self._problem.parameters, []
        field_count = len(task.problem.fields)
        if not directions.shape[1]:
            return np.zeros((points.shape[1], field_count, 0))
        chunk_size = max(1, _MAX_CHUNK_ENTRIES // (field_count * len(parameters)))
        for chunk in points.split(min(chunk_size, _MAX_CHUNK_POINTS), dim=1):
            ones = chunk.new_ones(field_count, chunk.shape[1])
            rows = DataResiduals(
                task.create_evaluator(VALUE_JETS), chunk, ones, ones, self._layout.constant_count
            )
            jacobian = create_jacobian(list(rows.iter_blocks(parameters)), parameters)
            chunks.append(jacobian.matmat(directions).reshape(field_count, chunk.shape[1], -1))
        return torch.cat(chunks, dim=1).transpose(0, 1).cpu().numpy()

    def _compute_second_derivative(self, points: Tensor, change: np.ndarray) -> np.ndarray:
        """Return the fields' second derivative at `points` along `change` of the estimates."""
        parameters = self._problem.parameters
        direction = self.state_sensitivity @ parameters.new_tensor(change / self.parameter_scales)
        length = _DIFFERENCE_NORM / float(direction.norm())

        def compute_second_difference(function: Callable[[Tensor], Tensor]) -> Tensor:
            offset = length * direction
            ends = function(parameters + offset) + function(parameters - offset)
            return (ends - 2 * function(parameters)) / length**2

        # The second-order change of the weights, which keeps the residuals constant.
        correction = self._solve_sensitivity(
            compute_second_difference(self._problem.training)[:, None]
        )
        direct = compute_second_difference(
            lambda vector: self._task.evaluate_fields(vector, points)
        )
        return direct.T.cpu().numpy() + self._differentiate_fields(points, correction)[..., 0]

    def _find_constraints(self) -> np.ndarray | None:
        """Return the rows [A | b] of the conditions that involve only estimated parameters."""
        linearization, problem = self._problem.linearization, self._task.problem
        unknown = find_coefficient_fields(problem)
        solved = [field for field in range(len(problem.fields)) if field not in unknown]
        masks = [
            b.cotangent.new_full((b.row_count,), not b.cotangent[solved].any())
            for b in linearization.blocks
        ]
        rows = torch.cat(masks)[: linearization.loss_row_count].nonzero().flatten()
        if not len(rows) or not self._indices:
            return None
        matrix = (
            self._jacobian.matmat(self._unit_vectors)[rows].cpu().numpy() / self.parameter_scales
        )
        return np.column_stack([matrix, linearization.residuals[rows].cpu().numpy()])

    def _estimate_effective_dof(self) -> float:
        """Return Hutchinson's estimate of the trace of the map from the data to their fit."""
        linearization = self._problem.linearization
        residuals = linearization.residuals
        if not self._is_underdetermined or len(residuals) == linearization.loss_row_count:
            return 0.0
        shape = len(residuals), _HUTCHINSON_SAMPLES
        signs = residuals.new_tensor(np.random.default_rng(0).choice([-1.0, 1.0], shape))
        signs[: linearization.loss_row_count] = 0
        return -float(
            (signs * self._jacobian.matmat(self._solve(signs))).sum() / _HUTCHINSON_SAMPLES
        )

    def _create_candidate_terms(self) -> tuple[list[str], Tensor]:
        """Return the names and residual perturbations, (rows, terms), of the candidate terms.

        They are a constant in each equation and condition, and a multiple of each of its fields.
        """
        loss, problem = self._problem.training.loss, self._task.problem
        assert isinstance(loss, PDEResiduals)
        names, perturbations, start = [], [], 0
        for group, index, scale, scope in loss.iter_scopes(self._problem.parameters):
            term = group.terms[index]
            for number, expression in enumerate(term.expressions, start=1):
                label = f"equation {number}"
                if term.name != "residual" and term.condition_region:
                    label = f"condition {number} at {term.condition_region.label}"
                candidates = {f"a constant in {label}": scale}
                for field in sorted(
                    {field for field, _ in problem.find_derivatives(expression).values()}
                ):
                    values = scope[format_output_name(field, 0)]
                    name = f"a multiple of {problem.fields[field]} in {label}"
                    candidates[name] = scale * (values - values.min())
                row_count = len(sum_pairs(scale, term.is_paired))
                for name, rows in candidates.items() if not term.is_paired else ():
                    names.append(name)
                    perturbations.append(torch.zeros_like(self._problem.linearization.residuals))
                    perturbations[-1][start : start + row_count] = rows
                start += row_count
        return names, torch.stack(perturbations, dim=1)


def _fit_gauge(task: Task, field: int, predicted: np.ndarray, derivatives: np.ndarray) -> None:
    """Fit the free level of `field` at each time to the data, in `predicted` and `derivatives`."""
    rows, problem = task.data.measured, task.problem
    if not (is_observed := np.isfinite(rows.values[:, field])).any():
        return
    last_axis = len(problem.axes) - 1
    varies_in_time = problem.axes[last_axis] == "t" and not problem.get_derivative_order(
        field, last_axis
    )
    degree = min(_MAX_GAUGE_DEGREE, int(is_observed.sum()) // _ROWS_PER_GAUGE_DEGREE)
    level = ChebyshevSeries(field, (last_axis,), degree if varies_in_time else 0)
    basis = level.evaluate_basis(task.units.axes.normalize(rows.points[is_observed]))
    misfit = rows.values[is_observed, field] - predicted[is_observed]
    deviations = np.abs(misfit - np.median(misfit))
    is_inlier = deviations <= _GAUGE_OUTLIER_RATIO * np.median(deviations)
    targets = np.column_stack([misfit, -derivatives[is_observed]])
    fitted = basis @ np.linalg.lstsq(basis[is_inlier], targets[is_inlier])[0]
    predicted[is_observed] += fitted[:, 0]
    derivatives[is_observed] += fitted[:, 1:]
