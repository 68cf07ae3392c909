"""A trained model takes tables and dates, rejects points outside its domain, and bounds memory."""

from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import lossjump
from lossjump.core.models import chunking
from lossjump.core.time_axis import TimeAxis
from lossjump.errors import InputError
from lossjump.io import checkpoints
from lossjump.io.model import TrainedModel

SAMPLES = Path(__file__).parents[1] / "samples"
LOGGER = SAMPLES / "format3" / "logger"  # t in [0, 12] hours from 2026-06-01 06:00 in Berlin
HEAT = SAMPLES / "format3" / "run"  # x and t in [0, 1]
DATES = pd.to_datetime(["2026-06-01 12:00", "2026-06-01 07:30"])
DURATIONS = pd.to_timedelta([6, 1.5], "h")


def load_model(directory, **changes):
    return TrainedModel(
        checkpoints.read_archive(directory / "checkpoint.pt", "checkpoint") | changes
    )


def fit_model(table, span, **options):
    problem = lossjump.Problem(
        domain={"t": span},
        equations="u_t = 0",
        conditions={f"t = {span[0]}": "u = 1"},
        data={"table": table, **options},
        network={"depth": 1, "width": 4},
        pretrain={"epochs": 1},
    )
    return lossjump.solve(problem, steps=1, progress=False).model


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"t": DATES, "u": 0}),
        pd.DataFrame({"Time": DATES.astype(str)}),
        pd.DataFrame({"u": 0}, index=DATES),
        pd.DataFrame({"u": 0}, index=pd.Index([6, 1.5], name="t")),
        {"t": DATES.tz_localize("Europe/Berlin").tz_convert("Asia/Tokyo")},
        {"t": list(DATES.to_pydatetime())},
        {"t": ["12:00", "07:30"]},
        {"t": DURATIONS},
        {"t": [timedelta(hours=6), timedelta(minutes=90)]},
        {"t [min]": [360, 90]},
    ],
)
def test_model_converts_times_to_its_axis(table):
    model = lossjump.load(LOGGER)
    assert torch.equal(model(table), model([[6], [1.5]]))
    assert model.contains(table).tolist() == [True, True]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (pd.date_range("2026-06-01 06:00", periods=3, freq="5min"), [0, 300, 600]),
        (pd.to_timedelta([60, 65, 70], "min"), [0, 300, 600]),
        (["23:55", "00:00", "00:05"], [0, 300, 600]),
        (["01/02/2027 10:00", "01/02/2027 10:05", "01/02/2027 10:10"], [0, 300, 600]),
    ],
)
def test_fitted_model_keeps_time_origin_of_its_frame(times, expected):
    frame = pd.DataFrame({"t": times, "u": 1.0})
    model = fit_model(frame, [0, 600])
    assert model.convert_points(frame)[:, 0].tolist() == expected
    assert model.convert_points(frame[2:])[:, 0].tolist() == expected[2:]


def test_model_takes_single_date():
    model = lossjump.load(LOGGER)
    assert torch.equal(model({"t": DATES[0]}), model([6]))


@pytest.mark.parametrize(
    ("time_axis", "times", "cause"),
    [
        (None, DATES, "format 1 or 2"),
        (None, DURATIONS, "format 1 or 2"),
        (TimeAxis(), DATES, "date of t = 0 is unknown"),
        (TimeAxis("h", "date", has_utc_offsets=True), DATES, "have UTC offsets"),
        (TimeAxis("h", "date"), DATES.tz_localize("Asia/Tokyo"), "have no UTC offsets"),
    ],
)
def test_model_rejects_times_that_its_axis_cannot_convert(time_axis, times, cause):
    model = load_model(LOGGER, time_axis=time_axis and asdict(time_axis))
    with pytest.raises(InputError, match=cause):
        model({"t": times})


@pytest.mark.parametrize("t", [24, -0.1, np.nan, np.inf])
def test_model_rejects_point_outside_domain(t):
    model, points = lossjump.load(LOGGER), [[12.01], [t]]
    assert model.contains(points).tolist() == [True, False]
    with pytest.raises(InputError, match=r"^t .*extrapolate=True"):
        model(points)
    assert_close(model(points, extrapolate=True)[0], model(points[0]))


def test_format_1_model_rejects_only_nonfinite_points():
    model = lossjump.load(SAMPLES / "format1" / "run")
    assert model.contains([[7, 7], [np.nan, 0]]).tolist() == [True, False]
    assert model([7, 7]).isfinite().all()


def test_periodic_axis_wraps():
    model = load_model(HEAT, periodic=("x",), cuts=[("add", "x", -0.9)])
    assert_close(model([[2.25, 0.5], [-0.75, 0.5]]), model([[0.25, 0.5]] * 2))
    assert model.contains([[2.25, 0.5], [1.95, 0.5], [0.25, 2]]).tolist() == [True, False, False]


def test_dict_of_tensors_keeps_graph():
    model, t = lossjump.load(LOGGER), torch.tensor([1.5, 6.0], requires_grad=True)
    values = model({"t": t})[:, 0]
    (derivatives,) = torch.autograd.grad(values.sum(), t)
    assert_close(derivatives, -0.2 * (values.float() - 20), rtol=1e-3, atol=0)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # torch.func.jvp calls it
def test_chunked_derivatives_match_direct_ones(monkeypatch):
    model = lossjump.load(HEAT)
    points = torch.rand(11, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def compute_derivatives():
        leaf = points.clone().requires_grad_()
        values = model(leaf)
        (first,) = torch.autograd.grad(values.sum(), leaf, create_graph=True)
        second = torch.autograd.grad(first.square().sum(), (leaf, model.weights))
        tangent = torch.func.jvp(model, (points,), (torch.ones_like(points),))[1]
        assert_close(torch.func.grad(lambda inputs: model(inputs).sum())(points), first)
        assert_close(torch.vmap(torch.func.jacrev(model))(points)[:, 0], first)
        return values, first, *second, tangent

    expected = compute_derivatives()
    monkeypatch.setattr(chunking, "_MAX_DIRECT_ACTIVATIONS", 50)
    monkeypatch.setattr(chunking, "_CHUNK_ACTIVATIONS", 50)
    assert_close(compute_derivatives(), expected, rtol=1e-12, atol=1e-14)


def test_large_call_saves_no_activations():
    model, points, saved_sizes = lossjump.load(HEAT), np.full((400_000, 2), 0.5), []

    def record_size(tensor):
        saved_sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        values = model(points)
    assert values.requires_grad
    assert sum(saved_sizes) == points.size + model.weights.numel()
