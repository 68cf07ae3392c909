"""The reference solution of Burgers' equation."""

import numpy as np

_NODE_COUNT = 100
_CHUNK_SIZE = 4096  # points


def evaluate_cole_hopf(x: np.ndarray, t: np.ndarray, nu: float) -> np.ndarray:
    """Return the solution of u_t + u u_x = nu u_xx with u(x, 0) = -sin(pi x) at `x` and `t`.

    The Cole-Hopf transform gives u = -E[sin(pi y) G] / E[G], with y = x - sqrt(4 nu t) z and
    G = exp(-cos(pi y) / (2 pi nu)). E is the Gauss-Hermite quadrature over z, with the weight
    exp(-z^2). `x`, `t` and the result have the shape (point_count,).
    """
    nodes, weights = np.polynomial.hermite.hermgauss(_NODE_COUNT)
    result = np.empty_like(x)
    for start in range(0, len(x), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        y = x[chunk, None] - np.sqrt(4 * nu * t[chunk, None]) * nodes
        exponent = -np.cos(np.pi * y) / (2 * np.pi * nu)
        density = weights * np.exp(exponent - exponent.max(axis=1, keepdims=True))
        result[chunk] = -(np.sin(np.pi * y) * density).sum(axis=1) / density.sum(axis=1)
    return result
