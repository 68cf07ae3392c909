"""Tables of observations, and their split into training, validation and scoring rows."""

from dataclasses import dataclass, field, replace

import numpy as np

from lossjump.core.time_axis import TimeAxis

MAX_SCORED_ROWS = 20_000
# How far a point may lie outside the domain, as a fraction of the axis length. Files round their
# coordinates: 3.1416 is the end of [0, pi].
DOMAIN_TOLERANCE = 1e-3


@dataclass(frozen=True)
class ObservationTable:
    """Field values at n points, one row per point.

    Attributes:
        points: Coordinates, (n, axes).
        values: Field values, (n, fields). NaN where a field is not observed.
        shape: The shape of the grid if `points` form one, else ().
        notes: Messages for the user from reading the table.
        line_numbers: Each row's line in a text file, or else its index in the source, (n,).
        sensors: The name of each row's sensor, (n,).
        noise: Standard deviations stated by the user, (n, fields). NaN where none is stated.
        experiments: The name of each row's experiment, (n,).
    """

    points: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()
    line_numbers: np.ndarray | None = None
    sensors: np.ndarray | None = None
    noise: np.ndarray | None = None
    experiments: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.points)

    def select_rows(self, selection: np.ndarray) -> "ObservationTable":
        """Return the rows that `selection`, a mask or indices, selects, without shape or notes."""
        arrays = {
            name: value[selection]
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray)
        }
        return replace(self, shape=(), notes=(), **arrays)

    def subsample_rows(self, max_row_count: int) -> "ObservationTable":
        """Return at most `max_row_count` rows in their original order, drawn with a fixed seed."""
        if len(self) <= max_row_count:
            return self
        indices = np.random.default_rng(0).choice(len(self), max_row_count, replace=False)
        return self.select_rows(np.sort(indices))


@dataclass(frozen=True)
class Dataset:
    """The observations of one run, in the user's units.

    `training`, `validation` and `held_out` partition `measured`. Without data, none of the four
    has rows.

    Attributes:
        measured: All observations, in their original order.
        training: The rows that pretraining fits.
        scoring: The rows on which the error is computed: the true solution if `truth_known`, else
            `held_out`, else points with NaN values.
        truth_known: Whether the problem has a solution or a reference.
        validation: The rows that decide when pretraining stops.
        held_out: The rows that pretraining never uses.
        dense: The solution between the points of a coarse training grid.
        time_axis: The mapping from the timestamps of the data and the inputs to t.
        source_digests: The SHA-256 digests of the files of the data and the inputs.
    """

    measured: ObservationTable
    training: ObservationTable
    scoring: ObservationTable
    truth_known: bool
    validation: ObservationTable | None = None
    held_out: ObservationTable | None = None
    dense: ObservationTable | None = None
    time_axis: TimeAxis = field(default_factory=TimeAxis)
    source_digests: tuple[str, ...] = ()
