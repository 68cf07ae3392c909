"""Compares the conditions on each face with what the equations require there."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import sympy

from lossjump.core.pde.calculus import differentiate
from lossjump.core.pde.formula import evaluate_expression
from lossjump.core.pde.functions import make_symbol
from lossjump.core.pde.growth import count_growing_modes
from lossjump.core.pde.matching import ABSENT_GAIN, find_matching
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.region import ConditionRegion

_POINT_COUNT = 256
_MODE_POINT_COUNT = 32  # points at which the coefficients are frozen
# A coefficient's behavior at a face is the ratio of its values at two distances from that face,
# which are fractions of the distance to the box's center.
_NEAR_DISTANCE, _FAR_DISTANCE = 1e-6, 1e-3
# A face is singular if a leading coefficient's ratio is this many times smaller than 1, or than
# another coefficient's ratio, at this fraction of its points.
_SINGULARITY_FACTOR, _MIN_SINGULAR_FRACTION = 10, 0.4


class Instability(NamedTuple):
    """The face `axis` = `position` has fewer conditions than modes that grow toward it."""

    axis: int
    position: float
    message: str


class _Boundary(NamedTuple):
    """A face or a cut's edge, with sample points and the number of conditions at each."""

    label: str
    condition_regions: list[ConditionRegion]
    points: np.ndarray
    counts: np.ndarray


