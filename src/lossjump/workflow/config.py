"""The workflow's configuration: config/config.yaml at one scale, with the user's overrides."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from lossjump.core.defaults import SolverDefaults
from lossjump.core.schema import (
    Identifier,
    NonNegativeInt,
    OneOrMore,
    PositiveFloat,
    PositiveInt,
    Settings,
    format_value,
    merge_mappings,
    validate_settings,
)
from lossjump.core.settings import Device, Grid, NetworkSettings, Precision, Stage
from lossjump.errors import InputError
from lossjump.io.yamlfile import read_yaml

# Each scale is written as its differences from the one before.
Scale = Literal["paper", "quick", "smoke"]

# Overrides of an experiment's `switch` stage. They are validated after they are merged into it.
Overrides = dict[str, Any]
Distinct = AfterValidator(lambda values: tuple(dict.fromkeys(values)))

# Lengths of the example list in the error message for a scalar `seeds`.
_DEFAULT_EXAMPLE_SEEDS, _MAX_EXAMPLE_SEEDS = 3, 20


def _reject_scalar_seeds(seeds: Any) -> Any:
    """Return `seeds` unless it is a scalar, which could mean either a count or one seed."""
    if isinstance(seeds, int | float | str):
        is_count = str(seeds).isdecimal() and int(seeds) > 0
        count = min(int(seeds), _MAX_EXAMPLE_SEEDS) if is_count else _DEFAULT_EXAMPLE_SEEDS
        example = ",".join(map(str, range(count)))
        raise ValueError(
            f"expected a list: [{example}] is {count} seeds, [{seeds}] is that one seed"
        )
    return seeds


Seeds = Annotated[OneOrMore[NonNegativeInt], BeforeValidator(_reject_scalar_seeds), Distinct]


def _drop_nulls(mapping: Any) -> Any:
    """Return `mapping` without its null values, with which an inherited key is removed."""
    if not isinstance(mapping, Mapping):
        return mapping
    return {key: value for key, value in mapping.items() if value is not None}


def _parse_sweep(sweep: Any) -> list[dict[str, Any]]:
    """Return `sweep`, which is one grid or a list of grids, as a list of non-empty grids."""
    grids = sweep if isinstance(sweep, list | tuple) else [] if sweep is None else [sweep]
    if not all(isinstance(grid, Mapping) for grid in grids):
        raise ValueError("expected a list of values for each key, as in {network.width: [20, 40]}")
    grids = [_drop_nulls(grid) for grid in grids]
    for key, values in (item for grid in grids for item in grid.items()):
        if str(key).partition(".")[0] in ("like", "seed", "seeds", "sham", "sweep"):
            raise ValueError(f"{key} cannot be swept; set like, seeds and sham beside sweep")
        if isinstance(values, Mapping):
            raise ValueError(
                f"{key} needs a list of values; join nested keys with dots, "
                f"as in {key}.{next(iter(values), 'KEY')}"
            )
        if not isinstance(values, list | tuple):
            raise ValueError(f"{key} needs a list of values, as in [{values}]")
        if not values:
            raise ValueError(f"{key} needs at least one value")
    return [grid for grid in grids if grid]


# Each grid maps dotted keys of `Experiment` to lists of values.
Sweep = Annotated[tuple[dict[str, list[Any]], ...], BeforeValidator(_parse_sweep)]


class Experiment(Settings):
    """A problem and a network, with a `pretrain` stage and the branches that switch from it.

    There is one branch per pair of `switch_epochs` and `learning_rates`. Each uses the `switch`
    stage, with the overrides of `remedy` if one is named.

    The target `experiment_<name>` trains those branches for each combination of the values in
    `sweep`. With `sham`, each also gets a control run that keeps the data loss.
    """

    problem: str
    network: NetworkSettings = NetworkSettings()
    grid: Annotated[Grid, BeforeValidator(_drop_nulls)]
    precision: Precision | None = None
    pretrain: Stage
    switch: Stage
    switch_epochs: Annotated[OneOrMore[PositiveInt], Distinct] | None = None
    learning_rates: Annotated[OneOrMore[PositiveFloat], Distinct] | None = None
    remedy: Identifier | None = None
    seeds: Seeds | None = None  # None: the top-level `seeds`
    sweep: Sweep = ()
    sham: bool = False

    @model_validator(mode="after")
    def _validate_switch_epochs(self) -> Self:
        last_epoch, checkpoint_interval = self.pretrain.epochs, self.pretrain.checkpoint_every
        for epoch in self.switch_epochs or ():
            if not self.pretrain.is_checkpoint_epoch(epoch):
                raise ValueError(
                    f"switch_epochs contains {epoch}; expected pretrain.epochs ({last_epoch}) or a "
                    f"smaller multiple of pretrain.checkpoint_every ({checkpoint_interval})"
                )
        return self


class Control(Settings):
    """A row of the claims table: a variant of an experiment's switch, tested for a loss jump."""

    claim: Annotated[PositiveInt, Field(le=4)]
    experiment: Identifier
    label: str
    switch: Overrides = {}
    stop_after: PositiveInt | None = None  # caps the branch's epochs, but not the control run's


