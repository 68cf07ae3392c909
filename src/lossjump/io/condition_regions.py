"""Parses `conditions` into regions: faces, subsets of faces, points, cuts' edges and `boundary`.

Each key of `conditions` is a *label*, such as `x = 0 and y < 1`, and its values are equations.
"""

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import sympy

from lossjump.core.pde.coordinates import CoordinateSystem
from lossjump.core.pde.expressions import ExpressionParser
from lossjump.core.pde.functions import (
    DISCONTINUOUS_FUNCTIONS,
    Diff,
    least,
    make_symbol,
    most,
    to_precise_float,
)
from lossjump.core.pde.interfaces import find_piecewise_terms
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.region import ConditionRegion, make_normal_symbol
from lossjump.errors import InputError
from lossjump.io.symbol_table import SymbolTable, annotate_errors

# The `surface` of a region labeled `boundary`, until all other labels are known.
_BOUNDARY_PLACEHOLDER = make_symbol("#boundary")
_FACE_TOLERANCE = 1e-9  # of an axis's length: a position this close to an end is that end
_JUMP_CHECK_POINT_COUNT = 4096


def parse_condition_regions(
    conditions: Mapping[str, Sequence[str]], problem: PDE, symbols: SymbolTable
) -> tuple[ConditionRegion, ...]:
    """Return the regions of `conditions` with their parsed equations, faces first.

    Args:
        conditions: The text of the equations, by label.
        problem: The PDE so far, with its equations and excluded regions.
        symbols: Resolves the names in labels and equations.
    """
    coordinate_system = symbols.expander.coordinate_system
    labeled_regions: list[ConditionRegion] = []
    for label in conditions:
        with annotate_errors("conditions", label):
            for region in _LabelParser(label, problem, symbols).parse_regions():
                if any(replace(other, label=label) == region for other in labeled_regions):
                    raise InputError("this region is given twice; list its conditions together")
                if not (_is_placeholder(region) or problem.region.compute_measure(region)):
                    raise InputError("holds no points, or under a ten-thousandth of a face")
                labeled_regions.append(region)
    regions = [region for region in labeled_regions if not _is_placeholder(region)]
    for placeholder in filter(_is_placeholder, labeled_regions):
        with annotate_errors("conditions", placeholder.label):
            remaining = list(
                _find_remaining_boundary(placeholder, labeled_regions, problem, coordinate_system)
            )
            if not remaining:
                raise InputError("holds no points: no spatial boundary is left for it")
        regions += remaining
    regions.sort(key=lambda region: (not region.face, region.fixed_coordinates))
    return tuple(
        _attach_conditions(region, conditions[region.label], problem, symbols) for region in regions
    )


def _is_placeholder(region: ConditionRegion) -> bool:
    return region.surface == _BOUNDARY_PLACEHOLDER


