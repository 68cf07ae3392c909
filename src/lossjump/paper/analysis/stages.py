"""The extrema of an error curve that descends in several stages, as in the paper's Figure 6."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from lossjump.analysis.spectra import Spectrum

PAPER_EXTREMUM_COUNT = 7
# The factor by which the error must change on both sides of an extremum.
MIN_PROMINENCE = 2.0
PROMINENCE_GROWTH = 1.05
MEDIAN_WINDOW_ROWS = 9


class Extremum(NamedTuple):
    """A maximum or, unless `is_maximum`, a minimum at `row_index` of an error curve."""

    row_index: int
    is_maximum: bool


def find_extrema(errors: np.ndarray, prominence: float = MIN_PROMINENCE) -> list[Extremum]:
    """Return the alternating maxima and minima of `errors`, (rows,).

    The error changes by at least the factor `prominence` on both sides of each. The search uses a
    running median, so that Adam's brief spikes are not counted.
    """
    rolling = pd.Series(errors).rolling(MEDIAN_WINDOW_ROWS, center=True, min_periods=1)
    smoothed = rolling.median().to_numpy()
    extrema: list[Extremum] = []
    max_index = min_index = 0
    is_rising: bool | None = None  # None until the first change by `prominence`
    for index, value in enumerate(smoothed):
        max_index = index if value > smoothed[max_index] else max_index
        min_index = index if value < smoothed[min_index] else min_index
        if is_rising is not False and value * prominence <= smoothed[max_index]:
            if is_rising:
                extrema.append(Extremum(max_index, is_maximum=True))
            is_rising, min_index = False, index
        elif is_rising is not True and value >= smoothed[min_index] * prominence:
            if is_rising is False:
                extrema.append(Extremum(min_index, is_maximum=False))
            is_rising, max_index = True, index
    return extrema


def find_most_prominent_extrema(errors: np.ndarray, max_count: int) -> list[Extremum]:
    """Return at most `max_count` extrema of `errors`, raising the prominence until that holds."""
    prominence = MIN_PROMINENCE
    while len(extrema := find_extrema(errors, prominence)) > max_count:
        prominence *= PROMINENCE_GROWTH
    return extrema


def count_sign_changes(history: pd.DataFrame, spectrum: Spectrum) -> int:
    """Return how many pairs of successive error maxima differ in their dominant low mode's sign.

    The maxima are found in the rows of `history` at which `spectrum` has a snapshot.
    """
    errors = history.loc[history["epoch"].isin(spectrum.epochs), "error"].to_numpy()
    maxima = [extremum.row_index for extremum in find_extrema(errors) if extremum.is_maximum]
    coefficients = spectrum.sines.reshape(len(spectrum.epochs), -1)
    change_count = 0
    for first, second in pairwise(coefficients[maxima]):
        dominant_mode = (first**2 + second**2).argmax()
        change_count += bool(first[dominant_mode] * second[dominant_mode] < 0)
    return change_count
