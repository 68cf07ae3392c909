"""Figures that record the numbers they plot, so that each is saved with its source data."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from lossjump.analysis.plots.axes import add_colorbar
from lossjump.analysis.plots.style import create_figure

MAX_PLOTTED_FREQUENCY = 20


@dataclass(frozen=True)
class FigureWithData:
    """A `figure` and the table `data` of the numbers that it plots."""

    figure: Figure
    data: pd.DataFrame

    def save(self, paths: Sequence[Path]) -> None:
        """Write each of `paths`: the data if its suffix is .csv, and otherwise the figure."""
        for path in paths:
            if path.suffix == ".csv":
                self.data.to_csv(path, index=False, float_format="%.7g")
            else:
                self.figure.savefig(path)
                # The first save has solved the layout, which is most of the cost.
                self.figure.set_layout_engine("none")


class FigureBuilder:
    """Draws on a figure of `width` by `height` inches under `title`, and records the numbers.

    In each plotting method, `ax` is the axes to draw on, `panel` is its name in the recorded
    table, and `style` is passed to `Axes.plot`.
    """

    def __init__(self, title: str, width: float, height: float) -> None:
        self.figure = create_figure(title, width, height)
        self._tables: list[pd.DataFrame] = []

    def create_subfigures(
        self, row_count: int, column_count: int, **options: Any
    ) -> list[SubFigure]:
        """Return `row_count` by `column_count` subfigures, row-major. `options` set their sizes."""
        return list(self.figure.subfigures(row_count, column_count, squeeze=False, **options).flat)

    def build_figure(self) -> FigureWithData:
        """Return the figure with a table of `panel`, `series` and the numbers recorded so far."""
        tables = self._tables or [pd.DataFrame(columns=["panel", "series"])]
        return FigureWithData(self.figure, pd.concat(tables, ignore_index=True))

    def plot_line(
        self, ax: Axes, panel: str, label: str, x: ArrayLike, y: ArrayLike, **style: Any
    ) -> None:
        """Plot `y` against `x`. `label` names the line in the legend and in the table.

        It is drawn on `ax`, and its rows in the table are labelled `panel`.
        """
        ax.plot(x, y, label=label, **style)
        self._record_series(panel, label, x=np.asarray(x), y=np.asarray(y))

    def plot_median_curve(
        self,
        ax: Axes,
        panel: str,
        series_name: str,
        curves: Sequence[pd.DataFrame],
        **style: Any,
    ) -> None:
        """Plot the median of `curves` on a logarithmic y axis, in a band from minimum to maximum.

        Each curve has the columns `x` and `y`. Curves are aligned by their index and may differ in
        length. `series_name` names the result in the table. `style` must include `color`. It is
        drawn on `ax`, and its rows in the table are labelled `panel`.
        """
        x = pd.concat([curve["x"] for curve in curves], axis=1, sort=True).median(axis=1)
        y_by_curve = pd.concat([curve["y"] for curve in curves], axis=1, sort=True)
        y, low, high = y_by_curve.median(axis=1), y_by_curve.min(axis=1), y_by_curve.max(axis=1)
        ax.plot(x, y, **style)
        if len(curves) > 1:
            ax.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=0)
        ax.set_yscale("log")
        self._record_series(panel, series_name, x=x, y=y, low=low, high=high)

    def plot_heatmap(
        self,
        ax: Axes,
        panel: str,
        points: np.ndarray,
        values: np.ndarray,
        color_limit: float | None = None,
    ) -> None:
        """Plot `values`, (x_count, t_count), at `points`, (x_count, t_count, 2), with t horizontal.

        With `color_limit`, the colour map is diverging, from -color_limit to color_limit. Otherwise
        the values are magnitudes, and it is sequential from 0. It is drawn on `ax`, and its rows in
        the table are labelled `panel`.
        """
        x, t = points[:, 0, 0], points[0, :, 1]
        color_options: dict[str, Any] = {"cmap": "magma", "vmin": 0}
        if color_limit:
            color_options = {"cmap": "RdBu_r", "vmin": -color_limit, "vmax": color_limit}
        image = ax.pcolormesh(t, x, values, shading="nearest", rasterized=True, **color_options)
        add_colorbar(ax, image)
        ax.set(xlabel="$t$", ylabel="$x$", xlim=(t[0], t[-1]), ylim=(x[0], x[-1]))
        x_values, t_values = points.reshape(-1, 2).T
        self._record_series(panel, "field", x=t_values, y=x_values, value=values.ravel())

    def plot_spectrum(
        self, ax: Axes, panel: str, label: str, amplitudes: np.ndarray, **style: Any
    ) -> None:
        """Plot `amplitudes`, indexed by frequency, up to MAX_PLOTTED_FREQUENCY under `label`.

        It is drawn on `ax`, and its rows in the table are labelled `panel`.
        """
        amplitudes = amplitudes[: MAX_PLOTTED_FREQUENCY + 1]
        self.plot_line(ax, panel, label, np.arange(len(amplitudes)), amplitudes, **style)
        ax.set_yscale("log")
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))

    def _record_series(self, panel: str, series_name: str, **columns: Any) -> None:
        self._tables.append(pd.DataFrame({"panel": panel, "series": series_name, **columns}))
