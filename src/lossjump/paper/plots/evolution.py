"""The paper's Figures 2 to 5, on time-dependent equations. Fields are those of the first seed."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import SubFigure

from lossjump.analysis.jumps import find_peak_epoch
from lossjump.analysis.plots.builder import FigureBuilder, FigureWithData
from lossjump.analysis.plots.style import BLUE, PAGE_WIDTH, VERMILION
from lossjump.paper.analysis.runs import RunCollection
from lossjump.paper.analysis.spectra import compute_spectrum, load_spectrum
from lossjump.paper.plots.run_curves import RunFigureBuilder
from lossjump.workflow.store.results import StoredRun

# The time slices whose spectra are drawn, as fractions of the time interval.
_TIME_FRACTIONS = (0, 0.2, 0.5, 0.8, 1)


class _Snapshot(NamedTuple):
    """The prediction of `run` at `epoch`, and its `label` in a figure."""

    run: StoredRun
    epoch: int
    label: str


def _select_snapshots(run: StoredRun) -> list[_Snapshot]:
    """Return the snapshots of `run` at the switch, at the error's peak and at the end."""
    epochs = run.predictions.epochs
    return [
        _Snapshot(run, int(epochs[0]), "switch"),
        _Snapshot(run, find_peak_epoch(run.history), "peak"),
        _Snapshot(run, int(epochs[-1]), "end"),
    ]


def _find_nearest_snapshot_epoch(run: StoredRun, epoch: float) -> int:
    epochs = run.predictions.epochs
    return int(epochs[np.abs(epochs - epoch).argmin()])


def draw_burgers(runs: RunCollection, title: str) -> FigureWithData:
    """Return Figure 2 from `runs`, under `title`: the losses, and predictions at several epochs."""
    builder = RunFigureBuilder(title, PAGE_WIDTH, 6.2)
    top, bottom = builder.create_subfigures(2, 1, height_ratios=[1, 1.9])
    builder.plot_losses(top.subplots(), runs, "burgers")
    run = runs.get_main_branch("burgers")[0]
    predictions = run.predictions
    switch, peak, end = _select_snapshots(run)
    epoch_count = end.epoch - switch.epoch
    suffix_by_epoch = {
        _find_nearest_snapshot_epoch(run, switch.epoch + epoch_count / divisor): ""
        for divisor in (30, 3)
    }
    suffix_by_epoch |= {snapshot.epoch: f" ({snapshot.label})" for snapshot in (end, peak, switch)}
    axes = bottom.subplots(3, len(suffix_by_epoch), sharex=True, sharey="row", squeeze=False)
    x, times = predictions.points[:, 0, 0], predictions.points[0, :, 1]
    for epoch, (initial_ax, final_ax, error_ax) in zip(
        sorted(suffix_by_epoch), axes.T, strict=True
    ):
        initial_ax.set_title(f"+{epoch - switch.epoch:,}{suffix_by_epoch[epoch]}")
        for ax, time_index, linestyle in ((initial_ax, 0, "-"), (final_ax, -1, "--")):
            exact = predictions.truth[:, time_index, 0]
            predicted = predictions.get_at_epoch(epoch)[:, time_index, 0]
            panel = f"epoch {epoch}, t={times[time_index]:g}"
            builder.plot_line(ax, panel, "reference", x, exact, color=BLUE)
            builder.plot_line(ax, panel, "predicted", x, predicted, color=VERMILION, ls=":", lw=1.4)
            label = f"error at $t={times[time_index]:g}$"
            builder.plot_line(
                error_ax, panel, label, x, exact - predicted, color="k", ls=linestyle, lw=0.7
            )
        error_ax.set_xlabel("$x$")
    y_labels = (f"$u$ at $t={times[0]:g}$", f"$u$ at $t={times[-1]:g}$", r"$u-u_\theta$")
    for ax, label in zip(axes[:, 0], y_labels, strict=True):
        ax.set_ylabel(label)
    # On a linear axis, the error at the shock would hide the offset of the whole curve.
    axes[2, 0].set_yscale("symlog", linthresh=0.01)
    handles = [*axes[0, 0].lines, *axes[2, 0].lines]
    bottom.legend(handles=handles, loc="outside lower center", ncols=4)
    return builder.build_figure()


