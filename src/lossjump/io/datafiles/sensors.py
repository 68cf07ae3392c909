"""Read a logger's table, which has one column per sensor, as one row per observation."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lossjump.core.pde.expressions import parse_number
from lossjump.errors import InputError
from lossjump.io.datafiles.columns import Columns, quote_text


@dataclass(frozen=True)
class Sensor:
    """The `field` that a sensor measures, and its `coordinates` on some or all of the axes."""

    field: str
    coordinates: dict[str, float]


def parse_coordinates(
    expressions: Mapping[str, str], axes: Sequence[str], constants: Mapping[str, Any]
) -> dict[str, float]:
    """Evaluate `expressions`, which map some of `axes` to text such as "L/2" in `constants`."""
    values = {}
    for axis, text in expressions.items():
        try:
            if axis not in axes:
                raise InputError(f"expected one of the axes {', '.join(axes)}")
            values[axis] = parse_number(text, constants)
        except InputError as error:
            raise InputError(f"at {quote_text(f'{axis} = {text.strip()}')}: {error}.") from None
    return values


def parse_sensor(
    name: str, text: str, axes: Sequence[str], fields: Sequence[str], constants: Mapping[str, Any]
) -> Sensor:
    """Return the sensor `name` from its description `text`, such as "T at x = L/2 and y = 0".

    `text` names one of `fields`, and coordinates on some of `axes` that may use `constants`.
    """
    context = f"sensor {quote_text(name)} is {quote_text(text)}"
    if name in axes:
        raise InputError(f"{context}, but {name} is an axis. Rename it, and use `columns`.")
    field, *assignments = re.split(r"\s+at\s+|\s+and\s+|,(?=\s*\w+\s*=)", text.strip())
    expressions = {
        axis.strip(): value
        for axis, _, value in (assignment.partition("=") for assignment in assignments)
    }
    if field not in fields or len(expressions.keys() & set(axes)) < len(assignments):
        raise InputError(
            f"{context}. Expected a field or definition ({', '.join(fields)}) and its position on "
            f"some of the axes ({', '.join(axes)}), such as `{fields[0]} at {axes[0]} = 0.5`."
        )
    return Sensor(field, parse_coordinates(expressions, axes, constants))


def stack_sensor_columns(
    columns: Columns, sensors: Mapping[str, Sensor], axes: Sequence[str], fields: Sequence[str]
) -> Columns:
    """Return `columns` with one row per observation, grouped by sensor in the order of `sensors`.

    The result has a column for each of `axes` and `fields`. A row is NaN in the fields that its
    sensor does not measure.
    """
    row_count, sensor_names = len(columns.line_numbers), list(sensors)

    def get_column(name: str, sensor: str) -> np.ndarray:
        coordinates = sensors[sensor].coordinates
        if name in axes and name not in coordinates:
            return columns.numbers[name]
        if name == sensors[sensor].field:
            return columns.numbers[sensor]
        return np.full(row_count, coordinates.get(name, np.nan))

    return Columns(
        {
            name: np.concatenate([get_column(name, sensor) for sensor in sensor_names])
            for name in (*axes, *fields)
        },
        np.tile(columns.line_numbers, len(sensor_names)),
        lambda name, row: columns.format_location(
            name if name in axes else sensor_names[row // row_count], row % row_count
        ),
        sensors=np.repeat(sensor_names, row_count),
    )
