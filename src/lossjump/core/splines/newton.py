"""The Gauss-Newton iteration on one window."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lossjump.core.splines.formulation import Formulation
from lossjump.core.splines.system import WindowSystem, evaluate_state, join_rows
from lossjump.core.splines.window import Window


@dataclass(frozen=True)
class NewtonOptions:
    """The options of the iteration. A step's length is its largest RMS over a field's scale.

    Attributes:
        max_window_iterations: The most iterations on a time window, which can shrink instead.
        max_steady_iterations: The most on a steady problem.
        max_halvings: The most times that the line search halves a step.
        tolerance_fraction: It has converged once the remaining steps are under this fraction of
            the tolerance.
        stationary_ratio: It has also converged if a step under the tolerance leaves more than this
            fraction of the residuals' norm, which the mesh or rounding then determines.
        refresh_length: After a longer step, the weights and the preconditioner are computed anew.
        refresh_iterations: So they are after a solve with more LSQR iterations.
        refresh_scale_ratio: So they are after a field's scale has changed by this factor.
    """

    max_window_iterations: int = 10
    max_steady_iterations: int = 30
    max_halvings: int = 5
    tolerance_fraction: float = 0.03
    stationary_ratio: float = 0.99
    refresh_length: float = 0.3
    refresh_iterations: int = 12
    refresh_scale_ratio: float = 4.0


@dataclass(frozen=True)
class FieldScaling:
    """The scale against which each field's error is measured. Arrays have an entry per field.

    Attributes:
        typical: The scale of a field that is exactly zero. A field with a smaller variation on a
            large offset has this scale too.
        floors: The smallest scale.
        max_floor_ratio: No floor exceeds this times the largest field, as `typical` may be far off.
    """

    typical: np.ndarray
    floors: np.ndarray
    max_floor_ratio: float = np.inf

    def compute_scales(self, rms: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        """Return the scales of fields with these `rms` values and standard `deviations`."""
        sizes = rms.clip(max=deviations.clip(min=self.typical))
        sizes[rms == 0] = self.typical[rms == 0]
        return sizes.clip(min=self.floors.clip(max=self.max_floor_ratio * sizes.max()))


class NewtonResult(NamedTuple):
    """The last iterate `window`, its fields' `scales`, and the norm of its weighted residuals."""

    window: Window
    scales: np.ndarray
    residual_norm: float
    is_converged: bool


def run_newton(system: WindowSystem, scaling: FieldScaling, tolerance: float) -> NewtonResult:
    """Minimize the residuals of `system`, from its window, to `tolerance` times the scales."""
    options, window = NewtonOptions(), system.window
    is_window = window.end > window.start
    iteration_limit = options.max_window_iterations if is_window else options.max_steady_iterations
    coefficients, scopes = window.coefficients, system.create_scopes(window.coefficients)
    scales = weight_scales = scaling.compute_scales(*system.measure_fields(coefficients))
    should_refresh, previous_length, norm = True, np.nan, np.inf
    for _ in range(iteration_limit):
        weight_scales = scales if should_refresh else weight_scales
        try:
            system.linearize(scopes, scales if should_refresh else None)
        except np.linalg.LinAlgError:
            break
        residuals = system.compute_residuals(scopes)
        if not np.isfinite(norm := float(np.linalg.norm(residuals))):
            break
        step, has_decreased, initial_norm = system.solve_step(residuals), False, norm
        for halvings in range(options.max_halvings + 1):
            trial = coefficients + step / 2**halvings
            trial_scopes = system.create_scopes(trial)
            trial_norm = float(np.linalg.norm(system.compute_residuals(trial_scopes)))
            if has_decreased := trial_norm <= norm:
                coefficients, scopes, norm = trial, trial_scopes, trial_norm
                break
        scales = scaling.compute_scales(*system.measure_fields(coefficients))
        length = float((system.measure_fields(step)[0] / scales).max())
        scale_ratio = max((scales / weight_scales).max(), (weight_scales / scales).max())
        is_rescaled = scale_ratio > options.refresh_scale_ratio
        # The remaining steps form a geometric series, if the last two had the same weights.
        rate = 0.5 if should_refresh and np.isnan(previous_length) else length / previous_length
        remainder = length * (min(rate, 0.5) / (1 - min(rate, 0.5)) if not halvings else 1)
        is_stationary = norm > options.stationary_ratio * initial_norm and length <= tolerance
        if (
            remainder <= options.tolerance_fraction * tolerance or is_stationary
        ) and not is_rescaled:
            return NewtonResult(replace(window, coefficients=coefficients), scales, norm, True)
        if not has_decreased and should_refresh:
            break
        is_slow = system.iteration_count > options.refresh_iterations or not has_decreased
        should_refresh = is_rescaled or is_slow or length > options.refresh_length
        previous_length = length
    return NewtonResult(replace(window, coefficients=coefficients), scales, norm, False)


def compute_sensitivities(
    formulation: Formulation, system: WindowSystem, solution: Window, previous: list[Window]
) -> list[Window]:
    """Return the derivative of `solution` of `system` by each fitted constant.

    `previous` has the derivatives of the window before it, if any, which the continuity term of
    `formulation` carries forward.
    """
    scopes, sensitivities = system.create_scopes(solution.coefficients), []
    system.linearize(scopes)
    for index in range(len(formulation.problem.unknowns)):
        pairs = zip(system.terms, scopes, strict=True)
        rows = [term.compute_constant_partials(scope, index) for term, scope in pairs]
        if previous:
            continuity = system.terms[-1]
            state = evaluate_state(formulation, previous[index], continuity.collocation)
            rows[-1] -= continuity.weights * np.stack(list(state.values()))
        # One step of iterative refinement makes up for the loose tolerance of the linear solver.
        step = system.solve_step(join_rows(rows))
        step += system.solve_step(join_rows(rows) + system.multiply_jacobian(step))
        sensitivities.append(replace(solution, coefficients=step))
    return sensitivities
