"""A collection of finished runs, looked up by experiment and name."""

from collections.abc import Iterable
from pathlib import Path

from lossjump.workflow.store.results import PRETRAIN, StoredRun


class RunCollection:
    """The runs stored in `directories`. A lookup returns one run per seed, in that order."""

    def __init__(self, directories: Iterable[Path]) -> None:
        self.all = [StoredRun(directory) for directory in directories]

    @property
    def experiments(self) -> list[str]:
        """The experiment names, in order of first appearance."""
        return list(dict.fromkeys(run.experiment for run in self.all))

    def get_runs(self, experiment: str, name: str) -> list[StoredRun]:
        """Return the runs of `experiment` that are called `name`."""
        return [run for run in self.all if (run.experiment, run.name) == (experiment, name)]

    def get_pretraining_runs(self, experiment: str) -> list[StoredRun]:
        """Return the runs from which the branches of `experiment` start."""
        return self.get_runs(experiment, PRETRAIN)

    def get_branches(self, experiment: str) -> dict[str, list[StoredRun]]:
        """Return the runs of `experiment` by branch name, without its pretraining."""
        names = dict.fromkeys(run.name for run in self.all if run.experiment == experiment)
        return {name: self.get_runs(experiment, name) for name in names if name != PRETRAIN}

    def get_main_branch(self, experiment: str) -> list[StoredRun]:
        """Return the runs of the first branch of `experiment`, which figures show in detail."""
        return next(iter(self.get_branches(experiment).values()))
