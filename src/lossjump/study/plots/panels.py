"""Rendering of the report's panels as inline SVG, and the plotting functions that they share."""

import base64
import io
import logging
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lossjump.core.pde.problem import PDE

MAX_PLOTTED_POINTS = 5000
MAX_ASPECT_RATIO = 8  # a more slender domain would be too thin to read if drawn to scale

# The axes' rectangle in fractions of the figure. It is fixed, so that adjacent panels line up.
AXES_LEFT, AXES_BOTTOM, AXES_WIDTH, AXES_HEIGHT = 0.17, 0.14, 0.79, 0.78
_LEGEND_ROW_HEIGHT = 0.047
_LEGEND_ROW_CHARACTERS, _LEGEND_HANDLE_CHARACTERS = 56, 5
_TICK_STEPS = (1, 2, 5, 10)

_RC_PARAMS: Any = {
    "font.size": 11.5,
    "legend.fontsize": 10,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-2, 4),
    "text.parse_math": False,  # the user's names may contain $
    "svg.fonttype": "none",
    "svg.hashsalt": "lossjump",
}


class Panel(NamedTuple):
    """A `caption`, and a function `draw` that plots the panel on the axes that it is given."""

    caption: str
    draw: Callable[[Axes], object]


class RenderedPanel(NamedTuple):
    """A `caption`, and the image as a `data_uri`, which is None if rendering failed."""

    caption: str
    data_uri: str | None


def render_panels(panels: Iterable[Panel]) -> list[RenderedPanel]:
    """Return `panels` as SVG images.

    An exception while generating or drawing a panel becomes part of its caption, so that a
    plotting error does not prevent the report.
    """
    rendered, caption = [], "A picture"
    iterator = iter(panels)
    with mpl.rc_context(_RC_PARAMS), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        while True:
            try:
                caption, draw = next(iterator)
                rendered.append(RenderedPanel(caption, _render_svg(draw)))
            except StopIteration:
                return rendered
            except Exception as error:
                logging.getLogger("lossjump").debug("Rendering a panel failed.", exc_info=True)
                rendered.append(RenderedPanel(f"{caption} It could not be drawn: {error!r}", None))
            caption = "A picture is missing."  # used if the next panel fails before it has one


def _render_svg(draw: Callable[[Axes], object]) -> str:
    """Return what `draw` plots as a data URI, with a legend above it if it has labels."""
    figure = Figure(figsize=(4.8, 3.8))
    ax = figure.add_axes((AXES_LEFT, AXES_BOTTOM, AXES_WIDTH, AXES_HEIGHT))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(6, steps=_TICK_STEPS))
    draw(ax)
    if labels := ax.get_legend_handles_labels()[1]:
        entry_characters = max(map(len, labels)) + _LEGEND_HANDLE_CHARACTERS
        column_count = min(len(labels), _LEGEND_ROW_CHARACTERS // entry_characters)
        legend_height = _LEGEND_ROW_HEIGHT * math.ceil(len(labels) / column_count)
        ax.set_position((AXES_LEFT, AXES_BOTTOM, AXES_WIDTH, 0.8 - legend_height))
        spacing: Any = {"handlelength": 1.2, "handletextpad": 0.4, "labelspacing": 0.2}
        figure.legend(
            loc="upper right", ncols=column_count, columnspacing=1, borderpad=0, **spacing
        )
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def select_plotted_axes(problem: PDE, axis_indices: Sequence[int]) -> list[int]:
    """Return at most two of the `axis_indices` of `problem`, the horizontal one first.

    These are the first two spatial axes if there are two. Otherwise time is horizontal.
    """
    spatial_indices = [index for index in axis_indices if problem.axes[index] != "t"]
    time_indices = [index for index in axis_indices if index not in spatial_indices]
    return spatial_indices[:2] if len(spatial_indices) > 1 else time_indices + spatial_indices


def set_spatial_aspect(
    ax: Axes, problem: PDE, axis_indices: Sequence[int], length_axes: set[int]
) -> None:
    """Give both axes of `ax` the same scale if both `axis_indices` of `problem` are `length_axes`.

    A domain whose sides differ by more than MAX_ASPECT_RATIO fills the panel instead, under the
    title "not to scale".
    """
    if not length_axes.issuperset(axis_indices):
        return
    corners = np.array([problem.low, problem.high])[:, axis_indices]
    side_lengths = corners[1] - corners[0]
    if side_lengths.max() > MAX_ASPECT_RATIO * side_lengths.min():
        ax.set_title("not to scale", loc="right", fontsize="small")
        return
    # Scattered points may cover only a strip of the domain.
    ax.update_datalim(corners)
    ax.set_aspect("equal")
    for axis, length in zip((ax.xaxis, ax.yaxis), side_lengths, strict=True):
        interval_count = max(round(5 * length / side_lengths.max()), 1)
        axis.set_major_locator(MaxNLocator(interval_count, steps=_TICK_STEPS))


def add_panel_colorbar(ax: Axes, image: ScalarMappable) -> None:
    """Narrow `ax`, and add a colour bar for `image` to its right."""
    ax.set_position((AXES_LEFT, AXES_BOTTOM, 0.62, AXES_HEIGHT))
    colorbar_ax = ax.figure.add_axes((0.81, AXES_BOTTOM, 0.03, AXES_HEIGHT))
    ax.figure.colorbar(image, cax=colorbar_ax)
    colorbar_ax.yaxis.set_offset_position("left")
    colorbar_ax.yaxis.get_offset_text().set_horizontalalignment("center")


def plot_scattered_values(
    ax: Axes,
    problem: PDE,
    axis_indices: list[int],
    length_axes: set[int],
    points: np.ndarray,
    values: np.ndarray,
) -> None:
    """Plot the signed `values`, (n,), as coloured markers on `ax`, skipping any that are NaN.

    `points`, (n, axes), are projected onto the two `axis_indices` of `problem`, and drawn to
    scale if both are in `length_axes`.
    """
    rows = np.flatnonzero(np.isfinite(values))
    # The largest magnitudes are drawn last, so that other markers do not cover them.
    rows = rows[np.argsort(np.abs(values[rows]))]
    marker_area = np.clip(4e4 / max(len(rows), 1), 7, 25)
    x, y = points[rows][:, axis_indices].T
    color_limit = np.abs(values[rows]).max(initial=0) or 1
    colors: Any = {"c": values[rows], "cmap": "RdBu_r", "vmin": -color_limit, "vmax": color_limit}
    x_label, y_label = (problem.axes[index] for index in axis_indices)
    ax.set(xlabel=x_label, ylabel=y_label, facecolor="#cfcfcf")
    add_panel_colorbar(ax, ax.scatter(x, y, s=marker_area, linewidths=0, rasterized=True, **colors))
    set_spatial_aspect(ax, problem, axis_indices, length_axes)
