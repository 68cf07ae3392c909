"""Jump metrics on synthetic histories."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lossjump.analysis.jumps import (
    compute_dense_jump_metrics,
    compute_jump_metrics,
    compute_sustained_rise,
)
from synthetic import create_history, create_plateau_history


def test_jump_metrics_match_known_history():
    errors = [2.0, 900] + [100] * 120 + [1, 3, 2, 1]
    assert compute_jump_metrics(create_history(errors)) == {
        "switch_epoch": 1000,
        "error_at_switch": 2,
        "peak_error": 900,
        "peak_epoch": 1001,
        "peak_ratio": 450,
        "sustained_ratio": 50,
        "recovery_epoch": 1124,
    }
    assert compute_jump_metrics(create_history([1.0, 5, 0.5, 2]))["recovery_epoch"] is None


def test_dense_jump_metrics_use_dense_error_column():
    history = create_plateau_history(1000)
    assert compute_dense_jump_metrics(history) == {}
    assert compute_dense_jump_metrics(
        history.assign(dense_error=create_plateau_history(4)["error"] / 2)
    ) == {
        "dense_error_at_switch": 0.5,
        "dense_peak_error": 2,
        "dense_peak_ratio": 4,
        "dense_sustained_ratio": 4,
    }


def test_sustained_rise_requires_minimum_epochs_and_rows():
    assert compute_sustained_rise(create_plateau_history(50, length=101)).ratio == 50
    assert compute_sustained_rise(create_plateau_history(50, length=100)).ratio == 1
    assert np.isnan(compute_sustained_rise(create_history(np.ones(100))).ratio)
    assert np.isnan(compute_sustained_rise(create_history(np.ones(9), np.arange(9) * 100)).ratio)


@given(st.lists(st.tuples(st.integers(1, 40), st.floats(0.1, 100)), min_size=10, max_size=30))
def test_sustained_rise_matches_brute_force_search(rows):
    epochs, errors = np.cumsum([row[0] for row in rows]), np.array([row[1] for row in rows])
    minima = [
        errors[i : j + 1].min()
        for i in range(len(rows))
        for j in range(i + 9, len(rows))
        if epochs[j] - epochs[i] >= 100
    ]
    expected = max(minima, default=np.nan) / errors[0]
    np.testing.assert_equal(compute_sustained_rise(create_history(errors, epochs)).ratio, expected)
