"""Progress display for the commands and the Python API: bars on a terminal, lines in a pipe."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from datetime import timedelta
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.table import Column
from rich.text import Text

UPDATE_SECONDS = 0.5
# Where no bar can be drawn, a task's first line comes after FIRST_LINE_SECONDS. Each later interval
# is half of the task's age, within these bounds.
FIRST_LINE_SECONDS, MIN_LINE_SECONDS, MAX_LINE_SECONDS = 5, 15, 600
BAR_WIDTH = 10
DEFAULT_COLUMNS, DEFAULT_LINES = 80, 24
RIGHT_MARGIN = len("^C")  # if the echo of Ctrl-C wrapped, a bar would stay on the screen


def escape_unprintable(line: str) -> str:
    """Return `line` with its control characters escaped, so that a terminal shows it as text."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


class TimeEstimator:
    """Estimates the time left from the mean duration of the epochs since its creation.

    Args:
        total_epochs: The last epoch.
        is_upper_bound: Whether training may stop before `total_epochs`.
        first_epoch: The epochs already done, in a resumed run.
    """

    def __init__(self, total_epochs: int, *, is_upper_bound: bool, first_epoch: int = 0) -> None:
        self.total_epochs, self._first_epoch = total_epochs, first_epoch
        self._prefix = "at most " if is_upper_bound else ""
        self._start_time = time.monotonic()

    def format_status(self, epoch: int, metric: str) -> str:
        """Return the time left, `metric` and `epoch`. A narrow terminal crops the last of these."""
        seconds_per_epoch = (time.monotonic() - self._start_time) / (epoch - self._first_epoch)
        time_left = timedelta(seconds=round(seconds_per_epoch * (self.total_epochs - epoch)))
        return f"{self._prefix}{time_left} left, {metric}, epoch {epoch:,} of {self.total_epochs:,}"


class ProgressDisplay:
    """Shows running tasks on `stream`. All text is shown literally, never as markup.

    On a terminal each task has a bar, which `refresh` redraws and `close` erases. Any other stream
    gets plain lines, less often as the task ages.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        # By default rich would animate a pipe under FORCE_COLOR, and require notebook widgets.
        self._console = Console(file=stream, force_terminal=stream.isatty(), force_jupyter=False)
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(BAR_WIDTH),
            TextColumn(
                "{task.fields[status]}",
                markup=False,
                table_column=Column(ratio=1, no_wrap=True, overflow="ellipsis"),
            ),
            console=self._console,
            auto_refresh=False,
            expand=True,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task_ids: dict[str, TaskID] = {}
        self._start_times: dict[str, float] = {}
        self._next_line_times: dict[str, float] = {}

    def update_task(self, name: str, status: str, fraction: float | None = None) -> None:
        """Add or update the task `name`, of which `fraction` is done.

        Without a `fraction`, `status` is a transient note that only a terminal shows.
        """
        if self._console.is_interactive:
            if name not in self._task_ids:
                self._task_ids[name] = self._progress.add_task(
                    escape_unprintable(name), total=1, status=""
                )
            task_id = self._task_ids[name]
            self._progress.update(task_id, completed=fraction, status=escape_unprintable(status))
        elif fraction is not None:
            now = time.monotonic()
            age = now - self._start_times.setdefault(name, now)
            if now >= self._next_line_times.setdefault(name, now + FIRST_LINE_SECONDS):
                interval = min(MAX_LINE_SECONDS, max(MIN_LINE_SECONDS, age / 2))
                self._next_line_times[name] = now + interval
                self.print_line(f"{name}: {status}")

    def remove_task(self, name: str) -> None:
        """Remove the bar of the task `name`, if it has one."""
        if name in self._task_ids:
            self._progress.remove_task(self._task_ids.pop(name))

    def print_line(self, line: str) -> None:
        """Write `line` permanently, above the bars."""
        if self._console.is_interactive:
            self._console.print(Text(escape_unprintable(line)), soft_wrap=True)
        else:
            print(escape_unprintable(line), file=self._stream, flush=True)

    def refresh(self) -> None:
        """Redraw the bars."""
        if not self._console.is_interactive:
            return
        # rich would measure the standard streams, which the commands redirect to a log.
        columns, lines = os.get_terminal_size(self._stream.fileno())
        self._console.size = (columns or DEFAULT_COLUMNS) - RIGHT_MARGIN, lines or DEFAULT_LINES
        if not self._progress.live.is_started:
            self._progress.start()
            self._console.show_cursor()  # a killed or suspended process could not restore it
        self._progress.refresh()

    def close(self) -> None:
        """Erase the bars."""
        for name in list(self._task_ids):
            self.remove_task(name)
        self._progress.live.stop()


def track_epochs(
    epochs: Iterable[int],
    name: str,
    estimator: TimeEstimator,
    format_metric: Callable[[], str],
) -> Iterator[int]:
    """Yield the items of `epochs`, and show their progress on standard error as the task `name`.

    The status contains the time left according to `estimator`, and the result of `format_metric`.
    """
    next_update_time = time.monotonic() + UPDATE_SECONDS
    with closing(ProgressDisplay(sys.stderr)) as display:
        for epoch in epochs:
            if (now := time.monotonic()) >= next_update_time:
                next_update_time = now + UPDATE_SECONDS
                status = estimator.format_status(epoch, format_metric())
                display.update_task(name, status, epoch / estimator.total_epochs)
                display.refresh()
            yield epoch
