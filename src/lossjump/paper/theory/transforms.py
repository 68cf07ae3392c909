"""Fourier transforms of the paper's g1 to g5 for tanh, F[g](xi) = int g(z) exp(-2 pi i xi z) dz.

With s = tanh:  g1 = (s, a s'),  g2 = a s',  g3 = (s'', a s'''),  g4 = 2 a s'',  g5 = a s'''.
"""

import numpy as np
from numpy.typing import NDArray

# Each component of g_i is  factor * a^power * (d/dz)^order tanh(z):  (factor, power, order).
_COMPONENTS = {
    1: ((1, 0, 0), (1, 1, 1)),
    2: ((1, 1, 1),),
    3: ((1, 0, 2), (1, 1, 3)),
    4: ((2, 1, 2),),
    5: ((1, 1, 3),),
}


def compute_csch(s: NDArray) -> NDArray:
    """Return the hyperbolic cosecant 1 / sinh(s), in a form that does not overflow."""
    return -2 * np.sign(s) * np.exp(-np.abs(s)) / np.expm1(-2 * np.abs(s))


def compute_fourier_transform(index: int, xi: NDArray, a: NDArray | float) -> NDArray:
    """Return F[g_index](xi) for `xi` != 0, of shape (components, *xi.shape).

    `index` is 1 to 5, and the outer weight `a` broadcasts to `xi`.
    F[tanh] = -i pi csch(pi^2 xi) as a principal value, and a derivative multiplies by 2 pi i xi.
    """
    tanh_transform = -1j * np.pi * compute_csch(np.pi**2 * xi)
    return np.stack(
        [
            factor * a**power * (2j * np.pi * xi) ** order * tanh_transform
            for factor, power, order in _COMPONENTS[index]
        ]
    )
