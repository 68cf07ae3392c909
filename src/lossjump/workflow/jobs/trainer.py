"""Trains a run inside its store entry, so that it can be stopped and resumed at any moment."""

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lossjump.core.drivers.loop import TrainingLoop, create_initial_state
from lossjump.core.models.kernels.compiler import get_compilation_status, is_compiler_available
from lossjump.core.termination import TerminationReason
from lossjump.errors import LossjumpError
from lossjump.io import checkpoints
from lossjump.messages import describe_termination
from lossjump.workflow.events import OUTCOME_EXTRA
from lossjump.workflow.fork_server import STOP_SIGNALS
from lossjump.workflow.jobs.assessment import save_final_state
from lossjump.workflow.jobs.machine import describe_machine, prepare_device
from lossjump.workflow.jobs.outputs import save_checkpoint, save_results
from lossjump.workflow.jobs.progress import ProgressLogger, format_bound_prefix
from lossjump.workflow.jobs.resume_state import (
    ResumeState,
    find_resumable_prefix,
    is_extendable,
    register_run_length,
)
from lossjump.workflow.jobs.tasks import build_task
from lossjump.workflow.run import MachineSettings, Run
from lossjump.workflow.store.entry import StoreEntry
from lossjump.workflow.store.keys import compute_run_key
from lossjump.workflow.store.results import get_checkpoint_name

logger = logging.getLogger(__name__)


def train_run(
    run: Run,
    entry: StoreEntry,
    parent_directory: Path | None,
    machine: MachineSettings,
    progress: ProgressLogger,
) -> tuple[ResumeState, TrainingLoop]:
    """Train or resume `run`, and write its results into `entry`.

    Args:
        run: The run, without its reference.
        entry: Its store entry, whose lock the caller must have acquired.
        parent_directory: The output directory of the run's parent, if any.
        machine: The device, the threads and the interval between saves.
        progress: Is updated after each epoch.

    Returns:
        The resume state and the finished training loop.

    Raises:
        LossjumpError: The run is a pretraining, and it diverged.
        SystemExit: A stop signal arrived. The state has been saved.
    """
    with prepare_device(machine) as device:
        should_compile = (
            machine.compile and not run.stage.is_least_squares and is_compiler_available()
        )
        parent_checkpoint = _read_parent_checkpoint(run, parent_directory)
        task = build_task(run, device, should_compile, parent_checkpoint)
        resume_state = ResumeState.read_from(entry) or (
            find_resumable_prefix(run, entry) if is_extendable(run) else None
        )
        if resume_state:
            logger.info("Resuming after %s epochs.", f"{resume_state.state.done:,}")
        resume_state = resume_state or ResumeState(create_initial_state(task, parent_checkpoint))
        training = TrainingLoop(task, resume_state.state)
        with _collect_stop_signals() as received_signals:
            if resume_state.ended:
                reason, training.last_epoch = resume_state.ended
                training.termination = TerminationReason(reason)
            else:
                epochs = f"{format_bound_prefix(run.stage)}{run.stage.epochs:,}"
                logger.info("Training for %s epochs on %s.", epochs, device)
                _run_epochs(
                    run,
                    entry,
                    training,
                    resume_state,
                    received_signals,
                    machine.save_seconds,
                    progress,
                )
            termination_text = describe_termination(training)
            if training.has_diverged and run.stage.loss == "data" and run.parent is None:
                advice = f" Lower pretrain.learning_rate, which is {run.stage.learning_rate:g}."
                raise LossjumpError(
                    f"Pretraining stopped: {termination_text}.{advice * run.stage.is_first_order}"
                )
            machine_record = describe_machine(machine, device) | {
                "compiled": should_compile and get_compilation_status()
            }
            if run.has_diagnostics:
                save_final_state(entry, training)
            save_results(entry, run, training, machine_record)
    if is_extendable(run):
        register_run_length(run, entry)
    if not _should_keep_state(run):
        entry.state_path.unlink(missing_ok=True)
    metric = progress.format_metric(training.state.history.rows[-1])
    outcome = f"Done after {training.state.seconds:.1f} s, {metric}: {termination_text}."
    logger.info(outcome, extra=OUTCOME_EXTRA)
    return resume_state, training


def _should_keep_state(run: Run) -> bool:
    """Return whether state.pt is kept after `run` ends.

    A user's run may be scored against another reference, and a Gauss-Newton run may be extended.
    """
    return not run.grid or is_extendable(run)


def _run_epochs(
    run: Run,
    entry: StoreEntry,
    training: TrainingLoop,
    resume_state: ResumeState,
    received_signals: list[int],
    save_seconds: float,
    progress: ProgressLogger,
) -> None:
    """Iterate `training`, saving its state every `save_seconds` and on a stop signal."""
    stage, state = run.stage, training.state
    last_save_time, completed_epochs = time.monotonic(), state.done
    progress.start_timer(completed_epochs)
    if not run.grid:
        resume_state.record_network(training)
    for completed_epochs in training:
        progress.update(completed_epochs, state.history.rows[-1])
        if not run.grid:
            resume_state.record_network(training)
        if stage.is_checkpoint_epoch(completed_epochs) and completed_epochs < stage.epochs:
            with training.pause_timer():
                save_checkpoint(
                    entry, get_checkpoint_name(state.start + completed_epochs), training.task, state
                )
        # A longer run resumes from the last step, before the loop finalizes its result.
        is_final_save = completed_epochs == stage.epochs and _should_keep_state(run)
        if received_signals or is_final_save or time.monotonic() - last_save_time >= save_seconds:
            with training.pause_timer():
                resume_state.write_to(entry)
            last_save_time = time.monotonic()
            if received_signals:
                logger.info("Stopped and saved after %s epochs.", f"{completed_epochs:,}")
                raise SystemExit(128 + received_signals[0])
    if completed_epochs < stage.epochs and _should_keep_state(run):
        resume_state.ended = str(training.termination), training.last_epoch
        resume_state.write_to(entry)


def _read_parent_checkpoint(run: Run, parent_directory: Path | None) -> dict[str, Any] | None:
    if run.parent is None:
        return None
    assert parent_directory is not None
    is_final_epoch = run.switch_epoch == run.parent.stage.epochs
    path = parent_directory / get_checkpoint_name(None if is_final_epoch else run.switch_epoch)
    return checkpoints.read_archive(path, "checkpoint", compute_run_key(run.parent))


@contextmanager
def _collect_stop_signals() -> Iterator[list[int]]:
    """Yield a list that collects stop signals, so that none interrupts a step or a save."""
    received_signals: list[int] = []
    previous_handlers = {
        signal_number: signal.signal(
            signal_number, lambda received, _: received_signals.append(received)
        )
        for signal_number in STOP_SIGNALS
        if signal.getsignal(signal_number) is not signal.SIG_IGN  # as under nohup
    }
    try:
        yield received_signals
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
