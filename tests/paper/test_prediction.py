"""Claim 8: its criteria, its table and its figure, on synthetic runs."""

from types import SimpleNamespace

import numpy as np
import pytest

from lossjump.paper.analysis import claims
from lossjump.paper.analysis.prediction import PredictedBranch, build_prediction_table
from lossjump.paper.analysis.runs import RunCollection
from lossjump.paper.plots.catalogue import draw_figure
from lossjump.workflow.store.results import Predictions
from synthetic import GRID, create_history

EPOCHS = np.arange(0, 1001, 5)
LAYOUT = {
    "controls": [
        {"label": "e", "experiment": "e", "branch": "measured", "prediction": "predicted"},
        {"label": "other", "experiment": "e", "branch": "measured", "prediction": None},
    ]
}


def compute_jump(epochs=EPOCHS):
    """Return errors that are 1 at the switch, 1000 up to epoch 300, and then 10."""
    return np.select([epochs == 0, epochs <= 300], [1.0, 1000.0], 10.0)


def create_run(name, errors, shape=None, epoch_count=1000, **columns):
    """Return a run with the mean squared `errors`, every 5 epochs, in the mode `shape`."""
    shape = np.sin(GRID / 2) if shape is None else shape
    history = create_history(errors, 5 * np.arange(len(errors)))
    columns = {
        "weight_change": 0.0,
        "kernel_change": 0.0,
        "gradient_error": 0.1,
        "network_model_loss": history["model_loss"],
    } | columns
    truth = np.cos(GRID)[:, None]
    values = truth + np.outer(np.sqrt(errors), shape / np.sqrt(np.mean(shape**2)))[..., None]
    return SimpleNamespace(
        experiment="e",
        name=name,
        seed=0,
        stage={"epochs": epoch_count, "scoring": None},
        history=history.assign(**columns),
        predictions=Predictions(history["epoch"].to_numpy(), GRID[:, None], truth, values),
    )


def check_prediction(predicted_errors, shape=None, measured_errors=None):
    """Return the results for the height, the curve and the modes."""
    measured = create_run(
        "measured", compute_jump() if measured_errors is None else measured_errors
    )
    branch = PredictedBranch(measured, create_run("predicted", predicted_errors, shape))
    checks = (
        claims.check_predicted_height,
        claims.check_predicted_curve,
        claims.check_predicted_modes,
    )
    return [check(branch) for check in checks]


def collect_runs(predicted):
    runs = RunCollection([])
    runs.all = [create_run("measured", compute_jump()), predicted]
    return runs


@pytest.mark.parametrize(
    ("ratio", "expected"), [(3.9, True), (4.1, False), (0.26, True), (0.24, False)]
)
def test_height_and_curve_checks_allow_factor_of_four(ratio, expected):
    height, curve, _ = check_prediction(compute_jump() * np.where(EPOCHS > 0, ratio, 1))
    assert height == (pytest.approx(ratio), expected)
    assert curve == (pytest.approx(max(ratio, 1 / ratio)), expected)


def test_curve_check_detects_wrong_descent():
    height, curve, _ = check_prediction(compute_jump() * np.where(EPOCHS > 900, 5, 1))
    assert (height, curve) == ((1, True), (5, False))


def test_checks_ignore_spike_and_epochs_after_prediction():
    epochs = np.arange(0, 3001, 5)
    measured_errors = np.where((epochs == 450) | (epochs > 1000), 1e6, compute_jump(epochs))
    results = check_prediction(compute_jump(), measured_errors=measured_errors)
    assert results == [(pytest.approx(1), True)] * 3


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [(1, 0.4, True), (1, 0.6, False), (-1, 0, False), (0, 1, False)],
)
def test_mode_check_compares_signed_coefficients(first, second, expected):
    shape = first * np.sin(GRID / 2) + second * np.sin(GRID)
    cosine = pytest.approx(first / np.hypot(first, second), abs=1e-9)
    assert check_prediction(compute_jump(), shape)[2] == (cosine, expected)


def test_snapshot_is_where_measured_error_is_largest():
    measured = create_run("measured", np.where(EPOCHS == 500, 2000, compute_jump()))
    branch = PredictedBranch(measured, create_run("predicted", compute_jump()))
    assert branch.find_snapshot_epoch() == 500


@pytest.mark.parametrize("row_count", [1, 10])
def test_diverged_prediction_fails_and_keeps_its_table_row(row_count):
    errors = compute_jump()[:row_count]
    assert [result.passed for result in check_prediction(errors)] == [False] * 3
    runs = collect_runs(create_run("predicted", errors))
    assert build_prediction_table(runs, LAYOUT)["curve_factor"].isna().tolist() == [True]


def test_prediction_table_reports_deviations_early_and_in_worst_interval():
    errors = compute_jump() * np.select([EPOCHS > 700, EPOCHS > 600, EPOCHS > 400], [5, 8, 5], 1)
    predicted = create_run("predicted", errors, kernel_change=EPOCHS / 1000, gradient_error=EPOCHS)
    predicted.history["network_model_loss"] *= np.where(EPOCHS > 200, 3, 1)
    (row,) = build_prediction_table(collect_runs(predicted), LAYOUT).to_dict("records")
    expected = {
        "predicted_peak_ratio": 1000,
        "curve_factor": 8,
        "early_gradient_error": 12.5,
        "worst_epoch": 700,
        "kernel_change": 0.6525,
        "network_loss_ratio": 3,
    }
    assert {column: row[column] for column in expected} == pytest.approx(expected)


def test_prediction_figure_separates_measured_and_predicted_modes():
    runs = collect_runs(create_run("predicted", 2 * compute_jump(), np.sin(GRID)))
    data = draw_figure("prediction", runs, "smoke", LAYOUT).data
    peaks = data.groupby("series")["y"].max()
    modes = [rf"{role} $\sin({n}\pi s)$" for role in ("measured", "predicted") for n in ("", 2)]
    assert peaks[modes].tolist() == pytest.approx([1000, 0, 0, 2000], rel=0.01, abs=1e-9)
    assert data["x"].max() == EPOCHS[-1]


def test_prediction_figure_is_empty_without_controls():
    assert draw_figure("prediction", RunCollection([]), "smoke", {"controls": []}).data.empty
