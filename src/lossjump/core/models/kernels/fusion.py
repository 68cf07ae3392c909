"""A whole gradient computation, traced for one shape and compiled as one graph.

The elementwise work between two large matrix products then runs as one loop, without Python. The
thin products of the first and last layers are fused into those loops.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from lossjump.core.models.activations import compute_rational_tanh
from lossjump.core.models.kernels.compiler import compile_graph
from lossjump.core.models.kernels.products import MAX_THIN_DIMENSION, multiply_matrices

# The compiler would restride, and so copy, the operands of oneDNN's own operator.
_LIBRARY = torch.library.Library("lossjump", "DEF")
_LIBRARY.define("product(Tensor a, Tensor b) -> Tensor", tags=(torch.Tag.needs_exact_strides,))
_LIBRARY.impl("product", multiply_matrices, "CPU")
_LIBRARY.impl("product", torch.mm, "Meta")


def compile_fused(
    function: Callable[..., Tensor], *examples: Tensor
) -> Callable[..., Tensor] | None:
    """Return `function` compiled for the exact shapes of `examples`, or None on failure."""
    decompositions: dict[Any, Any] = {torch.ops.aten.mm.default: _decompose_thin_product}
    if torch.backends.mkldnn.is_available():
        decompositions[torch.ops.mkldnn._linear_pointwise.default] = _dispatch_large_product
    if examples[0].dtype == torch.float32:
        decompositions[torch.ops.aten.tanh.default] = compute_rational_tanh

    def trace_graph(*inputs: Tensor) -> GraphModule:
        from torch.fx.experimental.proxy_tensor import make_fx

        module = make_fx(lambda *arguments: (function(*arguments),), decompositions)(*inputs)
        _cache_product_operands(module.graph)
        module.recompile()
        return module

    return compile_graph(trace_graph, *examples)


def _cache_product_operands(graph: Graph) -> None:
    """Materialize each operand of a large product in `graph` once.

    Otherwise the compiler would recompute and store a tensor for each product with a view of it.
    """
    from torch._inductor.inductor_prims import force_stride_order

    products = graph.find_nodes(op="call_function", target=torch.ops.lossjump.product.default)
    operands = [operand for node in products for operand in node.args]
    for base in dict.fromkeys(map(_find_view_base, operands)):
        if base.op == "call_function":
            users = list(base.users)
            with graph.inserting_after(base):
                materialized = graph.call_function(
                    force_stride_order, (base, base.meta["val"].stride())
                )
            for user in users:
                user.replace_input_with(base, materialized)


def _find_view_base(node: Any) -> Node:
    """Return the node that `node` is a view of, or `node` itself."""
    return _find_view_base(node.args[0]) if getattr(node.target, "is_view", False) else node


def _dispatch_large_product(a: Tensor, b_transposed: Tensor, *_: Any) -> Tensor:
    return torch.ops.lossjump.product(a, b_transposed.T)


def _decompose_thin_product(a: Tensor, b: Tensor) -> Any:
    """Return `a @ b` in fusible operations if a dimension is thin, otherwise NotImplemented."""
    if len(b) <= MAX_THIN_DIMENSION:
        return sum(column[:, None] * row for column, row in zip(a.T, b, strict=True))
    if len(a) <= MAX_THIN_DIMENSION:
        return torch.stack([(row[:, None] * b).sum(0) for row in a])
    if b.shape[1] <= MAX_THIN_DIMENSION:
        return torch.stack([(a * column).sum(1) for column in b.T], dim=1)
    return NotImplemented
