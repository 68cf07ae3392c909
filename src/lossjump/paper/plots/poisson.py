"""The paper's Figures 1 and 6, on Poisson's equation."""

from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure

from lossjump.analysis.plots.axes import (
    add_legend_below,
    format_epoch_axis,
    format_post_switch_axis,
    format_power_of_ten,
)
from lossjump.analysis.plots.builder import FigureWithData
from lossjump.analysis.plots.style import (
    BLACK,
    BLUE,
    ERROR_COLOR,
    GREEN,
    GREY,
    MODEL_LOSS_COLOR,
    PAGE_WIDTH,
    PALETTE,
    PRETRAINING_COLOR,
    VERMILION,
)
from lossjump.paper.analysis.runs import RunCollection
from lossjump.paper.analysis.spectra import compute_spectrum
from lossjump.paper.analysis.stages import PAPER_EXTREMUM_COUNT, find_most_prominent_extrema
from lossjump.paper.plots.captions import ACTIVATION_LABELS
from lossjump.paper.plots.run_curves import RunFigureBuilder


def draw_rate_sweep(runs: RunCollection, title: str) -> FigureWithData:
    """Return Figure 1 under `title`: the error of `runs` by switch epoch and learning rate."""
    builder = RunFigureBuilder(title, PAGE_WIDTH, 0.6 + 3.7 * len(runs.experiments))
    rates = sorted({run.stage["learning_rate"] for run in runs.all if run.switched}, reverse=True)
    color_by_rate = dict(zip(rates, cycle(PALETTE), strict=False))
    subfigures = builder.create_subfigures(len(runs.experiments), 1)
    for subfigure, experiment in zip(subfigures, runs.experiments, strict=True):
        _plot_rate_sweep(builder, subfigure, runs, experiment, color_by_rate)
    add_legend_below(builder.figure, subfigures[-1].axes[-1], 6)
    return builder.build_figure()


def _plot_rate_sweep(
    builder: RunFigureBuilder,
    subfigure: SubFigure,
    runs: RunCollection,
    experiment: str,
    color_by_rate: dict[float, str],
) -> None:
    """Plot a detail panel for each switch epoch, above the paper's view of the whole training."""
    pretraining = runs.get_pretraining_runs(experiment)
    branches = runs.get_branches(experiment).values()
    activation = ACTIVATION_LABELS[pretraining[0].settings["run"]["network"]["activation"]]
    switch_epochs = sorted({branch[0].history["epoch"].iloc[0] for branch in branches})
    gridspec = subfigure.add_gridspec(2, len(switch_epochs), height_ratios=[1.9, 1])
    detail_axes = {
        epoch: subfigure.add_subplot(gridspec[0, index])
        for index, epoch in enumerate(switch_epochs)
    }
    overview_ax = subfigure.add_subplot(gridspec[1, :])
    builder.plot_history(
        overview_ax, experiment, pretraining, "error", color=PRETRAINING_COLOR, label="pretraining"
    )
    # The largest rate has the noisiest curve, so it is drawn first, under the others.
    for branch in sorted(branches, key=lambda seed_runs: -seed_runs[0].stage["learning_rate"]):
        stage, switch_epoch = branch[0].stage, branch[0].history["epoch"].iloc[0]
        rate = stage["learning_rate"]
        color, ax = color_by_rate[rate], detail_axes[switch_epoch]
        label = (
            f"rate {format_power_of_ten(rate)}" if branch[0].learning_rate else stage["optimizer"]
        )
        panel = f"{experiment} after epoch {switch_epoch}"
        builder.plot_history(ax, panel, branch, "error", from_switch=True, color=color, lw=0.9)
        builder.plot_history(
            overview_ax, experiment, branch, "error", color=color, lw=0.5, label=label
        )
        switch_error = np.median([run.history["error"].iloc[0] for run in branch])
        ax.axhline(switch_error, color=BLACK, ls=":", lw=0.6)
        for marked_ax, x in ((ax, 0), (overview_ax, switch_epoch)):
            marked_ax.plot(x, switch_error, "*", color=BLACK, ms=8, zorder=5, clip_on=False)
        format_post_switch_axis(ax, stage["epochs"])
        ax.set_title(f"{activation}, switched at epoch {switch_epoch:,}")
    overview_ax.plot([], [], "*", color=BLACK, ms=8, label="switch")  # the marker's legend entry
    first_ax, *other_axes = detail_axes.values()
    _join_y_axes(first_ax, other_axes)
    first_ax.autoscale(axis="y")
    first_ax.set_ylabel("error (mean square)")
    overview_ax.set_ylabel("error")
    format_epoch_axis(overview_ax)


