"""The expression language: functions, derivatives, input tables, limits and errors."""

import time

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lossjump.core.pde.calculus import differentiate
from lossjump.core.pde.formula import evaluate_expression, evaluate_formula, to_formula
from lossjump.core.pde.functions import make_symbol
from lossjump.core.pde.units import choose_units, nondimensionalize_problem
from lossjump.errors import InputError
from lossjump.io.build import build_problem
from lossjump.io.check import check_problem
from problem_builders import (
    INTERVAL_DOMAIN,
    SPACE_TIME_DOMAIN,
    SQUARE_DOMAIN,
    build_problem_from_yaml,
    check_problem_from_yaml,
    make_empty_observations,
    parse_problem_file,
)

X = np.array([0.05, 0.3, 0.55, 0.9])
Y = X[::-1] ** 2
SOLUTION_CONFIRMATION = "solution: satisfies every equation and condition"


def parse_expression(text, **overrides):
    """Return the expression `text` in x and y, parsed as the solution of a problem."""
    problem = build_problem_from_yaml(
        SQUARE_DOMAIN, equations="u_x = 0", solution=text, **overrides
    )
    return problem.solution[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("where(x < 0.5, 1, y)", np.where(X < 0.5, 1, Y)),
        ("where(0.1 < x < 0.6 or y > 0.7 and x < 0.1, 1, 2)", [1, 1, 1, 2]),
        ("where(x <= 0.3, 1, 2) + where(x < 0.3, 10, 20)", [11, 21, 22, 22]),
        ("where(x > 0.5, log(x - 0.5), 0)", [0, 0, np.log(0.05), np.log(0.4)]),
        ("min(x, y, 0.25) + max(x, y)", np.minimum(np.minimum(X, Y), 0.25) + np.maximum(X, Y)),
        ("diff(max(x, y)^2, x)", 2 * X * (X > Y)),
        ("diff(x^y, y)", X**Y * np.log(X)),
        ("diff(x^7*y, x, 3)", 210 * X**4 * Y),
        ("diff(erf(x*y), x, y)", (1 - 2 * (X * Y) ** 2) * np.exp(-((X * Y) ** 2)) * 2 / np.pi**0.5),
        ("laplace(log(x^2 + y^2) + x^3)", 6 * X),
        ("div(x*grad(y^2) - grad(x^2)/y)", 2 * X - 2 / Y),
        ("exp((x - 1)/0.001)", np.exp((X - 1) / 0.001)),
    ],
)
def test_expression_evaluates_in_numpy_and_torch(text, expected):
    expression = parse_expression(text)
    np.testing.assert_allclose(
        evaluate_expression(expression, {"x": X, "y": Y}, 4), expected, 1e-12, 1e-13
    )
    actual = evaluate_formula(
        to_formula(expression), {"x": torch.tensor(X), "y": torch.tensor(Y)}, torch
    )
    assert actual.dtype == torch.float64
    np.testing.assert_allclose(actual, expected, 1e-12, 1e-13)


