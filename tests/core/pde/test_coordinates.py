"""The keys `coordinates` and `parameters`, and the axes that operators and `boundary` span."""

import math

import numpy as np
import pytest
import sympy
from sympy.vector import CoordSys3D, divergence, gradient

from lossjump.core.pde.formula import evaluate_expression
from lossjump.core.pde.structure import is_underdetermined
from lossjump.errors import InputError
from problem_builders import build_problem_from_yaml, check_problem_from_yaml

CYLINDER = "domain: {r: [0, 1], theta: [0, 2*pi], z: [0, 1]}\ncoordinates: cylindrical\n"
BALL = "domain: {r: [0, 1], theta: [0, pi], phi: [0, 2*pi]}\ncoordinates: spherical\n"
PARAMETRIC = "domain: {x: [0, 1], nu: [0.1, 1], t: [0, 1]}\n"


def get_faces(problem):
    """Return the (axis name, side) of each face of `problem` that has a condition."""
    faces = (region.face for region in problem.condition_regions)
    return {(problem.axes[axis], side) for axis, side in faces}


@pytest.mark.parametrize(
    ("kind", "axes"),
    [
        ("cylindrical", ("r", "theta", "z")),
        ("cylindrical", ("rho", "phi", "x")),
        ("cylindrical", ("r", None, "z")),
        ("cylindrical", ("r", None, None)),
        ("spherical", ("r", "theta", "phi")),
        ("spherical", ("r", "theta", None)),
        ("spherical", ("r", None, None)),
    ],
)
def test_operators_match_sympy_vector(kind, axes):
    system = CoordSys3D("S", transformation=kind)
    scalars = {
        name: scalar for name, scalar in zip(axes, system.base_scalars(), strict=True) if name
    }
    texts = {
        "f": "*".join(f"sin({index + 1}*{name})" for index, name in enumerate(scalars)),
        "k": "+".join(f"{name}**2" for name in scalars),
    }
    f, k = (sympy.sympify(text, scalars) for text in texts.values())
    expected = divergence(k * gradient(f) - gradient(k)) + 3 * divergence(gradient(f))
    problem = build_problem_from_yaml(
        "equations: u = div(k*grad(f) - grad(k)) + 3*laplace(f)",
        domain={name: [0.5, 2] for name in reversed(scalars)},
        coordinates=kind,
        definitions=texts,
    )
    for point in problem.sample_interior(2, np.random.default_rng(0)):
        scope = dict(zip(problem.axes, point, strict=True))
        actual = -evaluate_expression(problem.equations[0], scope | {"u": 0}, 1)[0]
        values = {scalars[name]: value for name, value in scope.items()}
        assert actual == pytest.approx(float(expected.xreplace(values)), rel=1e-11)


def test_cylindrical_laplace_has_logarithmic_solution():
    text = (
        "domain: {r: [1, 2]}\nequations: laplace(u) = 0\nconditions: {r = 1: u = 1, r = 2: u = 0}"
    )
    assert not check_problem_from_yaml(
        text, coordinates="cylindrical", solution="1 - log(r)/log(2)"
    ).warnings
    assert not check_problem_from_yaml(text, coordinates="spherical", solution="2/r - 1").warnings
    assert not check_problem_from_yaml(text, coordinates="cartesian", solution="2 - r").warnings
    with pytest.raises(InputError, match="does not satisfy"):
        check_problem_from_yaml(text, coordinates="cylindrical", solution="2 - r")


@pytest.mark.parametrize(
    ("text", "periodic", "solution", "faces"),
    [
        (CYLINDER, "theta", "r^2*cos(2*theta)*z", {("r", 1), ("z", 0), ("z", 1)}),
        (BALL, "phi", "r^2*sin(theta)*cos(theta)*cos(phi)", {("r", 1)}),
    ],
)
def test_boundary_excludes_axis_and_poles(text, periodic, solution, faces):
    text += f"equations: laplace(u) = 0\nconditions: {{boundary: u = {solution}}}"
    assert get_faces(build_problem_from_yaml(text, periodic=periodic)) == faces
    result = check_problem_from_yaml(text, periodic=periodic, solution=solution)
    assert not result.warnings
    assert any(line.endswith("azimuth, periodic") for line in result.summary)


def test_normal_derivative_uses_scale_factors():
    # u = y on a sector without the half plane x + y > 2, whose normal is (1, 1)/sqrt(2).
    text = """
    domain: {r: [1, 2], theta: [0, pi/2]}
    coordinates: cylindrical
    cut: {chord: r*cos(theta) + r*sin(theta) > 2}
    equations: laplace(u) = 0
    conditions: {theta = 0: u_n = -1, chord: u_n = 1/sqrt(2), boundary: u = r*sin(theta)}
    solution: r*sin(theta)
    """
    assert (
        "solution: satisfies every equation and condition" in check_problem_from_yaml(text).summary
    )


