"""Orthogonal coordinate systems: which axes are space, and their scale factors."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Literal, NamedTuple

import sympy

from lossjump.core.pde.functions import Diff, make_power, make_symbol, sin
from lossjump.errors import InputError

type CoordinateKind = Literal["cartesian", "cylindrical", "spherical"]
type Domain = Mapping[str, tuple[float, float]]

ANGLE_TOLERANCE = 1e-4  # radians: accepts 3.1416 for pi
_MIN_LETTER_SEQUENCE = 3  # axes a, b, c enumerate dimensions; a and b alone may be parameters

_RADIUS = "r|rho|radius|\N{GREEK SMALL LETTER RHO}"
_THETA = "theta|\N{GREEK SMALL LETTER THETA}|\N{GREEK THETA SYMBOL}"
_PHI = "phi|\N{GREEK SMALL LETTER PHI}|\N{GREEK PHI SYMBOL}"
# For each system: the role of an axis -> the names that it may have, in any case.
_ROLE_PATTERNS = {
    "cylindrical": {"radius": _RADIUS, "azimuth": f"{_THETA}|{_PHI}", "height": "x|y|z"},
    "spherical": {"radius": _RADIUS, "polar angle": _THETA, "azimuth": _PHI},
}
_EXPECTED_AXES = {
    "cylindrical": "r, and optionally one angle (theta or phi) and one height (z, x or y)",
    "spherical": "r, r and theta, or r, theta and phi, with theta measured from the pole",
}
_CARTESIAN_NAME = re.compile(r"[xyz](_?\d+)?", re.IGNORECASE)
_CURVILINEAR_NAME = re.compile(rf"(r|{_RADIUS}|{_THETA}|{_PHI}|angle|lat|lon).*", re.IGNORECASE)
_TIME_NAME = re.compile(r"time(_.*)?", re.IGNORECASE)


class SpaceAxis(NamedTuple):
    """A space axis q, along which a step dq has the length `scale_factor` * dq."""

    symbol: sympy.Symbol
    role: str = ""  # a key of _ROLE_PATTERNS[kind]; empty for a Cartesian axis
    scale_factor: sympy.Expr = sympy.S.One
    volume_factor: sympy.Expr = sympy.S.One  # the factor of the volume element that depends on q


@dataclass(frozen=True)
class CoordinateSystem:
    """The space `axes` of a problem. `kind` is None if the problem does not declare one."""

    kind: CoordinateKind | None = None
    axes: tuple[SpaceAxis, ...] = ()

    def get_axis(self, name: str) -> SpaceAxis | None:
        """Return the space axis called `name`, or None for t and for a parameter."""
        return next((axis for axis in self.axes if axis.symbol.name == name), None)

    def compute_gradient(self, scalar: sympy.Expr) -> list[sympy.Expr]:
        """Return the components of the gradient of `scalar` in the local orthonormal basis."""
        return [Diff(scalar, axis.symbol) / axis.scale_factor for axis in self.axes]

    def compute_divergence(self, vector: Sequence[sympy.Expr]) -> sympy.Expr:
        """Return the divergence of `vector`, given in the local orthonormal basis."""
        return sympy.Add(
            *(
                Diff(axis.volume_factor * component, axis.symbol)
                / (axis.volume_factor * axis.scale_factor)
                for component, axis in zip(vector, self.axes, strict=True)
            )
        )

    def compute_normal_weights(self, gradient: Mapping[str, sympy.Expr]) -> dict[str, sympy.Expr]:
        """Return the weights w, by axis name, with u_n = sum of w[q] * du/dq.

        `gradient` maps axis names to the partial derivatives, up to a common positive factor, of
        a function that is constant on the surface and increases outward.
        """
        scale_factors = {axis.symbol.name: axis.scale_factor for axis in self.axes}
        components = {name: gradient[name] / scale_factors[name] for name in gradient}
        inverse_norm = make_power(sympy.Add(*(part**2 for part in components.values())), -0.5)
        return {name: components[name] * inverse_norm / scale_factors[name] for name in gradient}

    def is_singular_face(self, name: str, position: float) -> bool:
        """Return whether the face `name` = `position` has no area: r = 0, or a pole."""
        axis = self.get_axis(name)
        if axis and axis.role == "polar angle":
            return position == 0 or abs(position - math.pi) <= ANGLE_TOLERANCE
        return bool(axis and axis.role == "radius" and position == 0)

    def check_operator(self, operator: str) -> None:
        """Raise InputError unless the axes that `operator` (laplace, grad, div) spans are known."""
        names = [axis.symbol.name for axis in self.axes]
        if not names:
            raise InputError(f"{operator} needs an axis other than t and the `parameters`")
        for name in names:
            _check_not_time(operator, name)
        if self.kind or _is_enumeration(names):
            return
        for name in names:
            if _CURVILINEAR_NAME.fullmatch(name) or (
                len(names) > 1 and not _CARTESIAN_NAME.fullmatch(name)
            ):
                raise InputError(
                    f"{operator} depends on what the axis {name} is. If it is space, add "
                    "`coordinates: cylindrical`, `spherical` or `cartesian`; if not, add "
                    f"`parameters: [{name}]`"
                )

    def check_space_axis(self, operator: str, name: str, order: int) -> None:
        """Raise InputError if `operator` (boundary, u_n) may not be meant to span the axis `name`.

        `order` is the highest order of the equations' derivatives along that axis.
        """
        _check_not_time(operator, name)
        names = [axis.symbol.name for axis in self.axes]
        is_declared = self.kind or _CARTESIAN_NAME.fullmatch(name) or _is_enumeration(names)
        if not is_declared and len(names) > 1 and order < 2:
            raise InputError(
                f"{operator} would take the axis {name} for space, but the equations have order "
                f"{order} in it. If it is not space, add `parameters: [{name}]`; if it is, add "
                "`coordinates: cartesian`, `cylindrical` or `spherical`"
            )

    def is_full_turn(self, name: str, extent: float) -> bool:
        """Return whether the axis `name` is an azimuth whose range `extent` is a full turn."""
        axis = self.get_axis(name)
        return bool(axis and axis.role == "azimuth" and extent >= 2 * math.pi - ANGLE_TOLERANCE)


def create_coordinate_system(kind: CoordinateKind | None, domain: Domain) -> CoordinateSystem:
    """Return the system of the given `kind` on `domain`, which maps each space axis to its range.

    Raises:
        InputError: The axes' names or ranges do not suit `kind`.
    """
    if kind is None or kind == "cartesian":
        return CoordinateSystem(kind, tuple(SpaceAxis(make_symbol(name)) for name in domain))
    names = _assign_roles(kind, list(domain))
    for role, name in names.items():
        _check_range(role, name, *domain[name])
    one, radius = sympy.S.One, make_symbol(names["radius"])
    factors = {"radius": (one, radius), "azimuth": (radius, one), "height": (one, one)}
    if kind == "spherical":
        sine = sin(make_symbol(names["polar angle"])) if "polar angle" in names else one
        factors = {
            "radius": (one, radius**2),
            "polar angle": (radius, sine),
            "azimuth": (radius * sine, one),
        }
    return CoordinateSystem(
        kind,
        tuple(SpaceAxis(make_symbol(name), role, *factors[role]) for role, name in names.items()),
    )


def _assign_roles(kind: str, axis_names: Sequence[str]) -> dict[str, str]:
    """Return the name of the axis that has each role, in the order of `axis_names`."""
    names: dict[str, str] = {}
    expected = f"expected the space axes {_EXPECTED_AXES[kind]}"
    for name in axis_names:
        _check_not_time("laplace", name)
        roles = [
            role
            for role, pattern in _ROLE_PATTERNS[kind].items()
            if re.fullmatch(pattern, name, re.IGNORECASE) and role not in names
        ]
        if not roles:
            raise InputError(
                f"{expected}. Rename the axis {name} or, if it is not space, add "
                f"`parameters: [{name}]`"
            )
        names[roles[0]] = name
    lacks_polar_angle = kind == "spherical" and "azimuth" in names and "polar angle" not in names
    if "radius" not in names or lacks_polar_angle:
        raise InputError(f"{expected}; the domain has {', '.join(axis_names) or 'none'}")
    return names


def _check_range(role: str, name: str, low: float, high: float) -> None:
    actual = f"the {role} {name} has the range [{low:.6g}, {high:.6g}]"
    if role == "radius" and low < 0:
        raise InputError(f"{actual}; expected no negative values")
    if role == "polar angle" and (low < 0 or high > math.pi + ANGLE_TOLERANCE):
        raise InputError(f"{actual}; expected radians from the pole, within [0, pi]")
    if role == "azimuth" and high - low > 2 * math.pi + ANGLE_TOLERANCE:
        raise InputError(f"{actual}; expected radians, and at most one turn of 2*pi")


def _check_not_time(operator: str, name: str) -> None:
    if _TIME_NAME.fullmatch(name):
        raise InputError(
            f"{operator} would take the axis {name} for space, since only t is time. Rename it to "
            f"t, or add `parameters: [{name}]`"
        )


def _is_enumeration(names: Sequence[str]) -> bool:
    """Return whether `names` only number the dimensions, as q1, q2 or a, b, c do."""
    stems = {re.sub(r"\d+$", "#", name) for name in names}
    if len(names) > 1 and len(stems) == 1:
        return not _CURVILINEAR_NAME.fullmatch(names[0])
    return len(names) >= _MIN_LETTER_SEQUENCE and sorted(names) == [*ascii_lowercase[: len(names)]]
