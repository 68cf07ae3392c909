"""The two figures of an experiment's target: jump.png and spectrum.png.

A panel has one curve for each value of its grid's last factor, and the other factors fixed.
"""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, groupby
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D

from lossjump.analysis.jumps import JUMP_RATIO_THRESHOLD, compute_sustained_rise
from lossjump.analysis.plots.axes import format_post_switch_axis
from lossjump.analysis.plots.builder import MAX_PLOTTED_FREQUENCY, FigureWithData
from lossjump.analysis.plots.style import BLACK, COLUMN_WIDTH, GREY, PAGE_WIDTH, PALETTE
from lossjump.paper.analysis.experiments import (
    BranchResults,
    ExperimentResults,
    compute_switch_and_peak_spectra,
)
from lossjump.paper.plots.captions import format_provenance
from lossjump.paper.plots.run_curves import RunFigureBuilder
from lossjump.workflow.store.results import StoredRun

_MAX_CURVES_PER_PANEL = 6
_MAX_PANELS_PER_ROW = 4
_MAX_LEGEND_COLUMNS = 3
# In characters: a line of a panel's heading, a legend's handle, and a line of a row's label.
_HEADING_WIDTH, _HANDLE_WIDTH, _ROW_LABEL_WIDTH = 30, 4, 60
# In inches.
_TITLE_HEIGHT, _PANEL_HEIGHT, _TEXT_LINE_HEIGHT, _SUMMARY_MARGIN = 0.7, 1.7, 0.14, 0.7

_THRESHOLD_STYLE: dict[str, Any] = {"color": BLACK, "ls": ":", "lw": 0.6}
_DASHED_STYLE: dict[str, Any] = {"ls": "--", "lw": 0.6}


@dataclass(frozen=True)
class _Curve:
    """The `branch` that has `label` and `color` in its panel."""

    branch: BranchResults
    label: str
    color: str


@dataclass(frozen=True)
class _Panel:
    """The `curves` for the values of one factor. `heading` names it and the fixed factors."""

    heading: tuple[str, ...]
    curves: list[_Curve]

    def get_curve_name(self, curve: _Curve) -> str:
        """Return the name of `curve` in the table of plotted numbers."""
        return f"{'; '.join(self.heading)} = {curve.label}" if self.heading else curve.label

    def format_legend(self) -> tuple[str, list[str], int]:
        """Return the title, the labels and the column count of its legend."""
        title = "\n".join(textwrap.fill(line, _HEADING_WIDTH) for line in self.heading)
        labels = [
            textwrap.fill(curve.label, _HEADING_WIDTH - _HANDLE_WIDTH) for curve in self.curves
        ]
        column_count = _HEADING_WIDTH // (max(map(len, labels)) + _HANDLE_WIDTH)
        return title, labels, min(max(1, column_count), _MAX_LEGEND_COLUMNS)


def _group_into_panels(results: ExperimentResults) -> list[_Panel]:
    """Return the panels of `results`. A branch without factors is labelled by its name."""

    def get_heading(branch: BranchResults) -> tuple[int, tuple[str, ...]]:
        factors = branch.entry.factors
        fixed_factors = [f"{key} = {value}" for key, value in factors.items()][:-1]
        return branch.entry.grid_index, (*fixed_factors, *list(factors)[-1:])

    def get_label(branch: BranchResults) -> str:
        return next(reversed(branch.entry.factors.values()), branch.runs[0].name)

    return [
        _Panel(
            heading,
            [
                _Curve(branch, get_label(branch), color)
                for branch, color in zip(batch, PALETTE, strict=False)
            ],
        )
        for (_, heading), branches in groupby(results.branches, get_heading)
        for batch in batched(branches, _MAX_CURVES_PER_PANEL)
    ]


def _get_grid_shape(panels: Sequence[_Panel]) -> tuple[int, int]:
    """Return the row count and the column count that fit `panels` with few empty cells."""
    row_count = math.ceil(len(panels) / _MAX_PANELS_PER_ROW)
    return row_count, math.ceil(len(panels) / row_count)


