"""`lossjump solve`, `study` and `run` as subprocesses: output, interruptions and errors."""

import errno
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

import lossjump
from lossjump import cli
from lossjump.workflow.session import INTERRUPT_MESSAGE
from samples import tiny

pytestmark = pytest.mark.end_to_end

COMMAND = [sys.executable, "-P", "-c", "from lossjump.cli import main; main()"]
SMOKE_OPTIONS = ["--cores", "1", "--config", "scale=smoke"]
ROD_PROBLEM = """
domain: {x: [0, 1]}
equations: u_xx = 2
conditions: {x = 0: u = 0, x = 1: u = 1}
solution: x^2
"""


def run_command(directory, *arguments):
    options = {"capture_output": True, "text": True, "timeout": 200}
    return subprocess.run([*COMMAND, *arguments], cwd=directory, env=tiny.ENVIRONMENT, **options)


def wait_for_training(process, log):
    deadline = time.monotonic() + 100
    while True:
        with suppress(FileNotFoundError):  # each attempt starts a new log
            if "Training for" in log.read_text():
                return
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def start_training(directory, arguments, log):
    """Start the command in its own process group, and yield it once `log` shows training."""
    log.unlink(missing_ok=True)
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    # A shell's background job ignores Ctrl-C, and its children inherit that.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        [*COMMAND, *arguments], cwd=directory, env=tiny.ENVIRONMENT, **options
    ) as process:
        try:
            wait_for_training(process, log)
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_solve_resumes_after_interrupt_and_kill_and_rejects_concurrent_run(tmp_path):
    name = "a: [rod]"
    (tmp_path / f"{name}.yaml").write_text(
        ROD_PROBLEM + "pretrain: {optimizer: adam, epochs: 3000}"
    )
    (tmp_path / "yaml.py").write_text("raise SystemExit('a file of the user was imported')")
    arguments = ["solve", f"{name}.yaml", *SMOKE_OPTIONS]
    log = tmp_path / f"results/smoke/logs/study_{name}/seed0/pretrain.log"

    with start_training(tmp_path, arguments, log) as first:
        os.killpg(first.pid, signal.SIGINT)
        assert (first.stderr.read(), first.wait()) == (INTERRUPT_MESSAGE + "\n", 130)
    with start_training(tmp_path, arguments, log) as second:
        os.killpg(second.pid, signal.SIGSTOP)
        concurrent = run_command(tmp_path, *arguments)
        assert concurrent.returncode == 1 and concurrent.stderr.startswith("Error: Another command")
    assert list(tmp_path.glob(".snakemake/locks/*"))

    completed = run_command(tmp_path, *arguments)
    assert completed.returncode == 0, completed.stderr
    assert "Resuming after" in log.read_text()
    assert re.findall(r"(\w+): Done after", completed.stderr) == ["pretrain", "guarded"]
    assert all(line.startswith("seed0/") for line in completed.stderr.splitlines())
    directory = f"results/smoke/solutions/{name}"
    assert completed.stdout.splitlines()[-1] == f"Report: {directory}/report.html"
    verdict = json.loads((tmp_path / directory / "verdict.json").read_text())
    assert verdict["checkpoint"] in completed.stdout
    assert lossjump.load(tmp_path / verdict["checkpoint"]).fields == ("u",)


def find_training_process(command, log):
    """Return the descendant of the process `command` that has `log` open."""
    (training_process,) = (
        process
        for process in psutil.Process(command.pid).children(recursive=True)
        if str(log) in (file.path for file in process.open_files())
    )
    return training_process


