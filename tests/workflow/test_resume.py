"""A stopped job resumes bit for bit, and never from a damaged or mismatched state."""

import errno
import logging
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from kill_and_resume import kill_and_resume, read_saved_epoch_count
from lossjump.core.drivers.loop import OPTIMIZERS, TrainingLoop
from lossjump.core.drivers.monitor import MetricsMonitor
from lossjump.core.termination import TerminationReason
from lossjump.errors import InputError, LossjumpError
from lossjump.io import checkpoints
from lossjump.paper.analysis.jumps import build_jump_table
from lossjump.workflow.jobs.job import run_job
from lossjump.workflow.jobs.tasks import build_task
from lossjump.workflow.store.entry import StoreEntry
from lossjump.workflow.store.results import StoredRun
from samples import tiny


@pytest.fixture(autouse=True)
def _capture_logs(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lossjump"), "propagate", True)
    caplog.set_level(logging.INFO, "lossjump")


def get_entry(job):
    return StoreEntry(job.store, job.key)


def run_and_record_epochs(job, sigterm_epoch=None):
    """Run `job` and return the epochs that it trained. It gets SIGTERM after `sigterm_epoch`."""
    epochs, original_iter = [], TrainingLoop.__iter__

    def record_epochs(training):
        for epoch in original_iter(training):
            epochs.append(epoch)
            if epoch == sigterm_epoch:
                signal.raise_signal(signal.SIGTERM)
            yield epoch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingLoop, "__iter__", record_epochs)
        if sigterm_epoch is None:
            run_job(job, tiny.CPU_MACHINE)
        else:
            with pytest.raises(SystemExit, match=f"^{128 + signal.SIGTERM}$"):
                run_job(job, tiny.CPU_MACHINE)
    return epochs


def stop_after(job, epochs):
    """Send `job` SIGTERM after `epochs`, and again while it writes its state."""
    fsync, resumed_epoch = os.fsync, read_saved_epoch_count(get_entry(job))

    def raise_sigterm_in_fsync(descriptor):
        signal.raise_signal(signal.SIGTERM)
        fsync(descriptor)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", raise_sigterm_in_fsync)
        assert run_and_record_epochs(job, epochs) == list(range(resumed_epoch + 1, epochs + 1))
    assert read_saved_epoch_count(get_entry(job)) == epochs


def finish_and_compare(job, root, resumed_epoch=0):
    """Finish `job`, which must train only the epochs after `resumed_epoch`.

    Its results must equal those of the same run from an empty store.
    """
    with tempfile.TemporaryDirectory(dir=root) as directory:
        uninterrupted = tiny.make_job(job.run, Path(directory), "run", job.parent_directory)
        assert run_and_record_epochs(job) == run_and_record_epochs(uninterrupted)[resumed_epoch:]
        assert tiny.find_differing_files(job.output_directory, uninterrupted.output_directory) == []


@pytest.mark.end_to_end
def test_job_resumes_exactly_after_sigkill_at_random_times(tmp_path):
    kill_and_resume(tmp_path, kill_count=2, compiled=False)


def test_find_differing_files_detects_small_difference(tmp_path):
    jobs = [
        tiny.make_branch_job(tmp_path / str(rate), learning_rate=rate) for rate in (1e-3, 1.001e-3)
    ]
    for job in jobs:
        run_job(job, tiny.CPU_MACHINE)
    differing_files = tiny.find_differing_files(*(job.output_directory for job in jobs))
    assert differing_files == ["checkpoint.pt", "history.csv", "predictions.npz"]


STAGES = {
    "annealed adam": {"weights": {"data": 10}, "anneal": 0.01, "warmup": 6},
    "adam without restart": {
        "restart": False,
        "sampling": "fixed",
        "decay": {"factor": 0.5, "every": 3},
    },
    "grid": {"sampling": "grid"},
    "lbfgs": {"optimizer": "lbfgs", "sampling": "fixed", "epochs": 7},
    "guarded": {"optimizer": "guarded"},
}


@pytest.mark.parametrize("stage", STAGES.values(), ids=STAGES)
def test_job_resumes_exactly_after_sigterm(tmp_path, caplog, stage):
    job = tiny.make_branch_job(tmp_path, **stage)
    stop_after(job, 2)
    stop_after(job, 5)
    finish_and_compare(job, tmp_path, resumed_epoch=5)
    assert "Resuming after 2 epochs" in caplog.text
    assert "Resuming after 5 epochs" in caplog.text
    assert get_entry(job).state_path.exists() == job.run.stage.is_least_squares


