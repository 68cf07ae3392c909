"""Estimates the typical value and variation of each field, and the scale of each fitted constant.

Data are the preferred source, then prescribed values. Without either, a field's scale is the one
at which it balances the other terms of its equation (dominant balance).
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import sympy

from lossjump.core.observations import ObservationTable
from lossjump.core.pde.calculus import differentiate
from lossjump.core.pde.formula import evaluate_expression, evaluate_formula, to_formula
from lossjump.core.pde.functions import make_symbol
from lossjump.core.pde.problem import PDE, MultiIndex
from lossjump.core.pde.region import ConditionRegion, PointSample
from lossjump.core.pde.structure import find_coefficient_fields, match_equations_to_fields
from lossjump.core.pde.trajectory import integrate_coarse_trajectory

_POINT_COUNT = 1024
_ROUNDING_TOLERANCE = 1e-13  # a smaller relative variation counts as zero
_FINITE_DIFFERENCE_STEP = 1e-3  # relative to the box
_STANDARD_ERROR_COUNT = 3  # subtracted from a sample mean's magnitude

# Ratios above which one estimate of a scale overrides another.
_MAX_PRESCRIBED_TO_OBSERVED_RATIO = 10
_MAX_BALANCE_TO_SPREAD_RATIO = 10
_MAX_GUESS_TO_BALANCE_RATIO = 30

_MIN_OUTLIER_SAMPLE_SIZE = 8
_TRIMMED_FRACTION = 0.03  # at each end
_OUTLIER_RANGE_FACTOR = 3  # an outlier's distance from the trimmed range, relative to that range

# The root search, in base-10 logarithms: bisection steps, then regula falsi steps.
_MAX_EXPONENT, _LOG_RATIO_TOLERANCE = 128.0, 1e-12
_BISECTION_STEP_COUNT, _MAX_ROOT_STEP_COUNT = 10, 16


def evaluate_dirichlet_values(
    problem: PDE, condition_region: ConditionRegion, field: int, points: np.ndarray
) -> np.ndarray:
    """Return the values that `condition_region` prescribes for `field` at `points`.

    They are NaN unless one of its conditions is a Dirichlet condition on that field of `problem`.
    """
    symbol, axis_symbols = problem.get_symbol(field), set(map(make_symbol, problem.axes))
    for condition in condition_region.conditions:
        if condition.free_symbols - axis_symbols == {symbol}:
            scope = problem.split_coordinates(points)
            return _solve_linear_condition(condition, symbol, scope, len(points))
    return np.full(len(points), np.nan)


def _solve_linear_condition(
    condition: sympy.Expr, symbol: sympy.Symbol, scope: dict[str, Any], point_count: int
) -> Any:
    """Return the values of `symbol` at which `condition` is zero, or NaN if it is nonlinear."""
    coefficient = differentiate(condition, symbol)
    if coefficient.has(symbol):
        return np.full(point_count, np.nan)
    with np.errstate(all="ignore"):
        intercept = evaluate_expression(condition, scope | {symbol.name: 0}, point_count)
        return -intercept / evaluate_expression(coefficient, scope, point_count)


def remove_outliers(values: np.ndarray) -> np.ndarray:
    """Return `values` without the few, such as -999, that lie far outside the others' range."""
    if len(values) < _MIN_OUTLIER_SAMPLE_SIZE:
        return values
    trimmed_count = max(1, round(_TRIMMED_FRACTION * len(values)))
    low, high = np.sort(values)[[trimmed_count, -trimmed_count - 1]]
    margin = _OUTLIER_RANGE_FACTOR * (high - low)
    inliers = values[(values >= low - margin) & (values <= high + margin)]
    return inliers if high > low else values


def compute_rms(values: np.ndarray) -> float:
    """Return the root mean square of `values` without overflow. NaN is ignored; empty gives 0."""
    values = np.abs(values[~np.isnan(values)])
    largest = values.max(initial=0)
    return float(
        largest * np.sqrt(np.mean((values / largest) ** 2)) if 0 < largest < np.inf else largest
    )


