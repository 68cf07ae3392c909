"""The degrees and the limits that follow from a solve's tolerance."""

from dataclasses import dataclass
from typing import NamedTuple

from lossjump.core.splines.adaptation import MeshLimits
from lossjump.core.splines.diffusion import has_convection
from lossjump.core.splines.formulation import Formulation


class _Discretization(NamedTuple):
    """The degrees, and at level 0: the tolerance, the fewest elements per axis, the most in all."""

    space_degree: int
    time_degree: int
    tolerance: float
    min_count: float
    max_count: float


# By the number of space axes.
_DISCRETIZATIONS = {
    0: _Discretization(0, 15, 1e-4, 1, 1),
    1: _Discretization(7, 7, 1e-2, 6, 120),
    2: _Discretization(4, 4, 1e-2, 6, 24**2),
    3: _Discretization(3, 3, 1e-2, 4, 8**3),
}
MAX_SPACE_COUNT = max(_DISCRETIZATIONS)
_EXTRA_DEGREE = 2  # the degree exceeds the order of the equations by at least this
REFINEMENT_FACTOR = 1.5  # of the widths of elements and windows, from one level to the next
_MIN_WINDOW_COUNT = 3  # at level 0
_MIN_WIDTH = 1e-7  # of an element at level 0, as a fraction of its axis
_CONSERVATION_EXPONENT, _MAX_CONSERVATION_FACTOR = 5, 4000
MIN_TOLERANCE = 3e-14  # rounding errors keep the indicators from going much lower


@dataclass(frozen=True)
class Resolution:
    """The settings of one solve.

    Every bound tightens with the tolerance, so two solves never share a discretization, and their
    difference measures the error.

    Attributes:
        tolerance: The target of the error indicators.
        space_degree: That of the B-splines.
        time_degree: That of the polynomials in a window.
        mesh_limits: The bounds of the mesh.
        min_window_count: No window is longer than the time interval over this.
        conservation_factor: Multiplies the conservation weight. With a fixed weight, the levels
            can agree on a solution that loses part of its load, as a clamped beam's do.
    """

    tolerance: float
    space_degree: int
    time_degree: int
    mesh_limits: MeshLimits
    min_window_count: float
    conservation_factor: float = 1.0

    @classmethod
    def from_tolerance(cls, formulation: Formulation, tolerance: float) -> "Resolution":
        """Return the settings for solving `formulation` to `tolerance`."""
        base = _choose_discretization(formulation)
        order = 1 + (base.space_degree or base.time_degree)
        factor = max(base.tolerance / tolerance, 1) ** (1 / order)
        max_count = base.max_count * factor**formulation.space_count
        limits = MeshLimits(
            base.min_count * factor**0.5, max_count, _MIN_WIDTH / factor, 1 / factor
        )
        window_count = _MIN_WINDOW_COUNT * factor**0.5
        is_static = not (formulation.is_transient or has_convection(formulation.problem))
        exponent = _CONSERVATION_EXPONENT * (is_static and formulation.space_count > 1)
        conservation_factor = min(factor**exponent, _MAX_CONSERVATION_FACTOR)
        degrees = base.space_degree, base.time_degree
        return cls(tolerance, *degrees, limits, window_count, conservation_factor)


def compute_level_tolerance(formulation: Formulation, level: int) -> float:
    """Return the tolerance of solve number `level` of `formulation`, counted from 0."""
    base = _choose_discretization(formulation)
    order = 1 + (base.space_degree or base.time_degree)
    return float(base.tolerance / REFINEMENT_FACTOR ** (order * level))


def _choose_discretization(formulation: Formulation) -> _Discretization:
    base, space_count = _DISCRETIZATIONS[formulation.space_count], formulation.space_count
    orders = [
        derivative.multi_index.count(axis)
        for derivative in formulation.terms[0].derivatives.values()
        for axis in range(space_count)
    ]
    degree = max(base.space_degree, max(orders, default=-_EXTRA_DEGREE) + _EXTRA_DEGREE)
    return base._replace(space_degree=degree)
