"""`switch` on a `CallableProblem` picks a suitable method, and improves the model with no jump."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import lossjump
from pretrained_models import (
    GRID,
    SOLUTION,
    compute_data_loss,
    compute_error,
    compute_residuals,
    create_pretrained_network,
    create_problem,
    differentiate,
    fit_model,
    flatten_parameters,
)

NODES = torch.linspace(0, 1, 24)


class SpectralOperator(nn.Module):
    """Has complex weights, and is 0 at both ends by construction."""

    def __init__(self):
        super().__init__()
        self.multipliers = nn.Parameter(torch.ones(13, dtype=torch.complex64))
        self.mixer = nn.Sequential(nn.Linear(24, 16), nn.Tanh(), nn.Linear(16, 24))

    def forward(self, sources):
        filtered = torch.fft.irfft(self.multipliers * torch.fft.rfft(sources))
        return NODES * (1 - NODES) * self.mixer(filtered)


def run_switch(model, problem, **options):
    return lossjump.switch(model, problem, progress=False, **options)


def test_pointwise_network_takes_gauss_newton_steps():
    model, errors = create_pretrained_network(), {}
    initial_parameters, initial_error = flatten_parameters(model), compute_error(model)
    random_state = torch.get_rng_state()
    with torch.no_grad():
        result = run_switch(
            model,
            create_problem(target=None, validation_mse=2 * initial_error),
            callback=lambda step, current: errors.update({step: compute_error(current)}),
        )
    assert result.verdict["method"] == "gauss_newton"
    assert result.verdict["stalled"]
    assert result.verdict["doubt"] is None
    assert list(errors) == result.history["epoch"].tolist()[1:]
    assert max(errors.values()) < 3 * initial_error
    assert compute_error(result.model) < 1e-4 * initial_error
    assert torch.equal(flatten_parameters(model), initial_parameters)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_grid_residual_fits_outputs_that_keep_built_in_boundary():
    torch.manual_seed(0)
    solutions = torch.randn(22, 3) @ (torch.pi * torch.arange(1, 4)[:, None] * NODES).sin() / 8
    sources = nn.functional.pad(solutions.diff(2), (1, 1)) * 23
    model = fit_model(
        SpectralOperator(), lambda m: (m(sources[:20]) - solutions[:20]).square().mean(), 100
    )
    problem = lossjump.CallableProblem(
        residual=lambda m: 23 * m(sources[20:]).diff(2) - sources[20:, 1:-1],
        predict=lambda m: m(sources[20:]),
        target=solutions[20:].numpy(),
    )
    verdict = run_switch(model, problem, steps=250).verdict
    assert verdict["method"] == "output_fit"
    assert verdict["peak_ratio"] < 1.5
    assert verdict["final_ratio"] < 1e-3


def test_unrepeatable_residual_takes_guarded_soap_steps():
    rng = np.random.default_rng(0)

    def compute_sampled_residuals(model):
        points = torch.tensor(rng.uniform(-1, 1, (48, 1)), dtype=torch.float32, requires_grad=True)
        u_xx = differentiate(differentiate(model(points), points), points)
        return [u_xx + 36 * (6 * points).sin(), (model(GRID) - SOLUTION)[[0, -1]]]

    problem = create_problem(residual=compute_sampled_residuals)
    verdict = run_switch(create_pretrained_network(), problem, steps=400).verdict
    assert verdict["method"] == "guarded_soap"
    assert verdict["peak_ratio"] < 3
    assert verdict["final_ratio"] < 0.3


def test_layer_norm_is_decomposed_so_that_its_jacobian_has_factors():
    torch.manual_seed(0)
    layers = [nn.Linear(1, 24), nn.Tanh(), nn.LayerNorm(24), nn.Linear(24, 1)]
    model = fit_model(nn.Sequential(*layers), compute_data_loss, 300)
    verdict = run_switch(model, create_problem(), steps=30).verdict
    assert verdict["method"] == "gauss_newton"
    assert verdict["final_ratio"] < 1e-2


def test_switch_is_reproducible_from_seed():
    def compute_noisy_residuals(model):
        return [term * (1 + torch.rand(())) for term in compute_residuals(model)]

    problem = create_problem(residual=compute_noisy_residuals)
    first, repeated, other = (
        flatten_parameters(
            run_switch(create_pretrained_network(), problem, steps=3, seed=seed).model
        )
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)


def test_wrong_equation_gives_doubt():
    model = create_pretrained_network()
    problem = create_problem(
        residual=lambda m: [term + 1 for term in compute_residuals(m)],
        target=None,
        validation_mse=compute_error(model),
    )
    assert "times validation_mse" in run_switch(model, problem, steps=40).verdict["doubt"]


def test_underestimated_validation_mse_still_converges():
    model = create_pretrained_network()
    problem = create_problem(target=None, validation_mse=1e-4 * compute_error(model))
    assert compute_error(run_switch(model, problem, steps=90).model) < 1e-2 * compute_error(model)


def test_loss_that_turns_nan_raises_and_keeps_model():
    model, call_counter = create_pretrained_network(), itertools.count()
    expected = flatten_parameters(model)

    def compute_failing_residuals(module):
        factor = torch.nan if next(call_counter) > 20 else 1
        return [factor * term for term in compute_residuals(module)]

    with pytest.raises(lossjump.LossjumpError, match="NaN"):
        run_switch(model, create_problem(residual=compute_failing_residuals))
    assert torch.equal(flatten_parameters(model), expected)


OTHER_NETWORK = nn.Linear(1, 1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"target": None}, "validation_mse = None"),
        ({"validation_mse": -1}, "positive number"),
        ({"validation_mse": 1e-9}, "far too small"),
        ({"target": SOLUTION[1:]}, "shape"),
        ({"target": SOLUTION.sqrt()}, "not finite"),
        ({"residual": lambda m: OTHER_NETWORK(GRID)}, "the model that it is given"),
        ({"residual": lambda m: m(GRID).square().mean()}, "only scalars"),
        ({"residual": lambda m: {"pde": m(GRID)}}, "returned a dict"),
        ({"residual": lambda m: m(GRID).log()}, "not finite"),
        ({"predict": lambda m: m(GRID).detach()}, "no gradient"),
        ({"predict": lambda m: m(torch.rand(48, 1))}, "is random"),
        ({"predict": OTHER_NETWORK}, "a function that takes the model"),
    ],
)
def test_invalid_problem_is_refused(overrides, message):
    with pytest.raises(lossjump.InputError, match=message):
        run_switch(create_pretrained_network(), create_problem(**overrides))


@pytest.mark.parametrize(
    "options", [{"data": {"x": [0]}}, {"device": "cuda"}, {"steps": 0}, {"callback": 1}]
)
def test_invalid_argument_is_refused(options):
    with pytest.raises(lossjump.InputError, match=next(iter(options))):
        run_switch(create_pretrained_network(), create_problem(), **options)
