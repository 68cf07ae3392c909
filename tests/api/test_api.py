"""The Python interface, as docs/python.md describes it."""

import copy
import re

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import lossjump
from helpers import ROOT

FEW_POINTS = {"guarded": {"points": {"residual": 100, "initial": 20, "boundary": 20}}}
HEAT = {
    "domain": {"x": [0, 2], "t": [1, 2]},
    "equations": "u_t = 0.2*u_xx",
    "conditions": {"t = 1": "u = 5 + 3*sin(pi*x/2)", "boundary": "u = 5"},
    "solution": "5 + 3*sin(pi*x/2)*exp(-0.05*pi^2*(t - 1))",
    "branches": FEW_POINTS,
}
POINTS = torch.rand(200, 2, generator=torch.Generator().manual_seed(0)) * torch.tensor([2, 1])
POINTS[:, 1] += 1


def evaluate_heat_solution(points):
    x, t = points.T
    return (5 + 3 * torch.sin(torch.pi * x / 2) * torch.exp(-0.05 * torch.pi**2 * (t - 1)))[:, None]


class FourierNetwork(nn.Module):
    """Fixed features in a plain attribute, a skip connection, and hard boundary conditions."""

    def __init__(self):
        super().__init__()
        self.features = torch.randn(2, 4)
        self.inner, self.outer = nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, points):
        h = torch.cat([(points @ self.features).sin(), (points @ self.features).cos()], dim=1)
        h = h + nn.functional.silu(self.inner(h))
        return 5 + points[:, :1] * (2 - points[:, :1]) * self.outer(h)


def create_mlp(activation=nn.Tanh, *middle_layers, output_count=1):
    layers = [nn.Linear(2, 10), activation(), *middle_layers, nn.Linear(10, 12), activation()]
    return nn.Sequential(*layers, nn.Linear(12, output_count))


def test_documented_examples_match_reference_solutions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    solve_block, switch_block, *_ = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S
    )
    namespace = {}
    exec(solve_block, namespace)
    t, estimate = namespace["t"], namespace["result"].verdict["constants"]["k"]
    # The reference is a Gauss-Newton fit of the closed-form solution.
    k = 0.007
    for _ in range(5):
        sensitivity = -70 * t * np.exp(-k * t)
        residuals = namespace["temperatures"] - 20 - 70 * np.exp(-k * t)
        k += sensitivity @ residuals / (sensitivity @ sensitivity)
    standard_error = np.sqrt(residuals @ residuals / (len(t) - 1) / (sensitivity @ sensitivity))
    assert estimate["value"] == pytest.approx(k, abs=0.1 * standard_error)
    assert estimate["standard_error"] == pytest.approx(standard_error, rel=0.05)
    assert torch.equal(namespace["model"](t[:, None]), namespace["result"].model(t[:, None]))
    assert [path.name for path in tmp_path.iterdir()] == ["cooling"]

    torch.manual_seed(0)
    exec(switch_block, namespace)
    assert namespace["result"].model(torch.tensor([[0.5]])).item() == pytest.approx(0.25, abs=1e-4)


@pytest.mark.parametrize("create_module", [create_mlp, FourierNetwork])
def test_switch_reduces_error_without_jump_or_side_effects(create_module):
    torch.manual_seed(0)
    module = create_module()
    adam = torch.optim.Adam(module.parameters(), lr=5e-3)
    for _ in range(1000):
        adam.zero_grad()
        (module(POINTS) - evaluate_heat_solution(POINTS)).square().mean().backward()
        adam.step()
    initial_state, rng_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()

    result = lossjump.switch(module, lossjump.Problem(**HEAT), steps=45, progress=False)

    errors = result.history["error"]
    assert result.verdict["peak_ratio"] < 3 and errors.iloc[-1] < 1e-3 * errors[0]
    initial_error, final_error = (
        (network(POINTS) - evaluate_heat_solution(POINTS)).square().mean()
        for network in (module, result.model)
    )
    assert 0.3 < initial_error / errors[0] < 3 and final_error < 1e-3 * initial_error
    assert type(result.model) is type(module) and final_error.dtype == torch.float32
    assert all(
        torch.equal(initial_state[name], value) for name, value in module.state_dict().items()
    )
    assert torch.equal(rng_state, torch.get_rng_state()) and torch.is_grad_enabled()
    with pytest.raises(lossjump.LossjumpError, match="state_dict"):
        result.save("anywhere")


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (create_mlp(nn.ReLU), "needs u_xx.*ReLU"),
        (create_mlp(nn.Tanh, nn.Dropout()), "Dropout `2` is in training mode"),
        (create_mlp(nn.Tanh, nn.BatchNorm1d(10)), "BatchNorm1d `2` is in training mode"),
        (create_mlp(output_count=2), r"values \(n, 1\).*gave \(37, 2\)"),
        (nn.Linear(3, 1), r"points \(n, 2\), with the columns x, t"),
        (create_mlp().requires_grad_(False), "nothing can train"),
        (torch.sin, "expected a torch.nn.Module"),
    ],
)
def test_switch_rejects_invalid_module_with_cause(module, cause):
    with pytest.raises(lossjump.InputError, match=cause):
        lossjump.switch(module, lossjump.Problem(**HEAT))


def test_solve_rejects_fitted_constants_without_data():
    keys = HEAT | {"constants": {"D": {"fit": 1}}, "equations": "u_t = D*u_xx", "solution": None}
    with pytest.raises(lossjump.InputError, match="data is missing"):
        lossjump.solve(lossjump.Problem(**keys))


def test_model_accepts_named_columns_and_reversed_arrays_and_reports_domain():
    problem = lossjump.Problem(
        **HEAT | {"solution": None, "conditions": {"t = 1": "u = 5", "boundary": "u = 5"}},
        cut={"notch": "x < 0.2"},
    )
    model = lossjump.solve(problem, steps=1, progress=False).model
    points = np.array([[0.1, 1.5], [1.0, 1.2], [1.7, 1.9]])
    values = model(points)
    assert torch.equal(model(pd.DataFrame({"t": points[:, 1], "u": 0, "x": points[:, 0]})), values)
    torch.testing.assert_close(model(points[::-1]), values.flip(0))
    assert model.domain == {"x": (0, 2), "t": (1, 2)}
    assert model.contains(points).tolist() == [False, True, True]
    with pytest.raises(lossjump.InputError, match="none for t"):
        model({"x": [1.0]})
