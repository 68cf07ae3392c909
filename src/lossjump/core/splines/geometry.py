"""The sizes of a region's cuts, which a mesh must resolve before its error indicators mean much."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from lossjump.core.pde.problem import PDE
from lossjump.core.pde.region import ConditionRegion

_SAMPLE_SIZE = 2**14
_NEIGHBOR_COUNT = 7
_MIN_RELATIVE_RADIUS = 5e-3  # of a corner, relative to the longest axis


class CutEdges(NamedTuple):
    """`points` on the edges of all cuts, (n, space axes), and the `radii` of curvature there."""

    points: np.ndarray
    radii: np.ndarray


def sample_surface(
    problem: PDE, region: ConditionRegion, space_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return sorted, distinct points of the surface `region` of `problem`, and their normals.

    Both have the shape (n, `space_count`).
    """
    sample = problem.region.sample_points(region, _SAMPLE_SIZE, np.random.default_rng(0))
    points, first = np.unique(sample.points[:, :space_count], axis=0, return_index=True)
    return points, sample.normals[first, :space_count]


def measure_cut_edges(problem: PDE, edges: list[ConditionRegion], space_count: int) -> CutEdges:
    """Return the curvature of the surfaces `edges` of `problem`, from neighboring normals."""
    points, radii = [np.empty((0, space_count))], [np.empty(0)]
    min_radius = _MIN_RELATIVE_RADIUS * problem.region.span[:space_count].max(initial=0)
    for edge in edges if space_count > 1 else ():
        coordinates, normals = sample_surface(problem, edge, space_count)
        count = min(_NEIGHBOR_COUNT, len(coordinates) - 1)
        distances, neighbors = KDTree(coordinates).query(coordinates, range(2, count + 2))
        turns = np.linalg.norm(normals[neighbors] - normals[:, None], axis=2)
        points.append(coordinates)
        radii.append(np.median(distances / (turns + 1e-300), axis=1).clip(min=min_radius))
    return CutEdges(np.concatenate(points), np.concatenate(radii))
