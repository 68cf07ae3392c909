"""Validation of a user's torch module, and its conversion to a `Model` and back."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lossjump.core.models.autograd_factors import group_parameters
from lossjump.core.models.composite import CompositeModel
from lossjump.core.models.copying import copy_to_double
from lossjump.core.models.decompositions import DoublePrecisionMode, decompose_fused_operations
from lossjump.core.models.embedding import Embedding
from lossjump.core.models.jets import VALUE_JETS
from lossjump.core.models.mlp import MLP
from lossjump.core.models.model import Model
from lossjump.core.models.module_adapter import AutodiffMode, ModuleAdapter
from lossjump.core.models.verification import (
    DerivativeMismatchError,
    verify_derivatives,
    verify_smoothness,
)
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.units import Units
from lossjump.errors import InputError

_MODE_DEPENDENT_LAYERS = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm)
# The layers that the MLP kernels compute: each one's activation, and the options it must have.
_ACTIVATION_LAYERS: dict[type[nn.Module], tuple[str, dict[str, object]]] = {
    nn.Tanh: ("tanh", {}),
    nn.GELU: ("gelu", {"approximate": "none"}),
    nn.SiLU: ("silu", {}),
    nn.Softplus: ("softplus", {"beta": 1, "threshold": 20}),
}
# For a module with more weights, a factored Jacobian is tried before a dense one.
MAX_UNFACTORED_SIZE = 10_000
# Two evaluations of one function may differ by this fraction of its largest output.
VALUE_TOLERANCE = 1e-9
# That tolerance grows in proportion once an axis's center is this many half-widths from 0.
MAX_UNSCALED_OFFSET = 1e4
# A module is evaluated at some points and at a subset of them, where its values must be the same.
_CHECK_POINT_COUNT = 37
_SUBSET_POINT_COUNT = 20
_COMPARISON_POINT_COUNT = 8  # points at which a wrapped model is compared with its module


class WrappedModule(NamedTuple):
    """A user's module in the form that the solver trains.

    Attributes:
        model: The module as a `Model` in the network's units.
        weights: The weights at which `model` equals the module.
        to_module_parameters: Maps trained weights to the module's parameters, by name.
    """

    model: Model
    weights: Tensor
    to_module_parameters: Callable[[Tensor], dict[str, Tensor]]


def copy_and_validate_module(module: nn.Module, problem: PDE, tensor_template: Tensor) -> nn.Module:
    """Return a float64 copy of `module` on the device of `tensor_template`.

    Raises:
        InputError: `module` cannot be trained on `problem`. The message names the cause.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"expected a torch.nn.Module, not a {type(module).__name__}")
    if problem.interface_level_sets or any(
        len(axes) < len(problem.axes) for axes in problem.field_axes
    ):
        raise InputError(
            "This problem has an interface, or a field over only some of the axes. That takes a "
            "network built for it: use lossjump.solve."
        )
    for name, submodule in module.named_modules():
        if isinstance(submodule, _MODE_DEPENDENT_LAYERS) and submodule.training:
            raise InputError(
                f"The module's {type(submodule).__name__} `{name}` is in training mode, so a "
                "point's output is random or depends on the other points. Call .eval() first."
            )
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError("The module has no parameter with requires_grad, so nothing can train.")
    double_module = copy_to_double(module, tensor_template.device)
    _check_values(double_module, problem, tensor_template)
    return double_module