class MethodComparison(Settings):
    """The settings with which the remedies are compared on one experiment.

    `switch` overrides the stage of every remedy. `epochs` and `branches` give each remedy's length
    and further overrides. None in either removes that remedy from this experiment.
    """

    switch: Overrides = {}
    epochs: dict[Identifier, PositiveInt | None]
    branches: dict[Identifier, Overrides | None] = {}


class MitigationSettings(Settings):
    """The config's `remedies`: each one's overrides, and the experiments that compare them."""

    branches: dict[Identifier, Overrides | None]
    experiments: dict[Identifier, MethodComparison | None]

    @property
    def enabled_branches(self) -> dict[str, Overrides]:
        """The overrides of each remedy that has not been removed with null, by name."""
        return {
            name: overrides for name, overrides in self.branches.items() if overrides is not None
        }


def _validate_gpu_model(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.]+", name):
        raise ValueError(
            "Snakemake's SLURM plugin takes only letters, digits, _ and . here; "
            "ask for the nodes that have this model with cluster.constraint"
        )
    return name


class Cluster(Settings):
    """The SLURM options of the jobs. None leaves an option to the cluster's default."""

    account: str | None = None
    cpu_partition: str | None = None
    gpu_partition: str | None = None
    gpu_model: Annotated[str, AfterValidator(_validate_gpu_model)] | None = None
    constraint: str | None = None
    max_minutes: PositiveInt = 1440


class WorkflowConfig(Settings):
    """The validated config at one scale. docs/configuration.md describes each key."""

    scale: Scale
    seeds: Seeds
    claim_seeds: Seeds
    device: Device
    precision: Precision
    compile: bool = True
    problem: Path | None = None
    cluster: Cluster = Cluster()
    experiments: dict[Identifier, Experiment]
    controls: dict[Identifier, Control | None]
    remedies: MitigationSettings
    study: Overrides  # overrides of `SolverDefaults`


class _SharedBlocks(Settings):
    shared: dict[Identifier, Overrides]


def load_config(defaults_path: Path, overrides: Mapping[str, Any]) -> WorkflowConfig:
    """Return the config in the file `defaults_path`, merged with `overrides` and validated.

    Each scale inherits from the previous one. Top-level keys, in the file or in `overrides`, apply
    at every scale.
    """
    top_level = merge_mappings(read_yaml(defaults_path), _parse_nulls(overrides))
    scales, scale_names = top_level.pop("scales"), get_args(Scale)
    if top_level["scale"] not in scale_names:
        raise InputError(
            f"config: scale = {format_value(top_level['scale'])}: expected {', '.join(scale_names)}"
        )
    if not isinstance(scales, Mapping):
        raise InputError(f"config: scales = {format_value(scales)}: expected a mapping of scales")
    for name, layer in scales.items():
        if name not in scale_names or not isinstance(layer, Mapping):
            raise InputError(
                f"config: scales.{name} = {format_value(layer)}: expected settings for "
                f"{', '.join(scale_names)}"
            )
    layers = [scales[name] for name in scale_names[: scale_names.index(top_level["scale"]) + 1]]
    # A study's defaults are the library's, so `study` is not inherited from the previous scale.
    inherited_layers = (
        {key: value for key, value in layer.items() if key != "study"} for layer in layers
    )
    values = merge_mappings(*inherited_layers, {"study": layers[-1].get("study", {})}, top_level)
    shared = validate_settings(_SharedBlocks, {"shared": values.pop("shared")}, "config").shared
    if isinstance(values["experiments"], Mapping):
        values["experiments"] = _resolve_inheritance(values["experiments"], shared)
    config = validate_settings(WorkflowConfig, values, "config")
    SolverDefaults.from_overrides(config.study, "config", "study")
    return config


def _parse_nulls(value: Any) -> Any:
    """Return `value` with each string "null", as `--config` delivers it, replaced by None."""
    if isinstance(value, Mapping):
        return {key: _parse_nulls(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_parse_nulls(item) for item in value]
    return None if value == "null" else value


def _resolve_inheritance(
    experiments: Mapping[str, Any], shared: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `experiments`, each merged over the `shared` block or experiment that `like` names.

    `like` can only name an earlier experiment.
    """
    resolved, used_bases = dict(shared), set()
    for name, experiment in experiments.items():
        if isinstance(experiment, Mapping) and "like" in experiment:
            overrides = dict(experiment)
            base_name = str(overrides.pop("like"))
            if not isinstance(resolved.get(base_name), Mapping):
                raise InputError(
                    f"config: experiments.{name}.like = {format_value(base_name)}: "
                    f"expected one of {', '.join(resolved)}"
                )
            experiment = merge_mappings(resolved[base_name], overrides)
            used_bases.add(base_name)
        elif isinstance(experiment, Mapping) and "problem" not in experiment:
            raise InputError(
                f"config: experiments.{name} = {format_value(experiment)}: expected one of "
                f"{', '.join(other_name for other_name in experiments if other_name != name)}, "
                "or a new experiment with `like` or `problem`"
            )
        resolved[name] = experiment
    for name in shared.keys() - used_bases:
        raise InputError(
            f"config: shared.{name} = {format_value(shared[name])}: no experiment is like it; "
            f"expected one of {', '.join(key for key in shared if key in used_bases)}"
        )
    return {name: resolved[name] for name in experiments}
