"""A problem's geometry: a box minus its excluded regions, and the sampling of its subsets."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import sympy

from lossjump.core.pde.calculus import differentiate
from lossjump.core.pde.formula import evaluate_expression
from lossjump.core.pde.functions import make_symbol
from lossjump.core.pde.surfaces import find_zero_crossings
from lossjump.errors import InputError

# Two offsets. Each is the larger of a fraction of the box and a number of rounding units.
EDGE_TOLERANCE, _EDGE_ULP_COUNT = 1e-9, 8  # to test on which side of an edge a point lies
_PAIR_OFFSET, _PAIR_ULP_COUNT = 5e-12, 16  # from an interface to each point of a pair
_FLOAT64_EPSILON = 2.0**-52

# The Monte Carlo estimate of a measure is 0 if fewer trials than the minimum are accepted.
_TRIAL_COUNT, _MIN_ACCEPTED_COUNT = 2**15, 4
_MIN_FACE_FRACTION = 1e-3  # a face of which less remains counts as removed
# The batch size in rejection sampling.
_OVERSAMPLING_FACTOR, _EXTRA_POINT_COUNT, _MAX_BATCH_SIZE = 1.2, 16, 2**20
_MAX_UNDEFINED_NORMAL_FRACTION = 0.01
_DISTINCT_POINT_DECIMALS = 6  # of coordinates relative to the box


def make_normal_symbol(axis: int) -> sympy.Symbol:
    """Return the symbol of the unit normal's component along `axis`, in user coordinates."""
    return make_symbol(f"#n{axis}")


class ExcludedRegion(NamedTuple):
    """A `cut` of a problem file: the set where `level_set` is positive is removed from the box."""

    name: str
    level_set: sympy.Expr


@dataclass(frozen=True)
class ConditionRegion:
    """A subset of a `Region`, and the conditions on it. With no arguments, it is the interior.

    Attributes:
        label: Its name in messages and loss terms.
        fixed_coordinates: Pairs (axis index, position). A face has one.
        surface: A function that is zero on the subset and increases along its normal.
        subset_level_set: Restricts the subset to where this function is positive.
        conditions: Expressions that must be zero on the subset.
        is_paired: Whether each condition must instead be equal on both sides of the subset.
    """

    label: str = ""
    fixed_coordinates: tuple[tuple[int, float], ...] = ()
    surface: sympy.Expr | None = None
    subset_level_set: sympy.Expr | None = None
    conditions: tuple[sympy.Expr, ...] = ()
    is_paired: bool = False

    @property
    def face(self) -> tuple[int, float] | None:
        """(axis index, position) if this is a face or part of one, else None."""
        return self.fixed_coordinates[0] if len(self.fixed_coordinates) == 1 else None


class PointSample(NamedTuple):
    """Points and their normals, each (point_count, axis_count).

    A normal is in user coordinates, and has length 1 over the space axes.
    """

    points: np.ndarray
    normals: np.ndarray


