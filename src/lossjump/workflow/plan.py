"""Every run that the configuration describes, by experiment, seed and name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from lossjump.core.pde.problem import PDE
from lossjump.core.schema import (
    PositiveInt,
    Settings,
    format_value,
    merge_mappings,
    validate_settings,
)
from lossjump.core.settings import MAX_POINTS, Precision, Stage
from lossjump.errors import InputError
from lossjump.io.build import build_problem
from lossjump.io.check import check_problem
from lossjump.io.problem_file import ProblemFile, read_problem
from lossjump.workflow.config import Control, Experiment, WorkflowConfig
from lossjump.workflow.run import Run
from lossjump.workflow.run_validation import check_run
from lossjump.workflow.store.results import PRETRAIN
from lossjump.workflow.sweep import format_learning_rate

# Keys that only affect the model loss. A control run omits them, so branches can share one.
MODEL_LOSS_KEYS = (
    "problem",
    "weights",
    "sampling",
    "points",
    "derivative_weights",
    "frequency_power",
    "supervised",
)

# Claim 8 compares a claim 1 branch with its linearization over this many epochs after the switch.
PREDICTION_EPOCHS = 1000


class RunId(NamedTuple):
    """Identifies a run in a plan, and its directory under results/<scale>/runs."""

    experiment: str
    seed: int
    name: str


class BranchOrigin(Settings):
    """The keys of a branch's overrides that apply to its run rather than to its stage."""

    scratch: bool = False
    switch_epoch: PositiveInt | None = None
    precision: Precision | None = None
    problem: str | None = None


@dataclass(frozen=True)
class Comparison:
    """A control, with the names of its branch and of the control run that keeps the data loss.

    For claim 1, `prediction` names the run that repeats the branch on the linearized network.
    """

    control: Control
    branch: str
    control_run: str
    prediction: str | None


