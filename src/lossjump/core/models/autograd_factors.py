"""The Jacobian of rows that autograd has recorded, from two backward passes.

In general each row needs a backward pass of its own. But in a pointwise network, each *sample* (one
row of a layer's input) affects one row of the result. One backward pass then leaves, at each matrix
product, every sample's cotangent g beside its input h, and the row's gradient is the sum of g h^T
over its samples. A derivative by autograd only adds more products with the same matrix.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from lossjump.core.models.mlp import JacobianFactors

MAX_CHANNEL_COUNT = 64  # products with one matrix that one row may contain
MAX_UNFACTORED_COUNT = 32  # weights whose columns take a backward pass each
# Factors are right if they give a random gradient to this many square roots of the dtype's epsilon.
_TOLERANCE = 10
# The saved operands of each kind of matrix product, in the order of its last two inputs.
_PRODUCT_OPERANDS = {
    "MmBackward0": ("_saved_self", "_saved_mat2"),
    "AddmmBackward0": ("_saved_mat1", "_saved_mat2"),
}


class ParameterGroups(NamedTuple):
    """The indices of parameters, by how their Jacobian is computed.

    Attributes:
        matrices: Those that occur only in matrix products.
        vectors: Those that are only added to samples, or multiply them.
        unfactored: All others.
    """

    matrices: list[int]
    vectors: list[int]
    unfactored: list[int]

    @property
    def order(self) -> list[int]:
        """All indices, in the order of the Jacobian's columns."""
        return [*self.matrices, *self.vectors, *self.unfactored]


class _Use(NamedTuple):
    """One operation on the parameter `parameter_index`. Its cotangent arrives at `edge`.

    Attributes:
        operand: The other operand, or None in a sum.
        side: The parameter's position in a matrix product, 0 or 1; None if elementwise.
        is_transposed: Whether the product uses the parameter's transpose.
    """

    edge: GradientEdge
    parameter_index: int
    operand: Tensor | None = None
    side: int | None = None
    is_transposed: bool = False


class _Samples(NamedTuple):
    """The samples of one use: the row that each affects, and the factors of its gradient.

    The gradient is `left` `right`^T for a matrix, and `left` alone otherwise.
    """

    rows: Tensor
    left: Tensor
    right: Tensor | None


def group_parameters(
    row_blocks: Sequence[Tensor], parameters: Sequence[Tensor]
) -> ParameterGroups | None:
    """Return how to differentiate each vector in `row_blocks` by each of `parameters`.

    Each parameter's factors are compared with a true gradient. The result is None if no matrix
    passes, or too many weights fail.
    """
    is_matrix, is_vector = ([not p.is_complex() for p in parameters] for _ in range(2))
    generator = torch.Generator().manual_seed(0)
    for rows in row_blocks:
        cotangent = torch.randn(len(rows), generator=generator).to(rows)
        gradients = torch.autograd.grad(
            rows, parameters, cotangent, retain_graph=True, materialize_grads=True
        )
        for index, uses in enumerate(_collect_samples(rows, parameters)):
            products = [use for use in uses if use.right is not None]
            elementwise = [use for use in uses if use.right is None]
            is_matrix[index] = (
                is_matrix[index]
                and parameters[index].ndim == 2
                and sum(int(use.rows.bincount().max()) for use in products) <= MAX_CHANNEL_COUNT
                and _matches_gradient(products, cotangent, gradients[index])
            )
            is_vector[index] &= _matches_gradient(elementwise, cotangent, gradients[index])
    indices = range(len(parameters))
    groups = ParameterGroups(
        [i for i in indices if is_matrix[i]],
        [i for i in indices if is_vector[i] and not is_matrix[i]],
        [i for i in indices if not (is_vector[i] or is_matrix[i])],
    )
    unfactored = [parameters[index] for index in groups.unfactored]
    is_cheap = sum(parameter.numel() for parameter in unfactored) <= MAX_UNFACTORED_COUNT
    is_real = not any(parameter.is_complex() for parameter in unfactored)
    return groups if groups.matrices and is_cheap and is_real else None


def compute_row_factors(
    rows: Tensor, parameters: Sequence[Tensor], groups: ParameterGroups
) -> JacobianFactors:
    """Return the float64 Jacobian of the vector `rows` by `parameters`, in `groups.order`."""
    samples = _collect_samples(rows, parameters)
    template = rows.detach().double()
    layers = [
        _arrange_channels(samples[index], parameters[index].shape, template)
        for index in groups.matrices
    ]
    columns = [template.new_zeros(len(rows), 0)]
    for index in groups.vectors:
        columns.append(template.new_zeros(len(rows), parameters[index].numel()))
        for use in samples[index]:
            columns[-1].index_add_(0, use.rows, use.left)
    columns += _iter_columns(rows, [parameters[index] for index in groups.unfactored])
    return JacobianFactors(layers, torch.cat(columns, dim=1).T, includes_biases=False)


def expand_factors(factors: JacobianFactors, out: Tensor) -> None:
    """Write the result `factors` of `compute_row_factors` into `out`, (weights, rows)."""
    matrices = (torch.einsum("acn,bcn->abn", g, h).flatten(0, 1) for g, h in factors.layers)
    out.copy_(torch.cat([*matrices, factors.dense_rows]))