def test_interface_requires_continuous_radial_flux():
    text = """
    domain: {r: [1, 4]}
    coordinates: cylindrical
    equations: div(where(r < 2, 1, 5)*grad(u)) = 0
    conditions: {r = 1: u = 0, r = 4: u_n = 1/20}
    """
    assert not check_problem_from_yaml(
        text, solution="where(r < 2, log(r), log(2) + log(r/2)/5)"
    ).warnings
    with pytest.raises(InputError, match="flux differs"):
        check_problem_from_yaml(text, solution="log(r)/5")


def test_parameters_are_excluded_from_operators_and_boundary():
    text = PARAMETRIC + (
        "parameters: [nu]\nequations: u_t = nu*laplace(u)/2 + div(nu*grad(u))/2\n"
        "conditions: {t = 0: u = sin(pi*x), boundary: u = 0}\nsolution: sin(pi*x)*exp(-nu*pi^2*t)"
    )
    assert get_faces(build_problem_from_yaml(text)) == {("x", 0), ("x", 1), ("t", 0)}
    result = check_problem_from_yaml(text)
    assert not result.warnings
    assert "nu in [0.1, 1], a parameter" in result.summary


def test_parameters_are_excluded_from_normal():
    text = """
    domain: {x: [-1, 1], y: [-1, 1], a: [0.2, 0.5]}
    cut: {hole: x^2 + y^2 < a^2}
    equations: u_xx + u_yy = 0
    definitions: {g: a*log(x^2 + y^2)/2}
    conditions: {hole: u_n = -1, x = -1 or x = 1 or y = -1 or y = 1: u = g}
    solution: g
    """
    assert not check_problem_from_yaml(text, parameters="a").warnings
    with pytest.raises(InputError, match=r"parameters: \[a\]"):
        build_problem_from_yaml(text)


@pytest.mark.parametrize(
    ("axes", "equation", "keys", "message"),
    [
        ("r", "laplace(u) = 0", {}, "coordinates: cylindrical"),
        ("R t", "u_t = div(grad(u))", {}, "coordinates: cylindrical"),
        ("theta phi", "laplace(u) = 0", {}, "coordinates: cylindrical"),
        ("x nu t", "u_t = nu*laplace(u)", {}, r"parameters: \[nu\]"),
        ("x nu t", "u_t = nu*u_xx", {}, r"`boundary`.*parameters: \[nu\]"),
        ("x tau", "u_tau = u_xx", {}, r"`boundary`.*parameters: \[tau\]"),
        ("x time", "u_time = laplace(u)", {}, "Rename it to t"),
        ("x Time", "u_Time = laplace(u)", {"coordinates": "cartesian"}, "Rename it to t"),
        ("x time", "diff(u, time, 2) = u_xx", {}, "`boundary`.*Rename it to t"),
        ("r nu", "laplace(u) = nu", {"coordinates": "cylindrical"}, r"parameters: \[nu\]"),
        ("x y", "laplace(u) = 0", {"coordinates": "cylindrical"}, "Rename the axis y"),
        ("r phi", "laplace(u) = 0", {"coordinates": "spherical"}, "r and theta"),
        ("x", "laplace(u) = 0", {"coordinates": "polar"}, "cylindrical"),
        ("x t", "u_t = u_xx", {"parameters": "t"}, "other than t"),
        ("nu t", "u_t = laplace(u)", {"parameters": "nu"}, "needs an axis"),
    ],
)
def test_ambiguous_axes_are_rejected(axes, equation, keys, message):
    domain = {axis: [1, 2] for axis in axes.split()}
    with pytest.raises(InputError, match=message):
        build_problem_from_yaml(
            "conditions: {boundary: u = 0}", domain=domain, equations=equation, **keys
        )


@pytest.mark.parametrize(
    ("kind", "ranges", "message"),
    [
        ("cylindrical", {"r": [-1, 1]}, "no negative"),
        ("cylindrical", {"theta": [0, 90]}, "expected radians"),
        ("cylindrical", {"theta": [0, 2 * math.pi]}, r"periodic: \[theta\]"),
        ("spherical", {"theta": [-1, 1]}, "from the pole"),
    ],
)
def test_invalid_coordinate_ranges_are_rejected(kind, ranges, message):
    text = "equations: laplace(u) = 1\nconditions: {boundary: u = 0}"
    with pytest.raises(InputError, match=message):
        build_problem_from_yaml(text, domain={"r": [0, 1]} | ranges, coordinates=kind)


@pytest.mark.parametrize("axes", ["X Y", "x1 x2", "q1 q2", "a b c", "depth"])
def test_unambiguous_axis_names_default_to_cartesian(axes):
    domain = {axis: [0, 1] for axis in axes.split()}
    problem = build_problem_from_yaml(
        "equations: laplace(u) = 1\nconditions: {boundary: u = 0}", domain=domain
    )
    orders = [problem.get_derivative_order(0, axis) for axis in range(len(domain))]
    assert orders == [2] * len(domain)
    assert not is_underdetermined(problem)
