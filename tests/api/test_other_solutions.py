"""Eigenvalues, other steady states and experiments, from the public API to a loaded model."""

import numpy as np
import pytest
from torch import nn

import lossjump
from lossjump.study.summary import summarize_verdict

STRING = {
    "domain": {"x": [0, 1]},
    "constants": {"E": {"fit": 30}},
    "equations": "u_xx + E*u = 0",
}


def solve_string(conditions):
    result = lossjump.solve(lossjump.Problem(**STRING, conditions=conditions), progress=False)
    return result, " ".join(summarize_verdict(result.verdict))


def test_eigenvalue_reaches_verdict_and_saved_model(tmp_path):
    result, summary = solve_string({"boundary": "u = 0", "x = 0.5": "u = 2"})
    constant = result.verdict["constants"]["E"]
    assert abs(constant["value"] - np.pi**2) <= constant["standard_error"] < 1e-6
    assert constant["trusted"]
    assert "(estimated error)" in summary and "nearer to E = 39.4784" in summary
    result.save(tmp_path)
    model = lossjump.load(tmp_path)
    assert model.constants["E"] == pytest.approx(np.pi**2)
    assert model([[1 / 6]]).item() == pytest.approx(1)
    with pytest.raises(lossjump.InputError, match="no other solution was found"):
        lossjump.load(tmp_path, alternative=0)


def test_zero_solution_is_not_converged():
    result, summary = solve_string({"x = 0": ["u = 0", "u_x = 0"], "x = 1": "u = 0"})
    assert not result.verdict["converged"]
    assert result.verdict["constants"]["E"]["value"] is None
    assert "No solution other than zero" in summary


def test_constant_without_extra_condition_needs_data():
    with pytest.raises(lossjump.InputError, match="only data can determine E"):
        solve_string({"boundary": "u = 1"})


def test_unsupported_eigenproblems_are_refused():
    conditions = {"x = 0": ["u = 0", "u_x = 1"], "x = 1": "u = 0"}
    with pytest.raises(lossjump.InputError, match="trains no module"):
        lossjump.switch(nn.Linear(1, 1), lossjump.Problem(**STRING, conditions=conditions))
    layered = STRING | {"equations": "diff(where(x < 0.5, 1, 2)*u_x, x) + E*u = 0"}
    with pytest.raises(lossjump.InputError, match="coefficient that jumps"):
        lossjump.solve(lossjump.Problem(**layered, conditions=conditions))


def test_other_steady_state_can_be_loaded(tmp_path):
    conditions = {"x = 0": "u = 4", "x = 1": "u = 1"}
    problem = lossjump.Problem(
        domain={"x": [0, 1]},
        equations="u_xx = 1.5*u^2",
        conditions=conditions,
        network={"depth": 2, "width": 10},
        branches={"guarded": {"tolerance": 1e-3}},
    )
    result = lossjump.solve(problem, progress=False)
    (entry,) = result.verdict["alternatives"]
    assert entry["has_model"] and entry["fields"]["u"]["estimated_error"] < 1e-5
    assert "at least 1 other solution" in " ".join(summarize_verdict(result.verdict))
    result.save(tmp_path)
    loaded = lossjump.load(tmp_path, alternative=0)
    assert loaded([[0.5]]).item() == result.alternatives[0]([[0.5]]).item()
    lower, upper = sorted(model([[0.5]]).item() for model in (result.model, loaded))
    assert lower < -10 and upper == pytest.approx(4 / (1 + 0.5) ** 2, rel=1e-3)
    with pytest.raises(lossjump.InputError, match="an index from 0 to 0"):
        lossjump.load(tmp_path, alternative=1)


def test_data_argument_names_experiments():
    problem = lossjump.Problem(**STRING, experiments={"a": {}, "b": {}})
    with pytest.raises(lossjump.InputError, match=r"names of experiments \(a, b\)"):
        lossjump.solve(problem, {"x": [0.5], "u": [1.0]})
    with pytest.raises(lossjump.InputError, match="in the experiment b"):
        lossjump.solve(problem, {"b": {"x": [5.0], "u": [1.0]}})
