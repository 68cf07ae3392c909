"""The table and the figures of an experiment's target, from runs with known errors."""

import numpy as np
import pytest
import yaml

from lossjump.io.formats import FORMAT_VERSION
from lossjump.paper.analysis.experiments import ExperimentResults, compute_switch_and_peak_spectra
from lossjump.paper.plots.experiments import draw_experiment_jumps, draw_experiment_spectra
from lossjump.workflow.manifest import ExperimentManifest, ManifestEntry
from lossjump.workflow.store.results import StoredRun
from synthetic import GRID, create_history, create_plateau_history


@np.errstate(invalid="ignore")  # a diverged run has an infinite error
def write_run(directory, history, points=GRID[:, None]):
    """Write a branch with `history`, whose error at `points` is sqrt(error) times sin 5x."""
    directory.mkdir(parents=True)
    history.to_csv(directory / "history.csv", index=False)
    values = np.multiply.outer(np.sqrt(history["error"].to_numpy()), np.sin(5 * points[..., :1]))
    arrays = {"epochs": history["epoch"], "points": points, "truth": 0 * values[0]}
    np.savez(directory / "predictions.npz", values=values, **arrays)
    stage = {"optimizer": "adam", "learning_rate": 1e-4, "epochs": 300, "scoring": None}
    settings = {"format": FORMAT_VERSION, "parent_key": "a", "status": "ok", "files": {}}
    (directory / "settings.yaml").write_text(
        yaml.safe_dump(settings | {"run": {"seed": 0, "stage": stage}})
    )
    return str(directory)


def create_entry(directory, width, history, control_history):
    return ManifestEntry(
        values={"network.width": width},
        grid_index=0,
        factors={"network.width": width},
        run_directories=[write_run(directory / width / "branch", history)],
        control_directories=[write_run(directory / width / "sham", control_history)],
    )


@pytest.fixture
def results(tmp_path):
    """Return three widths: a jump, a rise that its sham has too, and a run of two epochs."""
    entries = [
        create_entry(tmp_path, "8", create_plateau_history(100), create_plateau_history(2)),
        create_entry(tmp_path, "16", create_plateau_history(400), create_plateau_history(50)),
        create_entry(tmp_path, "$^", create_history([1, 9, np.inf]), create_plateau_history(2)),
    ]
    entries.append(entries[0].model_copy(update={"grid_index": 1}))
    return ExperimentResults(ExperimentManifest(name="mine", scale="smoke", entries=entries))


def test_table_compares_each_branch_with_its_control_run_once(results):
    table = results.build_table()
    assert list(table.columns[:4]) == ["experiment", "network.width", "seed", "branch"]
    assert table["network.width"].tolist() == ["8", "16", "$^"]
    assert table["sham_sustained_ratio"].tolist() == [2, 50, 2]
    assert table["jumped"][:2].tolist() == [True, False] and table["jumped"].isna()[2]


def test_jump_figure_plots_each_branch_under_its_own_label(results):
    figure = draw_experiment_jumps(results)
    figure.figure.draw_without_rendering()  # "$^" is not valid mathtext
    ratios = figure.data[figure.data["panel"] == "sustained ratio"].dropna(subset="x")
    assert dict(zip(ratios["series"], ratios["x"], strict=True)) == {
        "width = 8": 100,
        "width = 16": 400,
    }
    peaks = figure.data.groupby(["panel", "series"])["y"].max()
    assert peaks["network.width = 16"].to_dict() == {"branch error": 400, "sham": 50}


def test_spectrum_figure_plots_switch_and_largest_finite_error(results):
    data = draw_experiment_spectra(results).data
    amplitudes = data[data["x"] == 5].groupby(["series", "panel"], sort=False)["y"].first()
    assert amplitudes["at the peak"].tolist() == pytest.approx([10, 20, 3])
    assert amplitudes["at the switch"].tolist() == pytest.approx([1, 1, 1])


def test_spectra_treat_points_in_cuts_as_zero_error(tmp_path):
    points = np.stack(np.meshgrid(GRID, [0, 1, 2, 3], indexing="ij"), axis=-1).reshape(-1, 2)
    # All of the line y = 0 is cut but its first point, where the error is 0.
    points = points[(points[:, 1] > 0) | (points[:, 0] == 0)]
    write_run(tmp_path / "run", create_history([1, 4]), points)
    spectra = compute_switch_and_peak_spectra(StoredRun(tmp_path / "run"))
    assert spectra[:, 5] == pytest.approx(np.sqrt(3 / 4) * np.array([1, 2]))
