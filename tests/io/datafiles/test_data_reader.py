"""DataReader reads tabulated inputs and in-memory tables."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from lossjump.errors import InputError
from lossjump.io.datafiles.read import DataReader
from lossjump.io.datafiles.source import DataSource


@pytest.mark.parametrize(
    ("header", "axis"),
    [("t,heater", "t"), ("Time (s),T", "t"), ("t,Power [W],", "t"), ("x,T", "x")],
)
def test_read_function_infers_axes_from_header(tmp_path, header, axis):
    (tmp_path / "a.csv").write_text(f"{header}\n2,5\n1,7\n2,5\n3,\n")
    axes, points, values = DataReader(tmp_path, "xt").read_function(
        DataSource(file="a.csv"), "heater"
    )
    assert (axes, points.tolist(), values.tolist()) == ((axis,), [[2], [1]], [5, 7])


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("t,a,b\n1,2,3", "of its own for heater"),
        ("s,heater\n1,2", "of its own for x or t"),
        ("t,heater\n1,2\n1,3", "two values at t = 1"),
    ],
)
def test_read_function_rejects_ambiguous_table(tmp_path, text, expected_message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=expected_message):
        DataReader(tmp_path, "xt").read_function(DataSource(file="a.csv"), "heater")


def test_in_memory_table_matches_csv_file(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).random((9, 3)), columns=["X [m]", "t", "u"])
    frame.loc[3, "u"] = np.nan
    frame.to_csv(tmp_path / "a.csv", index=False)

    def read_source(source):
        return DataReader(tmp_path, "xt").read_observations(DataSource.model_validate(source), "u")

    expected = read_source(tmp_path / "a.csv")
    variants = (
        frame.set_index("t"),
        frame.astype("Float64"),
        frame.astype(str),
        frame.to_dict("list"),
    )
    for table in (frame, {"table": frame}, dict(frame), *variants):
        rows = read_source(table)
        assert_array_equal(rows.points, expected.points)
        assert_array_equal(rows.values, expected.values)
        assert_array_equal(rows.line_numbers, expected.line_numbers - 2)
        assert rows.notes == expected.notes
    with pytest.raises(InputError, match="position 1, column 'u': 'high' is not a number"):
        read_source({"x": [1, 2], "t": [1, 2], "u": [1, "high"]})
