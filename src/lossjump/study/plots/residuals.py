"""Panels of the data residuals, measurement minus solution, which the report calls the misfit."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from lossjump.analysis.plots.style import BLACK, BLUE, PALETTE
from lossjump.core.inference.diagnostics import get_sensor_name
from lossjump.core.inference.field_observations import FieldObservations, collect_field_observations
from lossjump.study.plots.panels import (
    AXES_BOTTOM,
    MAX_PLOTTED_POINTS,
    Panel,
    plot_scattered_values,
    select_plotted_axes,
)
from lossjump.study.results import StudyResults

MAX_SENSORS_PER_PANEL = 20
_MAX_LABEL_LENGTH = 18


def mask_outliers(results: StudyResults) -> np.ndarray:
    """Return the measured values in `results`, (rows, fields), with NaN for each outlier."""
    values = results.data.measured.values.copy()
    for outlier in results.diagnostics.get("outliers", []):
        values[outlier["row"], results.problem.fields.index(outlier["field"])] = np.nan
    return values


def generate_residual_panels(results: StudyResults) -> Iterator[Panel]:
    """Yield the residuals of each measured field in `results`, by axis, sensor and position."""
    problem = results.problem
    for observations in collect_field_observations(problem, results.data.measured):
        field = _FieldResiduals(results, observations)
        varying_axes = np.flatnonzero(np.ptp(field.points, axis=0)).tolist() or [0]
        if field.has_sensor_colors and observations.time is not None and len(problem.axes) > 1:
            caption = f"The readings of {field.name} by sensor, with the answer."
            yield Panel(caption, field.plot_time_series)
        for axis_index in sorted(varying_axes, key=lambda index: problem.axes[index] != "t"):
            caption = f"The misfit of {field.name} by {problem.axes[axis_index]}."
            yield Panel(caption, partial(field.plot_along_axis, axis_index=axis_index))
        sensor_count = observations.sensor[-1] + 1
        if 1 < sensor_count <= MAX_SENSORS_PER_PANEL:
            caption = f"The misfit of {field.name} by sensor: its mean and standard deviation."
            yield Panel(caption, field.plot_sensor_statistics)
        if len(varying_axes) > 1 and not field.has_sensor_colors:
            draw = partial(
                plot_scattered_values,
                problem=problem,
                axis_indices=select_plotted_axes(problem, varying_axes),
                length_axes=results.length_axes,
                points=field.points,
                values=field.residuals,
            )
            yield Panel(f"The misfit of {field.name} at each reading.", draw)


class _FieldResiduals:
    """The residuals of one field's `observations`, on a random subset of their inliers."""

    def __init__(self, results: StudyResults, observations: FieldObservations) -> None:
        self.problem, table = results.problem, results.data.measured
        self.name = self.problem.fields[observations.field]
        self.noise_std = results.diagnostics.get("noise", {}).get(self.name, {}).get("deviation")
        values = mask_outliers(results)[observations.rows, observations.field]
        self.outlier_points = table.points[observations.rows[np.isnan(values)]]
        inliers = np.random.default_rng(0).permutation(np.flatnonzero(np.isfinite(values)))
        subset = np.sort(inliers[:MAX_PLOTTED_POINTS])
        self.points = table.points[observations.rows[subset]]
        self.sensor_indices = observations.sensor[subset]
        self.predictions = results.predict_solution(self.points)[:, observations.field]
        self.residuals = values[subset] - self.predictions
        first_indices = np.unique(observations.sensor, return_index=True)[1]
        self.sensor_labels = [
            _truncate_label(get_sensor_name(self.problem, table, row))
            for row in observations.rows[first_indices[:MAX_SENSORS_PER_PANEL]]
        ]
        sensor_count = len(self.sensor_labels)
        is_time_series = observations.is_sequential and observations.time is not None
        self.has_sensor_colors = (sensor_count > 1 or is_time_series) and sensor_count <= len(
            PALETTE
        )

    def _iterate_sensors(self) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
        """Yield a mask of `self.points` and a marker style for each colour."""
        style = {"marker": ".", "linestyle": "", "markersize": 4, "rasterized": True}
        if not self.has_sensor_colors or len(self.sensor_labels) < 2:
            yield np.ones(len(self.sensor_indices), bool), style | {"color": BLUE}
            return
        for index, label in enumerate(self.sensor_labels):
            # matplotlib omits a label that starts with an underscore, hence the leading space.
            sensor_style = style | {"color": PALETTE[index], "label": f" {label}"}
            yield self.sensor_indices == index, sensor_style

    def plot_time_series(self, ax: Axes) -> None:
        """Plot each sensor's measurements against time, with the solution as a line."""
        times = self.points[:, self.problem.axes.index("t")]
        for mask, style in self._iterate_sensors():
            ax.plot(times[mask], (self.predictions + self.residuals)[mask], **style)
            ax.plot(times[mask], self.predictions[mask], color=BLACK, linewidth=0.7)
        ax.set(xlabel="t", ylabel=self.name)

    def plot_along_axis(self, ax: Axes, axis_index: int) -> None:
        """Plot the residuals along `axis_index`, over a band of ±2 noise standard deviations."""
        if self.noise_std:
            ax.axhspan(-2 * self.noise_std, 2 * self.noise_std, color="#e8e8e8", linewidth=0)
        ax.axhline(0, color=BLACK, linewidth=0.6)
        for mask, style in self._iterate_sensors():
            ax.plot(self.points[mask, axis_index], self.residuals[mask], **style)
        if len(self.outlier_points):
            # Outliers are marked along the top edge, because their values would set the scale.
            x = self.outlier_points[:MAX_PLOTTED_POINTS, axis_index]
            style = {"transform": ax.get_xaxis_transform(), "clip_on": False}
            ax.plot(x, np.full(len(x), 0.98), "x", color=BLACK, label="outlier", **style)
        ax.set(xlabel=self.problem.axes[axis_index], ylabel=f"misfit of {self.name}")

    def plot_sensor_statistics(self, ax: Axes) -> None:
        """Plot the mean and the standard deviation of each sensor's residuals."""
        for index in np.unique(self.sensor_indices):
            residuals = self.residuals[self.sensor_indices == index]
            color = PALETTE[index if self.has_sensor_colors else 0]
            ax.errorbar(
                residuals.mean(), index, xerr=residuals.std(), fmt="o", color=color, capsize=3
            )
        ax.axvline(0, color=BLACK, linewidth=0.6)
        labels = self.sensor_labels
        ax.set_yticks(range(len(labels)), labels, fontsize=10)
        ax.set(xlabel=f"misfit of {self.name}", ylim=(len(labels) - 0.5, -0.5))
        left_margin = min(0.06 + 0.018 * max(map(len, labels)), 0.45)
        ax.set_position((left_margin, AXES_BOTTOM, 0.96 - left_margin, 0.82))


def _truncate_label(label: str) -> str:
    """Return `label` with printable characters only, and with its middle elided if it is long."""
    label = "".join(character if character.isprintable() else " " for character in label)
    if len(label) <= _MAX_LABEL_LENGTH:
        return label
    return f"{label[:8]}\N{HORIZONTAL ELLIPSIS}{label[-9:]}"
