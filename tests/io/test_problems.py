"""Problem files: their expressions, their exact solutions, and `lossjump check`."""

import math
import sys
from functools import partial

import numpy as np
import pytest
import scipy.io
import sympy
from hypothesis import given
from hypothesis import strategies as st

from helpers import PROBLEM_DIRECTORY, ROOT, make_problem_file
from lossjump.cli import run_check
from lossjump.core.pde.cole_hopf import evaluate_cole_hopf
from lossjump.core.pde.expressions import make_symbol, parse_number
from lossjump.core.pde.region import ConditionRegion
from lossjump.core.pde.structure import find_gauge_fields
from lossjump.errors import InputError
from lossjump.io.build import build_problem

HEAT = (PROBLEM_DIRECTORY / "heat.yaml").read_text()
NU = 0.01 / np.pi


def sample_heat_solution(noise=0.0, shift=0.0):
    rng = np.random.default_rng(0)
    x, t = rng.random((2, 600))
    u = np.exp(-(np.pi**2) * t) * np.sin(np.pi * x)
    return np.column_stack([x, t, u + shift + noise * u.std() * rng.normal(size=600)])


@pytest.fixture
def check_text(tmp_path, capsys):
    """Return a function that runs `lossjump check` on a text and data, and returns its output."""

    def check_text(text, data=None):
        if data is not None:
            np.savetxt(tmp_path / "my data.csv", data, delimiter=",", header="x,t,u", comments="")
            text += "data: my data.csv\n"
        (tmp_path / "my pde.yaml").write_bytes(text.encode())
        run_check(tmp_path / "my pde.yaml")
        return capsys.readouterr().out

    return check_text


@pytest.mark.parametrize("name", ["poisson", "heat", "diffusion", "wave", "wave_printed"])
def test_exact_solution_has_zero_sympy_residuals(name):
    problem = build_problem(make_problem_file(name))
    axes = [make_symbol(axis) for axis in problem.axes]
    solution = sympy.sympify(str(problem.solution[0]), dict(zip(problem.axes, axes, strict=True)))
    derivatives = problem.find_derivatives(*problem.equations, *problem.conditions)
    substitutions = {
        symbol: solution.diff(*(axes[axis] for axis in multi_index)) if multi_index else solution
        for symbol, (_, multi_index) in derivatives.items()
    }
    rng = np.random.default_rng(0)
    for region in (ConditionRegion(conditions=problem.equations), *problem.condition_regions):
        for expression in region.conditions:
            points = problem.region.sample_points(region, 50, rng).points
            residuals = sympy.lambdify(axes, expression.xreplace(substitutions))(*points.T)
            assert np.abs(residuals).max() < 1e-10


def test_cole_hopf_matches_known_values():
    values = evaluate_cole_hopf(np.array([0.5, 0.25]), np.array([0.5, 1.0]), NU)
    np.testing.assert_allclose(values, [-0.5927695344, -0.5591962931], atol=1e-10)
    derivative = evaluate_cole_hopf(np.array([1e-7]), np.array([1.6037 / np.pi]), NU) / 1e-7
    assert derivative[0] == pytest.approx(-152.00516, abs=1e-4)


def test_cole_hopf_matches_published_solution(reference_data_directory):
    arrays = scipy.io.loadmat(reference_data_directory / "burgers_shock.mat")
    x, t = np.meshgrid(arrays["x"], arrays["t"], indexing="ij")
    values = build_problem(make_problem_file("burgers")).evaluate_solution(
        np.column_stack([x.ravel(), t.ravel()])
    )
    assert np.linalg.norm(values.ravel() - arrays["usol"].ravel()) < 1e-10 * np.linalg.norm(values)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2*pi/3", 2 * math.pi / 3),
        ("-2^2", -4),
        ("2*3^2", 18),
        ("2**3^2", 512),
        ("1/2", 0.5),
        ("1e-4", 1e-4),
        ("010", 10),
        ("\N{MINUS SIGN}.5 + sech(0)", 0.5),
        ("exp(1) - e", 0),
    ],
)
def test_parse_number_evaluates_expression(text, expected):
    assert parse_number(text) == pytest.approx(expected)


