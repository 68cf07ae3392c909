"""The coordinates in which the fitted constants are optimized."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lossjump.core.pde.problem import PDE

# The width of a logarithmic coordinate's linear part, over the guess: if the bounds fix the
# constant's sign, and if it may have to cross zero.
FIXED_SIGN_WIDTH, FREE_SIGN_WIDTH = 1e-3, 3e-2


def get_bounds(problem: PDE) -> np.ndarray:
    """Return the lower and the upper bound of each fitted constant of `problem`, (2, k)."""
    unbounded = [(-np.inf, np.inf)] * len(problem.unknowns)
    return np.array(problem.bounds or unbounded, float).reshape(-1, 2).T


@dataclass(frozen=True)
class ConstantTransform:
    """constant = center + width * sinh(coordinate), for each of k constants.

    With center 0, the coordinate is the logarithm of a constant that is larger than `width`. Unlike
    a logarithm, it lets the constant reach zero and change sign.

    Attributes:
        center: (k,). It is 0, or the guess if that is far larger than the constant's scale.
        width: (k,).
        guess: (k,). The initial guesses, in the user's units.
        bounds: (2, k). The lower and upper bounds, in the user's units.
    """

    center: np.ndarray
    width: np.ndarray
    guess: np.ndarray
    bounds: np.ndarray

    @classmethod
    def from_problem(
        cls, problem: PDE, scales: np.ndarray, relative_width: float | None = None
    ) -> Self:
        """Return the transform of the fitted constants of `problem`.

        Args:
            problem: In the user's units.
            scales: (k,). The typical change of each constant.
            relative_width: Replaces FIXED_SIGN_WIDTH and FREE_SIGN_WIDTH.
        """
        guess, bounds = np.array(list(problem.unknowns.values()), float), get_bounds(problem)
        is_logarithmic = (guess != 0) & (np.abs(guess) <= scales)
        may_cross_zero = (bounds[0] < 0) & (bounds[1] > 0)
        widths = relative_width or np.where(may_cross_zero, FREE_SIGN_WIDTH, FIXED_SIGN_WIDTH)
        return cls(
            center=np.where(is_logarithmic, 0, guess),
            width=np.where(is_logarithmic, widths * np.abs(guess), scales),
            guess=guess,
            bounds=bounds,
        )

    def to_coordinates(self, constants: np.ndarray) -> np.ndarray:
        """Return the coordinates of `constants`, (..., k)."""
        return np.arcsinh((constants - self.center) / self.width)

    def to_constants(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the constants at `coordinates`, (..., k), clipped to the bounds."""
        return np.clip(self.center + self.width * np.sinh(coordinates), *self.bounds)

    def compute_derivative(self, constants: np.ndarray) -> np.ndarray:
        """Return the derivative of each of `constants` by its coordinate."""
        return np.hypot(self.width, constants - self.center)

    def compute_distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the absolute differences of the coordinates of constants `first` and `second`."""
        return np.abs(self.to_coordinates(first) - self.to_coordinates(second))
