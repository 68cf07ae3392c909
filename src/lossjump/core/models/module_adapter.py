"""A user's torch module as a model, differentiated in forward or in reverse mode."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, jvp, vmap

from lossjump.core.models.autograd_factors import (
    ParameterGroups,
    compute_row_factors,
    expand_factors,
)
from lossjump.core.models.decompositions import DoublePrecisionMode, decompose_fused_operations
from lossjump.core.models.jets import Jets
from lossjump.core.models.mlp import JacobianFactors
from lossjump.core.pde.problem import MultiIndex
from lossjump.core.pde.units import Units

type AutodiffMode = Literal["forward", "reverse"]

# A reverse-mode Jacobian costs this many backward passes for each point.
REVERSE_JACOBIAN_CHUNK_SIZE = 32


def to_real_view(tensor: Tensor) -> Tensor:
    """Return `tensor`, with a last axis of real and imaginary parts if it is complex."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


@dataclass(frozen=True)
class ModuleAdapter:
    """A `Model` whose weights are the trainable parameters of `module`, in order.

    Attributes:
        module: A double-precision module in the user's units. A complex parameter contributes
            interleaved real and imaginary parts to the weights.
        units: The map from the solver's units to the user's.
        autodiff_mode: "forward" nests `torch.func.jvp`. "reverse" nests `torch.autograd.grad`,
            which is slower and supports more operations.
        groups: If set, the Jacobian is factored, in reverse mode. The weights then follow the order
            of these groups of the trainable parameters.
    """

    module: nn.Module
    units: Units
    autodiff_mode: AutodiffMode = "forward"
    groups: ParameterGroups | None = None

    @cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        """The module's trainable parameters, by name."""
        items = [(name, p) for name, p in self.module.named_parameters() if p.requires_grad]
        return dict([items[index] for index in self.groups.order] if self.groups else items)

    @cached_property
    def size(self) -> int:
        """The number of real weights."""
        return sum(to_real_view(parameter).numel() for parameter in self.parameters.values())

    @property
    def parameter_shapes(self) -> list[tuple[int, ...]]:
        """The shape of each trainable parameter. A complex one is a real vector."""
        return [
            (2 * p.numel(),) if p.is_complex() else tuple(p.shape) for p in self.parameters.values()
        ]

    def flatten_parameters(self, module: nn.Module) -> Tensor:
        """Return the weights of `module`, the adapted one or a copy, as a real float64 vector."""
        parameters = (module.get_parameter(name) for name in self.parameters)
        return torch.cat([to_real_view(parameter).flatten().double() for parameter in parameters])

    def split_parameters(self, weights: Tensor) -> dict[str, Tensor]:
        """Return the module's parameters by name, from the vector `weights`."""
        parts = weights[: self.size].split(
            [to_real_view(p).numel() for p in self.parameters.values()]
        )
        return {
            name: (torch.complex(part[::2], part[1::2]) if p.is_complex() else part).view(p.shape)
            for (name, p), part in zip(self.parameters.items(), parts, strict=True)
        }

    def create_evaluator(
        self, jets: Jets, tensor_template: Tensor, compile: bool = False
    ) -> "_ModuleEvaluator":
        """Return an evaluator of `jets` like `tensor_template`. `compile` has no effect."""
        if self.groups:
            return _FactoredEvaluator(self, jets, tensor_template)
        is_forward = self.autodiff_mode == "forward"
        return (_ForwardModeEvaluator if is_forward else _ReverseModeEvaluator)(
            self, jets, tensor_template
        )


