"""The theory's figures plot the numbers in their tables."""

import io

import pytest
from numpy.testing import assert_allclose

from lossjump.analysis.plots.style import use_figure_style
from lossjump.paper.plots import theory
from lossjump.paper.theory.flow import build_flow_table
from lossjump.paper.theory.kernels import build_response_table


@pytest.fixture(autouse=True)
def _figure_style():
    with use_figure_style():
        yield


def render_axes(output):
    output.figure.savefig(io.BytesIO(), format="png", dpi=50)
    return output.figure.axes


def test_rate_figure_marks_each_maximum():
    output = theory.draw_convergence_rates("Rates")
    (ax,) = render_axes(output)
    data = output.data
    maxima = data.loc[data.groupby("n")["rate"].idxmax(), ["xi", "rate"]]
    assert_allclose([line.get_xydata()[0] for line in ax.lines if line.get_marker() == "o"], maxima)


def test_kernel_figure_has_one_panel_per_kernel():
    table = build_response_table()
    panels = render_axes(theory.draw_kernel_responses(table, "Kernels"))
    for ax, (kernel, rows) in zip(panels[:4], table.groupby("kernel"), strict=True):
        lines = {line.get_label(): line.get_ydata() for line in ax.lines}
        assert f"K_{kernel[1]}" in ax.get_title()
        assert_allclose(lines["measured"], rows["measured"].abs())
        assert_allclose(lines["Eq. 18-19, as printed"], rows["printed"].abs())


def test_flow_figure_shows_switch_and_peak():
    table = build_flow_table(0)
    ax = render_axes(theory.draw_gradient_flow(table, "Flow"))[0]
    lines = {line.get_label(): line.get_ydata() for line in ax.lines}
    assert_allclose(lines["modes uncoupled"], table["uncoupled_data_loss"][1:])
    assert_allclose(lines["at the switch"], table["data_loss"][0])
    bottom, top = ax.get_ylim()
    assert bottom < table["data_loss"][0] < max(lines["exact flow"]) < top
