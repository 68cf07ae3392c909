"""The accuracy and the statistics of a finished run. Training does not import this module."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from lossjump.core.control.error_estimate import ErrorEstimate, ErrorEstimator
from lossjump.core.drivers.a_posteriori import (
    CONTRADICTION_RATIO,
    APosterioriError,
    estimate_a_posteriori_errors,
)
from lossjump.core.drivers.adaptive_solver import AdaptiveSolver, Method
from lossjump.core.drivers.alternatives import find_other_steady_states
from lossjump.core.drivers.eigenvalue_solver import EigenvalueSolver
from lossjump.core.drivers.fallback_errors import estimate_spline_errors
from lossjump.core.drivers.fit_solver import FitSolver
from lossjump.core.drivers.fit_statistics import (
    compute_search_statistics,
    differentiate_spline_parameters,
)
from lossjump.core.drivers.forward_model import NetworkForwardModel
from lossjump.core.drivers.network_windows import NetworkWindows
from lossjump.core.drivers.pde_solver import PDEResidualSolver
from lossjump.core.drivers.spline_levels import SplineLevels
from lossjump.core.drivers.uncertainty import propagate_uncertainty
from lossjump.core.inference.diagnostics import compute_fit_diagnostics
from lossjump.core.optimizers.optimizer import Optimizer
from lossjump.core.task import Task
from lossjump.core.termination import TerminationReason

# A run that did not meet its tolerance still counts as converged with errors under this fraction
# of the spreads, and a last change of the estimates under this many standard errors.
ACCEPTABLE_ERROR, ACCEPTABLE_FIT_STEP = 1e-3, 0.5
LARGE_ERROR = 1e-2  # an a posteriori error, or the lowest relative error, that excludes convergence
MAX_RELATIVE_ERROR = 0.1  # a field that is not zero excludes convergence from this error on
# A field with a large relative error is zero if its RMS is under this fraction of its scale.
MAX_ZERO_SIZE = 1e-3
COORDINATE_ROUNDING = 1e-15


def compute_diagnostics(solver: Optimizer, epoch: int) -> dict[str, Any]:
    """Return the `findings` of a checkpoint, for a `solver` that has taken `epoch` steps.

    Only a solver of the equations has any. They are plain values:

        converged        whether more steps would not change the solution, and there is no doubt
        doubt            the warning of an a posteriori error that contradicts convergence, or None
        stalled          whether the run ended because its loss had stopped falling
        estimated_error  {field: the solver's relative L2 error, at most 1}
        rms              {field: its root mean square, in the user's units}
        zero_within      {field: a bound on that}, for the fields that are zero within their error

    If another method has replaced the single network, there are also:

        method           the value of its `Method`
        window_count     the number of time windows
        valid_until      the time from which an error exceeds 1%, if that is inside the interval
        has_shock        whether the solution is that with an artificial viscosity

    With data, the keys of `compute_fit_diagnostics` and `propagate_uncertainty` are added.
    After a search, so are `alternatives` and `search`, {starts, hits}.
    Without, `constants` has any eigenvalues, and `alternatives` any other steady states.
    """
    if isinstance(solver, EigenvalueSolver):
        return solver.findings
    findings = _assess_solver(solver, epoch)
    alternatives = find_other_steady_states(solver.task, solver.parameters, findings)
    return findings | {"alternatives": alternatives} if alternatives else findings


def _assess_solver(solver: Optimizer, epoch: int) -> dict[str, Any]:
    if isinstance(solver, FitSolver):
        return _assess_fit(solver, epoch)
    if isinstance(solver, AdaptiveSolver):
        if not solver.network:
            assert solver.fallback
            return _assess_fallback(solver.fallback, solver.method)
        solver = solver.network
    return _assess_network(solver, epoch) if isinstance(solver, PDEResidualSolver) else {}


def _assess_fit(solver: FitSolver, epoch: int) -> dict[str, Any]:
    """Return the findings of a fit that began with a search."""
    task, splines, search = solver.task, solver.fallback, solver.search
    if solver.network:
        findings = _assess_network(solver.network, epoch, solver)
    else:
        assert splines
        findings = _assess_fallback(splines, Method.SPLINES)
        if statistics := compute_search_statistics(solver, None):
            errors = [
                findings["estimated_error"][n] * findings["rms"][n] for n in task.problem.fields
            ]
            directions = differentiate_spline_parameters(solver, splines.levels.state.windows)
            findings |= statistics | propagate_uncertainty(
                task,
                solver.parameters,
                directions.to(solver.parameters),
                statistics,
                errors / np.abs(task.units.fields.scale),
            )
    counts = {"starts": search.start_count, "hits": search.hit_count}
    return findings | {"search": counts} if findings and search.start_count else findings


def _assess_network(
    solver: PDEResidualSolver, epoch: int, fit_solver: FitSolver | None = None
) -> dict[str, Any]:
    """Return the findings of the network of `solver`, which may belong to a `fit_solver`."""
    task, estimate = solver.task, solver.error_estimator.estimate
    is_converged = solver.termination == TerminationReason.CONVERGED or bool(
        (estimate.errors < ACCEPTABLE_ERROR * estimate.spreads).all()
        and solver.fit_status.step_length < ACCEPTABLE_FIT_STEP
    )
    may_hide_errors = solver.has_error_control and not solver.has_reference
    hidden_errors = estimate_a_posteriori_errors(solver) if may_hide_errors else ()
    estimate, warning = _add_hidden_errors(estimate, hidden_errors, is_converged)
    has_data = bool(len(task.data.measured)) and not task.config.grid
    statistics = _compute_statistics(solver, epoch, estimate.errors, fit_solver) if has_data else {}
    if has_data and not statistics:
        return {}
    return statistics | _summarize_accuracy(
        task, estimate, is_converged, warning, solver.termination
    )


def _assess_fallback(solver: SplineLevels | NetworkWindows, method: Method) -> dict[str, Any]:
    """Return the findings of splines or of time windows, which have replaced the network."""
    task, profile = solver.task, solver.estimate_errors()
    scales = np.abs(task.units.fields.scale)
    estimate = replace(
        ErrorEstimator(task, solver.parameters).estimate,
        errors=profile.compute_rms(profile.errors) / scales,
        sizes=profile.compute_rms(profile.sizes) / scales,
    )
    valid_time = profile.find_valid_time(LARGE_ERROR, MAX_ZERO_SIZE * scales)
    holds_throughout = valid_time == profile.times[-1]
    is_accurate = (estimate.errors < ACCEPTABLE_ERROR * estimate.spreads).all()
    is_converged = bool(is_accurate and holds_throughout)
    hidden_errors = estimate_spline_errors(solver) if isinstance(solver, SplineLevels) else ()
    estimate, warning = _add_hidden_errors(estimate, hidden_errors, is_converged)
    findings = _summarize_accuracy(task, estimate, is_converged, warning, solver.termination)
    # More steps would not change the solution, unless the run has used them all.
    findings["stalled"] = bool(solver.termination) and not findings["converged"]
    holds_in_part = profile.start_time < valid_time and not holds_throughout and not warning
    return findings | {
        "method": method.value,
        "window_count": solver.window_count,
        "valid_until": valid_time if holds_in_part else None,
        "has_shock": isinstance(solver, SplineLevels) and bool(solver.levels.state.viscosity),
    }


def _add_hidden_errors(
    estimate: ErrorEstimate, hidden_errors: Iterable[APosterioriError], is_converged: bool
) -> tuple[ErrorEstimate, str | None]:
    """Return `estimate` raised to `hidden_errors`, and any warning against convergence."""
    errors, warning = estimate.errors, None
    for other in hidden_errors:
        is_significant = estimate.is_significant(other.errors, LARGE_ERROR)
        if is_converged and (is_significant & (other.errors > CONTRADICTION_RATIO * errors)).any():
            warning = other.warning
        errors = np.fmax(errors, other.errors)
    return replace(estimate, errors=errors), warning


def _summarize_accuracy(
    task: Task,
    estimate: ErrorEstimate,
    is_converged: bool,
    warning: str | None,
    termination: TerminationReason | None,
) -> dict[str, Any]:
    """Return the findings on the accuracy of the model of `task`, whose errors are `estimate`."""
    # No solution is more precise than the coordinates at which it is evaluated.
    offset = np.abs(np.divide(task.units.axes.shift, task.units.axes.scale)).max()
    errors = np.maximum(estimate.errors, COORDINATE_ROUNDING * (1 + offset))
    relative_errors = errors / np.maximum(estimate.sizes, errors)
    # The tolerance refers to the fields' expected sizes, and they may have turned out far smaller.
    is_large = relative_errors >= LARGE_ERROR
    is_zero = is_converged & is_large & (estimate.sizes + errors < MAX_ZERO_SIZE)
    if is_zero.all():
        warning = warning or (
            "The answer is zero to within its error. If the solution is not zero, check the "
            "sources and conditions, or rescale the fields so that it is not so small beside them."
        )
    is_accurate = (is_zero | (relative_errors < MAX_RELATIVE_ERROR)).all() and not is_large.all()
    fields, scales = task.problem.fields, np.abs(task.units.fields.scale)
    bounds = (scales * (estimate.sizes + errors)).tolist()
    return {
        "converged": bool(is_converged and is_accurate) and not warning,
        "doubt": warning,
        "stalled": termination == TerminationReason.STALLED,
        "estimated_error": dict(zip(fields, relative_errors.tolist(), strict=True)),
        "rms": dict(zip(fields, (scales * estimate.sizes).tolist(), strict=True)),
        "zero_within": {fields[index]: bounds[index] for index in np.flatnonzero(is_zero)},
    }


def _compute_statistics(
    solver: PDEResidualSolver, epoch: int, errors: np.ndarray, fit_solver: FitSolver | None
) -> dict[str, Any]:
    """Return what the data say about the solution, or nothing if its objective is not finite."""
    task, problem = solver.task, solver.linearize(epoch, freeze_estimates=True)
    if not math.isfinite(problem.objective):
        return {}
    damping = solver.method.state.relative_damping * problem.objective
    is_underdetermined = solver.objective.regularizer.is_underdetermined
    model = NetworkForwardModel(
        task, problem, solver.parameters, damping, is_underdetermined, errors
    )
    response = model.linearize(include_candidate_terms=True)
    statistics = None
    if fit_solver:
        statistics = compute_search_statistics(fit_solver, response.candidate_terms)
    if statistics is None:
        statistics = compute_fit_diagnostics(task.original_problem, task.data.measured, response)
    directions = model.state_sensitivity / solver.parameters.new_tensor(model.parameter_scales)
    return statistics | propagate_uncertainty(
        task, solver.parameters, directions, statistics, errors
    )
