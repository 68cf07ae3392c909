"""Figure 6 over the settings that the paper does not specify."""

import math
from itertools import cycle

import pandas as pd

from lossjump.analysis.plots.axes import add_legend_below, format_post_switch_axis
from lossjump.analysis.plots.builder import FigureWithData
from lossjump.analysis.plots.style import PAGE_WIDTH, PALETTE
from lossjump.paper.analysis.runs import RunCollection
from lossjump.paper.analysis.sweep import SETTING_COLUMNS, build_stage_table, select_best_setting
from lossjump.paper.plots.captions import ACTIVATION_LABELS, format_provenance
from lossjump.paper.plots.poisson import draw_stages
from lossjump.paper.plots.run_curves import RunFigureBuilder
from lossjump.workflow.sweep import format_learning_rate

_PANELS_PER_ROW = 3


def draw_sweep(runs: RunCollection, title: str) -> FigureWithData:
    """Return a panel for each setting in `runs`, with each seed's error, under `title`."""
    settings = build_stage_table(runs).groupby(SETTING_COLUMNS, sort=False)
    row_count = math.ceil(len(settings) / _PANELS_PER_ROW)
    builder = RunFigureBuilder(title, PAGE_WIDTH, 0.7 + 1.9 * row_count)
    axes = builder.figure.subplots(row_count, _PANELS_PER_ROW, sharey=True, squeeze=False).ravel()
    for ax, (_, seed_rows) in zip(axes, settings, strict=False):
        setting = seed_rows.iloc[0]
        seed_runs = runs.get_runs(setting["experiment"], setting["branch"])
        for run, color in zip(seed_runs, cycle(PALETTE), strict=False):
            label = f"seed {run.seed}"
            panel = f"{run.experiment}, {label}"
            builder.plot_history(
                ax, panel, [run], "error", from_switch=True, color=color, lw=0.6, label=label
            )
        format_post_switch_axis(ax, seed_runs[-1].stage["epochs"])
        extremum_counts = ", ".join(map(str, seed_rows["extrema"]))
        ax.set_title(f"{_describe_setting(setting)}\nextrema: {extremum_counts}")
    for ax in axes[len(settings) :]:
        ax.remove()
    builder.figure.supylabel("error (mean square)", fontsize=8)
    add_legend_below(builder.figure, axes[0], 5)
    return builder.build_figure()


def draw_best_setting(runs: RunCollection, scale: str) -> FigureWithData:
    """Return Figure 6 for the first seed of the setting in `runs` that most often has its stages.

    `scale` is the config's scale, for the caption.
    """
    setting = select_best_setting(build_stage_table(runs))
    first_run = runs.get_runs(setting["experiment"], setting["branch"])[0]
    selected_runs = RunCollection([first_run.directory])
    title = (
        "Figure 6 at the setting chosen for showing its stages most often "
        f"{format_provenance(selected_runs, scale, {})}\n{_describe_setting(setting)}"
    )
    return draw_stages(selected_runs, title)


def _describe_setting(setting: pd.Series) -> str:
    decay = " decaying" if setting["decay"] < 1 else ""
    network = f"{ACTIVATION_LABELS[setting['activation']]}, {setting['initialisation']}"
    return f"{network}, rate {format_learning_rate(float(setting['learning_rate']))}{decay}"
