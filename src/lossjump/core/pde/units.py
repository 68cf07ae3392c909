"""Nondimensionalization: the affine maps between user units and network units."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sympy

from lossjump.core.observations import ObservationTable
from lossjump.core.pde.calculus import differentiate
from lossjump.core.pde.domain_extension import extend_domain
from lossjump.core.pde.formula import evaluate_expression
from lossjump.core.pde.functions import make_symbol, to_precise_float, where
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.region import ConditionRegion, ExcludedRegion
from lossjump.core.pde.scales import ScaleEstimator, compute_rms

_POINT_COUNT = 512  # at which a residual's typical magnitude is estimated


@dataclass(frozen=True)
class AffineMap:
    """user value = shift + scale * network value, for each axis, field or fitted constant."""

    shift: tuple[float, ...]
    scale: tuple[float, ...]

    def normalize(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, (..., len(shift)), converted from user units to network units."""
        return (values - np.array(self.shift)) / np.array(self.scale)

    def denormalize(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, (..., len(shift)), converted from network units to user units."""
        return np.array(self.shift) + np.array(self.scale) * values


@dataclass(frozen=True)
class Units:
    """The change of units of a whole problem.

    Attributes:
        axes: The map of the coordinates.
        fields: The map of the fields' values.
        unknowns: The map of the fitted constants. Each initial guess is 0 in network units.
        balanced: Whether each equation and condition is divided by its typical magnitude.
    """

    axes: AffineMap
    fields: AffineMap
    unknowns: AffineMap
    balanced: bool

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Units":
        """Return the units whose `dataclasses.asdict` form is `stored`."""
        axes, fields, unknowns = (
            AffineMap(**stored[name]) for name in ("axes", "fields", "unknowns")
        )
        return cls(axes, fields, unknowns, stored["balanced"])

    def normalize_observations(self, observations: ObservationTable) -> ObservationTable:
        """Return `observations` with its points, values and noise in network units."""
        noise = observations.noise
        return replace(
            observations,
            points=self.axes.normalize(observations.points),
            values=self.fields.normalize(observations.values),
            noise=None if noise is None else noise / np.array(self.fields.scale),
        )


def _create_affine_map(shift: np.ndarray, scale: np.ndarray) -> AffineMap:
    return AffineMap(tuple(shift.tolist()), tuple(scale.tolist()))


def choose_units(kind: str, problem: PDE, data: ObservationTable) -> Units:
    """Return the network units for `problem` and its `data`.

    The `kind` "given" leaves axes and fields unchanged, "centred" moves the box's center to the
    origin, and "scaled" gives every axis, field, fitted constant and equation a magnitude near 1.
    """
    low, high = np.array(problem.low), np.array(problem.high)
    guesses = np.array(list(problem.unknowns.values()))
    if kind == "scaled":
        scales = ScaleEstimator(problem, data)
        axes = _create_affine_map((low + high) / 2, (high - low) / 2)
        unknowns = _create_affine_map(guesses, scales.estimate_constant_scales())
        return Units(axes, _create_affine_map(scales.shift, scales.scale), unknowns, balanced=True)
    origin = (low + high) / 2 if kind == "centred" else 0 * low
    axes = _create_affine_map(origin, np.ones_like(low))
    unknowns = _create_affine_map(guesses, np.where(guesses == 0, 1.0, np.abs(guesses)))
    fields = _create_affine_map(np.zeros(len(problem.fields)), np.ones(len(problem.fields)))
    return Units(axes, fields, unknowns, balanced=False)


def nondimensionalize_problem(problem: PDE, units: Units) -> PDE:
    """Return `problem` in the network units that `units` defines, with the same symbol names.

    Its equations and conditions have also passed through `extend_domain`, for use in training.
    """
    substitutions = _build_substitutions(problem, units)
    axes, constants = units.axes, units.unknowns

    def transform_level_set(level_set: sympy.Expr | None) -> Any:
        return None if level_set is None else _collect_factors(level_set.xreplace(substitutions))

    low, high = axes.normalize(np.array([problem.low, problem.high])).tolist()
    bounds = constants.normalize(np.array(problem.bounds).T).T if problem.bounds else ()
    geometry = PDE(
        problem.axes,
        tuple(low),
        tuple(high),
        problem.fields,
        dict.fromkeys(problem.unknowns, 0.0),
        periodic=problem.periodic,
        bounds=tuple((float(lower), float(upper)) for lower, upper in bounds),
        field_axes=problem.field_axes,
        interface_level_sets=tuple(map(transform_level_set, problem.interface_level_sets)),
        excluded_regions=tuple(
            ExcludedRegion(name, transform_level_set(level_set))
            for name, level_set in problem.excluded_regions
        ),
        metric=axes.scale,
        observed_definitions=problem.observed_definitions,
    )

    def transform_region(original: ConditionRegion) -> ConditionRegion:
        transformed = replace(
            original,
            fixed_coordinates=tuple(
                (axis, (position - axes.shift[axis]) / axes.scale[axis])
                for axis, position in original.fixed_coordinates
            ),
            surface=transform_level_set(original.surface),
            subset_level_set=transform_level_set(original.subset_level_set),
        )
        conditions = (
            _prepare_residual(geometry, transformed, condition.xreplace(substitutions), units)
            for condition in original.conditions
        )
        return replace(transformed, conditions=tuple(conditions))

    solution = problem.solution and tuple(
        (field.xreplace(substitutions) - to_precise_float(shift)) / to_precise_float(scale)
        for field, shift, scale in zip(
            problem.solution, units.fields.shift, units.fields.scale, strict=True
        )
    )
    return replace(
        geometry,
        equations=transform_region(ConditionRegion(conditions=problem.equations)).conditions,
        condition_regions=tuple(map(transform_region, problem.condition_regions)),
        interfaces=tuple(map(transform_region, problem.interfaces)),
        solution=solution,
    )


def _build_substitutions(problem: PDE, units: Units) -> dict[sympy.Symbol, sympy.Expr]:
    """Return the value in user units of each symbol, as a function of it in network units."""
    substitutions = {}
    for names, affine_map in ((problem.axes, units.axes), (problem.unknowns, units.unknowns)):
        for name, shift, scale in zip(names, affine_map.shift, affine_map.scale, strict=True):
            substitutions[make_symbol(name)] = _denormalize_symbol(make_symbol(name), shift, scale)
    jump_conditions = (
        condition for interface in problem.interfaces for condition in interface.conditions
    )
    derivatives = problem.find_derivatives(
        *problem.equations, *problem.conditions, *jump_conditions
    )
    for symbol, (field, multi_index) in derivatives.items():
        axis_scale = math.prod(units.axes.scale[axis] for axis in multi_index)
        shift = 0.0 if multi_index else units.fields.shift[field]
        substitutions[symbol] = _denormalize_symbol(
            symbol, shift, units.fields.scale[field] / axis_scale
        )
    return substitutions


def _denormalize_symbol(symbol: sympy.Symbol, shift: float, scale: float) -> sympy.Expr:
    if (shift, scale) == (0, 1):
        return symbol
    return to_precise_float(shift) + to_precise_float(scale) * symbol


def _prepare_residual(
    problem: PDE, condition_region: ConditionRegion, expression: sympy.Expr, units: Units
) -> sympy.Expr:
    """Return `expression` with its domain extended and, if `units.balanced`, a magnitude near 1.

    `problem`, `condition_region` and `expression` are already in network units.
    """
    rng, region = np.random.default_rng(0), problem.region
    sampler = region.sample_pairs if condition_region.is_paired else region.sample_points
    sample = sampler(condition_region, _POINT_COUNT, rng)
    scope = {
        name: np.resize(column, _POINT_COUNT) for name, column in region.build_scope(sample).items()
    }
    symbols = problem.find_derivatives(expression)
    zero_scope = scope | problem.unknowns
    zero_scope |= {symbol.name: np.zeros(_POINT_COUNT) for symbol in symbols}
    random_scope = zero_scope | {symbol.name: rng.normal(size=_POINT_COUNT) for symbol in symbols}
    if not units.balanced:
        return extend_domain(problem, expression, random_scope, _POINT_COUNT)
    expression = _collect_factors(expression)
    # The magnitude is the larger of the source's standard deviation and the median norm of the
    # gradient with respect to the fields and their derivatives.
    partials = np.array(
        [
            evaluate_expression(differentiate(expression, symbol), random_scope, _POINT_COUNT)
            for symbol in symbols
        ]
    )
    gradient_norms = np.hypot.reduce(np.abs(partials.reshape(-1, _POINT_COUNT)), initial=0)
    gradient_norms = gradient_norms[np.isfinite(gradient_norms) & (gradient_norms > 0)]
    source = evaluate_expression(expression, zero_scope, _POINT_COUNT)
    source = source[np.isfinite(source) & (not condition_region.is_paired)]
    magnitude = max(
        np.median(gradient_norms) if len(gradient_norms) else 0.0,
        compute_rms(source - source.mean()) if len(source) else 0,
    )
    extended = extend_domain(problem, expression, random_scope, _POINT_COUNT)
    return extended / to_precise_float(magnitude or 1.0)


def _collect_factors(expression: sympy.Expr) -> sympy.Expr:
    """Return `expression` with each product's magnitude collected in one numeric factor.

    This keeps intermediate results from overflowing float32.
    """
    if expression.is_Atom:
        return expression
    args = [_collect_factors(arg) for arg in expression.args]
    if expression.is_Mul:
        factors, remainders = zip(*map(_split_factor, args), strict=True)
        return sympy.Mul(sympy.Mul(*factors), *remainders)
    if expression.is_Pow:
        factor, remainder = _split_factor(args[0])
        return factor ** args[1] * remainder ** args[1]
    return expression.func(*args)


def _split_factor(expression: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """Return the largest numeric coefficient of `expression`, and `expression` divided by it."""
    args = expression.args
    if isinstance(expression, where):
        factor = max(abs(_split_factor(branch)[0]) for branch in args[1:])
        return factor, where(args[0], args[1] / factor, args[2] / factor)
    if not expression.is_Add:
        return expression.as_coeff_Mul()
    factor = max(abs(term.as_coeff_Mul()[0]) for term in args)
    return factor, sympy.Add(*(term / factor for term in args))
