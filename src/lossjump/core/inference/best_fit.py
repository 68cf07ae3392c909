"""The search for the best constants: a multi-start, then a refinement of its best minima."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from lossjump.core.inference.classical_fit import ClassicalFit
from lossjump.core.inference.classical_model import SolveError
from lossjump.core.inference.estimate import ParameterEstimate
from lossjump.core.inference.local_fit import Minimum
from lossjump.core.inference.multi_start import SAME_COST_RATIO, SAME_POINT_DISTANCE, MultiStart

# A minimum is refined if its robust cost is within this ratio of the lowest, up to these limits.
CANDIDATE_COST_RATIO, MAX_CANDIDATE_COUNT, MAX_CANDIDATE_WORK = 4, 10, 20.0
TIE_CHI_SQUARE = 0.1  # of minima that differ by less, the one nearest to the guess comes first
# The solver's error is refined to this fraction of the data's standard error, or of their spread.
TARGET_NOISE_FRACTION, TARGET_SPREAD_FRACTION = 0.2, 1e-6
# The fit is accurate if it is under these fractions, and its last step under this many errors.
MAX_NOISE_FRACTION, MAX_SPREAD_FRACTION, MAX_STEP_LENGTH = 1.0, 1e-4, 0.5


@dataclass
class SearchResult:
    """The outcome of the search for k constants, in the user's units. It is saved with the run.

    Attributes:
        is_finished: Whether the search has run, or does not apply.
        minima: (m, k), the best first. None if no classical model could be solved.
        is_accurate: Whether the first is final. Otherwise the network continues from it.
        start_count: The number of local minimizations.
        hit_count: How many of them reached the lowest cost.
        level: The accuracy level of the classical model.
        numerical_error: (fields,). Its RMS error at the rows.
        row_weights: (fields,). The sum of the inverse variances of each field's readings.
        reference: (n, fields). The best fit's solution at the reference points, or None.
        reference_error: (fields,). Its RMS error.
    """

    is_finished: bool = False
    minima: np.ndarray | None = None
    is_accurate: bool = False
    start_count: int = 0
    hit_count: int = 0
    level: int = 0
    numerical_error: np.ndarray | None = None
    row_weights: np.ndarray | None = None
    reference: np.ndarray | None = None
    reference_error: np.ndarray | None = None


def search_constants(
    fit: ClassicalFit, scales: np.ndarray, reference_points: np.ndarray, rng: np.random.Generator
) -> SearchResult:
    """Return the best minima of `fit`, whose `level` and `numerical_error` are updated.

    Args:
        fit: The problem, its data and its classical model.
        scales: (k,). The typical change of each constant.
        reference_points: (n, axes). Where the best fit's solution is returned.
        rng: Draws the starts.
    """
    search = MultiStart(fit.problem, fit.table, fit.model, scales, rng)
    search.run()
    result = SearchResult(is_finished=True, start_count=len(search.minima))
    if not search.minima:
        return result
    result.minima = search.minima[0].constants[None]
    result.hit_count = sum(search.is_as_good(each.cost, SAME_COST_RATIO) for each in search.minima)
    with suppress(SolveError):
        candidates = [
            _restore_signs(fit, search, minimum)
            for minimum in search.minima
            if search.is_as_good(minimum.cost, CANDIDATE_COST_RATIO)
        ]
        result.minima, estimate = _refine_candidates(fit, search, candidates)
        result.level, result.numerical_error = fit.level, fit.numerical_error
        result.row_weights = np.sum(estimate.weights**2, axis=0)
        max_step_length = max(MAX_STEP_LENGTH, fit.compute_step_tolerance(estimate.weights))
        is_solved = _is_error_small(fit, estimate, MAX_NOISE_FRACTION, MAX_SPREAD_FRACTION)
        result.is_accurate = is_solved and estimate.standardized_step_length < max_step_length
        # Beyond the last row, the solution may blow up.
        result.reference, result.reference_error = _solve_with_error(
            fit, result.minima[0], reference_points
        )
    return result


def _restore_signs(fit: ClassicalFit, search: MultiStart, minimum: Minimum) -> Minimum:
    """Give each constant its guess's sign where that changes nothing, as with w in w^2."""
    constants, guess = minimum.constants, fit.transform.guess
    for index in np.flatnonzero(constants * guess < 0):
        mirrored = np.where(np.arange(len(guess)) == index, -constants, constants)
        mirrored = mirrored.clip(*fit.transform.bounds)
        if search.compute_cost(mirrored) <= SAME_COST_RATIO * minimum.cost:
            constants = mirrored
    return Minimum(constants, minimum.cost)


