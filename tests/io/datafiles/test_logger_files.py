"""Loggers' files give the clean file's numbers, and ambiguous or shifted cells are refused."""

import unicodedata

import numpy as np
import pytest

from lossjump.errors import InputError
from lossjump.io.datafiles.columns import ColumnSpec, extract_unit
from lossjump.io.datafiles.load import load_columns
from lossjump.io.datafiles.source import DataSource

TIMES = list(range(0, 600, 50))
VALUES = list(range(90, 78, -1))


def format_rows(template="{t},{u}\n", start=0, stop=None):
    return "".join(
        template.format(t=t, u=u, index=t // 50)
        for t, u in zip(TIMES[start:stop], VALUES[start:stop], strict=True)
    )


ROWS, FIRST_HALF, SECOND_HALF = format_rows(), format_rows(stop=6), format_rows(start=6)


@pytest.fixture
def load_text(tmp_path):
    """Return a function that loads `text` as a CSV file, and returns its columns and notes."""

    def load_text(text, axes="t", fields="u", is_function=False, **options):
        (tmp_path / "log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        source, notes = DataSource(file="log.csv", **options), []
        spec = ColumnSpec(list(axes), list(fields), source.columns, is_function)
        return load_columns(source, tmp_path, spec, notes), " ".join(notes)

    return load_text


@pytest.mark.parametrize(
    ("text", "expected_note"),
    [
        ("t,u\ns,K\n,Avg\n-----,-----\n" + ROWS, "line 4 as units or captions"),
        ("t,u\nSerial,1234\n" + ROWS, "line 2 as units or captions"),
        ("t,u\n" + FIRST_HALF + "t,u\n" + SECOND_HALF, "header, with any titles: 1, from line 8"),
        ("t,u\n" + FIRST_HALF + "\ufefft,u\n" + SECOND_HALF, "repetitions of the header"),
        (f"Rig 1\nt,u\ns,K\n{FIRST_HALF}End\nRig 2\nt,u\ns,K\n{SECOND_HALF}End\n", "repetitions"),
        ("t,u\n" + ROWS + "End of data", "closing lines from line 14: 'End of data'"),
        ("t,u\n" + ROWS + "*****\n12 rows written\n", "closing lines from line 14"),
        ("t,u\n" + ROWS + "\nMean,84.5\nn,12\n", "'Mean', 'n'"),
        ("id,t,u\n" + format_rows("{index},{t},{u}\n") + "Mean,275,84.5\n", "'Mean'"),
        ("id,t,u\n" + format_rows("1,{t},{u}\nrig,{t},\n"), "extra columns: 'id'"),
        (",t,u\n" + format_rows(",{t},{u}\n") + "Mean,275,84.5\n", "'Mean'"),
        ("t,u,note\n" + ROWS, "final column of text: 12"),
        ("t,u,note\n" + ROWS.replace("87", "87,door open"), "final column of text: 11"),
        ("t,u,note\n" + ROWS.replace("87", "87,open, 2 s"), "final column of text: 12"),
        ("t u note\n" + format_rows("{t} {u}\n").replace("87", "87 door open"), "column of text"),
        (f"t,u,note\n{FIRST_HALF}t,u,note\n300,84,open\n" + format_rows(start=7), "repetitions"),
        ("t,u,v\n" + format_rows("{t},{u},1\n") + "600,7", "line 14, '600,7', which has no line"),
        ("t,u\n" + ROWS + "60", "looks truncated"),
        ("t,u\n" + ROWS + "600,7", "looks truncated"),
        ("t,u\n" + format_rows('"{t}","{u}"\n') + '"600","78', "looks truncated"),
        ("t,u\n" + ROWS.removesuffix("\n"), ""),
        ("t,u\n" + ROWS + "\x1a", ""),
    ],
    ids=lambda value: repr(value[:12] + value[-12:]),
)
def test_logger_file_gives_clean_columns(load_text, text, expected_note):
    columns, notes = load_text(text)
    is_observed = ~np.isnan(columns.numbers["u"])
    assert columns.numbers["t"][is_observed].tolist() == TIMES
    assert columns.numbers["u"][is_observed].tolist() == VALUES
    assert expected_note in notes if expected_note else not notes


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("t,u,v\n0,90,1\n50,1\n100,88,1\n", "line 3, '50,1', has 2 cells"),
        ("t,u,v\n0,90\n50,89\n100,88,1\n", "line 2, '0,90', has 2 cells"),
        ("t,u,note\n0,90\n50,89,5\n", "has 2 cells"),
        ("t,u,note\n0,90,a\n0,5,89,b\n", "has 4 cells"),
        ("t,u,v,note\n0,90,1,a\n50,1,b\n", "line 3, '50,1,b', has 3 cells"),
        ("t,u,note\n0,90\n50,open\n100,88\n", "line 3, column 'u': 'open' is not a number"),
        ("Sample no t u a b\n1 0 90 5 6\n", "has 5 cells"),
        ("t,u\n" + FIRST_HALF + "Mean,87\n" + SECOND_HALF, "line 8, column 't': 'Mean'"),
        ("t,u\n" + ROWS + "noon,70\n" * 60, "line 14, column 't': 'noon'"),
        ("t,u\n" + FIRST_HALF + "u,t\n84,300\n", "line 8 is a second header"),
        ("t,u\ns,K\n" + FIRST_HALF + "t,u\nmin,K\n5,84\n", "line 10, column 't': 'min'"),
        ("t,u\n" + ROWS + "t,u\n" + ROWS, "line 15: below a repeated header, t restarts at 0"),
    ],
    ids=lambda value: repr(value[-20:]),
)
def test_shifted_or_inconsistent_rows_are_refused(load_text, text, expected_message):
    with pytest.raises(InputError) as error:
        load_text(text)
    assert expected_message in str(error.value)


