"""The losses since the objective last changed."""

import math
from collections.abc import Sequence

import numpy as np

MIN_MEDIAN_LENGTH = 3
STEPS_PER_MEDIAN_ENTRY = 3


def compute_loss_reduction(losses: Sequence[float], step_count: int) -> float:
    """Return the factor by which `losses` fell over the last `step_count` steps.

    Each loss is measured on new points, so both ends are medians. The result is infinite while
    there are too few losses.
    """
    length = max(MIN_MEDIAN_LENGTH, step_count // STEPS_PER_MEDIAN_ENTRY)
    if len(losses) < step_count + length:
        return math.inf
    earlier, latest = losses[-step_count - length : -step_count], losses[-length:]
    return float(np.median(earlier) / (np.median(latest) + np.finfo(float).tiny))
