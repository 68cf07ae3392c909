"""Conversion between state dataclasses and the plain values that a state file stores.

A state's fields are numbers, tensors, arrays, None and tuples of numbers or tensors. None of them
is mutated, so a shallow copy of the fields is a snapshot.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ARRAY_KEY = "array"  # a state file stores no NumPy objects, so an array is a tagged tensor


def serialize_state(state: Any) -> dict[str, Any]:
    """Return the fields of the dataclass instance `state` by name."""
    return {
        name: {_ARRAY_KEY: torch.tensor(value)} if isinstance(value, np.ndarray) else value
        for name, value in vars(state).items()
    }


def restore_state[State](
    initial: State, saved: Mapping[str, Any] | None, tensor_template: Tensor
) -> State:
    """Return the dataclass instance `initial` with the fields in `saved`, if there are any.

    Tensors take the dtype and device of `tensor_template`.
    """
    fields = {name: _restore_value(value, tensor_template) for name, value in (saved or {}).items()}
    return replace(initial, **fields)  # type: ignore[type-var]


def _restore_value(value: Any, tensor_template: Tensor) -> Any:
    if isinstance(value, tuple):
        return tuple(_restore_value(item, tensor_template) for item in value)
    if isinstance(value, dict):
        return value[_ARRAY_KEY].numpy()
    return value.to(tensor_template) if isinstance(value, Tensor) else value