def _check_values(module: nn.Module, problem: PDE, tensor_template: Tensor) -> None:
    """Check that `module` maps each point, independently, to real and finite field values."""
    points = tensor_template.new_tensor(
        problem.sample_interior(_CHECK_POINT_COUNT, np.random.default_rng(0))
    )
    contract = (
        f"The module must map points (n, {len(problem.axes)}), with the columns "
        f"{', '.join(problem.axes)}, to values (n, {len(problem.fields)}), with the columns "
        f"{', '.join(problem.fields)}, in the precision of its input"
    )
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), DoublePrecisionMode():
            values, subset_values = (
                module(points.clone()),
                module(points[:_SUBSET_POINT_COUNT].clone()),
            )
    except Exception as error:
        raise InputError(f"{contract}; it raised {type(error).__name__}: {error}") from error
    if not torch.is_tensor(values) or values.shape != (len(points), len(problem.fields)):
        actual = tuple(values.shape) if torch.is_tensor(values) else type(values).__name__
        raise InputError(f"{contract}; for n = {len(points)} it gave {actual}.")
    if values.is_complex():
        raise InputError(
            f"The module's output is {values.dtype}, but fields are real. Return its real part, or "
            "its real and imaginary parts as two fields."
        )
    if not values.isfinite().all():
        raise InputError("The module's output is not finite everywhere in the domain.")
    if (
        values[:_SUBSET_POINT_COUNT] - subset_values
    ).abs().max() > VALUE_TOLERANCE * values.abs().max():
        raise InputError(
            "A point's output is random or depends on the other points, as with dropout or batch "
            "norm in training mode. Call .eval() first."
        )


def wrap_module(
    module: nn.Module, problem: PDE, units: Units, *, keeps_parameters: bool = False
) -> WrappedModule:
    """Return `module` as a model, with the fastest differentiation method that is right for it.

    Args:
        module: A result of `copy_and_validate_module`.
        problem: The problem in the network's units.
        units: The map from the network's units to the user's.
        keeps_parameters: Whether the model must be a `ModuleAdapter`, whose weights are the
            module's own.

    Raises:
        InputError: No method gives the right derivatives, or the module is not smooth enough.
    """
    failures = []
    for method, create_candidate in _generate_candidates(module, problem, units, keeps_parameters):
        try:
            if (candidate := create_candidate()) is None:
                continue
            with warnings.catch_warnings():
                # On first use, forward mode scripts its own decompositions with a deprecated API.
                warnings.filterwarnings("ignore", message=r".*torch\.jit\.")
                _verify_values(candidate, module, problem, units)
                verify_derivatives(candidate.model, candidate.weights, problem)
        except Exception as error:  # a user's `forward` can raise any type under a transform
            first_line = str(error).strip().partition("\n")[0]
            failures.append(f"In {method}: {first_line}")
        else:
            verify_smoothness(candidate.model, candidate.weights, problem)
            return candidate
    raise InputError(
        "torch does not differentiate the module correctly. Look for detach, no_grad, NumPy or a "
        "custom autograd.Function in its forward, and write that part with torch's elementary "
        "operations.\n" + "\n".join(failures)
    )


def _generate_candidates(
    module: nn.Module, problem: PDE, units: Units, keeps_parameters: bool
) -> Iterator[tuple[str, Callable[[], WrappedModule | None]]]:
    """Yield each differentiation method's name and a factory of its model, fastest first."""
    if not keeps_parameters and (activation := _find_mlp_activation(module)):
        yield "the MLP kernels", partial(_convert_to_mlp, module, activation, problem, units)
    if ModuleAdapter(module, units).size > MAX_UNFACTORED_SIZE:
        yield "factored reverse mode", partial(_create_factored_adapter, module, problem, units)
    # With no Jacobian to compute, reverse mode is the faster one.
    modes: list[AutodiffMode] = ["forward", "reverse"]
    for mode in reversed(modes) if keeps_parameters else modes:
        yield f"{mode} mode", partial(_wrap_adapter, ModuleAdapter(module, units, mode))


def _wrap_adapter(adapter: ModuleAdapter) -> WrappedModule:
    weights = adapter.flatten_parameters(adapter.module).detach()
    return WrappedModule(adapter, weights, adapter.split_parameters)


@torch.enable_grad()
def _create_factored_adapter(module: nn.Module, problem: PDE, units: Units) -> WrappedModule | None:
    """Return `module` with a factored Jacobian, or None if too many weights have no factors."""
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    points = problem.sample_interior(_CHECK_POINT_COUNT, np.random.default_rng(0))
    inputs = torch.as_tensor(units.axes.denormalize(points), device=parameters[0].device)
    with DoublePrecisionMode(), decompose_fused_operations():
        groups = group_parameters([module(inputs).sum(1)], parameters)
    return _wrap_adapter(ModuleAdapter(module, units, "reverse", groups)) if groups else None


