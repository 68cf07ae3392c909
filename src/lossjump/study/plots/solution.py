"""Panels of each field and definition, with bands, alternatives and true errors where known."""

from collections.abc import Iterator
from functools import cache, cached_property, partial
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes

from lossjump.analysis.plots.style import BLACK, BLUE, GREY, PALETTE
from lossjump.core.pde.functions import make_symbol
from lossjump.core.pde.grids import make_cartesian_grid, make_grid_axes
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.structure import find_gauge_fields
from lossjump.study.plots.panels import (
    MAX_PLOTTED_POINTS,
    Panel,
    add_panel_colorbar,
    plot_scattered_values,
    select_plotted_axes,
    set_spatial_aspect,
)
from lossjump.study.plots.residuals import mask_outliers
from lossjump.study.results import StudyResults
from lossjump.study.summary import format_list

MAX_PLOTTED_DEFINITIONS = 6  # besides those that the data observe
MAX_PLOTTED_ALTERNATIVES = 3
# Grid points along each plotted axis.
_LINE_RESOLUTION, _HEATMAP_RESOLUTION = 600, 140
_ALTERNATIVE_LINE_STYLES = ("--", ":", "-.")

type _Copies = dict[
    str, str
]  # an output's name in the PDE, by experiment; by "" if it has no copies


def generate_solution_panels(results: StudyResults) -> Iterator[Panel]:
    """Yield the panels of each field in `results`, and then of the definitions that use a field."""
    problem, truth = results.problem, results.data.scoring
    create_section = cache(partial(_Section, results))
    for name, copies in _group_outputs(problem).items():
        output_axes = sorted(
            {axis for each in copies.values() for axis in _find_axes(problem, each)}
        )
        plotted_axes = select_plotted_axes(problem, output_axes) or [0]
        # A field of one axis is defined along all of it, even if the midline crosses a hole.
        has_cuts = len(plotted_axes) > 1 or len(output_axes) == len(problem.axes)
        section = create_section(tuple(plotted_axes), has_cuts)
        midpoints = [
            f"{problem.axes[index]} = {(problem.low[index] + problem.high[index]) / 2:.10g}"
            for index in output_axes
            if index not in plotted_axes
        ]
        if len(plotted_axes) == 1:
            has_band = any(map(section.has_standard_error, copies.values()))
            band = ", in its 95% confidence band" if has_band else ""
            draw = partial(section.plot_lines, name=name, copies=copies)
            yield Panel(f"The answer for {name}{band}.", draw)
        else:
            location = f" at {format_list(midpoints)}" if midpoints else ""
            for each in copies.values():
                yield from section.generate_heatmaps(each, location)
        for each in copies.values() if results.data.truth_known else ():
            if (
                each in problem.fields
                and np.isfinite(truth.values[:, problem.fields.index(each)]).any()
            ):
                projection = ", projected along the other axes" if midpoints else ""
                caption = f"The true error of {each}: answer less truth{projection}."
                yield Panel(caption, partial(section.plot_true_error, name=each))


def _group_outputs(problem: PDE) -> dict[str, _Copies]:
    """Return the copies of each plotted output of `problem`, by its name in the problem file."""
    origins = {
        merged: (name, experiment.name)
        for experiment in problem.experiments
        for name, merged in experiment.names.items()
        if merged != name
    }
    definitions = [name for name, each in problem.definitions if problem.find_fields(each)]
    groups: dict[str, _Copies] = {}
    for merged in (*problem.fields, *definitions):
        name, experiment = origins.get(merged, (merged, ""))
        groups.setdefault(name, {})[experiment] = merged
    field_count = len({origins.get(merged, (merged,))[0] for merged in problem.fields})
    return dict(list(groups.items())[: field_count + MAX_PLOTTED_DEFINITIONS])


def _find_axes(problem: PDE, name: str) -> set[int]:
    """Return the indices of the axes on which the field or definition `name` depends."""
    expression = dict(problem.definitions).get(name, make_symbol(name))
    axes = {index for index, axis in enumerate(problem.axes) if expression.has(make_symbol(axis))}
    return axes.union(*map(problem.get_field_axes, problem.find_fields(expression)))


