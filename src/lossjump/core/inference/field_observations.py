"""One field's deduplicated observations, sorted by sensor and then by time."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from lossjump.core.observations import ObservationTable
from lossjump.core.pde.problem import PDE

# From this mean number of distinct times per location, each location counts as a sensor.
MIN_OBSERVATIONS_PER_SENSOR = 8
# Rows are duplicates if this fraction of the repeated points also repeat their value.
MIN_DUPLICATE_FRACTION = 0.9
WINSORIZATION_QUANTILES = (0.02, 0.98)

# Quantized values have at least this many distinct levels, and at most this many per observation.
MIN_LEVEL_COUNT = 3
MAX_DISTINCT_FRACTION = 0.9
# A gap between levels under this fraction of the spread is floating-point error.
MIN_RELATIVE_GAP = 1e-9
# This quantile of the gaps is the candidate quantization step.
STEP_QUANTILE = 0.1
# It is accepted if, of the gaps under MAX_GAP_STEPS steps, MIN_ON_GRID_FRACTION lie within
# ON_GRID_TOLERANCE of a whole number of steps.
MAX_GAP_STEPS = 5.5
MIN_ON_GRID_FRACTION = 0.9
ON_GRID_TOLERANCE = 0.1


@dataclass(frozen=True)
class FieldObservations:
    """The m observations of one field. A duplicate of a row is not a further observation.

    Attributes:
        field: The field's index.
        rows: (m,). Each observation's row in the table.
        all_rows: Every row that has a value of this field, duplicates included.
        observation_indices: For each of `all_rows`, the index of its observation.
        values: (m,). The observed values.
        coordinates: (m, axes), scaled to [0, 1].
        sensor: (m,). Sensor indices, ascending from 0.
        time: (m,), ascending for each sensor; None if the observations form no time series.
        is_sequential: Whether an observation's neighbors are those just before and after it.
    """

    field: int
    rows: np.ndarray
    all_rows: np.ndarray
    observation_indices: np.ndarray
    values: np.ndarray
    coordinates: np.ndarray
    sensor: np.ndarray
    time: np.ndarray | None
    is_sequential: bool

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def spread(self) -> float:
        """The values' standard deviation, winsorized against outliers. It is never 0."""
        low, high = np.quantile(self.values, WINSORIZATION_QUANTILES, method="nearest")
        return float(np.clip(self.values, low, high).std() or abs(high) or 1.0)

    @cached_property
    def resolution(self) -> float:
        """The quantization step of the values, or 0 if none is detected."""
        levels = np.unique(self.values)
        if len(levels) < MIN_LEVEL_COUNT or len(levels) > MAX_DISTINCT_FRACTION * len(self):
            return 0.0
        gaps = np.diff(levels)
        gaps = gaps[gaps > MIN_RELATIVE_GAP * self.spread]
        step = np.quantile(gaps, STEP_QUANTILE, method="lower")
        multiples = gaps[gaps < MAX_GAP_STEPS * step] / step
        on_grid_fraction = np.mean(np.abs(multiples - multiples.round()) < ON_GRID_TOLERANCE)
        return float(step) if on_grid_fraction >= MIN_ON_GRID_FRACTION else 0.0

    def find_neighbors(self, indices: np.ndarray, count: int) -> np.ndarray:
        """Return the `count` observations nearest to each of `indices`, itself excluded.

        The shape is (len(indices), min(count, m - 1)).
        """
        count = min(count, len(self) - 1)
        if not self.is_sequential:
            return self._tree.query(self.coordinates[indices], k=list(range(2, count + 2)))[1]
        first = np.searchsorted(self.sensor, self.sensor[indices], "left")
        last = np.searchsorted(self.sensor, self.sensor[indices], "right") - 1
        start = np.maximum(np.minimum(indices - count // 2, last - count), first)
        window = np.minimum(start, len(self) - 1 - count)[:, None] + np.arange(count)
        return window + (window >= indices[:, None])

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.coordinates, balanced_tree=False)


def collect_field_observations(problem: PDE, table: ObservationTable) -> list[FieldObservations]:
    """Return the observations of each field of `problem` that has a value in `table`."""
    observed_mask = np.isfinite(table.values)
    return [
        _build_observations(problem, table, int(field), np.flatnonzero(observed_mask[:, field]))
        for field in np.flatnonzero(observed_mask.any(axis=0))
    ]


def _build_observations(
    problem: PDE, table: ObservationTable, field: int, rows: np.ndarray
) -> FieldObservations:
    """Group the values of `field` at `rows` of `table` by sensor, and drop duplicates."""
    coordinates = (table.points[rows] - problem.low) / np.subtract(problem.high, problem.low)
    is_time_axis = np.array([axis == "t" for axis in problem.axes])
    time = coordinates[:, is_time_axis].sum(axis=1)
    if table.sensors is None:
        sensor_ids, has_sensors = np.zeros(len(rows), int), False
    else:
        sensor_ids, has_sensors = _compute_dense_ranks(table.sensors[rows]), True
    location_ids = _compute_dense_ranks(sensor_ids, *coordinates[:, ~is_time_axis].T)
    point_ids = _compute_dense_ranks(location_ids, time)
    point_count, location_count = point_ids.max() + 1, location_ids.max() + 1
    if is_time_axis.any() and point_count >= MIN_OBSERVATIONS_PER_SENSOR * location_count:
        sensor_ids, has_sensors = location_ids, True

    # Replicate measurements at a point agree only occasionally, whereas duplicates always do.
    values = table.values[rows, field]
    repeat_count = len(rows) - point_count
    observation_ids = _compute_dense_ranks(point_ids, values) if repeat_count else point_ids
    duplicate_count = len(rows) - observation_ids.max() - 1
    if duplicate_count < MIN_DUPLICATE_FRACTION * repeat_count:
        observation_ids = np.arange(len(rows))
    indices = np.unique(observation_ids, return_index=True)[1]
    indices = indices[np.lexsort((point_ids[indices], time[indices], sensor_ids[indices]))]
    index_by_id = np.argsort(observation_ids[indices])

    is_time_series = len(np.unique(time)) >= max(
        MIN_OBSERVATIONS_PER_SENSOR, 0 if has_sensors else len(indices) / 2
    )
    return FieldObservations(
        field=field,
        rows=rows[indices],
        all_rows=rows,
        observation_indices=index_by_id[observation_ids],
        values=values[indices],
        coordinates=coordinates[indices],
        sensor=sensor_ids[indices],
        time=time[indices] if is_time_series else None,
        is_sequential=(has_sensors and is_time_series)
        or int(np.count_nonzero(np.ptp(coordinates, axis=0))) <= 1,
    )


def _compute_dense_ranks(*columns: np.ndarray) -> np.ndarray:
    """Return each row's index among the distinct rows of `columns`, in lexicographic order."""
    ranks = np.zeros(len(columns[0]), int)
    for column in columns:
        if (column != column[0]).any():
            levels, inverse = np.unique(column, return_inverse=True)
            keys = ranks * len(levels) + inverse
            ranks = np.unique(keys, return_inverse=True)[1] if ranks.any() else inverse
    return ranks
