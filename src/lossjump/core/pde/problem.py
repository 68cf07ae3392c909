"""The parsed form of a problem: its axes, fields, equations and conditions."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import combinations_with_replacement, compress
from typing import NamedTuple

import numpy as np
import sympy

from lossjump.core.pde.cole_hopf import evaluate_cole_hopf
from lossjump.core.pde.functions import make_symbol
from lossjump.core.pde.region import EDGE_TOLERANCE, ConditionRegion, ExcludedRegion, Region

MAX_ORDER = 4

# The sorted axis indices of a partial derivative: on the axes (x, t), (0, 0, 1) is d^3/(dx^2 dt).
type MultiIndex = tuple[int, ...]


class Derivative(NamedTuple):
    """A partial derivative of the field with index `field`. With no axes, it is the field."""

    field: int
    multi_index: MultiIndex


def _format_derivative(axes: tuple[str, ...], field_name: str, multi_index: MultiIndex) -> str:
    separator = "" if all(len(axis) == 1 for axis in axes) else ","
    suffix = separator.join(axes[axis] for axis in multi_index)
    return f"{field_name}_{suffix}" if multi_index else field_name


@cache
def _enumerate_derivatives(
    axes: tuple[str, ...], fields: tuple[str, ...]
) -> dict[sympy.Symbol, Derivative]:
    return {
        make_symbol(_format_derivative(axes, name, multi_index)): Derivative(field, multi_index)
        for field, name in enumerate(fields)
        for order in range(MAX_ORDER + 1)
        for multi_index in combinations_with_replacement(range(len(axes)), order)
    }


class Experiment(NamedTuple):
    """One of the experiments that are merged into a PDE.

    Attributes:
        name: Its key in the problem file.
        problem: This experiment alone, with the names that the user wrote.
        names: For each of these names, the name in the merged PDE, such as {"A": "A_low"}.
    """

    name: str
    problem: "PDE"
    names: dict[str, str]


@dataclass(frozen=True)
class PDE:
    """A system of differential equations on a region, with its conditions.

    Methods identify an axis or a field by its index in `axes` or `fields`.

    Attributes:
        axes: The names of the independent variables. Time is "t".
        low: The lower end of the bounding box along each axis.
        high: The upper end.
        fields: The names of the unknown functions.
        unknowns: The initial guess of each fitted constant, by name.
        equations: Expressions that are zero in the interior.
        condition_regions: The initial, boundary and point conditions.
        periodic: The indices of the periodic axes.
        solution: The exact solution of each field, if it is known in closed form.
        cole_hopf_viscosity: Set if the exact solution is that of `evaluate_cole_hopf`.
        bounds: The lower and upper bound of each fitted constant, or () if there are none.
        field_axes: The axes of each field, or () if every field depends on all of them.
        interface_level_sets: Functions of the axes. A field may have a kink where one is zero.
        interfaces: The jump conditions on each of those surfaces, and between the ends of each
            periodic axis on which one of the level sets depends.
        constants: The name and value of each constant. A fitted one's value is its symbol.
        excluded_regions: The parts of the bounding box that are outside the region.
        metric: The length in user units of a unit step along each axis, or () for all ones.
        experiments: The experiments whose copies of the fields this PDE holds, if any.
        definitions: The name and expression of each scalar definition that needs no normal.
        observed_definitions: The definitions that the data observe. Each is also one of `fields`,
            and one of `equations` sets it equal to its expression.
    """

    axes: tuple[str, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    fields: tuple[str, ...]
    unknowns: dict[str, float]
    equations: tuple[sympy.Expr, ...] = ()
    condition_regions: tuple[ConditionRegion, ...] = ()
    periodic: tuple[int, ...] = ()
    solution: tuple[sympy.Expr, ...] | None = None
    cole_hopf_viscosity: float | None = None
    bounds: tuple[tuple[float, float], ...] = ()
    field_axes: tuple[tuple[int, ...], ...] = ()
    interface_level_sets: tuple[sympy.Expr, ...] = ()
    interfaces: tuple[ConditionRegion, ...] = ()
    constants: tuple[tuple[str, sympy.Expr], ...] = ()
    excluded_regions: tuple[ExcludedRegion, ...] = ()
    metric: tuple[float, ...] = ()
    experiments: tuple[Experiment, ...] = ()
    definitions: tuple[tuple[str, sympy.Expr], ...] = ()
    observed_definitions: tuple[str, ...] = ()

    @cached_property
    def region(self) -> Region:
        """The bounding box minus the excluded regions."""
        metric = self.metric or (1.0,) * len(self.axes)
        return Region(self.axes, self.low, self.high, self.excluded_regions, metric)

    @cached_property
    def declared(self) -> "PDE":
        """This PDE without the fields and equations of its `observed_definitions`."""
        if not self.observed_definitions:
            return self
        is_declared = [name not in self.observed_definitions for name in self.fields]
        symbols = list(map(make_symbol, self.observed_definitions))
        return replace(
            self,
            fields=tuple(compress(self.fields, is_declared)),
            equations=tuple(each for each in self.equations if not each.has(*symbols)),
            field_axes=tuple(compress(self.field_axes, is_declared)),
            solution=self.solution and tuple(compress(self.solution, is_declared)),
            observed_definitions=(),
        )

    @property
    def domain(self) -> dict[str, tuple[float, float]]:
        """The range (low, high) of each axis, by name."""
        return dict(zip(self.axes, zip(self.low, self.high, strict=True), strict=True))

    @property
    def derivatives(self) -> dict[sympy.Symbol, Derivative]:
        """All derivatives of all fields, of orders 0 to `MAX_ORDER`, by symbol."""
        return _enumerate_derivatives(self.axes, self.fields)

    def get_symbol(self, field: int, multi_index: MultiIndex = ()) -> sympy.Symbol:
        """Return the symbol, such as u_xx, of the derivative of `field` along `multi_index`."""
        return make_symbol(_format_derivative(self.axes, self.fields[field], multi_index))

    def find_derivatives(self, *expressions: sympy.Expr) -> dict[sympy.Symbol, Derivative]:
        """Return the fields and derivatives in `expressions`, sorted by field and then order."""
        symbols = set().union(*(expression.free_symbols for expression in expressions))
        items = [
            (symbol, self.derivatives[symbol]) for symbol in symbols if symbol in self.derivatives
        ]
        return dict(
            sorted(items, key=lambda item: (item[1].field, len(item[1].multi_index), item[1]))
        )

    def find_fields(self, *expressions: sympy.Expr) -> set[int]:
        """Return the fields that occur in `expressions`, differentiated or not."""
        return {field for field, _ in self.find_derivatives(*expressions).values()}

    def get_field_axes(self, field: int) -> tuple[int, ...]:
        """Return the axes on which `field` depends."""
        return self.field_axes[field] if self.field_axes else tuple(range(len(self.axes)))

    @property
    def conditions(self) -> tuple[sympy.Expr, ...]:
        """The conditions of all `condition_regions`, without those of the interfaces."""
        return tuple(
            condition
            for condition_region in self.condition_regions
            for condition in condition_region.conditions
        )

    def is_initial(self, condition_region: ConditionRegion) -> bool:
        """Return whether `condition_region` lies on a face of constant time."""
        return condition_region.face is not None and self.axes[condition_region.face[0]] == "t"

    def get_derivative_order(self, field: int, axis: int) -> int:
        """Return the highest order to which the equations differentiate `field` along `axis`."""
        derivatives = self.find_derivatives(*self.declared.equations).values()
        return max(
            (multi_index.count(axis) for other, multi_index in derivatives if other == field),
            default=0,
        )

    def get_periodic_symbols(self, axis: int) -> list[sympy.Symbol]:
        """Return the fields and derivatives that are equal at both ends of the periodic `axis`."""
        return [
            self.get_symbol(field, (axis,) * order)
            for field in range(len(self.fields))
            if axis in self.get_field_axes(field)
            for order in range(max(1, self.get_derivative_order(field, axis)))
        ]

    @property
    def has_solution(self) -> bool:
        """Whether `evaluate_solution` is available."""
        return self.solution is not None or self.cole_hopf_viscosity is not None

    def split_coordinates(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """Return the columns of `points`, (point_count, axis_count), by axis name."""
        return dict(zip(self.axes, points.T, strict=True))

    def evaluate_solution(self, points: np.ndarray) -> np.ndarray:
        """Return the exact solution at `points`, as (point_count, field_count)."""
        if self.cole_hopf_viscosity is not None:
            return evaluate_cole_hopf(points[:, 0], points[:, 1], self.cole_hopf_viscosity)[:, None]
        assert self.solution is not None
        return np.stack([self.region.evaluate_at(field, points) for field in self.solution], axis=1)

    def sample_interior(self, point_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return uniform points from `rng` strictly inside the region, (point_count, axes)."""
        return self.region.sample_points(ConditionRegion(), point_count, rng).points

    def contains(self, points: np.ndarray, tolerance: float = EDGE_TOLERANCE) -> np.ndarray:
        """Return which `points` are in the region, up to `tolerance` times each axis's length."""
        return self.region.contains(points, tolerance)
