"""Theorem 1 (Eq. 18-19) in one dimension, as printed and as corrected.

    d/dt F[v''] = -L1 F[rho1 v''] - gamma L2 F[rho2 v]
    d/dt F[v]   = -L3 F[rho1 v''] - gamma L4 F[rho2 v]

L1 to L4 are the kernels K1 to K4 in frequency space. Each is a sum of terms built from
h(r^alpha, g_i, g_j)(xi) = E[r^alpha F[g_i](xi / r) . F[g_j](-xi / r)].
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline

from lossjump.paper.theory.transforms import compute_fourier_transform

Kernel = Literal["K1", "K2", "K3", "K4"]
KERNELS: tuple[Kernel, ...] = ("K1", "K2", "K3", "K4")


@dataclass(frozen=True)
class Ensemble:
    """The distribution of a neuron's parameters.

    Attributes:
        a: Outer weights, (m,). Each pair (a[k], r[k]) is equally likely.
        r: Magnitudes |w| of the inner weights, (m,).
        sigma_b: Standard deviation of the biases, b ~ N(0, sigma_b^2).
    """

    a: NDArray
    r: NDArray
    sigma_b: float

    @property
    def c(self) -> float:
        """The density of the biases at zero, 1 / (sqrt(2 pi) sigma_b)."""
        return 1 / (np.sqrt(2 * np.pi) * self.sigma_b)

    @property
    def kappa(self) -> float:
        """The constant that the paper's appendix prints in place of c, at d = 1."""
        return self.c / 2

    def compute_h(self, alpha: int, i: int, j: int, xi: NDArray) -> NDArray:
        """Return h(r^alpha, g_i, g_j) of the module docstring at `xi`, (n,)."""
        scaled_xi = xi[:, None] / self.r
        left = compute_fourier_transform(i, scaled_xi, self.a)
        right = compute_fourier_transform(j, -scaled_xi, self.a)
        return np.mean(self.r ** float(alpha) * (left * right).sum(axis=0), axis=-1)


class _Term(NamedTuple):
    """sign * h(r^alpha, g_i, g_j), applied to f with the derivatives that `form` shows."""

    form: Literal["h f", "h' f", "h f'", "(h f)'", "(h f')'"]
    alpha: int
    i: int
    j: int
    sign: int = 1


_CORRECTED_TERMS: dict[Kernel, tuple[_Term, ...]] = {
    "K1": (
        _Term("h f", 3, 3, 3),
        _Term("h f", 1, 4, 4),
        _Term("(h f)'", 2, 5, 4),
        _Term("h f'", 2, 4, 5),
        _Term("(h f')'", 3, 5, 5),
    ),
    "K2": (_Term("h f", 1, 3, 1), _Term("h f'", 0, 4, 2), _Term("(h f')'", 1, 5, 2)),
    "K3": (_Term("h f", 1, 1, 3), _Term("(h f)'", 0, 2, 4), _Term("(h f')'", 1, 2, 5)),
    "K4": (_Term("h f", -1, 1, 1), _Term("(h f')'", -1, 2, 2)),
}

_PRINTED_TERMS: dict[Kernel, tuple[_Term, ...]] = {
    "K1": (
        _Term("h f", 3, 3, 3),
        _Term("h f", 1, 4, 4),
        _Term("h' f", 2, 5, 4),
        _Term("h f'", 2, 4, 5, -1),
        _Term("(h f')'", 3, 5, 5, -1),
    ),
    "K2": (_Term("h f", 1, 3, 1), _Term("h f'", 0, 4, 2, -1), _Term("(h f')'", 2, 5, 2, -1)),
    "K3": (_Term("h f", 1, 1, 3), _Term("h f'", 0, 2, 4, -1), _Term("(h f')'", 2, 2, 5, -1)),
    # Eq. 19's first gamma term acts on v'' rather than v, so the appendix's form of it is taken.
    "K4": (_Term("h f", -1, 1, 1), _Term("(h f')'", -1, 2, 2, -1)),
}


def apply_corrected_operator(
    kernel: Kernel, ensemble: Ensemble, xi: NDArray, f: NDArray
) -> NDArray:
    """Return L f, (n,), with the constant c, a signed xi and the derivative (i / 2 pi) d/dxi.

    Args:
        kernel: Which of K1 to K4 the operator L represents.
        ensemble: The distribution over which h is averaged.
        xi: An increasing grid of frequencies, (n,), that avoids 0 and resolves `f`.
        f: The Fourier transform on which L acts, (n,).
    """
    terms = [
        _apply_term(term, ensemble.compute_h(term.alpha, term.i, term.j, xi), xi, f, 0.5j / np.pi)
        for term in _CORRECTED_TERMS[kernel]
    ]
    return ensemble.c * np.sum(terms, axis=0)


def apply_printed_operator(kernel: Kernel, ensemble: Ensemble, xi: NDArray, f: NDArray) -> NDArray:
    """Return L f, (n,), as the paper prints it: with the constant kappa, |xi| and d/dxi.

    `kernel`, `ensemble`, `xi` and `f` are as in `apply_corrected_operator`.
    """
    terms = [
        _apply_term(term, ensemble.compute_h(term.alpha, term.i, term.j, np.abs(xi)), xi, f, 1)
        for term in _PRINTED_TERMS[kernel]
    ]
    return ensemble.kappa * np.sum(terms, axis=0)


def _apply_term(
    term: _Term, h: NDArray, xi: NDArray, f: NDArray, derivative_factor: complex
) -> NDArray:
    """Return `term` applied to `f`, where a prime is `derivative_factor` times d/dxi."""

    def compute_derivative(values: NDArray) -> NDArray:
        return derivative_factor * CubicSpline(xi, values)(xi, 1)

    match term.form:
        case "h f":
            result = h * f
        case "h' f":
            result = compute_derivative(h) * f
        case "h f'":
            result = h * compute_derivative(f)
        case "(h f)'":
            result = compute_derivative(h * f)
        case "(h f')'":
            result = compute_derivative(h * compute_derivative(f))
    return term.sign * result
