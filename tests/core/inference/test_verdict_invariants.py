"""Properties that every verdict has, whatever the sizes of its fields and their errors."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lossjump
from closed_form_models import SLAB
from lossjump.core.inference.verdict import build_verdict
from lossjump.core.observations import Dataset, ObservationTable
from lossjump.study.summary import summarize_verdict

SETTINGS = {
    "network": {"depth": 2, "width": 10, "waves": 0},
    "branches": {"guarded": {"points": {"residual": 60, "initial": 10, "growth": 1}}},
}
MAGNITUDES = st.floats(-30, 10).map(lambda exponent: 10.0**exponent)


def assert_invariants(verdict):
    for field in verdict["fields"].values():
        error, bound = field["estimated_error"], field["zero_within"]
        assert error is None or bound is None
        assert not verdict["converged"] or error is None or error < 1.01
    assert not (verdict["converged"] and verdict["doubt"])
    assert verdict["converged"] or not any(
        constant["trusted"] for constant in verdict["constants"].values()
    )


def build_noisy_verdict(rms, rms_at_rows, noise, is_converged=True):
    """Return the verdict on a field with the given RMS values and absolute error from noise."""
    table = ObservationTable(np.zeros((3, 2)), np.zeros((3, 1)))
    diagnostics = {
        "converged": is_converged,
        "estimated_error": {"u": 1e-3},
        "rms": {} if rms is None else {"u": rms},
        "uncertainty": {"u": {"absolute": noise, "relative": noise / rms_at_rows}},
    }
    data = Dataset(table, table, table, False)
    return build_verdict(SLAB, data, np.zeros_like, diagnostics, None, None)


@given(rms=MAGNITUDES, rms_at_rows=MAGNITUDES, noise=MAGNITUDES, is_converged=st.booleans())
def test_verdict_error_is_between_relative_noise_and_one(rms, rms_at_rows, noise, is_converged):
    verdict = build_noisy_verdict(rms, rms_at_rows, noise, is_converged)
    assert_invariants(verdict)
    field = verdict["fields"]["u"]
    assert field["zero_within"] is None or field["zero_within"] >= rms
    assert field["estimated_error"] is None or field["estimated_error"] >= noise / rms_at_rows
    assert noise > rms_at_rows / 10 or field["estimated_error"] < 0.11


@pytest.mark.parametrize(
    ("rms", "noise", "error", "bound"),
    [
        (100.0, 0.25, 0.25, None),
        (100.0, 2.0, None, None),
        (1.0, 2.0, None, 3.0),
        (None, 2.0, None, None),
    ],
    ids=["grows beyond rows", "zero only at rows", "zero everywhere", "rms not stored"],
)
def test_verdict_error_uses_relative_noise_at_rows(rms, noise, error, bound):
    field, expected = build_noisy_verdict(rms, 1.0, noise)["fields"]["u"], (error, bound)
    assert (field["estimated_error"], field["zero_within"]) == pytest.approx(expected, abs=5e-3)


def solve_system(equations, conditions, data=None, **overrides):
    problem = lossjump.Problem(
        domain={"t": [0, 1]},
        equations=equations,
        conditions={"t = 0": conditions},
        **SETTINGS | overrides,
    )
    result = lossjump.solve(problem, data, steps=60, progress=False)
    assert_invariants(result.verdict)
    return result


def test_verdict_bounds_zero_field():
    result = solve_system(["u_t = -u", "v_t = u_t + u - v"], ["u = 1", "v = 0"], fields=["u", "v"])
    fields = result.verdict["fields"]
    values = result.model(np.linspace(0, 1, 200)[:, None])[:, 1]
    assert result.verdict["converged"] and fields["u"]["estimated_error"] < 1e-5
    assert values.square().mean().sqrt() < 2 * fields["v"]["zero_within"] < 1e-5


def test_verdict_reports_zero_solution():
    verdict = solve_system("u_t = -u", "u = 0").verdict
    assert verdict["fields"]["u"]["zero_within"] < 1e-5
    assert not verdict["converged"] and "zero to within" in verdict["doubt"]
    assert any(line.startswith("u is zero to within") for line in summarize_verdict(verdict))


def test_verdict_bounds_field_fitted_to_pure_noise():
    times = np.linspace(0.02, 1, 50)
    data = {"t": np.repeat(times, 2), "u": np.tile([0.1, -0.1], 50)}
    overrides = {"constants": {"q": {"fit": 1}}, "pretrain": {"epochs": 15}}
    verdict = solve_system("u_t = q", "u = 0", data, **overrides).verdict
    # The standard error of the slope is 0.1 / sqrt(sum t^2), and that of u about 0.01.
    assert verdict["fields"]["u"]["zero_within"] == pytest.approx(0.012, abs=0.008)
