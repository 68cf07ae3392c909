"""Stored files: every format version loads, and errors name the file that is unusable."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import lossjump
from lossjump.core.drivers.history import History
from lossjump.core.drivers.loop import TrainingState
from lossjump.errors import InputError
from lossjump.io import checkpoints
from lossjump.io.formats import FORMAT_VERSION
from lossjump.io.problem_file import ProblemFile, ProblemSpec
from lossjump.workflow.jobs.outputs import _serialize_history
from lossjump.workflow.run import Run
from lossjump.workflow.store.entry import StoreEntry
from lossjump.workflow.store.keys import compute_run_key, list_training_modules
from lossjump.workflow.store.results import StoredRun, read_settings

SAMPLES = Path(__file__).parents[1] / "samples"
SAMPLE_RUN = SAMPLES / "format1" / "run"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_sample_of_each_format_loads(tmp_path, version):
    sample = SAMPLES / f"format{version}"
    result = StoredRun(sample / "run")
    key, history, predictions = result.settings["key"], result.history, result.predictions
    assert (result.settings["format"], result.switched, result.diverged) == (version, True, False)
    shutil.copytree(result.directory, tmp_path / key)
    assert StoreEntry(tmp_path, key).is_finished()

    assert history["epoch"].tolist() == [10, 11, 12, 13, 14]
    error = np.mean((predictions.get_at_epoch(14) - predictions.truth) ** 2)
    assert error == pytest.approx(history["error"].iloc[-1], rel=1e-5)

    checkpoint = checkpoints.read_archive(result.directory / "checkpoint.pt", "checkpoint", key)
    assert (checkpoint["epoch"], checkpoint["axes"]) == (14, ("x", "t"))
    assert checkpoint["weights"].shape == checkpoint["optimizer"]["mean"].shape == (67,)

    state = TrainingState.from_payload(
        checkpoints.read_archive(sample / "state.pt", "state", key)["state"]
    )
    assert (state.start, state.done, state.optimizer["count"]) == (10, 2, 2)
    assert [row["error"] for row in state.history.rows] == history["error"].tolist()[:3]
    assert np.array_equal(state.history.predictions[2], predictions.get_at_epoch(12).reshape(-1, 1))


def test_history_csv_has_all_digits_integer_epochs_and_empty_nan_cells():
    history = History()
    history.rows = [
        {"epoch": 0.0, "error": 0.1 + 0.2, "learning_rate": np.nan, "seconds": 0},
        {"epoch": 1e6, "error": 1e-5, "learning_rate": np.nan, "seconds": 2},
    ]
    assert _serialize_history(history) == (
        b"epoch,error,learning_rate,seconds\n0,0.30000000000000004,,0.0\n1000000,1e-05,,2.0\n"
    )


def serialize_with_torch(content):
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def create_unrelated_archive(_):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("notes.txt", "notes")
    return buffer.getvalue()


def flip_weight_bit(original):
    offset = original.index(torch.load(io.BytesIO(original))["weights"].numpy().tobytes())
    return original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :]


BAD_CHECKPOINTS = {
    "empty": (lambda original: b"", "truncated"),
    "truncated": (lambda original: original[:-200], "truncated"),
    "one bit of a weight": (flip_weight_bit, "damaged"),
    "text": (lambda original: b"epoch,error\n", "not a lossjump checkpoint"),
    "another archive": (create_unrelated_archive, "not a lossjump checkpoint"),
    "another program's": (
        lambda original: serialize_with_torch({"w": torch.ones(2)}),
        "not a lossjump checkpoint",
    ),
    "a state": (
        lambda original: (SAMPLE_RUN.parent / "state.pt").read_bytes(),
        "not a lossjump checkpoint",
    ),
    "newer": (
        lambda original: serialize_with_torch(
            {"lossjump": "checkpoint", "format": FORMAT_VERSION + 1}
        ),
        "upgrade",
    ),
}


@pytest.mark.parametrize(("corrupt", "message"), BAD_CHECKPOINTS.values(), ids=BAD_CHECKPOINTS)
def test_read_archive_error_names_unusable_checkpoint(tmp_path, corrupt, message):
    path = tmp_path / "weights.pt"
    path.write_bytes(corrupt((SAMPLE_RUN / "checkpoint.pt").read_bytes()))
    with pytest.raises(InputError, match=f"^{path}: .*{message}"):
        checkpoints.read_archive(path, "checkpoint")


def test_read_archive_does_not_run_pickled_code(tmp_path):
    path, marker = tmp_path / "weights.pt", tmp_path / "marker"

    class TouchOnUnpickle:
        def __reduce__(self):
            return Path.touch, (marker,)

    checkpoints.save_archive(path, "checkpoint", "key", {"weights": TouchOnUnpickle()})
    with pytest.raises(InputError, match=f"^{path}: not a lossjump checkpoint"):
        checkpoints.read_archive(path, "checkpoint")
    assert not marker.exists()
    torch.load(path, weights_only=False)
    assert marker.exists()


BAD_SETTINGS = {
    "truncated": (lambda original: original[:300], "truncated"),
    "foreign": (lambda original: "files: {}\n", "not written by lossjump"),
    "newer": (
        lambda original: original.replace("format: 1", f"format: {FORMAT_VERSION + 1}"),
        "upgrade",
    ),
}


@pytest.mark.parametrize(("corrupt", "message"), BAD_SETTINGS.values(), ids=BAD_SETTINGS)
def test_read_settings_error_names_unusable_file(tmp_path, corrupt, message):
    path = tmp_path / "settings.yaml"
    path.write_text(corrupt((SAMPLE_RUN / "settings.yaml").read_text()))
    with pytest.raises(InputError, match=f"^{path}: .*{message}"):
        read_settings(tmp_path)


@pytest.mark.parametrize(
    ("version", "name"),
    [
        (1, "run"),
        (1, "study"),
        (2, "run"),
        (3, "run"),
        (3, "logger"),
        (4, "features"),
        (5, "splines"),
        (5, "windows"),
    ],
)
def test_checkpoint_predicts_its_pinned_values(version, name):
    expected = json.loads((SAMPLES / f"format{version}" / "predicted.json").read_text())[name]
    model = lossjump.load(SAMPLES / f"format{version}" / name)
    assert np.allclose(model(expected["points"]).detach(), expected["values"], rtol=1e-13, atol=0)
    assert model.constants == pytest.approx(expected["constants"], rel=1e-13)


def test_run_key_covers_time_options_and_their_code(tmp_path):
    (tmp_path / "log.csv").write_text("t,u\n0,1\n")

    def create_run(**options):
        data = {"file": "log.csv", **options}
        spec = ProblemSpec(domain={"t": [0, 1]}, equations="u_t = 0", data=data)
        problem = ProblemFile(path=tmp_path / "problem.yaml", spec=spec)
        return Run(problem=problem, network={}, seed=0, precision="float64", stage={"epochs": 1})

    options = {"time_unit": "h", "timezone": "UTC", "start": "10:00", "dates": "day first"}
    runs = [create_run(), *(create_run(**{key: value}) for key, value in options.items())]
    assert len(set(map(compute_run_key, runs))) == len(runs)
    modules = {path.stem for path in list_training_modules(runs[0])}
    assert modules >= {"sources", "time_axis", "time_conversion", "timestamps", "timezones"}
