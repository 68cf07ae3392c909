"""The finished runs of a user's problem, and the verdict computed from them."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lossjump.analysis.jumps import JUMP_RATIO_THRESHOLD, compute_sustained_rise
from lossjump.core.inference.verdict import build_verdict, compute_relative_errors
from lossjump.core.pde.problem import PDE
from lossjump.io.build import build_problem, read_coordinate_system
from lossjump.io.check import check_problem
from lossjump.io.checkpoints import read_model
from lossjump.io.dataset import load_dataset
from lossjump.io.model import TrainedModel
from lossjump.io.problem_file import ProblemSpec
from lossjump.paper.analysis.runs import RunCollection
from lossjump.workflow.run import Run
from lossjump.workflow.store.results import GUARDED, PRETRAIN


def find_length_axes(spec: ProblemSpec, problem: PDE) -> set[int]:
    """Return the indices of the axes of `problem` that are not time, an angle or a parameter.

    `spec` is the problem file's content, which declares the coordinates and the parameters.
    """
    space_axes = read_coordinate_system(spec, problem).axes
    return {problem.axes.index(axis.symbol.name) for axis in space_axes if axis.scale_factor == 1}


class StudyResults:
    """Everything that the report shows: the problem, its data, the runs and their models.

    Args:
        run: The recommended run. Its seed is the one that the report describes.
        run_directories: The finished runs, of all seeds.
        failures: The error message of each failed run, by run name.
        is_study: True for the target `study`, which compares branches; False for `solve`.

    Attributes:
        length_axes: The indices of the axes that plots draw to scale.
        all_runs: The runs of all seeds. Only the training curves and jumps.csv use other seeds.
        runs_by_name: The runs with the seed of `run`.
        models: Their trained models, by run name.
        solution_name: The run that gives the solution: `guarded`, or `pretrain` if that failed.
        diagnostics: The post-solve diagnostics in that run's checkpoint.
        problem_check: The summary and the warnings that `lossjump check` prints.
    """

    def __init__(
        self,
        run: Run,
        run_directories: Sequence[Path],
        failures: Mapping[str, str],
        *,
        is_study: bool,
    ) -> None:
        self.run, self.is_study = run, is_study
        self.problem = build_problem(run.problem)
        self.length_axes = find_length_axes(run.problem.spec, self.problem)
        root_run = run.parent or run
        self.data = load_dataset(run.problem, self.problem, root_run, root_run.samples)
        self.problem_check = check_problem(run.problem, self.problem)
        self.all_runs = RunCollection(run_directories).all
        self.runs_by_name = {
            stored.name: stored for stored in self.all_runs if stored.seed == run.seed
        }
        self.models = {
            name: read_model(stored.directory) for name, stored in self.runs_by_name.items()
        }
        self.failures = dict(failures)
        if GUARDED in self.runs_by_name and self.runs_by_name[GUARDED].diverged:
            self.failures[GUARDED] = "it diverged."
        use_pretrained = GUARDED in self.failures and PRETRAIN in self.runs_by_name
        self.solution_name = PRETRAIN if use_pretrained else GUARDED
        self.diagnostics: dict[str, Any] = self.models[self.solution_name].findings

    @cached_property
    def alternative_models(self) -> dict[int, TrainedModel]:
        """The model of each alternative solution that has one, by its index in the verdict."""
        directory = self.runs_by_name[self.solution_name].directory
        return {
            index: read_model(directory, index)
            for index, entry in enumerate(self.verdict["alternatives"])
            if entry["has_model"]
        }

    def predict(self, run_name: str, points: np.ndarray) -> np.ndarray:
        """Return the fields, (n, fields), of the run `run_name` at `points`, (n, axes)."""
        with torch.no_grad():
            # A reference solution may have rows outside the domain, which must not fail the report.
            return self.models[run_name].evaluate_all_fields(points, extrapolate=True).numpy()

    def predict_solution(self, points: np.ndarray) -> np.ndarray:
        """Return the reported solution, (n, fields), at `points`, (n, axes)."""
        return self.predict(self.solution_name, points)

    def compute_relative_errors(self, run_name: str) -> dict[str, float]:
        """Return the relative L2 error of the run `run_name` for each field with a known truth."""
        return compute_relative_errors(self.problem, self.data, partial(self.predict, run_name))

    @cached_property
    def verdict(self) -> dict[str, Any]:
        """The content of verdict.json."""
        solution_run = self.runs_by_name[self.solution_name]
        is_fallback = self.solution_name == PRETRAIN
        has_baseline = PRETRAIN in self.runs_by_name and not is_fallback
        content = build_verdict(
            self.problem,
            self.data,
            self.predict_solution,
            self.diagnostics,
            partial(self.predict, PRETRAIN) if has_baseline else None,
            solution_run.history["error"].tolist() if solution_run.switched else None,
            self._detect_jump() if has_baseline else None,
        )
        if is_fallback:
            content["why"] = "No run on the equations came to its end."
        checkpoint_directory = solution_run.directory
        if checkpoint_directory.is_relative_to(Path.cwd()):
            checkpoint_directory = checkpoint_directory.relative_to(Path.cwd())
        return {
            "checkpoint": str(checkpoint_directory),
            **content,
            "study": self.is_study,
            "pretrained": PRETRAIN in self.runs_by_name,
            "failed": self.failures,
            "fallback": is_fallback,
            "warnings": self.problem_check.warnings,
        }

    def _detect_jump(self) -> bool | None:
        """Return whether the error of the branch `plain` jumps.

        None if that cannot be decided: the branch or its control run `sham` is missing, or the
        control run, which only restarts Adam, rises comparably.
        """
        if not {"plain", "sham"} <= set(self.runs_by_name):
            return None
        ratio = compute_sustained_rise(self.runs_by_name["plain"].history).ratio
        control_ratio = compute_sustained_rise(self.runs_by_name["sham"].history).ratio
        if ratio < JUMP_RATIO_THRESHOLD:
            return False
        return True if ratio >= JUMP_RATIO_THRESHOLD * control_ratio else None
