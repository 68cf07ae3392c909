"""The data as residual rows, with weights that make them robust to outliers."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from lossjump.core.models.jets import VALUE_JETS
from lossjump.core.observations import ObservationTable
from lossjump.core.residuals.system import DataResiduals
from lossjump.core.task import Task

TYPICAL_QUANTILE = 0.9  # of the absolute misfits
MAX_NEIGHBOR_MISFIT = 0.3  # in the network's units
CAUCHY_SCALE = 10  # times the typical misfit
_MIN_CAUCHY_WIDTH = 1e-150  # avoids 0 / 0 where the fit is exact


def create_data_residuals(task: Task, rows: ObservationTable) -> DataResiduals:
    """Return the misfits of the model of `task` at `rows`, with the scale 1 where observed."""
    scaled, template = task.units.normalize_observations(rows), task.tensor_template
    arrays = (scaled.points, np.nan_to_num(scaled.values), np.isfinite(scaled.values))
    points, targets, mask = (template.new_tensor(np.ascontiguousarray(a.T)) for a in arrays)
    return DataResiduals(
        task.create_evaluator(VALUE_JETS), points, targets, mask, len(task.problem.unknowns)
    )


@dataclass(frozen=True)
class Observations:
    """The data's `residuals`, and in `neighbors` those of the nearest other row to each."""

    residuals: DataResiduals
    neighbors: DataResiduals

    @classmethod
    def from_rows(cls, task: Task, rows: ObservationTable) -> "Observations":
        """Return `rows`, which are in the user's units, in those of `task`."""
        residuals = create_data_residuals(task, rows)
        points = residuals.points.T.cpu().numpy()
        nearest = KDTree(points).query(points, k=[min(2, len(points))])[1][:, 0]
        indices = torch.as_tensor(nearest, device=residuals.points.device)
        return cls(residuals, residuals.select_points(indices))

    def select_rows(self, indices: Tensor | slice) -> "Observations":
        """Return the rows at `indices`."""
        return Observations(
            self.residuals.select_points(indices), self.neighbors.select_points(indices)
        )

    def sample_rows(self, size: int, generator: torch.Generator) -> "Observations":
        """Return a stratified sample of `size` rows from `generator`, or all if there are fewer."""
        row_count = self.residuals.points.shape[1]
        if row_count <= size:
            return self
        offsets = self.residuals.points.new_empty(size).uniform_(generator=generator)
        positions = (torch.arange(size, device=offsets.device) + offsets) * (row_count / size)
        return self.select_rows(positions.long().clamp(max=row_count - 1))

    def apply_robust_weights(self, parameters: Tensor) -> tuple[DataResiduals, Tensor]:
        """Weight each row by Cauchy's function of its misfit at `parameters`.

        A row's typical misfit is the larger of its field's ninth decile and its neighbor's misfit.
        So an isolated spike gets no weight, and the rows in a thin layer keep theirs.

        Returns:
            The weighted residuals, whose squares sum to each field's mean square; and those mean
            squares, (fields,), with NaN for a field that is not observed.
        """
        residuals = self.residuals
        misfit = (
            residuals.compute_differences(parameters).abs().where(residuals.scale != 0, torch.nan)
        )
        decile = misfit.nanquantile(TYPICAL_QUANTILE, dim=1, keepdim=True, interpolation="lower")
        neighbor_misfit = (
            self.neighbors.scale * self.neighbors.compute_differences(parameters)
        ).abs()
        typical = torch.maximum(decile, neighbor_misfit.clamp(max=MAX_NEIGHBOR_MISFIT))
        scale = (1 + (misfit / (CAUCHY_SCALE * typical + _MIN_CAUCHY_WIDTH)) ** 2) ** -1
        scale = (scale / scale.square().nansum(1, keepdim=True).sqrt()).nan_to_num(0.0)
        mean_squares = (scale * misfit).square().nansum(1).where(scale.any(1), torch.nan)
        return replace(residuals, scale=scale), mean_squares
