"""Finds, without a GPU, the operations that would make the host wait for one.

Every tensor stands for a CUDA tensor, except a *host tensor*: one that the counted code got from
`cpu()`, created without a `device`, or computed from host tensors alone.
"""

import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# These return a Python value, have an output size that depends on the data, or read an info code.
_BLOCKING_OPERATORS = {
    *("_local_scalar_dense", "equal", "allclose"),
    *("nonzero", "masked_select", "bincount", "_unique2", "unique_dim", "unique_consecutive"),
    "repeat_interleave",  # reaches the dispatcher only with a tensor of counts
    *("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_lstsq"),
    *("_linalg_eigvals", "linalg_pinv", "cholesky_solve", "cholesky_inverse"),
}
_INDEXING_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}
_DOWNLOAD_FUNCTIONS = {"cpu", "tolist", "numpy", "__array__"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_CPU_CHECKED_FUNCTIONS = {"quantile", "nanquantile"}  # read their `q` on a CPU only


def _is_host_tensor(value):
    return getattr(value, "is_host_tensor", False)


def _list_tensors(value):
    """Return the tensors in the nested lists and tuples of `value`."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _list_tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _is_blocking_upload(name, args, kwargs, is_on_device):
    """Return whether the function `name` copies host memory to the device, and waits for it."""
    if not is_on_device or kwargs.get("non_blocking"):
        return False
    if name in _CONSTRUCTORS:
        source = args[name == "new_tensor"]
        return not isinstance(source, Tensor) or _is_host_tensor(source)
    if name in ("__getitem__", "__setitem__"):
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        if any(
            isinstance(index, list) or hasattr(index, "__array_interface__") for index in indices
        ):
            return True
    # A host scalar is passed to a kernel as an argument.
    return any(
        _is_host_tensor(each) and (each.ndim or name == "to") for each in _list_tensors(args)
    )


class _OperatorCounter(TorchDispatchMode):
    """Appends to `events` the blocking operators, also those inside composite functions."""

    def __init__(self, events):
        super().__init__()
        self.events, self.is_enabled = events, True

    def record_event(self, name):
        frame = sys._getframe()
        while frame.f_code.co_filename.startswith((__file__, *torch.__path__)):
            frame = frame.f_back
        self.events.append(f"{name} at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}")

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        has_mask = name in _INDEXING_OPERATORS and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if self.is_enabled and (has_mask or name in _BLOCKING_OPERATORS):
            self.record_event(name)
        return function(*args, **(kwargs or {}))


class _TransferCounter(TorchFunctionMode):
    """Records in `operators` the copies between host and device, which a CPU run never makes."""

    def __init__(self, operators):
        super().__init__()
        self.operators = operators

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        tensors = _list_tensors([args, *kwargs.values()])
        names_device = kwargs.get("device") or any(isinstance(a, torch.device) for a in args)
        is_on_device = bool(names_device) or not all(map(_is_host_tensor, tensors))
        is_download = is_on_device and name in _DOWNLOAD_FUNCTIONS
        if is_download or _is_blocking_upload(name, args, kwargs, is_on_device):
            self.operators.record_event(name)
        self.operators.is_enabled = is_on_device and name not in _CPU_CHECKED_FUNCTIONS
        try:
            result = function(*args, **kwargs)
        finally:
            self.operators.is_enabled = True
        if name in ("cpu", "to", "as_tensor"):
            result = result.view_as(result)  # these return their argument, which keeps its mark
        if is_download or not is_on_device:
            for each in _list_tensors(result):
                each.is_host_tensor = True
        return result


@contextmanager
def count_synchronizations():
    """Yield a list that gets "<operation> at <file>:<line>" for each synchronization."""
    operators = _OperatorCounter([])
    with _TransferCounter(operators), operators:
        yield operators.events