def test_longer_gauss_newton_run_resumes_from_shorter_run(tmp_path, caplog):
    run_job(tiny.make_branch_job(tmp_path, optimizer="guarded", epochs=3), tiny.CPU_MACHINE)
    longer = tiny.make_branch_job(tmp_path, optimizer="guarded", epochs=6)
    finish_and_compare(longer, tmp_path, resumed_epoch=3)
    assert caplog.text.count("Resuming after 3 epochs") == 1


def test_longer_run_adds_no_steps_to_converged_run(tmp_path, caplog, monkeypatch):
    def create_converging_optimizer(*arguments, create_optimizer=OPTIMIZERS["guarded"]):
        optimizer = create_optimizer(*arguments)
        optimizer.step = lambda epoch, step=optimizer.step: (
            TerminationReason.CONVERGED if epoch == 2 else step(epoch)
        )
        return optimizer

    monkeypatch.setitem(OPTIMIZERS, "guarded", create_converging_optimizer)
    run_job(tiny.make_branch_job(tmp_path, optimizer="guarded", epochs=4), tiny.CPU_MACHINE)
    longer = tiny.make_branch_job(tmp_path, optimizer="guarded", epochs=9)
    caplog.clear()
    finish_and_compare(longer, tmp_path, resumed_epoch=2)
    assert caplog.text.count("Training for") == 1  # by the run from an empty store
    assert StoredRun(longer.output_directory).settings["stopped_because"] == "it had converged"


def test_branch_on_other_problem_starts_from_parent_prediction(tmp_path):
    run = tiny.make_pretraining_job(tmp_path).run
    network = run.network.model_copy(update={"units": "scaled"})
    parent = tiny.make_job(run.model_copy(update={"network": network}), tmp_path, "pretrain")
    # Its values are 100 times larger, so it would choose other units for itself.
    spec = run.problem.spec.model_copy(update={"solution": "100*exp(-pi^2*t)*sin(pi*x)"})
    other_problem = run.problem.model_copy(update={"spec": spec})
    run = parent.run.model_copy(update={"problem": other_problem, "parent": parent.run})
    branch = tiny.make_job(run, tmp_path, "branch", parent.output_directory)
    for job in (parent, branch):
        run_job(job, tiny.CPU_MACHINE)
    before, after = (StoredRun(job.output_directory).predictions for job in (parent, branch))
    assert np.array_equal(after.values[0], before.values[-1])


def test_job_stopped_after_last_epoch_only_writes_results(tmp_path):
    job = tiny.make_pretraining_job(tmp_path)
    stop_after(job, 10)
    finish_and_compare(job, tmp_path, resumed_epoch=10)


def test_state_of_other_run_is_quarantined(tmp_path, caplog):
    job, other_job = (
        tiny.make_pretraining_job(tmp_path),
        tiny.make_pretraining_job(tmp_path, learning_rate=0.1),
    )
    stop_after(other_job, 4)
    shutil.copytree(get_entry(other_job).directory, get_entry(job).directory)
    finish_and_compare(job, tmp_path)
    assert f"{get_entry(job).state_path}: written with other settings" in caplog.text
    assert len(list(get_entry(job).directory.glob("state.pt.set-aside-*"))) == 1


def test_checkpoint_of_other_parent_is_rejected(tmp_path):
    job = tiny.make_branch_job(tmp_path)
    run_job(tiny.make_pretraining_job(tmp_path, learning_rate=0.1), tiny.CPU_MACHINE)
    with pytest.raises(InputError, match=r"pretrain/checkpoint\.pt: written with other settings"):
        run_job(job, tiny.CPU_MACHINE)


def test_truncated_state_is_quarantined(tmp_path, caplog):
    job = tiny.make_pretraining_job(tmp_path)
    stop_after(job, 4)
    os.truncate(get_entry(job).state_path, 1000)
    finish_and_compare(job, tmp_path)
    assert f"{get_entry(job).state_path}: truncated" in caplog.text
    (quarantined_path,) = get_entry(job).directory.glob("state.pt.set-aside-*")
    assert quarantined_path.stat().st_size == 1000


