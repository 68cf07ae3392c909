"""One activation layer in Taylor mode, forward and backward, for any Jets.

Arrays are (neurons, channels, points), and a bias is (neurons, 1).
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from lossjump.core.models.activations import ACTIVATIONS
from lossjump.core.models.jets import ChainRuleTerm, Jets
from lossjump.core.models.kernels.compiler import compile_function

# The sizes of the example tensors from which the kernels are compiled.
_EXAMPLE_WIDTH = 40
_EXAMPLE_POINT_COUNT = 2000


class TaylorRule(NamedTuple):
    """An activation layer h = s(z + bias) acting on the channels of `jets`.

    Attributes:
        jets: The channels and their chain rules.
        activate: Maps (z, bias) to h.
        pull_back: Maps (cotangent of h, z, h, bias) to the cotangents of z and of the bias.
        push_forward: Maps (tangent of z + bias, z, h, bias) to the tangent of h.
    """

    jets: Jets
    activate: Callable[[Tensor, Tensor], Tensor]
    pull_back: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    push_forward: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@cache
def build_taylor_rule(
    jets: Jets, activation: str, dtype: torch.dtype, device: torch.device, compile: bool
) -> TaylorRule:
    """Return the rule for `jets` and the activation function named `activation`.

    With `compile`, its `activate` and `pull_back` are compiled for `dtype` and `device`.
    """
    rules, order = jets.rules, jets.order

    def apply_activation(product: Tensor, bias: Tensor) -> Tensor:
        """Return the channels of s(`product` + `bias`)."""
        z = _split_channels(product, bias)
        value = ACTIVATIONS[activation].value(z[0])
        s = _list_activation_derivatives(activation, z[0], value, order)
        return _stack_channels(
            [_sum_terms([(term, s[term.order]) for term in rule], z) for rule in rules]
        )

    def compute_vjp(
        output_cotangent: Tensor, product: Tensor, h: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the cotangents of `product` and of `bias`, given `output_cotangent` of `h`."""
        z = _split_channels(product, bias)
        s = _list_activation_derivatives(activation, z[0], h[:, 0], order + 1)
        summands: list[list[tuple[ChainRuleTerm, Tensor]]] = [[] for _ in rules]
        for cotangent, rule in zip(output_cotangent.unbind(1), rules, strict=True):
            for term in rule:
                summands[0].append((term, cotangent * s[term.order + 1]))
                for channel in sorted(set(term.factors)):
                    summands[channel].append(
                        (_differentiate_term(term, channel), cotangent * s[term.order])
                    )
        cotangents = [_sum_terms(channel_summands, z) for channel_summands in summands]
        return _stack_channels(cotangents), cotangents[0].sum(1)

    def compute_jvp(tangent: Tensor, product: Tensor, h: Tensor, bias: Tensor) -> Tensor:
        """Return the tangent of `h`, given the `tangent` of `product` + `bias`."""
        z, dz = _split_channels(product, bias), tangent.unbind(1)
        s = _list_activation_derivatives(activation, z[0], h[:, 0], order + 1)

        def differentiate_summand(term: ChainRuleTerm) -> Iterator[tuple[ChainRuleTerm, Tensor]]:
            yield term, dz[0] * s[term.order + 1]
            for channel in sorted(set(term.factors)):
                yield _differentiate_term(term, channel), dz[channel] * s[term.order]

        return _stack_channels(
            [
                _sum_terms([summand for term in rule for summand in differentiate_summand(term)], z)
                for rule in rules
            ]
        )

    if not compile:
        return TaylorRule(jets, apply_activation, compute_vjp, compute_jvp)
    # Compiled for any number of neurons and points, so all layers of all runs share the kernels.
    examples = [
        torch.zeros(_EXAMPLE_WIDTH, len(rules), _EXAMPLE_POINT_COUNT, dtype=dtype, device=device)
        for _ in range(3)
    ]
    bias = torch.zeros(_EXAMPLE_WIDTH, 1, dtype=dtype, device=device)
    closure_key = repr((rules, activation))
    return TaylorRule(
        jets,
        compile_function(apply_activation, closure_key, examples[0], bias),
        compile_function(compute_vjp, closure_key, *examples, bias),
        compute_jvp,
    )


def _list_activation_derivatives(
    activation: str, z: Tensor, value: Tensor, order: int
) -> list[Tensor]:
    """Return s(z), s'(z), ..., s^(`order`)(z), given `value` = s(`z`)."""
    return [value, *(ACTIVATIONS[activation].derivatives(z, value, order) if order else ())]


def _split_channels(product: Tensor, bias: Tensor) -> list[Tensor]:
    """Return the channels of `product` + `bias`. The bias changes only channel 0."""
    value, *derivatives = product.unbind(1)
    return [value + bias, *derivatives]


def _stack_channels(channels: list[Tensor]) -> Tensor:
    return torch.stack(channels, dim=1) if len(channels) > 1 else channels[0][:, None]


def _differentiate_term(term: ChainRuleTerm, channel: int) -> ChainRuleTerm:
    """Return the derivative of `term` with respect to its factor `channel`."""
    position = term.factors.index(channel)
    remaining_factors = term.factors[:position] + term.factors[position + 1 :]
    return ChainRuleTerm(
        term.coefficient * term.factors.count(channel), term.order, remaining_factors
    )


def _sum_terms(summands: list[tuple[ChainRuleTerm, Tensor]], z: list[Tensor]) -> Tensor:
    """Return the sum of `summands`' terms over the channels `z`.

    The tensor that is paired with a term replaces the activation's derivative in it.
    """
    total = None
    for term, summand in summands:
        # addcmul fuses one factor with the addition, which saves a pass when uncompiled.
        is_fused = total is not None and bool(term.factors)
        for channel in term.factors[is_fused:]:
            summand = summand * z[channel]
        if total is None:
            total = summand if term.coefficient == 1 else term.coefficient * summand
        elif is_fused:
            total = torch.addcmul(total, summand, z[term.factors[0]], value=term.coefficient)
        else:
            total = torch.add(total, summand, alpha=term.coefficient)
    assert total is not None
    return total