def _estimate_grid_height(panels: Sequence[_Panel]) -> float:
    """Return the height in inches of the grid of `panels`, with their legends."""
    line_count = max(
        len(title.splitlines()) + len("\n".join(labels).splitlines()) / column_count
        for title, labels, column_count in (panel.format_legend() for panel in panels)
    )
    return _get_grid_shape(panels)[0] * (_PANEL_HEIGHT + _TEXT_LINE_HEIGHT * line_count)


def _create_panel_axes(
    figure: Figure | SubFigure, panels: Sequence[_Panel], y_label: str
) -> list[Axes]:
    """Return one axes in `figure` for each of `panels`, under its legend. They share `y_label`."""
    grid = figure.subplots(*_get_grid_shape(panels), sharey=True, squeeze=False)
    for ax in grid[:, 0]:
        ax.set_ylabel(y_label)
    for ax in grid.flat[len(panels) :]:
        ax.remove()
    axes = list(grid.flat[: len(panels)])
    for ax, panel in zip(axes, panels, strict=True):
        title, labels, column_count = panel.format_legend()
        legend = ax.legend(
            [Line2D([], [], color=curve.color, lw=2) for curve in panel.curves],
            labels,
            title=title,
            title_fontsize=7,
            ncols=column_count,
            loc="lower center",
            bbox_to_anchor=(0.5, 1),
            borderaxespad=0,
            columnspacing=0.8,
            handlelength=0.9,
            handletextpad=0.5,
            labelspacing=0.2,
        )
        for text in (legend.get_title(), *legend.get_texts()):
            text.set_parse_math(False)
    return axes


def _format_title(results: ExperimentResults, subject: str, description: str) -> str:
    provenance = format_provenance(results.runs, results.manifest.scale, {})
    return f"{results.manifest.name}: {subject} {provenance}\n{description}"


def draw_experiment_jumps(results: ExperimentResults) -> FigureWithData:
    """Return jump.png for `results`: a summary row per branch, over the curves of its error."""
    panels = _group_into_panels(results)
    curves = [curve for panel in panels for curve in panel.curves]
    row_labels = _format_row_labels(curves)
    row_height = _TEXT_LINE_HEIGHT * max(len(label.splitlines()) for label in row_labels)
    heights = [_SUMMARY_MARGIN + row_height * len(curves), _estimate_grid_height(panels)]
    description = "Markers: each seed. Curves: median and range. Dotted: tenfold."
    if results.branches[0].control_runs:
        description += " Crosses and dashes: the sham."
    title = _format_title(results, "the error after the switch", description)
    builder = RunFigureBuilder(title, PAGE_WIDTH, _TITLE_HEIGHT + sum(heights))
    summary_figure, curve_figure = builder.create_subfigures(2, 1, height_ratios=heights)
    _plot_summary(builder, summary_figure, curves, row_labels)
    axes = _create_panel_axes(curve_figure, panels, "error / error at the switch")
    for ax, panel in zip(axes, panels, strict=True):
        for curve in panel.curves:
            name = panel.get_curve_name(curve)
            style: dict[str, Any] = {"color": curve.color, "lw": 0.8}
            builder.plot_history(
                ax, name, curve.branch.runs, "error", from_switch=True, normalize=True, **style
            )
            if curve.branch.control_runs:
                ratios = _compute_median_ratios(curve.branch.control_runs)
                builder.plot_line(ax, name, "sham", ratios.index, ratios, **style | _DASHED_STYLE)
        ax.axhline(JUMP_RATIO_THRESHOLD, **_THRESHOLD_STYLE)
        epoch_count = max(curve.branch.runs[0].stage["epochs"] for curve in panel.curves)
        format_post_switch_axis(ax, epoch_count)
        ax.set_xticks([tick for tick in (1, 10, 100, 1000, 10_000) if tick <= epoch_count])
    return builder.build_figure()


def _compute_median_ratios(runs: Sequence[StoredRun]) -> pd.Series:
    """Return the median over `runs` of error / error at the switch, by epochs after the switch."""
    errors = pd.concat([run.history.set_index("epoch")["error"] for run in runs], axis=1, sort=True)
    return (errors / errors.iloc[0]).median(axis=1).set_axis(errors.index - errors.index[0])