@pytest.mark.parametrize(
    "text",
    [
        "9^9^9^9",
        "exp(exp(exp(100)))",
        "1e999",
        "1/0",
        "sqrt(-1)",
        "(-8)^0.5",
        "__import__('os').getcwd()",
        "pi.real",
        "sin",
        "sin()",
        "sin(*pi)",
        "pi(2)",
        "2 pi",
        "1,5",
        "()",
        "",
        "(" * 500 + "1" + ")" * 500,
        "-" * 1999 + "1",
        "1+" * 5000 + "1",
    ],
    ids=lambda text: text[:20],
)
def test_parse_number_rejects_invalid_or_nonfinite_text(text, request):
    # torch's compiler raises the recursion limit, at which a long chain of signs can be parsed.
    request.addfinalizer(partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    sys.setrecursionlimit(1000)
    with pytest.raises(InputError):
        parse_number(text)


@given(st.lists(st.sampled_from([*"+-*/^()0912.", "pi", "sin", "exp", "log", "abs"]), max_size=14))
def test_parse_number_returns_finite_value_or_raises_input_error(tokens):
    try:
        value = parse_number("".join(tokens))
    except InputError:
        return
    assert math.isfinite(value)


@pytest.mark.parametrize(
    "path",
    [*PROBLEM_DIRECTORY.glob("*.yaml"), *ROOT.glob("examples/*.yaml")],
    ids=lambda path: path.stem,
)
def test_check_accepts_bundled_problems(path, capsys):
    run_check(path)
    assert ("Warning" in capsys.readouterr().out) == (path.stem == "wave_printed")


def test_check_detects_misprinted_burgers_initial_value(check_text):
    misprinted = (PROBLEM_DIRECTORY / "burgers.yaml").read_text().replace("-sin(pi*x)", "-sin(x)")
    with pytest.raises(InputError, match=r"does not satisfy conditions\.t = 0 = 'u = -sin\(x\)'"):
        check_text(misprinted)
    assert "contradict each other" in check_text(
        misprinted.replace("solution: cole_hopf", ""), sample_heat_solution()
    )


def test_check_detects_missing_initial_velocity(check_text):
    assert "order 2 in t, but its faces have 1 condition" in check_text(
        (PROBLEM_DIRECTORY / "wave_printed.yaml").read_text()
    )


@pytest.mark.parametrize(
    ("initial_value", "has_kink"),
    [("x^2*cos(pi*x)", True), ("cos(20*pi*x)", False), ("1000 + sin(pi*x)", False)],
)
def test_check_reports_kink_at_periodic_ends(check_text, initial_value, has_kink):
    periodic_problem = "domain: {x: [-1, 1], t: [0, 1]}\nequations: u_t = u_xx\nperiodic: [x]\n"
    output = check_text(
        f"{periodic_problem}conditions: {{t = 0: u = {initial_value}}}\n", sample_heat_solution()
    )
    assert ("kink" in output) == has_kink


def test_check_summarizes_data_and_reports_conflicts(check_text):
    data = sample_heat_solution(noise=0.05)
    output = check_text(HEAT, data)
    assert "600 rows" in output and f"mean {data[:, 2].mean():.6g}" in output
    assert "Warning" not in output
    assert "at x = 0 contradicts the data" in check_text(HEAT, sample_heat_solution(shift=0.3))
    with pytest.raises(InputError, match="outside the domain"):
        check_text(HEAT, data * [1000, 1, 1])


@pytest.mark.parametrize(
    ("old", "new", "expected_fragments"),
    [
        ("u_xx", "nu*u_xx", ["equations", "unknown name 'nu'"]),
        ("u_xx", "u_xxxxx", ["equations", "up to order 4"]),
        ("u_xx", "u_yy", ["equations", "unknown name 'u_yy'"]),
        ("u_xx", "1.01*u_xx", ["solution", "does not satisfy equations"]),
        ("u_xx = 0", "u_xx", ["equations", "one = sign"]),
        ("u_xx = 0", "u_xx = 9^9^9^9", ["equations", "not a finite"]),
        ("x = 1: u = 0", "x = 1:", ["conditions.x = 1", "has no value"]),
        ("x = 1:", "x = 2:", ["conditions = 'x = 2'", "not a face"]),
        ("x = 1:", "x = 0:", ["line 8", "'x = 0' is given twice"]),
        ("x = 1:", "x=0.0:", ["conditions", "given twice"]),
        ("conditions:", "condition:", ["condition", "did you mean 'conditions'"]),
        ("[0, 1], t", "[1, 0], t", ["domain.x", "low below high"]),
        ("[0, 1], t", "[0], t", ["domain.x"]),
        ("{x:", "{2x:", ["domain = '2x'", "expected a name"]),
        ("equations:", "fields: [u, v]\nequations:", ["solution", "each of u, v"]),
        ("equations:", "constants: {x: 1}\nequations:", ["constants = 'x'", "something else"]),
        ("equations:", "constants: {a: {fit: 1}}\nequations:", ["constants = 'a'", "no equation"]),
        ("equations:", "constants: {a: {fitt: 1}}\nequations:", ["constants.a.fitt"]),
        ("equations:", "periodic: x\nequations:", ["conditions", "x is periodic"]),
        ("equations:", "data: nowhere.csv\nequations:", ["nowhere.csv"]),
        ("equations:", "pretrain: {epochs: -1}\nequations:", ["pretrain.epochs = '-1'"]),
        ("equations:", "a: !!python/name:os.getcwd\nequations:", ["line 3"]),
        ("  - u_t", "\t- u_t", ["line 4"]),
        (
            "  - u_t - u_xx = 0",
            "  - u_t = u_xxxx\nnetwork: {activation: relu3}",
            ["network.activation", "fourth"],
        ),
    ],
)
def test_check_error_names_file_and_key(check_text, tmp_path, old, new, expected_fragments):
    with pytest.raises(InputError) as error:
        check_text(HEAT.replace(old, new))
    message = str(error.value)
    assert "\n" not in message and str(tmp_path) in message
    for fragment in expected_fragments:
        assert fragment in message


def test_check_accepts_bom_and_crlf(check_text):
    assert check_text("\ufeff" + HEAT.replace("\n", "\r\n")) == check_text(HEAT)


def test_check_accepts_no_break_spaces_and_en_dashes(check_text):
    copied = HEAT.replace(": ", ":\N{NO-BREAK SPACE}").replace("(-", "(\N{EN DASH}")
    assert check_text(copied) == check_text(HEAT)


def test_solution_check_optimizes_fitted_constant(check_text):
    inverse_problem = HEAT.replace("u_xx", "lambda*u_xx") + "constants: {lambda: {fit: 0.3}}\n"
    assert "satisfies every equation" in check_text(inverse_problem)
    with pytest.raises(InputError, match="does not satisfy"):
        check_text(inverse_problem.replace("u_xx = 0", "u_xx = x"))


def test_solution_check_verifies_periodicity(check_text):
    text = "domain: {x: [0, 1], t: [0, 1]}\nequations: u_t = -u_x\nperiodic: [x]\n"
    assert "satisfies" in check_text(text + "solution: sin(2*pi*(x - t))")
    with pytest.raises(InputError, match="two ends"):
        check_text(text + "solution: sin(3*(x - t))")


def test_find_gauge_fields_detects_pure_neumann_problem():
    keys = {"domain": {"x": [0, 1]}, "equations": "u_xx = cos(pi*x)"}
    for left_condition, expected in (("u_x = 0", (0,)), ("u_x = u", ())):
        conditions = {"x = 0": left_condition, "x = 1": "u_x = 0"}
        problem = build_problem(make_problem_file(keys | {"conditions": conditions}))
        assert find_gauge_fields(problem) == expected
