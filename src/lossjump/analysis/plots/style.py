"""The colours, sizes and matplotlib settings that all figures share."""

from contextlib import AbstractContextManager
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

# Okabe and Ito's palette, which is distinguishable under all common kinds of colour blindness.
BLUE, ORANGE, GREEN, VERMILION = "#0072B2", "#E69F00", "#009E73", "#D55E00"
PURPLE, SKY, YELLOW, GREY, BLACK = "#CC79A7", "#56B4E9", "#F0E442", "#8C8C8C", "#000000"
PALETTE = (BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY, BLACK, GREY)
ERROR_COLOR, MODEL_LOSS_COLOR, PRETRAINING_COLOR = BLUE, ORANGE, GREY

# In inches: one and two columns of a journal page.
COLUMN_WIDTH, PAGE_WIDTH = 3.5, 7.2

_RC_PARAMS: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "figure.titlesize": 9,
    "legend.fontsize": 7,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-3, 6),
    "axes.formatter.use_mathtext": True,
    "lines.linewidth": 1.0,
    "legend.frameon": False,
    "savefig.dpi": 200,
    "pdf.fonttype": 42,
}

_BRANCH_STYLES: dict[str, dict[str, Any]] = {
    "plain": {"color": BLUE},
    "plain, at its peak": {"color": BLUE, "linestyle": ":"},
    "pretrain": {"color": GREY, "linewidth": 2},
    "sham": {"color": GREY},
    "warmup": {"color": SKY},
    "anchored": {"color": GREEN},
    "joint": {"color": GREEN},
    "weighted": {"color": PURPLE},
    "lbfgs": {"color": ORANGE},
    "guarded": {"color": VERMILION, "linewidth": 1.6},
    "guarded_adam": {"color": VERMILION, "linestyle": "-."},
    "scratch_adam": {"color": GREY, "linestyle": "--"},
    "scratch_gn": {"color": BLACK, "linestyle": "--"},
}


def use_figure_style() -> AbstractContextManager[None]:
    """Return a context with the shared rcParams. Both draw and save a figure inside it."""
    return mpl.rc_context(_RC_PARAMS)


def create_figure(title: str, width: float, height: float) -> Figure:
    """Return an empty figure of `width` by `height` inches, with the literal text `title`."""
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(title, parse_math=False, wrap=True)
    return figure


def get_branch_style(branch_name: str) -> dict[str, Any]:
    """Return the `Axes.plot` keywords for `branch_name`, which are the same in every figure."""
    defaults = {"label": branch_name, "linewidth": 0.8}
    return defaults | _BRANCH_STYLES.get(branch_name, {"color": BLACK})