def _solve_unit_ratio(compute_ratio: Callable[[float], float]) -> float:
    """Return the s > 0 with `compute_ratio(s)` = 1, or 0 if there is none.

    The function must be increasing and close to a power law, since the search is in log-log space.
    """
    bracket = [(-_MAX_EXPONENT, -np.inf), (_MAX_EXPONENT, np.inf)]
    for step in range(_MAX_ROOT_STEP_COUNT):
        (low, low_value), (high, high_value) = bracket
        if step >= _BISECTION_STEP_COUNT and np.isfinite(high_value - low_value):
            exponent = low - low_value * (high - low) / (high_value - low_value)
        else:
            exponent = (low + high) / 2
        log_ratio = np.log10(compute_ratio(10**exponent))
        if abs(log_ratio) < _LOG_RATIO_TOLERANCE:
            break
        bracket[bool(log_ratio > 0)] = exponent, log_ratio
    return 10**exponent if abs(exponent) < _MAX_EXPONENT - 1 else 0.0


def _compute_significant_mean(values: np.ndarray) -> float:
    """Return the magnitude of the mean of the finite `values`, minus its sampling error."""
    values = values[np.isfinite(values)]
    if not len(values):
        return 0.0
    standard_error = compute_rms(values - values.mean()) / math.sqrt(len(values))
    return float(abs(values.mean()) - _STANDARD_ERROR_COUNT * standard_error)


