"""The numbers that the paper's figures plot, and their captions."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from helpers import PROBLEM_DIRECTORY, ROOT
from lossjump.analysis.spectra import Spectrum
from lossjump.paper.analysis.runs import RunCollection
from lossjump.paper.analysis.spectra import SPECTRUM_FILENAME
from lossjump.paper.plots import captions
from lossjump.paper.plots.catalogue import draw_figure
from lossjump.paper.plots.run_curves import RunFigureBuilder
from lossjump.workflow.config import load_config
from lossjump.workflow.layout import ResultsLayout
from lossjump.workflow.plan import Plan
from lossjump.workflow.store.results import Predictions

GRID = np.linspace(0, 1, 201)


def plot_seeds(*errors_by_seed, diverged=False):
    runs = [
        SimpleNamespace(
            name="plain",
            diverged=diverged,
            history=pd.DataFrame({"epoch": range(10, 10 + len(errors)), "error": errors}),
        )
        for errors in errors_by_seed
    ]
    builder = RunFigureBuilder("", 3, 3)
    ax = builder.figure.subplots()
    builder.plot_history(ax, "panel", runs, "error", color="k", from_switch=True)
    return ax, builder.build_figure().data


def test_plot_history_draws_median_and_range_over_seeds():
    ax, data = plot_seeds([1, 10, 3], [2, 50, 5], [9, 20])
    assert data[["x", "y", "low", "high"]].to_numpy().tolist() == [
        [0, 2, 1, 9],
        [1, 20, 10, 50],
        [2, 4, 3, 5],
    ]
    assert ax.lines[0].get_ydata().tolist() == [2, 20, 4]
    assert len(ax.collections) == 1 and not ax.texts


def test_plot_history_marks_last_point_of_diverged_run():
    ax, _ = plot_seeds([1, 1e9], diverged=True)
    assert [(text.get_text(), text.xy) for text in ax.texts] == [("diverged", (1, 1e9))]


def test_captions_name_remedy_and_stored_settings():
    overrides = {"experiments": {"heat": {"remedy": "guarded"}}}
    layout = ResultsLayout(
        Plan(load_config(ROOT / "config/config.yaml", overrides), PROBLEM_DIRECTORY)
    )
    remedies = json.loads(layout.serialize_figure_layout("figure3"))["remedies"]
    runs = RunCollection([ROOT / "tests/samples/format1/run"])
    assert captions.format_provenance(runs, "smoke", remedies).endswith(
        "; heat with the remedy guarded)"
    )
    assert "2 x 6 tanh, 8 x 4 points" in captions.describe_settings(runs)[0]
    assert json.loads(layout.serialize_figure_layout("figure2")) == {"remedies": {}}


def create_runs(directory, *errors):
    """Return one branch in `directory`, whose snapshots have the `errors` on GRID."""
    epochs, values = 100 + np.arange(len(errors)), -np.stack(errors)[..., None]
    predictions = Predictions(
        points=GRID[:, None], truth=0 * values[0], epochs=epochs, values=values
    )
    Spectrum.from_predictions(epochs, predictions.truth, values).save(directory / SPECTRUM_FILENAME)
    history = pd.DataFrame({"epoch": epochs, "error": (values**2).mean(axis=(1, 2))})
    runs, stage = RunCollection([]), {"scoring": None}
    attributes = {"experiment": "e", "name": "b", "seed": 0, "directory": directory, "stage": stage}
    runs.all = [SimpleNamespace(predictions=predictions, history=history, **attributes)]
    return runs


def test_peaks_figure_distinguishes_narrow_from_smooth_error(tmp_path):
    runs = create_runs(tmp_path, 1e-3 * np.sin(np.pi * GRID), np.exp(-(((GRID - 0.3) / 0.01) ** 2)))
    control = {"claim": 1, "experiment": "e", "branch": "b", "label": "e"}
    data = draw_figure("peaks", runs, "smoke", {"controls": [control]}).data
    curves = dict(list(data.groupby(["panel", "series"])))

    def interpolate_curve(panel, series, x):
        return np.interp(x, curves[panel, series]["x"], curves[panel, series]["y"])

    assert interpolate_curve("e, seed 0", "at the switch", 2) > 0.99
    assert interpolate_curve("e, seed 0", "at the peak", 2) < 0.15
    assert interpolate_curve("e, seed 0, along x", "at the peak", [0.27, 0.33]) == pytest.approx(
        [0, 1], abs=1e-6
    )
    assert interpolate_curve("e, seed 0, along x", "at the switch", 0.5) == pytest.approx(
        0.5, abs=0.01
    )


def test_signs_figure_shows_zero_crossing_of_smaller_mode(tmp_path):
    errors = [a * np.sin(np.pi * GRID) + 3 * np.sin(2 * np.pi * GRID) for a in (1, 0, -1)]
    data = draw_figure("signs", create_runs(tmp_path, *errors), "smoke", {}).data
    first, second, _, error = (curve["y"] for _, curve in data.groupby("series", sort=False))
    assert first.tolist() == pytest.approx([1, 0, -1])
    assert second.tolist() == pytest.approx([3, 3, 3])
    assert error.tolist() == pytest.approx([5, 4.5, 5], rel=0.01)


@pytest.mark.parametrize("figure", ["controls", "orders", "peaks"])
def test_claim_figure_is_empty_without_controls(figure):
    assert draw_figure(figure, RunCollection([]), "smoke", {"controls": []}).data.empty
