"""The derivatives of a user's module, and the check that precedes its training."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import lossjump
from lossjump.core.models.decompositions import DoublePrecisionMode
from lossjump.core.models.jets import plan_jets
from lossjump.core.models.module_adapter import ModuleAdapter
from lossjump.core.models.module_conversion import copy_and_validate_module, wrap_module
from lossjump.core.models.verification import DerivativeMismatchError, verify_derivatives
from lossjump.core.pde.units import AffineMap, Units
from sample_layers import LAYERS, WIDTH, Apply, Cube, create_linear

TEMPLATE = torch.empty(0, dtype=torch.float64)
IDENTITY = AffineMap((0.0,), (1.0,))
UNITS = Units(IDENTITY, IDENTITY, AffineMap((), ()), balanced=False)


def create_pde(equation):
    return lossjump.Problem(domain={"x": [-1, 1]}, equations=equation)._pde


FIRST_ORDER, SECOND_ORDER, FOURTH_ORDER = map(create_pde, ["u_x = 1", "u_xx = 1", "u_xxxx = 1"])
# torch's forward mode fails on these, or is wrong.
REVERSE_MODE_LAYERS = ("GLU", "normalize", "GRU", "linear_solve", "custom_function")


def create_module(create_layer):
    torch.manual_seed(0)
    layers = [nn.Linear(1, WIDTH), Apply(torch.sin), create_layer(), nn.Tanh(), nn.Linear(WIDTH, 1)]
    return copy_and_validate_module(nn.Sequential(*layers), SECOND_ORDER, TEMPLATE)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", LAYERS)
def test_wrap_module_second_derivative_matches_finite_differences(name):
    module = create_module(LAYERS[name])
    model, weights, _ = wrap_module(module, SECOND_ORDER, UNITS)

    points, step = TEMPLATE.new_tensor([[-0.55, 0.1, 0.7]]), 1e-4
    jets, _ = plan_jets(SECOND_ORDER, SECOND_ORDER.equations)
    actual = model.create_evaluator(jets, TEMPLATE).forward(weights, points)[0][0, -1]
    with torch.no_grad(), DoublePrecisionMode():
        left, center, right = (module(points.T + offset)[:, 0] for offset in (-step, 0, step))
    torch.testing.assert_close(actual, (left - 2 * center + right) / step**2, atol=1e-6, rtol=1e-5)
    assert model.autodiff_mode == "forward" or name in REVERSE_MODE_LAYERS


def test_wrap_module_verifies_layer_norm_to_fourth_order():
    model = wrap_module(create_module(LAYERS["LayerNorm"]), FOURTH_ORDER, UNITS).model
    assert model.autodiff_mode == "forward"


@pytest.mark.parametrize(("mode", "cause"), [("forward", "u_xx"), ("reverse", "the Jacobian")])
def test_verify_derivatives_names_first_wrong_derivative(mode, cause):
    if mode == "forward":
        layer = Apply(lambda h: h.detach().sin() + h.detach().cos() * (h - h.detach()))
    else:
        layer = Apply(lambda h, inner: inner(h) + 1e-3 * inner.bias.detach(), create_linear())
    model = ModuleAdapter(create_module(lambda: layer), UNITS, mode)
    with pytest.raises(DerivativeMismatchError, match=f"^{cause}.* differs"):
        verify_derivatives(model, model.flatten_parameters(model.module).detach(), SECOND_ORDER)


def test_wrap_module_rejects_relative_derivative_error_of_1e_6():
    module = create_module(lambda: Apply(lambda h: Cube.apply(h, 3.000003)))
    with pytest.raises(lossjump.InputError, match="reverse mode: u_x differs"):
        wrap_module(module, SECOND_ORDER, UNITS)


def test_wrap_module_rejects_wrong_derivative_masked_by_zero_output_layer():
    module = create_module(lambda: Apply(lambda h: Cube.apply(h, 2.0)))
    nn.init.zeros_(module[-1].weight)
    with pytest.raises(lossjump.InputError, match="reverse mode: u_x differs"):
        wrap_module(module, SECOND_ORDER, UNITS)


@pytest.mark.parametrize(
    ("pde", "expectation"),
    [
        (FIRST_ORDER, nullcontext()),
        (SECOND_ORDER, pytest.raises(lossjump.InputError, match="jumps")),
    ],
)
@pytest.mark.parametrize("slope", [0.0, 0.9999])
def test_wrap_module_rejects_kink_only_for_second_order_pde(pde, expectation, slope):
    module = create_module(lambda: nn.LeakyReLU(slope))
    assert np.ptp(module[:2](TEMPLATE.new_tensor([[-1], [1]])).sign().detach().numpy(), 0).any()
    with expectation:
        assert wrap_module(module, pde, UNITS).model.autodiff_mode == "forward"


def test_wrap_module_accepts_small_variation_on_large_offset():
    """Small finite differences are then exactly 0, and agree with each other."""
    units = replace(UNITS, fields=AffineMap((1e5,), (1e-4,)))
    for create_layer in (nn.SiLU, nn.GELU, nn.Softplus):
        module = nn.Sequential(create_module(create_layer), Apply(lambda h: 1e5 + 1e-4 * h))
        assert wrap_module(module, SECOND_ORDER, units).model.autodiff_mode == "forward"
