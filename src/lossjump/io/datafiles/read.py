"""Read a data source as points and the values observed at them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from lossjump.core.observations import ObservationTable
from lossjump.core.time_axis import TimeAxis
from lossjump.errors import InputError
from lossjump.io.datafiles.columns import Columns, ColumnSpec, quote_all
from lossjump.io.datafiles.input_checks import reject_long_gaps, reject_missing_value_codes
from lossjump.io.datafiles.limits import Span, describe_span_violation, is_within_span
from lossjump.io.datafiles.load import load_columns
from lossjump.io.datafiles.sensors import parse_coordinates, parse_sensor, stack_sensor_columns
from lossjump.io.datafiles.source import DataSource
from lossjump.io.datafiles.time_column import TimeColumn
from lossjump.io.datafiles.time_conversion import convert_time, describe_axis, read_time
from lossjump.io.datafiles.time_units import parse_time_unit


@dataclass(frozen=True)
class DataReader:
    """Reads the data sources of one problem.

    Attributes:
        base_directory: The directory against which relative paths are resolved.
        axes: The problem's axis names, in the column order of the returned points.
        domain: Each axis' interval, if known. That of t determines the origin of timestamps.
        constants: The values that coordinates in the options `at` and `sensors` may refer to.
        time_axis: The defaults for each source's time options.
        inferred_axes: Each source read so far that has a column t, with its time axis.
    """

    base_directory: Path
    axes: Sequence[str]
    domain: Mapping[str, Span] | None = None
    constants: Mapping[str, Any] = field(default_factory=dict)
    time_axis: TimeAxis = field(default_factory=TimeAxis)
    inferred_axes: list[tuple[DataSource, TimeAxis]] = field(default_factory=list)

    def read_observations(
        self, source: DataSource, fields: Sequence[str], definitions: Sequence[str] = ()
    ) -> ObservationTable:
        """Return the rows of `source` in which at least one of `fields` is observed.

        Every coordinate is finite, and a missing value is NaN. `definitions` are those of `fields`
        that the problem defines by an expression.
        """
        axes, notes = self.axes, list[str]()
        with self._prefix_errors(source):
            sensors = {
                name: parse_sensor(name, text, axes, fields, self.constants)
                for name, text in source.sensors.items()
            }
            fixed_coordinates = parse_coordinates(source.at, axes, self.constants)
            positions = [fixed_coordinates | sensor.coordinates for sensor in sensors.values()] or [
                fixed_coordinates
            ]
            column_axes = [
                axis for axis in axes if any(axis not in position for position in positions)
            ]
            aliases = {name: name for name in sensors} | source.columns
            spec = ColumnSpec(
                column_axes, list(sensors or fields), aliases, definitions=definitions
            )
            columns = self._load_numeric_columns(source, spec, notes)
            for axis, coordinate in fixed_coordinates.items():
                columns.numbers[axis] = np.full(len(columns.line_numbers), coordinate)
            if sensors:
                columns = stack_sensor_columns(columns, sensors, axes, fields)
            rows = _build_observation_table(columns, axes, fields, notes)
            return replace(rows, noise=_build_noise_array(source, rows, fields))

    def read_function(
        self, source: DataSource, name: str, notes: list[str] | None = None
    ) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
        """Return the axes that the input `name` depends on, its distinct points and its values.

        The points are (row_count, axis_count) and the values (row_count,). What was skipped or
        interpreted in `source` is appended to `notes`.
        """
        notes = [] if notes is None else notes
        with self._prefix_errors(source):
            if source.sensors or source.noise or source.at:
                raise InputError(
                    "an input takes no `sensors`, `noise` or `at`. Choose with `columns`."
                )
            spec = ColumnSpec(self.axes, [name], source.columns, is_function=True)
            columns = self._load_numeric_columns(source, spec, notes)
            input_axes = tuple(axis for axis in self.axes if axis in columns.numbers)
            rows = _build_observation_table(columns, input_axes, [name], notes)
            reject_missing_value_codes(columns, name)
            # With several spatial axes, empty cells may mask the excluded regions.
            span = (self.domain or {}).get(input_axes[-1])
            if span and (len(input_axes) == 1 or input_axes[-1] == "t"):
                reject_long_gaps(columns, name, input_axes, span)
            _, first_indices, point_indices = np.unique(
                rows.points, axis=0, return_index=True, return_inverse=True
            )
            first_values = rows.values[first_indices[point_indices.ravel()], 0]
            if (is_conflicting := rows.values[:, 0] != first_values).any():
                point_text = format_point(input_axes, rows.points[is_conflicting.argmax()])
                raise InputError(
                    f"{name} has two values at {point_text}. Keep one, or name the missing axis in "
                    "`columns`."
                )
        rows = rows.select_rows(np.sort(first_indices))
        low, high = rows.values.min(), rows.values.max()
        notes.insert(
            0, f"{name}: {low:.6g} to {high:.6g}, starting at {columns.format_location(name, 0)}"
        )
        return input_axes, rows.points, rows.values[:, 0]

    def read_points(self, path: Path, time_axis: TimeAxis | None) -> np.ndarray:
        """Return the (row_count, axis_count) points in the file `path`, with t on `time_axis`."""
        with self._prefix_errors(source := DataSource(file=str(path))):
            spec = ColumnSpec(self.axes, [], {})
            columns = load_columns(source, self.base_directory, spec, [])
            if "t" in columns.numbers:
                column = create_time_column(columns, source, spec)
                columns.numbers["t"] = convert_time(column, time_axis, (self.domain or {}).get("t"))
            # A placeholder field marks every row as observed, so all coordinates are validated.
            columns.numbers[""] = np.zeros(len(columns.line_numbers))
            return _build_observation_table(columns, self.axes, [""], []).points

    def check_domain(self, points: np.ndarray, location: str) -> None:
        """Raise InputError, with the prefix `location`, if any of `points` is outside `domain`."""
        for (axis, span), coordinates in zip((self.domain or {}).items(), points.T, strict=False):
            if not is_within_span(coordinates, span):
                raise InputError(
                    f"{location}: {axis} {describe_span_violation(coordinates, span)}; check the "
                    "units, the columns and the domain"
                )

    @contextmanager
    def _prefix_errors(self, source: DataSource) -> Iterator[None]:
        """Re-raise an InputError or OSError as an InputError that starts with `source`'s name."""
        name = self.base_directory / source.file if source.file else source.name
        try:
            yield
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        except OSError as error:
            message = f"{name}: {error.strerror}. Check its path and permissions."
            raise InputError(message) from error

    def _load_numeric_columns(
        self, source: DataSource, spec: ColumnSpec, notes: list[str]
    ) -> Columns:
        """Return the columns of `source` that `spec` names, with t converted to numbers."""
        columns = load_columns(source, self.base_directory, spec, notes)
        if "t" not in columns.numbers:
            if source.start:
                raise InputError("`start` is for the axis t, which this file does not have.")
            return columns
        column, span = create_time_column(columns, source, spec), (self.domain or {}).get("t")
        t, axis = read_time(column, source, self.time_axis, span, spec.is_function)
        unit = parse_time_unit(column.unit_text)
        is_numeric = column.values.dtype.kind == "f"
        if not is_numeric or unit not in (None, axis.unit):
            notes[:] = [
                re.sub(r"^(Read t .*), without converting units", r"\1", note) for note in notes
            ]
            notes.append(
                f"Converted t from {unit} to {axis.unit}."
                if is_numeric
                else f"Counted t {describe_axis(axis)}."
            )
        columns.numbers["t"] = t
        self.inferred_axes.append((source, axis))
        return columns


