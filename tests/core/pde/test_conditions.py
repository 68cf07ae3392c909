"""Ill-posed problems, and the messages for missing conditions."""

import numpy as np
import pytest

from lossjump.core.pde.structure import (
    describe_data_requirement,
    find_instabilities,
    is_underdetermined,
)
from lossjump.core.pde.units import choose_units, nondimensionalize_problem
from lossjump.errors import InputError
from problem_builders import (
    INTERVAL_DOMAIN,
    SPACE_TIME_DOMAIN,
    SQUARE_DOMAIN,
    build_problem_from_yaml,
    check_problem_from_yaml,
    make_empty_observations,
)

SQUARE_TIME_DOMAIN = "domain: {x: [0, 1], y: [0, 1], t: [0, 1]}\n"
PERIODIC_DOMAIN = SPACE_TIME_DOMAIN + "periodic: x\n"
PERIODIC_SYSTEM = PERIODIC_DOMAIN + "fields: [u, v]\n"
INITIAL, FINAL = {"t = 0": "u = 2 + sin(2*pi*x)"}, {"t = 1": "u = 2 + sin(2*pi*x)"}
INITIAL_PAIR, FINAL_PAIR = {"t = 0": ["u = 1", "v = 0"]}, {"t = 1": ["u = 1", "v = 0"]}
NO_SLIP = {"boundary": ["u = 0", "v = 0"]}
STOKES = "fields: [u, v, p]\nequations: [p_x = laplace(u), p_y = laplace(v), u_x + v_y = 0]"
NAVIER_STOKES = """fields: [u, v, p]
equations:
  - u_t + u*u_x + v*u_y + p_x = 0.01*laplace(u)
  - v_t + u*v_x + v*v_y + p_y = 0.01*laplace(v)
  - u_x + v_y = 0
"""
SPECIES = [f"c{index}" for index in range(8)]
BACKWARD_HEAT = (
    SPACE_TIME_DOMAIN + "equations: u_t = 0.1*u_xx\nconditions: {t = 1: u = 0, boundary: u = 0}"
)