class ScaleEstimator:
    """Estimates the scales of `problem`, given its `data`, which may be empty.

    Attributes:
        shift: The typical value of each field.
        scale: The typical deviation of each field from its `shift`.
    """

    def __init__(self, problem: PDE, data: ObservationTable) -> None:
        self.problem, field_count = problem, len(problem.fields)
        self.shift, self.scale = np.zeros(field_count), np.zeros(field_count)
        pending_fields, fields_with_shift = [], set()
        is_definition = [name in problem.observed_definitions for name in problem.fields]
        # Fields can grow far beyond their initial values, which dominant balance does not show.
        trajectory = None if len(data) else integrate_coarse_trajectory(problem)
        for field, column in enumerate(data.values.T):
            observed = remove_outliers(column[np.isfinite(column)])
            prescribed = self._sample_prescribed_values(field)
            prescribed = prescribed if trajectory is None else trajectory[:, field]
            if len(values := observed if len(observed) else prescribed):
                self.shift[field] = mean = values.mean()
                fields_with_shift.add(field)
                # Sensors far from where a field varies understate its range.
                spread = max(
                    compute_rms(values - mean),
                    compute_rms(prescribed - mean) / _MAX_PRESCRIBED_TO_OBSERVED_RATIO,
                )
                self.scale[field] = spread if spread > _ROUNDING_TOLERANCE * abs(mean) else 0.0
            # A definition that is constant at its sensor, as a steady flux is, shows only noise.
            has_spread = (len(observed) or trajectory is not None) and self.scale[field]
            if is_definition[field] or not has_spread:
                pending_fields.append(field)
        # One field's balance depends on the others' scales, so they are fixed one at a time.
        for _ in range(len(pending_fields)):
            pending_fields.sort(key=lambda field: (is_definition[field], not self.scale[field]))
            estimates = ((field, self._estimate_field_scale(field)) for field in pending_fields)
            field, balance_scale = next(
                ((field, scale) for field, scale in estimates if scale or self.scale[field]),
                (pending_fields[0], 0.0),
            )
            pending_fields.remove(field)
            self._finalize_field(field, balance_scale, field in fields_with_shift)

    def _finalize_field(self, field: int, balance_scale: float, has_shift: bool) -> None:
        """Set the final shift and scale of `field`. `has_shift` means that values gave a shift."""
        if balance_scale > _MAX_BALANCE_TO_SPREAD_RATIO * self.scale[field]:
            self.scale[field] = balance_scale
        self.scale[field] = self.scale[field] or abs(self.shift[field]) or 1.0
        if self._is_coefficient(field) or not (has_shift or self._is_finite_at_shift()):
            # A coefficient that starts at 0, or changes sign, makes the equation degenerate.
            if not has_shift:
                self.shift[field] = self.scale[field]
            self.scale[field] = min(self.scale[field], abs(self.shift[field]) / 2 or np.inf)

    def estimate_constant_scales(self) -> np.ndarray:
        """Return the scale of each fitted constant, at most the width of its bounds.

        It is the magnitude of the initial guess. If that is 0, or a far smaller change already
        balances an equation or a condition, it is that change.
        """
        problem, scales = self.problem, []
        for index, (name, guess) in enumerate(problem.unknowns.items()):
            balance_scales = [
                self._compute_balance_scale(condition_region, expression, {name: ()}, guess)
                for condition_region, expression in self._iter_residuals()
                if expression.has(make_symbol(name))
            ]
            scale = min(filter(None, balance_scales), default=abs(guess) or 1.0)
            if 0 < abs(guess) < _MAX_GUESS_TO_BALANCE_RATIO * scale:
                scale = abs(guess)
            lower, upper = problem.bounds[index] if problem.bounds else (-np.inf, np.inf)
            scales.append(min(scale, upper - lower))
        return np.array(scales)

    def _iter_residuals(self) -> Iterator[tuple[ConditionRegion, sympy.Expr]]:
        """Yield each equation and then each condition, with the region on which it applies."""
        interior = ConditionRegion(conditions=self.problem.equations)
        for condition_region in (interior, *self.problem.condition_regions):
            for expression in condition_region.conditions:
                yield condition_region, expression

    def _sample_points(self, condition_region: ConditionRegion) -> PointSample:
        """Return exactly `_POINT_COUNT` points. Those of a discrete region are repeated."""
        rng, shape = np.random.default_rng(0), (_POINT_COUNT, len(self.problem.axes))
        sample = self.problem.region.sample_points(condition_region, _POINT_COUNT, rng)
        return PointSample(*(np.resize(array, shape) for array in sample))

    def _sample_prescribed_values(self, field: int) -> np.ndarray:
        """Return the Dirichlet values of `field`, or else its Robin conditions' ambient values."""
        problem, symbol = self.problem, self.problem.get_symbol(field)
        dirichlet_values: list[np.ndarray] = []
        robin_values: list[np.ndarray] = []
        for condition_region in problem.condition_regions:
            for condition in condition_region.conditions:
                derivatives = problem.find_derivatives(condition)
                if symbol in derivatives and problem.find_fields(condition) == {field}:
                    sample = self._sample_points(condition_region)
                    scope = problem.region.build_scope(sample) | problem.unknowns
                    scope |= {other.name: 0.0 for other in derivatives if other != symbol}
                    roots = _solve_linear_condition(condition, symbol, scope, _POINT_COUNT)
                    (dirichlet_values if len(derivatives) == 1 else robin_values).append(roots)
        values = np.concatenate([[], *(dirichlet_values or robin_values)])
        return values[np.isfinite(values)]

    def _is_coefficient(self, field: int) -> bool:
        """Return whether `field` has no equation and multiplies another field."""
        problem = self.problem
        partials = (
            differentiate(equation, problem.get_symbol(field)) for equation in problem.equations
        )
        return field in find_coefficient_fields(problem) and bool(
            problem.find_fields(*partials) - {field}
        )

    def _is_finite_at_shift(self) -> bool:
        """Return whether each equation is finite somewhere when each field equals its shift."""
        problem = self.problem
        sample = self._sample_points(ConditionRegion())
        scope = problem.region.build_scope(sample) | problem.unknowns
        for symbol, (field, multi_index) in problem.find_derivatives(*problem.equations).items():
            scope[symbol.name] = float(bool(multi_index)) or self.shift[field]
        return all(
            np.isfinite(evaluate_expression(equation, scope, _POINT_COUNT)).any()
            for equation in problem.equations
        )

    def _estimate_field_scale(self, field: int) -> float:
        """Return the balance scale of `field`, or 0 if there is none.

        It comes from the field's matched equation and its conditions, else from other equations.
        """
        problem = self.problem
        matched_index = match_equations_to_fields(problem).get(field)
        primary_scales, fallback_scales = [0.0], [0.0]
        for index, (condition_region, expression) in enumerate(self._iter_residuals()):
            derivatives = problem.find_derivatives(expression)
            varied = {
                symbol.name: derivative.multi_index
                for symbol, derivative in derivatives.items()
                if derivative.field == field
            }
            is_equation = index < len(problem.equations)
            if varied and (is_equation or len(varied) == len(derivatives)):
                scale = self._compute_balance_scale(
                    condition_region, expression, varied, self.shift[field]
                )
                is_fallback = is_equation and index != matched_index
                (fallback_scales if is_fallback else primary_scales).append(scale)
        return max(primary_scales) or min(filter(None, fallback_scales), default=0.0)

    def _compute_balance_scale(
        self,
        condition_region: ConditionRegion,
        expression: sympy.Expr,
        varied: dict[str, MultiIndex],
        base_value: float,
    ) -> float:
        """Return the perturbation amplitude whose effect equals the rest of `expression`, or 0.

        Each field is modeled as its shift plus Gaussian noise of its scale. Each differentiation
        multiplies that noise by the axis's wavenumber.

        Args:
            condition_region: Where `expression` applies.
            expression: An equation or a condition.
            varied: The multi-index of each perturbed symbol, by name.
            base_value: The unperturbed value of the field or fitted constant in `varied`.
        """
        problem, region, formula = self.problem, self.problem.region, to_formula(expression)
        sample, rng = self._sample_points(condition_region), np.random.default_rng(1)
        derivatives = {
            symbol.name: derivative
            for symbol, derivative in problem.find_derivatives(expression).items()
        }
        noise = {name: rng.normal(size=_POINT_COUNT) for name in (*derivatives, *problem.unknowns)}

        def build_scope(
            wavenumbers: np.ndarray, amplitude: float, sample: PointSample = sample
        ) -> dict[str, Any]:
            scope = region.build_scope(sample) | {
                name: np.float64(guess) for name, guess in problem.unknowns.items()
            }
            variables: dict[str, tuple[float, float, MultiIndex]] = {
                name: (self.shift[field], self.scale[field], multi_index)
                for name, (field, multi_index) in derivatives.items()
            }
            variables |= {
                name: (base_value, amplitude, multi_index) for name, multi_index in varied.items()
            }
            for name, (shift, scale, multi_index) in variables.items():
                perturbation = scale * wavenumbers[list(multi_index)].prod() * noise[name]
                scope[name] = perturbation if multi_index else shift + perturbation
            return scope

        def solve_amplitude(
            wavenumbers: np.ndarray, compute_magnitude: Callable[[np.ndarray], float]
        ) -> float:
            baseline = evaluate_formula(formula, build_scope(wavenumbers, 0.0))
            terms = (
                evaluate_expression(term, build_scope(wavenumbers, 0.0), _POINT_COUNT)
                for term in sympy.Add.make_args(expression)
            )
            rounding_error = _ROUNDING_TOLERANCE * max(map(compute_rms, terms))
            if not rounding_error < (target := compute_magnitude(baseline)) < np.inf:
                return 0.0

            def compute_ratio(amplitude: float) -> float:
                perturbed = evaluate_formula(formula, build_scope(wavenumbers, amplitude))
                return compute_rms(perturbed - baseline) / target

            return _solve_unit_ratio(compute_ratio)

        with np.errstate(all="ignore"):
            # The solution inherits a source's wavenumbers, and the source's mean drives the
            # fundamental mode, which is half a wave along each axis.
            fundamental = math.pi / region.span
            wavenumbers, axis_count = fundamental.copy(), len(fundamental)
            source = evaluate_formula(formula, build_scope(fundamental, 0.0))
            for axis in set(range(axis_count)) - dict(condition_region.fixed_coordinates).keys():
                step = _FINITE_DIFFERENCE_STEP * region.span * np.eye(axis_count)[axis]
                shifted = sample._replace(points=sample.points + step)
                change = evaluate_formula(formula, build_scope(fundamental, 0.0, shifted)) - source
                is_finite = np.isfinite(change)
                relative_change = np.abs(change)[is_finite].sum() / np.abs(source[is_finite]).sum()
                wavenumbers[axis] = np.fmax(fundamental[axis], relative_change / step[axis])
            return max(
                solve_amplitude(wavenumbers, compute_rms),
                solve_amplitude(fundamental, _compute_significant_mean),
            )
