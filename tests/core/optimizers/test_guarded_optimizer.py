"""`GuardedOptimizer` prevents the jump, behaves as a torch optimizer, and fails cleanly."""

import io
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import lossjump
from host_synchronizations import count_synchronizations
from lossjump.core.optimizers.guard_rules import compute_step_fraction
from pretrained_models import (
    GRID,
    compute_error,
    compute_loss,
    create_pretrained_network,
    flatten_parameters,
    predict_on_grid,
)


def create_guard(model, create_optimizer=torch.optim.Adam, error_factor=1.0):
    return lossjump.GuardedOptimizer(
        create_optimizer(model.parameters()),
        predict=lambda: predict_on_grid(model),
        validation_mse=error_factor * compute_error(model),
    )


def compute_gradient(model, optimizer):
    optimizer.zero_grad()
    loss = compute_loss(model)
    loss.backward()
    return loss


def train_model(model, optimizer, step_count):
    """Return the errors after each of `step_count` steps, over the error before them."""
    initial_error, errors = compute_error(model), []
    for _ in range(step_count):
        optimizer.step(partial(compute_gradient, model, optimizer))
        errors.append(compute_error(model) / initial_error)
    return errors


@pytest.mark.parametrize("error_factor", [0.5, 2])
def test_guard_prevents_jump_and_lowers_error(error_factor):
    plain_model, model = create_pretrained_network(), create_pretrained_network()
    assert max(train_model(plain_model, torch.optim.Adam(plain_model.parameters()), 100)) > 30
    errors = train_model(model, create_guard(model, error_factor=error_factor), 500)
    assert max(errors) < 3
    assert errors[-1] < 0.5


@pytest.mark.parametrize(
    ("create_optimizer", "step_count"),
    [
        (partial(torch.optim.Adam, lr=1.0), 100),
        (partial(torch.optim.SGD, lr=1e-3, momentum=0.9), 100),
        (partial(torch.optim.RMSprop, lr=1e-2), 100),
        (partial(torch.optim.LBFGS, max_iter=5, line_search_fn="strong_wolfe"), 60),
    ],
)
def test_guard_lowers_loss_without_jump_for_any_optimizer(create_optimizer, step_count):
    model = create_pretrained_network()
    initial_loss = compute_loss(model).item()
    assert max(train_model(model, create_guard(model, create_optimizer), step_count)) < 3
    assert compute_loss(model).item() < 0.7 * initial_loss


def test_step_with_loss_equals_step_with_closure():
    first, second = create_pretrained_network(), create_pretrained_network()
    train_model(first, create_guard(first), 10)
    optimizer = create_guard(second)
    for _ in range(10):
        optimizer.step(loss=compute_gradient(second, optimizer).item())
    assert torch.equal(flatten_parameters(first), flatten_parameters(second))


def test_state_dict_resumes_bit_for_bit():
    model = create_pretrained_network()
    optimizer = create_guard(model)
    train_model(model, optimizer, 30)
    torch.save((model.state_dict(), optimizer.state_dict()), buffer := io.BytesIO())
    train_model(model, optimizer, 20)

    resumed_model = create_pretrained_network()
    resumed_optimizer = create_guard(resumed_model, error_factor=7)
    model_state, optimizer_state = torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    resumed_model.load_state_dict(model_state)
    resumed_optimizer.load_state_dict(optimizer_state)
    train_model(resumed_model, resumed_optimizer, 20)
    assert torch.equal(flatten_parameters(model), flatten_parameters(resumed_model))


def test_scheduler_and_added_group_reach_inner_optimizer():
    model = create_pretrained_network()
    optimizer = create_guard(model, lambda _: torch.optim.Adam(model[4].parameters()))
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 1e-4})
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    initial = [flatten_parameters(layer) for layer in model[::2]]
    for _ in range(20):
        train_model(model, optimizer, 1)
    schedule.step()
    assert [group["lr"] for group in optimizer.optimizer.param_groups] == [5e-4, 5e-5]
    is_unchanged = map(torch.equal, initial, map(flatten_parameters, model[::2]))
    assert list(is_unchanged) == [False, True, False]


def test_guard_protects_weights_loaded_after_construction():
    model = create_pretrained_network()
    state = {name: value.clone() for name, value in model.state_dict().items()}
    validation_mse = compute_error(model)
    model[4].reset_parameters()
    adam = torch.optim.Adam(model.parameters())
    optimizer = lossjump.GuardedOptimizer(adam, lambda: model(GRID), validation_mse)
    model.load_state_dict(state)
    assert max(train_model(model, optimizer, 60)) < 3


