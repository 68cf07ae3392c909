"""A seeded multi-start search for the minima of a robust misfit, at the cheapest accuracy level.

The first start is the guess. Each later *round* evaluates a sample of constants, and minimizes from
the best of them. Rounds alternate between a wide box around the guess, and a box around the best
minimum so far.
"""

from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from lossjump.core.inference.censoring import find_ties
from lossjump.core.inference.classical_model import ClassicalModel
from lossjump.core.inference.constant_transform import ConstantTransform
from lossjump.core.inference.field_observations import collect_field_observations
from lossjump.core.inference.local_fit import Minimum, Objective, minimize_objective
from lossjump.core.observations import ObservationTable
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.scales import remove_outliers

MAX_ROW_COUNT = 2000
RIDGE = 1e-4
SAMPLING_WIDTH = 1e-6  # the transform's relative width, so low that no sample changes sign
MAX_EVALUATIONS, MAX_PREFIX_EVALUATIONS = 50, 12
RELATIVE_TOLERANCE, PREFIX_TOLERANCE = 1e-4, 1e-2
# Two minima are one if their coordinates differ by less. Their costs are equal within this ratio,
# plus this mean square for the solver's error.
SAME_POINT_DISTANCE, SAME_COST_RATIO, MIN_MEAN_SQUARE = 0.03, 1.02, 1e-7
# A solve may take this much work, and this many times that of the one at the best minimum.
MAX_TRIAL_WORK, WORK_LIMIT_RATIO = 2.0, 8
SAMPLING_WORK_FRACTION = 0.15  # of the work limit, for each round
# Each prefix of a time series has this many times the rows of the last, and the first has at least
# this many values for each constant.
PREFIX_GROWTH, MIN_PREFIX_VALUES, MAX_PREFIX_COUNT = 2.5, 3, 4
# Residuals are not noise if their mean square, or their correlation with their neighbors, exceeds
# these. Both are computed after clipping at this quantile of their magnitudes.
MAX_NOISE_MEAN_SQUARE, MAX_NOISE_CORRELATION, CLIPPING_QUANTILE = 0.1, 0.4, 0.9


@dataclass(frozen=True)
class MultiStartOptions:
    """The extent and the effort of the search. Work is in units of about a second on a slow core.

    Attributes:
        guess_ratio: A wide round samples constants up to this factor from the guess.
        best_ratio: Any other round samples up to this factor from the best minimum.
        samples_per_constant: The size of a round's sample, if the work limit allows it.
        starts_per_round: The number of its best points from which a round minimizes.
        idle_rounds: If the residuals resemble noise, the search ends after this many rounds
            without a better minimum.
        max_work: It then also ends after this much work.
        extension_factor: Otherwise both limits are multiplied by this.
        unanimous_starts: The work limit is halved while this many starts, or more, all agree.
    """

    guess_ratio: float = 50
    best_ratio: float = 15
    samples_per_constant: int = 20
    starts_per_round: int = 4
    idle_rounds: int = 3
    max_work: float = 3
    extension_factor: float = 6
    unanimous_starts: int = 3


