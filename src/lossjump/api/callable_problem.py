"""The public `CallableProblem` class: a problem that is given by Python functions of a model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lossjump.core.models.copying import copy_module
from lossjump.core.residuals.module_problem import ModuleProblem, isolate_random_state
from lossjump.core.residuals.output_checks import parse_validation_mse
from lossjump.errors import InputError


@dataclass(frozen=True, eq=False)
class CallableProblem:
    """A physics loss and the outputs of interest, as functions that take a model.

    Attributes:
        residual: Returns a tensor or a list of tensors. The physics loss is the sum of their mean
            squares. It may draw fresh points, and use autograd, FFTs or finite differences.
        predict: Returns the outputs of interest as one tensor, for the same inputs in every call.
        data_loss: Returns the pretraining loss, which gives `measure_jump` its control run.
        target: The true values of those outputs, if they are known.
        validation_mse: Their mean squared error after pretraining, within about a factor of 2. It
            is required if there is no `target`.

    Raises:
        InputError: An argument is invalid.
    """

    residual: Callable[[Any], Tensor | Sequence[Tensor]]
    predict: Callable[[Any], Tensor]
    data_loss: Callable[[Any], Tensor] | None = None
    target: Any = None
    validation_mse: float | Tensor | None = None

    def __post_init__(self) -> None:
        for name in ("residual", "predict", "data_loss"):
            function = getattr(self, name)
            is_omitted = function is None and name == "data_loss"
            if not is_omitted and (not callable(function) or isinstance(function, nn.Module)):
                raise InputError(
                    f"`{name}` is a {type(function).__name__}: expected a function that takes the "
                    "model, such as lambda model: model(inputs)"
                )
        if self.validation_mse is not None or self.target is None:
            parse_validation_mse(self.validation_mse)


def reject_data(data: Any) -> None:
    """Raise InputError if `data` is given along with a `CallableProblem`."""
    if data is not None:
        raise InputError(
            "`data` is for a Problem. With a CallableProblem, return the data's misfit as one more "
            "term of `residual`. Pass the other arguments by keyword."
        )


@contextmanager
def bind_module_copy(
    problem: CallableProblem, module: nn.Module, seed: int
) -> Iterator[ModuleProblem]:
    """Yield `problem` for a copy of `module`, with its points drawn from `seed`.

    Autograd is enabled inside the context, and torch's random state is restored at its exit.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"expected a torch.nn.Module, not a {type(module).__name__}")
    mse = None if problem.validation_mse is None else parse_validation_mse(problem.validation_mse)
    with isolate_random_state(module), torch.enable_grad():
        yield ModuleProblem(
            copy_module(module), problem.residual, problem.predict, problem.target, mse, seed
        )
