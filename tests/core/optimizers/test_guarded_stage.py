"""The guarded first-order stages of the training loop."""

import io

import pytest
import torch

from helpers import make_run, train_in_memory
from lossjump.core.drivers.loop import TrainingLoop, TrainingState, create_initial_state
from lossjump.workflow.jobs.tasks import build_task


@pytest.mark.parametrize("name", ["guarded_adam", "guarded_soap"])
def test_guarded_stage_resumes_bit_for_bit(name):
    run = make_run("heat", loss="model", optimizer=name, epochs=14)
    task = build_task(run)
    state = create_initial_state(task, None)
    initial_weights = state.weights.clone()
    for step_count in TrainingLoop(task, state):
        if step_count == 6:
            break
    torch.save(state.to_payload(), buffer := io.BytesIO())
    resumed = TrainingState.from_payload(
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    )
    assert list(TrainingLoop(task, resumed)) == list(range(7, 15))
    assert torch.equal(resumed.weights, train_in_memory(run).state.weights)
    assert not torch.equal(resumed.weights, initial_weights)
