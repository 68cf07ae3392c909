"""Several experiments in one problem: merging, data, checks and run keys."""

import numpy as np
import pytest

from lossjump.core.defaults import SolverDefaults
from lossjump.core.pde.formula import evaluate_expression
from lossjump.core.pde.functions import make_symbol
from lossjump.errors import InputError
from lossjump.io.build import build_problem
from lossjump.io.sources import hash_sources, read_data
from lossjump.study.summary import _describe_outliers
from lossjump.workflow.run import Run
from lossjump.workflow.store.keys import compute_run_key
from problem_builders import build_problem_from_yaml, check_problem_from_yaml, parse_problem_file

DECAY = """
domain: {t: [0, 10]}
fields: [A]
constants: {A0: 1, dose: 0, k: {fit: 1, min: 0}, Ki: {fit: 2}}
equations: A_t = -k*A/(1 + dose/Ki)
conditions: {t = 0: A = A0}
"""
TWO_DOSES = {"low": {}, "high": {"constants": {"A0": 4, "dose": 3}}}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_merged_problem_copies_fields_and_shares_fitted_constants():
    problem = build_problem_from_yaml(DECAY, experiments=TWO_DOSES)
    assert problem.fields == ("A_low", "A_high")
    assert problem.unknowns == {"k": 1, "Ki": 2}  # Ki vanishes from the experiment without a dose
    assert problem.bounds == ((0, np.inf), (-np.inf, np.inf))
    scope = {"A_low": 2, "A_low_t": 0, "A_high": 5, "A_high_t": 0, "k": 3, "Ki": 2}
    residuals = [evaluate_expression(each, scope, 1)[0] for each in problem.equations]
    assert residuals == pytest.approx([3 * 2, 3 * 5 / 2.5])
    assert [evaluate_expression(each, scope, 1)[0] for each in problem.conditions] == [1, 1]


def test_experiment_fits_own_constant_and_fixes_shared_one():
    experiments = {
        "a": {"constants": {"A0": {"fit": 3}, "dose": 1}},
        "b": {"constants": {"k": 0.5, "dose": 1}},
    }
    problem = build_problem_from_yaml(DECAY, experiments=experiments)
    assert problem.unknowns == {"A0_a": 3, "k": 1, "Ki": 2}
    assert not problem.equations[1].has(make_symbol("k"))


def test_override_changes_derived_constants_and_solution():
    text = """
    domain: {t: [0, 1]}
    constants: {a: 1, b: 2*a}
    equations: u_t = b
    conditions: {t = 0: u = 0}
    solution: b*t
    experiments: {1: {}, 2: {constants: {a: 5}}}
    """
    assert build_problem_from_yaml(text).evaluate_solution(np.ones((1, 1))).tolist() == [[2, 10]]


def test_coefficient_field_is_shared():
    text = """
    domain: {x: [0, 1]}
    fields: [u, a]
    equations: diff(a*u_x, x) = f
    conditions: {x = 0: [u = 0, a = 1], x = 1: u = 0}
    experiments: {one: {definitions: {f: 1}}, two: {definitions: {f: x}}}
    """
    problem = build_problem_from_yaml(text)
    assert problem.fields == ("u_one", "a", "u_two")
    assert len(problem.conditions) == 5


def test_every_field_is_continuous_at_each_experiments_interface():
    text = """
    domain: {t: [0, 10]}
    equations: u_t = where(t < stop, 1, 0)
    conditions: {t = 0: u = 0}
    experiments: {short: {constants: {stop: 2}}, long: {constants: {stop: 6}}}
    """
    problem = build_problem_from_yaml(text)
    assert [problem.find_fields(*each.conditions) for each in problem.interfaces] == [{0, 1}] * 2


def test_experiments_keep_their_own_input_tables():
    text = "domain: {t: [0, 1]}\nconstants: {q: 7}\nequations: u_t = q\nconditions: {t = 0: u = 0}"
    experiments = {
        name: {"inputs": {"q": {"t": [0.0, 1.0], "q": [0.0, slope]}}}
        for name, slope in (("a", 2.0), ("b", 6.0))
    }
    problem = build_problem_from_yaml(text, experiments=experiments | {"c": {}})
    scope = {"t": 0.5, "u_a_t": 0, "u_b_t": 0, "u_c_t": 0}
    assert [-evaluate_expression(each, scope, 1)[0] for each in problem.equations] == [1, 3, 7]