def test_killed_branch_is_retried_then_omitted_from_report(tmp_path):
    removed_branches = "sham: null, joint: null, scratch_gn: null"
    (tmp_path / "rod.yaml").write_text(
        ROD_PROBLEM + f"branches: {{plain: {{epochs: 1e6}}, {removed_branches}}}"
    )
    arguments = [
        "run",
        "study",
        "--retries",
        "1",
        *SMOKE_OPTIONS,
        "problem=rod.yaml",
        "compile=false",
    ]
    log = tmp_path / "results/smoke/logs/study_rod/seed0/plain.log"
    with start_training(tmp_path, arguments, log) as study:
        log.rename(first_log := log.with_name("first.log"))
        find_training_process(study, first_log).kill()
        wait_for_training(study, log)
        find_training_process(study, log).send_signal(signal.SIGSEGV)
        output = study.stderr.read()
        assert study.wait() == 0, output
    assert "Error: its process was ended by signal 9" in output and "lack of memory" in output
    verdict = json.loads((tmp_path / "results/smoke/studies/rod/verdict.json").read_text())
    assert list(verdict["failed"]) == ["plain"] and "signal 11" in verdict["failed"]["plain"]
    assert verdict["checkpoint"].endswith("guarded")


@pytest.mark.parametrize(
    ("name", "signal_number", "cause"),
    [("pretrain", signal.SIGKILL, "lack of memory"), ("guarded", signal.SIGTERM, "and saved")],
)
def test_killed_pretraining_or_terminated_branch_writes_no_report(
    tmp_path, name, signal_number, cause
):
    long_stage = "{optimizer: adam, epochs: 1e6, patience: 1e6}"
    setting = (
        f"pretrain: {long_stage}" if name == "pretrain" else f"branches: {{guarded: {long_stage}}}"
    )
    (tmp_path / "rod.yaml").write_text(ROD_PROBLEM + setting)
    log = tmp_path / f"results/smoke/logs/study_rod/seed0/{name}.log"
    with start_training(
        tmp_path, ["solve", "rod.yaml", *SMOKE_OPTIONS, "compile=false"], log
    ) as solve:
        find_training_process(solve, log).send_signal(signal_number)
        assert cause in solve.stderr.read() and solve.wait() == 1
    assert not list(tmp_path.rglob("report.html"))


def test_command_and_api_give_identical_weights_and_verdict(tmp_path):
    settings = "samples: {rows: 100, noise: 0.01}\nbranches: {guarded: {epochs: 12}}\n"
    settings += "network: {depth: 2, width: 8}\npretrain: {epochs: 10}"
    (tmp_path / "rod.yaml").write_text(ROD_PROBLEM + settings)
    completed = run_command(
        tmp_path, "solve", "rod.yaml", "--cores", "1", "--config", "seeds=[3]", "device=cpu"
    )
    assert completed.returncode == 0, completed.stderr
    verdict = json.loads((tmp_path / "results/quick/solutions/rod/verdict.json").read_text())
    result = lossjump.solve(lossjump.Problem.load(tmp_path / "rod.yaml"), seed=3, device="cpu")
    assert result.model.weights.equal(lossjump.load(tmp_path / verdict["checkpoint"]).weights)
    # The last digit of the ill-conditioning estimate varies between processes.
    field = verdict["fields"]["u"]
    field["estimated_error"] = pytest.approx(field["estimated_error"], rel=1e-9, abs=0)
    assert result.verdict == {key: verdict[key] for key in result.verdict}


def test_default_target_with_problem_is_study(tmp_path):
    (tmp_path / "rod.yaml").write_text(ROD_PROBLEM)
    output = run_command(tmp_path, "run", "--dry-run", *SMOKE_OPTIONS, "problem=rod.yaml").stdout
    assert "study_report" in output and "figure" not in output
    assert not (tmp_path / "results").exists()


def test_full_disk_is_reported_before_workflow_starts(tmp_path, monkeypatch):
    def raise_disk_full(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "TemporaryFile", raise_disk_full)
    for arguments in (["solve", "rod.yaml"], ["run", "all_figures"]):
        monkeypatch.setattr(sys, "argv", ["lossjump", *arguments])
        with pytest.raises(SystemExit, match=r"cannot be written \(No space left on device\)"):
            cli.main()
