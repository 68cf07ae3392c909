"""Starting and stopping a workflow: the disk space check, stale locks, and Ctrl-C."""

import fcntl
import logging
import os
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import BinaryIO

import psutil

from lossjump.errors import MachineError
from lossjump.io.files import translate_write_errors

INTERRUPT_MESSAGE = "Stopped. Run the same command again to resume."

interrupt_event = threading.Event()

_LOCK_DIRECTORY = Path(".snakemake/locks")
_MIN_FREE_BYTES = 2**20


def check_disk_space() -> None:
    """Raise MachineError if the working directory is full or unwritable.

    Snakemake itself would fail with a traceback.
    """
    try:
        with tempfile.TemporaryFile(dir=".") as file:
            file.write(os.urandom(_MIN_FREE_BYTES))
            file.flush()
    except OSError as error:
        raise MachineError(
            f"{Path.cwd()}: cannot be written ({error.strerror}). "
            "Free some space or fix the permissions, or run from another directory."
        ) from None


class WorkflowSession:
    """Removes stale Snakemake lock files and installs the SIGINT handler.

    Snakemake's lock files outlive a killed workflow. A running workflow therefore keeps an `flock`
    on each of its own, and a file without one is stale.
    """

    def __init__(self) -> None:
        check_disk_space()
        _LOCK_DIRECTORY.mkdir(parents=True, exist_ok=True)
        # Startup is serialized, since new lock files have no `flock` until `mark_started`.
        self._startup_lock = _LOCK_DIRECTORY.with_name("starting.lock").open("ab")
        with translate_write_errors(Path(self._startup_lock.name)):
            fcntl.flock(self._startup_lock, fcntl.LOCK_EX)
        self._locked_files: list[BinaryIO] = []
        for file in _acquire_unowned_locks():
            with file:
                Path(file.name).unlink(missing_ok=True)
        if threading.current_thread() is threading.main_thread() and (
            signal.getsignal(signal.SIGINT) is signal.default_int_handler
        ):
            signal.signal(signal.SIGINT, _handle_interrupt)

    def mark_started(self) -> None:
        """Take an `flock` on this workflow's new lock files, and let the next workflow start."""
        self._locked_files = _acquire_unowned_locks()
        self._startup_lock.close()


def _acquire_unowned_locks() -> list[BinaryIO]:
    """Take an `flock` on each lock file that no running workflow owns, and return those files."""
    locked_files: list[BinaryIO] = []
    for path in _LOCK_DIRECTORY.glob("*.lock"):
        with suppress(FileNotFoundError):
            file = path.open("r+b")
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                locked_files.append(file)
            except BlockingIOError:
                file.close()
    return locked_files


def _handle_interrupt(_signal_number: int, _frame: FrameType | None) -> None:
    """Forward SIGINT to the jobs, disable logging and raise KeyboardInterrupt.

    Otherwise Snakemake would report each stopped job as a failure, with its whole command.
    """
    if not interrupt_event.is_set():
        interrupt_event.set()
        logging.disable()
        print(INTERRUPT_MESSAGE, file=sys.stderr)
        # A terminal signals the whole process group, but `kill` signals only this process.
        for job in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                job.send_signal(signal.SIGINT)
    raise KeyboardInterrupt
