"""The result of one spline solve."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lossjump.core.pde.problem import MultiIndex
from lossjump.core.splines.window import Window


@dataclass(frozen=True)
class SplineSolution:
    """Fields as consecutive `windows`, in the user's units. A steady problem has one.

    Attributes:
        windows: Empty if not even the first could be solved.
        is_complete: Whether they cover the whole domain, and each was solved.
        sensitivities: If they were asked for: for each window, its derivative by each constant.
        work: The cost of the solve, as `WorkCounter` counts it.
    """

    windows: tuple[Window, ...]
    is_complete: bool
    sensitivities: tuple[Sequence[Window], ...] = ()
    work: float = 0.0

    def evaluate(self, points: np.ndarray, multi_index: MultiIndex = ()) -> np.ndarray:
        """Return derivative `multi_index` of the fields, (n, fields), at `points`, (n, axes)."""
        return _evaluate_windows(self.windows, points, multi_index)

    def evaluate_sensitivities(
        self, points: np.ndarray, multi_index: MultiIndex = ()
    ) -> np.ndarray:
        """Return the derivative of `evaluate` by each fitted constant, (n, fields, constants)."""
        by_constant = zip(*self.sensitivities, strict=True)
        return np.stack(
            [_evaluate_windows(each, points, multi_index) for each in by_constant], axis=2
        )


def _evaluate_windows(
    windows: Sequence[Window], points: np.ndarray, multi_index: MultiIndex
) -> np.ndarray:
    owners = np.searchsorted([window.start for window in windows[1:]], points[:, -1], side="right")
    values = np.empty((len(points), windows[0].coefficients.shape[1]))
    for index in np.unique(owners):
        values[owners == index] = windows[index].evaluate(points[owners == index], multi_index)
    return values
