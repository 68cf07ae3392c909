"""Builds the in-memory task that the core trains from a run, which names files."""

from typing import Any

from lossjump.core.task import Task
from lossjump.io.build import build_problem
from lossjump.io.dataset import load_dataset
from lossjump.workflow.run import Run


def build_task(
    run: Run, device: str = "cpu", compile: bool = False, parent: dict[str, Any] | None = None
) -> Task:
    """Read the problem and the data of `run`, and return its task on `device`.

    `compile` enables compiled kernels. `parent` is the checkpoint that the run starts from, if any.
    """
    problem = build_problem(run.problem)
    data = load_dataset(run.problem, problem, run, run.samples)
    return Task.from_problem(problem, data, run, device, compile, parent)
