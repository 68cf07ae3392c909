"""Eq. 20-21: Theorem 1 without its derivative terms, which is one multiplier per frequency.

With p = (2 pi xi)^2 and S = csch^2(pi^2 xi / r), the corrected multipliers consist of

    B = c E[pi^2 p a^2 S / r^3]    and    M = c E[pi^2 S / r] + B.
"""

import numpy as np
from numpy.typing import NDArray

from lossjump.paper.theory.operators import Ensemble, Kernel
from lossjump.paper.theory.transforms import compute_csch


def compute_corrected_multiplier(kernel: Kernel, ensemble: Ensemble, xi: NDArray) -> NDArray:
    """Return the multiplier of `kernel` at `xi`, (n,), with expectations over `ensemble`.

    It is p^2 M + 4 p B for K1, -p M for K2 and K3, and M for K4.
    """
    return ensemble.c * _compute_expectation(kernel, ensemble, xi, last_exponent=3)


def compute_printed_multiplier(kernel: Kernel, ensemble: Ensemble, xi: NDArray) -> NDArray:
    """Return the multiplier of `kernel` for `ensemble` at `xi`, (n,), as the paper prints it.

    Unlike the corrected one, it has kappa for c, and r^5 for r^3 in the last term of K1.
    Eq. 21 writes K3's factor against F[v]. Here it is divided by -p, so that it acts on F[v''].
    """
    return ensemble.kappa * _compute_expectation(kernel, ensemble, xi, last_exponent=5)


def _compute_expectation(
    kernel: Kernel, ensemble: Ensemble, xi: NDArray, last_exponent: int
) -> NDArray:
    a, r, xi_column = ensemble.a, ensemble.r, xi[:, None]
    p = (2 * np.pi * xi_column) ** 2
    m = 1 / r + p * a**2 / r**3
    factor = {"K1": p**2 * (m + 4 * a**2 / r**last_exponent), "K2": -p * m, "K3": -p * m, "K4": m}
    return np.mean(factor[kernel] * (np.pi * compute_csch(np.pi**2 * xi_column / r)) ** 2, axis=-1)
