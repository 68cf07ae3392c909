"""One-dimensional bases: B-splines along a space axis, and Legendre polynomials in time."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.polynomial import legendre


def evaluate_bsplines(knots: Any, coordinates: Any, order: int, array_module: Any) -> Any:
    """Return derivative `order` of the B-splines that are nonzero at each point, (degree + 1, n).

    This is the Cox-de Boor recursion.

    Args:
        knots: The knots around each point, (2 degree, n). The middle two enclose it.
        coordinates: The points, (n,).
        order: The order of the derivative.
        array_module: numpy or torch, whichever the arrays belong to.
    """
    degree, zero = len(knots) // 2, 0 * coordinates[None]
    values = zero + (order <= degree)
    for level in range(1, degree + 1):
        left, right = knots[degree - level : degree], knots[degree : degree + level]
        ratios = values / (right - left)
        if level > degree - order:
            falling, rising = -level * ratios, level * ratios
        else:
            falling, rising = ratios * (right - coordinates), ratios * (coordinates - left)
        values = array_module.concatenate([falling, zero])
        values = values + array_module.concatenate([zero, rising])
    return values


def evaluate_legendre(coordinates: Any, degree: int, order: int, array_module: Any) -> Any:
    """Return derivative `order` of the Legendre polynomials up to `degree`, (degree + 1, n).

    `coordinates`, (n,), lie in [-1, 1] and belong to `array_module`, numpy or torch.
    """
    polynomials = [0 * coordinates + 1, coordinates]
    for k in range(1, degree):
        polynomials.append(
            ((2 * k + 1) * coordinates * polynomials[k] - k * polynomials[-2]) / (k + 1)
        )
    values = array_module.stack(polynomials[: degree + 1])
    if not order:
        return values
    matrix = _get_derivative_matrix(degree, order).tolist()
    matrix = array_module.asarray(matrix, dtype=values.dtype, device=values.device)
    return matrix @ values[: matrix.shape[1]]


@cache
def _get_derivative_matrix(degree: int, order: int) -> np.ndarray:
    """Return the matrix whose row k has the Legendre coefficients of a derivative of P_k."""
    return legendre.legder(np.eye(degree + 1), order).T


@cache
def get_gauss_rule(point_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and weights of the Gauss-Legendre rule on [0, 1]."""
    nodes, weights = legendre.leggauss(point_count)
    return (nodes + 1) / 2, weights / 2


@dataclass(frozen=True, eq=False)
class SplineAxis:
    """The B-splines of `degree` on the *elements* between consecutive `breakpoints`.

    They have degree - 1 continuous derivatives, across the two ends too if `is_periodic`.
    """

    breakpoints: np.ndarray
    degree: int
    is_periodic: bool

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, SplineAxis)
            and (self.degree, self.is_periodic) == (other.degree, other.is_periodic)
            and np.array_equal(self.breakpoints, other.breakpoints)
        )

    @cached_property
    def widths(self) -> np.ndarray:
        """The length of each element."""
        return np.diff(self.breakpoints)

    @property
    def length(self) -> float:
        """The length of the axis."""
        return float(self.breakpoints[-1] - self.breakpoints[0])

    @property
    def size(self) -> int:
        """The number of B-splines."""
        return len(self.widths) + (0 if self.is_periodic else self.degree)

    @cached_property
    def knots(self) -> np.ndarray:
        """The breakpoints, with degree - 1 more at each end: repeated, or wrapped if periodic."""
        count = len(self.widths)
        indices = np.arange(1 - self.degree, count + self.degree)
        if self.is_periodic:
            return self.breakpoints[indices % count] + self.length * (indices // count)
        return self.breakpoints[indices.clip(0, count)]

    @property
    def greville_points(self) -> np.ndarray:
        """The center of each B-spline, inside the axis. Interpolation is stable at these."""
        centers = np.convolve(self.knots, np.ones(self.degree) / self.degree, "valid")[: self.size]
        low, high = self.breakpoints[[0, -1]]
        return low + (centers - low) % self.length if self.is_periodic else centers.clip(low, high)

    def find_elements(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the index of the element that contains each of `coordinates`."""
        return np.searchsorted(self.breakpoints[1:-1], coordinates, side="right")

    def get_basis_indices(self, elements: np.ndarray) -> np.ndarray:
        """Return the B-splines that are nonzero on each of `elements`, (n, degree + 1)."""
        return (elements[:, None] + np.arange(self.degree + 1)) % self.size

    def evaluate_basis(
        self, coordinates: np.ndarray, elements: np.ndarray, order: int
    ) -> np.ndarray:
        """Return derivative `order` of the B-splines of `elements`, (n, m, degree + 1).

        `coordinates`, (n, m), has m points for each element.
        """
        knots = self.knots[
            elements.repeat(coordinates.shape[1]) + np.arange(2 * self.degree)[:, None]
        ]
        values = evaluate_bsplines(knots, coordinates.ravel(), order, np)
        return values.T.reshape(*coordinates.shape, self.degree + 1)

    def build_matrix(self, coordinates: np.ndarray, order: int = 0) -> np.ndarray:
        """Return derivative `order` of all B-splines at `coordinates`, (n, size)."""
        elements, matrix = self.find_elements(coordinates), np.zeros((len(coordinates), self.size))
        values = self.evaluate_basis(coordinates[:, None], elements, order)[:, 0]
        np.put_along_axis(matrix, self.get_basis_indices(elements), values, axis=1)
        return matrix