def test_toa5_header_rows_are_skipped(load_text):
    columns, _ = load_text(
        '"TOA5","station","CR1000"\n"TIMESTAMP","RECORD","u"\n"TS","RN","Deg C"\n"","","Avg"\n'
        '"2026-01-01 10:00:00",0,90\n"2026-01-01 10:01:00",1,89\n"2026-01-01 10:0'
    )
    assert columns.numbers["t"].tolist() == ["2026-01-01 10:00:00", "2026-01-01 10:01:00"]
    assert columns.numbers["u"].tolist() == [90, 89]
    assert (columns.units["u"], columns.labels["t"]) == ("Deg C", "TIMESTAMP")


def test_repeated_header_keeps_first_rows_of_input(load_text):
    text = "t,power\n" + FIRST_HALF + "t,power\n" + SECOND_HALF
    assert load_text(text, is_function=True)[0].numbers["u"].tolist() == VALUES


def test_time_may_restart_at_another_position(load_text):
    text = "".join("x,t,u\n" + format_rows(f"{x},{{t}},{{u}}\n") for x in (1, 2))
    assert load_text(text, axes="xt")[0].numbers["t"].tolist() == TIMES * 2


@pytest.mark.parametrize("number_format", [".3f", ".4e", "+010.2f"])
def test_truncated_fixed_format_is_never_read(load_text, number_format):
    values = [float(format(120 - 1.35 * index, number_format)) for index in range(10)]
    text = "t,u\n" + "\n".join(f"{t},{value:{number_format}}" for t, value in enumerate(values))
    assert load_text(text)[0].numbers["u"].tolist() == values
    for length in range(text.rindex("\n") + 1, len(text)):
        numbers = load_text(text[:length])[0].numbers["u"]
        assert numbers[~np.isnan(numbers)].tolist() == values[:-1], text[:length]


def test_truncated_timestamp_is_skipped(load_text):
    text = "u,t\n90,10:00:30\n89,10:01:30\n88,10:02"
    assert load_text(text)[0].numbers["t"].tolist() == ["10:00:30", "10:01:30"]


@pytest.mark.parametrize(
    "values", [np.linspace(0, 1, 300).tolist(), [14, 13, 12, 11, 10, 9], [10, 10, 10, 10, 10, 0]]
)
def test_short_final_value_is_kept(load_text, values):
    text = "t,u\n" + "\n".join(f"{t},{value}" for t, value in enumerate(values))
    assert load_text(text)[0].numbers["u"].tolist() == values


