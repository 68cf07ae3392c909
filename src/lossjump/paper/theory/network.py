"""The two-layer network u(x) = m^(-1/2) sum_j a_j tanh(w_j x + b_j), and its tangent features."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class TwoLayerNetwork:
    """The outer weights `a`, inner weights `w` and biases `b` of m neurons, each (m,)."""

    a: NDArray
    w: NDArray
    b: NDArray

    def compute_jacobian(self, x: NDArray, order: Literal[0, 2]) -> NDArray:
        """Return the (n, 3 m) gradient in (a, w, b) of u (`order` 0) or u'' (2) at `x`, (n,)."""
        a, w, x_column = self.a, self.w, x[:, None]
        tanh = np.tanh(x_column * w + self.b)
        tanh_d1 = 1 - tanh**2
        if order == 0:
            gradient_a, gradient_b = tanh, a * tanh_d1
            gradient_w = x_column * gradient_b
        else:
            tanh_d2, tanh_d3 = -2 * tanh * tanh_d1, tanh_d1 * (4 - 6 * tanh_d1)
            gradient_a, gradient_b = w**2 * tanh_d2, a * w**2 * tanh_d3
            gradient_w = 2 * a * w * tanh_d2 + x_column * gradient_b
        return np.hstack([gradient_a, gradient_w, gradient_b]) / np.sqrt(a.size)
