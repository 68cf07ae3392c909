"""Sampling near the zeros of an expression."""

import numpy as np
import pytest

from lossjump.core.pde.functions import make_symbol
from lossjump.core.pde.region import ConditionRegion, ExcludedRegion, Region
from lossjump.core.pde.subset_simulation import sample_near_zero

X, Y = make_symbol("x"), make_symbol("y")
SQUARE = Region(("x", "y"), (0.0, 0.0), (1.0, 1.0), (), (1.0, 1.0))


@pytest.mark.parametrize(
    ("expression", "condition_region", "width", "measure"),
    [
        (X - 0.37, ConditionRegion(), 1e-7, 2e-7),
        (X - Y**2, ConditionRegion(), 1e-5, 2e-5),
        ((X - 0.3) ** 2 + (Y - 0.6) ** 2, ConditionRegion(), 1e-8, np.pi * 1e-8),
        (Y - 0.9, ConditionRegion(fixed_coordinates=((0, 1.0),)), 1e-6, 2e-6),
    ],
)
def test_sample_near_zero_weights_sum_to_measure(expression, condition_region, width, measure):
    sample, weights = sample_near_zero(SQUARE, condition_region, expression)
    is_near_zero = np.abs(SQUARE.evaluate_at(expression, sample.points)) < width
    assert measure / 3 < weights[is_near_zero].sum() < 3 * measure
    assert all(
        (sample.points[:, axis] == position).all()
        for axis, position in condition_region.fixed_coordinates
    )


def test_sample_near_zero_avoids_excluded_region():
    right_half = Region(
        SQUARE.axes, SQUARE.low, SQUARE.high, (ExcludedRegion("left", 0.5 - X),), SQUARE.metric
    )
    points = sample_near_zero(right_half, ConditionRegion(), X - 0.2)[0].points
    assert 0.5 <= points[:, 0].min() < 0.5 + 1e-6