class ConditionCounter:
    """Counts the conditions of `problem` on the fields that are solved for.

    `equation_rows` maps each such field to the index of its equation.
    """

    def __init__(self, problem: PDE, equation_rows: Mapping[int, int]) -> None:
        self._problem, self._equation_rows = problem, equation_rows
        self._solved_fields = sorted(equation_rows)

    def describe_missing(self, axis: int, free_constant_count: int) -> Iterator[str]:
        """Yield a message for each shortage of conditions along `axis`.

        `free_constant_count` constants of integration need no condition.
        """
        if not (order := self._get_order(axis)):
            return
        name, edges = self._problem.axes[axis], list(self._sample_edges(axis))
        faces = [self._sample_face(axis, side, order) for side in (0, 1)]
        # Where a cut has removed a face, the cut's conditions replace the face's.
        largest_edge_count = max((int(edge.counts.min()) for edge in edges), default=0)
        counts = [int(face.counts.min()) if face else largest_edge_count for face in faces]
        if (total := sum(counts)) + free_constant_count < order:
            sides = self._find_deficient_sides(axis, order, counts)
            boundaries = [face for side in sides if (face := faces[side])] or edges[:1]
            advice = "".join(
                f"; {self._describe_missing_condition(axis, boundary)}" for boundary in boundaries
            )
            yield (
                f"the equations are of order {order} in {name}, but its faces have "
                f"{total} condition{'' if total == 1 else 's'}{advice}"
            )
        elif name != "t" and order > 1:
            yield from (
                self._describe_missing_condition(axis, edge)
                for edge in edges
                if not edge.counts.min()
            )

    def find_instabilities(self, axis: int) -> Iterator[Instability]:
        """Yield the faces of `axis` that lack a condition which the opposite face has instead."""
        problem = self._problem
        if not (order := self._get_order(axis)):
            return
        points = problem.sample_interior(_MODE_POINT_COUNT, np.random.default_rng(0))
        low, high = (self._sample_face(axis, side, order, points) for side in (0, 1))
        if not (low and high):
            return
        counts = np.column_stack([low.counts, high.counts])
        is_complete = counts.sum(axis=1) >= order
        is_complete &= problem.contains(low.points) & problem.contains(high.points)
        if not is_complete.any():
            return
        required = count_growing_modes(problem, self._equation_rows, axis, points)
        for side, (face, opposite) in enumerate(((low, high), (high, low))):
            if (is_complete & (counts[:, side] < required[:, side])).any():
                guess = " with the first guesses" if problem.unknowns else ""
                yield Instability(
                    axis,
                    float(face.points[0, axis]),
                    f"the problem is ill-posed{guess}: from {opposite.label} toward {face.label} "
                    "the equations amplify short waves without bound, so no computed solution can "
                    f"be trusted. Check the signs in the equations, move a condition from "
                    f"{opposite.label} to {face.label}, or give data near {face.label}",
                )

    def count_extra_conditions(self) -> int:
        """Return the number of conditions at single points that the fields alone do not need."""
        problem = self._problem
        point_regions = [
            region
            for region in problem.condition_regions
            if len(region.fixed_coordinates) == len(problem.axes)
        ]
        if len(problem.axes) == 1:
            count = sum(len(region.conditions) for region in point_regions)
            order = self._get_order(0)
            return count - order + sum(self._count_implied_conditions(s, order) for s in (0, 1))
        # A field that otherwise occurs only differentiated, as a pressure does, needs one value.
        others = (
            condition
            for region in problem.condition_regions
            if region not in point_regions
            for condition in region.conditions
        )
        symbols = problem.find_derivatives(*problem.equations, *others)
        conditions = [condition for region in point_regions for condition in region.conditions]
        return len(conditions) - sum(
            not multi_index and symbol not in symbols
            for symbol, (_, multi_index) in problem.find_derivatives(*conditions).items()
        )

    def _count_implied_conditions(self, side: int, order: int) -> int:
        """Return the unstated regularity conditions at the end `side` of a problem's only axis.

        A singularity implies half of `order`. Only a homogeneous condition can restate one.
        """
        problem = self._problem
        if not (face := self._sample_face(0, side, order)):
            return 0
        if not _is_singular(problem, self._solved_fields, 0, face.points):
            return 0
        homogeneous_count = sum(
            is_homogeneous(problem, condition)
            for region in face.condition_regions
            for condition in region.conditions
        )
        return max(0, -(-order // 2) - homogeneous_count)

    def _get_order(self, axis: int) -> int:
        is_periodic = axis in self._problem.periodic
        return 0 if is_periodic else _compute_order(self._problem, self._solved_fields, axis)

    def _sample_face(
        self, axis: int, side: int, order: int, interior_points: np.ndarray | None = None
    ) -> _Boundary | None:
        """Return the low (`side` 0) or high face, or None if a cut removes it.

        Its points are the projections of `interior_points`, if given. A singularity counts as
        half of `order` conditions.
        """
        problem = self._problem
        position = (problem.low, problem.high)[side][axis]
        face = ConditionRegion(fixed_coordinates=((axis, position),))
        if not problem.region.compute_measure(face):
            return None
        points = problem.region.sample_points(face, _POINT_COUNT, np.random.default_rng(0)).points
        minimum = -(-order // 2) if _is_singular(problem, self._solved_fields, axis, points) else 0
        if interior_points is not None:
            points = interior_points.copy()
            points[:, axis] = position
        condition_regions = [
            condition_region
            for condition_region in problem.condition_regions
            if condition_region.fixed_coordinates == face.fixed_coordinates
        ]
        counts = _count_conditions(problem, self._solved_fields, condition_regions, points).clip(
            min=minimum
        )
        return _Boundary(
            f"{problem.axes[axis]} = {position:.12g}", condition_regions, points, counts
        )

    def _sample_edges(self, axis: int) -> Iterator[_Boundary]:
        problem = self._problem
        for name, level_set in problem.excluded_regions:
            edge = ConditionRegion(surface=level_set)
            depends_on_axis = level_set.has(make_symbol(problem.axes[axis]))
            if depends_on_axis and problem.region.compute_measure(edge):
                points = problem.region.sample_points(
                    edge, _POINT_COUNT, np.random.default_rng(0)
                ).points
                condition_regions = [
                    condition_region
                    for condition_region in problem.condition_regions
                    if condition_region.surface == level_set
                ]
                counts = _count_conditions(problem, self._solved_fields, condition_regions, points)
                yield _Boundary(f"the edge of {name}", condition_regions, points, counts)

    def _find_deficient_sides(self, axis: int, order: int, counts: list[int]) -> list[int]:
        """Return the sides of `axis` whose `counts` of conditions should be higher."""
        problem = self._problem
        points = problem.sample_interior(_MODE_POINT_COUNT, np.random.default_rng(0))
        required = count_growing_modes(problem, self._equation_rows, axis, points).max(axis=0)
        if problem.axes[axis] != "t":
            required = required.clip(min=order // 2)
        if sides := [side for side in (0, 1) if counts[side] < required[side]]:
            return sides
        if problem.axes[axis] == "t":
            return [int(counts[1] > counts[0] == 0)]
        return [self._find_inflow_side(axis, points)]

    def _find_inflow_side(self, axis: int, points: np.ndarray) -> int:
        """Return the side on which u_t + c d^n u = 0, with n odd, takes its extra condition."""
        problem, speed = self._problem, 0.0
        for field, row in self._equation_rows.items():
            order = problem.get_derivative_order(field, axis)
            if order % 2 and "t" in problem.axes:
                coefficients = _compute_coefficients(problem, problem.equations[row], points)
                time_derivative = problem.get_symbol(field, (problem.axes.index("t"),))
                time_coefficient = coefficients.get(time_derivative, 0)
                space_coefficient = coefficients.get(problem.get_symbol(field, (axis,) * order), 0)
                signs = np.sign(time_coefficient * space_coefficient)
                speed += (-1) ** (order // 2) * np.nansum(signs)
        return int(speed < 0)

    def _describe_missing_condition(self, axis: int, boundary: _Boundary) -> str:
        """Return a sentence that names the field that `boundary` lacks, and a condition on it."""
        problem, index = self._problem, boundary.counts.argmin()
        point, is_time = boundary.points[index : index + 1], problem.axes[axis] == "t"
        conditions = [
            condition
            for condition_region in boundary.condition_regions
            if condition_region.subset_level_set is None
            or problem.region.evaluate_at(condition_region.subset_level_set, point)[0] > 0
            for condition in condition_region.conditions
        ]

        def compute_field_rank(field: int) -> tuple[float, int]:
            stated_count = sum(field in problem.find_fields(condition) for condition in conditions)
            # At an outlet this prefers the tangential velocity, which continuity does not fix.
            equation_count = sum(
                any(term.field == field and axis in term.multi_index for term in terms.values())
                for terms in map(problem.find_derivatives, problem.equations)
            )
            required_count = problem.get_derivative_order(field, axis) / (1 if is_time else 2)
            return stated_count - required_count, equation_count

        field = min(self._solved_fields, key=compute_field_rank)
        stated_orders = {
            max(len(term.multi_index) for term in terms.values())
            for terms in map(problem.find_derivatives, conditions)
            if any(term.field == field for term in terms.values())
        }
        name, axis_name = problem.fields[field], problem.axes[axis]
        order = min(set(range(len(stated_orders) + 1)) - stated_orders)
        # With a condition on another field, as at an outlet, a zero gradient is customary.
        if (
            conditions
            and not stated_orders
            and not is_time
            and problem.get_derivative_order(field, axis) > 1
        ):
            order = 1
        suffix = "n" if order == 1 and not is_time and len(problem.axes) > 1 else axis_name * order
        part = "part of " if boundary.counts.max() > boundary.counts[index] else ""
        example = f"{name}_{suffix}" if order else name
        return f"{part}{boundary.label} lacks a condition on {name}, such as '{example} = 0'"


def is_homogeneous(problem: PDE, expression: sympy.Expr) -> bool:
    """Return whether `expression` is zero if all fields of `problem` are."""
    zeros = dict.fromkeys(problem.find_derivatives(expression), sympy.S.Zero)
    return bool(expression.xreplace(zeros).is_zero)


def _compute_coefficients(
    problem: PDE, equation: sympy.Expr, points: np.ndarray
) -> dict[sympy.Symbol, np.ndarray]:
    """Return the partial derivatives of `equation` at `points`, by derivative symbol.

    The fields and their derivatives take standard normal values.
    """
    rng, derivatives = np.random.default_rng(0), problem.find_derivatives(equation)
    scope = problem.split_coordinates(points) | {
        name: guess or 1.0 for name, guess in problem.unknowns.items()
    }
    scope |= {name.name: rng.normal(size=len(points)) for name in derivatives}
    return {
        name: evaluate_expression(differentiate(equation, name), scope, len(points))
        for name in derivatives
    }


def _compute_order(problem: PDE, solved_fields: list[int], axis: int) -> int:
    """Return the degree along `axis` of the determinant of the system's differential operators."""
    points = problem.sample_interior(_POINT_COUNT, np.random.default_rng(0))
    can_be_outflow = problem.axes[axis] != "t" and len(problem.axes) > 1
    orders = np.full((len(problem.equations), len(problem.fields)), ABSENT_GAIN)
    for row, equation in enumerate(problem.equations):
        for name, coefficient in _compute_coefficients(problem, equation, points).items():
            field, multi_index = problem.derivatives[name]
            # A flow that changes its direction may leave through both faces.
            is_outflow = (
                can_be_outflow
                and len(multi_index) == 1
                and (coefficient > 0).any()
                and (coefficient < 0).any()
            )
            orders[row, field] = max(
                orders[row, field], 0 if is_outflow else multi_index.count(axis)
            )
    orders = orders[:, solved_fields]
    return int(sum(orders[row, column] for column, row in find_matching(orders).items()))


def _count_conditions(
    problem: PDE,
    solved_fields: list[int],
    condition_regions: list[ConditionRegion],
    points: np.ndarray,
) -> np.ndarray:
    """Return the number of conditions on `solved_fields` at each of the `points`."""
    counts = np.zeros(len(points), dtype=int)
    for condition_region in condition_regions:
        is_covered = (
            True
            if condition_region.subset_level_set is None
            else problem.region.evaluate_at(condition_region.subset_level_set, points) > 0
        )
        counts += is_covered * sum(
            bool(problem.find_fields(condition) & {*solved_fields})
            for condition in condition_region.conditions
        )
    return counts


def _is_singular(
    problem: PDE, solved_fields: list[int], axis: int, face_points: np.ndarray
) -> bool:
    """Return whether a leading coefficient vanishes, or another has a pole, as at r = 0."""
    center = (problem.low[axis] + problem.high[axis]) / 2
    near, far = face_points.copy(), face_points.copy()
    near[:, axis] += _NEAR_DISTANCE * (center - face_points[:, axis])
    far[:, axis] += _FAR_DISTANCE * (center - face_points[:, axis])
    for equation in problem.equations:
        orders = {
            name: derivative.multi_index.count(axis)
            for name, derivative in problem.find_derivatives(equation).items()
            if derivative.field in solved_fields
        }
        near_coefficients, far_coefficients = (
            _compute_coefficients(problem, equation, points) for points in (near, far)
        )
        with np.errstate(all="ignore"):
            ratios = {
                name: np.abs(near_coefficients[name] / far_coefficients[name]) for name in orders
            }
        highest_order = max(orders.values(), default=0)
        for name in (name for name, order in orders.items() if order == highest_order > 0):
            threshold = _SINGULARITY_FACTOR * ratios[name]
            if any(
                np.mean(other > threshold) > _MIN_SINGULAR_FRACTION
                for other in (1, *ratios.values())
            ):
                return True
    return False
