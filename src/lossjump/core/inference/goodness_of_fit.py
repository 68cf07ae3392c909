"""Lack-of-fit tests: whether the residuals of the data show that the equations do not fit them."""

from collections.abc import Iterator
from math import comb, erfc, sqrt

import numpy as np
from scipy.special import fdtrc

from lossjump.core.inference.noise import RELATIVE_NOISE_FLOOR
from lossjump.core.inference.residual_regression import (
    DRIFT_DEVIANCE_THRESHOLD,
    MIN_SUM_OF_SQUARES,
    ResidualRegression,
    compute_quantization_coherence,
)
from lossjump.core.observations import ObservationTable
from lossjump.core.pde.problem import PDE
from lossjump.core.series import ChebyshevSeries

MIN_TEST_DOF = 3  # residual degrees of freedom, below which no test is run
FALSE_ALARM_RATE = 1e-3  # of each family of tests, by Bonferroni's correction
SOLVER_ERROR_FACTOR = 3.0  # by which a residual must exceed the solver's estimated error
GRAM_RANK_TOLERANCE = 1e-9  # of a Gram matrix's eigenvalues, relative to the largest

# Omitted terms: a likelihood ratio is multiplied by 1 - BARTLETT_CORRECTION / residual_dof.
BARTLETT_CORRECTION = 1.5

# Drift: residuals are smooth if their RMS is this many times that of their first differences,
# and large if it exceeds this fraction of the signal's standard deviation.
SMOOTHNESS_RATIO = 3
LARGE_RESIDUAL_FRACTION = 0.5

# Polynomial trends: the degrees tested, and limits on the number of terms.
TREND_DEGREES = (0, 1, 2, 3, 5, 9, 18)
MIN_OBSERVATIONS_PER_TERM = 4
MAX_TREND_TERMS = 70
MAX_TREND_TERMS_LARGE_DATASET = 21
LARGE_DATASET_SIZE = 100_000
MIN_DENOMINATOR_DOF = 2

# Oscillations: a peak's two sidebands lie from 3 to 14 frequency bins away from it.
MAX_PERIODOGRAM_RECORDS = 999
MIN_PERIODOGRAM_LENGTH = 48
PEAK_COUNT = 3
SIDEBAND_START, SIDEBAND_END = 3, 14
MIN_SIDEBAND_BINS = 3
PEAK_POWER_RATIO = 60

# Local clusters: a residual is extreme at these multiples of a robust standard deviation (the
# quantile of the magnitudes that is 1 for Gaussian noise) and of the systematic error tolerance.
ONE_SIGMA_QUANTILE = 0.68
CLUSTER_Z_THRESHOLD = 7
CLUSTER_TOLERANCE_FACTOR = 10
MIN_CLUSTER_OBSERVATIONS = 20
# It is in a cluster if 3 of its 6 neighbors have over half its value, with the same sign.
CLUSTER_NEIGHBOR_COUNT = 6
MIN_SIMILAR_NEIGHBORS = 3
SIMILAR_RESIDUAL_RATIO = 0.5
MIN_CLUSTER_SIZE = 3

# Specified noise: the residuals must exceed it by this factor, and by this many standard errors.
NOISE_EXCESS_FACTOR = 1.5
NOISE_EXCESS_Z_THRESHOLD = 3.5


def run_lack_of_fit_tests(
    problem: PDE, table: ObservationTable, regression: ResidualRegression
) -> list[str]:
    """Return a message for each test that fails on `regression`, the fit of `problem` to `table`.

    Of the tests for a pattern in the residuals, only the first failure is reported.
    """
    if regression.residual_dof < MIN_TEST_DOF:
        return []
    tests = _LackOfFitTests(problem, table, regression)
    patterns = [
        *tests.detect_drift(),
        *tests.detect_polynomial_trend(),
        *tests.detect_oscillation(),
        *tests.detect_local_clusters(),
    ]
    return [*tests.detect_excess_noise(), *patterns[:1], *tests.detect_omitted_term()]


