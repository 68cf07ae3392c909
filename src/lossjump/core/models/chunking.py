"""Evaluate a network on many points in bounded memory, with autograd still working."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

type Network = Callable[[Tensor, Tensor], Tensor]

# The most activations that a call evaluates without chunking, and the activations in one chunk.
_MAX_DIRECT_ACTIVATIONS = 2**22
_CHUNK_ACTIVATIONS = 2**20


def evaluate_in_chunks(network: Network, weights: Tensor, rows: Tensor, width: int) -> Tensor:
    """Return `network(weights, rows)`, where each row has about `width` activations.

    A large call keeps no activations. The backward pass recomputes them, one chunk at a time.
    """
    if len(rows) * width <= _MAX_DIRECT_ACTIVATIONS:
        return network(weights, rows)
    chunk_size = max(_CHUNK_ACTIVATIONS // width, 1)
    values: Tensor = _ChunkedEvaluation.apply(network, chunk_size, weights, rows)
    return values


class _ChunkedEvaluation(torch.autograd.Function):
    """Unlike torch.utils.checkpoint, this adds one graph node in all, and supports torch.func."""

    generate_vmap_rule = True

    @staticmethod
    def forward(network: Network, chunk_size: int, weights: Tensor, rows: Tensor) -> Tensor:
        # Collecting the chunks' small results in a list would fragment the heap.
        first_output = network(weights, rows[:1])
        values = first_output.new_empty(len(rows), first_output.shape[1])
        for start in range(0, len(rows), chunk_size):
            values[start : start + chunk_size] = network(weights, rows[start : start + chunk_size])
        return values

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.network, ctx.chunk_size, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[None, None, Tensor, Tensor]:
        (weights, rows), (cotangent,) = ctx.saved_tensors, cotangents
        weight_gradient, row_gradient = torch.zeros_like(weights), cotangent.new_empty(rows.shape)
        for start in range(0, len(rows), ctx.chunk_size):
            chunk = slice(start, start + ctx.chunk_size)
            compute_vjp = torch.func.vjp(ctx.network, weights, rows[chunk])[1]
            chunk_gradient, row_gradient[chunk] = compute_vjp(cotangent[chunk])
            weight_gradient = weight_gradient + chunk_gradient
        return None, None, weight_gradient, row_gradient

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        (weights, rows), (*_, weight_tangent, row_tangent) = ctx.saved_tensors, tangents
        chunks = zip(rows.split(ctx.chunk_size), row_tangent.split(ctx.chunk_size), strict=True)
        return torch.cat(
            [
                torch.func.jvp(ctx.network, (weights, chunk), (weight_tangent, tangent))[1]
                for chunk, tangent in chunks
            ]
        )