class _Section:
    """The outputs on a grid over `plotted_axes`, with every other axis fixed at its midpoint.

    If it `has_cuts`, they are NaN outside the region.
    """

    def __init__(
        self, results: StudyResults, plotted_axes: tuple[int, ...], has_cuts: bool
    ) -> None:
        self.results, self.plotted_axes = results, list(plotted_axes)
        self.problem = problem = results.problem
        resolution = _LINE_RESOLUTION if len(plotted_axes) == 1 else _HEATMAP_RESOLUTION
        point_counts = {
            axis: resolution if index in plotted_axes else 1
            for index, axis in enumerate(problem.axes)
        }
        self.coordinates = make_grid_axes(problem, point_counts, centred=True)
        self.points = make_cartesian_grid(self.coordinates)
        self.is_hidden = ~problem.contains(self.points) & has_cuts
        self.model = results.models[results.solution_name]
        self.values, self.errors = self.model.compute_outputs(self.points)

    @cached_property
    def alternatives(self) -> dict[int, dict[str, np.ndarray]]:
        """The outputs of the first alternative solutions, by their index in the verdict."""
        models = list(self.results.alternative_models.items())[:MAX_PLOTTED_ALTERNATIVES]
        return {index: model.compute_outputs(self.points)[0] for index, model in models}

    def has_standard_error(self, name: str) -> bool:
        """Return whether the output `name` has a finite standard error at any point."""
        return name in self.errors and bool(np.isfinite(self.errors[name]).any())

    def _mask_cuts(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.is_hidden, np.nan, values)

    def plot_lines(self, ax: Axes, name: str, copies: _Copies) -> None:
        """Plot the `copies` of the output `name`, with their readings, bands and alternatives."""
        (axis_index,), problem = self.plotted_axes, self.problem
        x, colors = self.points[:, axis_index], _choose_colors(len(copies))
        for index, (experiment, each) in enumerate(copies.items()):
            color, values = colors[index], self._mask_cuts(self.values[each])
            if each in problem.fields:
                style = {"color": color} if experiment else {"color": GREY, "label": "readings"}
                self._plot_readings(ax, problem.fields.index(each), style)
            # matplotlib omits a label that starts with an underscore, hence the leading space.
            ax.plot(x, values, color=color, label=f" {experiment or 'answer'}")
            if self.has_standard_error(each):
                margin = self.model.coverage_factor * self.errors[each]
                ax.fill_between(x, values - margin, values + margin, color=color, alpha=0.25, lw=0)
        self._plot_alternatives(ax, copies)
        fields = [problem.fields.index(e) for e in copies.values() if e in problem.declared.fields]
        if problem.has_solution and fields:
            truth = problem.evaluate_solution(self.points)
            for field in fields:
                label = "truth" if field == fields[0] else None
                values = self._mask_cuts(truth[:, field])
                ax.plot(x, values, "--", color=BLACK, linewidth=1, label=label)
        valid_time = self.results.verdict.get("valid_until")
        if valid_time is not None and problem.axes[axis_index] == "t":
            ax.axvspan(valid_time, problem.high[axis_index], color="#e8e8e8", label="may not hold")
        ax.set(xlabel=problem.axes[axis_index], ylabel=name)

    def _plot_alternatives(self, ax: Axes, copies: _Copies) -> None:
        """Give each alternative a line style, and a colour unless those identify experiments."""
        x, has_experiments = self.points[:, self.plotted_axes[0]], "" not in copies
        for rank, (index, outputs) in enumerate(self.alternatives.items()):
            line_style = _ALTERNATIVE_LINE_STYLES[rank]
            colors = _choose_colors(len(copies)) if has_experiments else [PALETTE[rank + 1]]
            legend_color = GREY if has_experiments else colors[0]
            ax.plot([], linestyle=line_style, color=legend_color, label=f"alternative {index}")
            for color, name in zip(colors, copies.values(), strict=False):
                ax.plot(x, self._mask_cuts(outputs[name]), linestyle=line_style, color=color)

    def _plot_readings(self, ax: Axes, field: int, style: dict[str, Any]) -> None:
        measured = mask_outliers(self.results)[:, field]
        if (rows := np.flatnonzero(np.isfinite(measured))).size:
            rows = rows[:: len(rows) // MAX_PLOTTED_POINTS + 1]
            x = self.results.data.measured.points[rows, self.plotted_axes[0]]
            ax.plot(x, measured[rows], ".", ms=4, rasterized=True, **style)

    def generate_heatmaps(self, name: str, location: str) -> Iterator[Panel]:
        """Yield the output `name`, its standard error and its alternatives.

        `location` names the fixed axes in the captions.
        """
        images = {f"The answer for {name}": self.values[name]}
        if self.has_standard_error(name):
            images[f"The standard error of {name}"] = self.errors[name]
        for index, outputs in self.alternatives.items():
            images[f"Alternative {index} for {name}"] = outputs[name]
        for caption, values in images.items():
            yield Panel(f"{caption}{location}.", partial(self._plot_heatmap, values=values))

    def _plot_heatmap(self, ax: Axes, values: np.ndarray) -> None:
        (x_index, y_index), problem = self.plotted_axes, self.problem
        values = self._mask_cuts(values).reshape([len(line) for line in self.coordinates]).squeeze()
        values = values.T if x_index < y_index else values  # imshow's rows are vertical positions
        low, high = problem.low, problem.high
        extent = (low[x_index], high[x_index], low[y_index], high[y_index])
        image = ax.imshow(
            values, origin="lower", extent=extent, aspect="auto", interpolation="none"
        )
        ax.set(xlabel=problem.axes[x_index], ylabel=problem.axes[y_index])
        add_panel_colorbar(ax, image)
        set_spatial_aspect(ax, problem, self.plotted_axes, self.results.length_axes)

    def plot_true_error(self, ax: Axes, name: str) -> None:
        """Plot the solution minus the truth for the field `name`, at the scoring points."""
        truth, field = self.results.data.scoring, self.problem.fields.index(name)
        errors = (self.results.predict_solution(truth.points) - truth.values)[:, field]
        if field in find_gauge_fields(self.problem):
            errors = errors - np.nanmean(errors)  # the field is defined only up to a constant
        if len(self.plotted_axes) > 1:
            plot_scattered_values(
                ax, self.problem, self.plotted_axes, self.results.length_axes, truth.points, errors
            )
            return
        (axis_index,) = self.plotted_axes
        ax.plot(truth.points[:, axis_index], errors, ".", color=BLUE, markersize=3, rasterized=True)
        ax.set(xlabel=self.problem.axes[axis_index], ylabel=f"error of {name}")


def _choose_colors(count: int) -> list[Any]:
    """Return `count` colours: from the palette if it has enough, and otherwise a gradient."""
    if count <= len(PALETTE):
        return list(PALETTE[:count])
    return list(mpl.colormaps["viridis"](np.linspace(0, 0.9, count)))
