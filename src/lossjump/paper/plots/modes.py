"""The figures for claims 5 and 6, on the error's lowest modes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lossjump.analysis.jumps import find_peak_epoch
from lossjump.analysis.plots.axes import add_legend_below, format_post_switch_axis
from lossjump.analysis.plots.builder import FigureBuilder, FigureWithData
from lossjump.analysis.plots.style import (
    BLACK,
    ERROR_COLOR,
    GREEN,
    GREY,
    ORANGE,
    PAGE_WIDTH,
    PURPLE,
)
from lossjump.analysis.spectra import (
    MAX_LOW_FREQUENCY,
    compute_cumulative_energy_fractions,
    compute_slice_errors,
)
from lossjump.paper.analysis.claims import LOW_MODE_FRACTION_THRESHOLD, MODE_TOLERANCE
from lossjump.paper.analysis.runs import RunCollection
from lossjump.paper.analysis.spectra import compute_spectrum, load_spectrum
from lossjump.paper.analysis.stages import find_extrema

_MAX_FREQUENCY = 50


def draw_low_modes(runs: RunCollection, title: str) -> FigureWithData:
    """Return the figure for claim 5 under `title`, with a line per seed in `runs`.

    Its panels are the convergence of the target's modes in pretraining, the low modes' fraction of
    the squared error after the switch, and the error along x at the switch and at its peak.
    """
    builder = FigureBuilder(title, PAGE_WIDTH, 2.8)
    (experiment,) = runs.experiments
    convergence_ax, fraction_ax, error_ax = builder.figure.subplots(1, 3)
    pretraining, branch = runs.get_pretraining_runs(experiment), runs.get_main_branch(experiment)
    for pretraining_run, run in zip(pretraining, branch, strict=True):
        spectrum, panel = load_spectrum(pretraining_run), f"seed {pretraining_run.seed}"
        frequencies = spectrum.find_target_frequency_range()
        for frequency, color in zip(frequencies, (GREEN, PURPLE), strict=True):
            # Epoch 0 has no position on a logarithmic axis.
            relative_errors = spectrum.error[1:, frequency, 0] / spectrum.target[frequency, 0]
            label, epochs = f"frequency {frequency}", spectrum.epochs[1:]
            builder.plot_line(
                convergence_ax, panel, label, epochs, relative_errors, color=color, lw=0.6
            )

        spectrum, predictions = load_spectrum(run), run.predictions
        epochs, fractions = spectrum.epochs - spectrum.epochs[0], spectrum.low_share
        peak_index = spectrum.get_snapshot_index(find_peak_epoch(run.history))
        builder.plot_line(fraction_ax, panel, "share", epochs, fractions, color=ERROR_COLOR, lw=0.8)
        peak_point = epochs[peak_index], fractions[peak_index]
        fraction_ax.plot(*peak_point, "o", color=BLACK, ms=3, clip_on=False)

        x = predictions.points[:, 0]
        errors = compute_slice_errors(predictions.truth, predictions.values)[..., 0]
        for index, label, color in _list_compared_snapshots(peak_index):
            builder.plot_line(error_ax, panel, label, x, errors[index], color=color, lw=0.8)
    convergence_ax.axhline(MODE_TOLERANCE, color=BLACK, ls=":", lw=0.6)
    convergence_ax.set(xscale="log", yscale="log", title="Under the data loss")
    convergence_ax.set(xlabel="epoch", ylabel="relative error of the mode")
    fraction_ax.axhline(LOW_MODE_FRACTION_THRESHOLD, color=BLACK, ls=":", lw=0.6)
    fraction_ax.set_xscale("symlog", linthresh=1, linscale=0.3)
    fraction_ax.set(xlabel="epochs after the switch", ylabel="share of the error's energy")
    fraction_ax.set(title="In the lowest modes (dot: the peak)", xlim=(0, None), ylim=(0, 1.02))
    error_ax.set(xlabel="$x$", ylabel=r"$u-u_\theta$", title="The error, one line per seed")
    handles = [*convergence_ax.lines[:2], *error_ax.lines[:2]]
    builder.figure.legend(handles=handles, loc="outside lower center", ncols=4)
    return builder.build_figure()


def _list_compared_snapshots(peak_index: int) -> list[tuple[int, str, str]]:
    """Return (snapshot index, label, colour) for the switch and for the peak at `peak_index`."""
    return [(0, "at the switch", GREY), (peak_index, "at the peak", ERROR_COLOR)]


def draw_error_distributions(
    runs: RunCollection, layout: Mapping[str, Any], title: str
) -> FigureWithData:
    """Return the cumulative squared error by frequency and along x, under `title`.

    Each claim 1 entry of `layout["controls"]` has a column, with a line per seed in `runs`.
    """
    comparisons = [comparison for comparison in layout["controls"] if comparison["claim"] == 1]
    builder = FigureBuilder(title, PAGE_WIDTH, 3.9)
    axes = builder.figure.subplots(2, max(1, len(comparisons)), sharey="row", squeeze=False)
    for (frequency_ax, position_ax), comparison in zip(axes.T, comparisons, strict=False):
        for run in runs.get_runs(comparison["experiment"], comparison["branch"]):
            spectrum, predictions = compute_spectrum(run, windowed=True), run.predictions
            x = predictions.points[..., 0].reshape(len(predictions.points), -1)[:, 0]
            peak_index = spectrum.get_snapshot_index(find_peak_epoch(run.history))
            fractions = compute_cumulative_energy_fractions(spectrum.error)[:, : _MAX_FREQUENCY + 1]
            frequencies = np.arange(fractions.shape[1])
            errors = compute_slice_errors(predictions.truth, predictions.values)
            panel = f"{comparison['label']}, seed {run.seed}"
            for index, label, color in _list_compared_snapshots(peak_index):
                style: dict[str, Any] = {"color": color, "lw": 0.8}
                builder.plot_line(
                    frequency_ax, panel, label, frequencies, fractions[index], **style
                )
                energy = (errors[index] ** 2).sum(axis=1).cumsum()
                builder.plot_line(
                    position_ax, f"{panel}, along x", label, x, energy / energy[-1], **style
                )
        threshold_point = MAX_LOW_FREQUENCY, LOW_MODE_FRACTION_THRESHOLD
        frequency_ax.plot(*threshold_point, "+", color=BLACK, label="the rule: above this")
        frequency_ax.set_xscale("symlog", linthresh=2, linscale=0.5)
        frequency_ax.set(xlim=(0, _MAX_FREQUENCY), xlabel="frequency")
        ticks = [0, 2, 10, _MAX_FREQUENCY]
        frequency_ax.set_xticks(ticks, [str(tick) for tick in ticks])
        frequency_ax.set_title(comparison["label"], parse_math=False)
        position_ax.set_xlabel("$x$")
    axes[0, 0].set_ylabel("share of the energy up to\nthis frequency, windowed")
    axes[1, 0].set_ylabel("share of the energy\nup to this $x$")
    add_legend_below(builder.figure, axes[0, 0], 3)
    return builder.build_figure()


def draw_sign_changes(runs: RunCollection, title: str) -> FigureWithData:
    """Return the figure for claim 6 under `title`, with a column per seed in `runs`.

    It shows each low mode's mean square above its coefficient. A mode's mean square vanishes where
    its sign changes, but the total error has a minimum only if the other modes are small too.
    """
    seed_runs = runs.get_main_branch(runs.experiments[0])
    builder = FigureBuilder(title, PAGE_WIDTH, 4.4)
    axes = builder.figure.subplots(2, len(seed_runs), sharey="row", squeeze=False)
    for (energy_ax, coefficient_ax), run in zip(axes.T, seed_runs, strict=True):
        spectrum, panel = load_spectrum(run), f"seed {run.seed}"
        epochs = spectrum.epochs - spectrum.epochs[0]
        errors = run.history.set_index("epoch").loc[spectrum.epochs, "error"].to_numpy()
        for n, color in enumerate((GREEN, ORANGE, PURPLE), start=1):
            coefficients, label = spectrum.sines[:, n - 1, 0], rf"$\sin({n if n > 1 else ''}\pi s)$"
            energy_ax.plot(epochs, coefficients**2 / 2, color=color, lw=0.6, label=label)
            builder.plot_line(
                coefficient_ax, panel, label, epochs, coefficients, color=color, lw=0.8
            )
        builder.plot_line(energy_ax, panel, "error", epochs, errors, color=ERROR_COLOR, lw=1.3)
        indices = [extremum.row_index for extremum in find_extrema(errors)]
        energy_ax.plot(
            epochs[indices], errors[indices], "o", color=BLACK, ms=3, label="extremum, by the rule"
        )
        energy_ax.set(yscale="log", title=panel)
        coefficient_ax.axhline(0, color=GREY, lw=0.5)
        coefficient_ax.set_yscale("symlog", linthresh=0.01)
        for ax in (energy_ax, coefficient_ax):
            format_post_switch_axis(ax, int(epochs[-1]))
        energy_ax.set_xlabel("")
    axes[0, 0].set_ylim(min(run.history["error"].min() for run in seed_runs) / 3, None)
    axes[0, 0].set_ylabel("mean square")
    axes[1, 0].set_ylabel("coefficient in the error")
    add_legend_below(builder.figure, axes[0, 0], 5)
    return builder.build_figure()
