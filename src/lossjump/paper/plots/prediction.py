"""The figure for claim 8: each measured jump under its prediction by the linearized network."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from lossjump.analysis.plots.axes import format_post_switch_axis
from lossjump.analysis.plots.builder import FigureBuilder, FigureWithData
from lossjump.analysis.plots.style import (
    BLACK,
    ERROR_COLOR,
    GREEN,
    MODEL_LOSS_COLOR,
    PAGE_WIDTH,
    PURPLE,
    SKY,
    VERMILION,
)
from lossjump.paper.analysis.prediction import PredictedBranch, iterate_predictions
from lossjump.paper.analysis.runs import RunCollection
from lossjump.paper.analysis.spectra import compute_spectrum

_ROLE_STYLES: dict[str, dict[str, Any]] = {
    "measured": {"color": ERROR_COLOR, "lw": 0.8},
    "predicted": {"color": VERMILION, "lw": 0.8, "ls": "--"},
}
_MODE_COLORS = {r"$\sin(\pi s)$": GREEN, r"$\sin(2\pi s)$": PURPLE, r"$\sin(3\pi s)$": SKY}
_DEVIATION_COLORS = {"gradient error": MODEL_LOSS_COLOR, "kernel change": BLACK}
_MIN_AXIS_RANGE = 100  # of a logarithmic axis, so that it spans two powers of 10
_ROW_LABELS = (
    "error, relative to\nthat at the switch",
    "mean square of each\nlow mode, first seed",
    "error's amplitude at\nthe compared epoch",
    "relative deviation of\nthe linearization",
)


def draw_predictions(runs: RunCollection, layout: Mapping[str, Any], title: str) -> FigureWithData:
    """Return the figure for claim 8 under `title`, with a line per seed in `runs`.

    Each entry of `layout["controls"]` that has a prediction has a column.
    """
    predictions = list(iterate_predictions(runs, layout))
    builder = FigureBuilder(title, PAGE_WIDTH, 7.0)
    axes = builder.figure.subplots(len(_ROW_LABELS), max(1, len(predictions)), squeeze=False)
    for ax in axes[-1, 1:]:
        ax.sharey(axes[-1, 0])
    for column, (comparison, branches) in zip(axes.T, predictions, strict=False):
        _draw_column(builder, column, comparison["label"], branches)
    for ax, label in zip(axes[:, 0], _ROW_LABELS, strict=True):
        ax.set_ylabel(label)
    handles = [Line2D([], [], label=role, **style) for role, style in _ROLE_STYLES.items()]
    colors = _MODE_COLORS | _DEVIATION_COLORS
    handles += [Line2D([], [], label=label, color=color) for label, color in colors.items()]
    builder.figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    return builder.build_figure()


def _draw_column(
    builder: FigureBuilder, axes: np.ndarray, label: str, branches: Sequence[PredictedBranch]
) -> None:
    """Draw the seeds `branches` of the equation `label` on `axes`, one for each of _ROW_LABELS."""
    error_ax, mode_ax, spectrum_ax, deviation_ax = axes
    for branch in branches:
        panel, histories = f"{label}, seed {branch.measured.seed}", branch.get_histories()
        for (role, style), history in zip(_ROLE_STYLES.items(), histories, strict=True):
            ratios = history["error"] / history["error"].iloc[0]
            builder.plot_line(error_ax, panel, f"{role} error", history["epoch"], ratios, **style)
        # Both errors are 0 at the switch, which a logarithmic axis cannot show.
        rows = histories[1].iloc[1:]
        for name, color in _DEVIATION_COLORS.items():
            values = rows[name.replace(" ", "_")]
            builder.plot_line(deviation_ax, panel, name, rows["epoch"], values, color=color, lw=0.5)
        _draw_modes(builder, mode_ax if branch is branches[0] else None, spectrum_ax, panel, branch)
    epoch_count = branches[0].predicted.stage["epochs"]
    for ax in (error_ax, mode_ax, deviation_ax):
        format_post_switch_axis(ax, epoch_count)
        ticks = [tick for tick in (1, 10, 100, 1000) if tick <= epoch_count]
        ax.set(yscale="log", xlabel="epochs", xticks=ticks)
    for ax in (error_ax, mode_ax, spectrum_ax):
        low, high = ax.get_ylim()
        if high < _MIN_AXIS_RANGE * low:
            ax.set_ylim(high / _MIN_AXIS_RANGE, high)
    error_ax.set_title(label, parse_math=False)
    spectrum_ax.set_xlabel("frequency")


def _draw_modes(
    builder: FigureBuilder,
    mode_ax: Axes | None,
    spectrum_ax: Axes,
    panel: str,
    branch: PredictedBranch,
) -> None:
    """Draw the low modes of `branch` by epoch on `mode_ax`, and its spectra on `spectrum_ax`."""
    snapshot_epoch = branch.find_snapshot_epoch()
    runs = branch.measured, branch.predicted
    for (role, style), run in zip(_ROLE_STYLES.items(), runs, strict=True):
        spectrum = compute_spectrum(run, windowed=True)
        if snapshot_epoch:
            index = spectrum.get_snapshot_index(branch.switch_epoch + snapshot_epoch)
            amplitudes = np.sqrt((spectrum.error[index] ** 2).mean(axis=1))
            builder.plot_spectrum(spectrum_ax, panel, f"{role} spectrum", amplitudes, **style)
        if mode_ax:
            epochs = spectrum.epochs - branch.switch_epoch
            is_compared = epochs <= branch.predicted.stage["epochs"]
            mean_squares = (spectrum.sines[is_compared] ** 2).mean(axis=2).T / 2
            for (name, color), values in zip(_MODE_COLORS.items(), mean_squares, strict=True):
                mode_style = style | {"color": color}
                builder.plot_line(
                    mode_ax, panel, f"{role} {name}", epochs[is_compared], values, **mode_style
                )
