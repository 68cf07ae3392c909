"""Calls a compiled function's generated code directly, without torch.compile's runtime wrappers.

On a narrow network the wrappers take longer than the kernels. They handle autograd, aliasing and
the alignment of GPU arguments, none of which a pure function of CPU tensors needs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any
from unittest.mock import patch

from torch import Tensor


def unwrap_compiled_function(
    function: Callable[..., Any], examples: Sequence[Tensor]
) -> Callable[..., Any]:
    """Return a faster equivalent of the compiled `function`, which returns a tensor or a tuple.

    One call with `examples` shows how the generated code orders its arguments and results. Each
    dynamic size must be a dimension of the first example, and differ from its other dimensions.
    If `function` does more than pass tensors and sizes to one graph, it is returned unchanged.
    """
    from torch._inductor.output_code import CompiledFxGraph

    calls: list[tuple[Any, list[Any], Any]] = []
    call_graph = CompiledFxGraph.__call__

    def record_call(graph: Any, inputs: list[Any]) -> Any:
        # The inputs are copied first, because the generated code clears the list.
        calls.append((graph.current_callable, list(inputs), call_graph(graph, inputs)))
        return calls[-1][-1]

    with patch.object(CompiledFxGraph, "__call__", record_call):
        results = function(*examples)
    try:
        ((generated_code, inputs, outputs),) = calls
        select_inputs = _create_selector(inputs, (*examples, *examples[0].shape))
        select_results = _create_selector(
            results if isinstance(results, tuple) else [results], outputs
        )
    except ValueError:
        return function
    return partial(_call_generated_code, generated_code, select_inputs, select_results)


def _call_generated_code(
    generated_code: Callable[..., Any],
    select_inputs: Callable[..., Any],
    select_results: Callable[..., Any],
    *tensors: Tensor,
) -> Any:
    return select_results(generated_code([*select_inputs((*tensors, *tensors[0].shape))]))


def _create_selector(items: Sequence[Any], candidates: Sequence[Any]) -> Callable[..., Any]:
    """Return the `itemgetter` that selects `items` from `candidates`, or raise ValueError.

    Tensors are matched by identity, and sizes by value.
    """

    def get_key(item: Any) -> Any:
        return ("tensor", id(item)) if isinstance(item, Tensor) else item

    keys = [get_key(candidate) for candidate in candidates]
    return itemgetter(*(keys.index(get_key(item)) for item in items))
