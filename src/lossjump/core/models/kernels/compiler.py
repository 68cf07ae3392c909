"""Ahead-of-time compilation with torch.compile, into a cache that many jobs share."""

import hashlib
import logging
import os
import platform
import subprocess
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import torch
from filelock import FileLock
from torch import Tensor

from lossjump.core.models.kernels.processor import read_cpuinfo_line
from lossjump.core.models.kernels.unwrapping import unwrap_compiled_function

logger = logging.getLogger(__name__)

_INDUCTOR_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,  # jobs already fill the cores, and each worker would import torch
    "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-add
    "cpp.vec_isa_ok": True,  # trust the CPU flags: testing each takes seconds per job
    "size_asserts": False,
    "alignment_asserts": False,
}


_COMPILATION_OUTCOMES: set[bool] = set()  # True for a success, False for a failure


@cache
def is_compiler_available() -> bool:
    """Return whether torch can compile here. If not, log the cause once."""
    missing_requirement = _find_missing_requirement()
    if missing_requirement:
        logger.warning("%s, so training runs uncompiled and slower.", missing_requirement)
    return not missing_requirement


def _find_missing_requirement() -> str | None:
    """Return a message that names what compilation lacks, or None."""
    try:
        from torch._inductor.cpp_builder import get_cpp_compiler

        compiler = get_cpp_compiler()
    except ImportError:
        return f"torch {torch.__version__} lacks the interfaces that lossjump compiles with"
    except RuntimeError:
        return "No C++ compiler was found"
    command = [compiler, "-std=c++20", "-fsyntax-only", "-x", "c++", "-"]
    if subprocess.run(command, input=b"#include <concepts>", capture_output=True).returncode:
        return f"The compiler {compiler} lacks C++20 (name a newer one in CXX)"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "The C++ compiler lacks Python's headers (python3-dev on Debian)"
    return None


def get_compilation_status() -> bool | Literal["partly"]:
    """Return whether this process's compilations succeeded: all (True), some ("partly") or none."""
    return "partly" if len(_COMPILATION_OUTCOMES) > 1 else True in _COMPILATION_OUTCOMES


def compile_function(
    function: Callable[..., Any], closure_key: str, *examples: Tensor
) -> Callable[..., Any]:
    """Return `function` compiled, or unchanged if compilation fails.

    The result skips torch.compile's guards and, on the CPU, its runtime wrappers. With two calls
    per layer, those would dominate the step of a narrow network.

    Args:
        function: A function of contiguous tensors.
        closure_key: A cache key for the values that `function` closes over.
        *examples: Example arguments. The size of dimension 0 may differ in later calls, and so may
            that of dimension 2 if there is one.
    """
    run_compiler = partial(_load_compiled_function, function, closure_key, examples)
    return _try_compilation(function.__name__, run_compiler) or function


def compile_graph(trace: Callable[..., Any], *examples: Tensor) -> Callable[..., Tensor] | None:
    """Return the FX graph `trace(*examples)` compiled, or None if compilation fails.

    The graph returns a tuple of one tensor, and the compiled function returns that tensor.
    """
    return _try_compilation("the whole step", partial(_load_compiled_graph, trace, examples))


def _try_compilation(
    name: str, run_compiler: Callable[[], Callable[..., Any]]
) -> Callable[..., Any] | None:
    """Return `run_compiler()`, or None with a warning about `name` if it fails."""
    if not is_compiler_available():
        return None
    try:
        function = run_compiler()
    except Exception as error:
        _COMPILATION_OUTCOMES.add(False)
        # torch calls these interfaces experimental, and users may have any release of it.
        logger.warning(
            "torch %s failed to compile %s (%s), so that runs uncompiled and slower.",
            torch.__version__,
            name,
            f"{type(error).__name__}: {error}".splitlines()[0],
        )
        return None
    _COMPILATION_OUTCOMES.add(True)
    return function


