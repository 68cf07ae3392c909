"""The Jacobian J of residual rows by the parameters, as a dense matrix or as per-layer factors."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lossjump.core.models.model import SupportsFactoredJacobian
from lossjump.core.residuals.system import JacobianBlock

_STRIP_ROW_COUNT = 128  # rows of a Gram matrix in one matrix product, on a CPU
_TILE_ROW_COUNT = 168  # three square arrays of this size fit in a core's cache
# A layer with at most this many inputs or outputs is cheaper as dense columns than as factors.
_MAX_THIN_LAYER_WIDTH = 4


def compute_lower_gram(matrix: Tensor) -> Tensor:
    """Return `matrix` `matrix`^T. Only the lower triangle, which Cholesky reads, is complete."""
    size = len(matrix)
    gram, strip_size = matrix.new_zeros(size, size), size if matrix.is_cuda else _STRIP_ROW_COUNT
    for start in range(0, size, strip_size):
        end = start + strip_size
        torch.mm(matrix[start:end], matrix[:end].T, out=gram[start:end, :end])
    return gram


class DenseJacobian:
    """The Jacobian of `blocks` at `parameters`, as one matrix.

    Attributes:
        matrix: J^T, (parameters, rows).
    """

    def __init__(self, blocks: Sequence[JacobianBlock], parameters: Tensor) -> None:
        row_counts = [block.row_count for block in blocks]
        self.matrix = parameters.new_empty(len(parameters), sum(row_counts))
        for block, columns in zip(blocks, self.matrix.split(row_counts, dim=1), strict=True):
            point_columns = columns
            if block.is_paired:
                point_columns = parameters.new_empty(len(parameters), 2 * block.row_count)
            model_size = len(parameters) - len(block.constant_partials)
            block.evaluator.compute_jacobian(
                parameters, block.tape, block.cotangent, point_columns[:model_size]
            )
            point_columns[model_size:] = block.constant_partials
            if block.is_paired:
                columns.copy_(block.sum_pairs(point_columns))

    def matmat(self, steps: Tensor) -> Tensor:
        """Return J `steps`, (rows, k) from (parameters, k)."""
        return (steps.T @ self.matrix).T

    def rmatmat(self, values: Tensor) -> Tensor:
        """Return J^T `values`, (parameters, k) from (rows, k)."""
        return self.matrix @ values

    def compute_gram(self, inverse_damping_scale: Tensor | None = None) -> Tensor:
        """Return the lower triangle of J diag(`inverse_damping_scale`) J^T, by default of J J^T."""
        if inverse_damping_scale is None:
            return compute_lower_gram(self.matrix.T)
        return compute_lower_gram((inverse_damping_scale.sqrt()[:, None] * self.matrix).T)


class _Tile(NamedTuple):
    """Consecutive `rows` of a factored Jacobian, with their `factors` by layer and channel."""

    rows: slice
    factors: list[list[tuple[Tensor, Tensor]]]

    def compute_inner_products(self, other: "_Tile", accumulator: Tensor) -> Tensor:
        """Return the inner products of these rows with those of `other`.

        `accumulator` is a zero matrix of the result's shape, and is overwritten.
        """
        # On the diagonal, the channels (c, d) give the transpose of (d, c), so d <= c suffices.
        is_diagonal = other is self
        for channels, other_channels in zip(self.factors, other.factors, strict=True):
            for c, (g, h) in enumerate(channels):
                end = c + 1 if is_diagonal else None
                for d, (other_g, other_h) in enumerate(other_channels[:end]):
                    multiplier = 0.5 if is_diagonal and c == d else 1.0
                    accumulator.addcmul_(g @ other_g.T, h @ other_h.T, value=multiplier)
        return accumulator + accumulator.T if is_diagonal else accumulator


class FactoredJacobian:
    """The Jacobian of `blocks` at `parameters`, for an MLP with more weights than J has rows.

    A row's gradient by a layer's matrix is sum_c g_c h_c^T over the channels c, where h is the
    layer's input and g the cotangent of its output. So two rows have the inner product
    sum_{c,d} (g_c . g'_d)(h_c . h'_d). J J^T then costs O(width) per entry and layer instead of
    O(width^2), and J itself is never formed.
    """

    def __init__(self, blocks: Sequence[JacobianBlock], parameters: Tensor) -> None:
        self._row_counts = [block.row_count for block in blocks]
        # By block and layer: the factors (g, h), each (channels, rows, neurons), and the Jacobian
        # by the bias, (rows, neurons).
        self._factors: list[list[tuple[Tensor, Tensor]]] = []
        self._bias_jacobians: list[list[Tensor]] = []
        dense_blocks = []
        for block in blocks:
            assert isinstance(block.evaluator, SupportsFactoredJacobian)
            factors, dense, includes_biases = block.evaluator.compute_jacobian_factors(
                parameters, block.tape, block.cotangent
            )
            dense_blocks.append(block.sum_pairs(torch.cat([dense, block.constant_partials])))
            self._factors.append(
                [(_reshape_by_row(g, block), _reshape_by_row(h, block)) for g, h in factors]
            )
            bias_neurons = slice(None if includes_biases else 0)
            self._bias_jacobians.append([block.sum_pairs(g[bias_neurons, 0]).T for g, _ in factors])
        self._dense = torch.cat(dense_blocks, dim=1)  # J^T for the parameters after the MLP's
        self._layer_shapes = [(g.shape[2], h.shape[2]) for g, h in self._factors[0]]

    def matmat(self, steps: Tensor) -> Tensor:
        """Return J `steps`, (rows, k) from (parameters, k)."""
        layers = zip(self._layer_shapes, self._bias_jacobians[0], strict=True)
        sizes = [size for shape, bias in layers for size in (math.prod(shape), bias.shape[1])]
        *layer_steps, dense_steps = steps.split([*sizes, len(self._dense)])
        matrix_steps, bias_steps = layer_steps[::2], layer_steps[1::2]
        block_products = []
        for factors, bias_jacobians in zip(self._factors, self._bias_jacobians, strict=True):
            product = sum(
                jacobian @ step for jacobian, step in zip(bias_jacobians, bias_steps, strict=True)
            )
            for (g, h), step in zip(factors, matrix_steps, strict=True):
                contracted = (g @ step.reshape(g.shape[2], -1)).view(*h.shape, -1)
                product = product + (contracted * h[..., None]).sum((0, 2))
            block_products.append(torch.as_tensor(product))
        return torch.cat(block_products) + self._dense.T @ dense_steps

    def rmatmat(self, values: Tensor) -> Tensor:
        """Return J^T `values`, (parameters, k) from (rows, k)."""
        block_products = []
        for factors, bias_jacobians, block_values in zip(
            self._factors, self._bias_jacobians, values.split(self._row_counts), strict=True
        ):
            layer_products = []
            for (g, h), bias_jacobian in zip(factors, bias_jacobians, strict=True):
                weighted = (h[..., None] * block_values[:, None]).flatten(2).flatten(0, 1)
                matrix_product = (g.flatten(0, 1).T @ weighted).view(-1, values.shape[1])
                layer_products += [matrix_product, bias_jacobian.T @ block_values]
            block_products.append(torch.cat(layer_products))
        return torch.cat([torch.stack(block_products).sum(0), self._dense @ values])

    def compute_gram(self, inverse_damping_scale: Tensor | None = None) -> Tensor:
        """Return the lower triangle of J diag(`inverse_damping_scale`) J^T, by default of J J^T.

        The scale of the MLP's weights is taken to be 1.
        """
        is_thin = [min(shape) <= _MAX_THIN_LAYER_WIDTH for shape in self._layer_shapes]
        scaled_dense = self._dense.T
        if inverse_damping_scale is not None:
            mlp_size = len(inverse_damping_scale) - len(self._dense)
            scaled_dense = scaled_dense * inverse_damping_scale[mlp_size:].sqrt()
        columns = torch.cat([torch.cat(list(self._iter_dense_rows(is_thin))), scaled_dense], dim=1)
        gram, tiles = compute_lower_gram(columns), list(self._iter_tiles(is_thin))
        for index, tile in enumerate(tiles):
            for other in tiles[: index + 1]:
                submatrix = gram[tile.rows, other.rows]
                accumulator = submatrix.new_zeros(submatrix.shape)
                submatrix += tile.compute_inner_products(other, accumulator)
        return gram

    def _iter_dense_rows(self, is_thin: list[bool]) -> Iterator[Tensor]:
        """Yield each block's Jacobian by the thin layers' matrices and by all biases."""
        for factors, bias_jacobians in zip(self._factors, self._bias_jacobians, strict=True):
            thin_factors = (pair for pair, thin in zip(factors, is_thin, strict=True) if thin)
            expanded = (torch.einsum("cna,cnb->nab", g, h).flatten(1) for g, h in thin_factors)
            yield torch.cat([*expanded, *bias_jacobians], dim=1)

    def _iter_tiles(self, is_thin: list[bool]) -> Iterator[_Tile]:
        """Yield the factors of the layers that are not thin, in tiles that cover all rows."""
        offset = 0
        for factors, row_count in zip(self._factors, self._row_counts, strict=True):
            wide_factors = [pair for pair, thin in zip(factors, is_thin, strict=True) if not thin]
            tile_size = row_count if self._dense.is_cuda else _TILE_ROW_COUNT
            for start in range(0, row_count, tile_size):
                rows = slice(start, min(row_count, start + tile_size))
                tile = [list(zip(g[:, rows], h[:, rows], strict=True)) for g, h in wide_factors]
                yield _Tile(slice(offset + rows.start, offset + rows.stop), tile)
            offset += row_count


def _reshape_by_row(factor: Tensor, block: JacobianBlock) -> Tensor:
    """Return `factor`, (neurons, channels, points), as (channels, rows, neurons).

    In a paired block, the channels of a row's second point count as additional channels.
    """
    return (
        factor.view(*factor.shape[:2], block.row_count, -1)
        .permute(1, 3, 2, 0)
        .flatten(0, 1)
        .contiguous()
    )
