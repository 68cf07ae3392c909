"""Small training jobs on the heat equation, and a bitwise comparison of their results."""

import os
import sys
from pathlib import Path

import torch

import lossjump
from lossjump.core.settings import NetworkSettings, Stage
from lossjump.io import checkpoints
from lossjump.io.problem_file import read_problem
from lossjump.workflow.jobs.job import Job, run_job
from lossjump.workflow.run import MachineSettings, Run
from lossjump.workflow.store.keys import compute_run_key
from lossjump.workflow.store.results import StoredRun

ROOT = Path(__file__).parents[2]
CPU_MACHINE = MachineSettings(device="cpu", compile=False)
# A job's key depends on the source code, so a subprocess must import the same copy of it.
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(lossjump.__file__).parents[1])}


def make_job(run, root, name, parent_directory=None):
    """Return the job that trains `run` into the directory `name` of the results in `root`."""
    return Job(
        run=run,
        key=compute_run_key(run),
        store=root / "store",
        output_directory=root / "heat" / "seed0" / name,
        parent_directory=parent_directory,
    )


def make_pretraining_job(root, **stage):
    """Return a pretraining job of 10 epochs under `root`, with the settings in `stage`."""
    run = Run(
        problem=read_problem(ROOT / "config/problems/heat.yaml")[0],
        network=NetworkSettings(depth=2, width=6),
        seed=0,
        precision="float32",
        grid={"x": 8, "t": 4},
        stage=Stage(**{"epochs": 10} | stage),
    )
    return make_job(run, root, "pretrain")


def make_branch_job(root, **overrides):
    """Train a parent under `root`, and return a job that switches it to the model loss.

    `overrides` are settings of the job's stage.
    """
    parent = make_pretraining_job(root)
    run_job(parent, CPU_MACHINE)
    points = {"residual": 32, "initial": 8, "boundary": 8}
    stage = Stage(**{"loss": "model", "epochs": 12, "points": points} | overrides)
    precision = "float32" if stage.is_first_order else "float64"
    run = parent.run.model_copy(
        update={"stage": stage, "parent": parent.run, "precision": precision}
    )
    return make_job(run, root, "branch", parent.output_directory)


def build_train_command(job, machine, log):
    """Return the workflow's command that runs `job` on `machine` and logs to the file `log`."""
    script = [sys.executable, ROOT / "workflow/scripts/train.py", "--log", log]
    return [*script, "--job", job.model_dump_json(), "--machine", machine.model_dump_json()]


def _convert_to_bytes(value):
    """Return `value` with each tensor, also in nested dicts, replaced by its dtype and bytes."""
    if isinstance(value, dict):
        return {name: _convert_to_bytes(item) for name, item in value.items()}
    return (value.dtype, value.numpy().tobytes()) if torch.is_tensor(value) else value


def find_differing_files(first_directory, second_directory):
    """Return the names of the files that differ in any bit between two runs, ignoring timings."""

    def read_contents(directory):
        result = StoredRun(directory)
        saved = {
            name: _convert_to_bytes(checkpoints.read_archive(directory / name, "checkpoint"))
            for name in result.settings["files"]
            if name.endswith(".pt")
        }
        return saved | {
            "history.csv": result.history.drop(columns="seconds").to_csv(),
            "predictions.npz": [array.tobytes() for array in vars(result.predictions).values()],
        }

    first, second = read_contents(first_directory), read_contents(second_directory)
    return sorted(name for name in first | second if first.get(name) != second.get(name))
