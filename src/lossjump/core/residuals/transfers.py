"""Copies between the host and the device.

Each read of a CUDA tensor, and each ordinary upload, makes the host wait until the GPU is idle. So
a Gauss-Newton step reads several values at once, and uploads without waiting.
"""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def read_tensors(tensors: Sequence[Tensor]) -> list[Any]:
    """Return `tolist()` of each of `tensors`, which have one dtype, with one synchronization."""
    if not tensors:
        return []
    values = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    parts = values.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).tolist() for part, tensor in zip(parts, tensors, strict=True)]


def upload_values(values: ArrayLike, template: Tensor) -> Tensor:
    """Return `template.new_tensor(values)`, with no synchronization."""
    return torch.tensor(values, dtype=template.dtype).to(template.device, non_blocking=True)
