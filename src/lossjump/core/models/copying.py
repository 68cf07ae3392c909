"""Copies of a user's module: one in double precision to train, and one to return."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from lossjump.core.models.decompositions import DoublePrecisionMode


def copy_module(module: nn.Module) -> nn.Module:
    """Return a deep copy of `module`, in which tensors that it has cached are detached.

    The hooks of `weight_norm`, `spectral_norm` and pruning cache such tensors, which
    `copy.deepcopy` rejects.
    """
    memo = {
        id(value): value.detach().clone()
        for submodule in module.modules()
        for value in vars(submodule).values()
        if torch.is_tensor(value) and not value.is_leaf
    }
    return copy.deepcopy(module, memo)


def copy_to_double(module: nn.Module, device: torch.device) -> nn.Module:
    """Return a copy of `module` on `device`, with its tensors in float64 or complex128."""

    def convert_tensor(tensor: Tensor) -> Tensor:
        is_inexact = tensor.is_floating_point() or tensor.is_complex()
        dtype = torch.promote_types(tensor.dtype, torch.float64) if is_inexact else tensor.dtype
        return tensor.to(device, dtype)

    # `Module.to(float64)` would discard the imaginary parts.
    double_module = copy_module(module)._apply(convert_tensor)
    for submodule in double_module.modules():
        vars(submodule).update(
            {k: convert_tensor(v) for k, v in vars(submodule).items() if torch.is_tensor(v)}
        )
        _replace_power_iteration(submodule)
    return double_module


def copy_with_parameters(
    module: nn.Module, double_module: nn.Module, parameters: dict[str, Tensor], points: Tensor
) -> nn.Module:
    """Return a copy of `module` with trained parameters, each in its original dtype.

    Args:
        module: The user's module.
        double_module: Its copy from `copy_to_double`, which also receives `parameters`.
        parameters: The trained values, by name.
        points: Any valid input. A forward pass updates the singular vectors of spectral norms.
    """
    trained_module = copy_module(module)
    with torch.no_grad():
        for name, value in parameters.items():
            for target in (double_module, trained_module):
                target.get_parameter(name).copy_(value)
        with DoublePrecisionMode():
            double_module(points)
        for submodule, source in zip(
            trained_module.modules(), double_module.modules(), strict=True
        ):
            for name in _list_singular_vector_buffers(submodule):
                submodule.get_buffer(name).copy_(source.get_buffer(name))
    return trained_module


def _list_singular_vector_buffers(submodule: nn.Module) -> list[str]:
    """Return the names of the buffers that store u and v for a spectral norm of `submodule`."""
    hooks = submodule._forward_pre_hooks.values()
    prefixes = [hook.name for hook in hooks if isinstance(hook, SpectralNorm)]
    if isinstance(submodule, _SpectralNorm) and hasattr(submodule, "_u"):
        prefixes.append("")
    return [f"{prefix}_{suffix}" for prefix in prefixes for suffix in "uv"]


def _replace_power_iteration(submodule: nn.Module) -> None:
    """Replace the power iteration of a spectral norm in training mode by its limit, an SVD.

    Otherwise each call would change the function. In evaluation mode there is no iteration.
    """
    if not submodule.training:
        return
    if isinstance(submodule, _SpectralNorm) and hasattr(submodule, "_u"):
        submodule.training = False
        submodule.register_forward_pre_hook(_update_parametrization_vectors)
    for hook in list(submodule._forward_pre_hooks.values()):
        if isinstance(hook, SpectralNorm):
            hook.n_power_iterations = 0
            submodule.register_forward_pre_hook(partial(_update_hook_vectors, hook), prepend=True)


def _compute_singular_vectors(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the leading singular vectors u and v. The gradient of u^T W v is that of the norm."""
    left, _, right = torch.linalg.svd(matrix.detach(), full_matrices=False)
    return left[:, 0], right[0].conj()


def _update_parametrization_vectors(submodule: Any, inputs: tuple[Tensor]) -> None:
    submodule._u, submodule._v = _compute_singular_vectors(
        submodule._reshape_weight_to_matrix(inputs[0])
    )


def _update_hook_vectors(hook: SpectralNorm, submodule: nn.Module, inputs: Any) -> None:
    matrix = hook.reshape_weight_to_matrix(getattr(submodule, f"{hook.name}_orig"))
    for suffix, vector in zip("uv", _compute_singular_vectors(matrix), strict=True):
        setattr(submodule, f"{hook.name}_{suffix}", vector)
