"""Samplers for the points of a `ConditionRegion`, and its conditions in a form for torch.

Subexpressions that torch cannot evaluate reliably, such as normals and table look-ups, are
precomputed at each point. They are the batch's *known columns*.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import sympy
import torch

from lossjump.core.pde.formula import evaluate_expression
from lossjump.core.pde.functions import DISCONTINUOUS_FUNCTIONS, across, make_symbol, sign
from lossjump.core.pde.region import ConditionRegion, PointSample, Region, make_normal_symbol
from lossjump.core.pde.tables import TableFunction
from lossjump.core.random_streams import derive_stream_seed
from lossjump.core.residuals.sampling import (
    FixedSampler,
    Sampler,
    UniformSampler,
    WindowSampler,
    make_batch,
)
from lossjump.core.task import Task

# The number of precomputed points that batches are sampled from.
_INTERIOR_POOL_SIZE, _BOUNDARY_POOL_SIZE = 2**17, 2**15
# A region whose relative measure is under the inverse of this gets a proportionally smaller pool.
_POOL_MEASURE_FACTOR = 30
_MAX_MEAN_MEASURE_RATIO = 3  # a region counts with at least the mean measure divided by this
_LAYER_PROBE_SIZES = 2**15, 2**20  # points with which the layers' volumes are estimated, in turn
_MAX_LAYER_DEFICIT = 4  # a layer gets at least 1 / (this * layer count) of the interior points


class CollocatedConditions(NamedTuple):
    """Residual `expressions`, their `sampler`, and the names of its batches' `known_columns`."""

    expressions: tuple[sympy.Expr, ...]
    sampler: Sampler
    known_columns: tuple[str, ...]


def compute_region_fractions(
    region: Region, condition_regions: Sequence[ConditionRegion]
) -> list[float]:
    """Return fractions that sum to 1, one for each of the `condition_regions` of `region`.

    Each is proportional to its region's measure, or to a third of the mean measure if that is more.
    """
    measures = np.array(
        [
            region.compute_measure(condition_region) * (len(condition_region.fixed_coordinates) < 2)
            for condition_region in condition_regions
        ]
    )
    measures = np.maximum(measures, measures.mean() / _MAX_MEAN_MEASURE_RATIO or 1.0)
    return (measures / measures.sum()).tolist()


