"""Maximum-weight matching of equations to fields."""

import numpy as np

ABSENT_GAIN = -1e6  # the gain of matching an equation with a field that it lacks


def find_matching(gains: np.ndarray) -> dict[int, int]:
    """Return the row of each matched column, for the matching with the largest sum of `gains`."""
    if len(gains) == 1:
        pairs = [(0, int(gains.argmax()))]
    else:
        from scipy.optimize import linear_sum_assignment  # slow to import

        pairs = list(zip(*linear_sum_assignment(gains, maximize=True), strict=True))
    return {int(column): int(row) for row, column in pairs if gains[row, column] > ABSENT_GAIN / 2}
