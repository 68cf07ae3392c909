"""Panels of the training curves and, in a study, of each run's error spectrum."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from scipy.spatial import KDTree

from lossjump.analysis.jumps import find_peak_epoch
from lossjump.analysis.plots.style import get_branch_style
from lossjump.analysis.spectra import compute_amplitudes
from lossjump.study.plots.panels import Panel
from lossjump.study.results import StudyResults
from lossjump.workflow.store.results import PRETRAIN

# A spectrum is the root mean square of the amplitudes on _LINE_COUNT random lines.
_MAX_FREQUENCY, _LINE_COUNT = 30, 24
_POINTS_PER_LINE = 4 * _MAX_FREQUENCY


def generate_training_panels(results: StudyResults) -> Iterator[Panel]:
    """Yield the error and model loss curves of `results`, and in a study each field's spectra."""
    data = results.data
    error_label = "true mean squared error" if data.truth_known else "held-out mean square"
    branch_names = [name for name in results.runs_by_name if name != PRETRAIN]
    is_field_scored = np.isfinite(data.scoring.values).any(axis=0)
    has_error = is_field_scored.any()
    plot_curves = partial(_plot_curves, results=results)
    if has_error and PRETRAIN in results.runs_by_name and (results.is_study or not branch_names):
        draw = partial(plot_curves, run_names=[PRETRAIN], column="error", label=error_label)
        yield Panel(f"The {error_label} in pretraining.", draw)
    if branch_names:
        subject = "each run" if results.is_study else "the answer"
        label_by_column = {"error": error_label} if has_error else {}
        for column, label in (label_by_column | {"model_loss": "model loss"}).items():
            draw = partial(plot_curves, run_names=branch_names, column=column, label=label)
            yield Panel(f"The {label} of {subject}.", draw)
    if results.is_study:
        quantity = "true error" if data.truth_known else "change from pretraining"
        for field_index, name in enumerate(results.problem.fields):
            if is_field_scored[field_index] or not data.truth_known:
                draw = partial(_plot_spectra, results=results, field_index=field_index)
                yield Panel(f"The {quantity} of {name}, by frequency.", draw)


def _plot_curves(
    ax: Axes, results: StudyResults, run_names: list[str], column: str, label: str
) -> None:
    """Plot the history `column` of each seed of `run_names`, with a cross where one diverged."""
    for run in results.all_runs:
        if run.name in run_names:
            epochs, values = run.history["epoch"].to_numpy(), run.history[column].to_numpy()
            style = get_branch_style(run.name)
            style.update(marker="X" if run.diverged else "", markevery=[-1])
            style["linewidth"] *= 1.4
            if run.seed != results.run.seed:
                style |= {"label": None, "alpha": 0.35}
            ax.plot(epochs - epochs[0], values, **style)
    shows_branches = run_names != [PRETRAIN]
    if results.is_study and shows_branches:
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    is_after_switch = shows_branches and PRETRAIN in results.runs_by_name
    ax.set(xlabel="epochs after the switch" if is_after_switch else "epochs", xlim=(0, None))
    _format_log_y_axis(ax, label)


def _format_log_y_axis(ax: Axes, label: str) -> None:
    """Make the y axis logarithmic over whole decades, with ticks that need no mathtext."""
    ax.set(yscale="log", ylabel=label)
    low, high = ax.get_ylim()
    ax.set_ylim(10 ** np.floor(np.log10(low)), 10 ** np.ceil(np.log10(high)))
    ax.yaxis.set_major_locator(LogLocator(numticks=6))
    ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"1e{np.log10(value):.0f}"))
    ax.yaxis.set_minor_locator(NullLocator())


def _plot_spectra(ax: Axes, results: StudyResults, field_index: int) -> None:
    """Plot the spectrum of each run's error along the first axis of the field `field_index`.

    Without a known truth, the error is replaced by the difference from the pretrained model.
    """
    problem, scoring = results.problem, results.data.scoring
    axis_index, side_lengths = problem.get_field_axes(field_index)[0], problem.region.span
    origins = problem.sample_interior(_LINE_COUNT, np.random.default_rng(0))
    lines = np.repeat(origins[:, None], _POINTS_PER_LINE, axis=1)
    offsets = side_lengths[axis_index] * (np.arange(_POINTS_PER_LINE) + 0.5) / _POINTS_PER_LINE
    lines[..., axis_index] = problem.low[axis_index] + offsets
    points = lines.reshape(-1, len(problem.axes))
    is_inside = problem.contains(points)
    run_names = [name for name in results.runs_by_name if name != "sham"]
    if results.data.truth_known:
        # The reference need not be on a grid, so each point takes the error at its nearest row.
        scored_rows = np.flatnonzero(np.isfinite(scoring.values[:, field_index]))
        tree = KDTree(scoring.points[scored_rows] / side_lengths)
        nearest_rows = scored_rows[tree.query(points / side_lengths)[1]]
        points, reference = scoring.points[nearest_rows], scoring.values[nearest_rows]
    else:
        run_names.remove(PRETRAIN)
        reference = results.predict(PRETRAIN, points)
    predictions = {name: results.predict(name, points) for name in run_names}
    if results.data.truth_known and (plain_run := results.runs_by_name.get("plain")):
        peak_values = plain_run.predictions.get_at_epoch(find_peak_epoch(plain_run.history))
        predictions["plain, at its peak"] = peak_values.reshape(len(scoring), -1)[nearest_rows]
    frequencies = np.arange(1, _MAX_FREQUENCY + 1)
    for name, values in predictions.items():
        errors = np.where(is_inside, (values - reference)[:, field_index], 0)
        errors_by_line = errors.reshape(-1, _POINTS_PER_LINE)
        amplitudes = compute_amplitudes(errors_by_line, 1, includes_endpoints=False)[:, frequencies]
        ax.plot(frequencies, np.sqrt(np.mean(amplitudes**2, axis=0)), **get_branch_style(name))
    ax.set_xlabel(f"periods along {problem.axes[axis_index]}")
    _format_log_y_axis(ax, "amplitude")
