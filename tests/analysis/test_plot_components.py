"""The shared plotting components, on arrays alone."""

import pandas as pd

from lossjump.analysis.plots.axes import format_power_of_ten
from lossjump.analysis.plots.builder import FigureBuilder


def test_format_power_of_ten_omits_unit_mantissa():
    assert [format_power_of_ten(rate) for rate in (1e-4, 2.5e-3)] == [
        "$10^{-4}$",
        r"$2.5\times10^{-3}$",
    ]


def test_figure_is_saved_with_its_plotted_numbers(tmp_path):
    builder = FigureBuilder("Title", 2, 2)
    builder.plot_line(builder.figure.subplots(), "left", "error", [0, 1], [2.5, 4])
    builder.build_figure().save([tmp_path / "figure.png", tmp_path / "figure.csv"])
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
    rows = pd.read_csv(tmp_path / "figure.csv").to_numpy().tolist()
    assert rows == [["left", "error", 0, 2.5], ["left", "error", 1, 4]]
