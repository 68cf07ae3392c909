"""Constants estimated from few observations, against scipy's curve_fit."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import curve_fit

import lossjump
from lossjump.study.summary import describe_warnings

SMALL_NETWORK = {"depth": 2, "width": 16, "waves": 0}
POINTS = {"residual": 60, "initial": 10, "growth": 1}


def evaluate_decay(t, k):
    return np.exp(-k * t)


def sample_observations(k, interval, count, noise, seed=0):
    rng = np.random.default_rng(seed)
    t = np.sort(rng.uniform(*interval, count))
    return pd.DataFrame({"t": t, "u": evaluate_decay(t, k) + noise * rng.normal(size=count)})


def fit_decay_rate(observations, guess, without=()):
    problem = lossjump.Problem(
        domain={"t": [0, 3]},
        equations="u_t = -k*u",
        conditions={"t = 0": "u = 1"},
        constants={"k": {"fit": guess}},
        network=SMALL_NETWORK,
        branches={"guarded": {"points": POINTS, "without": list(without)}},
    )
    return lossjump.solve(problem, data=observations, progress=False).verdict


def assert_matches_curve_fit(verdict, observations, k):
    (value,), ((variance,),) = curve_fit(evaluate_decay, observations.t, observations.u, [k])
    constant = verdict["constants"]["k"]
    assert constant["trusted"]
    assert constant["value"] == pytest.approx(value, abs=0.2 * variance**0.5)
    assert constant["standard_error"] == pytest.approx(variance**0.5, rel=0.1)


@pytest.mark.parametrize(("count", "without"), [(4, []), (9, ["search"])])
def test_estimator_fits_too_few_rows_for_validation(count, without):
    observations = sample_observations(1.5, (0, 2), count, 0.02)
    verdict = fit_decay_rate(observations, 1, without)
    assert_matches_curve_fit(verdict, observations, 1.5)


@pytest.mark.parametrize(
    ("k", "skewed_side", "without"), [(10, None, []), (14, "above", []), (14, "above", ["search"])]
)
def test_estimator_distrusts_skewed_constant(k, skewed_side, without):
    # The first observation's sensitivity falls by 30% per unit of k. The standard errors of k are
    # 1.4 and 2.7.
    t = np.linspace(0.3, 3, 20)
    observations = pd.DataFrame({"t": t, "u": evaluate_decay(t, k) + 0.03 * (-1) ** np.arange(20)})
    verdict = fit_decay_rate(observations, 4, without)
    constant = verdict["constants"]["k"]
    assert (
        constant["determined"]
        and constant["loose"] == skewed_side
        and constant["trusted"] == (not skewed_side)
    )
    has_warning = any("much further above" in sentence for sentence in describe_warnings(verdict))
    assert has_warning == bool(skewed_side)


def test_search_avoids_flat_region():
    observations = sample_observations(1.5, (1.9, 2.1), 20, 0.03, seed=4)
    assert_matches_curve_fit(fit_decay_rate(observations, 30), observations, 1.5)