class _LabelParser:
    """Parses `label`, a disjunction (`or`) of conjunctions (`and`)."""

    def __init__(self, label: str, problem: PDE, symbols: SymbolTable) -> None:
        self.label, self.problem, self.symbols = label, problem, symbols
        self.surfaces_by_symbol = {
            make_symbol(f"#{name}"): level_set for name, level_set in problem.excluded_regions
        } | {_BOUNDARY_PLACEHOLDER: _BOUNDARY_PLACEHOLDER}
        self.parser: ExpressionParser = symbols.create_parser(
            label, **{symbol.name[1:]: symbol for symbol in self.surfaces_by_symbol}
        )

    def parse_regions(self) -> Iterator[ConditionRegion]:
        """Yield one region, without conditions, for each operand of `or`."""
        for conjunction in _flatten_operands(self.parser.tree, ast.Or):
            yield self._parse_conjunction(_flatten_operands(conjunction, ast.And))

    def _parse_conjunction(self, operands: list[ast.expr]) -> ConditionRegion:
        """Return the region of `operands`: equalities or one surface, and any inequalities."""
        axes = self.problem.axes
        fixed_coordinates: dict[int, float] = {}
        surfaces, inequalities = [], []
        for operand in operands:
            if isinstance(operand, ast.Compare) and isinstance(operand.ops[0], ast.Eq):
                axis, position = self._parse_equality(operand)
                if fixed_coordinates.setdefault(axis, position) != position:
                    raise InputError(f"gives {axes[axis]} twice; join two faces with `or`")
                continue
            value = self.parser.parse_value(operand)
            if isinstance(value, sympy.Symbol) and value in self.surfaces_by_symbol:
                surfaces.append(self.surfaces_by_symbol[value])
            elif isinstance(value, sympy.Expr):
                raise self._make_label_error()
            else:
                inequalities.append(self.parser.parse_inequality(operand))
        if len(surfaces) + bool(fixed_coordinates) != 1:
            raise self._make_label_error()
        if len(fixed_coordinates) == 1 < len(axes):  # with one axis, any position is a point
            self._check_face(*next(iter(fixed_coordinates.items())))
        substitutions = {
            make_symbol(axes[axis]): to_precise_float(position)
            for axis, position in fixed_coordinates.items()
        }
        level_sets = []
        for unexpanded, is_closed in inequalities:
            level_set = self.symbols.expand_coordinate_expression(unexpanded)
            level_set = level_set.xreplace(substitutions)
            # In `x = 0 and x <= 0` the level set is zero, and the inequality is true.
            level_sets.append(sympy.S.One if is_closed and level_set.is_zero else level_set)
        return ConditionRegion(
            self.label,
            tuple(sorted(fixed_coordinates.items())),
            surfaces[0] if surfaces else None,
            reduce(least, level_sets) if level_sets else None,
        )

    def _parse_equality(self, node: ast.Compare) -> tuple[int, float]:
        """Return the axis index and the position in `node`, such as `x = 0`."""
        problem, left = self.problem, self.parser.parse_scalar(node.left)
        right = self.parser.parse_scalar(node.comparators[0])
        if left not in self.symbols.expander.axes or not right.is_Number or len(node.ops) > 1:
            raise self._make_label_error()
        axis, position = problem.axes.index(left.name), float(right)
        for end in (problem.low[axis], problem.high[axis]):
            tolerance = max(_FACE_TOLERANCE * problem.region.span[axis], 2 * np.spacing(abs(end)))
            if abs(end - position) <= tolerance:
                return axis, end
        if not problem.low[axis] < position < problem.high[axis]:
            self._check_face(axis, position)
        return axis, position

    def _check_face(self, axis: int, position: float) -> None:
        problem = self.problem
        name, low, high = problem.axes[axis], problem.low[axis], problem.high[axis]
        if axis in problem.periodic:
            raise InputError(f"{name} is periodic, so it has no faces")
        if position not in (low, high):
            raise InputError(
                f"not a face of the domain, where {name} ends at {low:.12g} and {high:.12g}"
            )

    def _make_label_error(self) -> InputError:
        example = f"{self.problem.axes[0]} = {self.problem.low[0]:g}"
        return InputError(
            f"expected a face such as '{example}', a point, a cut's name or `boundary`, and then "
            "any inequalities after `and`. A curve needs a `cut`"
        )


def _flatten_operands(node: ast.expr, operator: type[ast.boolop]) -> list[ast.expr]:
    """Return the operands of nested uses of `operator` in `node`, or else `[node]`."""
    if isinstance(node, ast.BoolOp) and isinstance(node.op, operator):
        return [operand for value in node.values for operand in _flatten_operands(value, operator)]
    return [node]


def _find_remaining_boundary(
    placeholder: ConditionRegion,
    labeled_regions: list[ConditionRegion],
    problem: PDE,
    coordinate_system: CoordinateSystem,
) -> Iterator[ConditionRegion]:
    """Yield the parts of the spatial boundary that are in none of `labeled_regions`.

    They have the label of `placeholder`, and are restricted to its inequalities.
    """
    faces = [
        ConditionRegion(placeholder.label, ((axis, corner[axis]),))
        for axis, name in enumerate(problem.axes)
        for corner in (problem.low, problem.high)
        if coordinate_system.get_axis(name) and axis not in problem.periodic
        if not coordinate_system.is_singular_face(name, corner[axis])
    ]
    edges = [
        ConditionRegion(placeholder.label, surface=level_set)
        for _, level_set in problem.excluded_regions
    ]
    for part in (*faces, *edges):
        covered_subsets: list[Any] = [
            other.subset_level_set
            for other in labeled_regions
            if (other.fixed_coordinates, other.surface) == (part.fixed_coordinates, part.surface)
        ]
        if None in covered_subsets:  # a label covers all of this part
            continue
        level_sets = [-reduce(most, covered_subsets)] if covered_subsets else []
        if placeholder.subset_level_set is not None:
            level_sets.append(placeholder.subset_level_set)
        region = replace(part, subset_level_set=reduce(least, level_sets) if level_sets else None)
        if not problem.region.compute_measure(region):
            continue
        for axis, _ in region.fixed_coordinates:
            _check_space_axis("`boundary`", axis, problem, coordinate_system)
            name = problem.axes[axis]
            if coordinate_system.is_full_turn(name, problem.region.span[axis]):
                raise InputError(
                    f"{name} spans a full turn; add `periodic: [{name}]`, or name its faces "
                    "for a slit"
                )
        yield region


