"""The public model class: a trained network that also accepts tables, dates and durations."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lossjump.core.models.trained import TrainedNetwork
from lossjump.errors import InputError
from lossjump.io.datafiles.columns import Columns, ColumnSpec, extract_unit
from lossjump.io.datafiles.limits import COORDINATE_TOLERANCE
from lossjump.io.datafiles.time_column import TimeColumn
from lossjump.io.datafiles.time_conversion import convert_time

if TYPE_CHECKING:
    import pandas as pd

CONFIDENCE_LEVEL = 0.95


class TrainedModel(TrainedNetwork):
    """Takes points as an array, or as a DataFrame or dict with a column for each axis.

    Columns are matched by name as in a data file, and t is converted to the model's time axis.

    Args:
        checkpoint: The contents of a checkpoint in the current format.

    Attributes:
        experiments: For each experiment, the model's name of each of its fields, definitions and
            fitted constants, such as {"low": {"A": "A_low"}}.
    """

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        super().__init__(checkpoint)
        self.experiments: dict[str, dict[str, str]] = checkpoint.get("experiments", {})

    @property
    def coverage_factor(self) -> float:
        """The multiple of a standard error that gives a 95% band, from Student's t distribution."""
        from scipy.special import stdtrit  # slow to import

        dof = self.bands.residual_dof if self.bands else np.inf
        return float(stdtrit(dof, (1 + CONFIDENCE_LEVEL) / 2))

    def predict(
        self, points: Any, *, experiment: str | None = None, extrapolate: bool = False
    ) -> "pd.DataFrame":
        """Return the axes, the fields, the definitions and, after a fit, each `<name>_std`.

        Args:
            points: As in a call of the model. Each gives a row, and a DataFrame keeps its index.
            experiment: Selects one experiment's columns, under the names in the problem file.
            extrapolate: Whether to evaluate outside the domain, and in cuts, which are else NaN.

        Raises:
            InputError: `experiment` is unknown, or a point is outside the domain.
        """
        import pandas as pd  # slow to import

        rows = self.convert_points(points).detach().reshape(-1, len(self.axes))
        coordinates = rows.cpu().double().numpy()
        is_selected = np.ones(len(rows), bool)
        if not extrapolate:
            self.check_domain(rows)
            is_selected = self.compute_inside_mask(coordinates, COORDINATE_TOLERANCE)
        index = points.index if isinstance(points, pd.DataFrame) else None
        return pd.DataFrame(self.compute_columns(coordinates, is_selected, experiment), index)

    def compute_columns(
        self, points: np.ndarray, is_selected: np.ndarray, experiment: str | None = None
    ) -> dict[str, np.ndarray]:
        """Return the columns of `predict` at `points`, (n, axes), for `experiment` or for all.

        The outputs are NaN in the rows where the mask `is_selected` is False.
        """
        if experiment is not None and experiment not in self.experiments:
            expected = f"expected one of {', '.join(self.experiments)}"
            raise InputError(
                f"experiment = {experiment!r}: "
                + (expected if self.experiments else "the problem has no `experiments`")
            )
        values, errors = self.compute_outputs(points[is_selected])
        if experiment is not None:
            names = {merged: name for name, merged in self.experiments[experiment].items()}
            values, errors = (
                {names[merged]: column for merged, column in each.items() if merged in names}
                for each in (values, errors)
            )
        columns = dict(zip(self.axes, points.T, strict=True))
        for name, column in [*values.items(), *((f"{n}_std", c) for n, c in errors.items())]:
            if name not in columns:  # the user's own name u_std takes precedence
                columns[name] = np.full(len(points), np.nan)
                columns[name][is_selected] = column
        return columns

    def compute_inside_mask(self, points: np.ndarray, tolerance: float) -> np.ndarray:
        """Return which `points` are within `tolerance` times an axis's length of the region.

        A point on a cut's edge is thus inside, however it was rounded.
        """
        is_inside = self.contains(points)
        if self.domain:
            steps = tolerance * np.diag([np.ptp(self.domain[axis]) for axis in self.axes])
            for step in (*steps, *-steps):
                is_inside[~is_inside] = self.contains(points[~is_inside] + step)
        return is_inside

    def convert_points(self, points: Any) -> Tensor:
        """Return `points` as a tensor (..., axes). Columns that are tensors keep their graph."""
        if hasattr(points, "keys"):
            return self._convert_table(points)
        return super().convert_points(points)

    def _convert_table(self, table: Any) -> Tensor:
        from lossjump.io.datafiles import in_memory  # pandas is slow to import

        labels, columns = in_memory.list_columns(table)
        # A field's column, such as T, must not be matched to the axis t.
        indices = ColumnSpec(self.axes, self.fields, {}).find_columns(labels, "column")
        if missing := [axis for axis in self.axes if axis not in indices]:
            raise InputError(f"expected a column for each axis; there is none for {missing[0]}")
        values = {
            axis: columns[indices[axis]]
            if torch.is_tensor(columns[indices[axis]])
            else in_memory.convert_column(labels, columns, indices[axis], axis == "t", None)
            for axis in self.axes
        }
        try:
            shape = np.broadcast_shapes(*(tuple(column.shape) for column in values.values()))
        except ValueError:
            shapes = ", ".join(f"{axis} {tuple(column.shape)}" for axis, column in values.items())
            raise InputError(f"expected columns of one shape; got {shapes}") from None
        if isinstance(values.get("t"), np.ndarray) and values["t"].size:
            utc_offset = in_memory.get_utc_offset(columns[indices["t"]])
            values["t"] = self._convert_time(values, labels[indices["t"]], utc_offset)
        points = self.weights.new_empty((*shape, len(self.axes)))
        for index, axis in enumerate(self.axes):
            points[..., index] = self.convert_array(values[axis])
        return points

    def _convert_time(self, values: dict[str, Any], label: str, utc_offset: float) -> np.ndarray:
        """Return `values["t"]`, from the column `label`, as numbers on the model's time axis."""
        shape = values["t"].shape
        flat_columns = {
            axis: column.ravel()
            for axis, column in values.items()
            if isinstance(column, np.ndarray) and column.shape == shape
        }
        if flat_columns["t"].dtype.kind in "biu":
            flat_columns["t"] = flat_columns["t"].astype(float)
        columns = Columns(
            flat_columns,
            np.empty(0, int),
            lambda _, row: f"position {row}, column {label!r}",
            units={"t": extract_unit(label)},
        )
        column, span = TimeColumn(columns, self.axes, utc_offset), (self.domain or {}).get("t")
        return convert_time(column, self.time_axis, span).reshape(shape)
