"""The derivatives of GELU, SiLU and softplus, against sympy and at extreme arguments."""

import pytest
import sympy
import torch

from lossjump.core.models.activations import ACTIVATIONS

MAX_ORDER = 5
Z = sympy.Symbol("z")
DEFINITIONS = {
    "gelu": Z * (1 + sympy.erf(Z / sympy.sqrt(2))) / 2,
    "silu": Z / (1 + sympy.exp(-Z)),
    "softplus": sympy.log(1 + sympy.exp(Z)),
}


def compute_derivatives(name, z, order=MAX_ORDER):
    value = ACTIVATIONS[name].value(z)
    return torch.stack([value, *ACTIVATIONS[name].derivatives(z, value, order)])


@pytest.mark.parametrize("name", DEFINITIONS)
def test_activation_derivatives_match_definition(name):
    z = torch.linspace(-45, 45, 121, dtype=torch.float64)
    evaluate = sympy.lambdify(Z, [DEFINITIONS[name].diff(Z, k) for k in range(6)], "math")
    expected = z.new_tensor([evaluate(argument) for argument in z.tolist()]).T
    for order in range(1, MAX_ORDER + 1):
        actual = compute_derivatives(name, z, order)
        torch.testing.assert_close(actual, expected[: order + 1], rtol=1e-14, atol=1e-12)
    actual = compute_derivatives(name, z.float()).double()
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=3e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", DEFINITIONS)
def test_activation_equals_relu_for_large_arguments(name, dtype):
    z = torch.tensor([-1e30, -1e3, -100, 100, 1e3, 1e30], dtype=dtype, requires_grad=True)
    expected = torch.zeros(MAX_ORDER + 1, len(z), dtype=dtype)
    expected[0], expected[1] = z.detach().relu(), z > 0
    torch.testing.assert_close(compute_derivatives(name, z.detach()), expected)

    # A loaded model is differentiated by autograd.
    derivative = ACTIVATIONS[name].value(z)
    for order in range(1, MAX_ORDER):
        (derivative,) = torch.autograd.grad(derivative.sum(), z, create_graph=True)
        torch.testing.assert_close(derivative[1:-1], expected[order, 1:-1])
