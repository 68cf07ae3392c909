"""A module with residuals and outputs that its user computes in Python."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lossjump.core.models.decompositions import decompose_fused_operations
from lossjump.core.random_streams import derive_stream_seed
from lossjump.core.residuals.output_checks import (
    check_prediction,
    depends_on_parameters,
    parse_validation_mse,
    to_real_outputs,
)
from lossjump.errors import InputError

type ModuleFunction = Callable[[Any], Any]

# A `validation_mse` under this fraction of the error against a known target is a mistake.
MIN_VALIDATION_MSE_RATIO = 1e-2
# torch's higher derivatives of these are wrong or missing, so they run as elementary operations.
_FUSED_LAYERS = (
    nn.LayerNorm,
    nn.GroupNorm,
    nn.MultiheadAttention,
    nn.modules.instancenorm._InstanceNorm,
)
REPETITION_TOLERANCE = 1e-3  # relative, between two evaluations of the same residuals


class ModuleProblem:
    """`module`, which is trained in place, with the user's functions of it.

    Create and use it inside `isolate_random_state(module)`, because it seeds torch's generators.

    Args:
        module: The pretrained module.
        residual: Maps it to a tensor or a list of tensors, whose mean squares sum to the loss.
        predict: Maps it to the outputs of interest.
        target: Their true values, or None.
        validation_mse: Their mean squared error, or None to compute it from `target`.
        seed: The seed of the points that `residual` draws.

    Attributes:
        parameters: The module's trainable parameters.
        initial_outputs: The outputs before any training, as in `to_real_outputs`.

    Raises:
        InputError: A function's result, `target` or `validation_mse` is invalid.
    """

    def __init__(
        self,
        module: nn.Module,
        residual: ModuleFunction,
        predict: ModuleFunction,
        target: Any,
        validation_mse: float | None,
        seed: int,
    ) -> None:
        self.module, self._residual, self._predict, self.seed = module, residual, predict, seed
        self.parameters = [p for p in module.parameters() if p.requires_grad]
        if not self.parameters:
            raise InputError(
                "The module has no parameter with requires_grad, so nothing can train."
            )
        has_fused_layers = any(isinstance(each, _FUSED_LAYERS) for each in module.modules())
        self._decompose: Any = decompose_fused_operations if has_fused_layers else nullcontext
        self._generators = [torch.default_generator]
        self._generators += [torch.cuda.default_generators[i] for i in _list_gpu_indices(module)]
        self.seed_generators("check")
        self.target = None if target is None else _convert_target(target, self.call_predict())
        if validation_mse is None:
            validation_mse = self._compute_initial_error()
        elif self.target is not None:
            self._compare_with_target(validation_mse)
        self.validation_mse = validation_mse
        self.initial_outputs = check_prediction(self.call_predict, self.parameters, validation_mse)
        check_loss(self.compute_loss("check"), self.parameters, "residual")

    def seed_generators(self, *stream_key: str | int) -> None:
        """Seed the generators that the user's functions draw from, for the stream `stream_key`."""
        for generator in self._generators:
            generator.manual_seed(derive_stream_seed(self.seed, *stream_key))

    @torch.enable_grad()
    def compute_terms(self, *stream_key: str | int) -> list[Tensor]:
        """Return the real residual tensors at the points of the random stream `stream_key`."""
        self.seed_generators(*stream_key)
        with self._decompose():
            result = self._residual(self.module)
        terms = list(result) if isinstance(result, list | tuple) else [result]
        real_terms = [to_real_outputs(term, "residual") for term in terms]
        if not any(term.ndim for term in terms):
            raise InputError(
                "`residual` returned only scalars. Return the residual at each point, before it "
                "is squared and averaged. To weight a term by w, multiply it by sqrt(w)."
            )
        return real_terms

    @torch.enable_grad()
    def compute_loss(self, *stream_key: str | int) -> Tensor:
        """Return the physics loss at the points of the random stream `stream_key`."""
        first, *others = (term.square().mean() for term in self.compute_terms(*stream_key))
        return sum(others, first)

    @torch.enable_grad()
    def call_predict(self) -> Tensor:
        """Return what the user's `predict` returns, which may itself use autograd."""
        with self._decompose():
            return self._predict(self.module)

    def compute_outputs(self) -> Tensor:
        """Return the outputs, detached and as in `to_real_outputs`."""
        return to_real_outputs(self.call_predict()).detach()

    def _compute_initial_error(self) -> float:
        assert self.target is not None
        outputs = self.compute_outputs()
        if not outputs.isfinite().all():
            raise InputError("The result of `predict` is not finite before any training.")
        if not (error := float((outputs - self.target).square().mean())):
            raise InputError("`target` equals the result of `predict`: expected the true values.")
        return parse_validation_mse(error)

    def _compare_with_target(self, validation_mse: float) -> None:
        if validation_mse < MIN_VALIDATION_MSE_RATIO * (error := self._compute_initial_error()):
            raise InputError(
                f"validation_mse = {validation_mse:.3g} is far too small: the mean squared error "
                f"against `target` is {error:.3g}. Leave it out to use that."
            )


def check_loss(loss: Any, parameters: list[Any], source: str) -> None:
    """Raise InputError unless `loss`, from the function `source`, can train `parameters`."""
    if not torch.is_tensor(loss) or loss.numel() != 1:
        actual = f"shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
        raise InputError(f"`{source}` returned {actual}: expected a tensor with one number")
    if not depends_on_parameters(loss, parameters):
        raise InputError(
            f"The result of `{source}` has no gradient with respect to the model. It must evaluate "
            "the model that it is given, which is a copy of yours, and not detach the result."
        )
    if not loss.isfinite():
        raise InputError(f"The result of `{source}` is not finite before any training.")


def are_terms_equal(terms: list[Tensor], other_terms: list[Tensor]) -> bool:
    """Return whether `terms` equal `other_terms`, up to the order of a GPU's sums."""
    return len(terms) == len(other_terms) and all(
        first.shape == second.shape
        and (first - second).norm() <= REPETITION_TOLERANCE * first.norm()
        for first, second in zip(terms, other_terms, strict=True)
    )


@contextmanager
def isolate_random_state(module: nn.Module) -> Iterator[None]:
    """Restore the generators of the CPU, and of the GPUs that `module` is on, at the exit."""
    with torch.random.fork_rng(devices=_list_gpu_indices(module), device_type="cuda"):
        yield


def _list_gpu_indices(module: nn.Module) -> list[int]:
    return sorted(
        {parameter.device.index for parameter in module.parameters() if parameter.is_cuda}
    )


def _convert_target(target: Any, outputs: Any) -> Tensor:
    """Return `target` in the form of `to_real_outputs(outputs)`."""
    real_outputs = to_real_outputs(outputs)
    try:
        values = torch.as_tensor(target).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"target: expected a tensor or an array of numbers: {error}") from error
    # Broadcasting (n,) against (n, 1) would silently compare every pair.
    if values.squeeze().shape != outputs.squeeze().shape:
        raise InputError(
            f"target has the shape {tuple(values.shape)}, and the result of `predict` has "
            f"{tuple(outputs.shape)}"
        )
    if values.is_complex() and not outputs.is_complex():
        raise InputError("target is complex, and the result of `predict` is real")
    if not values.isfinite().all():
        raise InputError("target is not finite everywhere. Let `predict` omit those entries.")
    dtype = outputs.dtype if outputs.is_complex() else real_outputs.dtype
    return to_real_outputs(values.reshape(outputs.shape).to(outputs.device, dtype))
