"""Prepares a process for training: its threads, its allocator and its device."""

import ctypes
import logging
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, product
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from lossjump.errors import MachineError
from lossjump.workflow.run import MachineSettings

logger = logging.getLogger(__name__)

_SLOT_DIRECTORY = Path(".snakemake/lossjump/gpus")
_SLOT_TIMEOUT_SECONDS = 0.05
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # mallopt parameters, from malloc.h
_TRIM_THRESHOLD_BYTES = 2**30


@contextmanager
def prepare_device(machine: MachineSettings) -> Iterator[str]:
    """Configure torch and the allocator for `machine`, and yield "cpu" or "cuda".

    Raises:
        MachineError: A GPU is required, or allocated by SLURM, and torch cannot use it.
    """
    torch.set_num_threads(machine.threads)
    # Errors here go down to 1e-8, and TF32 keeps three digits.
    torch.set_float32_matmul_precision("highest")
    keep_freed_memory()
    is_gpu_allocated = bool(os.environ.get("SLURM_JOB_GPUS") or os.environ.get("SLURM_STEP_GPUS"))
    if is_gpu_allocated:
        logger.info("SLURM allocated GPU %s.", os.environ.get("CUDA_VISIBLE_DEVICES"))
    is_gpu_optional = machine.device == "auto" and not is_gpu_allocated
    if machine.device == "cpu" or (is_gpu_optional and not torch.cuda.is_available()):
        yield "cpu"
        return
    with acquire_gpu_slot(
        torch.cuda.device_count(), machine.jobs_per_gpu, _SLOT_DIRECTORY
    ) as index:
        reason = _find_gpu_error(index)
        if not reason:
            yield "cuda"
            return
    explanation = f"torch {torch.__version__} cannot use one here ({reason})"
    if not is_gpu_optional:
        raise MachineError(
            f"This job needs a GPU, and {explanation}. "
            "Check the driver and torch's build or, to train on the CPU, set device=cpu."
        )
    logger.warning("Training on the CPU. A GPU was found, but %s.", explanation)
    yield "cpu"


def _find_gpu_error(index: int) -> str | None:
    """Return why torch cannot compute on GPU `index`, or None if it can.

    `torch.cuda.is_available` is true even if the build has no kernels for the GPU.
    """
    try:
        torch.cuda.set_device(index)
        (torch.ones(1, device="cuda") + 1).item()
    except (AssertionError, AttributeError, RuntimeError) as error:
        is_cuda_build = torch.backends.cuda.is_built()
        return (
            str(error).strip().partition("\n")[0]
            if is_cuda_build
            else "it is built for the CPU only"
        )
    return None


def keep_freed_memory() -> None:
    """Make glibc keep freed memory.

    By default it returns large blocks to the system, and each step would page-fault them back in.
    """
    if platform.libc_ver()[0] == "glibc":
        # Per-thread arenas would be mapped and unmapped regardless of the first two options.
        for option, value in (
            (_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES),
            (_M_MMAP_MAX, 0),
            (_M_ARENA_MAX, 1),
        ):
            ctypes.CDLL(None).mallopt(option, value)


@contextmanager
def acquire_gpu_slot(
    gpu_count: int, jobs_per_gpu: int | None, lock_directory: Path
) -> Iterator[int]:
    """Wait for a free slot on one of `gpu_count` GPUs, and yield that GPU's index.

    Each GPU has `jobs_per_gpu` slots, which are lock files in `lock_directory`. Every GPU gets a
    first job before any gets a second. Without GPUs or `jobs_per_gpu`, this yields 0 at once.
    """
    if not gpu_count or not jobs_per_gpu:
        yield 0
        return
    lock_directory.mkdir(parents=True, exist_ok=True)
    for slot, index in cycle(product(range(jobs_per_gpu), range(gpu_count))):
        lock = FileLock(lock_directory / f"gpu{index}.{slot}", fallback_to_soft=False)
        try:
            acquired_lock = lock.acquire(timeout=_SLOT_TIMEOUT_SECONDS)
        except Timeout:
            continue
        with acquired_lock:
            yield index
        return


def describe_machine(machine: MachineSettings, device: str) -> dict[str, str | int]:
    """Return the record of `machine` and `device` for settings.yaml."""
    hardware = torch.cuda.get_device_name() if device == "cuda" else platform.machine()
    return {"device": device, "threads": machine.threads, "hardware": hardware}