def _verify_values(candidate: WrappedModule, module: nn.Module, problem: PDE, units: Units) -> None:
    """Check that `candidate` computes the function of `module`, which runs its fused kernels."""
    weights, points = (
        candidate.weights,
        problem.sample_interior(_COMPARISON_POINT_COUNT, np.random.default_rng(0)),
    )
    with torch.no_grad(), DoublePrecisionMode():
        expected = module(weights.new_tensor(units.axes.denormalize(points))).cpu().numpy()
    evaluator = candidate.model.create_evaluator(VALUE_JETS, weights)
    scaled = evaluator.forward(weights, weights.new_tensor(points.T.copy()))[0][:, 0]
    deviation = np.abs(units.fields.denormalize(scaled.T.cpu().numpy()) - expected).max()
    magnitude = np.abs([*expected, units.fields.shift, units.fields.scale]).max()
    offset = np.abs(np.divide(units.axes.shift, units.axes.scale)).max()
    if not deviation <= VALUE_TOLERANCE * magnitude * max(1, offset / MAX_UNSCALED_OFFSET):
        raise DerivativeMismatchError(f"the values differ from the module's by {deviation:.1e}")


def _get_activation_name(layer: nn.Module) -> str | None:
    """Return the name in `ACTIVATIONS` of the function that `layer` computes, if it has one."""
    name, options = _ACTIVATION_LAYERS.get(type(layer), (None, {}))
    return name if all(getattr(layer, key) == value for key, value in options.items()) else None


def _find_mlp_activation(module: nn.Module) -> str | None:
    """Return the activation's name if `module` is only trainable linear layers with it between."""
    if type(module) is not nn.Sequential or len(module) < 3 or len(module) % 2 == 0:
        return None
    layers = list(module)
    trainable_count = sum(parameter.requires_grad for parameter in module.parameters())
    has_hooks = any(
        submodule._forward_hooks or submodule._forward_pre_hooks for submodule in module.modules()
    )
    names = set(map(_get_activation_name, layers[1::2]))
    is_alternating = set(map(type, layers[::2])) == {nn.Linear} and len(names) == 1
    is_mlp = is_alternating and trainable_count == len(module) + 1 and not has_hooks
    return names.pop() if is_mlp else None


def _convert_to_mlp(
    module: nn.Module, activation: str, problem: PDE, units: Units
) -> WrappedModule:
    """Return `module` as the library's MLP, with `units` folded into the first and last layers."""
    names, parameters = zip(*module.named_parameters(), strict=True)
    hidden = tuple(len(bias) for bias in parameters[1:-2:2])
    mlp = MLP(Embedding(problem.axes), hidden, len(problem.fields), activation)
    weights = torch.cat([parameter.detach().flatten() for parameter in parameters])
    (axis_shift, axis_scale), (field_shift, field_scale) = (
        weights.new_tensor([affine.shift, affine.scale])[..., None]
        for affine in (units.axes, units.fields)
    )
    first_layer, *_, last_layer = mlp.split_layers(weights)
    first_layer[1].add_(first_layer[0] @ axis_shift)
    first_layer[0].mul_(axis_scale.T)
    last_layer[0].div_(field_scale)
    last_layer[1].sub_(field_shift).div_(field_scale)

    def to_module_parameters(trained_weights: Tensor) -> dict[str, Tensor]:
        first_layer, *_, last_layer = layers = mlp.split_layers(trained_weights.clone())
        first_layer[0].div_(axis_scale.T)
        first_layer[1].sub_(first_layer[0] @ axis_shift)
        last_layer[0].mul_(field_scale)
        last_layer[1].mul_(field_scale).add_(field_shift)
        tensors = (tensor for matrix, bias in layers for tensor in (matrix, bias[:, 0]))
        return dict(zip(names, tensors, strict=True))

    return WrappedModule(CompositeModel(mlp), weights, to_module_parameters)