# The problem, its conditions, and the face toward which it amplifies perturbations.
ILL_POSED = {
    "backward heat": (PERIODIC_DOMAIN + "equations: u_t = 0.1*u_xx", FINAL, "t = 0"),
    "negative diffusivity": (
        PERIODIC_DOMAIN + "equations: u_t + 50*u_x = -1e-4*u_xx",
        INITIAL,
        "t = 1",
    ),
    "partly negative diffusivity": (
        PERIODIC_DOMAIN + "equations: u_t = (x - 0.3)*u_xx",
        INITIAL,
        "t = 1",
    ),
    "negative in one direction": (
        SQUARE_TIME_DOMAIN + "periodic: [x, y]\nequations: u_t = u_xx - 1e-3*u_yy",
        INITIAL,
        "t = 1",
    ),
    "SI units": (
        "domain: {x: [0, 1e-6], t: [0, 1e5]}\nequations: u_t = 1e-18*u_xx",
        {"t = 1e5": "u = 1e20", "boundary": "u = 0"},
        "t = 0",
    ),
    "fourth order": (PERIODIC_DOMAIN + "equations: u_t = u_xx + 1e-4*u_xxxx", INITIAL, "t = 1"),
    "dispersion": (PERIODIC_DOMAIN + "equations: u_t + u_xxx = -0.01*u_xx", INITIAL, "t = 1"),
    "backward Burgers": (PERIODIC_DOMAIN + "equations: u_t + u*u_x = 0.01*u_xx", FINAL, "t = 0"),
    "backward porous medium": (PERIODIC_DOMAIN + "equations: u_t = diff(u*u_x, x)", FINAL, "t = 0"),
    "cross-diffusion": (
        PERIODIC_SYSTEM + "equations: [u_t = u_xx + 2*v_xx, v_t = 2*u_xx + v_xx]",
        INITIAL_PAIR,
        "t = 1",
    ),
    "Cauchy-Riemann": (
        PERIODIC_SYSTEM + "equations: [u_t = v_x, v_t = -u_x]",
        INITIAL_PAIR,
        "t = 1",
    ),
    "backward Navier-Stokes": (SQUARE_TIME_DOMAIN + NAVIER_STOKES, FINAL_PAIR | NO_SLIP, "t = 0"),
    "Cauchy data for Laplace": (
        SQUARE_DOMAIN + "equations: laplace(u) = 0",
        {"y = 0": ["u = 0", "u_y = sin(pi*x)"], "x = 0 or x = 1": "u = 0"},
        "y = 1",
    ),
    "sideways heat": (
        SPACE_TIME_DOMAIN + "equations: u_t = u_xx",
        {"t = 0": "u = 0", "x = 1": ["u = t", "u_x = 0"]},
        "x = 0",
    ),
}
WELL_POSED = {
    "Black-Scholes": (
        "domain: {S: [0, 200], t: [0, 1]}\nequations: u_t + 0.02*S^2*u_SS + 0.05*(S*u_S - u) = 0",
        {"t = 1": "u = max(S - 100, 0)", "S = 200": "u_S = 1"},
    ),
    "adjoint heat": (PERIODIC_DOMAIN + "equations: -u_t = u_xx + 1", FINAL),
    "optimality system": (
        PERIODIC_SYSTEM + "equations: [u_t = u_xx - v, -v_t = v_xx + u]",
        INITIAL | {"t = 1": "v = 0"},
    ),
    "Kuramoto-Sivashinsky": (
        PERIODIC_DOMAIN + "equations: u_t + u*u_x + u_xx + 1e-6*u_xxxx = 0",
        INITIAL,
    ),
    "Cahn-Hilliard": (
        PERIODIC_SYSTEM + "equations: [u_t = v_xx, v = u^3 - u - 1e-6*u_xx]",
        INITIAL,
    ),
    "backward wave": (
        PERIODIC_DOMAIN + "equations: u_tt + u_t = u_xx",
        {"t = 1": ["u = 1", "u_t = 0"]},
    ),
    "beam": (PERIODIC_DOMAIN + "equations: u_tt = -u_xxxx", {"t = 0": ["u = 1", "u_t = 0"]}),
    "tapered beam": (
        SPACE_TIME_DOMAIN + "equations: u_tt + 900*u_t + diff((1 + 9*x)*u_xx, x, 2) = 0",
        {"t = 0": ["u = 1", "u_t = 0"], "boundary": ["u = 0", "u_n = 0"]},
    ),
    "radial Schroedinger": (
        "domain: {r: [0, 1], t: [0, 1]}\ncoordinates: spherical\nfields: [u, v]\n"
        "equations: [u_t = -laplace(v), v_t = laplace(u)]",
        INITIAL_PAIR | NO_SLIP,
    ),
    "variable dispersion": (
        PERIODIC_DOMAIN + "equations: u_t + diff((2 + sin(2*pi*x))*u, x, 3) = 0",
        INITIAL,
    ),
    "backward Schroedinger": (
        PERIODIC_SYSTEM
        + "equations: [u_t = -v_xx/2 - (u^2 + v^2)*v, v_t = u_xx/2 + (u^2 + v^2)*u]",
        FINAL_PAIR,
    ),
    "backward KdV": (PERIODIC_DOMAIN + "equations: u_t + u*u_x + u_xxx = 0", FINAL),
    "porous medium": (PERIODIC_DOMAIN + "equations: u_t = diff(u*u_x, x)", INITIAL),
    "porous medium from rest": (
        PERIODIC_DOMAIN + "equations: u_t = diff(u*u_x, x) + 1",
        {"t = 0": "u = 0"},
    ),
    "bounded growth": (PERIODIC_DOMAIN + "equations: u_t + u_x = 500*u", INITIAL),
    "pseudo-parabolic": (PERIODIC_DOMAIN + "equations: u_t - 1e-3*u_xxt = u_xx", FINAL),
    "backward ODE": ("domain: {t: [0, 1]}\nequations: u_t = -1000*u", {"t = 1": "u = 1"}),
    "initial value problem in x": (
        INTERVAL_DOMAIN + "equations: u_xx = 900*u",
        {"x = 0": ["u = 1", "u_x = 0"]},
    ),
    "Navier-Stokes": (SQUARE_TIME_DOMAIN + NAVIER_STOKES, INITIAL_PAIR | NO_SLIP),
    # Rounding splits the eightfold root -i k/3.
    "advected species": (
        PERIODIC_DOMAIN
        + f"fields: {SPECIES}\nequations: {[f'{c}_t + {c}_x/3 = c0' for c in SPECIES]}",
        {"t = 0": [f"{c} = 1" for c in SPECIES]},
    ),
    "supersonic inflow": (
        SPACE_TIME_DOMAIN
        + "fields: [h, u]\nequations: ['h_t + diff(h*u, x) = 0', u_t + u*u_x + h_x = 0]",
        {"t = 0 or x = 0": ["h = 1", "u = 3"]},
    ),
}


def rescale_problem(problem):
    """Return `problem` in the scaled units that are chosen without data."""
    units = choose_units("scaled", problem, make_empty_observations(problem))
    return nondimensionalize_problem(problem, units)


