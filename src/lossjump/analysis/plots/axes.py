"""Axis scales, labels, legends and colour bars."""

from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, ScalarFormatter


def add_colorbar(ax: Axes, image: ScalarMappable) -> None:
    """Add a colour bar for `image` to the right of `ax`."""
    formatter = ScalarFormatter()
    formatter.set_powerlimits((-2, 4))
    colorbar = ax.figure.colorbar(image, ax=ax, pad=0.03, aspect=14, format=formatter)
    colorbar.ax.yaxis.set_offset_position("left")


def add_legend_below(figure: Figure, ax: Axes, column_count: int) -> None:
    """Add a legend of `column_count` columns below `figure`, with each label of `ax` once."""
    handles, labels = ax.get_legend_handles_labels()
    handle_by_label = dict(zip(labels, handles, strict=True))
    figure.legend(
        handle_by_label.values(),
        handle_by_label.keys(),
        loc="outside lower center",
        ncols=column_count,
    )


def format_epoch_axis(ax: Axes) -> None:
    """Label the x axis of `ax` as epochs, with ticks such as 20k."""
    ax.set_xlabel("epoch")
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.margins(x=0.01)


def format_post_switch_axis(ax: Axes, epoch_count: int) -> None:
    """Make the x axis of `ax` symmetric-logarithmic, from the switch at 0 to `epoch_count`."""
    ax.set_xscale("symlog", linthresh=1, linscale=0.4)
    ax.set(xlim=(0, epoch_count), xlabel="epochs after the switch")


def format_power_of_ten(value: float) -> str:
    r"""Return `value` as mathtext, such as $10^{-4}$ or $2.5\times10^{-3}$."""
    mantissa, exponent = f"{value:.3e}".split("e")
    factor = "" if float(mantissa) == 1 else rf"{float(mantissa):g}\times"
    return f"${factor}10^{{{int(exponent)}}}$"