def _join_y_axes(first_ax: Axes, other_axes: list[Axes]) -> None:
    """Give `other_axes` the y axis of `first_ax`, which alone keeps its tick labels."""
    for ax in other_axes:
        ax.sharey(first_ax)
        ax.tick_params(labelleft=False)


def draw_stages(runs: RunCollection, title: str) -> FigureWithData:
    """Return Figure 6 from `runs`, under `title`.

    The losses are on top. Below, each extremum of the first seed's error has a column with the
    prediction, the error and the error's spectrum.
    """
    builder = RunFigureBuilder(title, PAGE_WIDTH, 6.3)
    branch = runs.get_main_branch(runs.experiments[0])
    run = branch[0]
    predictions = run.predictions
    spectra = (
        ("the paper's DFT", compute_spectrum(run), BLACK),
        ("windowed", compute_spectrum(run, windowed=True), GREEN),
    )
    history = run.history[run.history["epoch"].isin(predictions.epochs)]
    errors = history["error"].to_numpy()
    markers = [
        (extremum.row_index, "max" if extremum.is_maximum else "min")
        for extremum in find_most_prominent_extrema(errors, PAPER_EXTREMUM_COUNT)
    ] or [(len(errors) - 1, "end; no extrema")]

    top, bottom = builder.create_subfigures(2, 1, height_ratios=[1, 1.75])
    loss_ax = top.subplots()
    for column, color, label in (
        ("model_loss", MODEL_LOSS_COLOR, "model loss"),
        ("error", ERROR_COLOR, "data loss"),
    ):
        builder.plot_history(
            loss_ax, "losses", branch, column, from_switch=True, color=color, label=label
        )
    switch_epoch = int(history["epoch"].iloc[0])
    # Each stage is longer than the last, so a linear axis would compress the first ones.
    loss_ax.set_xscale("symlog", linthresh=10, linscale=0.4)
    loss_ax.set(xlabel=f"epochs after the switch at {switch_epoch:,}", xlim=(0, None))
    loss_ax.set_ylabel("mean square")
    loss_ax.margins(y=0.12)
    loss_ax.legend(loc="upper right")

    axes = bottom.subplots(3, len(markers), squeeze=False)
    # The errors differ by orders of magnitude, so only the other two rows share their y axes.
    for first_ax, *other_axes in axes[::2]:
        _join_y_axes(first_ax, other_axes)
    x, exact = predictions.points[:, 0], predictions.truth[:, 0]
    for number, (row_index, kind) in enumerate(markers, start=1):
        solution_ax, error_ax, spectrum_ax = axes[:, number - 1]
        epoch, panel = int(history["epoch"].iloc[row_index]), f"extremum {number}"
        position = (epoch - switch_epoch, errors[row_index])
        loss_ax.plot(*position, "o", color=BLACK, markersize=3)
        offset = (0, -11 if kind == "min" else 5)
        loss_ax.annotate(str(number), position, offset, textcoords="offset points", ha="center")
        predicted = predictions.get_at_epoch(epoch)[:, 0]
        builder.plot_line(solution_ax, panel, "exact", x, exact, color=BLUE, lw=0.8)
        builder.plot_line(
            solution_ax, panel, "predicted", x, predicted, color=VERMILION, ls=":", lw=1.1
        )
        solution_ax.set_title(f"{number}: {kind}\n+{epoch - switch_epoch:,}")
        error_ax.axhline(0, color=GREY, lw=0.5)
        builder.plot_line(error_ax, panel, "error", x, exact - predicted, color=BLACK, lw=0.8)
        error_ax.ticklabel_format(axis="y", scilimits=(-1, 2))
        for label, spectrum, color in spectra:
            amplitudes = spectrum.error[spectrum.get_snapshot_index(epoch), :, 0]
            builder.plot_spectrum(spectrum_ax, panel, label, amplitudes, color=color, lw=0.8)
        spectrum_ax.set(xlabel="frequency", xticks=[0, 10, 20])
        for ax in (solution_ax, error_ax):
            ax.set_xticks([0, np.pi, 2 * np.pi], ["0", r"$\pi$", r"$2\pi$"])
            ax.set_xlabel("$x$")
    for ax, label in zip(axes[:, 0], ("$u$", r"$u-u_\theta$", "error's amplitude"), strict=True):
        ax.set_ylabel(label)
    handles = [*axes[0, 0].lines, *axes[2, 0].lines]
    bottom.legend(handles=handles, loc="outside lower center", ncols=4)
    return builder.build_figure()
