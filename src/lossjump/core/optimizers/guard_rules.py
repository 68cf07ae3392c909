"""The rules of `GuardedOptimizer`, as functions of scalar tensors that no host has to read.

u are the protected outputs, u0 those at the switch, and D the mean squared error of u0. The *drift*
is mean((u - u0)^2) / D, and the guard adds `weight` * drift to the loss L.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class GuardOptions:
    """The guard's constants. docs/guard.md has the algorithm.

    Attributes:
        min_weight: The lower bound of weight / L, up to a drift of 1. It grows with the drift.
        max_weight: The upper bound of weight / L, at no drift.
        release_drift: The drift at which that upper bound is halved. A drift that the penalty
            cannot prevent shows that D was too small.
        stiffness_exponent: Between its bounds, weight / L is `max_weight` / k^stiffness_exponent,
            where k is the curvature of L * drift over that of the loss.
        loss_decay: The decay rate of the running mean of L.
        curvature_decay: That of the running means which estimate the two curvatures.
        output_decay: That of the running mean of u.
        max_deviation: The largest mean square of u minus its running mean, over D.
        min_rate_ratio: That limit shrinks with the square of the learning rate, until the rate is
            this fraction of its maximum so far.
        initial_scale: The first factor on the inner optimizer's update. A slow start would let
            the large first gradients dominate Adam's second moments, and shorten later steps.
        scale_growth: That factor's growth in a step that stays within the limit.
        fast_scale_growth: Its growth in a step that stays far within it.
        fast_deviation: The fraction of the limit that counts as far within.
        min_scale_reduction: The smallest multiplier of the factor in a step that exceeds the limit.
        momentum_decay: The decay rate of the running mean of the updates.
        max_momentum_gain: The largest multiple of that mean which is added to an update.
        momentum_damping: The fraction of that mean which a step loses if it is cut to nothing.
    """

    min_weight: float = 0.15
    max_weight: float = 4.0
    release_drift: float = 0.25
    stiffness_exponent: float = 3 / 8
    loss_decay: float = 0.9
    curvature_decay: float = 0.998
    output_decay: float = 0.9
    max_deviation: float = 0.1
    min_rate_ratio: float = 0.03
    initial_scale: float = 1e-2
    scale_growth: float = 1.02
    fast_scale_growth: float = 2.0
    fast_deviation: float = 0.02
    min_scale_reduction: float = 0.5
    momentum_decay: float = 0.996
    max_momentum_gain: float = 12.0
    momentum_damping: float = 0.1


def compute_penalty_weight(
    loss: Tensor, drift: Tensor, balanced_weight: Tensor, options: GuardOptions
) -> Tensor:
    """Return the factor of `drift` in the objective, by `options`.

    Both of its bounds are proportional to `loss`, so the penalty vanishes with the loss.
    `balanced_weight` is the weight at which the penalty is as curved as the loss. Far above that,
    a first-order method is slow, so the weight lies between it and the upper bound.
    """
    lower = options.min_weight * loss * drift.clamp(min=1)
    upper = options.max_weight * loss / (1 + drift / options.release_drift)
    weight = options.max_weight * loss * (balanced_weight / loss) ** options.stiffness_exponent
    return weight.fmin(upper).fmax(lower)


def compute_step_fraction(deviation: Tensor, change: Tensor, limit: float) -> Tensor:
    """Return the largest t in [0, 1] with mean((`deviation` + t `change`)^2) <= `limit`.

    If `deviation` itself exceeds the limit, its mean square takes the limit's place. The result is
    0 if `change` is not finite.
    """
    quadratic, linear = change.square().mean(), (deviation * change).mean()
    slack = (limit - deviation.square().mean()).clamp(min=0)
    root = ((linear.square() + quadratic * slack).sqrt() - linear) / quadratic
    return root.nan_to_num(0.0).clamp(0, 1).masked_fill(quadratic == 0, 1)


def update_step_scale(
    scale: Tensor, fraction: Tensor, relative_deviation: Tensor, options: GuardOptions
) -> Tensor:
    """Return the next `scale` by `options`, after a step that was cut to `fraction`.

    `relative_deviation` is the outputs' mean square deviation after that step, over its limit.
    """
    is_far_within = relative_deviation < options.fast_deviation
    growth = torch.where(is_far_within, options.fast_scale_growth, options.scale_growth)
    reduction = fraction.clamp(min=options.min_scale_reduction)
    return (scale * torch.where(fraction < 1, reduction, growth)).clamp(max=1)