def draw_heat(runs: RunCollection, title: str) -> FigureWithData:
    """Return Figure 3 from `runs`, under `title`: the losses, the error field and its spectra."""
    builder = RunFigureBuilder(title, PAGE_WIDTH, 6.2)
    top, bottom = builder.create_subfigures(2, 1, height_ratios=[1, 1.65])
    loss_ax, *heatmap_axes = top.subplots(1, 3, width_ratios=[2.1, 1, 1])
    builder.plot_losses(loss_ax, runs, "heat")
    pretraining_run, run = runs.get_pretraining_runs("heat")[0], runs.get_main_branch("heat")[0]
    switch, peak, end = _select_snapshots(run)
    predictions = run.predictions
    for ax, (_, epoch, label) in zip(heatmap_axes, (switch, end), strict=True):
        errors = np.abs(predictions.truth - predictions.get_at_epoch(epoch))[..., 0]
        builder.plot_heatmap(ax, f"error at epoch {epoch}", predictions.points, errors)
        ax.set_title(f"|error| at the {label}\nepoch {epoch:,}")
    early_epoch = _find_nearest_snapshot_epoch(pretraining_run, switch.epoch / 100)
    early = _Snapshot(pretraining_run, early_epoch, "early")
    _plot_spectra(builder, bottom, [early, switch, peak, end], "heat")
    return builder.build_figure()


def draw_fields(runs: RunCollection, title: str) -> FigureWithData:
    """Return Figure 4 under `title`: losses and final fields of the two experiments in `runs`."""
    builder = RunFigureBuilder(title, PAGE_WIDTH, 5.6)
    mosaic: Any = [["losses", "losses"], ["exact", "predicted"], ["error", "error"]]
    subfigures = builder.create_subfigures(1, 2)
    for subfigure, experiment in zip(subfigures, runs.experiments, strict=True):
        axes = subfigure.subplot_mosaic(mosaic, height_ratios=[1.4, 1, 1])
        builder.plot_losses(axes["losses"], runs, experiment)
        subfigure.suptitle(f"{experiment.capitalize()} equation")
        predictions = runs.get_main_branch(experiment)[0].predictions
        exact, predicted = predictions.truth[..., 0], predictions.values[-1, ..., 0]
        max_magnitude = float(np.abs(exact).max())
        error_label = f"absolute error at epoch {predictions.epochs[-1]:,}"
        for ax, label, values, color_limit in (
            (axes["exact"], "exact", exact, max_magnitude),
            (axes["predicted"], "predicted", predicted, max_magnitude),
            (axes["error"], error_label, np.abs(exact - predicted), None),
        ):
            panel = f"{experiment} {label}"
            builder.plot_heatmap(ax, panel, predictions.points, values, color_limit)
            ax.set_title(label)
    return builder.build_figure()


def draw_error_spectra(runs: RunCollection, title: str) -> FigureWithData:
    """Return Figure 5 under `title`: the error spectra of the two experiments in `runs`."""
    builder = RunFigureBuilder(title, PAGE_WIDTH, 7.4)
    subfigures = builder.create_subfigures(2, 1)
    for subfigure, experiment in zip(subfigures, runs.experiments, strict=True):
        subfigure.suptitle(f"{experiment.capitalize()} equation")
        snapshots = _select_snapshots(runs.get_main_branch(experiment)[0])
        _plot_spectra(builder, subfigure, snapshots, experiment)
    return builder.build_figure()


def _plot_spectra(
    builder: FigureBuilder, subfigure: SubFigure, snapshots: list[_Snapshot], experiment: str
) -> None:
    """Plot one column per snapshot, with the paper's DFT above and the windowed DFT below."""
    axes = subfigure.subplots(2, len(snapshots), sharex=True, sharey=True)
    for column_axes, (run, epoch, snapshot_label) in zip(axes.T, snapshots, strict=True):
        times = run.predictions.points[0, :, 1]
        last_index = len(times) - 1
        time_indices = sorted({round(fraction * last_index) for fraction in _TIME_FRACTIONS})
        spectra = {"spectrum": load_spectrum(run), "windowed": compute_spectrum(run, windowed=True)}
        for ax, (kind, spectrum) in zip(column_axes, spectra.items(), strict=True):
            panel = f"{experiment} {kind} at epoch {epoch}"
            for index in time_indices:
                color = colormaps["viridis"](0.9 * index / last_index)
                amplitudes = spectrum.error[spectrum.get_snapshot_index(epoch), :, index]
                style = {"color": color, "marker": ".", "ms": 2.5, "lw": 0.8}
                builder.plot_spectrum(ax, panel, f"$t={times[index]:g}$", amplitudes, **style)
        column_axes[0].set_title(f"{snapshot_label}, epoch {epoch:,}")
        column_axes[1].set_xlabel("frequency")
    axes[0, 0].set_ylabel("error's amplitude:\nthe paper's DFT")
    axes[1, 0].set_ylabel("error's amplitude:\nwindowed")
    subfigure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
