"""One solve at one resolution: a window at a time, each on a mesh that adapts to it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from lossjump.core.pde.units import AffineMap
from lossjump.core.splines.adaptation import (
    MeshProposal,
    compute_space_indicators,
    create_uniform_mesh,
    propose_mesh,
    refine_by_residuals,
)
from lossjump.core.splines.collocation import Collocation
from lossjump.core.splines.diffusion import DIFFUSION_FACTOR, compute_diffusion_factors
from lossjump.core.splines.formulation import Formulation, Term
from lossjump.core.splines.newton import (
    FieldScaling,
    NewtonResult,
    compute_sensitivities,
    run_newton,
)
from lossjump.core.splines.resolution import REFINEMENT_FACTOR, Resolution
from lossjump.core.splines.solution import SplineSolution
from lossjump.core.splines.system import WindowSystem
from lossjump.core.splines.window import Mesh, Window, interpolate_function
from lossjump.core.splines.work import WorkCounter, WorkLimitError

type InitialGuess = Callable[[np.ndarray], np.ndarray]  # points (n, axes) to values (n, fields)

# The smallest scale of a field, relative to the fields' sizes: those at the start for a PDE, whose
# small fields may be discretization error; the current ones for an ODE, times 1 / tolerance.
_PDE_FLOOR, _ODE_FLOOR = 1e-2, 1e-14
_SECOND_TERM_WEIGHT = 0.2  # the highest polynomial alone vanishes if the solution has a symmetry
_MIN_LEVEL = 1e-30  # of the fields' sizes, relative to the typical ones


@dataclass(frozen=True)
class MarchingOptions:
    """How the windows and the mesh adapt. A duration is a fraction of the time interval.

    Attributes:
        safety_factor: The next window is this fraction of the longest that would be accepted.
        max_growth: It is at most this many times longer than the last.
        max_shrinkage: It is at most this many times shorter, as it is if Gauss-Newton failed.
        min_duration: The solve ends, incomplete, if a shorter window is needed.
        short_duration: A shorter window of a PDE has a tolerance that is higher by the square
            root of that ratio. Otherwise no window could resolve a jump in a condition.
        max_refinement: A window is solved again if an element is this many times too wide.
        max_adaptations: The most times that one window is solved again.
        error_floor_fraction: A window need not be more accurate in time than this fraction of the
            space indicators that the limit on elements leaves.
    """

    safety_factor: float = 0.85
    max_growth: float = 3.0
    max_shrinkage: float = 4.0
    min_duration: float = 1e-18
    short_duration: float = 1e-3
    max_refinement: float = 1.45
    max_adaptations: int = 12
    error_floor_fraction: float = 0.1


@dataclass
class MarchingState:
    """All that a solve needs to continue.

    Attributes:
        windows: Those that were accepted.
        initial: The fields at the start, from the initial conditions.
        mesh: That of the next window, or of a steady problem's next level.
        duration: That of the next window, in the user's units.
        error_floor: The lowest useful tolerance on that mesh.
        is_finished: Whether the solve has ended.
        is_complete: Whether it ended with a solution of the whole problem.
        is_over_limit: Whether it ended at the limit on work or memory.
        work: Its cost so far.
    """

    windows: list[Window] = field(default_factory=list)
    initial: Window | None = None
    mesh: Mesh = ()
    duration: float = 0.0
    error_floor: float = 0.0
    is_finished: bool = False
    is_complete: bool = False
    is_over_limit: bool = False
    work: float = 0.0


class _Attempt(NamedTuple):
    """The `result` for `system`. `time_ratio` is its time indicator over the tolerance."""

    system: WindowSystem
    result: NewtonResult
    time_ratio: float
    mesh: Mesh  # the proposal for the next window

    @property
    def is_accepted(self) -> bool:
        return self.result.is_converged and self.time_ratio <= 1


@dataclass
class MarchingSolve:
    """Solves `formulation` at `resolution`, one `advance` at a time.

    Attributes:
        fields: The typical value and variation of each field.
        constants: The value of each symbol that is no axis or field.
        max_work: The solve ends, incomplete, before it exceeds this.
        initial_guess: Where a steady solve starts. A `Window` gives the first mesh too.
        with_sensitivities: Whether to differentiate the solution by the fitted constants.
        state: Is updated in place.
    """

    formulation: Formulation
    fields: AffineMap
    resolution: Resolution
    constants: Mapping[str, float]
    max_work: float
    initial_guess: InitialGuess | Window | None = None
    with_sensitivities: bool = False
    state: MarchingState = field(default_factory=MarchingState)
    options: MarchingOptions = field(default_factory=MarchingOptions)

    def __post_init__(self) -> None:
        self._work = WorkCounter(self.max_work, self.state.work)
        self._collocations: dict[Term, Collocation] = {}
        self._sensitivities: list[list[Window]] = []

    def get_solution(self) -> SplineSolution:
        """Return the windows so far."""
        state = self.state
        return SplineSolution(
            tuple(state.windows), state.is_complete, tuple(self._sensitivities), state.work
        )

    def advance(self) -> None:
        """Solve a steady problem, fit the initial conditions, or attempt the next window."""
        state = self.state
        try:
            with np.errstate(all="ignore"), _get_thread_controller().limit(limits=1):
                if not self.formulation.is_transient:
                    self._solve_steady()
                elif state.initial is None:
                    self._fit_initial_values()
                else:
                    self._attempt_window()
        except WorkLimitError:
            state.is_finished = state.is_over_limit = True
        state.work = self._work.total

    def _solve_steady(self) -> None:
        formulation, guess, factors = self.formulation, self._create_guess(), list[float]()
        if self.initial_guess is None:
            factors = compute_diffusion_factors(formulation.problem, self.fields, self.constants)
        for factor in (*factors, 1.0):
            self.constants = {**self.constants, DIFFUSION_FACTOR: factor}
            attempt = self._solve_adaptively(formulation.terms, guess)
            guess = attempt.result.window
        self._accept_window(attempt)
        if attempt.is_accepted:
            squares = attempt.system.sum_squares_by_element(guess.coefficients)
            self.state.mesh = refine_by_residuals(guess.mesh, squares, REFINEMENT_FACTOR)
        self.state.is_finished, self.state.is_complete = True, attempt.is_accepted

    def _fit_initial_values(self) -> None:
        state, problem, initial = self.state, self.formulation.problem, self._create_guess()
        initial = replace(initial, start=problem.low[-1], end=problem.low[-1])
        if terms := self.formulation.initial_value_terms:
            initial = self._solve_adaptively(terms, initial).result.window
        state.initial, state.mesh = initial, initial.mesh
        state.duration = problem.region.span[-1] / self.resolution.min_window_count / 10

    def _attempt_window(self) -> None:
        formulation, state, options = self.formulation, self.state, self.options
        assert state.initial
        previous = state.windows[-1] if state.windows else None
        last, end_time = previous or state.initial, formulation.problem.high[-1]
        guess = last.extend_to(self._choose_end(last.end), self.resolution.time_degree)
        first_terms = [formulation.continuity_term] if previous else formulation.initial_terms
        terms = [*formulation.terms, *first_terms]
        attempt = self._solve_adaptively(terms, guess.interpolate_on(state.mesh), previous)
        exponent = -1 / self.resolution.time_degree
        factor = options.safety_factor * (attempt.time_ratio + 1e-300) ** exponent
        factor *= attempt.is_accepted or previous is not None  # the start may be singular
        duration = guess.end - guess.start
        duration *= min(max(factor, 1 / options.max_shrinkage), options.max_growth)
        state.mesh = attempt.mesh
        if attempt.is_accepted:
            self._accept_window(attempt)
            state.is_finished = state.is_complete = guess.end == end_time
        span = formulation.problem.region.span[-1]
        state.duration = min(duration, span / self.resolution.min_window_count)
        min_duration = max(options.min_duration * span, 64 * math.ulp(last.end))
        state.is_finished |= not attempt.is_accepted and duration < min_duration

    def _choose_end(self, start: float) -> float:
        """Return the end of the window from `start`: the next feature, if that is near."""
        features, end_time = self.formulation.features[-1], self.formulation.problem.high[-1]
        stop, duration = (
            float(features[features > start].min(initial=end_time)),
            self.state.duration,
        )
        if stop - start <= duration / self.options.safety_factor**0.5:
            return stop
        return start + min(duration, (stop - start) / 2)

    def _accept_window(self, attempt: _Attempt) -> None:
        window = attempt.result.window
        if self.with_sensitivities and attempt.is_accepted:
            previous = self._sensitivities[-1] if self._sensitivities else []
            self._sensitivities.append(
                compute_sensitivities(self.formulation, attempt.system, window, previous)
            )
        self.state.windows.append(window)

    def _solve_adaptively(
        self, terms: Sequence[Term], guess: Window, previous: Window | None = None
    ) -> _Attempt:
        """Solve `terms` from `guess`, and again on finer meshes while its own is too coarse."""
        formulation, options, scaling = self.formulation, self.options, self._create_scaling()
        tolerance = self.resolution.tolerance
        if guess.mesh and guess.end > guess.start:
            duration = (guess.end - guess.start) / formulation.problem.region.span[-1]
            tolerance *= max(1, options.short_duration / duration) ** 0.5
        for _ in range(options.max_adaptations):
            collocations = [self._get_collocation(term, guess.mesh) for term in terms]
            system = WindowSystem(
                formulation,
                collocations,
                guess,
                self.constants,
                self._work,
                previous,
                self.resolution.conservation_factor,
            )
            result = run_newton(system, scaling, max(tolerance, self.state.error_floor))
            if not result.is_converged and guess.end > guess.start:
                return _Attempt(system, result, math.inf, guess.mesh)
            proposal = self._propose_mesh(system, result, tolerance)
            self.state.error_floor = options.error_floor_fraction * proposal.error_floor
            time_tolerance = max(tolerance, self.state.error_floor)
            time_ratio = _compute_time_indicator(system, result) / time_tolerance
            if time_ratio > 1:
                return _Attempt(system, result, time_ratio, guess.mesh)
            if proposal.refinement < options.max_refinement:
                break
            guess = result.window.interpolate_on(proposal.mesh)
        return _Attempt(system, result, time_ratio, proposal.mesh)

    def _propose_mesh(
        self, system: WindowSystem, result: NewtonResult, tolerance: float
    ) -> MeshProposal:
        window = result.window
        if not window.mesh:
            return MeshProposal((), 0.0, 0.0)
        self._work.add_work(calls=20, entries=50 * window.coefficients.size)
        indicators = compute_space_indicators(self.formulation, window, result.scales)
        # A layer that is far thinner than its element leaves the solution smooth.
        for term in system.terms:
            if (face := term.term.region.face) and not term.term.is_initial:
                error = term.compute_boundary_error(term.create_scope(window.coefficients))
                end = 0 if face[1] == window.mesh[face[0]].breakpoints[0] else -1
                indicators[face[0]][end] = max(indicators[face[0]][end], error)
        limits, edges = self.resolution.mesh_limits, self.formulation.cut_edges
        return propose_mesh(window.mesh, indicators, tolerance, limits, edges)

    def _get_collocation(self, term: Term, mesh: Mesh) -> Collocation:
        if term not in self._collocations or self._collocations[term].mesh != mesh:
            self._collocations.pop(term, None)
            self._collocations[term] = Collocation(self.formulation, term, mesh)
        return self._collocations[term]

    def _create_scaling(self) -> FieldScaling:
        """Return the scaling for the fields at the start or, in an ODE, in the last window."""
        typical, state = np.abs(self.fields.scale), self.state
        if state.initial is None:
            return FieldScaling(typical, _PDE_FLOOR * typical, max_floor_ratio=_PDE_FLOOR)
        is_ode = not self.formulation.space_count
        reference = state.windows[-1] if is_ode and state.windows else state.initial
        level = (np.abs(reference.coefficients).max(axis=(0, 2)) / typical).max()
        if level <= _MIN_LEVEL:  # only the sources and conditions drive the fields
            return FieldScaling(typical, typical)
        fraction = min(_ODE_FLOOR / self.resolution.tolerance, _PDE_FLOOR) if is_ode else _PDE_FLOOR
        return FieldScaling(typical, fraction * min(level, 1) * typical)

    def _create_guess(self) -> Window:
        """Return `initial_guess` as a window, or else fields with their typical values."""
        formulation, resolution, guess = self.formulation, self.resolution, self.initial_guess
        if isinstance(guess, Window):
            return guess
        mesh = create_uniform_mesh(
            formulation.problem,
            formulation.space_count,
            resolution.space_degree,
            resolution.mesh_limits,
        )
        if guess and not formulation.is_transient:
            return interpolate_function(guess, mesh)
        values = np.tile(self.fields.shift, (math.prod(axis.size for axis in mesh), 1))
        return Window(mesh, 0.0, 0.0, values[..., None])


@cache
def _get_thread_controller() -> ThreadpoolController:
    """The matrices are small, so BLAS threads gain nothing, and lose 20-fold on a busy machine."""
    return ThreadpoolController()


def _compute_time_indicator(system: WindowSystem, result: NewtonResult) -> float:
    """Return the largest RMS, over a field's scale, of the two highest polynomials of `result`."""
    window = result.window
    if window.start == window.end:
        return 0.0
    tail = window.coefficients.copy()
    tail[..., :-2] = 0
    tail[..., -2] *= _SECOND_TERM_WEIGHT
    indicator = float((system.measure_fields(tail)[0] / result.scales).max())
    # In an ODE, the residuals have no other cause than the window's length.
    return indicator if window.mesh else max(indicator, result.residual_norm)