def _check_space_axis(
    operator: str, axis: int, problem: PDE, coordinate_system: CoordinateSystem
) -> None:
    """Check that `operator`, which is named in the message, may treat `axis` as spatial."""
    order = max(problem.get_derivative_order(field, axis) for field in range(len(problem.fields)))
    coordinate_system.check_space_axis(operator, problem.axes[axis], order)


def _compute_normal_weights(
    region: ConditionRegion, problem: PDE, coordinate_system: CoordinateSystem
) -> dict[int, sympy.Expr]:
    """Return w by axis index, with u_n = sum of w[a] * du/da. Empty if `region` has no normal."""
    space_axes = {
        index: axis
        for index, name in enumerate(problem.axes)
        if (axis := coordinate_system.get_axis(name))
    }
    if region.surface is None:
        fixed = [pair for pair in region.fixed_coordinates if pair[0] in space_axes]
        if len(fixed) != 1:
            return {}
        ((index, position),) = fixed
        sign = {problem.low[index]: -1, problem.high[index]: 1}.get(position)
        return {index: sign / space_axes[index].scale_factor} if sign else {}
    surface_axes = [
        index
        for index, name in enumerate(problem.axes)
        if name != "t" and region.surface.has(make_symbol(name))
    ]
    # The sampled normal has unit Euclidean length over all axes but t.
    if all(index in space_axes and space_axes[index].scale_factor == 1 for index in surface_axes):
        return {index: make_normal_symbol(index) for index in surface_axes}
    gradient = {
        problem.axes[index]: make_normal_symbol(index)
        for index in surface_axes
        if index in space_axes
    }
    weights = coordinate_system.compute_normal_weights(gradient)
    return {problem.axes.index(name): weight for name, weight in weights.items()}


def _attach_conditions(
    region: ConditionRegion, texts: Sequence[str], problem: PDE, symbols: SymbolTable
) -> ConditionRegion:
    """Return `region` with the conditions `texts`, its fixed coordinates and normal substituted."""
    coordinate_system = symbols.expander.coordinate_system
    normal_weights = _compute_normal_weights(region, problem, coordinate_system)
    substitutions = {
        make_symbol(problem.axes[axis]): to_precise_float(position)
        for axis, position in region.fixed_coordinates
    }
    for symbol, field in symbols.normal_derivatives.items():
        terms = (
            weight * symbols.get_derivative_symbol(field, (axis,))
            for axis, weight in normal_weights.items()
        )
        substitutions[symbol] = sympy.Add(*terms).xreplace(substitutions)
    for symbol, axis in symbols.normal_components.items():
        # The weights refer to coordinates, and the components to the local orthonormal basis.
        space_axis = coordinate_system.get_axis(problem.axes[axis])
        assert space_axis
        component = normal_weights.get(axis, 0) * space_axis.scale_factor
        substitutions[symbol] = component.xreplace(substitutions)
    conditions = []
    for text in texts:
        with annotate_errors(f"conditions.{region.label}", text):
            unexpanded = symbols.parse_equation(text, has_normal=bool(normal_weights))
            if region.surface is not None and symbols.find_normal_names(unexpanded):
                for axis in normal_weights:
                    _check_space_axis("the normal", axis, problem, coordinate_system)
            _check_differentiability(unexpanded, region, problem, symbols)
            condition = symbols.expander.expand_derivatives(unexpanded).xreplace(substitutions)
            if condition.has(sympy.nan, sympy.zoo):
                raise InputError("part of it is not a finite real number there")
            # As in r*u_r = 0 at r = 0.
            if not problem.find_derivatives(condition):
                raise InputError("there it no longer depends on any field; leave it out")
        conditions.append(condition)
    return replace(region, conditions=tuple(conditions))


def _check_differentiability(
    unexpanded: sympy.Expr, region: ConditionRegion, problem: PDE, symbols: SymbolTable
) -> None:
    """Reject a `diff` in the condition `unexpanded` that crosses a discontinuity on `region`."""
    for derivative in unexpanded.atoms(Diff):
        operand, axis = derivative.args
        for term in find_piecewise_terms(symbols.expander.expand_derivatives(operand)):
            level_set, axis_index = term.args[0], problem.axes.index(axis.name)
            if (
                isinstance(term, DISCONTINUOUS_FUNCTIONS)
                and level_set.has(axis)
                and axis_index not in dict(region.fixed_coordinates)
            ):
                rng = np.random.default_rng(0)
                points = problem.region.sample_points(region, _JUMP_CHECK_POINT_COUNT, rng).points
                if 0 < (problem.region.evaluate_at(level_set, points) > 0).mean() < 1:
                    raise InputError(f"differentiates a jump along {axis}; write out each side")