def test_truncated_last_row_of_input_is_refused(load_text):
    with pytest.raises(InputError, match="line 14, '600,7', has no line break"):
        load_text("t,u\n" + ROWS + "600,7", is_function=True)


@pytest.mark.parametrize(
    ("header", "axes", "is_function"),
    [
        ("Elapsed,T,u", "t", False),
        ("ELAPSED,T,U", "t", False),
        ("Date,T,u", "t", False),
        ("x,T,u", "xt", False),
        ("X,T [K],U", "xt", False),
        ("Elapsed,T", "t", True),
    ],
)
def test_temperature_is_not_read_as_time(load_text, header, axes, is_function):
    text = header + "\n" + ",".join("1" for _ in header.split(",")) + "\n"
    with pytest.raises(InputError, match=r"time or a temperature\. Set `columns: \{t: T\}`"):
        load_text(text, axes, is_function=is_function)


def test_unit_or_option_identifies_time_column(load_text):
    assert load_text("id,T [s],u\n1,2,3\n")[0].numbers["t"].tolist() == [2]
    assert load_text("id,T [weeks],u\n1,2,3\n")[0].numbers["t"].tolist() == [2]
    assert load_text("id,T,u\n1,2,3\n", columns={"t": "T"})[0].numbers["t"].tolist() == [2]


@pytest.mark.parametrize("separator", ["\t", " ", ";"])
def test_point_among_integers_is_ambiguous(load_text, separator):
    text = "t u\n800 90\n1.000 89\n1.200 88\n".replace(" ", separator)
    with pytest.raises(InputError, match=r"line 3, column 't': the point in '1\.000' may mark"):
        load_text(text)
    assert load_text(text, decimal=",")[0].numbers["t"].tolist() == [800, 1000, 1200]


def test_column_of_three_decimals_is_not_ambiguous(load_text):
    assert load_text("t\tu\n1\t1.250\n2\t2.375\n")[0].numbers["u"].tolist() == [1.25, 2.375]


@pytest.mark.parametrize(("file_form", "option_form"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_unicode_normal_forms_match(load_text, file_form, option_form):
    text = unicodedata.normalize(file_form, "t,Température [°C]\n0,90\n")
    label = unicodedata.normalize(option_form, "Température")
    assert load_text(text, columns={"u": label})[0].numbers["u"].tolist() == [90]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("label", ["T [°C]", "µ", "Höhe", "Größe in m²", "Température"])
def test_documented_encodings_need_no_option(load_text, encoding, label):
    columns, _ = load_text(f"t,{label}\r\n0,90\r\n".encode(encoding), columns={"u": label})
    assert (columns.labels["u"], columns.numbers["u"].tolist()) == (label, [90])


@pytest.mark.parametrize(
    ("encoding", "label"), [("cp1251", "Температура"), ("cp1250", "Měření"), ("cp932", "温度")]
)
def test_other_code_page_needs_encoding(load_text, encoding, label):
    data = f"t,{label}\n0,90\n".encode(encoding)
    with pytest.raises(InputError, match="Set `encoding`"):
        load_text(data, columns={"u": label})
    assert load_text(data, columns={"u": label}, encoding=encoding)[0].labels["u"] == label


def test_decoding_error_gives_codec_reason(load_text):
    with pytest.raises(InputError, match="can't decode byte 0xb0 in position 5"):
        load_text("t,u [°C]\n0,90\n".encode("cp1252"), encoding="utf-8")


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        ("Time (mm:ss),u [K]\n", {"t": "mm:ss", "u": "K"}),
        ("t,u\n[min],(K)\n", {"t": "min", "u": "K"}),
        ("t,u\nElapsed time,Probe\nms,degC\n", {"t": "ms", "u": "degC"}),
        ("t,u\n", {}),
    ],
)
def test_units_come_from_header_or_unit_row(load_text, head, expected):
    assert load_text(head + ROWS)[0].units == expected


def test_extract_unit_keeps_nested_brackets():
    assert extract_unit("k (W/(m*K)) @ t=0.1") == "W/(m*K)"


def test_durations_pass_through_as_text(load_text):
    columns, _ = load_text("t,u\n0 days 00:01:00,90\n1 days 02:00:00,89\n")
    assert columns.numbers["t"].tolist() == ["0 days 00:01:00", "1 days 02:00:00"]