class MultiStart:
    """Searches for the constants of `problem` with which `model` fits `table`.

    Args:
        scales: (k,). The typical change of each constant.
        rng: Draws the samples.

    Attributes:
        minima: The result of each start that had a finite cost, lowest cost first.
    """

    def __init__(
        self,
        problem: PDE,
        table: ObservationTable,
        model: ClassicalModel,
        scales: np.ndarray,
        rng: np.random.Generator,
        options: MultiStartOptions | None = None,
    ) -> None:
        self._model, self._rng, self._options = model, rng, options or MultiStartOptions()
        self._transform = ConstantTransform.from_problem(problem, scales)
        self._sampling_transform = ConstantTransform.from_problem(problem, scales, SAMPLING_WIDTH)
        table = table.subsample_rows(MAX_ROW_COUNT)
        table = table.select_rows(np.argsort(table.points[:, -1], kind="stable"))
        self._misfit = _RobustMisfit(problem, table)
        self._observations = collect_field_observations(problem, table)
        self._objective = Objective(
            model, self._transform, table.points, self._misfit, 0, RIDGE, MAX_TRIAL_WORK
        )
        self._value_count = int(np.count_nonzero(self._misfit.weights))
        self._is_noise = False
        self.minima: list[Minimum] = []

    def run(self) -> None:
        """Fill `minima`. It stays empty if the model is too expensive, or fails everywhere."""
        options, idle_count = self._options, 0
        self._minimize_from(self._transform.guess, [])
        for round_index in count():
            factor = 1 if self._is_noise else options.extension_factor
            if idle_count >= factor * options.idle_rounds or not self._has_work_left():
                return
            best_cost = self.minima[0].cost if self.minima else np.inf
            # Over a short prefix, the misfit of an oscillation has few local minima.
            prefixes = self._list_prefixes() if round_index % 4 in (0, 3) else []
            for start in self._select_starts(round_index % 2 == 0, prefixes):
                if self._has_work_left():
                    self._minimize_from(start, prefixes)
            has_improved = self.minima and not self.is_as_good(best_cost, SAME_COST_RATIO)
            idle_count = 0 if has_improved else idle_count + 1

    def is_as_good(self, cost: float, ratio: float) -> bool:
        """Return whether `cost` is at most `ratio` times the lowest, plus the solver's error."""
        return cost <= ratio * self.minima[0].cost + MIN_MEAN_SQUARE * self._value_count

    def compute_cost(self, constants: np.ndarray) -> float:
        """Return the robust misfit at `constants`."""
        return self._objective.compute_cost(constants)

    def _has_work_left(self) -> bool:
        options = self._options
        if not self.minima:
            return self._model.work < 2 * MAX_TRIAL_WORK
        max_work = options.max_work * (1 if self._is_noise else options.extension_factor)
        # Several starts that all reach one point show that more would find little else.
        constants = np.array([minimum.constants for minimum in self.minima])
        distances = self._transform.compute_distances(constants, constants[0])
        if len(constants) >= options.unanimous_starts and distances.max() < SAME_POINT_DISTANCE:
            max_work /= 2
        return self._model.work < max_work

    def _list_prefixes(self) -> list[Objective]:
        """Return the objectives of ever longer first parts of a time series, shortest first."""
        points, prefixes = self._objective.points, []
        for exponent in range(MAX_PREFIX_COUNT * self._model.is_incremental, 0, -1):
            row_count = int(len(points) / PREFIX_GROWTH**exponent)
            value_count = np.count_nonzero(self._misfit.weights[:row_count])
            if value_count >= MIN_PREFIX_VALUES * len(self._transform.guess):
                prefixes.append(replace(self._objective, points=points[:row_count]))
        return prefixes

    def _select_starts(self, is_wide: bool, prefixes: list[Objective]) -> np.ndarray:
        """Return the best points, (starts, k), of a Latin hypercube sample."""
        options, transform = self._options, self._sampling_transform
        center = transform.to_coordinates(transform.guess)
        radius, bounds = np.log(options.guess_ratio), transform.to_coordinates(transform.bounds)
        if self.minima and not is_wide:
            best = transform.to_coordinates(self.minima[0].constants)
            center, radius = best.clip(center - radius, center + radius), np.log(options.best_ratio)
        low, high = np.clip([center - radius, center + radius], *bounds)
        size = options.samples_per_constant * len(center)
        strata = self._rng.permuted(np.tile(np.arange(size), (len(center), 1)), axis=1).T
        fractions = (strata + self._rng.random(strata.shape)) / size
        samples, costs = transform.to_constants(low + fractions * (high - low)), list[float]()
        objective = prefixes[0] if prefixes else self._objective
        end_work = self._model.work + SAMPLING_WORK_FRACTION * options.max_work
        for sample in samples:
            is_enough = self._model.work > end_work and len(costs) > len(center)
            if is_enough or not self._has_work_left():
                break
            costs.append(objective.compute_cost(sample))
        return np.asarray(samples[np.argsort(costs, kind="stable")[: options.starts_per_round]])

    def _minimize_from(self, start: np.ndarray, prefixes: list[Objective]) -> None:
        end_work = self._model.work + self._options.max_work * self._options.extension_factor
        for prefix in prefixes:
            start = minimize_objective(prefix, start, MAX_PREFIX_EVALUATIONS, PREFIX_TOLERANCE)[0]
        minimum = minimize_objective(
            self._objective,
            start,
            MAX_EVALUATIONS,
            RELATIVE_TOLERANCE,
            lambda iterate: bool(self._model.work > end_work or self._find_known_minimum(iterate)),
        )
        if not np.isfinite(minimum.cost):
            return
        minimum = self._find_known_minimum(minimum) or minimum
        is_best = not self.minima or minimum.cost < self.minima[0].cost
        self.minima = sorted([*self.minima, minimum], key=lambda each: each.cost)
        if is_best:
            self._assess_best_minimum()

    def _find_known_minimum(self, iterate: Minimum) -> Minimum | None:
        """Return the minimum to which a minimization at `iterate` is about to converge, if any."""
        for minimum in self.minima:
            distances = self._transform.compute_distances(iterate.constants, minimum.constants)
            if minimum.cost <= iterate.cost and distances.max() < SAME_POINT_DISTANCE:
                return minimum
        return None

    def _assess_best_minimum(self) -> None:
        """Test whether the best residuals resemble noise, and limit the work of later solves."""
        model, initial_work = self._model, self._model.work
        residuals = self._objective.evaluate_residuals(self.minima[0].constants)
        if solve_work := model.work - initial_work:
            max_work = np.clip(WORK_LIMIT_RATIO * solve_work, model.min_work_limit, MAX_TRIAL_WORK)
            self._objective = replace(self._objective, max_work=float(max_work))
        limit = np.quantile(np.abs(residuals[self._misfit.weights > 0]), CLIPPING_QUANTILE)
        residuals, product_sum = residuals.clip(-limit, limit), 0.0
        for observations in self._observations:
            neighbors = observations.find_neighbors(np.arange(len(observations)), 1)
            values = residuals[observations.rows, observations.field]
            product_sum += float(np.sum(values[:, None] * values[neighbors]))
        cost = float(np.sum(residuals**2))
        self._is_noise = cost < MAX_NOISE_MEAN_SQUARE * self._value_count and (
            product_sum < MAX_NOISE_CORRELATION * cost or cost < MIN_MEAN_SQUARE * self._value_count
        )


