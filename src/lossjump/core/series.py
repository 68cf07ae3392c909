"""Multivariate Chebyshev series: the basis functions and their derivatives."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev


@dataclass(frozen=True)
class ChebyshevSeries:
    """A basis for one field: the products T_i(x) T_j(y) ... with i + j + ... <= `degree`.

    Its length is the number of terms. The coefficients are stored with the model's parameters.

    Attributes:
        field: The index of the field.
        axes: The indices of the axes that the terms depend on.
        degree: The highest total degree.
    """

    field: int
    axes: tuple[int, ...]
    degree: int

    @cached_property
    def degrees(self) -> np.ndarray:
        """Each term's degree along each axis, (terms, len(axes)), sorted by total degree."""
        candidates = product(range(self.degree + 1), repeat=len(self.axes))
        retained = (degrees for degrees in candidates if sum(degrees) <= self.degree)
        return np.array(sorted(retained, key=sum), dtype=int)

    def __len__(self) -> int:
        return len(self.degrees)

    def evaluate_basis(self, points: np.ndarray, multi_index: tuple[int, ...] = ()) -> np.ndarray:
        """Return a partial derivative of each term, (n, terms).

        Args:
            points: Coordinates in [-1, 1] along all axes of the problem, (n, axes).
            multi_index: The axis of each differentiation. () gives the terms' values.
        """
        return self.evaluate_operators(points.T, [[(multi_index, 1.0)]], np)[0].T

    def evaluate_operators(
        self, points: Any, operators: Sequence[Any], array_module: Any
    ) -> list[Any]:
        """Return each linear differential operator applied to each term, as (terms, n) arrays.

        Args:
            points: Coordinates in [-1, 1] along all axes of the problem, (axes, n).
            operators: Each is a sum of derivatives, as (multi_index, coefficient) pairs.
            array_module: numpy or torch, whichever `points` belongs to.
        """
        ones = array_module.ones_like(points[0])
        polynomial_tables = []
        for axis in self.axes:
            # The recurrence T_(k+1) = 2 x T_k - T_(k-1).
            polynomials, two_x = [ones, points[axis]], 2 * points[axis]
            while len(polynomials) <= self.degree:
                polynomials.append(two_x * polynomials[-1] - polynomials[-2])
            polynomial_tables.append(array_module.stack(polynomials))
        ones_per_term = array_module.stack([ones] * len(self))
        results = []
        for operator in operators:
            total = 0 * ones_per_term
            for multi_index, coefficient in operator:
                if not set(multi_index) <= set(self.axes):
                    continue  # The terms are constant along the other axes.
                derivative = coefficient * ones_per_term
                for axis, degrees, table in zip(
                    self.axes, self.degrees.T, polynomial_tables, strict=True
                ):
                    # Column k contains the Chebyshev coefficients of the derivative of T_k.
                    matrix = chebyshev.chebder(np.eye(self.degree + 1), multi_index.count(axis))
                    term_coefficients = array_module.asarray(matrix.T[degrees], dtype=table.dtype)
                    if array_module is not np:  # a blocking upload would wait for a GPU
                        term_coefficients = term_coefficients.to(table.device, non_blocking=True)
                    derivative = derivative * (term_coefficients @ table[: len(matrix)])
                total = total + derivative
            results.append(total)
        return results