def _load_compiled_graph(
    trace: Callable[..., Any], examples: tuple[Tensor, ...]
) -> Callable[..., Tensor]:
    """Load the graph `trace(*examples)` from the cache, compiling it on a miss."""
    from torch._inductor import CompiledArtifact, standalone_compile

    graph = trace(*examples)
    # Tensors that the function closes over become the compiled graph's first arguments.
    buffers = [tensor for _, tensor in graph.named_buffers(remove_duplicate=False)]
    constants = [(tensor.shape, tensor.stride(), tensor.numpy().tobytes()) for tensor in buffers]
    graph_key = repr((graph.code, constants, [example.shape for example in examples]))
    with _lock_cache_entry("step", graph_key, examples[0]) as (path, temporary_path):
        if temporary_path:
            logger.info("Compiling the whole step, once for this loss, network and machine.")
            artifact = standalone_compile(graph, [*examples], dynamic_shapes="from_example_inputs")
            artifact.save(path=str(temporary_path))
            temporary_path.replace(path)
        compiled_graph = CompiledArtifact.load(path=str(path))
    return lambda *arguments: compiled_graph(*buffers, *arguments)[0]


def _load_compiled_function(
    function: Callable[..., Any], closure_key: str, examples: tuple[Tensor, ...]
) -> Callable[..., Any]:
    """Load `function` from the cache, compiling it for `examples` on a miss."""
    with _lock_cache_entry(function.__name__, closure_key, examples[0]) as (path, temporary_path):
        if temporary_path:
            logger.info("Compiling, once for this kind of equation and this machine.")
            # After tracing this code with other coefficients, torch would make them symbolic.
            torch._dynamo.reset()
            for example in examples:
                torch._dynamo.mark_dynamic(example, [0, 2][: example.dim() - 1])
            options: Any = {"guard_filter_fn": lambda guards: [False] * len(guards)}
            with torch._dynamo.config.patch(enable_aot_compile=True):  # off in torch 2.11
                compiled: Any = torch.compile(function, fullgraph=True, options=options)
                compiled.aot_compile((examples, {})).save_compiled_function(str(temporary_path))
            temporary_path.replace(path)
        with path.open("rb") as file:
            compiled_function: Any = torch.compiler.load_compiled_function(
                file, f_globals=function.__globals__
            )
        compiled_function.disable_guard_check()
        compiled_function(*examples)
    if examples[0].is_cpu:
        return unwrap_compiled_function(compiled_function, examples)
    return compiled_function


@contextmanager
def _lock_cache_entry(
    name: str, content_key: str, example: Tensor
) -> Iterator[tuple[Path, Path | None]]:
    """Yield the entry's path and, if it does not exist, a temporary path to rename to it.

    The lock serializes jobs that need the same entry, so only the first one compiles it.
    """
    from torch._inductor import config

    path = _get_cache_directory() / f"lossjump-{_compute_cache_key(name, content_key, example)}.bin"
    # On a GPU, autotuned kernels would round differently from job to job.
    options = _INDUCTOR_OPTIONS | {"deterministic": example.is_cuda}
    with FileLock(path.with_suffix(".lock"), fallback_to_soft=False), config.patch(options):
        yield path, None if path.exists() else path.with_suffix(".partial")


@cache
def _get_cache_directory() -> Path:
    """Return this CPU model's subdirectory of torch's cache, and make torch use it too."""
    from torch._inductor.runtime.runtime_utils import cache_dir

    # Kernels depend on the CPU's feature flags, so those partition a shared cache.
    features = read_cpuinfo_line("flags", "Features") or platform.machine()
    directory = Path(cache_dir(), hashlib.sha256(features.encode()).hexdigest()[:12])
    directory.mkdir(exist_ok=True)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(directory)
    return directory


def _compute_cache_key(name: str, content_key: str, example: Tensor) -> str:
    """Return a hash of the arguments, the hardware, the versions and the kernels' source."""
    models_directory = Path(__file__).parents[1]
    sources = [Path(__file__), models_directory / "taylor.py", models_directory / "activations.py"]
    # CUDA kernels have the device index compiled in.
    gpu = example.is_cuda and (torch.cuda.get_device_name(example.device), example.device.index)
    hardware = gpu or torch.get_num_threads()
    versions = torch.__version__, platform.python_version()
    source_bytes = [source.read_bytes() for source in sources]
    key_parts = name, content_key, example.dtype, hardware, versions, source_bytes
    return hashlib.sha256(repr(key_parts).encode()).hexdigest()[:20]
