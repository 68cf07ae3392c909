"""Detection of narrow peaks in tabulated inputs."""

import numpy as np
import pytest
import sympy

from lossjump.core.pde.functions import make_symbol
from lossjump.core.pde.tables import build_table_function

X, Y = make_symbol("x"), make_symbol("y")


def build_peak_distances(points, values):
    axes = [X, Y][: points.shape[1]]
    return build_table_function("q", axes, points, values).build_peak_distances()


@pytest.mark.parametrize(
    "signal",
    [
        lambda x: 0 * x + 7.1,
        lambda x: np.cos(12 * np.pi * x),
        lambda x: 300.0 * (x > 0.9),
        lambda x: np.random.default_rng(0).normal(size=len(x)),
    ],
    ids=["flat", "wave", "step", "noise"],
)
def test_peak_distances_find_only_inserted_peaks(signal):
    x = np.linspace(5, 6, 20_001)
    values = signal(x - 5)
    assert not build_peak_distances(x[:, None], values)
    values[[0, 7000]] += [50, -80]
    zeros = [float(sympy.solve(d.diff(X))[0]) for d in build_peak_distances(x[:, None], values)]
    assert zeros == pytest.approx([5.35, 5])


def test_peak_distances_treat_ridge_as_one_peak():
    x, y = (grid.ravel() for grid in np.meshgrid(np.linspace(0, 1, 9), np.linspace(0, 1, 4001)))
    (distance,) = build_peak_distances(np.column_stack([x, y]), 1.0 * (y == 0.25))
    assert distance.free_symbols == {Y} and distance.subs(Y, 0.25) == 0
