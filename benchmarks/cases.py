"""The cases of steps.py: the paper's runs, and variants that the code was not tuned for."""

from pathlib import Path
from typing import Any

from lossjump.core.schema import merge_mappings
from lossjump.workflow import get_workflow_root
from lossjump.workflow.config import load_config
from lossjump.workflow.plan import Plan, RunId
from lossjump.workflow.run import Run

CONFIG_DIRECTORY = get_workflow_root() / "config"


def build_paper_run(experiment: str, loss: str, **changes: Any) -> Run:
    """Return a paper-scale run of `experiment` with `changes`, without quadrature compression.

    It is the pretraining if `loss` is "data", and otherwise the first run after the switch.
    """
    overrides = {"scale": "paper", "experiments": {"timed": {"like": experiment, **changes}}}
    plan = Plan(
        load_config(CONFIG_DIRECTORY / "config.yaml", overrides), CONFIG_DIRECTORY / "problems"
    )
    name = "pretrain" if loss == "data" else plan.branches["timed"][0]
    run = plan.get_run(RunId("timed", 0, name))
    return Run.model_validate(merge_mappings(run.model_dump(), {"stage": {"compress": False}}))


def build_paper_cases() -> dict[str, Run]:
    """Return the paper's runs, and its heat run with other activations, by case name."""
    return {
        "heat_model": build_paper_run("heat", "model"),
        "burgers_model": build_paper_run("burgers", "model"),
        "wave_model": build_paper_run("wave", "model"),
        "heat_data": build_paper_run("heat", "data"),
        "poisson_wide_model": build_paper_run("poisson_tanh", "model"),
        "poisson_relu3_model": build_paper_run("poisson_relu3", "model"),
        **{
            f"heat_{activation}_model": build_paper_run(
                "heat", "model", network={"activation": activation}
            )
            for activation in ("gelu", "silu", "softplus")
        },
    }


def build_variant_cases() -> dict[str, Run]:
    """Return runs with other widths, point counts, precisions and problems, by case name."""

    def make_point_settings(count: int) -> dict[str, Any]:
        return {"points": {"residual": count}}

    directory = Path(__file__).parent
    return {
        "heat_width_20": build_paper_run("heat", "model", network={"width": 20}),
        "heat_width_128": build_paper_run("heat", "model", network={"width": 128}),
        "heat_500_points": build_paper_run("heat", "model", switch=make_point_settings(500)),
        "heat_80000_points": build_paper_run("heat", "model", switch=make_point_settings(80_000)),
        "heat_float64": build_paper_run("heat", "model", precision="float64"),
        "beam_fourth_order": build_paper_run("heat", "model", problem=str(directory / "beam.yaml")),
        "system_2d": build_paper_run(
            "heat", "model", problem=str(directory / "system.yaml"), grid={"x": 11, "y": 11}
        ),
    }
