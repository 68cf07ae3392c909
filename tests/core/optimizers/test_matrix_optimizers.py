"""SOAP and Muon in the training loop, against the libraries on an ordinary torch module."""

import io

import pytest
import torch
from pytorch_optimizer import SOAP
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import lossjump
from helpers import make_run, train_in_memory
from lossjump.core.drivers.loop import (
    TrainingLoop,
    TrainingState,
    build_checkpoint,
    create_initial_state,
)
from lossjump.core.models.module_adapter import ModuleAdapter
from lossjump.core.optimizers.matrix_optimizers import (
    create_torch_optimizer,
    set_gradients,
    split_into_views,
)
from lossjump.errors import InputError
from lossjump.io.build import build_problem
from lossjump.workflow.jobs.tasks import build_task
from lossjump.workflow.run_validation import check_run

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
OPTIMIZERS = ["soap", "muon"]


def save_and_load(payload):
    buffer = io.BytesIO()
    torch.save(payload, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_trajectory_matches_library_on_torch_module(name):
    """At a width over 2, SOAP's basis of a rank-one gradient's null space depends on rounding."""
    schedule = {"learning_rate": 1e-2, "warmup": 3, "decay": {"factor": 0.5, "every": 4}}
    run = make_run("poisson", {"width": 2}, {"x": 30}, optimizer=name, epochs=8, **schedule)
    training = train_in_memory(run)

    layers = nn.Linear(1, 2), nn.Tanh(), nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1)
    module, hidden = nn.Sequential(*layers).double(), layers[2].weight
    nn.utils.vector_to_parameters(training.task.initialize_weights(), module.parameters())
    if name == "soap":
        optimizers = [SOAP(module.parameters(), weight_decay=0)]
    else:
        optimizers = [
            torch.optim.Muon([hidden], weight_decay=0, adjust_lr_fn="match_rms_adamw"),
            torch.optim.Adam(p for p in module.parameters() if p is not hidden),
        ]
    x = torch.linspace(0, 2 * torch.pi, 30, dtype=torch.float64)[:, None]
    rates = [1e-2 / 3, 2e-2 / 3, 1e-2, 1e-2, *[5e-3] * 4]
    for rate in [0, *rates] if name == "soap" else rates:  # SOAP's first step updates nothing
        module.zero_grad()
        (module(x) - x.sin() - (10 * x).sin()).square().mean().backward()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
    expected = nn.utils.parameters_to_vector(module.parameters()).detach()
    torch.testing.assert_close(training.state.weights, expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_run_resumes_bit_for_bit(name):
    """SOAP replaces its eigenbases at steps 10 and 20."""
    task = build_task(
        make_run("heat", loss="model", optimizer=name, epochs=24, precision="float32")
    )
    state = create_initial_state(task, None)
    loop = TrainingLoop(task, state)
    payloads = [save_and_load(state.to_payload()) for done in loop if done in (1, 13)]
    assert len(payloads) == 2
    for payload in payloads:
        resumed = TrainingState.from_payload(payload)
        assert list(TrainingLoop(task, resumed))[-1] == 24
        assert torch.equal(resumed.weights, state.weights)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_branch_continues_optimizer_unless_restarted(name, restart):
    parent = train_in_memory(make_run("poisson", optimizer=name, epochs=4))
    checkpoint = save_and_load(build_checkpoint(parent.task, parent.state))
    run = make_run("poisson", optimizer=name, epochs=3, restart=restart)
    task = build_task(run, parent=checkpoint)
    state = create_initial_state(task, checkpoint)
    assert list(TrainingLoop(task, state)) == [1, 2, 3]
    uninterrupted = train_in_memory(make_run("poisson", optimizer=name, epochs=7))
    assert torch.equal(state.weights, uninterrupted.state.weights) != restart


@pytest.mark.parametrize(("pretraining", "switch"), [("adam", "soap"), ("muon", "adam")])
def test_check_run_rejects_state_of_another_optimizer(pretraining, switch):
    parent = make_run("poisson", optimizer=pretraining)
    run = make_run("poisson", optimizer=switch, restart=False).model_copy(update={"parent": parent})
    problem = build_problem(run.problem)
    with pytest.raises(InputError, match="restart = False: needs a pretraining with the same"):
        check_run(run, problem, problem, "config")


def test_muon_rejects_model_without_hidden_matrix():
    run = make_run("poisson", {"depth": 1}, optimizer="muon")
    with pytest.raises(InputError, match=r"network\.depth must be at least 2"):
        check_run(run, build_problem(run.problem), None, "config")
    with pytest.raises(InputError, match="at least 3 weight matrices, and it has 1"):
        create_torch_optimizer("muon", list(nn.Linear(2, 2).parameters()), 1e-3)


def test_muon_multiplies_in_float32_on_cpu():
    tensors = [torch.ones(4, 4) for _ in range(3)]
    set_gradients(tensors, torch.arange(48.0))
    optimizer, product_dtypes = create_torch_optimizer("muon", tensors, 1e-3), []

    class RecordProducts(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
                product_dtypes.append(args[0].dtype)
            return function(*args, **kwargs or {})

    with RecordProducts():
        optimizer.step()
    assert set(product_dtypes) == {torch.float32}


def test_split_into_views_covers_module_and_fitted_constants():
    module = nn.Sequential(nn.Linear(1, 3), nn.Linear(3, 2, bias=False, dtype=torch.cfloat))
    parameters = torch.zeros(20)
    views = split_into_views(ModuleAdapter(module, None), parameters)
    assert [view.shape for view in views] == [(3, 1), (3,), (12,), (2,)]
    for view in views:
        view.add_(1)
    assert parameters.eq(1).all()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_switch_trains_module_outside_fast_path(name):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 4), nn.Mish(), nn.Linear(4, 1))
    stage = {"optimizer": name, "learning_rate": 1e-2, "points": {"residual": 20, "boundary": 2}}
    problem = lossjump.Problem(
        domain={"x": [0, 1]},
        equations="u_x = 1",
        conditions={"x = 0": "u = 0"},
        branches={"guarded": stage},
    )
    result = lossjump.switch(module, problem, steps=10, progress=False)
    losses = result.history["model_loss"]
    assert losses.iloc[-1] < 0.95 * losses.iloc[0]