def test_guard_trains_complex_parameters_and_outputs():
    weight = nn.Parameter(torch.tensor([1 + 1j, 2 - 1j]))
    target = weight.detach() + 0.01j
    optimizer = lossjump.GuardedOptimizer(torch.optim.Adam([weight]), lambda: 1 * weight, 1e-4)
    for _ in range(190):
        optimizer.zero_grad()
        (loss := (weight - target).abs().square().mean()).backward()
        optimizer.step(loss=loss)
    assert loss < 1e-5


def test_ordinary_step_has_no_host_synchronization():
    model = create_pretrained_network()
    optimizer = create_guard(model, partial(torch.optim.Adam, fused=True))
    train_model(model, optimizer, 3)
    loss = compute_gradient(model, optimizer)
    with count_synchronizations() as events:
        optimizer.step(loss=loss)
    assert events == []


@pytest.mark.parametrize("value", [None, 0, -1e-4, float("nan"), float("inf"), "1e-4", [1, 2]])
def test_invalid_validation_mse_is_refused(value):
    model = create_pretrained_network()
    with pytest.raises(lossjump.InputError, match=r"validation_mse = .*positive number"):
        lossjump.GuardedOptimizer(torch.optim.Adam(model.parameters()), lambda: model(GRID), value)


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1e-9), (torch.float64, 1e-6)])
def test_tiny_validation_mse_is_reported(dtype, factor):
    model = create_pretrained_network().to(dtype)
    initial_error = compute_error(model)
    with pytest.raises(lossjump.InputError, match="far too small"):
        train_model(model, create_guard(model, error_factor=factor), 200)
    assert compute_error(model) == pytest.approx(initial_error, rel=0.1)


@pytest.mark.parametrize(
    ("predict", "message"),
    [
        (lambda model: model(torch.rand(9, 1)), "is random"),
        (lambda model: nn.functional.dropout(model(GRID)), "is random"),
        (lambda model: model(GRID).detach(), "no gradient"),
        (lambda model: create_pretrained_network()(GRID), "no gradient"),
        (lambda model: model(GRID).sqrt(), "not finite"),
        (lambda model: [model(GRID)], "returned a list"),
    ],
)
def test_invalid_predict_is_refused(predict, message):
    model = create_pretrained_network()
    with pytest.raises(lossjump.InputError, match=message):
        lossjump.GuardedOptimizer(
            torch.optim.Adam(model.parameters()), lambda: predict(model), 1e-4
        )


def test_step_without_loss_is_refused():
    model = create_pretrained_network()
    compute_loss(model).backward()
    with pytest.raises(lossjump.InputError, match=r"step\(loss=loss\)"):
        create_guard(model).step()


@pytest.mark.parametrize("has_nan_gradient", [False, True])
def test_non_finite_step_raises_and_keeps_state(has_nan_gradient):
    model, undisturbed = create_pretrained_network(), create_pretrained_network()
    optimizer = create_guard(model)
    train_model(model, optimizer, 10)
    loss = compute_gradient(model, optimizer)
    if has_nan_gradient:
        model[2].weight.grad[3, 5] = torch.nan
    with pytest.raises(lossjump.LossjumpError, match="NaN"):
        optimizer.step(loss=loss if has_nan_gradient else loss * torch.nan)
    train_model(model, optimizer, 10)
    train_model(undisturbed, create_guard(undisturbed), 20)
    assert torch.equal(flatten_parameters(model), flatten_parameters(undisturbed))


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, lossjump.LossjumpError])
def test_failure_after_inner_update_restores_parameters(error_type):
    model, is_failing = create_pretrained_network(), False

    def predict():
        if is_failing and error_type is KeyboardInterrupt:
            raise KeyboardInterrupt
        return model(GRID) * (torch.nan if is_failing else 1)

    optimizer = lossjump.GuardedOptimizer(torch.optim.Adam(model.parameters()), predict, 1e-4)
    train_model(model, optimizer, 5)
    expected, is_failing = flatten_parameters(model), True
    with pytest.raises(error_type):
        train_model(model, optimizer, 1)
    assert torch.equal(flatten_parameters(model), expected)


@given(st.integers(0, 1000), st.floats(1e-3, 10), st.floats(1e-3, 10))
def test_step_fraction_is_largest_within_limit(seed, deviation_size, change_size):
    deviation, change = torch.randn(2, 20, generator=torch.manual_seed(seed), dtype=torch.float64)
    deviation, change = deviation_size * deviation, change_size * change
    fraction = float(compute_step_fraction(deviation, change, 1.0))
    limit = max(1.0, float(deviation.square().mean()))
    reached = float((deviation + fraction * change).square().mean())
    assert reached <= limit if fraction == 1 else reached == pytest.approx(limit)
