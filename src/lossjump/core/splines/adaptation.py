"""Error indicators of a window, and the mesh that equidistributes them (de Boor's method)."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lossjump.core.pde.grids import make_cartesian_grid
from lossjump.core.pde.problem import PDE
from lossjump.core.splines.basis import SplineAxis
from lossjump.core.splines.formulation import Formulation
from lossjump.core.splines.geometry import CutEdges
from lossjump.core.splines.window import Mesh, Window, find_elements, multiply_along_axis

_TIME_FRACTIONS = np.linspace(0, 1, 5)  # of a window, at which its indicators are computed
_CONCENTRATION_RATIO = 3  # residuals are concentrated where their sum is this many times the mean
_SUBDIVISION_COUNT = 8  # of each element, for the integral of the element density


@dataclass(frozen=True)
class MeshOptions:
    """How a mesh follows the error indicators.

    Attributes:
        max_refinement: One adaptation divides an element's width by at most this.
        max_coarsening: It multiplies the width by at most this.
        max_width_slope: The width grows by at most this much per unit of distance.
        narrow_fraction: An element under this fraction of its axis has a tolerance that is higher
            by the square root of that ratio, since it adds less to the RMS error.
        min_gain: An axis is kept unless an element is this many times too wide.
        min_limited_gain: The same at the limit on elements, where each transfer to a new mesh
            adds an error above the tolerance.
        max_surplus: An axis also changes if it has this many times too many elements.
    """

    max_refinement: float = 3.0
    max_coarsening: float = 1.5
    max_width_slope: float = 0.35
    narrow_fraction: float = 0.01
    min_gain: float = 1.15
    min_limited_gain: float = 1.35
    max_surplus: float = 1.25


@dataclass(frozen=True)
class MeshLimits:
    """The bounds of a mesh.

    Attributes:
        min_count: No element is wider than its axis over this.
        max_count: The most elements in all.
        min_width: No element is narrower than this fraction of its axis.
        max_turn: No element on a cut's edge is wider than this times its radius of curvature.
    """

    min_count: float
    max_count: float
    min_width: float
    max_turn: float


class MeshProposal(NamedTuple):
    """A `mesh`, and the largest factor by which it narrows an element.

    `error_floor` is the RMS indicator that remains if the limit on elements is reached, else 0.
    """

    mesh: Mesh
    refinement: float
    error_floor: float


def compute_space_indicators(
    formulation: Formulation, window: Window, scales: np.ndarray
) -> list[np.ndarray]:
    """Return for each axis the error indicator of each element of `window`, over `scales`.

    It is |d^(p+1) u| (h / pi)^(p+1) for the degree p and the width h, from the jumps of the p-th
    derivative: the amplitude of a wave that has one element per half period. It is the largest
    over the fields and times, and the RMS along the other axes, outside the cuts of `formulation`.
    """
    mesh, indicators = window.mesh, []
    centers = [axis.breakpoints[:-1] + axis.widths / 2 for axis in mesh]
    volumes = _compute_volumes(formulation, mesh, centers)
    fractions = _TIME_FRACTIONS if window.end > window.start else _TIME_FRACTIONS[:1]
    tensor = window.tensor @ window.tabulate_time(fractions, 0).T / scales[:, None]
    for index, axis in enumerate(mesh):
        derivatives = tensor
        for other, (other_axis, points) in enumerate(zip(mesh, centers, strict=True)):
            matrix = other_axis.build_matrix(points, axis.degree if other == index else 0)
            derivatives = multiply_along_axis(matrix, derivatives, other)
        # Entry i belongs to the breakpoint between the elements i - 1 and i.
        jumps = np.abs(derivatives - np.roll(derivatives, 1, index)).max(axis=(-1, -2))
        weights = np.sqrt(volumes * np.roll(volumes, 1, index))
        other_axes = tuple(set(range(len(mesh))) - {index})
        squares = (jumps**2 * weights).sum(other_axes) / (weights.sum(other_axes) + 1e-300)
        left = np.sqrt(squares) / ((axis.widths + np.roll(axis.widths, 1)) / 2)
        right = np.roll(left, -1)
        if not axis.is_periodic:
            left[0], right[-1] = right[0], left[-1]
        indicators.append(np.maximum(left, right) * (axis.widths / math.pi) ** (axis.degree + 1))
    return indicators


def _compute_volumes(formulation: Formulation, mesh: Mesh, centers: list[np.ndarray]) -> np.ndarray:
    """Return each element's volume, or 0 if a cut reaches into it."""
    problem, volumes = formulation.problem, np.ones(())
    for axis in mesh:
        volumes = volumes[..., None] * axis.widths
    if not problem.excluded_regions:
        return volumes
    volumes[*find_elements(mesh, formulation.cut_edges.points).T] = 0
    times = [np.array(problem.low[-1:])] * formulation.is_transient
    is_inside = problem.contains(make_cartesian_grid([*centers, *times]), 0)
    return volumes * is_inside.reshape(volumes.shape)