def create_time_column(columns: Columns, source: DataSource, spec: ColumnSpec) -> TimeColumn:
    """Return the column t of `columns`, which were loaded from `source` with `spec`."""
    if source.table is not None:
        from lossjump.io.datafiles.in_memory import get_time_metadata  # pandas is slow to import

        unit, utc_offset = get_time_metadata(source.table, spec)
        return TimeColumn(replace(columns, units={"t": unit}), spec.axes, utc_offset)
    # A file with an epoch follows the CF conventions, whose decoded times are in UTC.
    return TimeColumn(columns, spec.axes, np.nan if columns.epoch is None else 0)


def format_point(axes: Sequence[str], point: np.ndarray) -> str:
    """Return `point`, which has one coordinate for each of `axes`, as "x = 1, t = 0.5"."""
    return ", ".join(f"{axis} = {value:.12g}" for axis, value in zip(axes, point, strict=True))


def _build_observation_table(
    columns: Columns, axes: Sequence[str], fields: Sequence[str], notes: list[str]
) -> ObservationTable:
    """Return the rows of `columns` that have a value of any of `fields`, with `notes` attached.

    Raises:
        InputError: There is no such row, or one has an infinite value or is not finite on `axes`.
    """
    points = np.column_stack([columns.numbers[axis] for axis in axes])
    nan_column = np.full(len(points), np.nan)
    values = np.column_stack([columns.numbers.get(name, nan_column) for name in fields])
    is_observed = ~np.isnan(values).all(axis=1)
    if not is_observed.any():
        raise InputError(f"every value of {', '.join(fields)} is a gap. Export it again.")
    for names, is_invalid, reason in (
        (axes, ~np.isfinite(points), "has no finite coordinate. Fill it in or remove it"),
        (fields, np.isinf(values), "has an infinite value. Correct it, or write nan"),
    ):
        is_invalid &= is_observed[:, None]
        if is_invalid.any():
            row, column = divmod(int(is_invalid.argmax()), len(names))
            point_text = format_point(axes, points[row])
            raise InputError(
                f"{columns.format_location(names[column], row)}: the point {point_text} {reason}."
            )
    if not is_observed.all():
        notes.append(f"Skipped points with no observed value: {(~is_observed).sum():,}.")
    rows = ObservationTable(
        points, values, line_numbers=columns.line_numbers, sensors=columns.sensors
    ).select_rows(is_observed)
    for name, missing_count in zip(fields, np.isnan(rows.values).sum(axis=0), strict=True):
        if missing_count == len(rows):
            notes.append(f"{name} is not observed.")
        elif missing_count and rows.sensors is None:
            notes.append(f"{name} has gaps at {missing_count:,} of {len(rows):,} points.")
    return replace(rows, notes=tuple(notes))


def _build_noise_array(
    source: DataSource, rows: ObservationTable, fields: Sequence[str]
) -> np.ndarray | None:
    """Return the standard deviations that `source.noise` gives, in the shape of `rows.values`.

    An entry is NaN if its noise is unknown or its value is missing. None if the option is unset.
    """
    if not source.noise:
        return None
    names = [*fields, *source.sensors]
    if unknown_names := [name for name in source.noise if name not in names]:
        raise InputError(
            f"`noise` has {quote_all(unknown_names)} where one of {', '.join(names)} belongs."
        )
    noise = np.tile([source.noise.get(name, np.nan) for name in fields], (len(rows), 1))
    for sensor in source.noise.keys() & source.sensors.keys():
        noise[rows.sensors == sensor] = source.noise[sensor]
    return np.where(np.isnan(rows.values), np.nan, noise)
