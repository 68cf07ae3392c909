"""The driver of `make check-gpu`, with parts that need no GPU."""

import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
from filelock import FileLock

from helpers import ROOT

SCRIPT_PATH = ROOT / "benchmarks/check_gpu.py"
check_gpu = SimpleNamespace(**runpy.run_path(str(SCRIPT_PATH)))


def make_part(name, program, timeout_seconds=60):
    return check_gpu.Part(name, ["-c", program], timeout_seconds)


@pytest.mark.parametrize(("status", "outcome"), [(0, "passed"), (3, "FAILED (exit status 3)")])
def test_check_runs_every_part_into_one_log(tmp_path, status, outcome):
    log_path = tmp_path / "new" / "check.log"
    parts = [
        make_part("first", f"import sys; print(6 * 7, file=sys.stderr); sys.exit({status})"),
        make_part("second", "import lossjump; print(lossjump.__file__)"),
    ]
    assert check_gpu.run_parts(parts, log_path) == (status == 0)
    output, summary = log_path.read_text().split("=== summary")
    assert output.index("\n42\n") < output.index("=== second") < output.index(f"{ROOT}/src")
    assert f"first: {outcome}" in summary and "second: passed" in summary


def test_timeout_kills_child_processes_and_continues(tmp_path):
    lock_path, log_path = tmp_path / "lock", tmp_path / "check.log"
    program = (
        f"import fcntl, os, time; file = open({str(lock_path)!r}, 'w'); "
        "fcntl.flock(file, fcntl.LOCK_EX); os.write(1, b'pid %d\\n' % os.fork()); time.sleep(60)"
    )
    parts = [make_part("slow", program, timeout_seconds=3), make_part("next", "pass")]
    assert not check_gpu.run_parts(parts, log_path)
    log = log_path.read_text()
    assert "pid 0\n" in log and "slow: FAILED (timeout)" in log and "next: passed" in log
    with FileLock(lock_path, timeout=10):  # times out while the forked child is alive
        pass


def test_timeouts_sum_to_under_nine_minutes(tmp_path):
    assert sum(part.timeout_seconds for part in check_gpu.build_parts("quick", tmp_path)) < 9 * 60


def test_check_fails_without_gpu(tmp_path):
    log_path = tmp_path / "check.log"
    completed = subprocess.run(
        [sys.executable, SCRIPT_PATH, log_path],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert completed.returncode == 1 and str(log_path) in completed.stderr
    log = log_path.read_text()
    assert "\ntorch finds no GPU\n" in log and "=== tests" not in log
