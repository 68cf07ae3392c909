"""Fits through `solve`: the search, then the network or the splines, then the verdict."""

import numpy as np
import pytest

import lossjump
from classical_fits import define_ode
from lossjump.study.summary import summarize_verdict

TIMES = np.linspace(0.1, 10, 100)
NOISE = np.random.default_rng(0).normal(size=100)
DECAY = define_ode(10, "u_t = -k*u", "u = 1", k=0.5)


def fit_series(keys, values, times=TIMES, width=12, **stage):
    problem = lossjump.Problem(
        **keys,
        network={"depth": 2, "width": width, "waves": 0},
        pretrain={"epochs": 15},
        branches={"guarded": {"points": {"residual": 100, "initial": 10, "growth": 1}, **stage}},
    )
    return lossjump.solve(problem, {"t": times, "u": values}, progress=False)


def test_fit_distrusts_only_constants_on_which_alternatives_differ():
    keys = define_ode(10, "u_t = c*exp(-a*t) - b*u", "u = 0", a=1, b=0.5, c=2)
    truth = (np.exp(-0.3 * TIMES) - np.exp(-2 * TIMES)) / 1.7
    result = fit_series(keys, truth + 0.005 * NOISE)
    verdict, (alternative,) = result.verdict, result.alternatives
    assert [each["trusted"] for each in verdict["constants"].values()] == [False, False, True]
    assert verdict["alternatives"][0]["constants"]["a"]["value"] == pytest.approx(0.3, rel=0.05)
    for model in (result.model, alternative):
        assert model.predict({"t": TIMES})["u"].to_numpy() == pytest.approx(truth, abs=0.005)
    assert any("fit as well with a = 0." in line for line in summarize_verdict(verdict))


def test_fit_hands_over_to_splines_with_bands():
    keys = define_ode(10, "u_tt = -w^2*u", ["u = 1", "u_t = 0"], w=2)
    result = fit_series(keys, np.cos(5 * TIMES) + 0.05 * NOISE, width=2)
    constant, predicted = result.verdict["constants"]["w"], result.model.predict({"t": TIMES})
    phases = constant["value"] * TIMES
    assert result.verdict["method"] == "splines" and constant["trusted"]
    assert constant["value"] == pytest.approx(5, abs=0.01)
    assert predicted["u"].to_numpy() == pytest.approx(np.cos(phases), abs=1e-5)
    expected_std = constant["standard_error"] * np.abs(TIMES * np.sin(phases))
    assert predicted["u_std"].to_numpy() == pytest.approx(expected_std, abs=1e-4)


def test_fit_keeps_observed_steady_state_when_splines_find_another():
    # Bratu's problem has a lower and an upper solution. The data are of the upper one.
    x, theta = np.linspace(0.02, 0.98, 40), 10.938702772122107
    truth = -2 * np.log(np.cosh((x - 0.5) * theta / 2) / np.cosh(theta / 4))
    problem = lossjump.Problem(
        domain={"x": [0, 1]},
        constants={"c": {"fit": 1.2}},
        equations="u_xx + c*exp(u) = 0",
        conditions={"boundary": "u = 0"},
        network={"depth": 2, "width": 2, "waves": 0},
        branches={"guarded": {"points": {"residual": 60, "boundary": 10, "growth": 1}}},
    )
    data = {"x": x, "u": truth + 1e-3 * NOISE[:40]}
    result = lossjump.solve(problem, data, steps=50, progress=False)
    assert result.verdict["constants"]["c"]["value"] == pytest.approx(1, abs=0.01)
    assert result.model.predict({"x": x})["u"].to_numpy() == pytest.approx(truth, abs=0.2)


def test_fit_trusts_nothing_on_too_few_rows():
    times = TIMES[10:40:10]
    verdict = fit_series(DECAY, np.exp(-0.4 * times) + 0.01, times).verdict
    assert verdict["converged"] and verdict["constants"]["k"]["determined"]
    assert not verdict["constants"]["k"]["trusted"]
    assert any("too few readings to test the fit" in line for line in summarize_verdict(verdict))


@pytest.mark.parametrize(("without", "physics"), [([], "disagrees"), (["search"], "unknown")])
def test_only_searched_fit_is_said_to_disagree(without, physics):
    values = 0.2 + 0.8 * np.exp(-0.5 * TIMES) + 0.005 * NOISE
    verdict = fit_series(DECAY, values, without=without).verdict
    assert verdict["converged"] and verdict["disagreements"] and verdict["physics"] == physics
    assert any("The search was local" in line for line in summarize_verdict(verdict)) == bool(
        without
    )
