"""Validation of what a guard protects: a `predict` function and its `validation_mse`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lossjump.errors import InputError

# The guard limits a step's effect to a fraction of the error, which rounding must not hide.
MIN_ERROR_IN_EPSILONS = 30
MIN_ERROR_IN_HALF_EPSILONS = 1  # for 16-bit outputs, whose epsilon is near a typical error
# Two calls may differ by this fraction of the error, as a GPU does not always sum in one order.
MAX_REPETITION_MSE_RATIO = 1e-3


def parse_validation_mse(value: Any) -> float:
    """Return `value`, a number or a tensor with one element, as a positive and finite float.

    Raises:
        InputError: It is anything else.
    """
    try:
        number = float(value.detach() if torch.is_tensor(value) else value)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if isinstance(value, bool | str) or not 0 < number < math.inf:
        raise InputError(
            f"validation_mse = {value!r}: expected a positive number. It is the mean squared error "
            "of the outputs of `predict` after pretraining, on rows that were not trained on. An "
            "estimate within a factor of 2 is enough."
        )
    return number


def to_real_outputs(outputs: Any, source: str = "predict") -> Tensor:
    """Return `outputs`, from the user's function `source`, as a real tensor of 32 bits or more.

    A complex entry becomes two, times sqrt(2), which keeps the mean square.

    Raises:
        InputError: `outputs` is not a tensor of floating-point numbers, or is empty.
    """
    if not (torch.is_tensor(outputs) and outputs.numel()):
        actual = "an empty tensor" if torch.is_tensor(outputs) else f"a {type(outputs).__name__}"
        raise InputError(f"`{source}` returned {actual}, where a tensor of numbers is expected")
    if outputs.is_complex():
        outputs = math.sqrt(2) * torch.view_as_real(outputs.resolve_conj())
    if not outputs.is_floating_point():
        raise InputError(f"`{source}` returned {outputs.dtype}: expected floating-point outputs")
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


def compute_min_mse(outputs: Tensor) -> float:
    """Return the smallest mean squared error of `outputs` that their precision can resolve."""
    precision = torch.finfo(outputs.dtype)
    epsilon_count = MIN_ERROR_IN_EPSILONS if precision.bits > 16 else MIN_ERROR_IN_HALF_EPSILONS
    mean_square = float(to_real_outputs(outputs.detach()).square().mean())
    return (epsilon_count * precision.eps) ** 2 * mean_square


def depends_on_parameters(outputs: Tensor, parameters: Sequence[Tensor]) -> bool:
    """Return whether autograd connects `outputs` to any of `parameters`. The graph is kept."""
    if not (outputs.requires_grad and parameters):
        return False
    gradients = torch.autograd.grad(
        outputs, parameters, torch.ones_like(outputs), retain_graph=True, allow_unused=True
    )
    return any(gradient is not None for gradient in gradients)


@torch.enable_grad()
def check_prediction(
    predict: Callable[[], Any], parameters: Sequence[Tensor], validation_mse: float
) -> Tensor:
    """Return the outputs of `predict`, detached and as in `to_real_outputs`.

    Raises:
        InputError: They are not finite, not repeatable or not differentiable in `parameters`, or
            `validation_mse` is near their rounding error.
    """
    if not callable(predict):
        raise InputError(
            f"`predict` is a {type(predict).__name__}: expected a function that computes the "
            "outputs, such as lambda: model(inputs)"
        )
    original = predict()
    outputs = to_real_outputs(original)
    if not depends_on_parameters(outputs, parameters):
        raise InputError(
            "The result of `predict` has no gradient with respect to the trained parameters. It "
            "must evaluate the model that is trained, without detach() or torch.no_grad()."
        )
    outputs = outputs.detach().clone()
    if not outputs.isfinite().all():
        raise InputError("The result of `predict` is not finite before any training.")
    if validation_mse < (min_mse := compute_min_mse(original)):
        raise InputError(
            f"validation_mse = {validation_mse:.3g} is far too small: in {original.dtype}, these "
            f"outputs need at least {min_mse:.3g}. Give their error on rows that were not trained "
            "on. If it really is this small, use a higher precision."
        )
    repeated = to_real_outputs(predict()).detach()
    if repeated.shape != outputs.shape or not (
        (repeated - outputs).square().mean() <= MAX_REPETITION_MSE_RATIO * validation_mse
    ):
        raise InputError(
            "`predict` is random: two calls gave different outputs. Use the same inputs in every "
            "call, and evaluate dropout with model.eval()."
        )
    return outputs
