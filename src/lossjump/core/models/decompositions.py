"""The context in which a user's module is differentiated: elementary operations, in float64.

The derivative rules of torch's fused normalizations treat the saved mean and variance as
constants. Their second derivatives are wrong in forward mode, and their third in reverse mode.
The fused attention and weight normalization kernels have no higher derivatives.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode


def _normalize_last_dims(values: Tensor, dim_count: int, eps: float) -> Tensor:
    """Return `values` with zero mean and unit variance over the last `dim_count` dimensions."""
    dims = tuple(range(-dim_count, 0))
    centered = values - values.mean(dims, keepdim=True)
    return centered * (centered.square().mean(dims, keepdim=True) + eps).rsqrt()


def _apply_affine(values: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    values = values if weight is None else values * weight
    return values if bias is None else values + bias


def _compute_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _apply_affine(_normalize_last_dims(input, len(normalized_shape), eps), weight, bias)


def _compute_group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    normalized = _normalize_last_dims(input.reshape(len(input), num_groups, -1), 1, eps).view(
        input.shape
    )
    return _apply_affine(normalized.movedim(1, -1), weight, bias).movedim(-1, 1)


def _compute_instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if use_input_stats:
        return _compute_group_norm(input, input.shape[1], weight, bias, eps)
    return functional.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)


def _compute_weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


# Each replacement has the parameter names of the torch function, which callers may pass by keyword.
_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.layer_norm: _compute_layer_norm,
    torch.layer_norm: _compute_layer_norm,
    functional.group_norm: _compute_group_norm,
    torch.group_norm: _compute_group_norm,
    functional.instance_norm: _compute_instance_norm,
    torch._weight_norm: _compute_weight_norm,
}


class _DecompositionMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))


@contextmanager
def decompose_fused_operations() -> Iterator[None]:
    """Within this context, fused normalizations and attention run as elementary operations."""
    with sdpa_kernel(SDPBackend.MATH), _DecompositionMode():
        yield


_DOUBLE_DTYPES = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_DOUBLE_CASTS = {Tensor.float: Tensor.double, Tensor.cfloat: Tensor.cdouble}  # type: ignore[attr-defined]


def _convert_dtype(argument: Any) -> Any:
    return _DOUBLE_DTYPES.get(argument, argument) if isinstance(argument, torch.dtype) else argument


class DoublePrecisionMode(TorchFunctionMode):
    """Within this context, explicit casts to float32 or complex64 give double precision."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = {name: _convert_dtype(value) for name, value in (kwargs or {}).items()}
        return _DOUBLE_CASTS.get(func, func)(*map(_convert_dtype, args), **keywords)
