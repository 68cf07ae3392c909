"""The counter of host synchronizations, on which the limits in other tests rely."""

import numpy as np
import pytest
import torch

from host_synchronizations import count_synchronizations

BLOCKING_CALLS = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x.any()),
    "float": lambda x: float(x.sum()),
    "int": lambda x: int(x.argmax()),
    "format": lambda x: f"{x.sum():.1f}",
    "equal": lambda x: torch.equal(x, x),
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "asarray": lambda x: np.asarray(x),
    "cpu, then host operations": lambda x: (2 * x.cpu())[0].numpy(),
    "nonzero": lambda x: x.nonzero(),
    "where with one argument": lambda x: torch.where(x > 0),
    "mask": lambda x: x[:, x[0] > 0],
    "assignment by mask": lambda x: x.__setitem__(x > 0, x.diagonal()),
    "masked_select": lambda x: x.masked_select(x > 0),
    "unique": lambda x: x.unique(),
    "repeat_interleave by tensor": lambda x: x[0].repeat_interleave(x[0].long()),
    "slice by tensor": lambda x: x[: x.argmax()],
    "cholesky": torch.linalg.cholesky,
    "solve": lambda x: torch.linalg.solve(x, x),
    "eigh": torch.linalg.eigh,
    "svd": torch.linalg.svd,
    "new_tensor": lambda x: x.new_tensor([1.0]),
    "tensor on device": lambda x: torch.tensor([1.0], device=x.device),
    "as_tensor on device": lambda x: torch.as_tensor(np.ones(2), device=x.device),
    "to": lambda x: torch.arange(2).to(x),
    "list index": lambda x: x[:, [0, 1]],
    "host index": lambda x: x[torch.arange(2)],
}
ASYNCHRONOUS_CALLS = {
    "arithmetic": lambda x: (x @ x).where(x > 0, 0.0).sum(),
    "shape": lambda x: len(x) + x.shape[1],
    "device index": lambda x: x[:, torch.arange(2, device=x.device)],
    "repeat_interleave by int": lambda x: x.repeat_interleave(2),
    "nonzero_static": lambda x: x.nonzero_static(size=3),
    "nanquantile": lambda x: x.nanquantile(0.9),
    "cholesky_ex": torch.linalg.cholesky_ex,
    "non-blocking upload": lambda x: torch.tensor([1.0]).to(x.device, non_blocking=True) + x,
    "host tensor": lambda x: torch.ones(2).sum().item(),
}


def list_events(call):
    matrix = torch.eye(3)
    with count_synchronizations() as events:
        call(matrix)
    return events


@pytest.mark.parametrize("name", BLOCKING_CALLS)
def test_blocking_call_counts_once(name):
    assert len(list_events(BLOCKING_CALLS[name])) == 1


@pytest.mark.parametrize("name", ASYNCHRONOUS_CALLS)
def test_asynchronous_call_is_not_counted(name):
    assert list_events(ASYNCHRONOUS_CALLS[name]) == []


def test_event_names_operation_and_caller():
    (event,) = list_events(lambda x: x.tolist())
    assert event.startswith("tolist at test_host_synchronizations.py:")
