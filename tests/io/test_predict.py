"""`predict` gives the definitions and their standard errors from a checkpoint alone."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import lossjump
from lossjump.errors import InputError
from lossjump.io.export import export_model

SAMPLES = Path(__file__).parents[1] / "samples"
TIMES = np.linspace(0.1, 3, 30)


def create_untrained_model(directory, **keys):
    """Return the model of `keys` after one step, saved in `directory` and loaded again."""
    if "data" in keys or "experiments" in keys:
        keys["pretrain"] = {"epochs": 1}
    problem = lossjump.Problem(network={"depth": 1, "width": 5}, **keys)
    lossjump.solve(problem, steps=1, progress=False).save(directory)
    return lossjump.load(directory)


def differentiate(model, points, *axes):
    points = torch.tensor(points, requires_grad=True)
    values = model(points)[:, 0]
    for axis in axes:
        values = torch.autograd.grad(values.sum(), points, create_graph=True)[0][:, axis]
    return values.detach().numpy()


def test_predict_evaluates_derivatives_tables_and_vector_components(tmp_path):
    nodes = np.linspace(0, 4, 9)
    model = create_untrained_model(
        tmp_path,
        domain={"x": [0, 4], "y": [1, 1.5]},
        cut={"hole": "(x - 3)^2 + (y - 1.25)^2 < 0.01"},
        inputs={"k": {"x": nodes, "k": 1 + nodes**3}},
        definitions={
            "q": "-k*grad(u)",
            "s": "diff(k*u_y, x) + u^2",
            "two": "2",
            "outflow": "u_n",
            "is_left": "x < 1",
        },
        equations="laplace(u) = 1",
        conditions={"boundary": "u = 300"},
    )
    points = np.array([[0.3, 1.1], [2.2, 1.5], [3.1, 1.25], [3, 1.25]])
    frame = model.predict(points)
    assert list(frame) == ["x", "y", "u", "q_x", "q_y", "s", "two"]
    assert frame["u"].isna().tolist() == [False, False, False, True]
    frame, x = model.predict(points, extrapolate=True), points[:, 0]
    u, u_x, u_y, u_xy = (differentiate(model, points, *axes) for axes in ([], [0], [1], [0, 1]))
    k = 1 + x**3
    expected = [u, -k * u_x, -k * u_y, 3 * x**2 * u_y + k * u_xy + u**2, 2 + 0 * x]
    assert_allclose(frame.iloc[:, 2:].T, expected, rtol=1e-9)
    with pytest.raises(InputError, match="outside the domain"):
        model.predict([[5, 1]])


def test_predict_takes_flux_on_interface_from_one_side(tmp_path):
    model = create_untrained_model(
        tmp_path,
        domain={"x": [0, 0.7]},
        definitions={"k": "where(x < 0.3, 1, 10)", "q": "-where(x <= 0.3, 1, 10)*u_x"},
        equations="diff(k*u_x, x) = 1",
        conditions={"boundary": "u = x"},
    )
    frame = model.predict({"x": [0.3, 0.3 + 1e-7]})
    assert frame["k"].tolist() == [10, 10]
    assert frame["q"][0] == pytest.approx(frame["q"][1], rel=1e-4)


@pytest.mark.parametrize("sample", ["format1/run", "format2/run", "format3/run"])
def test_predict_gives_fields_of_old_checkpoint_and_keeps_index(sample):
    model = lossjump.load(SAMPLES / sample)
    points = pd.DataFrame(dict.fromkeys(model.axes, (0.25, 0.5)), index=[7, 3])
    frame = model.predict(points)
    assert list(frame) == [*model.axes, *model.fields] and frame.index.tolist() == [7, 3]
    assert_allclose(frame[list(model.fields)], model(points).detach(), rtol=1e-12)
    assert model.predict(points[:0]).empty


@pytest.fixture(scope="module")
def decay_fit(tmp_path_factory):
    """A fit of the signal gain*u, with u = exp(-t h/m). The data fix h/m, but not h or m."""
    noise = 0.02 * np.random.default_rng(0).normal(size=len(TIMES))
    problem = lossjump.Problem(
        domain={"t": [0, 8]},
        constants={"h": {"fit": 1}, "m": {"fit": 2.5}, "gain": {"fit": 2.5}},
        definitions={"signal": "gain*u", "rate": "h/m", "power": "-m*u_t"},
        equations="u_t = -rate*u",
        conditions={"t = 0": "u = 1"},
        network={"depth": 1, "width": 12},
    )
    data = {"t": TIMES, "signal": 3 * np.exp(-TIMES / 2) + noise}
    result, directory = lossjump.solve(problem, data, progress=False), tmp_path_factory.mktemp("a")
    result.save(directory)
    return result.verdict, directory


def compute_decay_bands(verdict, times):
    """Return the signal and its classical standard error at `times`, for the fit in `verdict`."""
    gain, rate = verdict["constants"]["gain"]["value"], verdict["combinations"][0]["value"]
    at_data, at_times = (
        np.exp(-rate * t)[:, None] * np.column_stack([1 + 0 * t, -gain * t]) for t in (TIMES, times)
    )
    covariance = verdict["noise"]["signal"]["deviation"] ** 2 * np.linalg.inv(at_data.T @ at_data)
    return gain * at_times[:, 0], np.sqrt(((at_times @ covariance) * at_times).sum(axis=1))


def test_predict_bands_match_delta_method_beyond_the_data(decay_fit):
    verdict, directory = decay_fit
    model, times = lossjump.load(directory), np.array([0, 1, 3, 6, 8])
    assert model.fields == ("u",) and model([[1.0]]).shape == (1, 1)
    assert verdict["constants"]["gain"]["value"] == pytest.approx(3, abs=0.05)
    frame = model.predict({"t": times})
    signal, error = compute_decay_bands(verdict, times)
    assert_allclose(frame["signal"], signal, atol=error.min() / 2)
    assert_allclose(frame["signal_std"], error, rtol=0.2)
    assert_allclose(frame["rate_std"], verdict["combinations"][0]["standard_error"], rtol=0.02)
    assert np.isinf(frame["power_std"][0])
    assert model.coverage_factor == pytest.approx(2.048, abs=0.01)  # 28 degrees of freedom


def test_estimated_error_averages_over_the_domain(decay_fit):
    verdict, _ = decay_fit
    signal, error = compute_decay_bands(verdict, np.linspace(0, 8, 400))
    expected = np.linalg.norm(error) / np.linalg.norm(signal)
    assert verdict["fields"]["signal"]["estimated_error"] == pytest.approx(expected, rel=0.1)


def test_export_writes_columns_of_predict(decay_fit, tmp_path):
    export_model(decay_fit[1], tmp_path / "a.csv", grid={"t": 3})
    expected = lossjump.load(decay_fit[1]).predict({"t": [0, 4, 8]})
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "a.csv"), expected)


def test_predict_has_no_standard_error_where_data_replace_a_condition(tmp_path):
    with pytest.warns(match="too few conditions"):
        model = create_untrained_model(
            tmp_path,
            domain={"t": [0, 3]},
            constants={"k": {"fit": 1}},
            definitions={"half_life": "log(2)/k"},
            equations="u_t = -k*u",
            data={"t": TIMES, "u": np.exp(-TIMES)},
        )
    frame = model.predict([[1.0]])
    assert np.isnan(frame["u_std"][0]) and frame["half_life_std"][0] > 0


def test_predict_selects_experiment_under_declared_names(tmp_path):
    data = {"t": TIMES, "double": 2 * np.exp(-TIMES)}
    model = create_untrained_model(
        tmp_path,
        domain={"t": [0, 3]},
        constants={"k": {"fit": 1}, "start": 1},
        definitions={"double": "2*u"},
        equations="u_t = -k*u",
        conditions={"t = 0": "u = start"},
        experiments={"low": {"data": data}, "high": {"constants": {"start": 5}}},
    )
    assert model.fields == ("u_low", "u_high")
    merged, high = model.predict([[1.0]]), model.predict([[1.0]], experiment="high")
    assert list(high) == ["t", "u", "double", "u_std", "double_std"]
    assert high["double"][0] == merged["double_high"][0] == 2 * merged["u_high"][0]
    assert model([[1.0]])[0, 1].item() == pytest.approx(merged["u_high"][0])
    with pytest.raises(InputError, match="expected one of low, high"):
        model.predict([[1.0]], experiment="medium")
