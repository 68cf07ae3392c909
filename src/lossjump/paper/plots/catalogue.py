"""The title and the drawing function of each figure."""

from collections.abc import Callable, Mapping
from typing import Any

from lossjump.analysis.plots.builder import FigureWithData
from lossjump.paper.analysis.runs import RunCollection
from lossjump.paper.plots import comparisons, evolution, modes, poisson, prediction, sweep, theory
from lossjump.paper.plots.captions import describe_settings, format_provenance
from lossjump.paper.theory.flow import build_flow_table
from lossjump.paper.theory.kernels import build_response_table

# Figure name -> title, and a function of the runs and the title.
_FIGURES_FROM_RUNS: dict[str, tuple[str, Callable[[RunCollection, str], FigureWithData]]] = {
    "figure1": ("Figure 1: Poisson's equation at several learning rates", poisson.draw_rate_sweep),
    "figure1_tanh": ("Figure 1: Poisson's equation with tanh", poisson.draw_rate_sweep),
    "figure1_relu3": ("Figure 1: Poisson's equation with ReLU³", poisson.draw_rate_sweep),
    "figure2": ("Figure 2: Burgers' equation", evolution.draw_burgers),
    "figure3": ("Figure 3: the heat equation", evolution.draw_heat),
    "figure4": ("Figure 4: diffusion and waves", evolution.draw_fields),
    "figure5": ("Figure 5: error by frequency", evolution.draw_error_spectra),
    "figure6": ("Figure 6: multi-stage descent", poisson.draw_stages),
    "modes": ("Claim 5: the lowest modes", modes.draw_low_modes),
    "signs": ("Claim 6: the lowest modes change sign", modes.draw_sign_changes),
    "remedies": ("Remedies", comparisons.draw_remedies),
}


def draw_figure(
    name: str, runs: RunCollection, scale: str, layout: Mapping[str, Any]
) -> FigureWithData:
    """Return the figure that the workflow's target `name` produces.

    Args:
        name: One of `lossjump.workflow.layout.FIGURES`.
        runs: The runs in `ResultsLayout.get_figure_runs(name)`.
        scale: The config's scale, for the caption.
        layout: The parsed `ResultsLayout.serialize_figure_layout(name)`.
    """
    provenance = format_provenance(runs, scale, layout.get("remedies", {}))
    match name:
        case "figure7":
            title = f"Figure 7: convergence rate by frequency {provenance}"
            return theory.draw_convergence_rates(title)
        case "kernels":
            title = f"Theorem 1 against a network {provenance}"
            return theory.draw_kernel_responses(build_response_table(), title)
        case "flow":
            title = f"The linearised gradient flow {provenance}"
            return theory.draw_gradient_flow(build_flow_table(seed=0), title)
        case "figure6_sweep":
            return sweep.draw_sweep(runs, f"Figure 6 over the settings left open {provenance}")
        case "figure6_chosen":
            return sweep.draw_best_setting(runs, scale)
        case "orders":
            title = f"Claim 4: the derivative's order {provenance}"
            return comparisons.draw_derivative_orders(runs, layout, title)
        case "peaks":
            title = f"Claim 5: where the error lies {provenance}"
            return modes.draw_error_distributions(runs, layout, title)
        case "prediction":
            title = f"Claim 8: the jump and its linearized prediction {provenance}"
            return prediction.draw_predictions(runs, layout, title)
        case "controls":
            return comparisons.draw_controls(runs, layout, f"Claims 1 to 4: controls {provenance}")
    title, draw = _FIGURES_FROM_RUNS[name]
    settings_lines = describe_settings(runs) if name.startswith("figure") else []
    return draw(runs, "\n".join([f"{title} {provenance}", *settings_lines]))
