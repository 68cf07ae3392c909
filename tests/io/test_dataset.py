"""Reading a problem's observations, and splitting them into a dataset."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from lossjump.core.settings import SampleSettings, TrainingConfig
from lossjump.errors import InputError
from lossjump.io.build import build_problem
from lossjump.io.dataset import load_dataset, read_observations
from lossjump.io.problem_file import ProblemFile, ProblemSpec

NAN = np.nan
LOG = "Date,2027-01-01\nLogger,7\nRate,1\nTime [s],A [C],B [C],P\n1,20,21,5\n\n2,,23,6\n"
SENSORS = {"A": "T at x = L/4", "B": "T at x=1", "P": "p at x = 0"}
TRAINING_CONFIG = TrainingConfig(network={}, seed=0, precision="float64", stage={"epochs": 1})


@pytest.fixture
def create_problem(tmp_path):
    """Return a function that writes `text` to a.csv, and returns a problem file and its problem."""

    def create_problem(text="", **overrides):
        (tmp_path / "a.csv").write_text(text)
        spec = {
            "domain": {"x": [0, 2], "t": [0, 2]},
            "fields": ["T", "p"],
            "constants": {"L": 2, "D": {"fit": 1}},
            "equations": ["T_t = D*T_xx", "p_t = L*p_xx"],
        }
        file = ProblemFile(path=tmp_path / "a.yaml", spec=ProblemSpec(**spec | overrides))
        return file, build_problem(file)

    return create_problem


def test_sensor_rows_have_coordinates_line_name_and_noise(create_problem):
    data = {"file": "a.csv", "sensors": SENSORS, "noise": {"T": 0.1, "B": "2e-1"}}
    rows = read_observations(*create_problem(LOG, data=data), "data")
    assert rows.points.tolist() == [[0.5, 1], [1, 1], [1, 2], [0, 1], [0, 2]]
    assert_array_equal(rows.values, [[20, NAN], [21, NAN], [23, NAN], [NAN, 5], [NAN, 6]])
    assert (rows.line_numbers.tolist(), rows.sensors.tolist()) == ([5, 5, 7, 5, 7], list("ABBPP"))
    assert_array_equal(rows.noise, np.c_[[0.1, 0.2, 0.2, NAN, NAN], [NAN] * 5])


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"sensors": {"C": "T at x = 1", **SENSORS}}, "no column of its own for C"),
        ({"sensors": {"A": "u at x = 1"}}, "Expected a field"),
        ({"sensors": {"A": "T at y = 1"}}, "Expected a field"),
        ({"sensors": {"A": "T at x = 1 and x = 2"}}, "Expected a field"),
        ({"sensors": {"A": "T at x = D"}}, "fitted constant"),
        ({"sensors": {"A": "T at x = 20"}}, "outside the domain"),
        ({"sensors": {"A": "T"}}, "of its own for x"),
        ({"sensors": SENSORS, "noise": {"C": 1}}, "`noise` has 'C'"),
    ],
)
def test_invalid_sensor_raises_input_error(create_problem, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_observations(*create_problem(LOG, data={"file": "a.csv", **options}), "data")


@pytest.mark.parametrize(
    "header",
    [
        "% X     T (K) @ t=0    p @ t=0    T (K) @ t=1E-1 p @ t=1E-1",
        "% x  T @ 1: k=2, t=0  p @ 1: k=2, t=0  T @ 1: k=2, t=0.1  p @ 1: k=2, t=0.1",
        "% x,T (K) @ t=0,p (Pa) @ t=0,T (K) @ t=0.1,p (Pa) @ t=0.1",
    ],
)
def test_comsol_wide_table_yields_one_row_per_time(create_problem, header):
    body = "1  2  3  4  5\n2  6  7  8  9".replace("  ", "," if "x," in header else "  ")
    text = f"% Model: a.mph\n% Description: T, p\n{header}\n{body}"
    rows = read_observations(*create_problem(text, data="a.csv"), "data")
    assert rows.points.tolist() == [[1, 0], [2, 0], [1, 0.1], [2, 0.1]]
    assert rows.values.tolist() == [[2, 3], [6, 7], [4, 5], [8, 9]]
    assert rows.line_numbers.tolist() == [4, 5, 4, 5]


def test_comsol_parameter_sweep_requires_one_value(create_problem):
    with pytest.raises(InputError, match="different solutions"):
        read_observations(
            *create_problem("% x T @ t=0, k=1 T @ t=0, k=2\n1 2 3", data="a.csv"), "data"
        )
    text = "% x t T @ k=1 T @ k=2\n1 0 2 3"
    with pytest.raises(InputError, match="duplicate columns for T"):
        read_observations(*create_problem(text, data="a.csv"), "data")
    source = {"file": "a.csv", "columns": {"T": "T @ k=2"}}
    assert read_observations(*create_problem(text, data=source), "data").values[0, 0] == 3


def test_dataset_without_data_has_empty_splits(create_problem):
    without_solution = load_dataset(*create_problem(), TRAINING_CONFIG, None)
    with_solution = load_dataset(
        *create_problem(solution={"T": "x", "p": "1"}), TRAINING_CONFIG, SampleSettings(rows=0)
    )
    for data in (without_solution, with_solution):
        assert data.measured.points.shape == data.training.values.shape == (0, 2)
        assert data.validation is data.held_out is None
    assert (without_solution.truth_known, with_solution.truth_known) == (False, True)
    assert np.isnan(without_solution.scoring.values).all()
    assert_array_equal(with_solution.scoring.values[:, 0], without_solution.scoring.points[:, 0])


def test_dataset_samples_only_selected_fields(create_problem):
    problem = create_problem(solution={"T": "x", "p": "1"})
    rows = load_dataset(*problem, TRAINING_CONFIG, SampleSettings(rows=5, fields="T")).measured
    assert_array_equal(rows.values, np.c_[rows.points[:, 0], [NAN] * 5])
    assert rows.line_numbers.tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(InputError, match=r"samples\.fields = 'u'"):
        load_dataset(*problem, TRAINING_CONFIG, SampleSettings(fields="u"))


def test_dataset_keeps_duplicate_rows_in_one_split(create_problem):
    x = np.tile(np.linspace(0, 1, 30), 3)
    data = load_dataset(*create_problem(data={"x": x, "t": x, "T": x}), TRAINING_CONFIG, None)
    splits = data.validation, data.held_out, data.training
    assert [(len(split), len(set(split.points[:, 0]))) for split in splits] == [
        (9, 3),
        (9, 3),
        (72, 24),
    ]


def test_dataset_has_no_points_in_excluded_region(create_problem):
    cut = {"cut": {"slot": "abs(x - 1) < 0.5"}, "solution": {"T": "sqrt(abs(x - 1) - 0.5)", "p": 1}}
    data = load_dataset(*create_problem(**cut), TRAINING_CONFIG, None)
    assert (len(data.measured), len(data.scoring)) == (2000, 5000)
    assert abs(np.r_[data.measured.points, data.scoring.points][:, 0] - 1).min() >= 0.5
    rounded = "x,t,T\n0,0,1\n0.5001,0,1\n"
    assert len(read_observations(*create_problem(rounded, data="a.csv", **cut), "data")) == 2
    with pytest.raises(InputError, match=r"x = 0\.6, t = 1 \(line or position 4\) lies in a cut"):
        read_observations(*create_problem(rounded + "0.6,1,1", data="a.csv", **cut), "data")


def test_dataset_scores_high_dimensions_on_scattered_points(create_problem):
    domain = {axis: [0, 1] for axis in "xyzwt"}
    points = load_dataset(*create_problem(domain=domain), TRAINING_CONFIG, None).scoring.points
    assert [len(set(column)) for column in points.T] == [len(points)] * 5


def test_dated_sources_require_common_origin(create_problem, tmp_path):
    (tmp_path / "b.csv").write_text("t,q\n2027-01-01 10:00:00,1\n2027-01-01 10:00:03,2")

    def read_rows(**start):
        data, inputs = {"file": "a.csv", **start}, {"q": {"file": "b.csv", **start}}
        overrides = {"data": data, "inputs": inputs, "conditions": {"x = 0": "T = q"}}
        return read_observations(
            *create_problem("x,t,T\n1,2027-01-01 10:00:01,5", **overrides), "data"
        )

    assert read_rows(start="2027-01-01 10:00").points.tolist() == [[1, 1]]
    with pytest.raises(InputError, match=r"10:00:01 in a\.csv, but .* 10:00:00 in b\.csv"):
        read_rows()
