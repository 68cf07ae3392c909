"""Runs Snakemake in this process, so that a signal to the command also stops the workflow."""

import atexit
import gc
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from lossjump.errors import LossjumpError
from lossjump.workflow import events, get_workflow_root, session
from lossjump.workflow.display import EventDisplay

_PROFILE_OPTIONS = ("--profile", "--workflow-profile")
_LOG_DIRECTORY = Path(".snakemake/log")
_INTERRUPTED_STATUS = 130  # 128 + SIGINT, as a shell reports it
_GC_THRESHOLD = 200_000  # allocations between collections of the youngest generation
_POLL_SECONDS = 0.2


def build_snakemake_arguments(user_arguments: list[str]) -> list[str]:
    """Return `user_arguments` with the packaged Snakefile added and profile names resolved.

    A profile name refers to the packaged profile, unless the user has a profile at that path.
    """
    root, arguments = get_workflow_root(), []
    for argument in user_arguments:
        option, separator, value = argument.partition("=")
        arguments += [option, value] if separator and option in _PROFILE_OPTIONS else [argument]
    for index, argument in enumerate(arguments[1:], start=1):
        packaged_profile = root / "profiles" / argument.removeprefix("profiles/")
        is_user_profile = Path(argument, "config.yaml").exists()
        if (
            arguments[index - 1] in _PROFILE_OPTIONS
            and packaged_profile.is_dir()
            and not is_user_profile
        ):
            arguments[index] = str(packaged_profile)
    return ["--snakefile", str(root / "Snakefile"), *arguments]


def run_snakemake(arguments: list[str]) -> int | str:
    """Run Snakemake with `arguments`. Return its exit status, or the workflow's error message."""
    # Garbage collection takes most of a second during Snakemake's imports and at exit.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    from snakemake.cli import main

    try:
        main(build_snakemake_arguments(arguments))
    except SystemExit as system_exit:
        return _INTERRUPTED_STATUS if session.interrupt_event.is_set() else system_exit.code or 0
    finally:
        # The scheduler leaves timer threads running, which would delay the exit by a second.
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.cancel()
    return 0


def run_with_progress(arguments: list[str]) -> Path:
    """Run Snakemake with `arguments`, and return the path of the report.

    The terminal shows the jobs' progress, and Snakemake's output goes to a log file.

    Raises:
        KeyboardInterrupt: The workflow was interrupted.
        LossjumpError: The workflow failed, or another one has locked the same outputs.
    """
    _LOG_DIRECTORY.mkdir(parents=True, exist_ok=True)
    log_path = _LOG_DIRECTORY / f"{time.strftime('%Y-%m-%dT%H%M%S')}.{os.getpid()}.lossjump.log"
    with _redirect_output(log_path) as terminal, _display_events(terminal) as result_events:
        status = run_snakemake(arguments)
    if status == _INTERRUPTED_STATUS:
        raise KeyboardInterrupt
    if isinstance(status, str):
        raise LossjumpError(status.removeprefix("Error: "))
    if status:
        errors = [
            f"{event.job}: {event.text.removeprefix('Error: ')}"
            for event in result_events
            if event.kind == "error"
        ]
        log_text = log_path.read_text(encoding="utf-8", errors="replace")
        if "LockException" in log_text:
            raise LossjumpError(
                "Another command is making the same results in this directory. "
                "Wait for it or stop it."
            )
        cause = "\n".join(dict.fromkeys(errors)) or f"The workflow failed.\n{log_text.rstrip()}"
        raise LossjumpError(f"{cause}\nThe log is {log_path}")
    return next(Path(event.text) for event in result_events if event.kind == "report")


@contextmanager
def _redirect_output(log_path: Path) -> Iterator[TextIO]:
    """Redirect stdout and stderr, the jobs' too, to `log_path`. Yield the original stderr."""
    saved_descriptors = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with (
        log_path.open("ab") as file,
        os.fdopen(os.dup(2), "w", errors="backslashreplace") as terminal,
    ):
        for descriptor in saved_descriptors:
            os.dup2(file.fileno(), descriptor)
        try:
            yield terminal
        finally:
            sys.stdout.flush()
            for descriptor, saved_descriptor in saved_descriptors.items():
                os.dup2(saved_descriptor, descriptor)
                os.close(saved_descriptor)


@contextmanager
def _display_events(terminal: TextIO) -> Iterator[list[events.Event]]:
    """Show the jobs' events on `terminal`. Yield a list that collects error and report events."""
    result_events: list[events.Event] = []
    display, stop_event = EventDisplay(terminal), threading.Event()

    def poll_until_stopped(reader: events.EventReader) -> None:
        is_last_poll = False
        while not is_last_poll:
            is_last_poll = stop_event.wait(_POLL_SECONDS)
            new_events = list(reader.poll_events())
            result_events.extend(event for event in new_events if event.kind in ("error", "report"))
            display.show_events(new_events)
        display.close()

    with tempfile.TemporaryDirectory(
        ".events", dir=_LOG_DIRECTORY, ignore_cleanup_errors=True
    ) as event_directory:
        os.environ[events.EVENT_DIRECTORY_VARIABLE] = str(Path(event_directory).resolve())
        thread = threading.Thread(
            target=poll_until_stopped, args=[events.EventReader(Path(event_directory))]
        )
        thread.start()
        try:
            yield result_events
        finally:
            stop_event.set()
            thread.join()
