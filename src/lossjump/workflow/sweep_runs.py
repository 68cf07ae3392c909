"""Adds the runs of an experiment's sweep to a plan: pretrainings, branches and control runs."""

from dataclasses import dataclass

from lossjump.errors import InputError
from lossjump.workflow.plan import MODEL_LOSS_KEYS, Plan
from lossjump.workflow.run import Run
from lossjump.workflow.store.results import PRETRAIN
from lossjump.workflow.sweep import (
    Combination,
    check_sweep_size,
    expand_sweep,
    format_learning_rate,
    format_swept_values,
)

_MODEL_LOSS_PATHS = tuple(f"switch.{key}" for key in ("loss", *MODEL_LOSS_KEYS))
# The keys of an experiment that affect its pretraining.
_PRETRAINING_KEYS = ("problem", "network", "grid", "precision", "pretrain")


@dataclass(frozen=True)
class SweepBranch:
    """One branch of one combination of an experiment's sweep.

    Attributes:
        values: The text of its value of each swept key.
        grid_index: The index of the combination's grid in `sweep`.
        factors: The text of each setting that distinguishes it within that grid.
        experiment: The `RunId.experiment` of its runs, which all share one pretraining.
        branch: The name of the branch.
        control_run: The name of its control run, if the experiment has `sham` set.
    """

    values: dict[str, str]
    grid_index: int
    factors: dict[str, str]
    experiment: str
    branch: str
    control_run: str | None


def add_sweep_runs(plan: Plan, name: str) -> list[SweepBranch]:
    """Add the runs of each combination of experiment `name` to `plan`. Return its branches."""
    experiment = plan.config.experiments[name]
    branches = [
        branch
        for combination in expand_sweep(name, experiment)
        for branch in _add_combination(plan, name, combination)
    ]
    if experiment.sweep:
        check_sweep_size(name, len(branches), "branches per seed")
    return branches


def _add_combination(plan: Plan, name: str, combination: Combination) -> list[SweepBranch]:
    """Add the runs of `combination`, of the experiment `name`, and return its branches.

    The swept values that affect a run are appended to its directory's name, so combinations
    share a run, and its job, wherever those values agree.
    """
    experiment, values = combination.experiment, combination.values
    key_path, location = ("experiments", name, "sweep"), f"config: experiments.{name}.sweep"
    directory = name + combination.format_suffix(
        key for key in values if key.partition(".")[0] in _PRETRAINING_KEYS
    )
    pretraining = plan.create_pretraining(experiment, location)
    plan.add_run(directory, PRETRAIN, pretraining, location)
    # The name of a branch already has its switch epoch, its rate and its remedy.
    stage_keys = [
        key for key in values if key.partition(".")[0] == "switch" and key != "switch.learning_rate"
    ]
    runs = plan.create_branches(experiment, pretraining, key_path)
    branches = []
    for label, run in runs.items():
        run_values = _format_run_values(plan, name, combination, run)
        branch = label + combination.format_suffix(stage_keys)
        # An optimizer without a learning rate has one run for all the swept rates.
        if run.stage.is_first_order or not plan.has_run(directory, branch):
            plan.add_run(directory, branch, run, location)
        control_run = None
        if experiment.sham:
            control_keys = (key for key in stage_keys if not key.startswith(_MODEL_LOSS_PATHS))
            control_run = f"{label}{combination.format_suffix(control_keys)}_sham"
            if not plan.has_run(directory, control_run):
                plan.add_run(directory, control_run, _create_control_run(plan, name, run), location)
        factors = {key: values[key] for key in combination.grid_keys}
        if len(experiment.switch_epochs or ()) > 1:
            factors["switch_epoch"] = str(run.switch_epoch)
        if len(experiment.learning_rates or ()) > 1 and run.stage.is_first_order:
            factors["learning_rate"] = format_learning_rate(run.stage.learning_rate)
        branches.append(
            SweepBranch(run_values, combination.grid_index, factors, directory, branch, control_run)
        )
    return branches


def _format_run_values(plan: Plan, name: str, combination: Combination, run: Run) -> dict[str, str]:
    """Return the values that `run` has for the keys that experiment `name` sweeps.

    Raises:
        InputError: Another setting has replaced a value that `combination` sets.
    """
    experiment = combination.experiment.model_copy(update={"switch": run.stage})
    values = format_swept_values(plan.config.experiments[name].sweep, experiment)
    for key in combination.grid_keys:
        if values[key] != combination.values[key]:
            raise InputError(
                f"config: experiments.{name}.sweep.{key} = {combination.values[key]} has no "
                f"effect: the experiment's remedy, optimizer or learning_rates make it "
                f"{values[key]}"
            )
    return values


def _create_control_run(plan: Plan, name: str, branch: Run) -> Run:
    """Return `branch`, of the sweep of experiment `name`, with the data loss.

    Its MODEL_LOSS_KEYS are those of the unswept experiment, so that branches can share it.
    """
    switch = plan.config.experiments[name].switch
    update = {key: value for key, value in switch if key in MODEL_LOSS_KEYS}
    stage = branch.stage.model_copy(update=update | {"loss": "data"})
    location = f"config: experiments.{name}.sham"
    return plan.validate_run(branch.model_copy(update={"stage": stage}), location)
