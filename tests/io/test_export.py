"""Exported files contain the model's values, and DataReader reads them."""

import errno
import os
import shutil
from pathlib import Path

import meshio
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lossjump
from lossjump.errors import InputError, LossjumpError
from lossjump.io.datafiles.read import DataReader
from lossjump.io.datafiles.source import DataSource
from lossjump.io.export import export_model

pytestmark = pytest.mark.usefixtures("in_process_readers")
SUFFIXES = ["csv", "npz", "vtu"]
FORMAT_1 = Path(__file__).parents[1] / "samples" / "format1" / "run"
FORMAT_2 = FORMAT_1.parents[1] / "format2" / "run"
# t is in hours from 2026-06-01 06:00 in Europe/Berlin.
LOGGER = FORMAT_1.parents[1] / "format3" / "logger"


@pytest.fixture(scope="module")
def plate_checkpoint(tmp_path_factory):
    """A checkpoint on a plate with a hole."""
    problem = lossjump.Problem(
        domain={"x": [-2, 2], "r": [-2, 2], "t": [0, 1]},
        coordinates="cartesian",
        cut={"hole": "x^2 + r^2 < 1"},
        equations=["u_t = laplace(u)"],
        conditions={"t = 0": "u = x", "boundary": "u = x"},
        network={"depth": 1, "width": 4},
    )
    checkpoint_directory = tmp_path_factory.mktemp("plate")
    lossjump.solve(problem, steps=1, progress=False).save(checkpoint_directory)
    return checkpoint_directory


def read_verified_points(checkpoint, path):
    """Assert that the file `path` has the values of `checkpoint`, and return its points."""
    model = lossjump.load(checkpoint)
    rows = DataReader(path.parent, model.axes).read_observations(
        DataSource(file=path), model.fields
    )
    assert_allclose(rows.values, model(rows.points).detach(), rtol=1e-12, atol=1e-14)
    return rows.points.tolist()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_export_grid_omits_excluded_region(plate_checkpoint, tmp_path, suffix):
    export_model(plate_checkpoint, tmp_path / f"a.{suffix}", grid={"x": 5, "r": 5, "t": 2})
    expected = [[x, r, t] for x in range(-2, 3) for r in range(-2, 3) for t in (0, 1) if x or r]
    assert read_verified_points(plate_checkpoint, tmp_path / f"a.{suffix}") == expected


def test_export_vtu_cells_follow_vtk_order_outside_excluded_region(plate_checkpoint, tmp_path):
    export_model(plate_checkpoint, tmp_path / "a.vtu", grid={"x": 5, "r": 5, "t": 2})
    mesh = meshio.read(tmp_path / "a.vtu")
    corners = mesh.points[mesh.cells_dict["hexahedron"]]
    cube = [[x, y, z] for z in (0, 1) for x, y in [(0, 0), (1, 0), (1, 1), (0, 1)]]
    assert_array_equal(corners - corners[:, :1], [cube] * 12)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_export_evaluates_points_from_file(plate_checkpoint, tmp_path, suffix, caplog):
    (tmp_path / "p.csv").write_text("name;Time;r;x\na;0,5;0;0,9999\nb;1;0;0\nc;0;2;-1,5\n")
    export_model(plate_checkpoint, tmp_path / f"a.{suffix}", at=tmp_path / "p.csv")
    assert read_verified_points(plate_checkpoint, tmp_path / f"a.{suffix}") == [
        [0.9999, 0, 0.5],
        [-1.5, 2, 0],
    ]
    assert "left out 1 points" in caplog.text


@pytest.mark.parametrize(
    ("output_name", "options", "expected_message"),
    [
        ("a.txt", {}, r"ends in \.csv"),
        ("a.csv", {"grid": {"y": 5}}, "one of the axes x, r, t"),
        ("a.csv", {"grid": {"x": 1}}, "at least 2"),
        ("a.csv", {"grid": {"x": 10**9}}, "over the limit"),
        ("a.csv", {"at": Path("p.csv"), "grid": {"x": 5}}, "not with both"),
        ("a.csv", {"at": Path("p.csv")}, "t runs from 7 to 7, outside the domain"),
        ("../work/p.csv", {"at": Path("p.csv")}, "also the input"),
    ],
)
def test_export_with_invalid_options_writes_no_file(
    plate_checkpoint, tmp_path, monkeypatch, output_name, options, expected_message
):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    Path("p.csv").write_text("x,r,t\n2,2,7\n")
    with pytest.raises(InputError, match=expected_message):
        export_model(plate_checkpoint, Path(output_name), **options)
    assert [path.read_text() for path in Path().iterdir()] == ["x,r,t\n2,2,7\n"]


