"""A basis of smooth functions on a problem's bounding box, independent of any network."""

import itertools
import math

import numpy as np
from numpy.polynomial import legendre
from torch import Tensor

from lossjump.core.models.jets import Operator
from lossjump.core.pde.problem import PDE

MAX_DEGREE = 200


class PolynomialBasis:
    """Products of Legendre polynomials, or of sinusoids along periodic axes, up to a total degree.

    Args:
        problem: The problem whose axes and fields the basis covers.
        max_size: The maximum number of basis functions for each field.

    Attributes:
        degrees: For each field, the degrees of its basis functions, (functions, axes).
    """

    def __init__(self, problem: PDE, max_size: int) -> None:
        self._problem, axis_count = problem, len(problem.axes)
        self._degree = max(
            d for d in range(MAX_DEGREE) if math.comb(d + axis_count, axis_count) <= max_size
        )
        # Stars and bars: each choice of separators gives one tuple of degrees.
        separators = np.array(
            list(itertools.combinations(range(self._degree + axis_count), axis_count))
        )
        degrees = np.diff(separators, prepend=-1) - 1
        self.degrees = [
            degrees[~np.delete(degrees, problem.get_field_axes(field), axis=1).any(axis=1)]
            for field in range(len(problem.fields))
        ]

    def evaluate_operator(self, field: int, operator: Operator, points: Tensor) -> Tensor:
        """Return `operator` of the basis of `field` at `points` (axes, n), as (functions, n)."""
        axes = list(enumerate(zip(points.cpu().numpy(), self.degrees[field].T, strict=True)))
        terms = (
            coefficient
            * math.prod(
                self._evaluate_axis_basis(axis, multi_index.count(axis), coordinates)[degrees]
                for axis, (coordinates, degrees) in axes
            )
            for multi_index, coefficient in operator
        )
        return points.new_tensor(sum(terms))

    def _evaluate_axis_basis(self, axis: int, order: int, coordinates: np.ndarray) -> np.ndarray:
        """Return derivative `order` of each one-dimensional function of `axis`, (degrees, n)."""
        low, high = self._problem.low[axis], self._problem.high[axis]
        scaled, scale = (2 * coordinates - low - high) / (high - low), 2 / (high - low)
        if axis in self._problem.periodic:
            index = np.arange(self._degree + 1)[:, None]
            frequency = np.pi * ((index + 1) // 2)
            phase = np.pi / 2 * (order - index % 2)
            return (scale * frequency) ** order * np.cos(frequency * scaled + phase)
        series = legendre.legder(np.eye(self._degree + 1), order, scale)
        return (legendre.legvander(scaled, len(series) - 1) @ series).T
