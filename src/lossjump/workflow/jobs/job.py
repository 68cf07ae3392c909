"""A training job: finds the run in the store or trains it there, then copies its results out."""

import logging
import signal
from pathlib import Path

import yaml

from lossjump.core.schema import Settings
from lossjump.errors import LossjumpError, MachineError
from lossjump.io.files import write_atomically
from lossjump.io.formats import FORMAT_VERSION
from lossjump.workflow.resources import is_last_attempt
from lossjump.workflow.run import MachineSettings, Run
from lossjump.workflow.store.entry import StoreEntry, remove_checkpoints
from lossjump.workflow.store.keys import compute_result_key, compute_run_key
from lossjump.workflow.store.results import FAILED, PRETRAIN, RESULT_FILES, SETTINGS_FILE

logger = logging.getLogger(__name__)


class Job(Settings):
    """One run to train, as the workflow passes it to train.py.

    Attributes:
        run: The run.
        key: The run key when the workflow started.
        store: The store's directory.
        output_directory: The directory that receives the result files.
        parent_directory: The output directory of the run's parent, if any.
    """

    run: Run
    key: str
    store: Path
    output_directory: Path
    parent_directory: Path | None = None

    @property
    def allow_failure(self) -> bool:
        """Whether a failure is recorded instead of raised.

        One failed branch of a user's problem must not prevent the report on the others.
        """
        return not self.run.grid and self.output_directory.name != PRETRAIN


def run_job(job: Job, machine: MachineSettings) -> None:
    """Fill the output directory of `job` from the store, training on `machine` if necessary."""
    if compute_run_key(job.run) != job.key:
        raise LossjumpError(
            "The training code or the data changed after the workflow started. Run it again."
        )
    entry = StoreEntry(job.store, job.key)
    with entry.acquire_lock():
        try:
            _ensure_result(job, entry, machine).publish_to(job.output_directory)
        except (MachineError, OSError):
            raise
        except Exception as error:
            if not job.allow_failure:
                raise
            _record_failure(job, error)


def report_killed(job: Job, signal_number: int, attempt: int) -> None:
    """Report that signal `signal_number` killed `job` during `attempt`.

    The failure is recorded in the outputs only if the job allows that and has no retry left.
    Otherwise MachineError is raised, so that the next attempt resumes with more memory.
    """
    reason = f"its process was ended by signal {signal_number} ({signal.strsignal(signal_number)})."
    if signal_number == signal.SIGKILL:
        reason += " The usual cause is a lack of memory."
    if not (job.allow_failure and is_last_attempt(attempt)):
        raise MachineError(reason)
    _record_failure(job, MachineError(reason))


def _ensure_result(job: Job, entry: StoreEntry, machine: MachineSettings) -> StoreEntry:
    """Return the store entry with the results of `job`, computing whatever is missing.

    `entry` is that of the run key. torch is imported only if there is work to do.
    """
    result_entry = StoreEntry(job.store, compute_result_key(job.run))
    if result_entry.is_finished():
        logger.info("Found in the store as %s; nothing to train.", result_entry.key)
        return result_entry

    from lossjump.workflow.jobs.assessment import compute_run_findings, has_final_state
    from lossjump.workflow.jobs.progress import ProgressLogger
    from lossjump.workflow.jobs.resume_state import ResumeState
    from lossjump.workflow.jobs.scoring import derive_results
    from lossjump.workflow.jobs.trainer import train_run

    run, solver = job.run, None
    is_trained = entry.is_finished() and (not run.has_diagnostics or has_final_state(entry))
    if not (resume_state := ResumeState.read_from(entry) if is_trained else None):
        progress = ProgressLogger(run)
        resume_state, training = train_run(
            run.without_reference(), entry, job.parent_directory, machine, progress
        )
        solver = training.optimizer
    if result_entry != entry:
        findings = compute_run_findings(run, entry, solver) if run.has_diagnostics else {}
        derive_results(run, entry, resume_state, result_entry, findings)
    return result_entry


def _record_failure(job: Job, error: Exception) -> None:
    """Write placeholder outputs that record `error`. They have no key, so a rerun retries."""
    reason = str(error)
    if not isinstance(error, LossjumpError):
        reason = f"{type(error).__name__}: {reason.partition(chr(10))[0]}"
        logger.info("Unexpected failure", exc_info=error)
    logger.warning("It failed, and is left out of the report: %s", reason)
    settings = {"format": FORMAT_VERSION, "status": FAILED, "stopped_because": reason, "files": {}}
    remove_checkpoints(job.output_directory)
    for name in RESULT_FILES:
        write_atomically(
            job.output_directory / name,
            yaml.safe_dump(settings).encode() if name == SETTINGS_FILE else b"",
        )