class _RobustMisfit:
    """The residuals asinh(misfit / spread) of `table`, which need no estimate of the noise.

    An outlier or an exploding solution has little influence on them. A value that may be a sensor's
    limit counts on one side only, and a repeated sentinel such as -999 not at all.
    """

    def __init__(self, problem: PDE, table: ObservationTable) -> None:
        values, self._sides = table.values.copy(), np.zeros(table.values.shape)
        for observations, _, rows, value, side in find_ties(problem, table):
            self._sides[rows, observations.field] = side
            others = remove_outliers(observations.values[observations.values != value])
            if len(np.unique(others)) > 2 and np.abs(others - value).min() > np.ptp(others):
                values[rows, observations.field] = np.nan
        self._values, self.weights = np.nan_to_num(values), np.zeros(values.shape)
        for field, is_observed in enumerate(np.isfinite(values).T):
            if len(inliers := remove_outliers(values[is_observed, field])):
                spread = inliers.std() if np.ptp(inliers) else abs(inliers[0]) or 1.0
                self.weights[is_observed, field] = 1 / spread

    def __call__(self, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A `ResidualFunction` of the first len(`predicted`) rows."""
        rows = slice(len(predicted))
        misfit = predicted - self._values[rows]
        weights = self.weights[rows] * (self._sides[rows] * misfit <= 0)
        return np.arcsinh(weights * misfit), weights / np.hypot(1, weights * misfit)