def create_uniform_mesh(problem: PDE, axis_count: int, degree: int, limits: MeshLimits) -> Mesh:
    """Return the coarsest mesh of `degree` within `limits`, on `axis_count` axes of `problem`."""
    count = max(math.ceil(limits.min_count), 2)
    return tuple(
        SplineAxis(
            np.linspace(low, high, max(count, (degree + 1) * (index in problem.periodic)) + 1),
            degree,
            index in problem.periodic,
        )
        for index, (low, high) in enumerate([*problem.domain.values()][:axis_count])
    )


def propose_mesh(
    mesh: Mesh, indicators: list[np.ndarray], tolerance: float, limits: MeshLimits, edges: CutEdges
) -> MeshProposal:
    """Return the mesh within `limits` on which the `indicators` of `mesh` meet `tolerance`.

    It also resolves the curvature of the cuts' `edges`.
    """
    options, targets, counts = MeshOptions(), [], []
    for axis, indicator, coordinates in zip(mesh, indicators, edges.points.T, strict=True):
        relief = np.sqrt(options.narrow_fraction * axis.length / axis.widths).clip(min=1)
        ratios = (indicator / (tolerance * relief) + 1e-300) ** (1 / (axis.degree + 1))
        targets.append(axis.widths / ratios)
        np.minimum.at(targets[-1], axis.find_elements(coordinates), limits.max_turn * edges.radii)
    surplus = 1.0
    # Widening all elements by one factor keeps the indicators equal. The bounds interfere, so the
    # factor is found by iteration.
    for _ in range(_SUBDIVISION_COUNT):
        pairs = zip(mesh, targets, strict=True)
        counts = [_integrate_density(axis, surplus * target, limits) for axis, target in pairs]
        excess = math.prod(count[-1] for count in counts) / limits.max_count
        if excess <= 1:
            break
        surplus *= 1.02 * excess ** (1 / len(mesh))
    axes, refinement = [], 0.0
    min_gain = options.min_limited_gain if surplus > 1 else options.min_gain
    for axis, count in zip(mesh, counts, strict=True):
        gain = float(np.diff(count[::_SUBDIVISION_COUNT]).max())
        is_kept = gain < min_gain and len(axis.widths) < options.max_surplus * (count[-1] + 1)
        axes.append(axis if is_kept else _distribute_breakpoints(axis, count))
        refinement = max(refinement, gain)
    errors = [
        np.average(e**2, weights=a.widths) ** 0.5 for a, e in zip(mesh, indicators, strict=True)
    ]
    return MeshProposal(tuple(axes), refinement, max(errors) if surplus > 1 else 0.0)


def refine_by_residuals(mesh: Mesh, squares: list[np.ndarray], factor: float) -> Mesh:
    """Return `mesh` finer by `factor`, and by more where the residuals are concentrated.

    `squares` has for each axis the sum of the squared residuals in each element. Under uniform
    refinement, least squares can converge to a wrong solution that lacks a corner's singularity.
    """
    axes, limits = [], MeshLimits(1, math.inf, 0, math.inf)
    for axis, sums in zip(mesh, squares, strict=True):
        boosts = (sums / (_CONCENTRATION_RATIO * sums.mean() + 1e-300)).clip(min=1)
        counts = factor * _integrate_density(axis, axis.widths / boosts, limits)
        axes.append(_distribute_breakpoints(axis, counts))
    return tuple(axes)


def _subdivide_elements(axis: SplineAxis) -> np.ndarray:
    """Return the breakpoints of `axis` with `_SUBDIVISION_COUNT` intervals in each element."""
    positions = np.arange(len(axis.widths) * _SUBDIVISION_COUNT + 1) / _SUBDIVISION_COUNT
    return np.interp(positions, np.arange(len(axis.breakpoints)), axis.breakpoints)


def _integrate_density(axis: SplineAxis, widths: np.ndarray, limits: MeshLimits) -> np.ndarray:
    """Return the number of new elements up to each point of `_subdivide_elements(axis)`.

    `widths` has the target width in each element of `axis`, which is first bounded and smoothed.
    """
    options, edges = MeshOptions(), _subdivide_elements(axis)
    widths = widths.clip(axis.widths / options.max_refinement, axis.widths * options.max_coarsening)
    min_count = max(limits.min_count, (axis.degree + 1) * axis.is_periodic)
    widths = widths.clip(limits.min_width * axis.length, axis.length / min_count)
    widths, centers = widths.repeat(_SUBDIVISION_COUNT), (edges[1:] + edges[:-1]) / 2
    periods = np.arange(-axis.is_periodic, axis.is_periodic + 1)[:, None]
    ramp = options.max_width_slope * (centers - edges[0] + axis.length * periods).ravel()
    widths = np.tile(widths, len(periods))
    widths = np.minimum.accumulate(widths - ramp) + ramp
    widths = np.minimum.accumulate((widths + ramp)[::-1])[::-1] - ramp
    widths = widths.reshape(len(periods), -1)[len(periods) // 2]
    return np.cumulative_sum(np.diff(edges) / widths, include_initial=True)


def _distribute_breakpoints(axis: SplineAxis, counts: np.ndarray) -> SplineAxis:
    """Return `axis` with the elements that `counts`, from `_integrate_density`, asks for."""
    levels = np.linspace(0, counts[-1], max(math.ceil(counts[-1] - 1e-6), 2) + 1)
    return replace(axis, breakpoints=np.interp(levels, counts, _subdivide_elements(axis)))
