"""The directories of the runs and reports of a user's problem."""

import itertools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from lossjump.errors import InputError
from lossjump.io.files import translate_write_errors
from lossjump.workflow.layout import ResultsLayout
from lossjump.workflow.plan import RunId
from lossjump.workflow.run import Run
from lossjump.workflow.store.results import GUARDED, PRETRAIN

ReportKind = Literal["studies", "solutions"]

# For each reserved name, <name>.txt contains the path of the problem file that owns it.
_OWNER_DIRECTORY = Path("results/problems")


def reserve_directory_name(path: Path, may_write: bool) -> str:
    """Return the name of the result directories of the problem file `path`.

    It is the file's stem, or `stem-2`, `stem-3`... if other files have reserved that stem. The
    reservation is recorded only if `may_write` is set.
    """
    # Snakemake would read {} as a wildcard and <> as a path variable.
    stem = re.sub(r"[{}<>\x00-\x1f]|^\.+$", "_", path.stem)
    absolute_path, working_directory = path.parent.resolve() / path.name, Path.cwd()
    # A relative path, where possible, lets the user move the whole working directory.
    encoded_path = os.fsencode(
        absolute_path.relative_to(working_directory)
        if absolute_path.is_relative_to(working_directory)
        else absolute_path
    )
    for suffix in itertools.count(1):
        name = stem if suffix == 1 else f"{stem}-{suffix}"
        owner_path = _OWNER_DIRECTORY / f"{name}.txt"
        with translate_write_errors(owner_path):
            if not owner_path.exists() and may_write:
                _OWNER_DIRECTORY.mkdir(parents=True, exist_ok=True)
                owner_path.write_bytes(encoded_path)
            if not owner_path.exists() or owner_path.read_bytes() == encoded_path:
                return name
    raise AssertionError


class StudyLayout:
    """Adds `runs`, by branch name, to the plan of `layout` as the experiment `study_<name>`.

    A study and a solution of the same problem share these runs.
    """

    def __init__(self, layout: ResultsLayout, name: str, runs: Mapping[str, Run]) -> None:
        self._layout, self._name, self._runs = layout, name, runs
        self._experiment = f"study_{name}"
        for branch, run in runs.items():
            layout.plan.add_run(self._experiment, branch, run, str(run.problem.path))

    def get_report_directory(self, kind: ReportKind) -> str:
        """Return the directory of the report of `kind`. A study without data raises InputError."""
        if kind == "studies" and PRETRAIN not in self._runs:
            raise InputError(
                f"{self.get_primary_run().problem.path}: a study compares switches from data, and "
                "there are none. Give it `data` or a `solution` to sample, or use `lossjump solve`."
            )
        return f"{self._layout.root}/{kind}/{self._name}"

    def get_run_directories(self, kind: ReportKind) -> list[str]:
        """Return the directories of the runs that the report of `kind` reads, at every seed."""
        names = [name for name in self._runs if kind == "studies" or name in (PRETRAIN, GUARDED)]
        return self._layout.get_run_directories(
            [(self._experiment, names)], self._layout.config.seeds
        )

    def get_primary_run(self) -> Run:
        """Return the `guarded` run at the first seed, which gives the reported solution."""
        return self._layout.plan.get_run(
            RunId(self._experiment, self._layout.config.seeds[0], GUARDED)
        )
