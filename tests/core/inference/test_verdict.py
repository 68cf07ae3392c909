"""The verdict and its sentences, for closed-form solutions."""

import json
from dataclasses import replace

import numpy as np
import pytest

from closed_form_models import POINTS, SLAB, evaluate_slab, fit_slab
from lossjump.core.inference.verdict import build_verdict
from lossjump.core.observations import Dataset, ObservationTable
from lossjump.study.summary import format_estimate, format_number, summarize_verdict

PROBLEM = replace(SLAB, equations=(SLAB.get_symbol(0),))
SCATTERED_POINTS = np.random.default_rng(0).uniform(0, (1, 2), (500, 2))
NOISE = 0.02 * np.random.default_rng(1).normal(size=(400, 1))


def evaluate_truth(points):
    return evaluate_slab(points, 0.1, 3.0)


def create_biased_predictor(bias):
    return lambda points: evaluate_truth(points) + bias


def build_slab_verdict(
    values=None, is_truth_known=False, points=POINTS, problem=PROBLEM, **overrides
):
    """Fit `values`, and return the verdict. `overrides` replace arguments of build_verdict.

    The overrides `converged` and `error` set the solver's diagnostics.
    """
    values = evaluate_truth(points) + NOISE if values is None else values
    table = ObservationTable(points, values, line_numbers=np.arange(400) + 2)
    solver_diagnostics = {
        "converged": overrides.pop("converged", True),
        "estimated_error": {"u": 1e-6},
        "search": {"starts": 9, "hits": 9},
    }
    solver_diagnostics["estimated_error"]["u"] = overrides.pop("error", 1e-6)
    arguments = {
        "solution": create_biased_predictor(1e-3),
        "pretrained": create_biased_predictor(0.03),
        "error_history": [2.0, 3.0, 1.0],
    }
    arguments["diagnostics"] = (
        fit_slab(values, points, line_numbers=table.line_numbers) | solver_diagnostics
    )
    data = Dataset(
        table,
        table,
        ObservationTable(SCATTERED_POINTS, evaluate_truth(SCATTERED_POINTS))
        if is_truth_known
        else table,
        is_truth_known,
    )
    verdict = build_verdict(problem, data, **arguments | overrides)
    assert json.loads(json.dumps(verdict, allow_nan=False)) == verdict
    return verdict


@pytest.mark.parametrize("is_truth_known", [False, True])
def test_verdict_helps_requires_accurate_improved_solution(is_truth_known):
    verdict = build_slab_verdict(is_truth_known=is_truth_known)
    assert verdict["physics"] == "helps" and verdict["constants"]["D"]["trusted"]
    assert verdict["peak_ratio"] == (1.5 if is_truth_known else None)
    similar = build_slab_verdict(
        is_truth_known=is_truth_known, pretrained=create_biased_predictor(1.1e-3)
    )
    assert similar["physics"] == "no gain" and "about that of" in similar["why"]
    assert (
        build_slab_verdict(is_truth_known=is_truth_known, pretrained=None)["physics"] == "unknown"
    )
    unconverged = build_slab_verdict(is_truth_known=is_truth_known, converged=False, error=0.05)
    assert unconverged["physics"] == "unknown" and not unconverged["constants"]["D"]["trusted"]
    assert any("not converged" in sentence for sentence in summarize_verdict(unconverged))


def test_verdict_estimated_error_includes_noise():
    rms = np.sqrt(np.mean(evaluate_truth(POINTS) ** 2))
    expected = 0.02 * np.sqrt(2 / 400) / rms
    assert build_slab_verdict()["fields"]["u"]["estimated_error"] == pytest.approx(
        expected, rel=0.15
    )


