"""Arranges a model's outputs along lines, so that their error has a spectrum.

Each function returns indices into the flattened outputs, (points, slices). A slice is one line of
equidistant points.
"""

import math

import numpy as np
from scipy.spatial import KDTree

MIN_LINE_POINTS = 9  # a shorter axis holds channels or fields
MAX_GRID_AXES = 4  # scattered points in more dimensions are too sparse for a grid


def arrange_grid_outputs(shape: tuple[int, ...]) -> np.ndarray | None:
    """Return the lines along the last long axis of an operator's outputs of `shape`.

    The first axis is the batch. The result is None if no other axis is long enough.
    """
    long_axes = [axis for axis in range(1, len(shape)) if shape[axis] >= MIN_LINE_POINTS]
    if not long_axes:
        return None
    indices = np.moveaxis(np.arange(math.prod(shape)).reshape(shape), long_axes[-1], 0)
    return indices.reshape(len(indices), -1)


def arrange_point_outputs(points: np.ndarray, field_count: int) -> np.ndarray | None:
    """Return the lines along the first varying coordinate of `points`, (n, axes).

    The outputs have `field_count` entries for each point, and the first is used. Each node of an
    equidistant grid takes the nearest point, which is exact if `points` form such a grid. The
    result is None if a line would have too few points.
    """
    points = points[:, np.ptp(points, axis=0) > 0]
    if not 0 < points.shape[1] <= MAX_GRID_AXES:
        return None
    scaled = (points - points.min(axis=0)) / np.ptp(points, axis=0)
    counts = [len(np.unique(column)) for column in scaled.T]
    if math.prod(counts) > len(points):
        # An axis with few values, such as a time, keeps them. The others share the points equally.
        remaining_count = float(len(points))
        for rank, axis in enumerate(np.argsort(counts)):
            equal_share = remaining_count ** (1 / (len(counts) - rank))
            counts[axis] = min(counts[axis], round(equal_share))
            remaining_count /= counts[axis]
    if counts[0] < MIN_LINE_POINTS:
        return None
    nodes = np.stack(np.meshgrid(*(np.linspace(0, 1, n) for n in counts), indexing="ij"), axis=-1)
    return field_count * KDTree(scaled).query(nodes)[1].reshape(counts[0], -1)
