"""The criteria for the paper's claims, on synthetic histories and spectra."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from lossjump.paper.analysis import claims
from lossjump.paper.analysis.claims import CheckResult, classify_results
from synthetic import GRID, create_history, create_plateau_history, create_spectrum


def classify_result(result):
    return classify_results([result] * 3)


def test_classify_results_requires_all_seeds_to_agree():
    passed, failed = CheckResult(1, True), CheckResult(1, False)
    assert [
        classify_results(results)
        for results in ([passed, passed], [passed, failed], [failed, failed])
    ] == [
        "supported",
        "inconclusive",
        "not supported",
    ]


@pytest.mark.parametrize(
    ("branch", "control", "expected"),
    [
        (create_plateau_history(100), create_plateau_history(1), "supported"),
        (create_plateau_history(9), create_plateau_history(0.1), "not supported"),
        (create_plateau_history(1e4, length=20), create_plateau_history(1), "not supported"),
        (create_plateau_history(100), create_plateau_history(20), "not supported"),
        (
            create_plateau_history(100).assign(model_loss=np.arange(1, 302)),
            create_plateau_history(1),
            "not supported",
        ),
        (create_plateau_history(100)[:50], create_plateau_history(1), "not supported"),
    ],
    ids=["jump", "small", "brief", "control jumps too", "model loss rises", "too short"],
)
def test_jump_check_requires_sustained_rise_above_control(branch, control, expected):
    assert classify_result(claims.check_jump(branch, control)) == expected


@pytest.mark.parametrize(
    ("height", "epochs", "expected"),
    [(100, 300, "supported"), (2, 300, "inconclusive"), (2, 900, "not supported")],
)
def test_shortened_run_confirms_jump_but_cannot_refute_it(height, epochs, expected):
    branch = SimpleNamespace(
        history=create_plateau_history(height), stage={"epochs": epochs}, diverged=False
    )
    control = SimpleNamespace(history=create_plateau_history(1), stage={"epochs": 900})
    assert classify_result(claims.check_run_jump(branch, control)) == expected


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (0.1, 0.6, "supported"),
        (0.6, 0.1, "not supported"),
        (0.5, 0.5, "not supported"),
        (1, 1, "not supported"),
    ],
)
def test_convergence_check_requires_low_mode_to_converge_first(low, high, expected):
    errors = [low**k * np.sin(GRID) + high**k * np.sin(10 * GRID) for k in range(10)]
    assert (
        classify_result(claims.check_low_mode_converges_first(create_spectrum(errors))) == expected
    )


@pytest.mark.parametrize(
    ("at_switch", "at_peak", "expected"),
    [(0, 2, "supported"), (0, 0.5, "not supported"), (5, 2, "not supported")],
)
def test_peak_check_requires_dominant_and_increased_low_modes(at_switch, at_peak, expected):
    errors = [low * np.sin(GRID / 2) + np.sin(9 * GRID) for low in (at_switch, at_peak, 9)]
    assert (
        classify_result(
            claims.check_peak_in_low_modes(create_history([1, 5, 2]), create_spectrum(errors))
        )
        == expected
    )


@pytest.mark.parametrize(
    ("knots", "expected"),
    [
        ([0, 3, 0, -2, 0], "supported"),
        ([0, 3, 0, 2, 0], "not supported"),
        ([0, 3, 2, 1, 0], "not supported"),
        ([0, 0.07, 0, -0.07, 0], "not supported"),
    ],
    ids=["stages", "same sign", "one maximum", "shallow"],
)
def test_multistage_check_requires_maxima_of_opposite_sign(knots, expected):
    low_mode_amplitudes = np.interp(np.arange(200), np.arange(5) * 50, knots)
    errors = [low * np.sin(GRID / 2) + 0.1 * np.sin(9 * GRID) for low in low_mode_amplitudes]
    history = create_history(np.square(errors).mean(axis=1))
    assert (
        classify_result(claims.check_multistage_descent(history, create_spectrum(errors)))
        == expected
    )


def test_kernel_check_requires_error_within_tolerance():
    responses = pd.DataFrame({"measured": [1, -2], "near": [1.04, -1.95], "far": [1, -2.2]})
    assert classify_result(claims.check_kernel_formula(responses, "near")) == "supported"
    assert classify_result(claims.check_kernel_formula(responses, "far")) == "not supported"


def test_claims_summary_groups_cases_by_verdict():
    table = pd.DataFrame(
        [
            (5, "share: heat, windowed", "supported"),
            (5, "share: Burgers", "not supported"),
            (5, "share: wave", "supported"),
        ],
        columns=["claim", "measure", "verdict"],
    )
    header, _, row = claims.format_claims_summary(table).splitlines()
    assert header.replace(" ", "") == "|Claim|Verdict|"
    assert row.startswith("| 5. Low frequencies")
    assert row.endswith("| **supported**: heat (windowed), wave; **not supported**: Burgers |")
