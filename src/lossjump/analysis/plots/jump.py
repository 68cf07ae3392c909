"""One model's loss jump, in the layout of the paper's Figure 3."""

import pandas as pd
from matplotlib.figure import SubFigure

from lossjump.analysis.plots.axes import format_post_switch_axis
from lossjump.analysis.plots.builder import FigureBuilder, FigureWithData
from lossjump.analysis.plots.style import (
    BLACK,
    ERROR_COLOR,
    GREY,
    MODEL_LOSS_COLOR,
    PAGE_WIDTH,
    VERMILION,
)

_SPECTRUM_TITLES = {"amplitude": "the paper's DFT", "windowed_amplitude": "windowed DFT"}


def draw_jump(
    history: pd.DataFrame,
    spectrum: pd.DataFrame,
    metric: str,
    reference_mse: float,
    guarded: pd.Series | None,
) -> FigureWithData:
    """Return the curves of `history` and, unless it is empty, `spectrum` at three epochs.

    `metric` and `reference_mse` are as in `JumpReport`. `guarded` is the metric of a guarded run
    by epoch, if there is one.
    """
    title = "A plain switch to the physics loss"
    if metric == "drift":
        title += ": the outputs' drift, as the truth is unknown"
    builder = FigureBuilder(title, PAGE_WIDTH, 2.8 if spectrum.empty else 4.8)
    top, *bottom = builder.create_subfigures(1 if spectrum.empty else 2, 1)
    ax, epochs = top.subplots(), history["epoch"]
    curves = {
        "model_loss": ("physics loss", MODEL_LOSS_COLOR),
        f"control_{metric}": (f"{metric} of the control", GREY),
        metric: (metric, ERROR_COLOR),
    }
    for column, (label, color) in curves.items():
        if column in history:
            values = history[column].where(history[column] > 0)
            builder.plot_line(ax, "history", label, epochs, values, color=color)
    last_epoch = int(epochs.iloc[-1])
    if guarded is not None:
        label, values = f"{metric} when guarded", guarded.where(guarded > 0)
        builder.plot_line(ax, "history", label, values.index, values, color=VERMILION)
        last_epoch = max(last_epoch, int(values.index[-1]))
    reference_label = "error at the switch" if metric == "error" else "validation_mse"
    ax.axhline(reference_mse, color=BLACK, linestyle=":", linewidth=0.8, label=reference_label)
    ax.set(yscale="log", ylabel="mean square")
    format_post_switch_axis(ax, last_epoch)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=5, borderaxespad=0.1)
    if bottom:
        snapshots = {
            "switch": (0, {"color": BLACK, "linestyle": ":"}),
            "peak": (int(epochs.iloc[history[metric].to_numpy().argmax()]), {"color": ERROR_COLOR}),
            "end": (int(epochs.iloc[-1]), {"color": ERROR_COLOR, "linestyle": "--"}),
        }
        if metric == "drift":
            del snapshots["switch"]
        _plot_spectra(builder, bottom[0], spectrum, snapshots, metric)
    return builder.build_figure()


def _plot_spectra(
    builder: FigureBuilder,
    subfigure: SubFigure,
    spectrum: pd.DataFrame,
    snapshots: dict[str, tuple[int, dict[str, str]]],
    metric: str,
) -> None:
    """Plot both kinds of amplitude in `spectrum`, at each snapshot's epoch and in its style."""
    axes = subfigure.subplots(1, len(_SPECTRUM_TITLES), sharey=True)
    for ax, (column, title) in zip(axes, _SPECTRUM_TITLES.items(), strict=True):
        for name, (epoch, style) in snapshots.items():
            amplitudes = spectrum.loc[spectrum["epoch"] == epoch, column].to_numpy()
            label = f"{name}, epoch {epoch:,}"
            builder.plot_spectrum(ax, column, label, amplitudes, marker=".", ms=2.5, **style)
        ax.set(title=title, xlabel="frequency")
    axes[0].set_ylabel(f"{metric}'s amplitude")
    subfigure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