def _format_row_labels(curves: Sequence[_Curve]) -> list[str]:
    """Return the factors of each of `curves` as text. A key is shortened if that is unambiguous."""
    keys = {key for curve in curves for key in curve.branch.entry.factors}
    short_keys = {key: key.rpartition(".")[2] for key in keys}
    if len(set(short_keys.values())) < len(keys):
        short_keys = {key: key for key in keys}
    labels = (
        ", ".join(f"{short_keys[key]} = {text}" for key, text in curve.branch.entry.factors.items())
        or curve.label
        for curve in curves
    )
    return [textwrap.fill(label, _ROW_LABEL_WIDTH) for label in labels]


def _plot_summary(
    builder: RunFigureBuilder, figure: SubFigure, curves: Sequence[_Curve], labels: Sequence[str]
) -> None:
    """Plot in `figure` a row with each of `labels`: the errors and ratios of one of `curves`."""
    switch_ax, final_ax, ratio_ax = figure.subplots(1, 3, sharey=True, width_ratios=[1, 1, 1.4])
    final_ax.sharex(switch_ax)
    for row_index, (curve, label) in enumerate(zip(curves, labels, strict=True)):
        histories = [run.history for run in curve.branch.runs]
        ratios = [compute_sustained_rise(history).ratio for history in histories]
        control_ratios = [
            compute_sustained_rise(run.history).ratio for run in curve.branch.control_runs
        ]
        for ax, panel, values, marker in (
            (switch_ax, "error at the switch", [rows["error"].iloc[0] for rows in histories], "o"),
            (final_ax, "final error", [rows["error"].iloc[-1] for rows in histories], "o"),
            (ratio_ax, "sustained ratio", ratios, "o"),
            (ratio_ax, "sustained ratio of the sham", control_ratios, "x"),
        ):
            style: dict[str, Any] = {
                "color": curve.color,
                "marker": marker,
                "ms": 3,
                "mew": 0.6,
                "ls": "",
            }
            rows = np.full(len(values), row_index)
            builder.plot_line(ax, panel, label.replace("\n", " "), values, rows, **style)
    ratio_ax.axvline(JUMP_RATIO_THRESHOLD, **_THRESHOLD_STYLE)
    for ax, x_label in (
        (switch_ax, "error at the switch"),
        (final_ax, "final error"),
        (ratio_ax, "sustained ratio"),
    ):
        ax.set(xscale="log", xlabel=x_label)
        # Whole decades keep the tick labels short.
        low, high = np.log10(ax.get_xlim())
        ax.set_xlim(10 ** np.floor(low), 10 ** np.ceil(high))
        ax.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
        ax.grid(axis="y", color=GREY, lw=0.3, alpha=0.5)
    switch_ax.set_yticks(range(len(labels)), labels, parse_math=False)
    switch_ax.set_ylim(len(labels) - 0.5, -0.5)


def draw_experiment_spectra(results: ExperimentResults) -> FigureWithData:
    """Return spectrum.png for `results`: the error by frequency, at the switch and at its peak."""
    panels = _group_into_panels(results)
    description = "Dashed: the median at the switch. Solid: the median and range at the peak."
    title = _format_title(results, "the error by frequency", description)
    width = PAGE_WIDTH if len(panels) > 1 else 1.5 * COLUMN_WIDTH
    builder = RunFigureBuilder(title, width, _TITLE_HEIGHT + _estimate_grid_height(panels))
    axes = _create_panel_axes(builder.figure, panels, "windowed amplitude")
    for ax, panel in zip(axes, panels, strict=True):
        for curve in panel.curves:
            spectra = np.array([compute_switch_and_peak_spectra(run) for run in curve.branch.runs])
            switch_spectra, peak_spectra = spectra[..., : MAX_PLOTTED_FREQUENCY + 1].swapaxes(0, 1)
            frequencies = np.arange(peak_spectra.shape[1])
            name = panel.get_curve_name(curve)
            peak_curves = [pd.DataFrame({"x": frequencies, "y": row}) for row in peak_spectra]
            builder.plot_median_curve(ax, name, "at the peak", peak_curves, color=curve.color)
            style = _DASHED_STYLE | {"color": curve.color}
            builder.plot_spectrum(ax, name, "at the switch", np.median(switch_spectra, 0), **style)
        ax.set_xlabel("frequency")
    return builder.build_figure()