def test_verdict_compares_each_field_up_to_gauge():
    problem = replace(SLAB, fields=("u", "p"), unknowns={})
    problem = replace(problem, equations=(problem.get_symbol(0) + problem.get_symbol(1, (0,)),))
    table = ObservationTable(SCATTERED_POINTS, np.tile(evaluate_truth(SCATTERED_POINTS), 2))
    data, diagnostics = Dataset(table, table, table, True), {"converged": True}

    def build_verdict_for(solution):
        return build_verdict(
            problem, data, solution, diagnostics, lambda p: evaluate_truth(p) * [1.5, 1.01], None
        )

    assert build_verdict_for(lambda p: evaluate_truth(p) * [1, 1.02])["physics"] == "no gain"
    shifted = build_verdict_for(create_biased_predictor(np.array([0, 50])))
    assert shifted["physics"] == "helps" and shifted["fields"]["p"]["relative_l2"] < 1e-12


@pytest.mark.parametrize(
    ("interval", "expected"),
    [
        ([1.17962, 1.22865], "1.180 to 1.229"),
        ([0.0, None], "0 or more"),
        ([None, 30.0], "30.000 or less"),
    ],
)
def test_summary_gives_interval_to_two_digits_of_error(interval, expected):
    verdict = build_slab_verdict()
    verdict["constants"]["D"] |= {"standard_error": 0.012, "interval": interval}
    assert summarize_verdict(verdict)[0].endswith(f"Its 95% interval is {expected}.")


def test_verdict_disagrees_on_lack_of_fit_despite_truth():
    values = evaluate_slab(POINTS, 0.1, 3.0, loss=0.1) + NOISE
    verdict = build_slab_verdict(values, is_truth_known=True)
    assert verdict["physics"] == "disagrees"
    assert all("not to be trusted" in sentence for sentence in summarize_verdict(verdict)[:2])
    assert build_slab_verdict(values, is_truth_known=True, converged=False)["physics"] == "unknown"


@pytest.mark.parametrize("is_truth_known", [False, True])
def test_verdict_jump_requires_good_pretrained_fit(is_truth_known):
    assert build_slab_verdict(is_truth_known=is_truth_known, jump=True)["jump"] is True
    assert build_slab_verdict(is_truth_known=is_truth_known, jump=False)["jump"] is (
        False if is_truth_known else None
    )
    assert (
        build_slab_verdict(
            is_truth_known=is_truth_known, jump=True, pretrained=create_biased_predictor(1.0)
        )["jump"]
        is False
    )
    snapshot = np.c_[np.linspace(0, 1, 400), np.full(400, 0.5)]
    assert (
        build_slab_verdict(is_truth_known=is_truth_known, jump=True, points=snapshot)["jump"]
        is False
    )


def test_verdict_lists_outliers_by_line():
    values = evaluate_truth(POINTS) + NOISE
    values[[10, 200]] = 99
    verdict = build_slab_verdict(values)
    assert verdict["outliers"] == [12, 202]
    assert "2 outliers were left out: lines 12 and 202." in summarize_verdict(verdict)


def test_verdict_without_diagnostics_reports_no_estimates():
    verdict = build_slab_verdict(
        is_truth_known=True,
        diagnostics={},
        solution=create_biased_predictor(np.nan),
        error_history=[1.0, np.nan],
    )
    assert (verdict["converged"], verdict["peak_ratio"]) == (False, None)
    assert verdict["physics"] != "helps" and verdict["constants"]["D"]["value"] is None
    assert summarize_verdict(verdict)[0].startswith("No value is given for D and a")


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [
        (150.199, 0.436, "150.20 ± 0.44"),
        (1.19985e-5, 5.28e-9, "(1.19985 ± 0.00053)e-5"),
        (-5009.12, 873.0, "(-5.01 ± 0.87)e3"),
        (0.0, 0.0996, "0.00 ± 0.10"),
    ],
)
def test_format_estimate_rounds_to_standard_error(value, error, expected):
    assert format_estimate({"value": value, "standard_error": error}) == expected


def test_format_number_keeps_two_significant_digits():
    texts = [format_number(value) for value in (1.02, 0.0996, 4.4e-4, 1234.0, 0.0, None)]
    assert texts == ["1.0", "0.10", "4.4e-4", "1,200", "0.0", "\N{EN DASH}"]