class _ModuleEvaluator:
    """The `DerivativeEvaluator` protocol for a module. The tape is the points."""

    def __init__(self, model: ModuleAdapter, jets: Jets, tensor_template: Tensor) -> None:
        self._model, self._jets = model, jets
        axes, fields = model.units.axes, model.units.fields
        self._axis_map = tensor_template.new_tensor([axes.shift, axes.scale])
        self._field_map = tensor_template.new_tensor([fields.shift, fields.scale])
        # Computing a derivative also gives those of its multi-index's prefixes.
        required = {multi_index for operator in jets.channels for multi_index, _ in operator}
        self._highest_derivatives = [
            a for a in sorted(required) if not any(b != a and b[: len(a)] == a for b in required)
        ]

    def forward(self, parameters: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        # Without gradients, some activations use a fast path that has no second derivative.
        with torch.enable_grad():
            outputs = self._compute_outputs(self._model.split_parameters(parameters), points)
            return outputs.detach(), points

    def compute_gradient(self, parameters: Tensor, tape: Tensor, cotangent: Tensor) -> list[Tensor]:
        with torch.enable_grad():
            weights = parameters[: self._model.size].detach().requires_grad_()
            outputs = self._compute_outputs(self._model.split_parameters(weights), tape)
            total = (cotangent * outputs).sum()
            return list(torch.autograd.grad(total, weights))

    def compute_jacobian(
        self, parameters: Tensor, tape: Tensor, cotangent: Tensor, out: Tensor
    ) -> None:
        raise NotImplementedError

    def _compute_derivative_chain(
        self, function: Callable[[Tensor], Tensor], points: Tensor, multi_index: MultiIndex
    ) -> list[Tensor]:
        """Return `function(points)` and its derivative for each prefix of `multi_index`."""
        raise NotImplementedError

    def _compute_outputs(self, module_parameters: dict[str, Tensor], points: Tensor) -> Tensor:
        """Return the outputs (fields, channels, n) at `points` (axes, n), in the solver's units."""

        def evaluate_module(scaled: Tensor) -> Tensor:
            inputs = self._axis_map[0] + self._axis_map[1] * scaled
            with DoublePrecisionMode(), decompose_fused_operations():
                values = functional_call(self._model.module, module_parameters, (inputs,))
            return (values - self._field_map[0]) / self._field_map[1]

        derivatives: dict[MultiIndex, Tensor] = {}
        for multi_index in self._highest_derivatives:
            chain = self._compute_derivative_chain(
                evaluate_module, points.T.contiguous(), multi_index
            )
            derivatives |= {multi_index[:order]: values for order, values in enumerate(chain)}
        channels = [
            sum(coefficient * derivatives[multi_index].mT for multi_index, coefficient in operator)
            for operator in self._jets.channels
        ]
        return torch.stack(channels, dim=1)  # type: ignore[arg-type]


class _ForwardModeEvaluator(_ModuleEvaluator):
    def compute_jacobian(
        self, parameters: Tensor, tape: Tensor, cotangent: Tensor, out: Tensor
    ) -> None:
        def compute_row(
            module_parameters: dict[str, Tensor], point: Tensor, point_cotangent: Tensor
        ) -> Tensor:
            return (point_cotangent * self._compute_outputs(module_parameters, point)).sum()

        compute_gradients = vmap(grad(compute_row), in_dims=(None, 1, 2))
        gradients = compute_gradients(
            self._model.split_parameters(parameters), tape[..., None], cotangent[..., None]
        )
        parts = [to_real_view(part.resolve_conj()) for part in gradients.values()]
        for rows, part in zip(out.split([p[0].numel() for p in parts]), parts, strict=True):
            rows.copy_(part.reshape(len(part), -1).T)

    def _compute_derivative_chain(
        self, function: Callable[[Tensor], Tensor], points: Tensor, multi_index: MultiIndex
    ) -> list[Tensor]:
        chain: Callable[[Tensor], Any] = lambda inputs: [function(inputs)]  # noqa: E731
        for axis in multi_index:
            chain = partial(_append_derivative, chain, axis)
        return list(chain(points))


def _append_derivative(
    function: Callable[[Tensor], Any], axis: int, points: Tensor
) -> list[Tensor]:
    """Return the results of `function`, followed by the last one's derivative along `axis`."""
    direction = torch.eye(points.shape[1], dtype=points.dtype, device=points.device)[axis]
    results, tangents = jvp(function, (points,), (direction.expand_as(points).contiguous(),))[:2]
    return [*results, tangents[-1]]


class _ReverseModeEvaluator(_ModuleEvaluator):
    def compute_jacobian(
        self, parameters: Tensor, tape: Tensor, cotangent: Tensor, out: Tensor
    ) -> None:
        chunks = (
            part.split(REVERSE_JACOBIAN_CHUNK_SIZE, dim=-1) for part in (tape, cotangent, out)
        )
        for points, cotangents, columns in zip(*chunks, strict=True):
            with torch.enable_grad():
                weights = parameters[: self._model.size].detach().requires_grad_()
                outputs = self._compute_outputs(self._model.split_parameters(weights), points)
                rows = (cotangents * outputs).sum((0, 1))
                identity = torch.eye(len(rows), dtype=rows.dtype, device=rows.device)
                (gradients,) = torch.autograd.grad(rows, weights, identity, is_grads_batched=True)
            columns.copy_(gradients.T)

    def _compute_derivative_chain(
        self, function: Callable[[Tensor], Tensor], points: Tensor, multi_index: MultiIndex
    ) -> list[Tensor]:
        points = points.detach().requires_grad_()
        chain = [function(points)]
        for axis in multi_index:
            columns = [_compute_input_gradient(field, points)[:, axis] for field in chain[-1].T]
            chain.append(torch.stack(columns, dim=1))
        return chain


class _FactoredEvaluator(_ReverseModeEvaluator):
    @property
    def hidden_width(self) -> int:
        """The width of the widest hidden layer."""
        return max(min(shape) for shape in self._model.parameter_shapes if len(shape) == 2)

    @torch.enable_grad()
    def compute_jacobian_factors(
        self, parameters: Tensor, tape: Tensor, cotangent: Tensor
    ) -> JacobianFactors:
        """Return each point's gradient of sum(`cotangent` * outputs) at `parameters` and `tape`."""
        groups = self._model.groups
        assert groups
        tensors = self._model.split_parameters(parameters)
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
        rows = (cotangent * self._compute_outputs(leaves, tape)).sum((0, 1))
        leaf_by_index = dict(zip(groups.order, leaves.values(), strict=True))
        return compute_row_factors(rows, [leaf_by_index[i] for i in range(len(leaves))], groups)

    def compute_jacobian(
        self, parameters: Tensor, tape: Tensor, cotangent: Tensor, out: Tensor
    ) -> None:
        expand_factors(self.compute_jacobian_factors(parameters, tape, cotangent), out)


def _compute_input_gradient(values: Tensor, points: Tensor) -> Tensor:
    """Return the gradient (n, axes) of `values` (n,), each of which depends on one point."""
    if not values.requires_grad:
        return torch.zeros_like(points)
    return torch.autograd.grad(values.sum(), points, create_graph=True, materialize_grads=True)[0]