@pytest.mark.parametrize(
    "name",
    ["sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "sech", "exp", "log", "sqrt", "erf"],
)
def test_second_derivative_matches_mpmath(name):
    expected = [float(mpmath.diff(getattr(mpmath, name), x, 2)) for x in X]
    actual = evaluate_expression(parse_expression(f"diff({name}(x), x, x)"), {"x": X}, 4)
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.parametrize("order", range(5))
def test_sinc_derivatives_are_accurate_near_zero(order):
    z = np.array([0, 1e-12, -1e-6, 1e-3, 0.4, 1.999, -2.001, 7, 300])
    with mpmath.workdps(60):
        expected = [float(mpmath.diff(mpmath.sinc, point, order)) for point in z]
    actual = evaluate_expression(
        differentiate(parse_expression("sinc(x)"), *[make_symbol("x")] * order), {"x": z}, len(z)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-13, atol=1e-30)


def test_axes_are_sorted_in_canonical_order():
    domain = "domain: {t: [0, 1], tau: [0, 2], z: [0, 3], r: [1, 4], x: [0, 5]}\n"
    problem = build_problem_from_yaml(domain + "equations: diff(u, tau, r) + u_rtau + u_taur = u_t")
    assert problem.axes == ("x", "z", "tau", "r", "t")
    assert problem.high == (5, 3, 2, 4, 1)
    assert problem.equations[0] == 3 * problem.get_symbol(0, (2, 3)) - problem.get_symbol(0, (4,))


def test_field_derivative_is_zero_along_undeclared_axes():
    problem = build_problem_from_yaml(
        SPACE_TIME_DOMAIN + "fields: {u: [x, t], a: [x]}\nequations: diff(a*u, t) = u_xx"
    )
    assert problem.field_axes == ((0, 1), (0,))
    assert problem.equations[0] == make_symbol("a") * make_symbol("u_t") - make_symbol("u_xx")


def test_constant_can_have_function_name():
    assert float(parse_expression("max(max, 1)", constants={"max": 3})) == 3


def test_python_numbers_keep_full_precision():
    problem = build_problem_from_yaml(
        "equations: u_x = a*b",
        domain={"x": (np.float32(0.5), np.int64(3))},
        constants={"a": np.float64(1) / 3, "b": {"fit": 2, "min": 0}},
    )
    assert (problem.low, problem.high, problem.bounds) == ((0.5,), (3,), ((0, np.inf),))
    assert float(dict(problem.constants)["a"]) == 1 / 3


def make_input_table(values, **axes):
    """Return the `inputs` key of a table f with `values` at the coordinates `axes`."""
    return {"f": axes | {"f": values}}


def test_table_interpolation_is_fourth_order_and_differentiable():
    x, errors = np.linspace(0, 1, 1001), []
    for nodes in (np.linspace(0, 1, 41), np.linspace(0, 1, 81)):
        inputs = make_input_table(np.sin(9 * nodes)[::-1], x=nodes[::-1])
        values = evaluate_expression(parse_expression("f", inputs=inputs), {"x": x}, 1001)
        errors.append(np.abs(values - np.sin(9 * x)))
    assert errors[1].max() < 5e-6 and errors[1].max() < errors[0].max() / 12
    derivative = evaluate_expression(parse_expression("diff(f, x)", inputs=inputs), {"x": x}, 1001)
    np.testing.assert_allclose(derivative, 9 * np.cos(9 * x), atol=3e-3)


def test_table_interpolation_of_step_is_monotonic():
    nodes = np.linspace(0, 1, 21)
    step = parse_expression("f", inputs=make_input_table(1.0 * (nodes > 0.42), x=nodes))
    values = evaluate_expression(step, {"x": np.linspace(0, 1, 999)}, 999)
    assert (np.diff(values) >= -1e-15).all() and values[[0, -1]] == pytest.approx([0, 1])


def test_table_interpolates_gridded_and_scattered_2d_data():
    x, y = (axis.ravel() for axis in np.meshgrid(np.linspace(0, 1, 7), np.linspace(0, 1, 5) ** 2))
    grid = parse_expression("diff(f, y)", inputs=make_input_table(x**3 * y**2, x=x, y=y))
    np.testing.assert_allclose(
        evaluate_expression(grid, {"x": X, "y": Y}, 4), 2 * X**3 * Y, atol=1e-12
    )
    x, y = np.random.default_rng(0).random((2, 2000))
    inputs = make_input_table(np.sin(x + 2 * y), x=x, y=y)
    scattered = evaluate_expression(parse_expression("f", inputs=inputs), {"x": X, "y": Y}, 4)
    np.testing.assert_allclose(scattered, np.sin(X + 2 * Y), atol=5e-3)
    with pytest.raises(InputError, match="unless it is a full grid"):
        parse_expression("diff(f, x)", inputs=inputs)


def test_table_rejects_second_derivative_and_partial_coverage():
    nodes = np.linspace(0, 1, 11)
    with pytest.raises(InputError, match="f cannot be differentiated twice"):
        parse_expression("laplace(f)", inputs=make_input_table(nodes, x=nodes))
    with pytest.raises(InputError, match=r"inputs\.f.*x runs from 0 to 0\.5.*not cover"):
        parse_expression("f", inputs=make_input_table(nodes, x=nodes / 2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("equations: u_t = grad(u)", "gives a vector"),
        ("equations: u_t = div(u)", r"such as div\(k\*grad\(u\)\)"),
        ("equations: u_t = diff(u)", "such as diff"),
        ("equations: u_t = diff(u, u)", "needs an axis"),
        ("equations: u_t = diff(u_xxx, x, x)", "more than 4 times"),
        ("equations: u_t = where(x, 1, 2)", "such as where"),
        ("equations: u_t = where(x = 1, 1, 2)", "expected an inequality"),
        ("equations: u_t = (x < 1)*u", "an inequality has no value"),
        ("equations: u_t = 0,5*u", "decimals with a point"),
        ("equations: u_t = sin(0,5)*u", "decimals with a point"),
        ("equations: u_t = u_n", "u_n needs a face"),
        ("equations: u_t = a\ndefinitions: {a: b, b: u}", "definitions.a = 'b': unknown name"),
        ("equations: u_t = 1\ndefinitions: {u_x: 1}", "a derivative"),
        ("equations: u_t = a\nfields: {u: [x, t], a: [y]}", "fields.a.*expected axes"),
        ("equations: u_t = a\nconstants: {a: {fit: 2, max: 1}}", "first guess between"),
        ("equations: u_t = log(x - 2)", "no finite value at x ="),
        ("equations: u_t = u*sqrt(x - 0.5)", "no finite value at x = 0.[0-4]"),
        ("equations: u_t = 0\nconditions: {x = 0: u = 1/x}", "x = 0.*not a finite"),
        ("equations: u_t = log(u - 2)\nsolution: x", "it has no value at"),
        ("equations: u_t = 0\nsolution: log(x - 0.5)", "solution.*no finite value"),
    ],
)
def test_invalid_expression_is_rejected(text, message):
    with pytest.raises(InputError, match=message):
        check_problem_from_yaml(SPACE_TIME_DOMAIN + text)


@pytest.mark.parametrize(
    ("domain", "message"),
    [
        ({f"x{i}": (0, 1) for i in range(9)}, "at most 8"),
        ({"t": ("2027-01-01", "2027-02-01")}, "a date"),
        ({"a": (0, 1), "aa": (0, 1)}, "two ways"),
    ],
)
def test_invalid_domain_is_rejected(domain, message):
    with pytest.raises(InputError, match=message):
        build_problem_from_yaml("equations: u_aa = 0", domain=domain)


def test_solution_check_tolerance_ignores_offset():
    text = (
        SPACE_TIME_DOMAIN + "equations: u_t = u_xx\nconditions: {x = 0: u = 1e6}\nsolution: 1e6 + x"
    )
    assert SOLUTION_CONFIRMATION in check_problem_from_yaml(text).summary
    with pytest.raises(InputError, match="does not satisfy conditions"):
        check_problem_from_yaml(text + " + 0.01")


def test_solution_check_accepts_removable_singularity_on_face():
    text = (
        INTERVAL_DOMAIN
        + "equations: u_xx + 2*u_x/x = -u\nconditions: {x = 0: u = 1}\nsolution: sin(x)/x"
    )
    assert SOLUTION_CONFIRMATION in check_problem_from_yaml(text).summary


def make_nested_call(function, depth, inner):
    """Return the text of `function` applied `depth` times to `inner`."""
    return f"{function}(" * depth + inner + ")" * depth


DOUBLING_DEFINITIONS = {"d0": "x + u"} | {f"d{i + 1}": f"sin(d{i})*cos(d{i})" for i in range(99)}
CHAINED_DEFINITIONS = {"d0": "x + u"} | {
    f"d{i + 1}": make_nested_call("sin", 19, f"d{i}") for i in range(99)
}


@pytest.mark.parametrize(
    ("right_side", "definitions", "is_rejected"),
    [
        (make_nested_call("sech", 19, "u*x"), {}, False),
        (make_nested_call("sqrt", 19, "u + x"), {}, False),
        ("^".join(["u"] * 14), {}, False),
        (f"diff({make_nested_call('sech', 18, 'u')}, x, 4)", {}, True),
        (make_nested_call("laplace", 17, "tanh(x*exp(x))"), {}, True),
        ("d99", DOUBLING_DEFINITIONS, True),
        ("d99", CHAINED_DEFINITIONS, True),
    ],
    ids=["sech", "sqrt", "tower", "diff", "laplace", "doubling", "chain"],
)
def test_large_expression_is_built_or_rejected_within_time_limit(
    right_side, definitions, is_rejected
):
    start = time.process_time()
    try:
        problem = build_problem_from_yaml(
            SPACE_TIME_DOMAIN, equations=f"u_t = {right_side}", definitions=definitions
        )
        scaled = nondimensionalize_problem(
            problem, choose_units("scaled", problem, make_empty_observations(problem))
        )
        assert to_formula(scaled.equations[0].diff(make_symbol("u"))) and not is_rejected
    except InputError as error:
        assert is_rejected and "too large" in str(error)
    assert time.process_time() - start < 5


ATOMS = st.sampled_from(["x", "t", "u", "u_x", "u_t", "k", "0", "1", "0.5", "2", "1e300", "pi"])
TEMPLATES = st.sampled_from(
    [
        *(f"({{}} {sign} {{}})" for sign in "+-*/^<"),
        *(f"{name}({{}})" for name in ("exp", "log", "sqrt", "abs", "sign", "sinc", "laplace")),
        *("diff({}, x)", "diff({}, {})", "min({}, {})", "where({} < {}, {}, 1)"),
        *("div({}*grad({}))", "where({} and {}, {}, 1)"),
    ]
)
FORMULAS = st.recursive(
    ATOMS, lambda inner: st.builds(str.format, TEMPLATES, *[inner] * 3), max_leaves=12
)
TOKEN_SEQUENCES = st.lists(
    st.sampled_from([*"+-*/^(),<>=.'[]:@ ", "x", "u", "1", "or", "diff", "if"])
)


@settings(max_examples=150)
@given(st.one_of(FORMULAS, FORMULAS, TOKEN_SEQUENCES.map("".join)))
def test_arbitrary_equation_is_nondimensionalized_or_rejected(text):
    try:
        file = parse_problem_file(
            SPACE_TIME_DOMAIN, equations=f"u_t = k*u_xx + {text}", constants={"k": {"fit": 1}}
        )
        problem = build_problem(file)
        check_problem(file, problem)
    except InputError:
        return
    units = choose_units("scaled", problem, make_empty_observations(problem))
    assert all(0 < scale < np.inf for scale in units.fields.scale + units.unknowns.scale)
    assert to_formula(nondimensionalize_problem(problem, units).equations[0])


@pytest.mark.parametrize(
    "make_overrides",
    [
        lambda code: {"definitions": {"a": code}},
        lambda code: {"cut": {"a": f"{code} < x"}},
        lambda code: {"conditions": {f"x = 0 and {code}": "u = 0"}},
    ],
)
def test_expression_is_not_executed_as_python(tmp_path, make_overrides):
    overrides = make_overrides(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError):
        build_problem_from_yaml(SPACE_TIME_DOMAIN, equations="u_t = 0", **overrides)
    assert not list(tmp_path.iterdir())