def write_two_files(directory, high_text="t,A\n1,3\n"):
    (directory / "low.csv").write_text("t,A\n1,0.5\n2,0.25\n")
    (directory / "high.csv").write_text(high_text)
    return {
        "low": {"data": {"file": "low.csv", "noise": {"A": 0.1}}},
        "unmeasured": {},
        "high": TWO_DOSES["high"] | {"data": "high.csv"},
    }


def test_rows_keep_their_experiment_line_and_noise(tmp_path):
    file = parse_problem_file(DECAY, experiments=write_two_files(tmp_path))
    rows, _ = read_data(file, build_problem(file))
    expected = [[0.5, np.nan, np.nan], [0.25, np.nan, np.nan], [np.nan, np.nan, 3]]
    np.testing.assert_array_equal(rows.values, expected)
    np.testing.assert_array_equal(rows.noise[:, 0], [0.1, 0.1, np.nan])
    assert rows.line_numbers.tolist() == [2, 3, 2]
    assert rows.experiments.tolist() == ["low", "low", "high"]


def test_experiments_on_different_days_each_start_at_zero(tmp_path):
    experiments = {}
    for day in (1, 2):
        (tmp_path / f"{day}.csv").write_text(f"t,A\n2026-05-0{day} 09:00,1\n2026-05-0{day} 09:08,2")
        source = {"file": f"{day}.csv", "time_unit": "min"}
        experiments[f"day{day}"] = {"constants": {"dose": day}, "data": source}
    file = parse_problem_file(DECAY, experiments=experiments)
    rows, time_axis = read_data(file, build_problem(file))
    assert rows.points[:, 0].tolist() == [0, 8, 0, 8]
    assert (time_axis.unit, time_axis.kind) == ("min", None)


def test_run_key_and_digests_follow_experiment_data(tmp_path):
    config = SolverDefaults.from_overrides({}, "").build_pretraining_config(0)
    keys, digests = set(), set()
    for text in ("t,A\n1,3\n", "t,A\n1,3.5\n"):
        file = parse_problem_file(DECAY, experiments=write_two_files(tmp_path, text))
        run = Run(problem=file, **dict(config))
        assert [path.name for path in run.list_data_files()] == ["low.csv", "high.csv"]
        keys.add(compute_run_key(run))
        digests.update(hash_sources(file))
    assert (len(keys), len(digests)) == (2, 3)


def test_check_lists_shared_entries_once(tmp_path):
    summary = check_problem_from_yaml(DECAY, experiments=write_two_files(tmp_path)).summary
    assert sum("equation:" in line for line in summary) == 1
    start = summary.index("experiment: high, whose A is A_high")
    assert summary[start + 1 : start + 4] == [
        "  constant: A0 = 4",
        "  constant: dose = 3",
        "  data: high.csv, 1 rows",
    ]


def test_check_names_experiment_with_invalid_data(tmp_path):
    with pytest.raises(InputError, match=r"high\.csv.*t .*in the experiment high"):
        check_problem_from_yaml(DECAY, experiments=write_two_files(tmp_path, "t,A\n99,3\n"))


def test_outlier_sentence_names_experiments():
    readings = [{"line": 4, "experiment": "low"}, {"line": 4, "experiment": "high"}]
    sentence = _describe_outliers({"outlier_readings": readings, "outliers_are": "line"})
    assert sentence == "2 outliers were left out: lines 4 of high and 4 of low."


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"experiments": {"a": {"constants": {"a0": 1}}}}, "nor uses 'a0'; did you mean 'A0'"),
        ({"experiments": {"a": {"equations": "A = 1"}}}, "experiments.a.equations.*unknown key"),
        ({"experiments": {"a b": {}}}, "at most 20 letters"),
        ({"experiments": {"a": {"constants": {"A0": "1/"}}}}, "experiments = 'a': constants.A0"),
        ({"experiments": {"t": TWO_DOSES["high"]}}, "called A_t, which already means"),
        ({"experiments": {"low": {}}}, "'Ki': is to be fitted, but appears in no"),
        ({"experiments": TWO_DOSES, "data": "all.csv"}, "each one names its own `data`"),
        ({"experiments": TWO_DOSES, "domain": {"t": [0, "A0"]}}, "high: its domain or a cut"),
        ({"experiments": {f"e{index}": {} for index in range(17)}}, "at most 16 items"),
        (
            {"experiments": {f"e{index}": {} for index in range(13)}, "fields": list("ABCD")},
            "52 fields in all, over the limit of 48",
        ),
    ],
)
def test_invalid_experiments_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        build_problem_from_yaml(DECAY, **overrides)
