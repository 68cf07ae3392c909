"""The interface of a forward model that solves the equations without a network."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

MAX_SOLVE_WORK = 6.0  # the unit of work is about a second on one slow core


class SolveError(Exception):
    """A solve diverged, left a function's domain, or reached its work limit."""


class Prediction(NamedTuple):
    """The fields at n points, for one set of k constants.

    Attributes:
        values: (n, fields).
        compute_sensitivity: Returns their derivatives by the constants, (n, fields, k).
    """

    values: np.ndarray
    compute_sensitivity: Callable[[], np.ndarray]


class ClassicalModel(Protocol):
    """Maps the fitted constants to the fields, in the user's units.

    Attributes:
        work: A deterministic measure of the cost of all solves so far.
        min_work_limit: No solve should be given a lower `max_work`.
        levels: The accuracy levels that serve for statistics. Level 0 is the cheapest of all.
        is_incremental: Whether a solve stops at the largest coordinate of its points.
    """

    work: float
    min_work_limit: float
    levels: range
    is_incremental: bool

    def predict(
        self,
        constants: np.ndarray,
        points: np.ndarray,
        level: int,
        max_work: float = MAX_SOLVE_WORK,
        is_differentiable: bool = True,
    ) -> Prediction:
        """Return the fields for `constants` at `points`, (n, axes), at accuracy `level`.

        Unless `is_differentiable`, the result's `compute_sensitivity` must not be called.

        Raises:
            SolveError: The solve failed, or needs more than `max_work`. So may the result's
                `compute_sensitivity`.
        """
        ...
