"""The function xi^n csch^2(xi), which sets how fast each frequency converges (Figure 7)."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

from lossjump.errors import InputError
from lossjump.paper.theory.transforms import compute_csch


def compute_convergence_rate(n: int, xi: NDArray) -> NDArray:
    """Return xi^n csch^2(xi) for `n` >= 2, extended by continuity to `xi` = 0."""
    nonzero_xi = np.where(xi == 0, 1.0, xi)
    return xi ** (n - 2) * np.where(xi == 0, 1.0, nonzero_xi * compute_csch(nonzero_xi)) ** 2


def find_peak_frequency(n: int) -> float:
    """Return the xi that maximises xi^n csch^2(xi): the root of xi coth(xi) = n / 2.

    Raises:
        InputError: `n` is below 2.
    """
    if n < 2:
        raise InputError(f"xi^{n} csch^2(xi) is unbounded at 0 and has no peak. Use n >= 2.")
    if n == 2:
        return 0.0
    return float(brentq(lambda xi: xi / np.tanh(xi) - n / 2, 1e-6, n))
