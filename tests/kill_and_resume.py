"""Kill a training job with SIGKILL at random moments, and compare it with an uninterrupted one."""

import argparse
import random
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from lossjump.io import checkpoints
from lossjump.workflow.run import MachineSettings
from lossjump.workflow.store.entry import StoreEntry
from lossjump.workflow.store.results import StoredRun
from samples import tiny

# Each kill follows the save of a random epoch by a random delay, so it can hit a step or a save.
WINDOW_SECONDS = 0.02
EPOCHS_PER_KILL, SPARE_EPOCHS = 100, 500


def read_saved_epoch_count(entry):
    """Return the number of epochs in the state of the store `entry`, or 0 if it has none."""
    if not entry.state_path.exists():
        return 0
    return checkpoints.read_archive(entry.state_path, "state", entry.key)["state"]["done"]


def parse_resumed_epoch(log):
    """Return the epoch from which the job with the log file `log` resumed, or 0."""
    match = re.search(r"Resuming after ([\d,]+) epochs", log.read_text())
    return int(match[1].replace(",", "")) if match else 0


def start_job(job, machine, log):
    command = tiny.build_train_command(job, machine, log)
    return subprocess.Popen(command, env=tiny.ENVIRONMENT, stderr=subprocess.DEVNULL)


def kill_once(job, machine, log, epoch, delay):
    """Kill `job` `delay` seconds after it saves beyond `epoch`. Return the epochs then saved."""
    entry = StoreEntry(job.store, job.key)
    initial_epoch_count = read_saved_epoch_count(entry)
    with start_job(job, machine, log) as process:
        try:
            while process.poll() is None and read_saved_epoch_count(entry) <= max(
                initial_epoch_count, epoch
            ):
                time.sleep(0.03)
            time.sleep(delay)
        finally:
            process.kill()
    final_epoch_count = read_saved_epoch_count(entry)
    assert process.returncode == -signal.SIGKILL, f"the job exited:\n{log.read_text()}"
    assert parse_resumed_epoch(log) == initial_epoch_count, (
        f"expected to resume at {initial_epoch_count}:\n{log.read_text()}"
    )
    assert initial_epoch_count < final_epoch_count < job.run.stage.epochs, (
        "the kill did not land during training"
    )
    return final_epoch_count


def kill_and_resume(root, kill_count, compiled, seed=0):
    """Assert that a job killed `kill_count` times equals an uninterrupted one, bit for bit.

    Both run under `root`, with compiled steps if `compiled` is set. `seed` selects the kill times.
    """
    epochs = EPOCHS_PER_KILL * kill_count + SPARE_EPOCHS
    stage = {"epochs": epochs, "checkpoint_every": epochs // 4, "warmup": 50}
    stage["decay"] = {"factor": 0.9, "every": 100}
    uninterrupted, killed = (
        tiny.make_branch_job(root / name, **stage) for name in ("uninterrupted", "killed")
    )
    default_machine = MachineSettings(device="cpu", compile=compiled)
    assert start_job(uninterrupted, default_machine, root / "uninterrupted.log").wait() == 0, (
        root / "uninterrupted.log"
    ).read_text()

    # Saving takes much of this job's time, so some kills land inside a save.
    frequent_saves, rng = (
        default_machine.model_copy(update={"save_seconds": 0.005}),
        random.Random(seed),
    )
    for kill_number, epoch in enumerate(
        sorted(rng.sample(range(epochs - SPARE_EPOCHS), kill_count)), 1
    ):
        delay = rng.uniform(0, WINDOW_SECONDS)
        saved_epoch_count = kill_once(
            killed, frequent_saves, root / f"{kill_number}.log", epoch, delay
        )
        save_note = ", inside a save" if any(killed.store.rglob("*.partial")) else ""
        print(
            f"Kill {kill_number}: {saved_epoch_count:,} of {epochs:,} epochs saved{save_note}.",
            flush=True,
        )

    assert start_job(killed, default_machine, root / "last.log").wait() == 0, (
        root / "last.log"
    ).read_text()
    assert parse_resumed_epoch(root / "last.log") == saved_epoch_count
    assert StoredRun(killed.output_directory).settings["machine"]["compiled"] == compiled
    differing_files = tiny.find_differing_files(
        uninterrupted.output_directory, killed.output_directory
    )
    assert not differing_files, f"these differ: {', '.join(differing_files)}"
    print("History, predictions and checkpoints are identical, bit for bit.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    if args.kills < 1:
        parser.error("--kills must be at least 1")
    with tempfile.TemporaryDirectory() as directory:
        kill_and_resume(Path(directory), args.kills, args.compile, args.seed)