@pytest.mark.parametrize("name", ILL_POSED)
def test_check_rejects_ill_posed_problem(name):
    text, conditions, face = ILL_POSED[name]
    with pytest.raises(InputError, match=f"ill-posed: from .* toward {face} "):
        check_problem_from_yaml(text, conditions=conditions)
    problem = build_problem_from_yaml(text, conditions=conditions)
    assert "ill-posed" in describe_data_requirement(problem)
    assert is_underdetermined(rescale_problem(problem))


@pytest.mark.parametrize("name", WELL_POSED)
def test_well_posed_problem_has_no_instability(name):
    text, conditions = WELL_POSED[name]
    problem = build_problem_from_yaml(text, conditions=conditions)
    assert describe_data_requirement(problem) is None
    assert not find_instabilities(rescale_problem(problem))


def test_data_stabilize_only_near_amplified_face():
    x, t = np.random.default_rng(0).uniform(size=(2, 100))
    assert not check_problem_from_yaml(BACKWARD_HEAT, data={"x": x, "t": t, "u": 0 * x}).warnings
    with pytest.raises(InputError, match=r"ill-posed.*data near t = 0"):
        check_problem_from_yaml(BACKWARD_HEAT, data={"x": x, "t": 0.1 + 0.9 * t, "u": 0 * x})


@pytest.mark.parametrize(
    ("text", "conditions", "face", "suggestion"),
    [
        (SQUARE_DOMAIN + STOKES, {"x = 1": ["p = 0"]} | NO_SLIP, "x = 1", "v_n = 0"),
        (SQUARE_DOMAIN + STOKES, {"y = 0": ["p = 0"]} | NO_SLIP, "y = 0", "u_n = 0"),
        (
            SQUARE_TIME_DOMAIN + NAVIER_STOKES,
            INITIAL_PAIR | {"x = 1": ["p = 0"]} | NO_SLIP,
            "x = 1",
            "v_n = 0",
        ),
        (PERIODIC_DOMAIN + "equations: u_t = u_xx", {}, "t = 0", "u = 0"),
        (PERIODIC_DOMAIN + "equations: u_t = -u_xx", {}, "t = 1", "u = 0"),
        (PERIODIC_DOMAIN + "equations: u_tt = u_xx", {"t = 0": ["u = 1"]}, "t = 0", "u_t = 0"),
        (
            PERIODIC_SYSTEM + "equations: [u_t = u_xx, v_t = v_xx + u]",
            {"t = 0": ["u = 1"]},
            "t = 0",
            "v = 0",
        ),
        (
            SPACE_TIME_DOMAIN + "equations: u_t = u_xx",
            INITIAL | {"x = 1": "u = 0"},
            "x = 0",
            "u = 0",
        ),
        (SPACE_TIME_DOMAIN + "equations: u_t = u_x", INITIAL, "x = 1", "u = 0"),
        (SPACE_TIME_DOMAIN + "equations: u_t = -u_x", INITIAL, "x = 0", "u = 0"),
        (
            INTERVAL_DOMAIN + "equations: u_xxxx = 1",
            {"x = 0": ["u = 0", "u_x = 0"], "x = 1": ["u = 0"]},
            "x = 1",
            "u_x = 0",
        ),
        (
            "domain: {x: [0, 1], time: [0, 1]}\nequations: u_time = u_xx",
            {"x = 0 or x = 1": "u = 0"},
            "time = 0",
            "u = 0",
        ),
    ],
)
def test_suggested_condition_completes_problem(text, conditions, face, suggestion):
    message = describe_data_requirement(build_problem_from_yaml(text, conditions=conditions))
    assert message.endswith(
        f"; {face} lacks a condition on {suggestion[0]}, such as '{suggestion}'"
    )
    assert "data" not in message
    completed = conditions | {face: [*conditions.get(face, []), suggestion]}
    assert describe_data_requirement(build_problem_from_yaml(text, conditions=completed)) is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "cut: {hole: (x - 0.5)^2 + (y - 0.5)^2 < 0.04}\n"
            "conditions: {x = 0 or x = 1 or y = 0 or y = 1: u = 0}",
            "the edge of hole lacks a condition on u",
        ),
        (
            "conditions: {x = 0 or x = 1 or y = 0 or y = 1 and x < 0.5: u = 0}",
            "part of y = 1 lacks a condition on u",
        ),
        ("constants: {k: {fit: 1}}\nconditions: {boundary: u = k}", "only data can determine k"),
    ],
)
def test_data_requirement_names_cause(text, expected):
    problem = build_problem_from_yaml(SQUARE_DOMAIN + "equations: laplace(u) = 1\n" + text)
    assert expected in describe_data_requirement(problem)
