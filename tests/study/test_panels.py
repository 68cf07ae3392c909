"""The aspect ratio of the report's two-dimensional panels."""

import numpy as np
import pytest
from matplotlib.figure import Figure

from helpers import make_problem_file
from lossjump.io.build import build_problem
from lossjump.study.plots.panels import plot_scattered_values
from lossjump.study.results import find_length_axes


@pytest.mark.parametrize(
    ("domain", "options", "is_to_scale"),
    [
        ({"x": [0, 1], "y": [0, 1]}, {}, True),
        ({"x": [0, 5], "y": [0, 1]}, {}, True),
        ({"x": [0, 50], "y": [0, 1]}, {}, False),
        ({"x": [0, 1], "t": [0, 1]}, {}, False),
        ({"x": [0, 1], "nu": [1, 2]}, {"parameters": ["nu"]}, False),
        ({"r": [1, 2], "z": [0, 1]}, {"coordinates": "cylindrical"}, True),
        ({"r": [1, 2], "theta": [0, 1]}, {"coordinates": "cylindrical"}, False),
    ],
    ids=["square", "channel", "slender", "time", "parameter", "axisymmetric", "angle"],
)
def test_length_axes_share_one_scale_unless_domain_is_slender(domain, options, is_to_scale):
    file = make_problem_file({"domain": domain, "equations": "u = 1"} | options)
    problem = build_problem(file)
    points = np.random.default_rng(0).uniform(problem.low, problem.high, (20, 2))
    ax = Figure(figsize=(4.8, 3.8)).subplots()
    length_axes = find_length_axes(file.spec, problem)
    plot_scattered_values(ax, problem, [0, 1], length_axes, points, points[:, 0])
    ax.figure.draw_without_rendering()
    x_scale, y_scale = ax.transData.transform((1, 1)) - ax.transData.transform((0, 0))
    assert (x_scale == pytest.approx(y_scale)) == is_to_scale
