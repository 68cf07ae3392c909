"""The points and the annealing of the first-order objective."""

import pytest
import torch

from helpers import (
    make_run,
)
from lossjump.core.residuals.objective import Objective
from lossjump.workflow.jobs.tasks import build_task


@pytest.mark.parametrize(
    ("sampling", "changes"), [("fresh", True), ("fixed", False), ("grid", False)]
)
def test_objective_points_depend_on_epoch_only_with_fresh_sampling(sampling, changes):
    task = build_task(
        make_run("heat", loss="model", sampling=sampling, weights={"initial": 0, "boundary": 0})
    )
    objective, gradients = Objective(task), []
    for epoch in (1, 2, 1):
        objective.begin_epoch(epoch)
        objective.resample_points()
        gradients.append(objective.compute_gradient(task.initialize_weights()))
    assert torch.equal(gradients[0], gradients[2])
    assert torch.equal(gradients[0], gradients[1]) != changes


def test_objective_anneals_data_weight():
    def compute_gradient(epoch, **stage):
        task = build_task(make_run("heat", loss="model", epochs=10, **stage))
        objective = Objective(task)
        objective.begin_epoch(epoch)
        objective.resample_points()
        return objective.compute_gradient(task.initialize_weights())

    torch.testing.assert_close(
        compute_gradient(5, weights={"data": 100}, anneal=0.01),
        compute_gradient(5, weights={"data": 10}),
    )
    assert not torch.allclose(compute_gradient(5, weights={"data": 10}), compute_gradient(5))
