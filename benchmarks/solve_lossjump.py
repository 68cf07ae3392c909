"""lossjump's defaults: what `lossjump.solve` does with no data, one step at a time."""

import torch
import yaml

from lossjump.api import Problem
from lossjump.api.call import TrainingCall
from lossjump.core.drivers.loop import TrainingLoop, build_checkpoint, create_initial_state
from lossjump.core.models.trained import TrainedNetwork
from lossjump.core.task import Task
from timed_run import CASES, TimedRun


@torch.no_grad()
def train_model(run: TimedRun) -> None:
    """Train on `run.case` until `run` is finished."""
    keys = yaml.safe_load(CASES[run.case].file.read_text())
    problem = Problem(**keys, samples={"rows": 0})
    call = TrainingCall(
        problem, None, seed=0, device="cpu", steps=None, progress=False, has_module=False
    )
    task = Task.from_problem(call.pde, call.data, call.build_primary_config(is_pretrained=False))
    training = TrainingLoop(task, create_initial_state(task, None))
    run.start_training()
    for _ in training:
        with training.pause_timer():
            run.score_model(
                TrainedNetwork(build_checkpoint(training.task, training.state)),
                training.state.seconds,
            )
        if run.is_finished:
            return
