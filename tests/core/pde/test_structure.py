"""Counting of conditions, gauge and coefficient fields, and the PINNacle benchmark problems."""

from pathlib import Path

import numpy as np
import pytest
import yaml

from lossjump.core.pde.structure import (
    find_coefficient_fields,
    find_gauge_fields,
    find_unconstrained_gauge_fields,
    is_underdetermined,
)
from problem_builders import (
    INTERVAL_DOMAIN,
    SPACE_TIME_DOMAIN,
    SQUARE_DOMAIN,
    build_problem_from_yaml,
    check_problem_from_yaml,
)

NAVIER_STOKES = """
fields: [u, v, p]
equations:
  - u_t + u*u_x + v*u_y + p_x = laplace(u)
  - v_t + u*v_x + v*v_y + p_y = laplace(v)
  - u_x + v_y = 0
"""
SQUARE_TIME_DOMAIN = "domain: {x: [0, 1], y: [0, 1], t: [0, 1]}\n"
NO_SLIP = {"boundary": ["u = 0", "v = 0"]}

# Each is well posed, and is not without its last entry of conditions.
WELL_POSED = {
    "Navier-Stokes": (SQUARE_TIME_DOMAIN + NAVIER_STOKES, {"t = 0": ["u = 0", "v = 0"]} | NO_SLIP),
    "steady Navier-Stokes": (
        SQUARE_DOMAIN + NAVIER_STOKES.replace("u_t +", "").replace("v_t +", ""),
        NO_SLIP,
    ),
    "mixed form": (
        SQUARE_DOMAIN + "fields: [u, a, b]\nequations: [a = u_x, b = u_y, a_x + b_y = 1]",
        {"x = 0": "a = 0", "boundary": "u = 0"},
    ),
    "Cahn-Hilliard": (
        SPACE_TIME_DOMAIN + "fields: [c, m]\nequations: [c_t = m_xx, m = c^3 - c - c_xx]",
        {"boundary": ["c_n = 0", "m_n = 0"], "t = 0": "c = x"},
    ),
    "plate": (
        SQUARE_DOMAIN + "equations: laplace(laplace(u)) = 1",
        {"boundary": ["u = 0", "u_n = 0"]},
    ),
    "oscillators": (
        "domain: {t: [0, 1]}\nfields: [a, b, c]\nequations: [a_tt = b - a, b_t = c, c = a*b]",
        {"t = 0": ["a = 1", "b = 0"], "t = 1": "a = 0"},
    ),
    "disc": (
        "domain: {r: [0, 1], phi: [0, 2*pi]}\nperiodic: phi\n"
        "equations: u_rr + u_r/r + diff(u, phi, 2)/r^2 = 0",
        {"r = 1": "u = sin(phi)"},
    ),
    "ball": (
        INTERVAL_DOMAIN + "equations: diff(x^2*u_x, x) = x^2",
        {"x = 0": "u_x = 0", "x = 1": "u = 0"},
    ),
    "option": (
        SPACE_TIME_DOMAIN + "equations: u_t + x^2*u_xx + x*u_x = u",
        {"x = 1": "u = 0", "t = 1": "u = 0"},
    ),
    "inflow": (
        SPACE_TIME_DOMAIN + "equations: u_t + u_x = 0",
        {"t = 0": "u = 0", "x = 0": "u = t"},
    ),
    "outflow": (SPACE_TIME_DOMAIN + "equations: u_t + (x - 0.5)*u_x = 0", {"t = 0": "u = x"}),
    "shallow water": (
        SQUARE_TIME_DOMAIN
        + "fields: [h, u, v]\nequations:\n  - h_t + diff(h*u, x) + diff(h*v, y) = 0\n"
        "  - u_t + u*u_x + v*u_y + h_x = 0\n  - v_t + u*v_x + v*v_y + h_y = 0",
        {"t = 0": ["h = 1 + x", "u = 0", "v = 0"], "x = 0 or x = 1": "u = 0", "boundary": "v = 0"},
    ),
    "tank": (
        SPACE_TIME_DOMAIN + "fields: {u: [x, t], w: [t]}\nequations: u_t = u_xx",
        {"x = 0": "u = 0", "x = 1": ["u = w", "w_t = -u_x"], "t = 0": ["u = x", "w = 1"]},
    ),
    "hole": (
        SQUARE_DOMAIN + "equations: laplace(u) = 1\ncut: {a: (x - 0.5)^2 + (y - 0.5)^2 < 0.04}",
        {"x = 0 or x = 1 or y = 0 or y = 1": "u = 0", "a": "u = 0"},
    ),
    "round": (
        SQUARE_DOMAIN + "equations: laplace(u) = 1\ncut: {a: (x - 0.5)^2 + (y - 0.5)^2 > 0.25}",
        {"boundary": "u = 0"},
    ),
    "parts": (
        SQUARE_DOMAIN + "equations: laplace(u) = 1",
        {"x = 0 or x = 1 or y = 1 or y = 0 and x < 0.5": "u = 0", "y = 0 and x > 0.5": "u_n = 0"},
    ),
}


