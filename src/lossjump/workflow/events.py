"""Events that the workflow and its jobs send to `lossjump solve` and `lossjump study`.

Each process appends JSON lines to a file of its own, which also works across a cluster's nodes.
"""

import json
import logging
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

# The environment variable that names the event directory. If it is unset, events are discarded.
EVENT_DIRECTORY_VARIABLE = "LOSSJUMP_EVENTS"

EventKind = Literal["progress", "note", "outcome", "ended", "warning", "error", "report"]
OUTCOME_EXTRA = {"kind": "outcome"}  # as a log call's `extra`: the line stays on the screen


class Event(NamedTuple):
    """A message. `job` is the label of the job that sent it, or "" for the workflow itself."""

    kind: EventKind
    text: str
    job: str = ""
    fraction: float | None = None  # of the job's epochs, in a progress event


def emit_event(event: Event) -> None:
    """Append `event` to this process's event file, if an event directory is set."""
    if directory := os.environ.get(EVENT_DIRECTORY_VARIABLE):
        path = Path(directory, f"{platform.node()}-{os.getpid()}")
        # The job must continue even if the reader has exited and removed the directory.
        with suppress(OSError), path.open("a", encoding="ascii") as file:
            file.write(json.dumps(event) + "\n")


class EventLogHandler(logging.Handler):
    """A logging handler that emits each record as an event with the label `job`."""

    _KIND_BY_LEVEL: dict[int, EventKind] = {
        logging.DEBUG: "progress",
        logging.INFO: "note",
        logging.WARNING: "warning",
    }

    def __init__(self, job: str) -> None:
        super().__init__()
        self._job = job

    def emit(self, record: logging.LogRecord) -> None:
        """Emit `record` as an event of the kind in its `extra`, or else of its level's kind."""
        kind = getattr(record, "kind", self._KIND_BY_LEVEL.get(record.levelno, "error"))
        emit_event(Event(kind, self.format(record), self._job, getattr(record, "fraction", None)))


class EventReader:
    """Reads the event files in `directory` incrementally."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._offsets: dict[Path, int] = {}

    def poll_events(self) -> Iterator[Event]:
        """Yield the events that have been completely written since the last call."""
        for path in sorted(self._directory.iterdir(), key=os.path.getmtime):
            with path.open("rb") as file:
                file.seek(self._offsets.setdefault(path, 0))
                *lines, _partial_line = file.read().split(b"\n")
            for line in lines:
                self._offsets[path] += len(line) + 1
                yield Event(*json.loads(line))
