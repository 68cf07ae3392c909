"""Runs a job's script: `python -m lossjump.workflow.start SCRIPT ARGUMENTS`."""

import gc
import multiprocessing
import os
import runpy
import signal
import sys
from pathlib import Path
from typing import NoReturn

from lossjump.workflow import fork_server

_GC_THRESHOLD = 50_000  # allocations between collections of the youngest generation


def _run_script(arguments: list[str]) -> NoReturn:
    """Run the script `arguments[0]` as __main__, and exit without unloading modules."""
    sys.argv = arguments
    # Under any other method, a lock that torch's progress bars make would outlive `os._exit`.
    multiprocessing.set_start_method("fork", force=True)
    runpy.run_path(arguments[0], run_name="__main__")
    sys.stdout.flush()
    os._exit(0)


def main(arguments: list[str]) -> NoReturn:
    """Run the script and options in `arguments` in a fork, and exit with its status.

    If `arguments` starts with `SERVE_FLAG`, run the fork server instead.
    """
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback from each job
    # Garbage collection during torch's import, and unloading it at exit, take a second per job.
    gc.set_threshold(_GC_THRESHOLD)
    if arguments[0] == fork_server.SERVE_FLAG:
        _run_script(fork_server.serve_jobs(int(arguments[1]), arguments[2:]))
    status = fork_server.submit_job(arguments)
    if status is None and (status := fork_server.fork_and_wait()) is None:
        _run_script(arguments)
    # A killed process cannot report its own failure, so train.py is run again to do that.
    if (
        status < 0
        and -status not in fork_server.STOP_SIGNALS
        and Path(arguments[0]).name == "train.py"
    ):
        _run_script([*arguments, "--killed-by", str(-status)])
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main(sys.argv[1:])