@pytest.mark.parametrize("name", WELL_POSED)
def test_well_posed_system_needs_its_last_condition(name):
    text, conditions = WELL_POSED[name]
    assert not check_problem_from_yaml(text, conditions=conditions).warnings
    assert not find_coefficient_fields(build_problem_from_yaml(text, conditions=conditions))
    incomplete = build_problem_from_yaml(text, conditions=dict(list(conditions.items())[:-1]))
    if name == "ball":
        assert list(find_unconstrained_gauge_fields(incomplete)) == [0]
    else:
        assert is_underdetermined(incomplete)


def test_pressure_is_gauge_field_without_point_condition():
    text, _ = WELL_POSED["steady Navier-Stokes"]
    assert find_gauge_fields(build_problem_from_yaml(text, conditions=NO_SLIP)) == (2,)
    pinned = NO_SLIP | {"x = 0 and y = 0": "p = 0"}
    assert find_gauge_fields(build_problem_from_yaml(text, conditions=pinned)) == ()


@pytest.mark.parametrize(
    ("text", "conditions", "gauge_fields", "warning_count"),
    [
        (
            INTERVAL_DOMAIN + "fields: [u, p]\nequations: [u_x = 2*x, p_x = u_xx]",
            {"x = 0": "u = 0"},
            "p",
            0,
        ),
        (INTERVAL_DOMAIN + "fields: [u, p]\nequations: [u_x = u, p_x = u_xx]", {}, "p", 1),
        (INTERVAL_DOMAIN + "equations: u_xx = 1", {"x = 0": "u_x = 0"}, "u", 0),
        (INTERVAL_DOMAIN + "equations: u_xx = 1", {}, "u", 1),
        ("domain: {t: [0, 1]}\nequations: u_t = cos(t)", {}, "u", 0),
        # The second condition on u_x is redundant for u, and does not constrain v.
        (
            INTERVAL_DOMAIN + "fields: [u, v]\nequations: [u_xx = 0, v_x = v]",
            {"boundary": "u_x = 1"},
            "",
            1,
        ),
        # Any function of y can be added.
        (SQUARE_DOMAIN + "equations: u_x = y", {}, "", 1),
    ],
)
def test_check_distinguishes_gauge_freedom_from_missing_condition(
    text, conditions, gauge_fields, warning_count
):
    warnings = check_problem_from_yaml(text, conditions=conditions).warnings
    gauge_warnings = [
        warning.split(",")[0] for warning in warnings if "any constant can be added" in warning
    ]
    assert gauge_warnings == [f"no condition gives a value of {name}" for name in gauge_fields]
    assert sum("too few conditions" in warning for warning in warnings) == warning_count
    problem = build_problem_from_yaml(text, conditions=conditions)
    assert is_underdetermined(problem) == bool(warning_count)


@pytest.mark.parametrize(
    ("text", "expected_field"),
    [
        (INTERVAL_DOMAIN + "fields: [k, u]\nequations: diff(k*u_x, x) = 1", "k"),
        (INTERVAL_DOMAIN + "fields: [f, u]\nequations: u_x = f", "f"),
        (SPACE_TIME_DOMAIN + "fields: {a: [x], u: [x, t]}\nequations: u_t = diff(a, x, 3)", "a"),
        (
            SPACE_TIME_DOMAIN
            + "fields: {q: [t], u: [x, t]}\nequations: u_t = u_xx\nconditions: {x = 0: u_n = q}",
            "q",
        ),
        ("domain: {t: [0, 1]}\nfields: [b, S, I]\nequations: [S_t = -b*S*I, I_t = b*S*I - I]", "b"),
        (
            SQUARE_TIME_DOMAIN
            + NAVIER_STOKES.replace("[u", "[m, u").replace("laplace(u)", "div(m*grad(u))"),
            "m",
        ),
    ],
)
def test_field_without_equation_is_coefficient_field(text, expected_field):
    problem = build_problem_from_yaml(text)
    assert [problem.fields[field] for field in find_coefficient_fields(problem)] == [expected_field]
    assert any(
        f"only data can fix {expected_field}" in warning
        for warning in check_problem_from_yaml(text).warnings
    )


PINNACLE = yaml.load(
    (Path(__file__).parents[2] / "samples/pinnacle.yaml").read_text(), yaml.BaseLoader
)


def test_pinnacle_sample_has_all_problems():
    assert len(PINNACLE) == 22


@pytest.mark.parametrize("name", PINNACLE)
def test_pinnacle_problem_passes_check(name):
    values = dict(PINNACLE[name])
    if "inputs" in values:
        ranges = (np.linspace(*map(float, values["domain"][axis]), 5) for axis in "xy")
        x, y = (axis.ravel() for axis in np.meshgrid(*ranges))
        samples = 2 + np.cos(np.pi * x / 2) * np.cos(np.pi * y / 2)
        values["inputs"] = {key: {"x": x, "y": y, key: samples} for key in values["inputs"]}
    result = check_problem_from_yaml("{}", **values)
    assert not [warning for warning in result.warnings if "too few" in warning]
    assert ("solution" in values) == any("satisfies" in line for line in result.summary)
