"""Readings at a sensor's limit, which say only that the true value is at or beyond it.

A *tie* is a sensor's highest or lowest value, if it repeats exactly. It is a limit if a fit to the
other readings passes well beyond it. The readings are then dropped wherever the *prediction* is
near the limit or beyond it. Dropping only those at the limit would leave noise of one sign.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lossjump.core.inference.estimate import estimate_parameters
from lossjump.core.inference.field_observations import FieldObservations, collect_field_observations
from lossjump.core.inference.linearized_model import LinearizedForwardModel
from lossjump.core.observations import ObservationTable
from lossjump.core.pde.problem import PDE

MIN_TIE_COUNT = 3
MAX_SPIKE_FRACTION = 0.02  # of a sensor's readings, which may be outliers beyond its limit
MAX_SEPARATE_SENSORS = 50  # more sensors of a field are taken to have one limit
LIMIT_MARGIN = 2  # in standard deviations


class Tie(NamedTuple):
    """An extreme value that one sensor repeats.

    Attributes:
        observations: Those of the sensor's field.
        sensor_rows: All rows of the sensor in the table.
        rows: Those that have `value`.
        side: 1 for the highest value, -1 for the lowest.
    """

    observations: FieldObservations
    sensor_rows: np.ndarray
    rows: np.ndarray
    value: float
    side: int


def find_ties(problem: PDE, table: ObservationTable) -> list[Tie]:
    """Return the extreme values that the sensors of `table`, the data of `problem`, repeat."""
    ties = []
    for observations in collect_field_observations(problem, table):
        sensors = observations.sensor * (observations.sensor[-1] < MAX_SEPARATE_SENSORS)
        for sensor in np.unique(sensors):
            levels, counts = np.unique(observations.values[sensors == sensor], return_counts=True)
            rows = observations.all_rows[sensors[observations.observation_indices] == sensor]
            for side in (1, -1) if len(levels) > 1 else ():
                inward_counts = counts[::-side]
                index = np.argmax(inward_counts >= MIN_TIE_COUNT)
                is_extreme = inward_counts[:index].sum() <= np.ceil(MAX_SPIKE_FRACTION * len(rows))
                if is_extreme and inward_counts[index] >= MIN_TIE_COUNT:
                    value = float(levels[::-side][index])
                    tied_rows = rows[table.values[rows, observations.field] == value]
                    ties.append(Tie(observations, rows, tied_rows, value, side))
    return ties


def censor_readings(
    problem: PDE, table: ObservationTable, forward_model: LinearizedForwardModel
) -> tuple[ObservationTable, list[dict[str, Any]]]:
    """Return `table` with NaN for its censored readings, and a description of each limit.

    `forward_model` is the linearized fit of `problem`. A description has the keys `field`, `limit`,
    `side` ("upper" or "lower") and `count`, the number of readings at the limit.
    """
    if not (ties := find_ties(problem, table)):
        return table, []
    untied_values, values = table.values.copy(), table.values.copy()
    for tie in ties:
        untied_values[tie.rows, tie.observations.field] = np.nan
    estimate = estimate_parameters(problem, replace(table, values=untied_values), forward_model)
    counts: dict[tuple[int, float, int], int] = {}
    for observations, sensor_rows, rows, limit, side in ties:
        field = observations.field
        noise = estimate.noise[sensor_rows, field][estimate.inlier_mask[sensor_rows, field]]
        if not len(noise):
            continue
        sensitivity = forward_model.sensitivity[sensor_rows, field]
        predicted = forward_model.predicted[sensor_rows, field] + sensitivity @ estimate.step.change
        excess, deviation = side * (predicted - limit), np.median(noise)
        errors = np.linalg.norm(sensitivity @ estimate.step.covariance_factor, axis=1)
        is_beyond = excess > LIMIT_MARGIN * np.hypot(deviation, errors) + observations.resolution
        if (is_beyond & np.isin(sensor_rows, rows)).sum() >= MIN_TIE_COUNT:
            # A reading far inside the range still contradicts a prediction beyond the limit.
            reading_excess = side * (table.values[sensor_rows, field] - limit)
            is_near = excess > -LIMIT_MARGIN * deviation
            is_compatible = reading_excess > -(LIMIT_MARGIN**2) * deviation + np.minimum(excess, 0)
            values[sensor_rows[is_near & is_compatible], field] = np.nan
            counts[field, limit, side] = counts.get((field, limit, side), 0) + len(rows)
    descriptions = [
        {
            "field": problem.fields[field],
            "limit": limit,
            "side": "upper" if side > 0 else "lower",
            "count": count,
        }
        for (field, limit, side), count in counts.items()
    ]
    return replace(table, values=values), descriptions
