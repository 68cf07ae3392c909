"""Regular grids over a problem's bounding box."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lossjump.core.pde.problem import PDE

_DENSE_GRID_SIZES = (2000, 100, 24, 11, 7, 5, 4, 3)  # points per axis, for 1 to 8 axes


def make_cartesian_grid(coordinates: Sequence[np.ndarray]) -> np.ndarray:
    """Return the Cartesian product of `coordinates`, which has one array per axis.

    The shape is (point_count, axis_count), and the last axis varies fastest.
    """
    return np.stack([axis.ravel() for axis in np.meshgrid(*coordinates, indexing="ij")], axis=1)


def make_grid_axes(problem: PDE, sizes: Mapping[Any, int], centred: bool) -> list[np.ndarray]:
    """Return `sizes[axis]` equidistant coordinates for each axis of `problem`.

    They are the centers of equal cells if `centred` is set, and include both ends otherwise.
    """
    coordinates = []
    for axis, (low, high) in problem.domain.items():
        size = sizes[axis]
        margin = (high - low) / (2 * size) if centred else 0.0
        coordinates.append(np.linspace(low + margin, high - margin, size))
    return coordinates


def get_dense_grid_sizes(problem: PDE) -> dict[str, int]:
    """Return the size of each axis for a grid of roughly 10,000 points.

    The grid covers excluded regions too, so callers filter it with `problem.contains`.
    """
    return dict.fromkeys(problem.axes, _DENSE_GRID_SIZES[len(problem.axes) - 1])
