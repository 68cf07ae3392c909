"""Training curves of stored runs, aggregated over seeds."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from lossjump.analysis.plots.axes import format_epoch_axis, format_power_of_ten
from lossjump.analysis.plots.builder import FigureBuilder
from lossjump.analysis.plots.style import (
    BLACK,
    ERROR_COLOR,
    GREEN,
    GREY,
    MODEL_LOSS_COLOR,
    PURPLE,
    SKY,
)
from lossjump.paper.analysis.runs import RunCollection
from lossjump.workflow.store.results import StoredRun

_SECONDARY_BRANCH_COLORS = (GREEN, PURPLE, SKY, BLACK)


class RunFigureBuilder(FigureBuilder):
    """A `FigureBuilder` that also plots the histories of stored runs."""

    def plot_history(
        self,
        ax: Axes,
        panel: str,
        runs: Sequence[StoredRun],
        column: str,
        *,
        x_column: str = "epoch",
        from_switch: bool = False,
        normalize: bool = False,
        max_epoch: float = np.inf,
        **style: Any,
    ) -> None:
        """Plot the median and range of a history column, with a cross where a run diverged.

        Args:
            ax: The axes to draw on.
            panel: The name of `ax` in the recorded table.
            runs: One run per seed.
            column: The history column on the y axis.
            x_column: The history column on the x axis.
            from_switch: Count epochs from each run's first row.
            normalize: Divide each run's `column` by its value in the first row.
            max_epoch: The last epoch to plot.
            style: Keywords for `Axes.plot`, including `color`.
        """
        curves = []
        for run in runs:
            history = run.history[run.history["epoch"] <= max_epoch]
            if from_switch:
                history = history.assign(epoch=history["epoch"] - history["epoch"].iloc[0])
            y = history[column] / (history[column].iloc[0] if normalize else 1)
            curve = pd.DataFrame({"x": history[x_column], "y": y}).set_index(history["epoch"])
            curves.append(curve)
            if run.diverged:
                _mark_divergence(ax, curve["x"].iloc[-1], curve["y"].iloc[-1], style["color"])
        self.plot_median_curve(ax, panel, f"{runs[0].name} {column}", curves, **style)

    def plot_losses(self, ax: Axes, runs: RunCollection, experiment: str) -> None:
        """Plot on `ax` the data and model losses of `experiment` in `runs`, across the switch.

        Pretraining and the main branch show both losses. Other branches show the data loss only.
        """
        main_branch, *other_branches = runs.get_branches(experiment).values()
        pretraining = runs.get_pretraining_runs(experiment)
        switch_epoch = int(main_branch[0].history["epoch"].iloc[0])
        curves: list[tuple[str, str, dict[str, Any]]] = [
            ("model_loss", "model loss", {"color": MODEL_LOSS_COLOR}),
            ("error", "data loss", {"color": ERROR_COLOR}),
        ]
        if all("dense_error" in run.history for run in (*pretraining, *main_branch)):
            dashed = {"color": ERROR_COLOR, "ls": "--", "lw": 0.7}
            curves.append(("dense_error", "off the grid", dashed))
        for column, label, style in curves:
            self.plot_history(ax, experiment, pretraining, column, max_epoch=switch_epoch, **style)
            self.plot_history(ax, experiment, main_branch, column, label=label, **style)
        for branch, color in zip(other_branches, cycle(_SECONDARY_BRANCH_COLORS), strict=False):
            label = f"error at rate {format_power_of_ten(branch[0].stage['learning_rate'])}"
            self.plot_history(ax, experiment, branch, "error", color=color, lw=0.7, label=label)
        ax.axvline(switch_epoch, color=GREY, linestyle=":", linewidth=0.8, label="switch")
        format_epoch_axis(ax)
        ax.set_ylabel("mean square")
        # The legend goes above the axes, because no corner is empty for every equation.
        spacing = {"borderaxespad": 0.1, "columnspacing": 1.0, "handlelength": 1.2}
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, **spacing)


def _mark_divergence(ax: Axes, x: float, y: float, color: str) -> None:
    ax.plot(x, y, "X", color=color, clip_on=False)
    ax.annotate(
        "diverged",
        (x, y),
        (4, 2),
        textcoords="offset points",
        fontsize=6,
        color=color,
        annotation_clip=False,
    )
