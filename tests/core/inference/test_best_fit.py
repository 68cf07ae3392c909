"""The search for the best minimum, its alternatives, its intervals and censored readings."""

import numpy as np
import pytest
from scipy.optimize import brentq, minimize_scalar
from scipy.stats import t as student_t

from classical_fits import define_ode, search_and_assess
from lossjump.core.inference.noise import NoiseEstimate, pool_noise

TIMES = np.linspace(0.1, 10, 100)
NOISE = np.random.default_rng(0).normal(size=100)


def assert_recovers(statistics, **true_values):
    for name, value in true_values.items():
        constant = statistics["constants"][name]
        assert abs(constant["value"] - value) < 3.5 * constant["standard_error"] < 0.1 * value


@pytest.mark.parametrize("guess", [0.15, 20])
def test_search_finds_frequency_from_far_guess_and_keeps_its_sign(guess):
    keys = define_ode(10, "u_tt = -w^2*u", ["u = 1", "u_t = 0"], w=guess)
    statistics = search_and_assess(keys, TIMES, np.cos(3 * TIMES) + 0.05 * NOISE)
    assert_recovers(statistics, w=3)
    assert not statistics["alternatives"] and not statistics["disagreements"]


def test_search_ignores_sentinels_and_spike():
    values = 5 * np.exp(-0.4 * TIMES) + 0.05 * NOISE
    values[20:35], values[70] = -999, 300
    statistics = search_and_assess(define_ode(10, "u_t = -k*u", "u = a", k=8, a=0.3), TIMES, values)
    assert_recovers(statistics, k=0.4, a=5)
    assert [outlier["row"] for outlier in statistics["outliers"]] == [*range(20, 35), 70]
    assert not statistics["censored"]


def test_search_is_accurate_on_exact_data():
    keys = define_ode(10, "u_t = -k*u", "u = a", k=8, a=0.3)
    statistics = search_and_assess(keys, TIMES, 5 * np.exp(-0.4 * TIMES))
    assert statistics["constants"]["k"]["value"] == pytest.approx(0.4, rel=1e-6)
    assert not statistics["disagreements"] and not statistics["alternatives"]


def test_interval_ends_at_active_bound():
    keys = define_ode(10, "u_t = -k*u", "u = a", k=0.1, a=1)
    keys["constants"]["k"]["max"] = 0.39
    constant = search_and_assess(keys, TIMES, 5 * np.exp(-0.4 * TIMES) + 0.05 * NOISE)["constants"][
        "k"
    ]
    assert constant["at_bound"] == "max"
    assert 0.37 < constant["interval"][0] < constant["interval"][1] == 0.39


def test_search_crosses_zero_to_constant_of_other_sign():
    statistics = search_and_assess(
        define_ode(10, "u_t = a", "u = 0", a=1), TIMES, NOISE - 4 * TIMES
    )
    assert statistics["constants"]["a"]["value"] == pytest.approx(-4, abs=0.1)


def test_search_reports_exchanged_rates_with_nearest_to_guess_first():
    keys = define_ode(10, "u_t = exp(-a*t) - b*u", "u = 0", a=1, b=0.5)
    values = (np.exp(-0.3 * TIMES) - np.exp(-2 * TIMES)) / 1.7 + 0.002 * NOISE
    statistics = search_and_assess(keys, TIMES, values)
    assert_recovers(statistics, a=2, b=0.3)
    (alternative,) = statistics["alternatives"]
    assert alternative == pytest.approx([0.3, 2], rel=0.03)


@pytest.mark.parametrize("rate", ["a/b", "(a + b)"])
def test_flat_valley_gives_no_alternatives(rate):
    keys = define_ode(10, f"u_t = -{rate}*u", "u = c", a=1, b=2, c=1)
    statistics = search_and_assess(keys, TIMES, 5 * np.exp(-0.4 * TIMES) + 0.05 * NOISE)
    assert_recovers(statistics, c=5)
    assert not statistics["alternatives"]
    assert statistics["combinations"][0]["value"] == pytest.approx(0.4, abs=0.01)


def test_interval_of_linear_constant_is_students():
    times, values = TIMES[::25], 2 * TIMES[::25] + 0.1 * NOISE[:4]
    constant = search_and_assess(define_ode(10, "u_t = a", "u = 0", a=1), times, values)[
        "constants"
    ]["a"]
    expected = student_t.interval(0.95, 3, constant["value"], constant["standard_error"])
    assert constant["interval"] == pytest.approx(expected, rel=1e-6)


def test_interval_of_skewed_constant_follows_profile_likelihood():
    times = np.linspace(0.5, 4, 8)
    values = 5 * (1 - np.exp(-times)) + 0.4 * NOISE[:8]
    keys = define_ode(4, "u_t = k*(top - u)", "u = 0", k=2, top=3)
    low, high = search_and_assess(keys, times, values)["constants"]["k"]["interval"]

    def compute_profile(k):
        return np.linalg.lstsq(1 - np.exp(-k * times[:, None]), values)[1][0]

    best = minimize_scalar(compute_profile, (0.5, 2))
    threshold = best.fun * (1 + student_t.ppf(0.975, 6) ** 2 / 6)
    ends = [brentq(lambda k: compute_profile(k) - threshold, best.x, end) for end in (0.01, 20)]
    assert [low, high] == pytest.approx(ends, rel=0.02)
    assert high - best.x > 1.2 * (best.x - low)


@pytest.mark.parametrize(("sign", "side"), [(1, "upper"), (-1, "lower")])
def test_readings_at_sensor_limit_are_censored(sign, side):
    values = np.minimum(10 * (1 - np.exp(-0.4 * TIMES)) + 0.05 * NOISE, 8)
    keys = define_ode(10, f"u_t = k*({sign}*top - u)", "u = 0", k=1, top=5)
    statistics = search_and_assess(keys, TIMES, sign * values)
    assert_recovers(statistics, k=0.4, top=10)
    count = int((values == 8).sum())
    assert statistics["censored"] == [
        {"field": "u", "limit": 8 * sign, "side": side, "count": count}
    ]
    assert not statistics["disagreements"] and not statistics["outliers"]


def test_rounded_plateau_is_not_censored():
    values = np.round(10 * (1 - np.exp(-TIMES)), 1)
    keys = define_ode(10, "u_t = k*(top - u)", "u = 0", k=2, top=5)
    assert not search_and_assess(keys, TIMES, values)["censored"]


@pytest.mark.parametrize(("second_sum", "expected"), [(12.0, [2**0.5] * 2), (4e4, [1, 100])])
def test_noise_is_pooled_unless_levels_differ(second_sum, expected):
    estimates = [
        NoiseEstimate(np.full(5, (each / 4) ** 0.5), np.ones(5, bool), False, False, each, 4)
        for each in (4.0, second_sum)
    ]
    assert [each.deviation[0] for each in pool_noise(estimates)] == pytest.approx(expected)
