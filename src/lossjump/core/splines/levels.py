"""Solves a problem again and again, each time finer, until two *levels* agree.

Each level marches through the whole time interval. So the difference of two levels contains every
window's error, as the equations have since amplified or damped it.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from lossjump.core.error_profile import ErrorProfile
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.structure import find_gauge_fields
from lossjump.core.pde.units import AffineMap
from lossjump.core.splines.diffusion import (
    VISCOSITY,
    add_viscosity,
    estimate_wave_speed,
    has_convection,
    is_first_order_system,
)
from lossjump.core.splines.formulation import Formulation
from lossjump.core.splines.marching import MarchingSolve, MarchingState
from lossjump.core.splines.resolution import (
    MIN_TOLERANCE,
    REFINEMENT_FACTOR,
    Resolution,
    compute_level_tolerance,
)
from lossjump.core.splines.solution import SplineSolution
from lossjump.core.splines.window import Mesh, Window

_INTERVAL_COUNT, _TIMES_PER_INTERVAL = 128, 4  # at which two levels are compared
_POINT_COUNT = 30_000  # in all
_MIN_RELATIVE_SIZE = 1e-3  # of a field, relative to its typical variation, in a relative error


@dataclass(frozen=True)
class LevelOptions:
    """When the levels end, and how a shock is regularized.

    Attributes:
        min_error_factor: The error is the last difference times r / (1 - r), where r is the ratio
            of the last two differences. This is the lower bound of that factor.
        max_error_factor: Its upper bound.
        max_regular_difference: From a difference under this on, r is the larger of two ratios.
        max_stagnant_difference: The levels end if differences under this stop falling.
        work_limits: Pairs of an estimated error and a limit. With an error under the first, no
            level starts whose predicted work would take the total over the second.
        max_steady_work: The highest such limit for a steady problem.
        max_viscous_work: The same for a shock, where halving the error costs about four times more.
        max_level_work: A level ends, incomplete, before its work exceeds this.
        work_ratios: The bounds of the predicted ratio of the next level's work to the last one's.
        max_failures: The levels end after this many in a row in which Gauss-Newton fails.
        max_guess_error: A steady level starts from the last one, unless that is a flow with a
            larger error.
        guess_perturbation: That guess loses this fraction of its variation.
        shock_width: A first-order system has a shock once it needs an element under this fraction
            of its axis.
        max_viscous_error: The levels then start again with a viscosity, unless the error is
            already under this.
        viscous_length: The first viscosity, over the largest wave speed and the longest axis.
        viscosity_ratio: Each level divides the viscosity by this.
        viscous_tolerance: That of the first viscous level. It falls like the error that the
            viscosity causes, with its square root.
        viscous_degree: The highest degree of the B-splines in a viscous level.
        viscous_conservation_factor: It multiplies the extra weight of the integral form there.
    """

    min_error_factor: float = 0.3
    max_error_factor: float = 3.0
    max_regular_difference: float = 0.1
    max_stagnant_difference: float = 1e-3
    work_limits: tuple[tuple[float, float], ...] = ((1e-3, 60), (2e-2, 120), (math.inf, 1000))
    max_steady_work: float = 250.0
    max_viscous_work: float = 130.0
    max_level_work: float = 900.0
    work_ratios: tuple[float, float] = (1.5, 5.0)
    max_failures: int = 3
    max_guess_error: float = 0.5
    guess_perturbation: float = 0.1
    shock_width: float = 2e-4
    max_viscous_error: float = 1e-3
    viscous_length: float = 2e-3
    viscosity_ratio: float = 2.5
    viscous_tolerance: float = 3.5e-3
    viscous_degree: int = 4
    viscous_conservation_factor: float = 2.5


@dataclass
class LevelState:
    """All that the levels need to continue.

    Attributes:
        level: The number of the one that is being solved.
        marching: Its state.
        windows: The solution so far, from the last complete level or else the last one.
        previous_windows: The solution before that.
        mesh: That on which a steady problem's next level starts.
        is_complete: Whether `windows` solve the whole problem.
        differences: The relative difference of each solution from the one before.
        works: The work of each level that has ended.
        failure_count: The levels in a row in which Gauss-Newton has failed.
        viscosity: That of the level, or 0.
        is_finished: Whether no further level follows.
    """

    level: int = 0
    marching: MarchingState = field(default_factory=MarchingState)
    windows: tuple[Window, ...] = ()
    previous_windows: tuple[Window, ...] = ()
    mesh: Mesh = ()
    is_complete: bool = False
    differences: tuple[float, ...] = ()
    works: tuple[float, ...] = ()
    failure_count: int = 0
    viscosity: float = 0.0
    is_finished: bool = False


class LevelSequence:
    """Solves `problem`, in the user's units, until the estimated error is under `tolerance`.

    `fields` has each field's typical value and variation. `state` is updated in place. Fitted
    constants have the values in `problem.unknowns`.
    """

    options = LevelOptions()

    def __init__(
        self, problem: PDE, fields: AffineMap, tolerance: float, state: LevelState
    ) -> None:
        self._problem, self._fields, self._tolerance, self.state = problem, fields, tolerance, state
        self._formulation = Formulation(add_viscosity(problem) if state.viscosity else problem)
        self.is_transient = self._formulation.is_transient
        self._points = self._sample_points()
        self._solve = self._create_solve()

    @property
    def work(self) -> float:
        """The work of all levels so far."""
        return sum(self.state.works) + self.state.marching.work

    @property
    def error(self) -> float:
        """The estimated error of `state.windows`: the largest over the fields, relative to each."""
        state = self.state
        return state.differences[-1] * self._compute_error_factor() if state.differences else 1.0

    def advance(self) -> None:
        """Attempt one window, and start the next level if that ends this one."""
        self._solve.advance()
        if self._has_shock():
            self._add_viscosity()
        elif self.state.marching.is_finished:
            self._finish_level()

    def estimate_errors(self) -> ErrorProfile:
        """Return the errors of `state.windows`. Where none is known, it equals the field's size."""
        profile = self._compare_solutions()
        return replace(profile, errors=profile.errors * self._compute_error_factor())

    def _create_solve(self) -> MarchingSolve:
        formulation, state, options = self._formulation, self.state, self.options
        tolerance = compute_level_tolerance(formulation, state.level)
        resolution = Resolution.from_tolerance(formulation, tolerance)
        if state.viscosity:
            tolerance = options.viscous_tolerance / options.viscosity_ratio ** (state.level / 2)
            degree = options.viscous_degree
            resolution = replace(
                resolution,
                tolerance=tolerance,
                conservation_factor=options.viscous_conservation_factor,
                space_degree=min(degree, resolution.space_degree),
                time_degree=min(degree + 1, resolution.time_degree),
            )
        guess = None
        is_reliable = self.error < options.max_guess_error or not has_convection(self._problem)
        if not self.is_transient and state.is_complete and is_reliable:
            guess = state.windows[0].interpolate_on(state.mesh)
            # A mode that the solver cannot determine would otherwise be the same in both levels.
            deviations = guess.coefficients - guess.coefficients.mean(axis=0)
            guess = replace(
                guess, coefficients=guess.coefficients - options.guess_perturbation * deviations
            )
        return MarchingSolve(
            formulation,
            self._fields,
            resolution,
            {**self._problem.unknowns, VISCOSITY: state.viscosity},
            options.max_level_work,
            guess,
            state=state.marching,
        )

    def _has_shock(self) -> bool:
        state = self.state
        widths = [axis.widths.min() / axis.length for axis in state.marching.mesh]
        is_narrow = min(widths, default=1) < self.options.shock_width
        is_inviscid = self.is_transient and not state.viscosity
        return is_narrow and is_inviscid and is_first_order_system(self._problem)

    def _add_viscosity(self) -> None:
        state, problem = self.state, self._problem
        if self.error < self.options.max_viscous_error:
            state.is_finished = True
            return
        assert state.marching.initial
        points = self._points.reshape(-1, len(problem.axes))
        windows = tuple(state.marching.windows[-1:]) or (state.marching.initial,)
        speed = estimate_wave_speed(
            problem, points, SplineSolution(windows, False).evaluate(points)
        )
        length = problem.region.span[:-1].max()
        speed = max(speed, length / problem.region.span[-1] * self.options.viscous_length)
        state.works += (state.marching.work,)
        state.level, state.failure_count, state.marching = 0, 0, MarchingState()
        state.viscosity = self.options.viscous_length * length * speed
        self._formulation = Formulation(add_viscosity(problem))
        self._solve = self._create_solve()

    def _finish_level(self) -> None:
        state, options, marching = self.state, self.options, self.state.marching
        state.works += (marching.work,)
        has_failed = not (marching.is_complete or marching.is_over_limit)
        state.failure_count = state.failure_count + 1 if has_failed else 0
        if marching.is_complete or (marching.windows and not state.is_complete):
            # A steady solve that failed is no reference.
            has_reference = self.is_transient or state.is_complete
            state.previous_windows = state.windows if has_reference else ()
            state.windows, state.is_complete = tuple(marching.windows), marching.is_complete
            state.mesh = marching.mesh
            if state.previous_windows:
                state.differences += (self._compute_difference(),)
        state.level, state.marching = state.level + 1, MarchingState()
        state.viscosity /= options.viscosity_ratio
        work_ratio = np.clip(marching.work / (state.works[-2:][0] + 1e-300), *options.work_ratios)
        work_limit = next(limit for error, limit in options.work_limits if self.error <= error)
        if not self.is_transient:
            work_limit = min(work_limit, options.max_steady_work)
        if state.viscosity:
            work_limit = min(work_limit, options.max_viscous_work)
        next_tolerance = compute_level_tolerance(self._formulation, state.level)
        state.is_finished = bool(
            self.error <= self._tolerance
            or state.failure_count >= options.max_failures
            or marching.is_over_limit
            or self._has_stagnated()
            or (next_tolerance < MIN_TOLERANCE and not state.viscosity)
            or self.work + work_ratio * marching.work > work_limit
        )
        self._solve = self._create_solve()

    def _has_stagnated(self) -> bool:
        """Return whether the differences are small, and the last two have not fallen."""
        recent = self.state.differences[-3:]
        is_regular = len(recent) == 3 and max(recent) < self.options.max_stagnant_difference
        return is_regular and min(recent[1:]) > recent[0] / REFINEMENT_FACTOR

    def _compute_error_factor(self) -> float:
        """Return the sum of the differences to come, over the last, if they fall geometrically."""
        options, differences = self.options, self.state.differences
        if len(differences) < 2 or not self.state.is_complete:
            return 1.0
        if self.state.failure_count:  # a finer level is too ill-conditioned, so these may be too
            return options.max_error_factor
        # One small difference may be chance, so the ratio before counts too once it is meaningful.
        recent = np.array(differences[-3:]) + 1e-300
        recent = recent if recent[0] < options.max_regular_difference else recent[-2:]
        ratio = float((recent[1:] / recent[:-1]).max())
        factor = ratio / (1 - ratio) if ratio < 1 else options.max_error_factor
        return min(max(factor, options.min_error_factor), options.max_error_factor)

    def _compute_difference(self) -> float:
        profile, typical = self._compare_solutions(), np.abs(self._fields.scale)
        sizes = profile.compute_rms(profile.sizes)
        # A field is measured against its variation if it has a large offset.
        variations = sizes - np.abs(self._fields.shift)
        sizes = sizes.clip(max=variations.clip(min=typical))
        floors = _MIN_RELATIVE_SIZE * typical * min(1, (sizes / typical).max()) + 1e-300
        differences = profile.compute_rms(profile.errors) / np.maximum(sizes, floors)
        return float(np.nan_to_num(differences, nan=1).max())

    def _compare_solutions(self) -> ErrorProfile:
        """Return the RMS difference of the last two solutions, and the RMS value of the last."""
        state, problem, points = self.state, self._problem, self._points
        values, previous = (
            SplineSolution(windows, False).evaluate(points.reshape(-1, points.shape[3]))
            for windows in (state.windows, state.previous_windows or state.windows)
        )
        values = values.reshape(*points.shape[:3], -1)
        differences = values - previous.reshape(values.shape)
        for gauge_field in find_gauge_fields(problem):
            differences[..., gauge_field] -= differences[..., gauge_field].mean(2, keepdims=True)
        errors, sizes = (np.sqrt(np.mean(each**2, axis=(1, 2))) for each in (differences, values))
        start, end = problem.domain["t"] if self.is_transient else (0.0, 1.0)
        times = np.linspace(start, end, len(points) + 1)[1:]
        is_unknown = np.full(len(times), not state.previous_windows)
        if self.is_transient and state.previous_windows:
            is_unknown = times > min(state.windows[-1].end, state.previous_windows[-1].end)
        errors[is_unknown] = np.maximum(sizes, np.abs(self._fields.scale))[is_unknown]
        return ErrorProfile(start, times, errors, sizes)

    def _sample_points(self) -> np.ndarray:
        """Return the points of a comparison, (intervals, times, points at each time, axes)."""
        problem, rng = self._problem, np.random.default_rng(0)
        shape = (_INTERVAL_COUNT, _TIMES_PER_INTERVAL) if self.is_transient else (1, 1)
        points = problem.sample_interior(_POINT_COUNT // math.prod(shape) * math.prod(shape), rng)
        points = points.reshape(*shape, -1, len(problem.axes))
        if self.is_transient:
            # Without space, each point has its own time.
            offsets = rng.random((*shape, 1) if len(problem.axes) > 1 else points.shape[:3])
            fractions = (np.arange(_INTERVAL_COUNT)[:, None, None] + offsets) / _INTERVAL_COUNT
            points[..., -1] = problem.low[-1] + problem.region.span[-1] * fractions
        return points