class Plan:
    """The validated runs of `config`. Problems without a path are read from `problem_directory`.

    Attributes:
        branches: The names of each experiment's branches, with its main branch first. They have
            the experiment's own settings, without its `sweep`.
        comparisons: One entry per enabled control.
        mitigations: The names of each experiment's remedy runs.
        warnings: The warnings from checking problem files.
        load_problem: Cached; maps a path to the file, its PDE and its overrides of the defaults.
        check_problem_file: Cached; validates the problem at a path and adds to `warnings`.
    """

    def __init__(self, config: WorkflowConfig, problem_directory: Path) -> None:
        self.config, self._problem_directory = config, problem_directory
        self.load_problem, self.check_problem_file = (
            cache(self._load_problem),
            cache(self._check_problem_file),
        )
        self._runs: dict[str, dict[str, Run]] = {}  # by experiment and name, at seed 0
        self.warnings: list[str] = []
        self.branches = {name: self._add_experiment(name) for name in config.experiments}
        self.comparisons = [
            self._add_control(name, control) for name, control in config.controls.items() if control
        ]
        method_comparisons = config.remedies.experiments
        self.mitigations = {
            name: self._add_remedies(name)
            for name in method_comparisons
            if method_comparisons[name]
        }

    def get_run(self, run_id: RunId) -> Run:
        """Return the run `run_id`, with the seed set in it and in its parent."""
        runs = self._runs.get(run_id.experiment, {})
        if run_id.name not in runs:
            raise InputError(
                f"{run_id.experiment} has no run {run_id.name}; the config describes "
                f"{', '.join(runs or self._runs)}"
            )
        run = runs[run_id.name]
        parent = run.parent and run.parent.model_copy(update={"seed": run_id.seed})
        return run.model_copy(update={"seed": run_id.seed, "parent": parent})

    def has_run(self, experiment: str, name: str) -> bool:
        """Return whether `experiment` has a run called `name`."""
        return name in self._runs.get(experiment, {})

    def _load_problem(self, path: Path) -> tuple[ProblemFile, PDE, dict[str, Any]]:
        file, overrides = read_problem(path)
        return file, build_problem(file), overrides

    def _check_problem_file(self, path: Path) -> None:
        """Raise InputError if the problem at `path` is inconsistent, and record its warnings."""
        report = check_problem(*self.load_problem(path)[:2])
        self.warnings += [f"{path}: {text}" for text in report.warnings]

    def _resolve_problem(self, name: str, location: str) -> ProblemFile:
        """Return the problem `name`: a path if it has a suffix, else a packaged problem."""
        path = Path(name) if Path(name).suffix else self._problem_directory / f"{name}.yaml"
        if not path.is_file():
            problem_names = ", ".join(
                sorted(file.stem for file in self._problem_directory.glob("*.yaml"))
            )
            raise InputError(
                f"{location}: problem = {format_value(name)}: "
                f"expected a file or one of {problem_names}"
            )
        if Path(name).suffix:
            self.check_problem_file(path)
        return self.load_problem(path)[0]

    def validate_run(self, run: Run, location: str, precision: Precision | None = None) -> Run:
        """Return `run` with the precision and batch size that its optimizer requires.

        Args:
            run: The run to validate against its problem and its parent.
            location: The prefix of error messages.
            precision: The precision that was requested for this run in particular, if any.
        """
        if run.stage.is_least_squares:
            # Gauss-Newton squares the Jacobian's condition number.
            if precision == "float32":
                raise InputError(f"{location}: precision = 'float32': Gauss-Newton needs float64")
            precision = "float64"
        stage = run.stage
        if stage.optimizer == "lbfgs":
            # Its line search needs the same loss at every step, so it takes all rows.
            points = stage.points.model_copy(update={"data": MAX_POINTS})
            stage = stage.model_copy(update={"points": points})
        run = run.model_copy(update={"precision": precision or run.precision, "stage": stage})
        parent_problem = self.load_problem(run.parent.problem.path)[1] if run.parent else None
        check_run(run, self.load_problem(run.problem.path)[1], parent_problem, location)
        return run

    def add_run(self, experiment: str, name: str, run: Run, location: str) -> str:
        """Register `run` as `name` in `experiment`, and return `name`.

        Raises:
            InputError: Another run has that name. The message starts with `location`.
        """
        if self._runs.setdefault(experiment, {}).setdefault(name, run) != run:
            raise InputError(f"{location}: {experiment} already has another run named {name}")
        return name

    def _add_experiment(self, name: str) -> list[str]:
        """Add the runs of experiment `name`. Return its branches' names, the main one first."""
        experiment, key_path = self.config.experiments[name], ("experiments", name)
        location = f"config: experiments.{name}"
        pretraining = self.create_pretraining(experiment, location)
        self.add_run(name, PRETRAIN, pretraining, location)
        branches = self.create_branches(experiment, pretraining, key_path)
        return [self.add_run(name, label, run, location) for label, run in branches.items()]

    def create_pretraining(self, experiment: Experiment, location: str) -> Run:
        """Return the validated pretraining of `experiment`. Messages start with `location`."""
        pretraining = Run(
            problem=self._resolve_problem(experiment.problem, location),
            network=experiment.network,
            seed=0,
            precision=self.config.precision,
            grid=experiment.grid,
            stage=experiment.pretrain,
        )
        return self.validate_run(pretraining, location, experiment.precision)

    def create_branches(
        self, experiment: Experiment, pretraining: Run, key_path: Sequence[str]
    ) -> dict[str, Run]:
        """Return the branches of `experiment` from `pretraining` by name, the main one first.

        The main branch, which figures show in detail, has the latest switch and the default rate.
        Error messages start with `key_path`.
        """
        remedies = self.config.remedies.enabled_branches
        switch_remedies = [
            remedy for remedy, overrides in remedies.items() if "scratch" not in overrides
        ]
        if experiment.remedy not in (None, *switch_remedies):
            raise InputError(
                f"config: {'.'.join(key_path)}.remedy = {experiment.remedy!r}: "
                f"expected one of {', '.join(switch_remedies)}"
            )
        default_rate = experiment.switch.learning_rate
        branches: dict[str, Run] = {}
        for epoch in sorted(experiment.switch_epochs or [experiment.pretrain.epochs], reverse=True):
            for rate in sorted(
                experiment.learning_rates or [default_rate],
                key=lambda value: (value != default_rate, -value),
            ):
                overrides = {"learning_rate": rate, "switch_epoch": epoch}
                overrides = merge_mappings(remedies.get(experiment.remedy or "", {}), overrides)
                run = self.create_branch(
                    pretraining, experiment.switch, overrides, "config", (*key_path, "switch")
                )
                rate_label = f"lr{format_learning_rate(rate)}" if run.stage.is_first_order else None
                label = "_".join(filter(None, [f"switch{epoch}", rate_label, experiment.remedy]))
                branches.setdefault(label, run)
        return branches

    def _create_experiment_branch(
        self, name: str, overrides: Mapping[str, Any], *key_path: str
    ) -> Run:
        if name not in self.config.experiments:
            experiment_names = ", ".join(self.config.experiments)
            raise InputError(
                f"config: {'.'.join(key_path)}: unknown experiment {name!r}; "
                f"expected {experiment_names}"
            )
        experiment = self.config.experiments[name]
        latest_switch = {
            "switch_epoch": max(experiment.switch_epochs or [experiment.pretrain.epochs])
        }
        pretraining = self._runs[name][PRETRAIN]
        return self.create_branch(
            pretraining,
            experiment.switch,
            merge_mappings(latest_switch, overrides),
            "config",
            key_path,
        )

    def create_branch(
        self,
        parent: Run,
        base_stage: Stage,
        overrides: Mapping[str, Any],
        source: str,
        key_path: Sequence[str],
    ) -> Run:
        """Return the validated run that continues from `parent`, or starts from scratch.

        Args:
            parent: The pretraining run, which also supplies the problem and the network.
            base_stage: The stage before `overrides` are applied.
            overrides: Keys of `Stage` and of `BranchOrigin`.
            source: The file that error messages name.
            key_path: The keys that lead to `overrides` in that file.
        """
        origin_overrides = {
            name: value for name, value in overrides.items() if name in BranchOrigin.model_fields
        }
        stage_overrides = {
            name: value for name, value in overrides.items() if name not in origin_overrides
        }
        origin = validate_settings(BranchOrigin, origin_overrides, source, *key_path)
        location = f"{source}: {'.'.join(key_path)}"
        stage = validate_settings(
            Stage, merge_mappings(base_stage.model_dump(), stage_overrides), source, *key_path
        )
        epoch = origin.switch_epoch
        if epoch and not (parent.grid and parent.stage.is_checkpoint_epoch(epoch)):
            raise InputError(
                f"{location}.switch_epoch = {epoch}: expected a pretraining checkpoint"
            )
        file = self._resolve_problem(origin.problem, location) if origin.problem else parent.problem
        run = parent.model_copy(
            update={
                "problem": file,
                "stage": stage,
                "parent": None if origin.scratch else parent,
                "switch_epoch": None if origin.scratch else epoch,
            }
        )
        return self.validate_run(run, location, origin.precision)

    def _add_control(self, name: str, control: Control) -> Comparison:
        """Add the branch and the control run of `control`, reusing equal runs in the plan."""
        experiment, names = control.experiment, []
        shared_overrides = {
            key: value for key, value in control.switch.items() if key not in MODEL_LOSS_KEYS
        }
        for run_name, overrides in (
            (name, control.switch),
            (f"{name}_sham", shared_overrides | {"loss": "data"}),
        ):
            run = self._create_experiment_branch(experiment, overrides, "controls", name, "switch")
            if run_name == name and control.stop_after and control.stop_after < run.stage.epochs:
                capped_overrides = merge_mappings(overrides, {"epochs": control.stop_after})
                run = self._create_experiment_branch(
                    experiment, capped_overrides, "controls", name, "switch"
                )
            equal_run_names = (
                other_name for other_name, other in self._runs[experiment].items() if other == run
            )
            location = f"config: controls.{name}"
            names.append(
                next(equal_run_names, None) or self.add_run(experiment, run_name, run, location)
            )
        branch, control_run = names
        return Comparison(control, branch, control_run, self._add_prediction(name, control, branch))

    def _add_prediction(self, name: str, control: Control, branch: str) -> str | None:
        """Add `branch` of the control `name` on the linearized network, and return its name.

        Return None unless `control` is for claim 1 and has a first-order optimizer.
        """
        run = self._runs[control.experiment][branch]
        if control.claim != 1 or not run.stage.is_first_order:
            return None
        epochs = min(run.stage.epochs, PREDICTION_EPOCHS)
        stage = run.stage.model_copy(update={"linearized": True, "epochs": epochs})
        run = run.model_copy(update={"stage": stage})
        location = f"config: controls.{name}"
        return self.add_run(control.experiment, f"{name}_linearized", run, location)

    def _add_remedies(self, experiment: str) -> list[str]:
        """Add one run of `experiment` per enabled remedy, and return their names."""
        remedies, names = self.config.remedies, []
        comparison = remedies.experiments[experiment]
        key_path = ("remedies", "experiments", experiment)
        assert comparison is not None
        entries = [
            *remedies.branches.items(),
            *comparison.epochs.items(),
            *comparison.branches.items(),
        ]
        removed = {name for name, value in entries if value is None}
        for name in (*comparison.epochs, *comparison.branches):
            if name not in remedies.branches or name not in (*comparison.epochs, *removed):
                raise InputError(
                    f"config: {'.'.join(key_path)}: the branch {name!r} needs its epochs and "
                    f"an entry in remedies.branches, which has {', '.join(remedies.branches)}"
                )
        for name, epochs in comparison.epochs.items():
            if name in removed:
                continue
            branch_overrides = comparison.branches.get(name) or {}
            overrides = merge_mappings(
                comparison.switch,
                remedies.enabled_branches[name],
                {"epochs": epochs},
                branch_overrides,
            )
            run = self._create_experiment_branch(experiment, overrides, *key_path, "branches", name)
            names.append(
                self.add_run(experiment, name, run, f"config: {'.'.join(key_path)}.{name}")
            )
        return names
