"""Activation functions and their derivatives."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.polynomial import Polynomial
from torch import Tensor

_MAX_ORDER = 5  # the gradient of a fourth derivative needs the fifth


class Activation(NamedTuple):
    """An elementwise activation function s.

    Attributes:
        value: Maps z to s(z).
        derivatives: Maps (z, s(z), k) to the list s'(z), ..., s^(k)(z).
    """

    value: Callable[[Tensor], Tensor]
    derivatives: Callable[[Tensor, Tensor, int], list[Tensor]]


def _evaluate_polynomial(coefficients: Sequence[float], x: Tensor) -> Any:
    """Return the polynomial at `x` by Horner's rule. `coefficients` are in ascending order."""
    result: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient if coefficient else result * x
    return result


def _compute_lambert_coefficients(depth: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the coefficients of p and q in tanh(y) ~ y p(y^2) / q(y^2).

    This is Lambert's continued fraction y / (1 + y^2 / (3 + y^2 / (5 + ...))), to `depth` levels.
    """
    square = Polynomial([0.0, 1.0])
    p, q = Polynomial([1.0]), Polynomial([2.0 * depth + 1])
    for level in reversed(range(depth)):
        p, q = q, (2 * level + 1) * q + square * p
    return tuple((p.coef / q.coef[0]).tolist()), tuple((q.coef / q.coef[0]).tolist())


_NUMERATOR, _DENOMINATOR = _compute_lambert_coefficients(depth=7)
_MAX_HALF_ARGUMENT = 4.6  # beyond twice this, tanh rounds to 1 in float32


def compute_rational_tanh(z: Tensor) -> Tensor:
    """Return tanh(`z`) to within 4 ulp of float32, in operations that the compiler can fuse.

    Evaluating at z / 2 keeps the continued fraction short, and the double-angle formula damps its
    rounding error.
    """
    y = (0.5 * z).clamp(-_MAX_HALF_ARGUMENT, _MAX_HALF_ARGUMENT)
    p, q = y * _evaluate_polynomial(_NUMERATOR, y * y), _evaluate_polynomial(_DENOMINATOR, y * y)
    return 2 * p * q / (p * p + q * q)


def _evaluate_tanh(z: Tensor) -> Tensor:
    if z.dtype == torch.float64 and z.is_cpu:
        # Three times as fast as torch's tanh.
        return torch.add(z.new_full((), -1), (2 * z).sigmoid_(), alpha=2)
    is_fused = torch.compiler.is_compiling() and z.dtype == torch.float32 and z.device.type == "cpu"
    return compute_rational_tanh(z) if is_fused else torch.tanh(z)


def _compute_tanh_factors(count: int) -> tuple[tuple[float, ...], ...]:
    """Return the polynomials Q_1, ..., Q_`count` in tanh^(k) = (1 - t^2) Q_k(t), t = tanh."""
    factors = [Polynomial([1.0])]
    while len(factors) < count:
        factors.append((factors[-1] * Polynomial([1.0, 0.0, -1.0])).deriv())
    return tuple(tuple(np.asarray(factor.coef).tolist()) for factor in factors)


_TANH_FACTORS = _compute_tanh_factors(_MAX_ORDER)


def _differentiate_tanh(z: Tensor, t: Tensor, order: int) -> list[Tensor]:
    first_derivative = torch.addcmul(t.new_ones(()), t, t, value=-1)
    return [
        first_derivative,
        *(first_derivative * _evaluate_polynomial(factor, t) for factor in _TANH_FACTORS[1:order]),
    ]


def _evaluate_relu3(z: Tensor) -> Tensor:
    return torch.relu(z) ** 3 * (1 / 6)


def _differentiate_relu3(z: Tensor, value: Tensor, order: int) -> list[Tensor]:
    ramp = torch.relu(z)
    return [ramp**2 * 0.5, ramp, (z > 0).to(z.dtype), *[torch.zeros_like(z)] * (order - 3)][:order]


def _differentiate_sin(z: Tensor, sine: Tensor, order: int) -> list[Tensor]:
    sine_and_cosine = sine, torch.cos(z)
    return [
        sine_and_cosine[k % 2] if k % 4 < 2 else -sine_and_cosine[k % 2]
        for k in range(1, order + 1)
    ]


def _list_sigmoid_derivatives(z: Tensor, order: int) -> list[Tensor]:
    """Return the sigmoid, (1 + tanh(`z` / 2)) / 2, and its derivatives up to `order`."""
    sigmoid = torch.sigmoid(z)
    tanh_derivatives = _differentiate_tanh(z, 2 * sigmoid - 1, order) if order else []
    return [sigmoid, *(0.5 ** (k + 1) * value for k, value in enumerate(tanh_derivatives, 1))]


def _evaluate_silu(z: Tensor) -> Tensor:
    # torch's own silu has no second derivative in forward mode.
    return z * torch.sigmoid(z)


def _differentiate_silu(z: Tensor, value: Tensor, order: int) -> list[Tensor]:
    sigmoid = _list_sigmoid_derivatives(z, order)
    return [z * sigmoid[k] + k * sigmoid[k - 1] for k in range(1, order + 1)]


_SOFTPLUS_THRESHOLD = 40  # beyond this, log(1 + exp(z)) rounds to z in float64


def _evaluate_softplus(z: Tensor) -> Tensor:
    return torch.nn.functional.softplus(z, threshold=_SOFTPLUS_THRESHOLD)


def _differentiate_softplus(z: Tensor, value: Tensor, order: int) -> list[Tensor]:
    return _list_sigmoid_derivatives(z, order - 1)


def _compute_gelu_factors(count: int) -> tuple[tuple[float, ...], ...]:
    """Return the polynomials P_1, ..., P_`count` in gelu^(k) = Phi [k = 1] + P_k exp(-z^2 / 2).

    Phi is the standard normal distribution function.
    """
    z, normalization = Polynomial([0.0, 1.0]), 1 / math.sqrt(2 * math.pi)
    factors = [normalization * z, normalization * (2 - z**2)]
    while len(factors) < count:
        factors.append(factors[-1].deriv() - z * factors[-1])
    return tuple(tuple(np.asarray(factor.coef).tolist()) for factor in factors)


_GELU_FACTORS = _compute_gelu_factors(_MAX_ORDER)
# Beyond this, each P_k exp(-z^2 / 2) is under 1e-17. Clamping z there keeps P_k from overflowing,
# and the exponential from becoming subnormal, which is slow.
_MAX_GAUSSIAN_ARGUMENT = 10.0


def _evaluate_normal_cdf(z: Tensor) -> Tensor:
    clamped = z.clamp(-_MAX_GAUSSIAN_ARGUMENT, _MAX_GAUSSIAN_ARGUMENT)
    return 0.5 + 0.5 * torch.erf(math.sqrt(0.5) * clamped)


def _evaluate_gelu(z: Tensor) -> Tensor:
    return z * _evaluate_normal_cdf(z)


def _differentiate_gelu(z: Tensor, value: Tensor, order: int) -> list[Tensor]:
    clamped = z.clamp(-_MAX_GAUSSIAN_ARGUMENT, _MAX_GAUSSIAN_ARGUMENT)
    gaussian = torch.exp(-0.5 * clamped * clamped)
    first, *higher = (
        gaussian * _evaluate_polynomial(factor, clamped) for factor in _GELU_FACTORS[:order]
    )
    return [_evaluate_normal_cdf(z) + first, *higher]


ACTIVATIONS = {
    "tanh": Activation(_evaluate_tanh, _differentiate_tanh),
    "relu3": Activation(_evaluate_relu3, _differentiate_relu3),
    "sin": Activation(torch.sin, _differentiate_sin),
    "gelu": Activation(_evaluate_gelu, _differentiate_gelu),
    "silu": Activation(_evaluate_silu, _differentiate_silu),
    "softplus": Activation(_evaluate_softplus, _differentiate_softplus),
}