def _refine_candidates(
    fit: ClassicalFit, search: MultiStart, candidates: list[Minimum]
) -> tuple[np.ndarray, ParameterEstimate]:
    """Return the distinct refined `candidates`, (m, k) with the best first, and the best's step."""

    def compute_guess_distance(constants: np.ndarray) -> float:
        return float(
            np.linalg.norm(fit.transform.compute_distances(constants, fit.transform.guess))
        )

    ties = [each.constants for each in candidates if search.is_as_good(each.cost, SAME_COST_RATIO)]
    starts = [min(ties, key=compute_guess_distance)]
    best, estimate = _refine_to_accuracy(fit, starts[0])
    minima = [Minimum(best, float(np.sum((estimate.weights * estimate.residuals) ** 2)))]
    # Points of one flat valley differ only in the constants that the data do not determine.
    is_determined = ~estimate.step.unidentifiable_mask | estimate.step.unidentifiable_mask.all()
    end_work = fit.model.work + MAX_CANDIDATE_WORK
    for constants, _ in candidates:
        distances = fit.transform.compute_distances(np.array(starts), constants)
        is_new = distances[:, is_determined].max(axis=1).min() > SAME_POINT_DISTANCE
        if is_new and len(starts) < MAX_CANDIDATE_COUNT and fit.model.work < end_work:
            starts.append(constants)
            minima.append(fit.minimize_chi_square(estimate.values, estimate.weights, constants))
    minima = sorted((each for each in minima if np.isfinite(each.cost)), key=lambda each: each.cost)
    ties = [each.constants for each in minima if each.cost <= minima[0].cost + TIE_CHI_SQUARE]
    chosen = min(ties, key=compute_guess_distance)
    others = [each.constants for each in minima if each.constants is not chosen]
    if chosen is not best:
        best, estimate = _refine_to_accuracy(fit, chosen)
    return np.array([best, *others]), estimate


def _refine_to_accuracy(
    fit: ClassicalFit, constants: np.ndarray
) -> tuple[np.ndarray, ParameterEstimate]:
    """Refine `constants` at the first level whose error is negligible, or the last affordable."""
    fit.numerical_error = _solve_with_error(fit, constants, fit.table.points)[1]
    constants, estimate = fit.refine_minimum(constants)
    while fit.level + 1 in fit.model.levels and not _is_error_small(
        fit, estimate, TARGET_NOISE_FRACTION, TARGET_SPREAD_FRACTION
    ):
        level, numerical_error = fit.level, fit.numerical_error
        try:
            fit.level += 1
            fit.numerical_error = _solve_with_error(fit, constants, fit.table.points)[1]
            constants, estimate = fit.refine_minimum(constants)
        except SolveError:
            fit.level, fit.numerical_error = level, numerical_error
            break
    return constants, estimate


def _solve_with_error(
    fit: ClassicalFit, constants: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fields at `points` at the next level, and the RMS error of the current level."""
    current = fit.model.predict(constants, points, fit.level).values
    finer = fit.model.predict(constants, points, fit.level + 1, is_differentiable=False).values
    return finer, np.sqrt(np.mean((finer - current) ** 2, axis=0))


def _is_error_small(
    fit: ClassicalFit, estimate: ParameterEstimate, noise_fraction: float, spread_fraction: float
) -> bool:
    """Return whether each observed field's numerical error is under one of the two fractions."""
    return all(
        (error := fit.numerical_error[observations.field]) <= spread_fraction * observations.spread
        or error * np.linalg.norm(estimate.weights[:, observations.field]) <= noise_fraction
        for observations, _ in estimate.fields
    )
