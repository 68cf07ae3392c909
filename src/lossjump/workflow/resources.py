"""The threads, priority, run time and memory that a training job requests.

The estimates are rough and generous. A job that reaches its time limit resumes in its next attempt.
"""

import math
import os

from lossjump.workflow.run import Run

_GAUSS_NEWTON_BYTES = 4 * 10**9  # the solver refuses a step that needs more
_CORES_VARIABLE, _RETRIES_VARIABLE = "LOSSJUMP_CORES", "LOSSJUMP_RETRIES"

_MAX_ESTIMATED_DATA_ROWS = 100_000
_GAUSS_NEWTON_THREADS, _WIDE_NETWORK_THREADS = 8, 4
_WIDE_NETWORK_WIDTH = 128
_MIN_CONCURRENT_EXPERIMENT_JOBS = 4  # an experiment's job gets at most 1/4 of the cores

_FLOPS_PER_WEIGHT_AND_POINT = 6.0  # a forward and a backward pass
_LBFGS_EVALUATIONS_PER_EPOCH = 15
_GPU_FLOPS_PER_SECOND, _CPU_FLOPS_PER_SECOND = 2e12, 2e10
_EPOCH_OVERHEAD_SECONDS = 2e-3
_STARTUP_MINUTES = 10
_PRETRAINING_PRIORITY = 1e9  # over the seconds of any branch

_BASE_MEMORY_MB = 3000
_BYTES_PER_WEIGHT_OR_POINT = 200
_BYTES_PER_FILE_BYTE = 10
_BYTES_PER_PREDICTED_VALUE = 40
_EARLY_HISTORY_ROWS = 400  # logged after a switch, before `log_every` applies


def export_limits(cores: int, retries: int) -> None:
    """Export the workflow's `cores` and `retries` to the environment that the jobs inherit.

    On a compute node, a second Snakemake recomputes a job's threads with `--cores all --retries 0`.
    """
    os.environ.update(
        {_CORES_VARIABLE: str(min(cores, count_usable_cpus())), _RETRIES_VARIABLE: str(retries)}
    )


def is_last_attempt(attempt: int) -> bool:
    """Return whether a job gets no retry after `attempt`, which counts from 1."""
    return attempt > int(os.environ.get(_RETRIES_VARIABLE, 0))


def count_usable_cpus() -> int:
    """Return the number of CPUs in this process's affinity mask, or else in the machine."""
    get_affinity = getattr(os, "sched_getaffinity", None)
    return len(get_affinity(0)) if get_affinity else os.cpu_count() or 1


def _estimate_weight_count(run: Run) -> int:
    network = run.network
    feature_count = 2 * network.fourier_features.count if network.fourier_features else 0
    return (network.depth * network.width + feature_count) * network.width


def _estimate_point_count(run: Run) -> int:
    """Return the points per step of `run`, times the derivative channels that its loss needs."""
    stage = run.stage
    row_count = (
        math.prod(run.grid.values())
        if run.grid
        else min(stage.points.data, _MAX_ESTIMATED_DATA_ROWS)
    )
    if stage.loss == "data":
        return row_count
    channel_count = 2 + len(run.problem.spec.domain)
    return channel_count * (row_count if stage.sampling == "grid" else stage.points.residual)


def choose_thread_count(run: Run) -> int:
    """Return the number of threads for `run`, at most the workflow's cores.

    Jacobians and wide layers gain from several threads, and narrow layers do not. The paper's
    remedies are compared by their run time, so they get the same count whatever their optimizer.
    An experiment has many runs, and parallel jobs use cores more efficiently than threads do.
    """
    cores = int(os.environ.get(_CORES_VARIABLE, count_usable_cpus()))
    if run.stage.is_least_squares and not run.grid:
        return min(_GAUSS_NEWTON_THREADS, cores)
    if run.grid:
        cores = max(1, cores // _MIN_CONCURRENT_EXPERIMENT_JOBS)
    return min(_WIDE_NETWORK_THREADS, cores) if run.network.width >= _WIDE_NETWORK_WIDTH else 1


def compute_priority(run: Run) -> float:
    """Return the scheduling priority of `run`: pretrainings first, and longer runs first.

    The short jobs then come last, and fill the cores until the end.
    """
    is_pretraining = run.parent is None and run.stage.loss == "data"
    return _estimate_seconds(run, uses_gpu=False) + is_pretraining * _PRETRAINING_PRIORITY


def estimate_runtime_minutes(run: Run, uses_gpu: bool, attempt: int, max_minutes: int) -> int:
    """Return the time limit to request for `run`, on a GPU if `uses_gpu` is set.

    It doubles with each `attempt`, which counts from 1, up to `max_minutes`.
    """
    minutes = math.ceil(_STARTUP_MINUTES + _estimate_seconds(run, uses_gpu) / 60)
    return min(max_minutes, minutes * 2 ** (attempt - 1))


def _estimate_seconds(run: Run, uses_gpu: bool) -> float:
    stage = run.stage
    if stage.is_least_squares:
        row_count = stage.points.growth * _estimate_point_count(run)
        operations = (
            4
            * row_count
            * _estimate_weight_count(run)
            * min(row_count, _estimate_weight_count(run))
        )
    else:
        evaluations = 1 if stage.is_first_order else _LBFGS_EVALUATIONS_PER_EPOCH
        operations = (
            _FLOPS_PER_WEIGHT_AND_POINT
            * _estimate_weight_count(run)
            * _estimate_point_count(run)
            * evaluations
        )
    flops_per_second = _GPU_FLOPS_PER_SECOND if uses_gpu else _CPU_FLOPS_PER_SECOND
    return stage.epochs * (_EPOCH_OVERHEAD_SECONDS + operations / flops_per_second)


def estimate_memory_mb(run: Run, attempt: int) -> int:
    """Return the megabytes to request for `run`, in proportion to `attempt` (from 1)."""
    stage, files = run.stage, run.list_data_files()
    byte_count = _BYTES_PER_WEIGHT_OR_POINT * (
        _estimate_weight_count(run) + _estimate_point_count(run)
    )
    byte_count += _BYTES_PER_FILE_BYTE * sum(path.stat().st_size for path in files)
    if stage.is_least_squares:
        byte_count += _GAUSS_NEWTON_BYTES
    if stage.predictions == "all":
        history_rows = _EARLY_HISTORY_ROWS + stage.epochs // stage.log_every
        byte_count += _BYTES_PER_PREDICTED_VALUE * _estimate_point_count(run) * history_rows
    return math.ceil(_BASE_MEMORY_MB + byte_count / 1e6) * attempt
