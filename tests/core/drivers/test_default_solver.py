"""The default solver on small problems whose solutions are known independently."""

import numpy as np
import pytest

import lossjump
from helpers import make_run, train_in_memory

SMALL_SETTINGS = {
    "network": {"depth": 3, "width": 16},
    "branches": {"guarded": {"points": {"residual": 150, "initial": 30, "boundary": 30}}},
}


def solve_problem(data=None, steps=80, **keys):
    return lossjump.solve(
        lossjump.Problem(**SMALL_SETTINGS | keys), data, steps=steps, progress=False
    )


def assert_accurate(result, max_relative_error):
    assert result.verdict["converged"]
    for field in result.verdict["fields"].values():
        assert field["relative_l2"] < max_relative_error
        assert field["estimated_error"] > field["relative_l2"] / 10


def test_solve_is_accurate_for_fields_of_different_magnitudes():
    result = solve_problem(
        domain={"t": [1e3, 1e3 + 2e-3]},
        fields=["n", "q"],
        equations=["n_t = -1e3*(n - 3e20)", "q_t = 1e-29*(n - 3e20)"],
        conditions={"t = 1e3": ["n = 4e20", "q = 0"]},
        solution={"n": "1e20*(3 + exp(-1e3*(t - 1e3)))", "q": "1e-12*(1 - exp(-1e3*(t - 1e3)))"},
        samples={"rows": 100, "noise": 0.02},
    )
    assert_accurate(result, 1e-4)
    assert result.verdict["physics"] == "helps" and 1 <= result.verdict["peak_ratio"] < 3


def test_solve_finds_high_wavenumber_from_source_term():
    result = solve_problem(
        domain={"x": [0, 1]},
        equations="u_xx = -8100*sin(90*x) + 6*x",
        conditions={"x = 0": "u = 0", "x = 1": "u = sin(90) + 1"},
        solution="sin(90*x) + x^3",
        samples={"rows": 0},
    )
    assert_accurate(result, 1e-5)
    assert result.model.architecture.wave_count > 0


def test_solve_avoids_trivial_solution_of_logistic_growth():
    result = solve_problem(
        domain={"t": [0, 30]},
        equations="u_t = u*(1 - u)",
        conditions={"t = 0": "u = 1/(1 + exp(8))"},
        solution="1/(1 + exp(8 - t))",
        samples={"rows": 0},
        steps=150,
    )
    assert_accurate(result, 1e-4)


def test_early_stopping_ignores_initial_plateau():
    x = np.linspace(-1, 1, 400)
    data = {"x": x, "u": np.sin(25 * x) * np.exp(-3 * x**2)}
    problem = {"domain": {"x": [-1, 1]}, "equations": "u_xx = 0", "data": data}
    run = make_run(problem, {"units": "scaled"}, None, optimizer="sgd", epochs=8, patience=2)
    stage = run.stage.model_copy(update={"learning_rate": 0.2, "log_every": 1})
    assert train_in_memory(run.model_copy(update={"stage": stage})).termination == "max_epochs"


def test_solve_has_derivative_jump_at_conductivity_interface():
    result = solve_problem(
        domain={"x": [0, 1]},
        equations="diff(where(x < 0.3, 1, 7)*u_x, x) = 0",
        conditions={"x = 0": "u = 0", "x = 1": "u = 4"},
    )
    values = result.model([[0.15], [0.3], [0.65]])[:, 0].tolist()
    assert values == pytest.approx([1.5, 3, 3.5], abs=1e-5)


def test_solve_releases_biased_data_and_reports_disagreement():
    t = np.linspace(0, 1, 150)
    result = solve_problem(
        {"t": t, "u": np.exp(-2 * t) + 0.03 * np.sin(5 * t)},
        steps=150,
        domain={"t": [0, 1]},
        equations="u_t = -2*u",
        conditions={"t = 0": "u = 1"},
        solution="exp(-2*t)",
    )
    assert_accurate(result, 1e-5)
    assert result.verdict["physics"] == "disagrees" and 1 <= result.verdict["peak_ratio"] < 3


def test_fit_reports_identifiable_ratio_and_excludes_outlier():
    x = np.linspace(0, 1, 80)
    values = 1 - 0.75 * x + np.random.default_rng(0).normal(0, 1e-3, len(x))
    values[17] = -999
    verdict = solve_problem(
        {"x": x, "u": values},
        domain={"x": [0, 1]},
        constants={"h": {"fit": 1}, "k": {"fit": 2}},
        equations="u_xx = 0",
        conditions={"x = 0": "u = 1", "x = 1": "-k*u_x = h*u"},
    ).verdict
    assert not any(constant["determined"] for constant in verdict["constants"].values())
    (ratio,) = verdict["combinations"]
    assert ratio["expression"] == "h/k" and abs(ratio["value"] - 3) < 3 * ratio["standard_error"]
    assert verdict["outliers"] == [17]


@pytest.mark.filterwarnings("ignore:no condition gives a value")
@pytest.mark.parametrize(("slope_bias", "disagrees"), [(0, False), (0.05, True)])
def test_lack_of_fit_ignores_only_offset_of_gauge_field(monkeypatch, slope_bias, disagrees):
    x = np.linspace(0, 1, 300)
    noise = np.random.default_rng(0).normal(0, 0.005, (2, len(x)))
    # Without the data penalty, the additive constant of p is arbitrary.
    monkeypatch.setattr("lossjump.core.residuals.regularization.MIN_ACTIVE_WEIGHT", np.inf)
    verdict = solve_problem(
        {"x": x, "u": x**2 + noise[0], "p": 7 + (2 + slope_bias) * x + noise[1]},
        domain={"x": [0, 1]},
        fields=["u", "p"],
        equations=["u_x = 2*x", "p_x = 2"],
        conditions={"x = 0": "u = 0"},
        pretrain={"epochs": 1},
    ).verdict
    assert (verdict["physics"] == "disagrees") == disagrees


def test_truncated_run_is_not_converged():
    result = solve_problem(
        steps=12,
        domain={"t": [0, 40]},
        equations="u_tt = -sin(u)",
        conditions={"t = 0": ["u = 2", "u_t = 0"]},
    )
    assert not result.verdict["converged"]
    assert result.verdict["fields"]["u"]["estimated_error"] > 0.1


def test_solution_dominated_by_rounding_is_not_converged():
    verdict = solve_problem(
        domain={"t": [0, 30]},
        definitions={"s": "1/(1 + t^2)"},
        equations="u_t - u = diff(s, t) - s",
        conditions={"t = 0": "u = 1"},
        solution="s",
        samples={"rows": 0},
    ).verdict
    assert verdict["fields"]["u"]["relative_l2"] > 0.01 and not verdict["converged"]


def test_step_memory_limit_counts_rows_of_all_equations():
    fields = [f"u{index}" for index in range(16)]
    problem = {
        "domain": {"x": [0, 1], "t": [0, 1]},
        "fields": fields,
        "equations": [f"{name}_t = 0" for name in fields],
        "conditions": {"t = 0": [f"{name} = 0" for name in fields]},
        "solution": dict.fromkeys(fields, "0"),
    }
    stage = {"loss": "model", "optimizer": "gauss_newton", "points": {"initial": 900}}
    with pytest.raises(lossjump.InputError, match=r"rows and .* weights needs .* GB"):
        train_in_memory(make_run(problem, {"width": 130}, **stage))