def _iter_uses(rows: Tensor, parameters: Sequence[Tensor]) -> Iterator[_Use]:
    """Yield the products and sums in the graph of `rows` that take one of `parameters`."""
    indices = {id(parameter): index for index, parameter in enumerate(parameters)}

    def find_parameter(node: Any) -> tuple[int | None, bool]:
        is_transposed = False
        while node is not None and node.name() == "TBackward0":
            node, is_transposed = node.next_functions[0][0], not is_transposed
        return indices.get(id(getattr(node, "variable", None))), is_transposed

    pending: list[Any] = [rows.grad_fn]
    visited = {None}
    while pending:
        if (node := pending.pop()) in visited:
            continue
        visited.add(node)
        name, inputs = node.name(), [each for each, _ in node.next_functions]
        pending += inputs
        if name not in (*_PRODUCT_OPERANDS, "AddBackward0", "MulBackward0"):
            continue
        for side, (index, is_transposed) in enumerate(map(find_parameter, inputs), 2 - len(inputs)):
            if index is None:
                continue
            edge = GradientEdge(node, 0)
            if name == "AddBackward0" or side < 0:
                yield _Use(edge, index)
            elif name == "MulBackward0":
                yield _Use(edge, index, node._saved_self if side else node._saved_other)
            else:
                operand = getattr(node, _PRODUCT_OPERANDS[name][1 - side])
                yield _Use(edge, index, operand, side, is_transposed)


def _collect_samples(rows: Tensor, parameters: Sequence[Tensor]) -> list[list[_Samples]]:
    """Return, for each of `parameters`, the samples of each of its uses that affect `rows`."""
    samples: list[list[_Samples]] = [[] for _ in parameters]
    if not (uses := list(_iter_uses(rows, parameters))):
        return samples
    # With row i weighted by i, a sample's cotangent is multiplied by the index of its row.
    plain, weighted = (
        torch.autograd.grad(
            rows, [use.edge for use in uses], cotangent, retain_graph=True, allow_unused=True
        )
        for cotangent in (torch.ones_like(rows), torch.arange(len(rows)).to(rows))
    )
    for use, cotangent, weighted_cotangent in zip(uses, plain, weighted, strict=True):
        if cotangent is None or cotangent.is_complex():
            continue
        operand = None if use.operand is None else use.operand.detach()
        if use.side is None:
            size = parameters[use.parameter_index].numel()
            if operand is not None:
                cotangent, weighted_cotangent = cotangent * operand, weighted_cotangent * operand
            cotangent, weighted_cotangent = (
                each.reshape(-1, size) for each in (cotangent, weighted_cotangent)
            )
            operand = None
        elif use.side == 0 and operand is not None:
            cotangent, weighted_cotangent, operand = cotangent.T, weighted_cotangent.T, operand.T
        cotangent = cotangent.double()
        norms = cotangent.square().sum(1)
        if not len(active := norms.nonzero()[:, 0]):
            continue
        ratios = (cotangent * weighted_cotangent).sum(1)[active] / norms[active]
        row_indices = ratios.nan_to_num(0.0).round().clamp(0, len(rows) - 1).long()
        left, right = cotangent[active], None if operand is None else operand[active].double()
        if right is not None and bool(use.side) != use.is_transposed:
            left, right = right, left
        samples[use.parameter_index].append(_Samples(row_indices, left, right))
    return samples


def _matches_gradient(uses: Sequence[_Samples], cotangent: Tensor, expected: Tensor) -> bool:
    """Return whether the factors in `uses` give the gradient `expected` for `cotangent`."""
    difference = expected.flatten().to(torch.promote_types(expected.dtype, torch.float64))
    for use in uses:
        left = cotangent[use.rows, None] * use.left
        difference = difference - (left.sum(0) if use.right is None else left.T @ use.right).ravel()
    tolerance = _TOLERANCE * torch.finfo(expected.dtype).eps ** 0.5
    return bool(difference.norm() <= tolerance * expected.norm())


def _arrange_channels(
    uses: Sequence[_Samples], shape: torch.Size, template: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the factors of a matrix of `shape`, each (neurons, channels, rows).

    The samples in `uses` that affect the same row go to consecutive channels. `template` is a
    float64 tensor with one entry for each row.
    """
    products = [(use.rows, use.left, use.right) for use in uses if use.right is not None]
    if not products:
        left, right = (template.new_zeros(size, 1, len(template)) for size in shape)
        return left, right
    rows, left, right = map(torch.cat, zip(*products, strict=True))
    sorted_rows, order = rows.sort(stable=True)
    channels = torch.empty_like(rows)
    positions = torch.arange(len(rows), device=rows.device)
    channels[order] = positions - torch.searchsorted(sorted_rows, sorted_rows)

    def scatter_samples(values: Tensor) -> Tensor:
        factor = template.new_zeros(int(channels.max()) + 1, len(template), values.shape[1])
        return factor.index_put_((channels, rows), values).permute(2, 0, 1)

    return scatter_samples(left), scatter_samples(right)


def _iter_columns(rows: Tensor, parameters: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield the derivative of `rows` by each entry of `parameters`, (rows, 1), in float64.

    J^T v is linear in v, so the gradient by v of its entry j is the column j of J.
    """
    if not parameters:
        return
    cotangent = torch.zeros_like(rows, requires_grad=True)
    gradients = torch.autograd.grad(
        rows, parameters, cotangent, create_graph=True, materialize_grads=True
    )
    for entry in torch.cat([gradient.flatten() for gradient in gradients]):
        (column,) = torch.autograd.grad(entry, cotangent, retain_graph=True, materialize_grads=True)
        yield column.double()[:, None]
