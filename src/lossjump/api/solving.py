"""The public `solve` function, which trains the library's own network."""

import copy
from typing import Any

import torch

from lossjump.api.call import StepCallback, TrainingCall, check_arguments
from lossjump.api.errstate import with_default_errstate
from lossjump.api.problem import Problem
from lossjump.api.result import Result
from lossjump.core.defaults import PRIMARY_BRANCH
from lossjump.core.drivers.loop import TrainingLoop, build_checkpoint, create_initial_state
from lossjump.core.drivers.module_monitor import Predictor
from lossjump.core.task import Task
from lossjump.io.model import TrainedModel


@with_default_errstate
def solve(
    problem: Problem,
    data: Any = None,
    *,
    seed: int = 0,
    device: str = "auto",
    steps: int | None = None,
    progress: bool = True,
    callback: StepCallback | None = None,
) -> Result:
    """Return a new network that is pretrained on the data, if any, then trained on the equations.

    Args:
        problem: The problem to solve.
        data: A DataFrame, a dict of arrays or a path. The default is the problem's `data`.
        seed: The seed of the initial weights and of all sampling.
        device: "cpu", "cuda", or "auto" for a GPU if one is available.
        steps: The maximum number of steps on the equations.
        progress: Whether to show progress on standard error.
        callback: Called as `callback(step, model)` after each step on the equations.

    Raises:
        InputError: An argument is invalid, or a setting would have no effect.
        LossjumpError: The training diverged.
    """
    check_arguments(seed, device, steps, callback)
    call = TrainingCall(problem, data, seed, device, steps, progress, has_module=False)
    parent = None
    if len(call.data.measured):
        config = call.defaults.build_pretraining_config(seed)
        task = Task.from_problem(call.pde, call.data, config, call.device)
        pretraining = call.run_stage("pretrain", task, create_initial_state(task, None))
        parent = build_checkpoint(pretraining.task, pretraining.state)
    config = call.build_primary_config(is_pretrained=bool(parent))
    task = Task.from_problem(call.pde, call.data, config, call.device, parent=parent)

    def report_step(loop: TrainingLoop) -> None:
        if callback:
            snapshot = build_checkpoint(loop.task, loop.state)
            callback(loop.state.done, TrainedModel(copy.deepcopy(snapshot)))

    training = call.run_stage(PRIMARY_BRANCH, task, create_initial_state(task, parent), report_step)
    checkpoint = build_checkpoint(training.task, training.state)
    model = TrainedModel(checkpoint)
    initial_predictor = _create_predictor(TrainedModel(parent)) if parent else None
    final_predictor = _create_predictor(model)
    return call.build_result(training, model, final_predictor, initial_predictor, checkpoint)


def _create_predictor(model: TrainedModel) -> Predictor:
    return torch.no_grad()(lambda points: model.evaluate_all_fields(points, True).numpy())
