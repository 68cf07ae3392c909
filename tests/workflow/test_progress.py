"""The content of progress lines, and their rendering on terminals and pipes."""

import io
import logging
import os
import re
import sys
import time

import numpy as np
import pytest

import lossjump
from lossjump.io.problem_file import read_problem
from lossjump.progress import TimeEstimator, track_epochs
from lossjump.workflow.display import EventDisplay
from lossjump.workflow.events import Event
from lossjump.workflow.jobs.job import run_job
from lossjump.workflow.store.results import StoredRun
from samples import tiny


@pytest.mark.parametrize(
    ("loss", "reference", "expected_column"),
    [
        ("data", "", "error"),
        ("data", "reference: truth.csv", "data_loss"),
        ("model", "reference: truth.csv", "model_loss"),
    ],
)
def test_progress_lines_match_history(
    tmp_path, caplog, monkeypatch, loss, reference, expected_column
):
    x = np.linspace(0, 1, 60)
    for name, u in (("data.csv", x**2 + 0.5), ("truth.csv", x**2)):
        np.savetxt(tmp_path / name, np.c_[x, u], delimiter=",", header="x,u", comments="")
    (tmp_path / "rod.yaml").write_text(
        "domain: {x: [0, 1]}\nequations: u_xx = 2\nconditions: {x = 0: u = 0, x = 1: u = 1}\n"
        f"data: data.csv\n{reference}"
    )
    run = tiny.make_pretraining_job(tmp_path, loss=loss, epochs=5, log_every=1).run
    problem = read_problem(tmp_path / "rod.yaml")[0]
    job = tiny.make_job(run.model_copy(update={"problem": problem, "grid": None}), tmp_path, "run")
    monkeypatch.setattr("lossjump.workflow.jobs.progress.UPDATE_SECONDS", 0)
    monkeypatch.setattr(logging.getLogger("lossjump"), "propagate", True)
    caplog.set_level(logging.DEBUG, "lossjump")
    run_job(job, tiny.CPU_MACHINE)

    history = StoredRun(job.output_directory).history.set_index("epoch")[expected_column]
    expected = {(expected_column, f"{history[epoch]:.2e}", str(epoch)) for epoch in range(1, 6)}
    assert set(re.findall(r"(\w+) (\S+), epoch (\d) of 5", caplog.text)) == expected
    assert f" s, {expected_column} {history[5]:.2e}: it ran all" in caplog.text


class MockTerminal(io.StringIO):
    def isatty(self):
        return True

    def fileno(self):
        return 2

    def get_lines(self):
        """Return the non-empty lines on the screen, after cursor movements and erasures."""
        lines, row = [""], 0
        for token in re.findall(r"\x1b\[[\d;?]*\w|\n|[^\x1b\r\n]+", self.getvalue()):
            if token == "\n":
                row += 1
                lines.append("")
            elif token == "\x1b[1A":
                row -= 1
            elif token == "\x1b[2K":
                lines[row] = ""
            elif not token.startswith("\x1b"):
                lines[row] += token
        return [line.rstrip() for line in lines if line.strip()]


@pytest.fixture
def terminal(monkeypatch):
    """A terminal of 40 usable columns. Without colour, only the finished part of a bar is drawn."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setattr(os, "get_terminal_size", lambda _: os.terminal_size((42, 10)))
    return MockTerminal()


def test_terminal_keeps_one_bar_per_running_job(terminal):
    display = EventDisplay(terminal)
    display.show_events(
        [Event("progress", "1 left", "a", 0.3), Event("progress", "9" * 50, "b", 1.0)]
    )
    assert terminal.get_lines() == [f"a {'━' * 3:10} 1 left", f"b {'━' * 10} {'9' * 26}…"]
    display.show_events([Event("note", "saving", "b"), Event("outcome", "done", "a")])
    display.show_events([Event("ended", "", "a")])
    assert terminal.get_lines() == ["a: done", f"b {'━' * 10} saving"]
    assert terminal.getvalue().rfind("\x1b[?25h") > terminal.getvalue().rfind("\x1b[?25l")  # cursor
    display.close()
    assert terminal.get_lines() == ["a: done"]


@pytest.mark.parametrize("text", ["[/x]", "[red]u", ":smile:", "{task}", "\x1b[2K", "a\nb"])
def test_terminal_shows_user_text_literally(terminal, text):
    display, expected = EventDisplay(terminal), text.encode("unicode_escape").decode()
    warning = Event("warning", text)
    display.show_events([warning, warning, Event("progress", text, f"problem/{text}", 1.0)])
    assert terminal.get_lines() == [f"Warning: {expected}", f"{expected} {'━' * 10} {expected}"]


def test_pipe_gets_few_plain_lines(monkeypatch):
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    monkeypatch.setenv("FORCE_COLOR", "1")
    display = EventDisplay(pipe := io.StringIO())
    for now in range(3600):
        display.show_events([Event("progress", f"{now} s", "a", now / 3600)])
    display.close()
    lines = pipe.getvalue().splitlines()
    assert lines[0] == "a: 5 s" and 10 < len(lines) < 20
    assert all(re.fullmatch(r"a: \d+ s", line) for line in lines)


def test_track_epochs_shows_time_left_and_erases_it_on_interrupt(terminal, monkeypatch):
    now, screens = 0, []

    def iterate_epochs():
        nonlocal now
        now += 2
        yield 61
        screens.append(terminal.get_lines())
        raise KeyboardInterrupt

    monkeypatch.setattr(time, "monotonic", lambda: now)
    monkeypatch.setattr(sys, "stderr", terminal)
    estimator = TimeEstimator(100, is_upper_bound=True, first_epoch=60)
    with pytest.raises(KeyboardInterrupt):
        list(track_epochs(iterate_epochs(), "fit", estimator, lambda: "loss 1"))
    assert screens == [[f"fit {'━' * 6:10} at most 0:01:18 left, lo…"]]
    assert terminal.get_lines() == []


@pytest.mark.parametrize("progress", [True, False])
def test_solve_shows_time_left_only_with_progress(capsys, monkeypatch, progress):
    for name in ("UPDATE_SECONDS", "FIRST_LINE_SECONDS"):
        monkeypatch.setattr(f"lossjump.progress.{name}", 0)
    problem = lossjump.Problem(
        domain={"x": [0, 1]}, equations="u_x = 2*x", conditions={"x = 0": "u = 0"}
    )
    lossjump.solve(problem, steps=1, progress=progress)
    expected = r"guarded: at most 0:00:00 left, model_loss \S+, epoch 1 of 1\n" if progress else ""
    assert re.fullmatch(expected, capsys.readouterr().err)
