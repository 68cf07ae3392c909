"""Samples the small sets in which an expression can have a feature that uniform points miss.

A pulse, a spot or a thin layer lies where some subexpression is near zero, as t - 3 is in
exp(-((t - 3)/w)^2). Subset simulation samples nested sublevel sets of its magnitude, each a fixed
fraction of the previous one, so the measure that each point represents is known.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial

import numpy as np
import sympy

from lossjump.core.pde.functions import ElementaryFunction, make_symbol
from lossjump.core.pde.region import ConditionRegion, PointSample, Region
from lossjump.core.pde.tables import TableFunction

_CHAIN_COUNT = 256
_SHRINK_FACTOR = 4  # the ratio of the measures of consecutive levels
_METROPOLIS_STEP_COUNT = 12  # per level
_LEVEL_COUNT = 17  # down to a relative measure of 4^-17 = 6e-11
_FIRST_OUTPUT_LEVEL = 3  # earlier levels cover all but 2% of the measure: uniform points suffice
_POINTS_PER_LEVEL = 24


def find_inner_expressions(expressions: Iterable[sympy.Expr]) -> list[sympy.Expr]:
    """Return the distinct, nonconstant arguments of the functions and powers in `expressions`.

    A table contributes the squared distance from each of its narrow peaks instead.
    """
    arguments = (
        argument
        for expression in expressions
        for node in sympy.preorder_traversal(expression)
        if isinstance(node, ElementaryFunction | sympy.Pow)
        for argument in (
            node.build_peak_distances() if isinstance(node, TableFunction) else node.args
        )
    )
    return list(dict.fromkeys(argument for argument in arguments if argument.free_symbols))


@lru_cache(maxsize=256)
def sample_near_zero(
    region: Region, condition_region: ConditionRegion, expression: sympy.Expr
) -> tuple[PointSample, np.ndarray]:
    """Return the cached result of `sample_near_minimum` for `expression`, a function of axes.

    The points lie in `condition_region`, a part of `region`.
    """
    return sample_near_minimum(region, condition_region, partial(region.evaluate_at, expression))


def sample_near_minimum(
    region: Region,
    condition_region: ConditionRegion,
    function: Callable[[np.ndarray], np.ndarray],
) -> tuple[PointSample, np.ndarray]:
    """Return points at which |`function`| is smallest, and their quadrature weights.

    The points lie in `condition_region`, a subset of `region`. A weight is the fraction of that
    subset's measure which the point represents.
    """
    rng = np.random.default_rng(0)
    points, normals = region.sample_points(condition_region, _CHAIN_COUNT, rng)
    magnitudes = np.abs(function(points))
    spans = region.span * _find_free_axes(region, condition_region)
    level_samples = []
    for level in range(_LEVEL_COUNT):
        inner, outer = np.split(np.argsort(magnitudes), [_CHAIN_COUNT // _SHRINK_FACTOR])
        if level >= _FIRST_OUTPUT_LEVEL:
            selected = rng.permutation(outer)[:_POINTS_PER_LEVEL]
            weight = (1 - 1 / _SHRINK_FACTOR) / _SHRINK_FACTOR**level / _POINTS_PER_LEVEL
            level_samples.append(
                (points[selected], normals[selected], np.full(_POINTS_PER_LEVEL, weight))
            )
        threshold, parents = magnitudes[inner[-1]], inner.repeat(_SHRINK_FACTOR)
        points, normals, magnitudes = points[parents], normals[parents], magnitudes[parents]
        for _ in range(_METROPOLIS_STEP_COUNT):
            # The sublevel set's width is between its measure (a slab) and that measure's
            # d-th root (a ball in d dimensions), so the step sizes cover that range.
            exponents = rng.uniform(level / len(spans), level + 2, (_CHAIN_COUNT, 1))
            step_sizes = float(_SHRINK_FACTOR) ** -exponents
            proposals = points + step_sizes * spans * rng.normal(size=points.shape)
            proposal_magnitudes = np.abs(function(proposals))
            is_accepted = (proposal_magnitudes <= threshold) & region.contains(proposals, 0.0)
            if condition_region.subset_level_set is not None:
                is_accepted &= region.evaluate_at(condition_region.subset_level_set, proposals) > 0
            points[is_accepted] = proposals[is_accepted]
            magnitudes[is_accepted] = proposal_magnitudes[is_accepted]
    points, normals, weights = map(np.concatenate, zip(*level_samples, strict=True))
    return PointSample(points, normals), weights


def _find_free_axes(region: Region, condition_region: ConditionRegion) -> list[bool]:
    """Return a mask of the axes along which a point stays on its surface and keeps its normal."""
    surface = condition_region.surface
    surface_symbols = set() if surface is None else surface.free_symbols
    fixed_axes = dict(condition_region.fixed_coordinates)
    return [
        index not in fixed_axes and make_symbol(axis) not in surface_symbols
        for index, axis in enumerate(region.axes)
    ]
