"""The collocation points of a term on a mesh, in groups that each lie in one element."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from lossjump.core.pde.problem import MultiIndex
from lossjump.core.pde.region import ConditionRegion
from lossjump.core.splines.basis import SplineAxis, get_gauss_rule
from lossjump.core.splines.formulation import Formulation, Term
from lossjump.core.splines.geometry import sample_surface
from lossjump.core.splines.window import Mesh, find_elements, get_flat_indices, tabulate_basis

# Gauss points in each element along a bounded and a periodic axis, by the number of space axes. The
# end of an axis has more B-splines for each element.
_POINT_COUNTS = {1: (5, 4), 2: (3, 2), 3: (2, 2)}
_SURFACE_POINT_COUNT = 8  # in each element that a surface crosses
FEATURE_OFFSET = 1e-9  # moves a point off a jump or a pole, as a fraction of its element


@dataclass(frozen=True)
class AxisRule:
    """The `coordinates` and quadrature `weights` along one axis, each (elements, m)."""

    coordinates: np.ndarray
    weights: np.ndarray


class Collocation:
    """The points in space of `term` of `formulation`, and the basis of `mesh` at them.

    Attributes:
        rules: The factors of the points along each axis, or None if they lie on a surface.
        points: Shape (groups, m, space axes).
        normals: The same shape.
        weights: Quadrature weights, (groups, m), in which each element has the measure 1.
        widths: The size of each group's element, (groups, space axes).
        multi_indices: The space derivatives in `table`. The first is the value.
        indices: The basis functions that are nonzero in each group, (groups, local).
        table: Their derivatives at the points, (groups, multi_indices, m, local).
        scatter: The sparse matrix that sums the entries of `indices` by basis function.
    """

    def __init__(self, formulation: Formulation, term: Term, mesh: Mesh) -> None:
        self.term, self.mesh, self.rules = term, mesh, None
        if term.region.surface is None:
            self.rules = _create_rules(formulation, term.region, mesh)
            self.points, self.weights = _create_grid(self.rules)
            self.normals = np.zeros_like(self.points)
            if (face := term.region.face) and face[0] < len(mesh):
                self.normals[..., face[0]] = -1 if face[1] == mesh[face[0]].breakpoints[0] else 1
            if formulation.problem.excluded_regions:
                self._remove_excluded_points(formulation)
        else:
            self.points, self.normals = _sample_surface(formulation, term.region, mesh)
            self.weights = np.full(self.points.shape[:2], 1 / _SURFACE_POINT_COUNT)
        elements = find_elements(mesh, self.points[:, 0])
        self.widths = np.zeros(elements.shape)
        for index, axis in enumerate(mesh):
            self.widths[:, index] = axis.widths[elements[:, index]]
        space_parts = (self.get_space_part(each.multi_index) for each in term.derivatives.values())
        self.multi_indices = sorted({(), *space_parts})
        self.indices = get_flat_indices(mesh, elements)
        self.table = tabulate_basis(mesh, self.points, elements, self.multi_indices)
        count = self.indices.size
        self.scatter = sparse.csc_array(
            (np.ones(count), self.indices.ravel(), np.arange(count + 1)),
            shape=(math.prod(axis.size for axis in mesh), count),
        )

    def get_space_part(self, multi_index: MultiIndex) -> MultiIndex:
        """Return `multi_index` without its time derivatives."""
        return tuple(axis for axis in multi_index if axis < len(self.mesh))

    def _remove_excluded_points(self, formulation: Formulation) -> None:
        """Give the points in a cut no weight, and drop the groups that have no other."""
        problem, (group_count, size, space_count) = formulation.problem, self.points.shape
        points = np.tile(problem.low, (group_count * size, 1))
        points[:, :space_count] = self.points.reshape(-1, space_count)
        fixed = tuple(item for item in self.term.region.fixed_coordinates if item[0] < space_count)
        is_inside = problem.region.is_member(ConditionRegion(fixed_coordinates=fixed), points)
        is_inside = is_inside.reshape(group_count, size)
        # A formula need not be finite in a cut, so those points move onto one that is outside it.
        substitutes = self.points[np.arange(group_count), is_inside.argmax(axis=1), None]
        is_kept = is_inside.any(axis=1)
        self.points = np.where(is_inside[..., None], self.points, substitutes)[is_kept]
        self.weights, self.normals = (self.weights * is_inside)[is_kept], self.normals[is_kept]


def _create_rules(formulation: Formulation, region: ConditionRegion, mesh: Mesh) -> list[AxisRule]:
    fixed = dict(region.fixed_coordinates)
    return [
        AxisRule(np.full((1, 1), fixed[index]), np.ones((1, 1)))
        if index in fixed
        else _create_gauss_rule(
            axis, _POINT_COUNTS[len(mesh)][axis.is_periodic], formulation.features[index]
        )
        for index, axis in enumerate(mesh)
    ]


def _create_gauss_rule(axis: SplineAxis, point_count: int, features: np.ndarray) -> AxisRule:
    """Return Gauss points on `axis`. The nearest to each of `features` moves onto it."""
    nodes, weights = get_gauss_rule(point_count)
    fractions = np.tile(nodes, (len(axis.widths), 1))
    features = features[(features > axis.breakpoints[0]) & (features < axis.breakpoints[-1])]
    elements = axis.find_elements(features)
    positions = (features - axis.breakpoints[elements]) / axis.widths[elements]
    nearest = np.abs(positions[:, None] - nodes).argmin(axis=1)
    fractions[elements, nearest] = (positions + FEATURE_OFFSET).clip(max=1 - FEATURE_OFFSET)
    coordinates = axis.breakpoints[:-1, None] + axis.widths[:, None] * fractions
    return AxisRule(coordinates, np.broadcast_to(weights, fractions.shape))


def _create_grid(rules: Sequence[AxisRule]) -> tuple[np.ndarray, np.ndarray]:
    """Return the tensor product of `rules`: points (groups, m, axes) and weights (groups, m)."""
    shape = (*(len(rule.weights) for rule in rules), *(rule.weights.shape[1] for rule in rules))
    points, weights = np.empty((*shape, len(rules))), np.ones(shape)
    for index, rule in enumerate(rules):
        dimensions = [1] * len(shape)
        dimensions[index :: len(rules)] = rule.weights.shape
        points[..., index] = rule.coordinates.reshape(dimensions)
        weights = weights * rule.weights.reshape(dimensions)
    group_shape = math.prod(shape[: len(rules)]), math.prod(shape[len(rules) :])
    return points.reshape(*group_shape, len(rules)), weights.reshape(group_shape)


def _sample_surface(
    formulation: Formulation, region: ConditionRegion, mesh: Mesh
) -> tuple[np.ndarray, np.ndarray]:
    """Return points of the surface `region` and their normals, each (groups, m, space axes)."""
    points, normals = sample_surface(formulation.problem, region, len(mesh))
    keys = get_flat_indices(mesh, find_elements(mesh, points))[:, 0]
    order = np.argsort(keys, kind="stable")
    _, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    # The points are sorted by their coordinates, so this spreads the selection over the element.
    fractions = (np.arange(_SURFACE_POINT_COUNT) + 0.5) / _SURFACE_POINT_COUNT
    selected = order[starts[:, None] + (counts[:, None] * fractions).astype(int)]
    return points[selected], normals[selected]
