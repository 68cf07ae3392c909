"""Which derivatives to propagate through the network, and the chain rule for each.

A channel is D z for one linear differential operator D = sum_a c_a d^a, where a is a multi-index.
Channel 0 is z itself. By Faa di Bruno's formula, for h = s(z),

    D h = s'(z) D z + sum_a c_a sum_p s^(|p|)(z) prod_{b in p} d^b z,

where p runs over the partitions of a into two or more parts. Only lower derivatives enter the
second sum, so the highest ones can share a channel wherever an equation needs only their sum.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import sympy
from sympy.utilities.iterables import multiset_partitions

from lossjump.core.pde.expressions import make_symbol
from lossjump.core.pde.problem import PDE, MultiIndex

# A linear differential operator, as pairs of a multi-index and its coefficient.
type Operator = tuple[tuple[MultiIndex, float], ...]


class ChainRuleTerm(NamedTuple):
    """The product of `coefficient`, s^(`order`)(z) and the channels indexed by `factors`."""

    coefficient: float
    order: int
    factors: tuple[int, ...]


@dataclass(frozen=True)
class Jets:
    """The derivatives that a forward pass propagates.

    Attributes:
        rules: For an activation s, channel c of s(z) is the sum of the terms in `rules[c]`.
        order: The highest order of a derivative of s in `rules`.
        channels: The differential operator of each channel.
    """

    rules: tuple[tuple[ChainRuleTerm, ...], ...]
    order: int
    channels: tuple[Operator, ...]


VALUE_JETS = Jets(((ChainRuleTerm(1.0, 0, ()),),), 0, ((((), 1.0),),))


def format_output_name(field: int, channel: int) -> str:
    """Return the name of the symbol for the network's output at `field` and `channel`."""
    return f"#{field}.{channel}"


def plan_jets(problem: PDE, expressions: Sequence[sympy.Expr]) -> tuple[Jets, list[sympy.Expr]]:
    """Return the jets that `expressions` need, and `expressions` in terms of output symbols.

    `problem` defines the derivative symbols in `expressions`, and `format_output_name` names the
    symbols that replace them.
    """
    separate_indices = _find_separate_derivatives(problem, expressions)
    linear_operators = [
        _extract_linear_operators(problem, expression, separate_indices)
        for expression in expressions
    ]
    shared_operators = {
        operator for field_operators in linear_operators for _, operator in field_operators.values()
    }
    combined_indices = {multi_index for operator in shared_operators for multi_index, _ in operator}
    if len(combined_indices) <= len(shared_operators):
        # Sharing would save no channel.
        separate_indices = separate_indices | combined_indices
        shared_operators, linear_operators = set(), [{} for _ in expressions]
    channels: list[Operator] = [((multi_index, 1.0),) for multi_index in sorted(separate_indices)]
    channels += sorted(shared_operators)

    rewritten = []
    for expression, field_operators in zip(expressions, linear_operators, strict=True):
        substitutions = {
            symbol: make_symbol(format_output_name(field, channels.index(((multi_index, 1.0),))))
            if multi_index in separate_indices
            else 0
            for symbol, (field, multi_index) in problem.find_derivatives(expression).items()
        }
        linear_part = sum(
            scale * make_symbol(format_output_name(field, channels.index(operator)))
            for field, (scale, operator) in field_operators.items()
        )
        rewritten.append(expression.xreplace(substitutions) + linear_part)
    return _build_jets(channels), rewritten


def rescale_jets(jets: Jets, slopes: Sequence[float]) -> tuple[Jets, list[float]]:
    """Return the jets of f that give `jets` of f(`slopes` * x), and each channel's multiplier."""
    channels, multipliers = [], []
    for operator in jets.channels:
        factors = [math.prod(slopes[axis] for axis in multi_index) for multi_index, _ in operator]
        # The chain rule needs a single derivative with the coefficient 1.
        is_single = len(operator) == 1
        scaled = tuple(
            (multi_index, coefficient * factor)
            for (multi_index, coefficient), factor in zip(operator, factors, strict=True)
        )
        channels.append(operator if is_single else scaled)
        multipliers.append(factors[0] if is_single else 1.0)
    return _build_jets(channels), multipliers


def _build_jets(channels: list[Operator]) -> Jets:
    rules = (
        *VALUE_JETS.rules,
        *(_build_chain_rule(channels, channel) for channel in range(1, len(channels))),
    )
    order = max(term.order for rule in rules for term in rule)
    return Jets(rules, order, tuple(channels))


def _find_separate_derivatives(problem: PDE, expressions: Sequence[sympy.Expr]) -> set[MultiIndex]:
    """Return the derivatives that cannot share a channel.

    These are the lower orders of other derivatives, and those without a constant coefficient.
    """
    separate_indices: set[MultiIndex] = {()}
    for expression in expressions:
        for symbol, (_, multi_index) in problem.find_derivatives(expression).items():
            separate_indices.update(
                part for size in range(len(multi_index)) for part in combinations(multi_index, size)
            )
            if not expression.diff(symbol).is_number:
                separate_indices.add(multi_index)
    return separate_indices


def _extract_linear_operators(
    problem: PDE, expression: sympy.Expr, separate_indices: set[MultiIndex]
) -> dict[int, tuple[float, Operator]]:
    """Return each field's derivatives outside `separate_indices` as (scale, operator).

    The operator's first derivative of the highest order has the coefficient 1. Equations that
    differ only in their coefficients then usually have the same chain rule, and share kernels.
    """
    coefficients: dict[int, dict[MultiIndex, float]] = defaultdict(dict)
    for symbol, (field, multi_index) in problem.find_derivatives(expression).items():
        if multi_index not in separate_indices and (coefficient := float(expression.diff(symbol))):
            coefficients[field][multi_index] = coefficient
    field_operators = {}
    for field, terms in coefficients.items():
        scale = terms[max(sorted(terms), key=len)]
        field_operators[field] = (
            scale,
            tuple(sorted((multi_index, value / scale) for multi_index, value in terms.items())),
        )
    return field_operators


def _build_chain_rule(channels: list[Operator], channel: int) -> tuple[ChainRuleTerm, ...]:
    """Return the terms of Faa di Bruno's formula for `channels[channel]`."""
    coefficients: dict[tuple[int, ...], float] = defaultdict(float, {(channel,): 1.0})
    for multi_index, coefficient in channels[channel]:
        for partition in multiset_partitions(list(range(len(multi_index)))):
            if len(partition) > 1:
                blocks = (tuple(multi_index[i] for i in positions) for positions in partition)
                factors = tuple(sorted(channels.index(((block, 1.0),)) for block in blocks))
                coefficients[factors] += coefficient
    return tuple(
        ChainRuleTerm(value, len(factors), factors) for factors, value in coefficients.items()
    )
