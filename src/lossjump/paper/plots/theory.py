"""The figures of the theory: convergence rates, kernel responses and the linearised flow."""

import numpy as np
import pandas as pd

from lossjump.analysis.plots.builder import FigureWithData
from lossjump.analysis.plots.style import (
    BLACK,
    BLUE,
    COLUMN_WIDTH,
    GREY,
    ORANGE,
    PAGE_WIDTH,
    PALETTE,
    VERMILION,
    create_figure,
)
from lossjump.paper.theory import rates

_EXPONENTS = (2, 3, 4, 5, 6, 7, 8)

# Column of the response table -> (label, colour, line style)
_PREDICTION_STYLES = {
    "corrected": ("Eq. 18-19, corrected", BLUE, "-"),
    "corrected_diagonal": ("Eq. 20-21, corrected", BLUE, "--"),
    "printed": ("Eq. 18-19, as printed", VERMILION, "-"),
    "printed_diagonal": ("Eq. 20-21, as printed", VERMILION, "--"),
}
_KERNEL_TITLES = {
    "K1": "$K_1$: from $v''$ to $v''$",
    "K2": "$K_2$: from $v$ to $v''$",
    "K3": "$K_3$: from $v''$ to $v$",
    "K4": "$K_4$: from $v$ to $v$",
}


def draw_convergence_rates(title: str) -> FigureWithData:
    """Return Figure 7 under `title`: xi^n csch^2(xi) for several n, with a dot on each peak."""
    figure = create_figure(title, 1.3 * COLUMN_WIDTH, 2.9)
    ax = figure.subplots()
    curves = []
    for n, color in zip(_EXPONENTS, PALETTE, strict=False):
        peak = rates.find_peak_frequency(n)
        xi = np.union1d(np.linspace(0, 10, 401), [peak])
        rate = rates.compute_convergence_rate(n, xi)
        is_peak = xi == peak
        ax.plot(xi, rate, color=color, label=rf"$n = {n}$, peak at {peak:.2f}")
        ax.plot(xi[is_peak], rate[is_peak], "o", color=color, markersize=3.5, clip_on=False)
        curves.append(pd.DataFrame({"n": n, "xi": xi, "rate": rate, "peak": is_peak}))
    ax.set(xlabel=r"frequency $\xi$", ylabel=r"$\xi^n\,\mathrm{csch}^2(\xi)$", yscale="log")
    ax.set(xlim=(0, 10), ylim=(1e-3, 2e2))
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), reverse=True)
    return FigureWithData(figure, pd.concat(curves, ignore_index=True))


def draw_kernel_responses(table: pd.DataFrame, title: str) -> FigureWithData:
    """Return each kernel's responses and the relative errors of their predictions, under `title`.

    `table` is the result of `kernels.build_response_table`.
    """
    figure = create_figure(title, PAGE_WIDTH, 4.0)
    axes = figure.subplots(2, 4, sharex=True, sharey="row", height_ratios=(3, 2))
    for (response_ax, error_ax), (kernel, heading) in zip(
        axes.T, _KERNEL_TITLES.items(), strict=True
    ):
        rows = table[table["kernel"] == kernel]
        frequency, measured = rows["frequency"], rows["measured"]
        for column, (label, color, linestyle) in _PREDICTION_STYLES.items():
            response_ax.semilogy(frequency, rows[column].abs(), linestyle, color=color, label=label)
            error_ax.semilogy(
                frequency, 100 * (rows[column] / measured - 1).abs(), linestyle, c=color
            )
        response_ax.plot(frequency, measured.abs(), "o", c=BLACK, ms=2.5, label="measured")
        response_ax.set_title(heading)
        error_ax.set(xlabel=r"frequency $\xi$", xlim=(0, 1.05))
    axes[0, 0].set_ylabel(r"response $|\langle f, Kf\rangle| \,/\, \langle f, f\rangle$")
    axes[1, 0].set_ylabel("error of prediction (%)")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return FigureWithData(figure, table)


def draw_gradient_flow(table: pd.DataFrame, title: str) -> FigureWithData:
    """Return the data loss, its part in the lowest modes, and the model loss, under `title`.

    `table` is the result of `flow.build_flow_table`.
    """
    figure = create_figure(title, PAGE_WIDTH, 2.7)
    total_ax, low_mode_ax, model_loss_ax = figure.subplots(1, 3, sharex=True)
    low_mode_ax.sharey(total_ax)
    switch_row, later_rows = table.iloc[0], table.iloc[1:]
    panels = (
        (total_ax, "data_loss", "data loss"),
        (low_mode_ax, "low_mode_loss", r"data loss in $\sin(x/2)$ and $\sin x$"),
        (model_loss_ax, "model_loss", "model loss"),
    )
    for ax, column, label in panels:
        ax.loglog(later_rows["time"], later_rows[column], color=BLUE, label="exact flow")
        if ax is not model_loss_ax:
            uncoupled = later_rows[f"uncoupled_{column}"]
            ax.plot(later_rows["time"], uncoupled, "--", c=ORANGE, label="modes uncoupled")
        ax.axhline(switch_row[column], color=GREY, ls=":", zorder=1, label="at the switch")
        ax.set(xlabel="time since the switch", ylabel=label)
        ax.margins(x=0)
    peak = later_rows.iloc[later_rows["data_loss"].argmax()]
    total_ax.plot(peak["time"], peak["data_loss"], "o", color=BLUE, markersize=3.5)
    total_ax.annotate(
        rf"$\times${peak['data_loss'] / switch_row['data_loss']:,.0f}",
        (peak["time"], peak["data_loss"]),
        xytext=(0, 4),
        textcoords="offset points",
        ha="center",
    )
    # The uncoupled modes decay exponentially, and would stretch the axis without bound.
    total_ax.set_ylim(switch_row["low_mode_loss"] / 1e2, peak["data_loss"] * 30)
    figure.legend(*total_ax.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return FigureWithData(figure, table)