@pytest.mark.parametrize("name", ["history.csv", "checkpoint.pt", "settings.yaml"])
def test_damaged_result_is_quarantined_and_retrained(tmp_path, caplog, name):
    job = tiny.make_pretraining_job(tmp_path)
    run_job(job, tiny.CPU_MACHINE)
    damaged = get_entry(job).directory / name
    os.truncate(damaged, damaged.stat().st_size // 2)
    finish_and_compare(job, tmp_path)
    assert f"{damaged}: " in caplog.text
    assert "set aside as settings.yaml.set-aside-" in caplog.text


def test_settings_truncated_in_file_list_are_quarantined(tmp_path, caplog):
    job = tiny.make_pretraining_job(tmp_path)
    run_job(job, tiny.CPU_MACHINE)
    path = get_entry(job).directory / "settings.yaml"
    for first_removed_line in ("  checkpoint.pt:", "  history.csv:"):
        caplog.clear()
        path.write_text(path.read_text().partition(first_removed_line)[0])
        shutil.rmtree(job.output_directory)
        finish_and_compare(job, tmp_path)
        assert "set aside" in caplog.text


@pytest.mark.end_to_end
def test_concurrent_jobs_with_same_key_train_once(tmp_path):
    run = tiny.make_pretraining_job(tmp_path).run
    jobs = [tiny.make_job(run, tmp_path, name) for name in ("one", "two")]
    logs = [tmp_path / f"{job.output_directory.name}.log" for job in jobs]
    with get_entry(jobs[0]).acquire_lock():
        processes = [
            subprocess.Popen(
                tiny.build_train_command(job, tiny.CPU_MACHINE, log), env=tiny.ENVIRONMENT
            )
            for job, log in zip(jobs, logs, strict=True)
        ]
        while not all(log.exists() and "waiting" in log.read_text() for log in logs):
            assert all(process.poll() is None for process in processes)
            time.sleep(0.05)
    assert [process.wait() for process in processes] == [0, 0]
    log_text = "".join(log.read_text() for log in logs)
    assert (log_text.count("Training for"), log_text.count("Found in the store")) == (1, 1)
    assert tiny.find_differing_files(jobs[0].output_directory, jobs[1].output_directory) == []


def test_full_disk_preserves_last_state(tmp_path):
    job = tiny.make_pretraining_job(tmp_path)
    stop_after(job, 4)
    state_path = get_entry(job).state_path
    original_bytes = state_path.read_bytes()

    def raise_disk_full(descriptor):
        os.ftruncate(descriptor, 100)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(LossjumpError) as error:
        patch.setattr(os, "fsync", raise_disk_full)
        run_job(job, tiny.CPU_MACHINE.model_copy(update={"save_seconds": 0}))
    assert str(error.value).startswith(f"{state_path}: cannot be written (No space left on device)")
    assert state_path.read_bytes() == original_bytes
    assert not list(job.store.rglob("*.partial"))
    finish_and_compare(job, tmp_path, resumed_epoch=4)


@pytest.mark.parametrize("blocked", ["store", "heat"])
def test_directory_creation_error_names_path(tmp_path, blocked):
    # root ignores permissions, so the directory's path is blocked with a regular file.
    (tmp_path / blocked).touch()
    with pytest.raises(LossjumpError, match=f"{tmp_path / blocked}/.*: cannot be written"):
        run_job(tiny.make_pretraining_job(tmp_path), tiny.CPU_MACHINE)


def test_truncated_state_in_read_only_directory_raises_write_error(tmp_path, monkeypatch):
    job = tiny.make_pretraining_job(tmp_path)
    stop_after(job, 4)
    os.truncate(get_entry(job).state_path, 1000)

    def raise_read_only(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(Path, "rename", raise_read_only)
    with pytest.raises(LossjumpError, match=r"state\.pt: cannot be written \(Read-only"):
        run_job(job, tiny.CPU_MACHINE)


def test_diverging_branch_keeps_last_finite_state(tmp_path):
    job = tiny.make_branch_job(tmp_path, optimizer="sgd", learning_rate=3, epochs=200)
    run_job(job, tiny.CPU_MACHINE)
    result = StoredRun(job.output_directory)
    last_row = result.history.iloc[-1]
    assert 10 < last_row["epoch"] < 210
    assert np.isfinite(result.history.to_numpy()).all()
    checkpoint = checkpoints.read_archive(job.output_directory / "checkpoint.pt", "checkpoint")
    assert checkpoint["epoch"] == last_row["epoch"] == result.predictions.epochs[-1]
    metrics, _ = MetricsMonitor(build_task(job.run, "cpu", False)).compute_metrics(
        checkpoint["weights"]
    )
    assert metrics["error"] == last_row["error"]
    assert build_jump_table([result])["status"].tolist() == ["diverged"]


def test_diverging_pretraining_raises_error(tmp_path):
    job = tiny.make_pretraining_job(tmp_path, optimizer="sgd", learning_rate=100, epochs=200)
    with pytest.raises(LossjumpError, match=r"diverged by epoch \d+\. Lower pretrain"):
        run_job(job, tiny.CPU_MACHINE)
    assert not get_entry(job).is_finished()
    assert not job.output_directory.exists()