@dataclass(frozen=True)
class CollocationBuilder:
    """Builds samplers for `task`. Precomputed points come from the random stream named `stream`."""

    task: Task
    stream: str

    def build_for_region(
        self, condition_region: ConditionRegion, size: int, oversample_layers: bool = False
    ) -> CollocatedConditions:
        """Return the conditions of `condition_region`, with `size` points or pairs per batch.

        A discrete region always gives its own points. With `oversample_layers`, a thin layer
        between interfaces gets more points than are proportional to its volume.
        """
        region, is_paired = self.task.problem.region, condition_region.is_paired
        is_discrete = region.is_discrete(condition_region)
        layer_points = None
        if oversample_layers and self.task.problem.interface_level_sets:
            layer_points = self._sample_thin_layers()
        if (
            region.is_box(condition_region)
            and layer_points is None
            and not (is_paired or self._extract_known_columns(condition_region)[1])
        ):
            corner, span = np.tile(region.low, (1 if is_discrete else size, 1)), region.span
            for axis, position in condition_region.fixed_coordinates:
                corner[:, axis], span[axis] = position, 0
            sampler = self.create_box_sampler(corner, span)
            return CollocatedConditions(condition_region.conditions, sampler, ())
        is_fixed = is_discrete or self.task.config.stage.sampling == "fixed"
        pool_size = _compute_pool_size(region, condition_region)
        count = size if is_fixed else max(pool_size, 2 * size)
        if layer_points is not None:
            points = np.resize(layer_points, (count, len(region.axes)))
            sample = PointSample(points, points)  # the equations do not use the normals
        elif is_paired:
            epsilon = torch.finfo(self.task.tensor_template.dtype).eps
            sample = region.sample_pairs(condition_region, count, self._create_rng(), epsilon)
        else:
            sample = region.sample_points(condition_region, count, self._create_rng())
        if is_fixed:
            return self.build_for_sample(condition_region, sample, None)
        group_size = 2 if is_paired else 1
        quadrature_weights = np.full(len(sample.points), 1 / (group_size * size))
        pooled = self.build_for_sample(condition_region, sample, quadrature_weights)
        assert isinstance(pooled.sampler, FixedSampler)
        return pooled._replace(
            sampler=WindowSampler(pooled.sampler.batch, group_size * size, group_size)
        )

    def build_for_points(
        self,
        condition_region: ConditionRegion,
        points: np.ndarray,
        quadrature_weights: np.ndarray | None,
    ) -> CollocatedConditions:
        """Return the conditions of `condition_region` at the interior `points`, (n, axes).

        `quadrature_weights` is (n,), or None for equal weights.
        """
        sample = PointSample(points, np.zeros_like(points))
        return self.build_for_sample(condition_region, sample, quadrature_weights)

    def build_for_sample(
        self,
        condition_region: ConditionRegion,
        sample: PointSample,
        quadrature_weights: np.ndarray | None,
    ) -> CollocatedConditions:
        """Return the conditions of `condition_region` at the fixed points and normals of `sample`.

        `quadrature_weights` is (n,), or None for equal weights.
        """
        expressions, column_symbols = self._extract_known_columns(condition_region)
        scope = self.task.problem.region.build_scope(sample)
        columns = [
            evaluate_expression(subexpression, scope, len(sample.points))
            for subexpression in column_symbols
        ]
        template = self.task.tensor_template
        batch = make_batch(template, sample.points, *columns, quadrature_weights=quadrature_weights)
        column_names = tuple(symbol.name for symbol in column_symbols.values())
        return CollocatedConditions(expressions, FixedSampler(batch), column_names)

    def create_box_sampler(
        self, corner: np.ndarray, span: np.ndarray, group_size: int = 1
    ) -> Sampler:
        """Return a sampler of `corner` + `span` * U(0, 1), which is fixed if the stage says so.

        `corner` is (n, axes) and `span` is (axes,). Each `group_size` consecutive points have the
        same random offset.
        """
        template = self.task.tensor_template
        if span.any() and self.task.config.stage.sampling != "fixed":
            column_spans = template.new_tensor([*span, 0.0])[:, None]
            return UniformSampler(make_batch(template, corner), column_spans, group_size)
        offsets = self._create_rng().random((len(corner) // group_size, len(span)))
        offsets = offsets.repeat(group_size, axis=0)
        return FixedSampler(make_batch(template, corner + span * offsets))

    def _sample_thin_layers(self) -> np.ndarray | None:
        """Return interior points in which each layer has its minimum fraction.

        A layer is a set on which no interface's level set changes sign. Returns None if uniform
        sampling already gives each layer that fraction.
        """
        problem, rng = self.task.problem, self._create_rng()
        for count in _LAYER_PROBE_SIZES:
            points = problem.sample_interior(count, rng)
            side_bits = [
                (problem.region.evaluate_at(level_set, points) > 0) << index
                for index, level_set in enumerate(problem.interface_level_sets)
            ]
            _, layer_indices, layer_sizes = np.unique(
                sum(side_bits), return_inverse=True, return_counts=True
            )
            has_empty_side = any(len(np.unique(bits)) == 1 for bits in side_bits)
            divisor = _MAX_LAYER_DEFICIT * len(layer_sizes)
            if not has_empty_side and layer_sizes.min() >= count / divisor:
                return None
        target_sizes = np.maximum(layer_sizes / count, 1 / divisor) * _INTERIOR_POOL_SIZE
        point_indices = [
            np.resize(np.flatnonzero(layer_indices == layer), int(target_size))
            for layer, target_size in enumerate(target_sizes)
        ]
        return points[rng.permutation(np.concatenate(point_indices))]

    def _create_rng(self) -> np.random.Generator:
        seed = derive_stream_seed(self.task.config.seed, self.task.random_stream, self.stream)
        return np.random.default_rng(seed)

    def _extract_known_columns(
        self, condition_region: ConditionRegion
    ) -> tuple[tuple[sympy.Expr, ...], dict[sympy.Expr, sympy.Symbol]]:
        """Replace each subexpression that is precomputed in float64 by a symbol.

        Returns:
            The rewritten conditions, and the symbol of each replaced subexpression.
        """
        axes = set(map(make_symbol, self.task.problem.axes))
        normals = set(map(make_normal_symbol, range(len(axes))))
        is_on_level_set = condition_region.is_paired or condition_region.surface is not None
        column_symbols: dict[sympy.Expr, sympy.Symbol] = {}

        def register_column(node: sympy.Expr) -> sympy.Symbol:
            return column_symbols.setdefault(node, make_symbol(f"#known{len(column_symbols)}"))

        def visit_node(node: sympy.Expr) -> sympy.Expr:
            if node in normals or isinstance(node, TableFunction | across):
                return register_column(node)
            if node.is_Atom:
                return node
            # On a level set, rounding could put a point on the other side of a discontinuity.
            if (
                is_on_level_set
                and isinstance(node, DISCONTINUOUS_FUNCTIONS)
                and node.args[0].free_symbols <= axes
            ):
                side = register_column(sign(node.args[0]))
                return node.func(side, *map(visit_node, node.args[1:]))
            arguments = tuple(map(visit_node, node.args))
            return node if arguments == node.args else node.func(*arguments)

        return tuple(map(visit_node, condition_region.conditions)), column_symbols


def _compute_pool_size(region: Region, condition_region: ConditionRegion) -> int:
    if condition_region.surface is not None:
        return _BOUNDARY_POOL_SIZE
    pool_size = _BOUNDARY_POOL_SIZE if condition_region.fixed_coordinates else _INTERIOR_POOL_SIZE
    # Rejection sampling of a small region is costly.
    return int(pool_size * min(1, _POOL_MEASURE_FACTOR * region.compute_measure(condition_region)))
