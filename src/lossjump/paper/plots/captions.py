"""Caption text. The user can override any setting, so it is read from the stored runs."""

from collections.abc import Iterable, Mapping

from lossjump.paper.analysis.runs import RunCollection
from lossjump.workflow.sweep import format_learning_rate

ACTIVATION_LABELS = {
    "tanh": "tanh",
    "relu3": "ReLU³/6",
    "sin": "sin",
    "gelu": "GELU",
    "silu": "SiLU",
    "softplus": "softplus",
}


def format_provenance(runs: RunCollection, scale: str, remedies: Mapping[str, str]) -> str:
    """Return a parenthesis that names `scale`, the seeds of `runs` and any `remedies`.

    `remedies` maps an experiment to the mitigation method that replaces the paper's switch in it.
    """
    seeds = _join_unique(run.seed for run in runs.all)
    parts = [f"scale: {scale}"]
    if seeds:
        parts.append(f"seeds {seeds}" if "," in seeds else f"seed {seeds}")
    parts += [f"{experiment} with the remedy {remedy}" for experiment, remedy in remedies.items()]
    return f"({'; '.join(parts)})"


def describe_settings(runs: RunCollection) -> list[str]:
    """Return one line for each experiment in `runs`: its network, grid, loss and optimiser."""
    lines = []
    for experiment in runs.experiments:
        first_seed_runs = [branch[0] for branch in runs.get_branches(experiment).values()]
        settings, stage = first_seed_runs[0].settings["run"], first_seed_runs[0].stage
        network, grid_shape = settings["network"], " x ".join(map(str, settings["grid"].values()))
        rates = [run.learning_rate for run in first_seed_runs if run.learning_rate]
        rate_labels = _join_unique(map(format_learning_rate, sorted(rates, reverse=True)))
        features = " with Fourier features" if network.get("fourier_features") else ""
        lines.append(
            f"{experiment}: {network['depth']} x {network['width']} "
            f"{ACTIVATION_LABELS[network['activation']]}{features}, {grid_shape} points; "
            f"{stage['epochs']:,} epochs of {stage['loss']} loss by "
            f"{stage['optimizer']}{f' at {rate_labels}' if rates else ''}"
        )
    return lines


def _join_unique(values: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(map(str, values)))