class _LackOfFitTests:
    """The tests on one fit. Each `detect_` method yields a message for each failure."""

    def __init__(
        self, problem: PDE, table: ObservationTable, regression: ResidualRegression
    ) -> None:
        self.problem, self.table, self.regression = problem, table, regression
        self.estimate = estimate = regression.estimate
        # By field: the RMS residual that solver error and quantization error can explain.
        self.systematic_error_tolerance = np.zeros(len(problem.fields))
        for observations, noise in estimate.fields:
            residuals = estimate.residuals[observations.rows, observations.field]
            coherence = compute_quantization_coherence(observations, residuals, noise.inlier_mask)
            self.systematic_error_tolerance[observations.field] = (
                SOLVER_ERROR_FACTOR * regression.forward_model.numerical_error[observations.field]
                + RELATIVE_NOISE_FLOOR * observations.spread
                + observations.resolution / 2 * coherence
            )

    def detect_omitted_term(self) -> Iterator[str]:
        """Test each candidate term by a likelihood ratio, maximized over the noise models."""
        regression = self.regression
        names = list(regression.forward_model.candidate_terms or {})
        deviances = regression.scores.deviances.min(axis=0)
        correction = 1 - BARTLETT_CORRECTION / regression.residual_dof
        statistics = (deviances[0] - deviances[1:]) * correction
        for index in np.argsort(-statistics):
            p_value = erfc(sqrt(max(statistics[index], 0) / 2))
            if p_value > FALSE_ALARM_RATE / len(names):
                return
            component = self._project_residuals(regression.candidate_term_columns[:, [index]])
            if self._is_above_tolerance(component):
                yield (
                    "Of the terms tried, the one that explains the misfit best is "
                    f"{names[index]}. Noise would not favour it so clearly."
                )
                return

    def detect_drift(self) -> Iterator[str]:
        """Test for a correlation time too long for noise, and for large, smooth residuals."""
        regression = self.regression
        if not regression.is_correlated:
            return
        deviances = regression.scores.deviances[:, 0]
        deviance_reduction = deviances[~regression.drift_model_mask].min() - deviances.min()
        if deviance_reduction > DRIFT_DEVIANCE_THRESHOLD and self._is_above_tolerance(
            regression.values[:, 0] * regression.best_noise_model.correlated_fraction**0.5
        ):
            yield "The misfit stays on one side, or drifts, over much of the record."
        for observations, noise in self.estimate.fields:
            field = observations.field
            residuals = self.estimate.residuals[observations.rows[noise.inlier_mask], field]
            rms = np.sqrt(np.mean(residuals**2))
            difference_rms = np.sqrt(np.mean(np.diff(residuals) ** 2))
            signal_std = np.std(observations.values[noise.inlier_mask] - residuals)
            if (
                rms > max(SMOOTHNESS_RATIO * difference_rms, LARGE_RESIDUAL_FRACTION * signal_std)
                and min(rms, signal_std) > self.systematic_error_tolerance[field]
            ):
                name = self.problem.fields[field]
                yield f"The misfit of {name} is smooth, and nearly as large as its variation."

    def detect_polynomial_trend(self) -> Iterator[str]:
        """Run F tests on polynomials of increasing degree, under the most likely noise model."""
        regression, bases = self.regression, self._list_trend_bases()
        for series, degrees in bases:
            field_mask = regression.fields == series.field
            points = self.table.points[regression.rows[field_mask]]
            extent = np.ptp(points, axis=0)
            design = np.zeros((len(field_mask), len(series)))
            design[field_mask] = series.evaluate_basis(
                2 * (points - points.min(axis=0)) / np.where(extent, extent, 1) - 1
            )
            columns = regression.aggregate_columns(design)
            gram = regression.compute_projected_gram(regression.best_noise_model, columns)[0]
            for degree in degrees:
                term_count = comb(degree + len(series.axes), degree)
                terms = slice(1, term_count + 1)
                eigenvalues, eigenvectors = np.linalg.eigh(gram[terms, terms])
                is_nonzero = eigenvalues > GRAM_RANK_TOLERANCE * eigenvalues.max()
                explained_squares = np.sum(
                    (gram[0, terms] @ eigenvectors[:, is_nonzero]) ** 2 / eigenvalues[is_nonzero]
                )
                numerator_dof = is_nonzero.sum()
                denominator_dof = regression.residual_dof - numerator_dof
                if not numerator_dof or denominator_dof < MIN_DENOMINATOR_DOF:
                    continue
                residual_squares = max(gram[0, 0] - explained_squares, MIN_SUM_OF_SQUARES)
                f_statistic = explained_squares / numerator_dof / residual_squares * denominator_dof
                p_value = fdtrc(numerator_dof, denominator_dof, f_statistic)
                is_significant = p_value < FALSE_ALARM_RATE / len(degrees) / len(bases)
                if is_significant and self._is_above_tolerance(
                    self._project_residuals(columns[:, :term_count])
                ):
                    name = self.problem.fields[series.field]
                    yield f"The misfit of {name} has a smooth pattern that noise would not make."
                    return

    def detect_oscillation(self) -> Iterator[str]:
        """Test each record's periodogram for a peak far above both of its sidebands."""
        residuals = self.regression.values[:, 0]
        starts = np.flatnonzero(np.isinf(self.regression.time_gaps))
        records = np.split(residuals, starts[1 : MAX_PERIODOGRAM_RECORDS + 1])
        for record in records[:MAX_PERIODOGRAM_RECORDS]:
            if len(record) < MIN_PERIODOGRAM_LENGTH:
                continue
            power = np.abs(np.fft.rfft(record * np.hanning(len(record)))) ** 2
            for peak in np.argsort(-power)[:PEAK_COUNT]:
                sidebands = (
                    power[max(peak - SIDEBAND_END, 0) : max(peak - SIDEBAND_START + 1, 0)],
                    power[peak + SIDEBAND_START : peak + SIDEBAND_END + 1],
                )
                if min(map(len, sidebands)) < MIN_SIDEBAND_BINS:
                    continue
                background = max(sideband.mean() for sideband in sidebands)
                # Under a Hann window, a sinusoid of amplitude A peaks at (A * length / 4)^2.
                rms = 4 * np.sqrt(power[peak] / 2) / len(record)
                if power[peak] > PEAK_POWER_RATIO * background and self._is_above_tolerance(
                    np.full(len(residuals), rms)
                ):
                    yield "The misfit oscillates at a frequency that the solution lacks."
                    return

    def detect_local_clusters(self) -> Iterator[str]:
        """Test for neighboring residuals of one sign that are far larger than most others."""
        for observations, noise in self.estimate.fields:
            field = observations.field
            residuals = self.estimate.residuals[observations.rows, field] * noise.inlier_mask
            z_scores = np.abs(residuals) / noise.deviation
            min_z_score = CLUSTER_Z_THRESHOLD * np.quantile(z_scores, ONE_SIGMA_QUANTILE)
            min_residual = CLUSTER_TOLERANCE_FACTOR * self.systematic_error_tolerance[field]
            extremes = np.flatnonzero((z_scores > min_z_score) & (np.abs(residuals) > min_residual))
            if not len(extremes) or len(observations) < MIN_CLUSTER_OBSERVATIONS:
                continue
            neighbors = observations.find_neighbors(extremes, CLUSTER_NEIGHBOR_COUNT)
            is_similar = residuals[neighbors] / residuals[extremes, None] > SIMILAR_RESIDUAL_RATIO
            cluster = extremes[is_similar.sum(axis=1) >= MIN_SIMILAR_NEIGHBORS]
            if cluster.size >= MIN_CLUSTER_SIZE:
                point = self.table.points[observations.rows[cluster[z_scores[cluster].argmax()]]]
                coordinates = zip(self.problem.axes, point, strict=True)
                location = ", ".join(f"{axis} = {value:.10g}" for axis, value in coordinates)
                name = self.problem.fields[field]
                yield f"The readings of {name} leave the solution together near {location}."

    def detect_excess_noise(self) -> Iterator[str]:
        """Test whether a field's residuals are larger than the noise that the user specified."""
        if self.table.noise is None:
            return
        regression = self.regression
        noise_model, median_gap = regression.best_noise_model, np.median(regression.time_gaps)
        # Correlation divides the effective number of observations by this factor.
        variance_inflation = 1 + (
            noise_model.correlated_fraction**2 * noise_model.correlation_time / median_gap
            if regression.is_correlated
            else 0
        )
        for observations, noise in self.estimate.fields:
            field = observations.field
            specified_noise = self.table.noise[observations.rows, field]
            mask = noise.inlier_mask & np.isfinite(specified_noise)
            if not mask.any():
                continue
            residuals = self.estimate.residuals[observations.rows[mask], field]
            variance = specified_noise[mask] ** 2 + observations.resolution**2 / 12
            tolerance = self.systematic_error_tolerance[field]
            ratio = np.sqrt(np.mean(residuals**2 / (variance + tolerance**2)))
            ratio_error = np.sqrt(variance_inflation / 2 / len(residuals))
            if ratio > max(NOISE_EXCESS_FACTOR, 1 + NOISE_EXCESS_Z_THRESHOLD * ratio_error):
                name, excess = self.problem.fields[field], np.mean(residuals**2 / variance) ** 0.5
                yield f"The misfit of {name} is {excess:,.1f} times the noise that was given."

    def _list_trend_bases(self) -> list[tuple[ChebyshevSeries, list[int]]]:
        """Return, for each field with enough observations, a basis and the degrees to test."""
        bases = []
        for observations, _ in self.estimate.fields:
            axes = tuple(np.flatnonzero(np.ptp(observations.coordinates, axis=0)).tolist())
            is_large = len(observations) >= LARGE_DATASET_SIZE
            max_terms = min(
                len(observations) / MIN_OBSERVATIONS_PER_TERM,
                MAX_TREND_TERMS_LARGE_DATASET if is_large else MAX_TREND_TERMS,
            )
            degrees = [
                degree for degree in TREND_DEGREES if comb(degree + len(axes), degree) <= max_terms
            ]
            if degrees:
                bases.append((ChebyshevSeries(observations.field, axes, degrees[-1]), degrees))
        return bases

    def _is_above_tolerance(self, component: np.ndarray) -> bool:
        """Return whether `component` of the residuals, (m,), exceeds some field's tolerance."""
        regression, tolerance = self.regression, self.systematic_error_tolerance
        sizes = regression.block_sizes
        values = np.repeat(component / np.sqrt(sizes), sizes) / regression.weights
        sums_of_squares = np.bincount(regression.fields, values**2, len(tolerance))
        counts = np.bincount(regression.fields, minlength=len(tolerance))
        return bool((sums_of_squares > counts * tolerance**2).any())

    def _project_residuals(self, columns: np.ndarray) -> np.ndarray:
        """Return the component of the residuals, (m,), that `columns` explain beyond the fit."""
        fitted_directions = self.regression.fitted_directions
        columns = columns - fitted_directions @ (fitted_directions.T @ columns)
        norms = np.linalg.norm(columns, axis=0)
        columns = columns / np.where(norms, norms, 1)
        inverse = np.linalg.pinv(columns.T @ columns, GRAM_RANK_TOLERANCE, hermitian=True)
        return columns @ (inverse @ (columns.T @ self.regression.values[:, 0]))
