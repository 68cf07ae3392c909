"""Confirms a candidate solution of a steady problem, and estimates its error, by refinement."""

from dataclasses import dataclass, replace

import numpy as np

from lossjump.core.pde.formula import evaluate_formula
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.structure import find_gauge_fields
from lossjump.core.splines.basis import SplineAxis
from lossjump.core.splines.formulation import Formulation
from lossjump.core.splines.resolution import (
    MIN_TOLERANCE,
    REFINEMENT_FACTOR,
    compute_level_tolerance,
)
from lossjump.core.splines.solver import SplineSolver
from lossjump.core.splines.window import Window

_POINT_COUNT = 1000
_JUMP_BISECTION_COUNT = 3  # of the elements next to a jump, at each level
_MAX_LEVEL = 8
_MAX_CONTRACTION = 0.9  # of one level's change over the last, in the series of remaining changes
# A least-squares minimum is a solution only if its relative residual is negligible, or if a
# refinement multiplies it by at most this ratio.
_NEGLIGIBLE_RESIDUAL, _MAX_RESIDUAL_RATIO = 1e-7, 0.6
_SMALL_RESIDUAL = 1e-5  # a larger one that stops falling also discredits the earlier levels
_ROUNDING_ERROR = 1e-13  # relative to a field's size
_MIN_RELATIVE_SIZE = 1e-3  # a field under this fraction of its scale counts as having that size


@dataclass(frozen=True)
class VerifiedSolution:
    """A solution `window`, and the `previous` one on a coarser mesh.

    `errors` and `sizes` have each field's estimated RMS error and its RMS, in the user's units.
    """

    window: Window
    previous: Window
    errors: np.ndarray
    sizes: np.ndarray


def sample_comparison_points(problem: PDE) -> np.ndarray:
    """Return the fixed interior points of `problem` at which solutions are compared."""
    return problem.sample_interior(_POINT_COUNT, np.random.default_rng(0))


def measure_distances(problem: PDE, differences: np.ndarray) -> np.ndarray:
    """Return each field's RMS of `differences`, (n, fields), up to a gauge field's constant."""
    is_gauge = np.isin(np.arange(len(problem.fields)), find_gauge_fields(problem))
    return np.sqrt(np.mean((differences - is_gauge * differences.mean(0)) ** 2, axis=0))


def verify_solution(
    solver: SplineSolver, guess: Window, scales: np.ndarray, tolerance: float, max_work: float
) -> tuple[VerifiedSolution | None, float]:
    """Solve from `guess` on ever finer meshes, until the relative errors are under `tolerance`.

    Args:
        solver: Of a steady problem with no fitted constants.
        guess: Gives the first iterate and the first mesh.
        scales: Each field's typical variation.
        tolerance: The target of each field's error, over its variation.
        max_work: The refinement ends before it exceeds this.

    Returns:
        The last solution, or None if the solves failed or their residuals did not fall; and the
        work that was spent.
    """
    formulation, problem = solver.formulation, solver.formulation.problem
    points, work = sample_comparison_points(problem), 0.0
    has_jumps = len(problem.axes) == 1 and problem.interface_level_sets
    jumps, verified, previous = formulation.features[0] if has_jumps else np.empty(0), None, None
    previous_residual, previous_changes = np.inf, np.full(len(scales), np.inf)
    for level in range(1, _MAX_LEVEL + 1):
        level_tolerance = max(compute_level_tolerance(formulation, level), MIN_TOLERANCE)
        solution = solver.solve(level_tolerance, initial_guess=guess, max_work=max_work - work)
        work += solution.work
        if not solution.is_complete:
            break
        (window,), values = solution.windows, solution.evaluate(points)
        sizes = np.sqrt(np.mean(values**2, axis=0))
        spreads = values.std(axis=0).clip(min=scales)
        references = sizes.clip(max=spreads).clip(min=_MIN_RELATIVE_SIZE * scales)
        residual = _measure_residual(formulation, window, points, references)
        if previous and window.coefficients.size > previous.coefficients.size:
            changes = measure_distances(problem, values - previous.evaluate(points))
            changes += _ROUNDING_ERROR * np.maximum(sizes, references)
            contractions = np.minimum(changes / previous_changes, _MAX_CONTRACTION)
            errors = changes * (contractions / (1 - contractions)).clip(min=1)
            if residual <= max(_NEGLIGIBLE_RESIDUAL, _MAX_RESIDUAL_RATIO * previous_residual):
                verified = VerifiedSolution(window, previous, errors, sizes)
            elif residual > _SMALL_RESIDUAL:
                verified = None
            if (errors <= tolerance * references).all():
                break
            previous_changes = changes
        previous, previous_residual = window, residual
        guess = window.interpolate_on(tuple(_refine_axis(axis, jumps) for axis in window.mesh))
    return verified, work


def _refine_axis(axis: SplineAxis, jumps: np.ndarray) -> SplineAxis:
    """Return `axis` with more elements, and with much narrower ones at the positions `jumps`.

    A jump in a coefficient causes an error in proportion to the width of its element.
    """
    count = len(axis.widths)
    positions = np.linspace(0, count, round(REFINEMENT_FACTOR * count) + 1)
    breakpoints = np.interp(positions, np.arange(count + 1), axis.breakpoints)
    for _ in range(_JUMP_BISECTION_COUNT):
        distances = np.abs((breakpoints[1:] + breakpoints[:-1])[:, None] / 2 - jumps)
        is_near = distances.min(axis=1, initial=np.inf) < 2 * np.diff(breakpoints)
        breakpoints = np.union1d(breakpoints, (breakpoints[1:] + breakpoints[:-1])[is_near] / 2)
    return replace(axis, breakpoints=breakpoints)


def _measure_residual(
    formulation: Formulation, window: Window, points: np.ndarray, sizes: np.ndarray
) -> float:
    """Return the largest median residual of an equation for `window` at `points`.

    It is relative to the equation's response to fields of these `sizes` that vary over the domain.
    The median ignores a singularity, at which no refinement reduces the residual.
    """
    problem, term = formulation.problem, formulation.terms[0]
    multi_indices = {multi_index for _, multi_index in term.derivatives.values()}
    values = {multi_index: window.evaluate(points, multi_index) for multi_index in multi_indices}
    scope, magnitudes = problem.split_coordinates(points), {}
    for name, (field, multi_index) in term.derivatives.items():
        scope[name] = values[multi_index][:, field]
        magnitudes[name] = sizes[field] / problem.region.span[list(multi_index)].prod()
    ratios = []
    with np.errstate(all="ignore"):
        for formula, partials in zip(term.values, term.partials, strict=True):
            gains = sum(
                abs(evaluate_formula(f, scope)) * magnitudes[n] for n, f in partials.items()
            )
            ratios.append(np.median(abs(evaluate_formula(formula, scope)) / gains))
    return float(np.nan_to_num(ratios, nan=np.inf).max())
