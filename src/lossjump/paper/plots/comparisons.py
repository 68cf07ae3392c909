"""Figures that compare branches: those for claims 1 to 4, and the remedies."""

import math
from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np

from lossjump.analysis.jumps import JUMP_RATIO_THRESHOLD, compute_sustained_rise
from lossjump.analysis.plots.axes import add_legend_below, format_post_switch_axis
from lossjump.analysis.plots.builder import FigureWithData
from lossjump.analysis.plots.style import (
    BLACK,
    ERROR_COLOR,
    GREY,
    MODEL_LOSS_COLOR,
    PAGE_WIDTH,
    PALETTE,
    get_branch_style,
)
from lossjump.paper.analysis.runs import RunCollection
from lossjump.paper.plots.run_curves import RunFigureBuilder

_CONTROLS_PER_ROW = 5


def draw_controls(runs: RunCollection, layout: Mapping[str, Any], title: str) -> FigureWithData:
    """Return the figure for claims 1 to 4, under `title`.

    Each entry of `layout["controls"]` has a panel, with its branch and its control run from `runs`.
    """
    comparisons = layout["controls"]
    row_count = max(1, math.ceil(len(comparisons) / _CONTROLS_PER_ROW))
    builder = RunFigureBuilder(title, PAGE_WIDTH, 0.9 + 1.45 * row_count)
    axes = builder.figure.subplots(row_count, _CONTROLS_PER_ROW, sharey=True, squeeze=False).ravel()
    for ax, comparison in zip(axes, comparisons, strict=False):
        branch_runs = runs.get_runs(comparison["experiment"], comparison["branch"])
        control_runs = runs.get_runs(comparison["experiment"], comparison["sham"])
        curves = [
            (control_runs, "error", GREY, "error of the sham"),
            (branch_runs, "error", ERROR_COLOR, "error"),
        ]
        # The Ritz energy is negative, which a logarithmic axis cannot show.
        if branch_runs[0].stage["loss"] != "ritz":
            curves.insert(0, (branch_runs, "model_loss", MODEL_LOSS_COLOR, "model loss"))
        panel = comparison["label"]
        for seed_runs, column, color, label in curves:
            style: dict[str, Any] = {"color": color, "label": label, "lw": 0.7}
            builder.plot_history(
                ax, panel, seed_runs, column, from_switch=True, normalize=True, **style
            )
        ax.axhline(JUMP_RATIO_THRESHOLD, color=BLACK, ls=":", lw=0.6, label="tenfold")
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        epoch_count = branch_runs[0].stage["epochs"]
        ticks = [tick for tick in (1, 100, 10_000) if tick <= epoch_count]
        ax.set(xlim=(0, epoch_count), xticks=ticks)
        ax.set_title(f"{comparison['claim']}: {panel}", parse_math=False)
    for ax in axes[len(comparisons) :]:
        ax.remove()
    for ax in axes[: len(comparisons)][-_CONTROLS_PER_ROW:]:
        ax.set_xlabel("epochs")
    builder.figure.supylabel("relative to the value at the switch", fontsize=8)
    add_legend_below(builder.figure, axes[0], 4)
    return builder.build_figure()


def draw_derivative_orders(
    runs: RunCollection, layout: Mapping[str, Any], title: str
) -> FigureWithData:
    """Return the figure for claim 4, under `title`: the error's rise against the new loss's size.

    It shows the branches of `runs` that `layout["controls"]` lists for that claim.
    """
    builder = RunFigureBuilder(title, PAGE_WIDTH, 3.0)
    error_ax, ratio_ax, energy_ax = builder.figure.subplots(1, 3, width_ratios=[1.2, 1, 1])
    ratio_ax.sharey(error_ax)
    energy_ax.set_yscale("symlog", linthresh=0.01)
    comparisons = [comparison for comparison in layout["controls"] if comparison["claim"] == 4]
    for comparison, color in zip(comparisons, cycle(PALETTE), strict=False):
        label = comparison["label"]
        seed_runs = runs.get_runs(comparison["experiment"], comparison["branch"])
        stage = seed_runs[0].stage
        style: dict[str, Any] = {"color": color, "label": label, "lw": 0.8}
        builder.plot_history(
            error_ax, label, seed_runs, "error", from_switch=True, normalize=True, **style
        )
        format_post_switch_axis(error_ax, stage["epochs"])
        # The Ritz energy is not 0 at the solution, so only its change is informative.
        if stage["loss"] == "ritz":
            for run in seed_runs:
                rows = run.history[["epoch", "model_loss"]].to_numpy()
                epochs, changes = (rows - rows[0]).T
                panel = f"seed {run.seed}"
                builder.plot_line(energy_ax, panel, label, epochs, changes, color=color, lw=0.4)
            format_post_switch_axis(energy_ax, stage["epochs"])
        else:
            histories = [run.history for run in seed_runs]
            x = [history["model_loss"].iloc[0] / history["error"].iloc[0] for history in histories]
            y = [compute_sustained_rise(history).ratio for history in histories]
            style = {"color": color, "marker": "o", "ls": ""}
            builder.plot_line(ratio_ax, "sustained ratio", label, x, y, **style)
    for ax in (error_ax, ratio_ax):
        ax.axhline(JUMP_RATIO_THRESHOLD, color=BLACK, ls=":", lw=0.6, label="tenfold")
    error_ax.set(ylabel="error, relative to that at the switch", title="Median and range")
    ratio_ax.set(xscale="log", xlabel="new loss over the error, at the switch")
    ratio_ax.set_title("Sustained ratio, by seed")
    energy_ax.axhline(0, color=GREY, lw=0.5)
    energy_ax.set(ylabel="loss, less that at the switch", title="Deep Ritz, by seed")
    add_legend_below(builder.figure, error_ax, 4)
    return builder.build_figure()


def draw_remedies(runs: RunCollection, title: str) -> FigureWithData:
    """Return the error of each branch in `runs` by epoch and by training time, under `title`."""
    experiments = runs.experiments
    builder = RunFigureBuilder(title, PAGE_WIDTH, 0.9 + 1.6 * len(experiments))
    axes = builder.figure.subplots(len(experiments), 2, sharey="row", squeeze=False)
    for (epoch_ax, time_ax), experiment in zip(axes, experiments, strict=True):
        switch_errors = []
        for name, seed_runs in runs.get_branches(experiment).items():
            switch_errors += [run.history["error"].iloc[0] for run in seed_runs if run.switched]
            for ax, x_column in ((epoch_ax, "epoch"), (time_ax, "seconds")):
                panel, style = f"{experiment} by {x_column}", get_branch_style(name)
                builder.plot_history(
                    ax, panel, seed_runs, "error", x_column=x_column, from_switch=True, **style
                )
        if switch_errors:
            median_error = np.median(switch_errors)
            for ax in (epoch_ax, time_ax):
                ax.axhline(median_error, color=BLACK, ls=":", lw=0.6, label="error at the switch")
        epoch_ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        epoch_ax.set(ylabel=f"{experiment}: error", xlim=(0, None))
        time_ax.set_xlim(0, None)
    axes[-1, 0].set_xlabel("epochs after the switch")
    axes[-1, 1].set_xlabel("seconds of training")
    add_legend_below(builder.figure, axes[0, 0], 5)
    return builder.build_figure()
