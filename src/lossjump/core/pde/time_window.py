"""The restriction of an initial value problem to a part of its time interval."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import sympy

from lossjump.core.pde.functions import make_symbol, to_precise_float
from lossjump.core.pde.problem import PDE, Derivative
from lossjump.core.pde.region import ConditionRegion
from lossjump.core.pde.tables import TableFunction

# Maps points, (n, axes), to the derivatives of `list_state_derivatives`, (derivatives, n).
type StateFunction = Callable[[np.ndarray], np.ndarray]

_CACHED_POINT_SET_COUNT = 4  # the samplers request the same few pools of points repeatedly


def list_state_derivatives(problem: PDE) -> list[Derivative]:
    """Return the fields and time derivatives of `problem` that determine its later solution.

    They are those below the highest time derivative in the equations and boundary conditions, and
    the fields that do not depend on time.
    """
    time_axis = len(problem.axes) - 1
    regions = (*_list_boundary_regions(problem), *problem.interfaces)
    conditions = (condition for region in regions for condition in region.conditions)
    orders = [
        int(time_axis not in problem.get_field_axes(field)) for field in range(len(problem.fields))
    ]
    for field, multi_index in problem.find_derivatives(*problem.equations, *conditions).values():
        orders[field] = max(orders[field], multi_index.count(time_axis))
    return [
        Derivative(field, (time_axis,) * order)
        for field, order_count in enumerate(orders)
        for order in range(order_count)
    ]


def restrict_to_window(
    problem: PDE, start: float, end: float, evaluate_state: StateFunction | None
) -> PDE:
    """Return `problem` for the times from `start` to `end`, without its exact solution.

    `evaluate_state` gives the state at `start`, or is None if the initial conditions apply there.
    Conditions and interfaces that lie outside the window are left out.
    """
    window = replace(
        problem,
        low=(*problem.low[:-1], start),
        high=(*problem.high[:-1], end),
        solution=None,
        cole_hopf_viscosity=None,
    )
    regions = list(problem.condition_regions)
    if evaluate_state:
        continuity = _build_continuity_region(problem, start, evaluate_state)
        regions = [continuity, *_list_boundary_regions(problem)]
    interfaces = tuple(filter(window.region.compute_measure, problem.interfaces))
    return replace(
        window,
        condition_regions=tuple(filter(window.region.compute_measure, regions)),
        interfaces=interfaces,
        interface_level_sets=tuple(each.surface for each in interfaces if each.surface is not None),
    )


def _list_boundary_regions(problem: PDE) -> list[ConditionRegion]:
    """Return the condition regions of `problem` that are not at a fixed time."""
    return [
        region
        for region in problem.condition_regions
        if len(problem.axes) - 1 not in dict(region.fixed_coordinates)
    ]


def _build_continuity_region(
    problem: PDE, time: float, evaluate_state: StateFunction
) -> ConditionRegion:
    """Return the conditions that the state of `problem` at `time` is that of `evaluate_state`."""
    space_symbols = [make_symbol(axis) for axis in problem.axes[:-1]]

    @lru_cache(_CACHED_POINT_SET_COUNT)
    def evaluate_cached(point_bytes: bytes) -> np.ndarray:
        return evaluate_state(np.frombuffer(point_bytes).reshape(-1, len(problem.axes)))

    def interpolate_values(index: int, *coordinates: Any) -> np.ndarray:
        points = np.stack(np.broadcast_arrays(*coordinates, time), axis=-1, dtype=float)
        return evaluate_cached(points.tobytes())[index].reshape(points.shape[:-1])

    def build_target(index: int) -> sympy.Expr:
        if not space_symbols:
            return to_precise_float(float(interpolate_values(index)))
        members = {
            "interpolant": staticmethod(partial(interpolate_values, index)),
            "find_peaks": staticmethod(list),
        }
        return type(f"state_{index}", (TableFunction,), members)(*space_symbols)

    conditions = tuple(
        problem.get_symbol(*derivative) - build_target(index)
        for index, derivative in enumerate(list_state_derivatives(problem))
    )
    return ConditionRegion(f"t = {time:.6g}", ((len(space_symbols), time),), conditions=conditions)
