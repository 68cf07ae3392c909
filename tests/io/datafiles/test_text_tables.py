"""Text table variants parse to the same numbers, or raise an InputError that names the cause."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from pydantic import ValidationError

from lossjump.errors import InputError
from lossjump.io.datafiles import limits
from lossjump.io.datafiles.read import DataReader
from lossjump.io.datafiles.source import DataSource

CLEAN = "x,t,u\n-0.5,0,1.25\n2,0.1,-3e-4\n"
ROWS = CLEAN.removeprefix("x,t,u\n")
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.fixture(scope="module")
def read_text(tmp_path_factory):
    """Return a function that reads `text` from a file. `names` are the axes and the fields."""
    directory = tmp_path_factory.mktemp("my data")

    def read_text(text, names=("xt", "u"), file="a b.CSV", **options):
        (directory / file).write_bytes(text if isinstance(text, bytes) else text.encode())
        return DataReader(directory, list(names[0])).read_observations(
            DataSource(file=file, **options), list(names[1])
        )

    return read_text


@pytest.mark.parametrize(
    ("text", "expected_note"),
    [
        (CLEAN, ""),
        (CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"), ""),
        (CLEAN.replace("u", "u [°C]").encode("cp1252"), "'u [°C]'"),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), ""),
        (CLEAN.replace(",", ";"), ""),
        (CLEAN.replace(",", "\t"), ""),
        (CLEAN.replace(",", "\t\t"), ""),
        (CLEAN.replace(",", " , "), ""),
        (CLEAN.replace("\n", ",\n"), ""),
        (CLEAN.replace("-", "\u2212").replace("e", "D"), ""),
        ("u,x,t\n1.25,-0.5,0\n-3e-4,2,0.1", ""),
        ("# x,t,u\n" + ROWS, ""),
        ("# x,t,u\n" + ROWS.replace(",", " "), ""),
        (CLEAN.replace(",", ";").replace(".", ","), "commas as decimal marks"),
        ('"x","t","u"\n"-0,5",0,"1,25"\n2,"0,1",-3e-4', "commas as decimal marks"),
        ("X,T,U\n" + ROWS, "Read t from the column 'T'"),
        ("X,T,U,V\n" + ROWS.replace("\n", ",7\n"), "extra columns: 'V'"),
        (CLEAN.encode("utf-16-le"), ""),
        ("x [m],t (s),u(K)\n" + ROWS, "'x [m]', without converting units"),
        ("  x (m)  t (s)  u\n -0.5   0  1.25\n    2 0.1 -3e-4 \n", "'t(s)'"),
        ("x,t,u\nm,s,1/s\n" + ROWS, "line 2 as units"),
        ("u, t, x\n\nRun,7\n" + CLEAN, "above the header on line 4: 'u, t, x', 'Run,7'"),
        ("# u,t,x\n# x,t,u\n# u at x and t\n" + ROWS, "header on line 2"),
        ("x,t,u\n-0.5,0,1.25\n,,\n # 1,2,3\n2,0.1,-3e-4\n", "comment lines: 2, from line 3"),
        ("id,x,t,u\na,-0.5,0,1.25\n#b,1,1,1\nc,2,0.1,-3e-4\n", "extra columns: 'id'"),
        ('x,t,u,why\n-0.5,0,1.25,"a,\nb"\n2,0.1,-3e-4,', "past a line: 1, from line 2"),
        (CLEAN + "5,5,\n6,6,N/A\n", "no observed value: 2"),
    ],
)
def test_text_variants_parse_to_same_rows(read_text, text, expected_note):
    result = read_text(text)
    assert result.points.tolist() == [[-0.5, 0], [2, 0.1]]
    assert result.values.tolist() == [[1.25], [-3e-4]]
    assert expected_note in " ".join(result.notes) if expected_note else not result.notes


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "no header and no data"),
        ("x,t,u\n", "no rows below"),
        (ROWS, "no header names the columns x, t, u; line 1"),
        ("x,age,u\n" + ROWS, "for t: looked for 't' among 'x', 'age', 'u'"),
        ("x,t,v\n" + ROWS, "columns: {u: NAME}"),
        ("x,t,u,u\n1,2,3,4", "duplicate columns for u"),
        ("x,t,u [m],U (mm)\n1,2,,4", "every value of u is a gap"),
        (CLEAN + "1,2\n", "line 4, '1,2', has 2 cells"),
        ("x,t,u\n0,5,1,2\n", "line 2, '0,5,1,2', has 4 cells"),
        (CLEAN + "\n1,2,-inf\n", "line 5, column 'u': the point x = 1, t = 2 has an infinite"),
        (CLEAN + "nan,2,3\n", "line 4, column 'x'"),
        ("x,t,u\nm,s,K\n,,\n1,,3\n", "line 4, column 't'"),
        ("x,t,u\n,,3\n" + ROWS, "line 2, column 'x'"),
        (CLEAN + "#N/A,2,3\n", "no finite coordinate"),
        (CLEAN + "1,2,1+2j\n", "'1+2j' is not a number"),
        (CLEAN + ROWS * 20 + "1,2,1\x002\n", "line 44, column 'u'"),
        (CLEAN + "1,2,1_2\n", "'1_2' is not a number"),
        (CLEAN + ROWS * 400 + "1,two,3\n", "line 804, column 't': 'two'"),
        (CLEAN + "1,2,\x1b" + "a" * 999, "'\\x1b" + "a" * 36 + "...'"),
        (CLEAN + '1,2,"3\n4,5,6\n', "line 4 cannot be split"),
        ("x;t;u\n0,5;1;2.5\n", "'2.5' is not a number. The file is read with a decimal comma"),
        ("x\tt\tu\n1\t2\t1,234\n", "line 2, column 'u': the comma in '1,234' may mark"),
        ("x;t;u\n1;2;1.234\n", "the point in '1.234' may mark"),
        (b"PK\x03\x04" + CLEAN.encode(), "looks like application/zip"),
        ("x" * 200_000, "not a table"),
    ],
    ids=lambda value: repr(value[-25:]),
)
def test_invalid_text_error_names_file_and_cause(read_text, text, expected_message):
    with pytest.raises(InputError, match=r"a b\.CSV: ") as error:
        read_text(text)
    assert expected_message in str(error.value)


@pytest.mark.parametrize(
    ("cell", "decimal", "expected"),
    [("1,234", ",", 1.234), ("1,234", ".", 1234), ("1.234", ",", 1234), ("1.234,5", ",", 1234.5)],
)
def test_decimal_option_sets_decimal_separator(read_text, cell, decimal, expected):
    assert read_text(f"x\tt\tu\n1\t2\t{cell}\n", decimal=decimal).values.tolist() == [[expected]]


@pytest.mark.parametrize(
    "cell", ["1,234.5", "1.234,5", "1 234.5", "1\u202f234,5", "\uff11234\uff0e\uff15"]
)
def test_unambiguous_number_needs_no_option(read_text, cell):
    assert read_text(f"x\tt\tu\n1\t2\t{cell}\n").values.tolist() == [[1234.5]]


def test_gaps_and_absent_fields_are_nan(read_text):
    result = read_text("x,v,u\n1,,2\n3,4,5\n", ("x", "uvp"))
    assert_array_equal(result.values, [[2, np.nan, np.nan], [5, 4, np.nan]])
    assert result.notes == ("v has gaps at 1 of 2 points.", "p is not observed.")


def test_column_matching_distinguishes_time_from_temperature(read_text):
    result = read_text("T (K),X,t (s)\n300,1,2\n", ("xt", "T"))
    assert (result.points.tolist(), result.values.tolist()) == ([[1, 2]], [[300]])
    with pytest.raises(InputError, match="of its own for t"):
        read_text("x,T\n1,300\n", ("xt", "T"))
    with pytest.raises(InputError, match="of its own for T"):
        read_text("x,t\n1,2\n", ("xt", "T"))


def test_columns_option_selects_among_similar_labels(read_text):
    result = read_text("x,Time,u (m),u (mm)\n1,2,3,4\n", columns={"t": "time", "u": "u (mm)"})
    assert (result.points.tolist(), result.values.tolist()) == ([[1, 2]], [[4]])


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"columns": {"usol": "u"}}, "`columns` has 'usol'"),
        ({"columns": {"v": "speed"}}, "looked for 'speed'"),
        ({"columns": {"u": "x"}}, "of its own for x"),
        ({"axes": ("x", "x")}, "once each"),
        ({"file": "a.pdf"}, "'.pdf' is not read"),
    ],
)
def test_invalid_option_raises_input_error(read_text, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_text(CLEAN, ("xt", "uv"), **options)


@pytest.mark.parametrize("name", ["absent.csv", ".", "a\0.csv", "a" * 300])
def test_unusable_paths_are_refused(tmp_path, name):
    with pytest.raises(InputError, match="its path"):
        DataReader(tmp_path, ["x"]).read_observations(DataSource(file=name), ["u"])


@pytest.mark.parametrize("limit", ["MAX_FILE_BYTES", "MAX_ROWS"])
def test_file_over_size_limit_is_refused(read_text, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(InputError, match="over the limit of 2"):
        read_text(CLEAN)


def test_data_source_accepts_path_and_rejects_unknown_key():
    assert DataSource.model_validate("a.csv") == DataSource(file="a.csv")
    with pytest.raises(ValidationError, match="colums"):
        DataSource.model_validate({"file": "a.csv", "colums": {}})


def test_reader_modules_defer_slow_imports():
    code = (
        "import sys, lossjump.io.datafiles.source; assert 'numpy' not in sys.modules;"
        "import lossjump.io.datafiles.read; assert not {'scipy', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@SEEDED
@given(
    rows=st.lists(st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * 3), min_size=1),
    separators=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", " ,"]),
)
def test_floats_round_trip_exactly(read_text, rows, separators):
    separator, decimal_separator = separators
    rows = [*rows, (0.5, 0.5, 0.5)]
    lines = [separator.join(map(repr, row)).replace(".", decimal_separator) for row in rows]
    result = read_text("\n".join([separator.join("xtu"), *lines, ""]))
    assert_array_equal(np.hstack([result.points, result.values]), rows)


@SEEDED
@given(
    start=st.integers(0, len(CLEAN)), insertion=st.text('xtu019,;.\t\n "#(e-\u00a0\f', max_size=8)
)
def test_mutated_text_gives_finite_rows_or_input_error(read_text, start, insertion):
    try:
        result = read_text(CLEAN[:start] + insertion + CLEAN[start:])
    except InputError:
        return
    assert np.isfinite(result.points).all()
    assert np.isfinite(result.values).all()
