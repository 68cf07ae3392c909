"""The solver's state, its memory limit, and its support for extra controllers."""

import io
import math
import re
from functools import partial

import pytest
import torch

from helpers import ROOT, make_run
from lossjump.core.control.sample_growth import SampleGrowthOptions
from lossjump.core.drivers.loop import TrainingLoop, TrainingState, create_initial_state
from lossjump.core.drivers.pde_solver import PDEResidualSolver
from lossjump.core.drivers.refinement import LinearizedRefinement
from lossjump.core.termination import TerminationReason
from lossjump.workflow.jobs.tasks import build_task

NETWORK = {"depth": 2, "width": 8, "units": "scaled", "initialisation": "spread", "waves": 2}
STAGE = {"loss": "model", "optimizer": "gauss_newton", "tolerance": 1e-9}
LOGISTIC = {
    "domain": {"t": [0, 8]},
    "equations": "u_t = u*(1 - u)",
    "conditions": {"t = 0": "u = 0.1"},
    "solution": "1/(1 + 9*exp(-t))",
}
FITTED = LOGISTIC | {"equations": "u_t = k*u*(1 - u)", "constants": {"k": {"fit": 1.1}}}


def save_and_load(state):
    buffer = io.BytesIO()
    torch.save(state.to_payload(), buffer)
    buffer.seek(0)
    return TrainingState.from_payload(torch.load(buffer, weights_only=True))


@pytest.mark.parametrize(
    ("problem", "settings", "intervals"),
    [
        (LOGISTIC, {}, [(4, 13), (13, 19)]),
        # In the joint phase, across its end, and during the reduced-space iterations.
        (FITTED, {"optimizer": "guarded", "without": "search"}, [(5, 15), (45, 61), (61, 71)]),
        (FITTED, {"optimizer": "guarded"}, [(1, 12)]),
    ],
)
def test_saved_state_resumes_bit_for_bit(problem, settings, intervals):
    epochs = [epoch for interval in intervals for epoch in interval]
    stage = STAGE | settings | {"epochs": epochs[-1]}
    task = build_task(make_run(problem, NETWORK, None, **stage))
    training = TrainingLoop(task, create_initial_state(task, None))
    states = {done: save_and_load(training.state) for done in training if done in epochs}
    assert 61 not in states or states[61].optimizer["objective"]["are_estimates_frozen"]
    for start, end in intervals:
        resumed = TrainingLoop(task, states[start])
        next(done for done in resumed if done == end)
        assert torch.equal(resumed.state.weights, states[end].weights)


def test_memory_limit_stops_growth_and_refinement_but_not_the_run(monkeypatch):
    points = {"residual": 20, "initial": 4, "growth": 4}
    stage = STAGE | {"points": points, "without": "horizon", "epochs": 100}
    run = make_run(LOGISTIC, NETWORK | {"width": 4, "waves": 0}, None, **stage)
    task = build_task(run)
    unlimited = TrainingLoop(task, create_initial_state(task, None))
    assert any(unlimited.optimizer.objective.settings.sample_factor > 1.5 for _ in unlimited)
    solver = PDEResidualSolver(task, task.initialize_weights(), {})
    limit = solver.linearize(0).linearization.estimate_bytes(1.1)
    monkeypatch.setattr("lossjump.core.drivers.least_squares.MAX_STEP_BYTES", limit)
    monkeypatch.setattr("lossjump.core.drivers.refinement.MAX_STEP_BYTES", limit / 2)

    def create_solver(*arguments):
        solver = PDEResidualSolver(*arguments)
        (growth,) = (each for each in solver.controllers if hasattr(each, "can_grow"))
        growth.options = SampleGrowthOptions(max_step_bytes=limit)
        return solver

    limited = TrainingLoop(task, create_initial_state(task, None), create_solver)
    assert len(list(limited)) >= max(80, unlimited.state.done)
    assert limited.optimizer.objective.settings.sample_factor == 1
    solver = limited.optimizer
    arguments = task, task.initialize_weights(), solver.objective, solver.error_estimator.state
    assert LinearizedRefinement(*arguments).run(0, math.inf).loss_reduction == 1
    monkeypatch.undo()
    assert LinearizedRefinement(*arguments).run(0, math.inf).loss_reduction > 2


def test_documented_controller_terminates_resumed_run():
    page = (ROOT / "docs/architecture.md").read_text()
    (source,) = re.findall(r"## Adding a controller.*?```python\n(.*?)```", page, re.DOTALL)
    exec(source, namespace := {"__name__": __name__})
    task = build_task(make_run(LOGISTIC, NETWORK, None, **STAGE | {"epochs": 50}))

    def create_training(state):
        controller = namespace["LossTarget"](namespace["LossTargetOptions"](loss=1e9, step_count=5))
        return TrainingLoop(task, state, partial(PDEResidualSolver, extra_controllers=[controller]))

    first = create_training(create_initial_state(task, None))
    next(done for done in first if done == 3)
    resumed = create_training(save_and_load(first.state))
    assert list(resumed) == [4, 5] and resumed.termination == TerminationReason.CONVERGED
