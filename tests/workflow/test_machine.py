"""Device selection, GPU slots, and the resources that a job requests."""

import errno
import fcntl
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from lossjump.core.models.kernels import compiler
from lossjump.core.models.kernels.fusion import compile_fused
from lossjump.core.models.taylor import build_taylor_rule
from lossjump.core.settings import NetworkSettings, Stage
from lossjump.errors import LossjumpError
from lossjump.workflow import resources
from lossjump.workflow.jobs.job import run_job
from lossjump.workflow.jobs.machine import acquire_gpu_slot, prepare_device
from lossjump.workflow.run import MachineSettings
from lossjump.workflow.store.results import StoredRun
from samples import tiny

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


@pytest.fixture(autouse=True)
def _unset_slurm_variables(monkeypatch):
    for name in ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS"):
        monkeypatch.delenv(name, raising=False)


@without_gpu
@pytest.mark.parametrize(
    ("device", "variables"),
    [
        ("cuda", {}),
        ("auto", {"SLURM_JOB_GPUS": "0"}),
        ("auto", {"SLURM_STEP_GPUS": "0"}),
    ],
)
def test_prepare_device_fails_without_required_or_allocated_gpu(monkeypatch, device, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with (
        pytest.raises(LossjumpError, match="needs a GPU"),
        prepare_device(MachineSettings(device=device)),
    ):
        pass


@without_gpu
def test_prepare_device_auto_falls_back_to_cpu():
    with prepare_device(MachineSettings(device="auto")) as device:
        assert device == "cpu"


def test_prepare_device_reports_why_gpu_is_unusable(monkeypatch, caplog):
    def raise_cuda_error(index):
        raise RuntimeError("CUDA error: no kernel image is available\nFor debugging...")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", raise_cuda_error)
    with prepare_device(MachineSettings(device="auto")) as device:
        assert device == "cpu" and "no kernel image is available)" in caplog.text
    with (
        pytest.raises(LossjumpError, match="no kernel image"),
        prepare_device(MachineSettings(device="cuda")),
    ):
        pass


def test_kernel_digest_depends_on_gpu_index(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "one model")
    examples = (
        SimpleNamespace(is_cuda=True, dtype=torch.float32, device=torch.device("cuda", index))
        for index in (0, 1)
    )
    assert len({compiler._compute_cache_key("f", "", example) for example in examples}) == 2


def test_compile_fused_accepts_closure_over_tensors():
    if not compiler.is_compiler_available():
        pytest.skip("needs a C++ compiler")
    scale, shift, x = torch.arange(4.0), torch.ones(4), torch.full([4], 3.0)
    graph = compile_fused(lambda x: scale * x + shift * scale, x)
    torch.testing.assert_close(graph(x), scale * x + shift * scale)


def test_compiler_without_cpp20_is_reported(monkeypatch):
    monkeypatch.setattr("torch._inductor.cpp_builder.get_cpp_compiler", lambda: "false")
    assert "lacks C++20" in compiler._find_missing_requirement()


def test_failed_compilation_is_recorded_as_uncompiled(tmp_path, monkeypatch):
    def raise_error(*arguments):
        raise RuntimeError("no such interface")

    monkeypatch.setattr(compiler, "_COMPILATION_OUTCOMES", set())
    monkeypatch.setattr(compiler, "_find_missing_requirement", lambda: None)
    monkeypatch.setattr(compiler, "_lock_cache_entry", raise_error)
    job = tiny.make_pretraining_job(tmp_path)
    try:
        build_taylor_rule.cache_clear()
        run_job(job, MachineSettings(device="cpu", compile=True))
    finally:
        build_taylor_rule.cache_clear()
        compiler.is_compiler_available.cache_clear()
    assert {False} == compiler._COMPILATION_OUTCOMES
    assert StoredRun(job.output_directory).settings["machine"]["compiled"] is False


def test_missing_flock_is_reported_and_leaves_entry_unlocked(tmp_path, monkeypatch):
    def raise_not_implemented(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    job = tiny.make_pretraining_job(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(LossjumpError, match="has flock"):
        patch.setattr(fcntl, "flock", raise_not_implemented)
        run_job(job, tiny.CPU_MACHINE)
    run_job(job, tiny.CPU_MACHINE)


@without_gpu
def test_gpu_profile_fails_without_gpu(tmp_path):
    target = "results/smoke/runs/heat/seed0/pretrain/history.csv"
    command = [sys.executable, "-m", "snakemake", target, "--snakefile", tiny.ROOT / "Snakefile"]
    command += ["--profile", tiny.ROOT / "profiles/gpu", "--config", "scale=smoke"]
    completed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert completed.returncode == 1
    assert "This job needs a GPU" in completed.stderr
    assert not (tmp_path / target).exists()


def test_gpu_slots_distribute_jobs_and_block_when_full(tmp_path):
    def acquire_slot():
        with acquire_gpu_slot(2, 2, tmp_path) as index:
            return index

    with ThreadPoolExecutor() as pool, ExitStack() as first_jobs, ExitStack() as last_job:
        gpu_indices = [
            stack.enter_context(acquire_gpu_slot(2, 2, tmp_path))
            for stack in [first_jobs] * 3 + [last_job]
        ]
        assert gpu_indices == [0, 1, 0, 1]
        fifth_job = pool.submit(acquire_slot)
        with pytest.raises(TimeoutError):
            fifth_job.result(timeout=0.5)
        last_job.close()
        assert fifth_job.result(timeout=10) == 1


@pytest.fixture
def run(tmp_path):
    stage = Stage(loss="model", epochs=50_000, points={"residual": 8192})
    return tiny.make_pretraining_job(tmp_path).run.model_copy(
        update={"network": NetworkSettings(), "stage": stage}
    )


def estimate_resources(run, attempt=1, gpu=False, limit=10**9):
    return resources.estimate_memory_mb(run, attempt), resources.estimate_runtime_minutes(
        run, gpu, attempt, limit
    )


@pytest.mark.parametrize(
    "larger",
    [
        {"network": NetworkSettings(width=320)},
        {"stage": Stage(loss="model", epochs=50_000, points={"residual": 100_000})},
        {"stage": Stage(loss="model", epochs=600, optimizer="guarded", points={"residual": 8192})},
    ],
    ids=["wider", "more points", "gauss-newton"],
)
def test_resource_estimates_grow_with_run_size(run, larger):
    for before, after in zip(
        estimate_resources(run), estimate_resources(run.model_copy(update=larger)), strict=True
    ):
        assert before < after


def test_exported_limits_determine_threads_and_attempts_on_node(run, monkeypatch):
    wide_run = run.model_copy(update={"network": NetworkSettings(width=320)})
    monkeypatch.setattr(os, "environ", {})
    for cores, login_cpu_count, expected in ((1, 16, 1), (16, 2, 1), (8, 16, 2), (32, 32, 4)):
        monkeypatch.setattr(resources, "count_usable_cpus", lambda count=login_cpu_count: count)
        resources.export_limits(cores, retries=3)
        monkeypatch.setattr(resources, "count_usable_cpus", lambda: 64)
        assert resources.choose_thread_count(wide_run) == expected
    assert [resources.is_last_attempt(attempt) for attempt in (1, 3, 4)] == [False, False, True]


def test_wide_network_of_user_problem_gets_all_of_two_cores(run, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(resources, "count_usable_cpus", lambda: 2)
    user_run = run.model_copy(update={"network": NetworkSettings(width=320), "grid": None})
    assert resources.choose_thread_count(user_run) == 2


def test_priority_orders_pretrainings_then_branches_by_length(run, tmp_path):
    pretraining = tiny.make_pretraining_job(tmp_path).run
    long_branch = run.model_copy(update={"parent": pretraining})
    short_branch = long_branch.model_copy(update={"stage": Stage(loss="model", epochs=100)})
    priorities = [resources.compute_priority(r) for r in (pretraining, long_branch, short_branch)]
    assert priorities[0] > priorities[1] > priorities[2] > 0


def test_resource_estimates_grow_with_attempt_up_to_limit(run):
    megabytes, minutes = estimate_resources(run)
    assert estimate_resources(run, attempt=3) == (3 * megabytes, 4 * minutes)
    assert estimate_resources(run, attempt=3, limit=minutes + 1)[1] == minutes + 1
    assert estimate_resources(run, gpu=True)[1] < minutes