@dataclass(frozen=True)
class Region:
    """The box from `low` to `high` along `axes`, minus `excluded_regions`.

    `metric` is the length in user units of a unit step along each axis. Every array of points has
    the shape (point_count, axis_count).
    """

    axes: tuple[str, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    excluded_regions: tuple[ExcludedRegion, ...]
    metric: tuple[float, ...]

    @property
    def span(self) -> np.ndarray:
        """The length of the box along each axis."""
        return np.subtract(self.high, self.low)

    def evaluate_at(self, expression: sympy.Expr, points: np.ndarray) -> np.ndarray:
        """Return the value of `expression`, a function of the axes, at each of `points`."""
        return evaluate_expression(
            expression, dict(zip(self.axes, points.T, strict=True)), len(points)
        )

    def build_scope(self, sample: PointSample) -> dict[str, np.ndarray]:
        """Return the coordinates and normal components of `sample`, by symbol name."""
        names = (*self.axes, *(make_normal_symbol(axis).name for axis in range(len(self.axes))))
        return dict(zip(names, (*sample.points.T, *sample.normals.T), strict=True))

    def contains(self, points: np.ndarray, tolerance: float = EDGE_TOLERANCE) -> np.ndarray:
        """Return which `points` are in the region, up to `tolerance` times each axis's length."""
        margins = tolerance * self.span
        is_in_box = ((points >= self.low - margins) & (points <= self.high + margins)).all(axis=1)
        is_retained = self._is_retained(points)
        for offset in (*np.diag(margins), *np.diag(-margins)) if self.excluded_regions else ():
            is_retained[~is_retained] = self._is_retained(points[~is_retained] + offset)
        return is_in_box & is_retained

    def is_box(self, condition_region: ConditionRegion) -> bool:
        """Return whether no level set shapes `condition_region`, so that it is a Cartesian box."""
        return (
            not self.excluded_regions
            and condition_region.surface is None
            and condition_region.subset_level_set is None
        )

    def is_discrete(self, condition_region: ConditionRegion) -> bool:
        """Return whether `condition_region` consists of isolated points."""
        has_surface = condition_region.surface is not None
        return len(condition_region.fixed_coordinates) + has_surface == len(self.axes)

    def compute_measure(self, condition_region: ConditionRegion) -> float:
        """Return the measure of `condition_region` with the box scaled to the unit cube.

        The result is 0 if sampling finds no point of it.
        """
        if self.is_box(condition_region):
            return 1.0
        return _measure_and_sample(self, replace(condition_region, conditions=()))[0]

    def sample_points(
        self, condition_region: ConditionRegion, point_count: int, rng: np.random.Generator
    ) -> PointSample:
        """Return `point_count` uniformly distributed points of `condition_region`, from `rng`.

        For a discrete region, all its points are returned, whatever `point_count` is. Points on a
        surface come from a cached pool of some thousands, and repeat once that is exhausted.
        """
        if condition_region.surface is not None:
            points = _measure_and_sample(self, replace(condition_region, conditions=()))[1]
            if not self.is_discrete(condition_region):
                points = points[np.resize(rng.permutation(len(points)), point_count)]
                candidates = (
                    condition_region.surface,
                    condition_region.subset_level_set,
                    *(excluded.level_set for excluded in self.excluded_regions),
                )
                level_sets = sympy.Tuple(*(item for item in candidates if item is not None))
                is_free_axis = [not level_sets.has(make_symbol(axis)) for axis in self.axes]
                box_points = self._sample_box(condition_region, point_count, rng)
                points = np.where(is_free_axis, box_points, points)
            normals = self._compute_normals(condition_region.surface, points)
            if not condition_region.is_paired:
                # A `where` with the cut's own inequality must select the retained side's branch.
                points = points - self._compute_normal_offsets(normals)
            return PointSample(points, normals)
        point_count = 1 if self.is_discrete(condition_region) else point_count
        points = self._sample_box(condition_region, point_count, rng)
        if not self.is_box(condition_region):
            points = points[self.is_member(condition_region, points)]
            while len(points) < point_count:
                measure = self.compute_measure(condition_region)
                batch_size = int(_OVERSAMPLING_FACTOR * point_count / measure) + _EXTRA_POINT_COUNT
                batch = self._sample_box(condition_region, min(_MAX_BATCH_SIZE, batch_size), rng)
                accepted = batch[self.is_member(condition_region, batch)]
                points = np.concatenate([points, accepted])[:point_count]
        normals = np.zeros_like(points)
        if condition_region.face:
            axis, position = condition_region.face
            normals[:, axis] = -1 if position == self.low[axis] else 1
        return PointSample(points, normals)

    def sample_pairs(
        self,
        condition_region: ConditionRegion,
        pair_count: int,
        rng: np.random.Generator,
        machine_epsilon: float = _FLOAT64_EPSILON,
    ) -> PointSample:
        """Return `pair_count` pairs of points across `condition_region`, from `rng`.

        Rows 2i and 2i + 1 lie on the two sides of a surface, or at both ends of a face's axis.
        Each stays on its side when rounded to the relative precision `machine_epsilon`.
        """
        points, normals = self.sample_points(condition_region, pair_count, rng)
        offsets = self._compute_normal_offsets(normals, machine_epsilon)
        pairs = np.stack([points - offsets, points + offsets], axis=1)
        if face := condition_region.face:
            pairs[:, 1, face[0]] += self.span[face[0]]
        return PointSample(pairs.reshape(-1, len(self.axes)), normals.repeat(2, axis=0))

    def _compute_normal_offsets(
        self, normals: np.ndarray, machine_epsilon: float = _FLOAT64_EPSILON
    ) -> np.ndarray:
        """Return the shortest step along each of `normals` that survives rounding."""
        magnitudes = np.abs([self.low, self.high]).max(0)
        relative_offsets = np.maximum(
            _PAIR_OFFSET, _PAIR_ULP_COUNT * machine_epsilon * magnitudes / self.span
        )
        length = relative_offsets[normals.any(axis=0)].max()
        return self._to_unit_cube_normals(normals) * length * self.span

    def _sample_box(
        self, condition_region: ConditionRegion, point_count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return uniform points of the open box, projected onto the fixed coordinates."""
        points = rng.uniform(self.low, self.high, (point_count, len(self.axes)))
        points = points.clip(np.nextafter(self.low, np.inf), np.nextafter(self.high, -np.inf))
        for axis, position in condition_region.fixed_coordinates:
            points[:, axis] = position
        return points

    def compute_edge_margins(self) -> np.ndarray:
        """Return `EDGE_TOLERANCE` as a length along each axis, raised to survive rounding."""
        spacings = np.spacing(np.abs([self.low, self.high]).max(0))
        return np.maximum(EDGE_TOLERANCE * self.span, _EDGE_ULP_COUNT * spacings)

    def _is_retained(self, points: np.ndarray) -> np.ndarray:
        """Return which `points` are in no excluded region."""
        is_retained = np.ones(len(points), dtype=bool)
        for excluded in self.excluded_regions:
            is_retained &= ~(self.evaluate_at(excluded.level_set, points) > 0)
        return is_retained

    def is_member(self, condition_region: ConditionRegion, points: np.ndarray) -> np.ndarray:
        """Return which `points`, taken from its face or surface, belong to `condition_region`."""
        if len(condition_region.fixed_coordinates) > 1:
            is_member = self.contains(points)
        else:
            # An excluded region may end exactly on a face, so test just inside the box.
            margins = self.compute_edge_margins()
            is_member = self._is_retained(points.clip(self.low + margins, self.high - margins))
        if condition_region.subset_level_set is None:
            return is_member
        return is_member & (self.evaluate_at(condition_region.subset_level_set, points) > 0)

    def _compute_normals(self, surface: sympy.Expr, points: np.ndarray) -> np.ndarray:
        """Return the gradient of `surface` at `points`, normalized as in `PointSample`."""
        partials = [
            self.evaluate_at(differentiate(surface, make_symbol(axis)), points)
            for axis in self.axes
        ]
        gradient = np.stack(partials, axis=1) / self.metric
        space_norms = np.linalg.norm(gradient[:, [axis != "t" for axis in self.axes]], axis=1)
        with np.errstate(all="ignore"):
            norms = np.where(space_norms > 0, space_norms, np.abs(gradient).max(axis=1))
            return gradient / norms[:, None]

    def _to_unit_cube_normals(self, normals: np.ndarray) -> np.ndarray:
        """Return the unit vectors that `normals` become when the box is scaled to the unit cube."""
        scaled = normals * self.metric * self.span
        return scaled / np.linalg.norm(scaled, axis=1, keepdims=True)


@lru_cache(maxsize=128)
def _find_surface_points(
    box: Region, surface: sympy.Expr
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return zeros of `surface` in `box`, their normals, and the scan lines' density by axis."""
    varying_axes = [i for i, axis in enumerate(box.axes) if surface.has(make_symbol(axis))]
    margins, rng = box.compute_edge_margins(), np.random.default_rng(1)
    low, high = box.low + margins, box.high - margins
    points, line_density = find_zero_crossings(
        lambda points: box.evaluate_at(surface, points), low, high, varying_axes, rng
    )
    normals = box._compute_normals(surface, points)
    has_normal = np.isfinite(normals).all(axis=1)
    if (~has_normal).sum() > _MAX_UNDEFINED_NORMAL_FRACTION * len(points):
        raise InputError("an inequality has no normal on its boundary; compare smooth expressions")
    return points[has_normal], normals[has_normal], line_density


@lru_cache(maxsize=256)
def _measure_and_sample(
    region: Region, condition_region: ConditionRegion
) -> tuple[float, np.ndarray]:
    """Return the estimated measure of `condition_region`, and a pool of uniform points of it."""
    rng, surface = np.random.default_rng(0), condition_region.surface
    if surface is None:
        points = region._sample_box(condition_region, _TRIAL_COUNT, rng)
        is_member = region.is_member(condition_region, points)
        # A round excluded region that is tangent to a face leaves a negligible part of it.
        is_negligible = (
            condition_region.face
            and region.is_member(replace(condition_region, subset_level_set=None), points).mean()
            < _MIN_FACE_FRACTION
        )
        is_nonempty = is_member.sum() >= _MIN_ACCEPTED_COUNT and not is_negligible
        return float(is_member.mean()) if is_nonempty else 0.0, points[is_member]
    margins = region.compute_edge_margins()
    varying_axes = [i for i, axis in enumerate(region.axes) if surface.has(make_symbol(axis))]
    points, normals, line_density = _find_surface_points(
        replace(region, excluded_regions=()), surface
    )
    directions = region._to_unit_cube_normals(normals)
    offsets = directions * (margins / region.span).max() * region.span
    is_member = region.is_member(condition_region, points - offsets)
    if condition_region.is_paired:
        is_member &= region.is_member(condition_region, points + offsets)
    points, directions = points[is_member], directions[is_member]
    if not len(points):
        return 0.0, points
    # Lines along an axis intersect a surface in proportion to that component of its normal.
    areas = 1 / (np.abs(directions) @ line_density)
    if region.is_discrete(condition_region):
        rounded = ((points - region.low) / region.span).round(_DISTINCT_POINT_DECIMALS)
        return float(areas.sum()), points[np.unique(rounded, return_index=True)[1]]
    # Rejection sampling makes the points uniform in user coordinates, where a circle is round
    # whatever the box's aspect ratio.
    space_axes = [i for i in varying_axes if region.axes[i] != "t"] or varying_axes
    lengths = (region.span * region.metric)[space_axes]
    weights = areas * np.linalg.norm(directions[:, space_axes] / lengths, axis=1)
    if len(space_axes) < len(varying_axes):
        weights = areas
    return float(areas.sum()), points[rng.random(len(points)) * weights.max() <= weights]