def test_export_on_full_disk_keeps_existing_file(plate_checkpoint, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    export_model(plate_checkpoint, tmp_path / "a.csv", grid={"x": 3, "r": 3, "t": 2})
    expected = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(LossjumpError, match="No space"):
        export_model(plate_checkpoint, tmp_path / "a.csv", grid={"x": 2, "r": 2, "t": 2})
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected


def test_export_from_format_1_requires_points_and_keeps_checkpoint(tmp_path):
    with pytest.raises(InputError, match="--at"):
        export_model(FORMAT_1, tmp_path / "a.csv")
    axes = lossjump.load(FORMAT_1).axes
    np.savez(tmp_path / "p.npz", **dict.fromkeys(axes, (0.25, 0.5)))
    export_model(FORMAT_1, tmp_path / "a.csv", at=tmp_path / "p.npz")
    assert read_verified_points(FORMAT_1, tmp_path / "a.csv") == [
        [0.25] * len(axes),
        [0.5] * len(axes),
    ]
    named_npz = shutil.copy(FORMAT_1 / "checkpoint.pt", tmp_path / "model.npz")
    with pytest.raises(InputError, match="also the input"):
        export_model(named_npz, named_npz, at=tmp_path / "p.npz")


@pytest.mark.parametrize(
    "text",
    [
        "Time\n2026-06-01 12:00\n2026-06-01 12:30",
        "Time\n12:00\n12:30",
        "t\n2026-06-01T10:00Z\n2026-06-01T10:30Z",
        "Date;Time\n06/01/2026;12:00\n06/01/2026;12:30",
        "t\n0 days 06:00:00\n0 days 06:30:00",
        "t [min]\n360\n390",
    ],
)
def test_export_keeps_time_origin(tmp_path, text):
    (tmp_path / "points.csv").write_text(text)
    export_model(LOGGER, tmp_path / "out.csv", at=tmp_path / "points.csv")
    assert read_verified_points(LOGGER, tmp_path / "out.csv") == [[6], [6.5]]


@pytest.mark.parametrize("checkpoint", [FORMAT_1, FORMAT_2])
def test_export_from_older_format_rejects_dates(tmp_path, checkpoint):
    (tmp_path / "points.csv").write_text("x,t\n0.5,2026-06-01 12:00\n")
    with pytest.raises(InputError, match="does not record the origin"):
        export_model(checkpoint, tmp_path / "out.csv", at=tmp_path / "points.csv")


@pytest.mark.parametrize("checkpoint", [FORMAT_2, LOGGER])
def test_export_replaces_only_its_own_unchanged_output(tmp_path, checkpoint):
    output = tmp_path / "log.csv"
    output.write_text("t,u\n0,1\n")
    with pytest.raises(InputError, match="not the unchanged output"):
        export_model(checkpoint, output, grid={"t": 2})
    assert output.read_text() == "t,u\n0,1\n"

    output.unlink()
    export_model(FORMAT_2, output, grid={"t": 2})
    export_model(checkpoint, output, grid={"t": 3})
    assert pd.read_csv(output)["t"].nunique() == 3

    output.write_text(edited := output.read_text() + "# checked\n")
    with pytest.raises(InputError, match="not the unchanged output"):
        export_model(checkpoint, output, grid={"t": 2})
    assert output.read_text() == edited


def test_export_keeps_earlier_output_that_became_the_data(tmp_path):
    export_model(LOGGER, tmp_path / "log.csv", grid={"t": 5})
    problem = lossjump.Problem(
        domain={"t": [0, 12]},
        equations="u_t = -0.2*(u - 20)",
        conditions={"t = 0": "u = 90"},
        data=tmp_path / "log.csv",
        network={"depth": 1, "width": 4},
        pretrain={"epochs": 1},
    )
    lossjump.solve(problem, steps=1, progress=False).save(tmp_path / "run")
    with pytest.raises(InputError, match="the problem's own data"):
        export_model(tmp_path / "run", tmp_path / "log.csv")
