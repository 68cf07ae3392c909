"""Shows the events of a workflow's jobs on a progress display."""

from typing import TextIO

from lossjump.progress import ProgressDisplay
from lossjump.workflow.events import Event


class EventDisplay:
    """Writes one task per running job to `stream`, and outcomes and warnings as permanent lines."""

    def __init__(self, stream: TextIO) -> None:
        self._display = ProgressDisplay(stream)
        self._shown_warnings: set[str] = set()

    def show_events(self, events: list[Event]) -> None:
        """Apply `events` in order, and redraw."""
        for event in events:
            self._apply_event(event)
        if events:
            self._display.refresh()

    def close(self) -> None:
        """Erase the jobs that are still shown."""
        self._display.close()

    def _apply_event(self, event: Event) -> None:
        # All jobs belong to one problem, so the first component of their labels is redundant.
        name = event.job.split("/", 1)[-1]
        line = f"{name}: {event.text}" if name else event.text
        match event.kind:
            case "progress" | "note":
                self._display.update_task(name, event.text, event.fraction)
            case "outcome":
                self._display.print_line(line)
            case "ended":
                self._display.remove_task(name)
            case "warning" if event.text not in self._shown_warnings:
                self._shown_warnings.add(event.text)
                self._display.print_line(f"Warning: {line}")
