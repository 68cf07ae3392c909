"""A problem's files share one time axis; missing-value codes and long gaps in inputs are errors."""

import h5py
import numpy as np
import pytest

from lossjump.core.pde.formula import evaluate_expression
from lossjump.errors import InputError
from lossjump.io.build import build_problem
from lossjump.io.check import check_problem
from lossjump.io.datafiles.read import DataReader
from lossjump.io.datafiles.source import DataSource
from lossjump.io.dataset import read_observations
from lossjump.io.problem_file import ProblemFile, ProblemSpec

TIMES = np.arange(0, 601, 10.0)
SINE = np.sin(TIMES / 30)


@pytest.fixture
def create_problem(tmp_path):
    def create_problem(texts, **keys):
        for name, text in texts.items():
            (tmp_path / f"{name}.csv").write_text(text)
        spec = {
            "domain": {"t": [0, 600]},
            "inputs": {"q": "q.csv"},
            "equations": "u_t = q",
            "conditions": {"t = 0": "u = 0"},
        }
        file = ProblemFile(path=tmp_path / "problem.yaml", spec=ProblemSpec(**spec | keys))
        return file, build_problem(file)

    return create_problem


@pytest.fixture
def read_input(tmp_path):
    def read_input(t, values):
        rows = "".join(f"{time},{value}\n" for time, value in zip(t, values, strict=True))
        (tmp_path / "q.csv").write_text(f"t,q\n{rows}")
        return DataReader(tmp_path, "t", {"t": (0, 600)}).read_function(
            DataSource(file="q.csv"), "q"
        )[2]

    return read_input


def test_time_unit_of_data_converts_inputs_and_reference(create_problem):
    texts = {"q": "Time [ms],q\n0,0\n660000,11", "log": "t [min],u\n5,1", "true": "t [h],u\n0.1,1"}
    data = {"file": "log.csv", "time_unit": "s"}
    file, problem = create_problem(texts, data=data, reference="true.csv")
    (table,) = problem.equations[0].find(lambda node: hasattr(node, "interpolant"))
    assert evaluate_expression(table, {"t": [300]}, 1) == pytest.approx([5])
    assert read_observations(file, problem, "data").points.tolist() == [[300]]
    assert read_observations(file, problem, "reference").points.tolist() == [[360]]


def test_input_in_other_unit_requires_time_unit(create_problem):
    with pytest.raises(InputError, match=r"0 to 660000, but the domain is \[0, 600\].*time_unit"):
        create_problem({"q": "Time [ms],q\n0,0\n660000,11"})


def test_files_in_different_units_require_time_unit(create_problem):
    texts = {"q": "t [min],q\n0,0\n700,1", "log": "t [s],u\n500,1"}
    with pytest.raises(InputError, match=r"in s in log\.csv, but in min in q\.csv"):
        check_problem(*create_problem(texts, data="log.csv"))


def test_reference_uses_time_origin_of_data(create_problem):
    texts = {
        "q": "t,q\n0,0\n600,1",
        "log": "t,u\n2027-01-01 10:00,0",
        "true": "t,u\n2027-01-01 10:05,1",
    }
    file, problem = create_problem(texts, data="log.csv", reference="true.csv")
    assert read_observations(file, problem, "reference").points.tolist() == [[300]]


def test_check_reports_column_and_range_of_input(create_problem):
    summary = "\n".join(check_problem(*create_problem({"q": "t,humidity\n0,2\n660,11"})).summary)
    assert "t: 0 to 660\n  q: 2 to 11, starting at line 2, column 'humidity'" in summary


@pytest.mark.parametrize(
    ("values", "code"),
    [
        (20 + SINE, -999),
        (20 + SINE, 999.9),
        (20 + SINE, -127),
        (SINE, 9.969209968386869e36),
        (np.full(len(TIMES), 20), 9999),
        (1000.0 * (TIMES > 300), -999),
    ],
)
def test_input_rejects_missing_value_code(read_input, values, code):
    with pytest.raises(InputError, match=r"line 7, column 'q': .* code for a missing value"):
        read_input(TIMES, np.where(TIMES == 50, code, values))


@pytest.mark.parametrize("has_empty_rows", [True, False])
def test_input_rejects_long_gap(read_input, has_empty_rows):
    values = np.where((TIMES > 50) & (TIMES < 250), np.nan, SINE)
    is_written = ~np.isnan(values) | has_empty_rows
    with pytest.raises(InputError, match=r"line 8, column 'q': .* between t = 50 and 250"):
        read_input(TIMES[is_written], values[is_written])


@pytest.mark.parametrize(
    ("t", "values"),
    [
        (TIMES, 5000.0 * (TIMES == 50)),
        (TIMES, 999.0 * (TIMES == 50)),
        (TIMES, -99.0 * (TIMES > 50)),
        (TIMES, np.where(TIMES == 50, -999, 1000 * SINE)),
        (TIMES, np.where((TIMES > 50) & (TIMES < 80), np.nan, SINE)),
        (TIMES, np.where(TIMES % 100, np.nan, SINE)),
        ([0, 100, 100.1, 600], [0, 0, 1, 1]),
        ([*range(10), *range(591, 601)], [0, 1, *[0] * 16, 1, 0]),
        ([*TIMES, *range(610, 1300, 10)], [*SINE, *[np.nan] * 68, 0]),
    ],
)
def test_input_accepts_steps_pulses_and_short_gaps(read_input, t, values):
    values = np.array(values)
    assert read_input(t, values).tolist() == values[~np.isnan(values)].tolist()


def test_source_paths_include_linked_hdf5_file(tmp_path):
    with h5py.File(tmp_path / "values.h5", "w") as file:
        file["u"] = [1.0]
    with h5py.File(tmp_path / "main.h5", "w") as file:
        file["u"] = h5py.ExternalLink("values.h5", "/u")
    paths = DataSource(file="main.h5").list_files(tmp_path)
    assert [path.name for path in paths] == ["main.h5", "values.h5"]
