"""Determines fitted constants from extra conditions, as in an eigenvalue problem.

Each constant becomes a field with zero gradient, which gives an ordinary nonlinear steady problem.
That is solved from several starts, and the solution nearest the guess is returned.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import sympy
from scipy.optimize import root_scalar

from lossjump.core.pde.conditions import is_homogeneous
from lossjump.core.pde.formula import evaluate_expression
from lossjump.core.pde.functions import make_symbol
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.region import ConditionRegion
from lossjump.core.pde.structure import is_linear
from lossjump.core.pde.units import AffineMap, Units
from lossjump.core.splines.coarse_system import create_coarse_mesh
from lossjump.core.splines.eigenmodes import Eigenmode, find_eigenmodes
from lossjump.core.splines.formulation import is_initial_value_problem
from lossjump.core.splines.solver import SplineSolver, supports_problem
from lossjump.core.splines.verification import sample_comparison_points, verify_solution
from lossjump.core.splines.window import Window, interpolate_function

_MAX_WORK, _MAX_START_WORK = 40.0, 20.0  # in all, and for one start
_MAX_FIXED_WORK = 1.0  # of a solve at fixed constants, which gives a start
_FIXED_TOLERANCE = 1e-2
# Without modes, the starts are the guesses times these factors, or else that many scales from 0.
_START_FACTORS = (1, 0.7, 1.4, 0.4, 2.5, 0.1, 10)
# A constant is determined if, after a perturbation by this fraction of its scale, a second solve
# leaves less than the second fraction of that.
_PERTURBATION, _MAX_REMAINDER = 1e-2, 1e-2
_MIN_RELATIVE_SIZE = 1e-6  # of a solution that is not zero, to the fields' scales
_MIN_ERROR_RATIO = 10  # of its size to its error
# A mode has a node at a point if it is under this fraction of its largest value nearby. Nearby
# values under the second fraction of its maximum are a decaying tail instead.
_NODE_RATIO, _TAIL_RATIO = 1e-3, 1e-2
# An amplitude with a larger relative error is solved again, with this margin on the tolerance.
_MAX_AMPLITUDE_ERROR, _TOLERANCE_MARGIN = 1e-4, 100
_NEARBY_FRACTION = 0.1  # of the region
_ROUNDING_ERROR = 1e-13  # of a mode's value, relative to its maximum


@dataclass(frozen=True)
class Eigenpair:
    """The fields `window` and the values of the `constants` that solve a problem together.

    Attributes:
        previous: The fields on a coarser mesh.
        constant_errors: The estimated absolute error of each constant; inf if it is undetermined.
        errors: The estimated RMS error of each field.
        sizes: Its RMS.
        amplitude_error: The part of the fields' relative errors that is due to their amplitude.
    """

    window: Window
    previous: Window
    constants: np.ndarray
    constant_errors: np.ndarray
    errors: np.ndarray
    sizes: np.ndarray
    amplitude_error: float = 0.0


@dataclass(frozen=True)
class EigenvalueResult:
    """The nearest `pair`, or None if there is none but the zero solution, or none at all.

    Attributes:
        skipped_values: Nearer eigenvalues whose eigenfunctions cannot meet the normalization.
        is_resolved: Whether the search's mesh resolved the modes near the guess.
        unconfirmed_value: The approximate eigenvalue of a nearest mode that did not converge.
    """

    pair: Eigenpair | None
    skipped_values: tuple[float, ...]
    is_resolved: bool
    unconfirmed_value: float | None = None


def supports_eigenproblem(problem: PDE) -> bool:
    """Return whether `solve_eigenproblem` applies to `problem`."""
    return supports_problem(problem) and not is_initial_value_problem(problem)


def solve_eigenproblem(problem: PDE, units: Units, tolerance: float) -> EigenvalueResult:
    """Return the nonzero solution of `problem` whose constants are nearest their guesses.

    `units` gives typical sizes, and `tolerance` is the target of the relative errors.
    """
    with np.errstate(all="ignore"):
        return _EigenvalueSearch(problem, units, tolerance).run()


def _convert_constants_to_fields(problem: PDE) -> PDE:
    """Return `problem` with a last field, of zero gradient, in place of each fitted constant."""
    names = tuple(f"#{name}" for name in problem.unknowns)
    extended = replace(
        problem, fields=problem.fields + names, unknowns={}, bounds=(), field_axes=()
    )
    substitutions = {make_symbol(name[1:]): make_symbol(name) for name in names}

    def substitute_constants(expressions: tuple[sympy.Expr, ...]) -> tuple[sympy.Expr, ...]:
        return tuple(expression.xreplace(substitutions) for expression in expressions)

    gradients = tuple(
        extended.get_symbol(field, (axis,))
        for field in range(len(problem.fields), len(extended.fields))
        for axis in range(len(problem.axes))
    )
    return replace(
        extended,
        equations=substitute_constants(problem.equations) + gradients,
        condition_regions=tuple(
            replace(region, conditions=substitute_constants(region.conditions))
            for region in problem.condition_regions
        ),
    )


def _split_normalization(problem: PDE) -> tuple[PDE, list[ConditionRegion]]:
    """Return `problem` without its inhomogeneous conditions, and each of those as a region."""
    regions, normalizations = [], []
    for region in problem.condition_regions:
        kept = tuple(each for each in region.conditions if is_homogeneous(problem, each))
        regions.append(replace(region, conditions=kept))
        normalizations += [
            replace(region, conditions=(each,)) for each in region.conditions if each not in kept
        ]
    return replace(problem, condition_regions=tuple(regions)), normalizations


def _scale_window(window: Window, factor: float) -> Window:
    return replace(window, coefficients=factor * window.coefficients)


class _EigenvalueSearch:
    """The search of `solve_eigenproblem`, whose arguments it takes."""

    def __init__(self, problem: PDE, units: Units, tolerance: float) -> None:
        self._problem, self._units, self._tolerance = problem, units, tolerance
        self._guesses = np.array(list(problem.unknowns.values()))
        self._points = sample_comparison_points(problem)
        self._homogeneous, self._normalizations = _split_normalization(problem)
        self._work, self._skipped_values = 0.0, list[float]()
        self._unconfirmed_value: float | None = None

    def run(self) -> EigenvalueResult:
        """Return the result, from the modes if the problem has any and else from other starts."""
        modes, is_resolved = list[Eigenmode](), True
        if self._has_modes():
            modes, is_resolved = find_eigenmodes(self._homogeneous, self._units)
        is_scalable = self._normalizations and is_linear(self._homogeneous)
        pairs = list(self._solve_linear(modes) if is_scalable else self._solve_nonlinear(modes))
        if self._unconfirmed_value is not None:
            return EigenvalueResult(None, (), is_resolved, self._unconfirmed_value)
        candidates = pairs or self._solve_from_guesses()
        nearest = min(candidates, key=lambda pair: self._get_distance(pair.constants), default=None)
        if nearest and not pairs:
            nearest = self._test_uniqueness(nearest)
        return EigenvalueResult(nearest, tuple(self._skipped_values), is_resolved)

    def _get_distance(self, constants: np.ndarray | float) -> float:
        return float(np.linalg.norm((constants - self._guesses) / self._units.unknowns.scale))

    def _has_modes(self) -> bool:
        """Return whether one constant is sought, and only one condition, at a point, excludes 0."""
        problem, regions = self._problem, self._normalizations
        return (
            len(problem.unknowns) == 1
            and len(regions) <= 1
            and all(len(region.fixed_coordinates) == len(problem.axes) for region in regions)
            and all(is_homogeneous(problem, equation) for equation in problem.equations)
        )

    def _evaluate_normalization(
        self, window: Window, value: float, points: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the normalization's residual for `window` and the constant's `value`.

        The fields are taken at `points`, or else at the normalization's own point.
        """
        problem, (region,) = self._problem, self._normalizations
        if points is None:
            points = np.array([[position for _, position in region.fixed_coordinates]])
        scope = dict.fromkeys(problem.unknowns, np.array(value))
        for symbol, (field, multi_index) in problem.find_derivatives(*region.conditions).items():
            scope[symbol.name] = window.evaluate(points, multi_index)[:, field]
        return evaluate_expression(region.conditions[0], scope, len(points))

    def _compute_response(
        self, window: Window, value: float, points: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the magnitude of what `window` adds to `_evaluate_normalization`."""
        offset = self._evaluate_normalization(_scale_window(window, 0), value)
        return np.abs(self._evaluate_normalization(window, value, points) - offset)

    def _has_node(self, window: Window, value: float) -> bool:
        """Return whether `window`, of eigenvalue `value`, has a node at the normalization."""
        if not self._normalizations:
            return False
        point = [position for _, position in self._normalizations[0].fixed_coordinates]
        distances = np.linalg.norm((self._points - point) / self._problem.region.span, axis=1)
        responses = self._compute_response(window, value, self._points)
        nearby = responses[distances <= np.quantile(distances, _NEARBY_FRACTION)].max()
        response = self._compute_response(window, value)[0]
        return bool(response <= _NODE_RATIO * nearby and nearby >= _TAIL_RATIO * responses.max())

    def _compute_amplitude(self, window: Window, value: float) -> float:
        """Return the multiple of `window`, of eigenvalue `value`, that meets the normalization."""
        if not self._normalizations:
            return 1.0
        offset = abs(self._evaluate_normalization(_scale_window(window, 0), value)[0])
        floor = _ROUNDING_ERROR * self._compute_response(window, value, self._points).max()
        estimate = offset / max(self._compute_response(window, value)[0], floor)
        result = root_scalar(
            lambda factor: self._evaluate_normalization(
                _scale_window(window, factor * estimate), value
            )[0],
            x0=1.0,
            x1=2.0,
        )
        return float(estimate * (result.root if result.converged else 1))

    def _solve_nonlinear(self, modes: list[Eigenmode]) -> Iterator[Eigenpair]:
        """Yield the solutions from `modes`, until the next is farther than one of them."""
        nearest = np.inf
        for mode in modes:
            if self._get_distance(mode.value) > nearest or self._has_node(mode.window, mode.value):
                continue
            start = _scale_window(mode.window, self._compute_amplitude(mode.window, mode.value))
            if pair := self._verify_pair(self._problem, start, np.array([mode.value])):
                nearest = min(nearest, self._get_distance(pair.constants))
                yield pair

    def _solve_linear(self, modes: list[Eigenmode]) -> Iterator[Eigenpair]:
        """Yield the solution from the first of `modes` that can meet the normalization, if any.

        The normalization may lie in a tail, which is ill-conditioned. So each mode is solved with
        its peak fixed instead, and then rescaled.
        """
        problem = self._problem
        for mode in modes:
            values = mode.window.evaluate(self._points)
            peak_index = int(np.abs(values / self._units.fields.scale).argmax())
            index, field = divmod(peak_index, len(problem.fields))
            peak = ConditionRegion(
                fixed_coordinates=tuple(enumerate(self._points[index].tolist())),
                conditions=(problem.get_symbol(field) - values[index, field],),
            )
            pinned = replace(
                problem, condition_regions=(*self._homogeneous.condition_regions, peak)
            )
            if not (pair := self._verify_pair(pinned, mode.window, np.array([mode.value]))):
                self._unconfirmed_value = mode.value if mode.is_real else None
                return
            if self._has_node(pair.window, value := float(pair.constants[0])):
                self._skipped_values.append(value)
                continue
            if (error := self._rescale_pair(pair).amplitude_error) > _MAX_AMPLITUDE_ERROR:
                tolerance = self._tolerance * _MAX_AMPLITUDE_ERROR / error / _TOLERANCE_MARGIN
                pair = self._verify_pair(pinned, pair.window, pair.constants, tolerance) or pair
            yield self._rescale_pair(pair)
            return

    def _rescale_pair(self, pair: Eigenpair) -> Eigenpair:
        """Return the multiple of `pair` that meets the normalization, with that factor's error."""
        window, value = pair.window, float(pair.constants[0])
        response, previous = (self._compute_response(w, value)[0] for w in (window, pair.previous))
        floor = _ROUNDING_ERROR * self._compute_response(window, value, self._points).max()
        amplitude = self._compute_amplitude(window, value)
        amplitude_error = (abs(response - previous) + floor) / max(response, floor)
        return replace(
            pair,
            window=_scale_window(window, amplitude),
            previous=_scale_window(pair.previous, amplitude),
            errors=abs(amplitude) * (pair.errors + amplitude_error * pair.sizes),
            sizes=abs(amplitude) * pair.sizes,
            amplitude_error=float(amplitude_error),
        )

    def _solve_from_guesses(self) -> Iterator[Eigenpair]:
        """Yield the solutions that are reached from multiples of the guesses."""
        problem, solver = self._problem, SplineSolver(self._problem, self._units)
        shift = np.array(self._units.fields.shift)
        guess = interpolate_function(
            lambda points: np.tile(shift, (len(points), 1)), create_coarse_mesh(solver.formulation)
        )
        scales, nearest = np.array(self._units.unknowns.scale), np.inf
        for factor in _START_FACTORS:
            constants = np.where(self._guesses, factor * self._guesses, np.log(factor) * scales)
            if self._get_distance(constants) > 2 * nearest or self._work > _MAX_WORK:
                continue
            values = dict(zip(problem.unknowns, constants.tolist(), strict=True))
            fixed = solver.solve(_FIXED_TOLERANCE, values, guess, max_work=_MAX_FIXED_WORK)
            self._work += fixed.work
            start = fixed.windows[0].interpolate_on(guess.mesh) if fixed.windows else guess
            if pair := self._verify_pair(problem, start, constants):
                nearest = min(nearest, self._get_distance(pair.constants))
                yield pair

    def _test_uniqueness(self, pair: Eigenpair) -> Eigenpair:
        """Return `pair`, with infinite errors for the constants that a perturbation changes."""
        rng = np.random.default_rng(0)
        offsets = (
            _PERTURBATION * rng.uniform(0.5, 1, len(self._guesses)) * self._units.unknowns.scale
        )
        other = self._verify_pair(self._problem, pair.window, pair.constants + offsets)
        changes = np.abs(other.constants - pair.constants) if other else np.inf
        margins = np.maximum(_MAX_REMAINDER * offsets, _MIN_ERROR_RATIO * pair.constant_errors)
        return replace(
            pair, constant_errors=np.where(changes > margins, np.inf, pair.constant_errors)
        )

    def _verify_pair(
        self, problem: PDE, start: Window, constants: np.ndarray, tolerance: float | None = None
    ) -> Eigenpair | None:
        """Return the nonzero solution of `problem` in its bounds, from `start` and `constants`.

        `tolerance` replaces that of the search.
        """
        count, units = len(problem.fields), self._units
        scales = np.abs([*units.fields.scale, *units.unknowns.scale])
        fields = AffineMap((*units.fields.shift, *constants.tolist()), tuple(scales.tolist()))
        solver = SplineSolver(_convert_constants_to_fields(problem), replace(units, fields=fields))
        columns = np.tile(constants[:, None], (len(start.coefficients), 1, 1))
        guess = replace(start, coefficients=np.concatenate([start.coefficients, columns], axis=1))
        max_work = min(_MAX_START_WORK, _MAX_WORK - self._work)
        solution, work = verify_solution(
            solver, guess, scales, tolerance or self._tolerance, max_work
        )
        self._work += work
        if not solution:
            return None
        constants = solution.window.evaluate(self._points)[:, count:].mean(axis=0)
        errors, sizes = solution.errors[:count], solution.sizes[:count]
        lower, upper = np.array(problem.bounds or [(-np.inf, np.inf)]).T
        is_zero = sizes <= np.maximum(
            _MIN_ERROR_RATIO * errors, _MIN_RELATIVE_SIZE * scales[:count]
        )
        if is_zero.all() or not ((lower <= constants) & (constants <= upper)).all():
            return None
        window, previous = (
            replace(each, coefficients=each.coefficients[:, :count])
            for each in (solution.window, solution.previous)
        )
        return Eigenpair(window, previous, constants, solution.errors[count:], errors, sizes)
