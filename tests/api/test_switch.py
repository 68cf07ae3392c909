"""`switch` returns an accurate module, and a history and a verdict that describe it."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import lossjump
from helpers import ROOT
from sample_layers import LAYERS, WIDTH, Apply

# The modules are not pretrained, so the proximal regularization would only slow them down.
FEW_POINTS = {"guarded": {"points": {"residual": 60, "boundary": 2}, "without": "guard"}}
POISSON = {
    "domain": {"x": [0, 1]},
    "equations": "u_xx = -pi^2*sin(pi*x)",
    "conditions": {"boundary": "u = 0"},
    "solution": "sin(pi*x)",
    "branches": FEW_POINTS,
}
POINTS = (torch.arange(2000, dtype=torch.float64)[:, None] + 0.5) / 2000
EPOCH_SECONDS = 1_700_000_000


def compute_squared_error(module, dtype=torch.float32):
    with torch.no_grad():
        return float((module(POINTS.to(dtype)) - torch.sin(torch.pi * POINTS)).square().mean())


def switch_on_poisson(module, steps):
    return lossjump.switch(module, lossjump.Problem(**POISSON), steps=steps, progress=False)


def create_network(create_layer):
    torch.manual_seed(0)
    layers = [nn.Linear(1, WIDTH), nn.Tanh(), create_layer(), nn.Tanh(), nn.Linear(WIDTH, 1)]
    return nn.Sequential(*layers)


def test_switch_with_layer_norm_matches_decomposed_layer_norm():
    def normalize_hidden(hidden, norm):
        centered = hidden - hidden.mean(1, keepdim=True)
        variance = centered.square().mean(1, keepdim=True)
        return centered / (variance + norm.eps).sqrt() * norm.weight + norm.bias

    fused, elementary = (
        switch_on_poisson(create_network(create_layer).double(), steps=4).verdict["fields"]["u"]
        for create_layer in (
            LAYERS["LayerNorm"],
            lambda: Apply(normalize_hidden, nn.LayerNorm(WIDTH)),
        )
    )
    assert fused["relative_l2"] == pytest.approx(elementary["relative_l2"], rel=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name", ["weight_norm_hook", "spectral_norm", "spectral_norm_hook", "custom_function"]
)
def test_switch_result_stays_accurate_over_repeated_calls(name):
    result = switch_on_poisson(create_network(LAYERS[name]), steps=9)
    errors = [compute_squared_error(result.model) for _ in range(20)]
    assert max(errors) < 0.25 * result.history["error"].iloc[0]
    assert errors[-1] == pytest.approx(result.history["error"].iloc[-1], rel=0.1)


class ComplexSeries(nn.Module):
    def __init__(self):
        super().__init__()
        self.coefficients = nn.Parameter(torch.tensor([0.05 - 0.9j, 0.02 + 0.03j]))
        self.frequencies = nn.Parameter(torch.tensor([3.0, 7.0]))

    def forward(self, points):
        waves = torch.exp(1j * points * self.frequencies)
        return (self.coefficients * waves).sum(1, keepdim=True).real


def test_switch_trains_complex_parameters():
    module = ComplexSeries()
    result = switch_on_poisson(module, steps=15)
    assert result.history["error"].iloc[0] == pytest.approx(compute_squared_error(module), rel=0.01)
    assert result.model.coefficients.dtype == torch.complex64
    assert result.model.coefficients[0].item() == pytest.approx(-1j, abs=1e-4)
    assert compute_squared_error(result.model) < 1e-10


class UnixTimeNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, times):
        return self.layers((times - EPOCH_SECONDS) / 600)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_switch_verdict_includes_rounding_error_of_unix_times(dtype):
    problem = lossjump.Problem(
        domain={"t": [EPOCH_SECONDS, EPOCH_SECONDS + 600]},
        equations="u_t = -0.005*u",
        conditions={f"t = {EPOCH_SECONDS}": "u = 1"},
        solution=f"exp(-0.005*(t - {EPOCH_SECONDS}))",
        branches=FEW_POINTS,
    )
    torch.manual_seed(0)
    module = UnixTimeNetwork().to(dtype)
    result = lossjump.switch(module, problem, steps=30, progress=False)

    times, expected = (EPOCH_SECONDS + 600 * POINTS).to(dtype), torch.exp(-3 * POINTS)
    initial_error, final_error = (
        (network(times) - expected).detach().square().mean() for network in (module, result.model)
    )
    relative_error = float((final_error / expected.square().mean()).sqrt())
    verdict, errors = result.verdict, result.history["error"]
    assert errors.iloc[0] == pytest.approx(float(initial_error), rel=1e-3)
    assert errors.iloc[-1] == pytest.approx(float(final_error), rel=0.05)
    assert verdict["converged"] == (dtype == torch.float64)
    if dtype == torch.float32:
        assert verdict["fields"]["u"]["estimated_error"] == pytest.approx(relative_error, rel=0.1)
        assert "torch.float32" in verdict["doubt"]
    else:
        assert relative_error < 1e-4


def test_switch_accepts_model_from_solve():
    problem = lossjump.Problem(**POISSON, samples={"rows": 0}, network={"depth": 1, "width": 8})
    model = lossjump.solve(problem, steps=2, progress=False).model
    errors = switch_on_poisson(model, steps=3).history["error"]
    assert errors.iloc[0] == pytest.approx(compute_squared_error(model, torch.float64), rel=0.01)
    assert errors.iloc[-1] < errors.iloc[0]


def test_switch_prints_no_warning_in_new_process():
    """torch warns only on the first use of forward mode."""
    script = (
        "import lossjump, torch\n"
        "from torch import nn\n"
        "module = nn.Sequential(nn.Linear(1, 4), nn.Mish(), nn.Linear(4, 1))\n"
        f"lossjump.switch(module, lossjump.Problem(**{POISSON}), steps=1, progress=False)"
    )
    command = [sys.executable, "-W", "always", "-c", script]
    process = subprocess.run(command, cwd=ROOT / "src", capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


def test_solve_and_switch_ignore_caller_errstate():
    keys = POISSON | {"equations": "u_xx = -exp(-5000*(x - 0.5)^2)", "solution": None}
    module = create_network(lambda: nn.Linear(WIDTH, WIDTH))

    def compute_losses():
        problem, options = lossjump.Problem(**keys), {"steps": 1, "progress": False}
        results = lossjump.solve(problem, **options), lossjump.switch(module, problem, **options)
        return [result.history["model_loss"].tolist() for result in results]

    expected = compute_losses()
    with np.errstate(all="raise"):
        assert compute_losses() == expected
        assert set(np.geterr().values()) == {"raise"}
