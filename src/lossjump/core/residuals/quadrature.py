"""Discrete Gauss rules: a mean over many equidistant points as a weighted sum over few nodes."""

import numpy as np

_MIN_POINT_COUNT = 256
_MIN_COMPRESSION_RATIO = 3  # points per node
_MAX_NODE_COUNT = 1024


def compute_gauss_rule(points: np.ndarray, node_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return nodes and weights that give the mean over the equidistant 1-D `points`.

    The rule is exact for polynomials of degree < 2 `node_count`. Its nodes and weights are the
    eigenvalues, and the squared first components of the eigenvectors, of the Jacobi matrix of the
    discrete Chebyshev polynomials. Unless `is_compressible`, it is `points` with equal weights.
    """
    size = len(points)
    if not is_compressible(size, node_count):
        return points, np.full(size, 1 / size)
    k = np.arange(1.0, node_count)
    off_diagonal = np.sqrt(k**2 * (size**2 - k**2) / (4 * (4 * k**2 - 1)))
    eigenvalues, eigenvectors = np.linalg.eigh(np.diag(off_diagonal, -1))
    nodes = points.mean() + eigenvalues * (points[-1] - points[0]) / (size - 1)
    return nodes, eigenvectors[0] ** 2


def is_compressible(point_count: int, node_count: int) -> bool:
    """Return whether it is worthwhile to replace `point_count` points by `node_count` nodes."""
    max_node_count = min(point_count // _MIN_COMPRESSION_RATIO, _MAX_NODE_COUNT)
    return point_count >= _MIN_POINT_COUNT and node_count <= max_node_count
