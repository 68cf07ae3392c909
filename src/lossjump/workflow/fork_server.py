"""A fork server that imports the training code once, which saves each job several seconds.

Snakemake still starts a process for each job. That process is the server's client: it forwards
signals to the fork, and exits with the fork's status. If no server answers, it runs the job itself.
"""

import atexit
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from select import select

SERVE_FLAG = "--serve"
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)  # a job saves its state and exits

# What every training job imports, and what the paper's jobs import besides.
TRAINING_MODULES = (
    *(f"lossjump.workflow.jobs.{name}" for name in ("job", "scoring", "trainer")),
    "pandas",
)
PLOT_MODULES = ("lossjump.paper.plots.catalogue", "matplotlib.backends.backend_pdf")
COMPILER_MODULES = ("torch._inductor.compile_fx",)

_SOCKET_DIRECTORY_VARIABLE = "LOSSJUMP_SERVER"  # names the directory of the server's socket
_NVML_CHECK_VARIABLE = "PYTORCH_NVML_BASED_CUDA_CHECK"
# Snakemake sets these to a job's threads, and the libraries read them as they load.
_THREAD_VARIABLES = [
    f"{name}_NUM_THREADS" for name in ("OMP", "GOTO", "OPENBLAS", "MKL", "NUMEXPR")
]


def start_server(
    python_command: str, thread_count: int, module_names: Sequence[str] = TRAINING_MODULES
) -> None:
    """Start a server for the jobs with `thread_count` threads. It ends with this process.

    `python_command` is a shell command that runs `start.py`, and the server imports
    `module_names`. Only Linux gets a server.
    """
    if sys.platform != "linux":  # the system libraries of macOS do not survive a fork
        return
    # Only this user can access the directory, since the server runs any script that it is sent.
    socket_directory = tempfile.TemporaryDirectory(prefix="lossjump")
    atexit.register(socket_directory.cleanup)
    with suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{socket_directory.name}/{thread_count}")
        listener.listen()
        server = subprocess.Popen(
            f"{python_command} {SERVE_FLAG} {listener.fileno()} {' '.join(module_names)}",
            shell=True,
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            env=os.environ | dict.fromkeys(_THREAD_VARIABLES, str(thread_count)),
        )
        atexit.register(server.communicate)
        os.environ[_SOCKET_DIRECTORY_VARIABLE] = socket_directory.name


def serve_jobs(listener_descriptor: int, module_names: Sequence[str]) -> list[str]:
    """Fork for each connection to the socket `listener_descriptor`, until stdin is closed.

    `module_names` are imported first.

    Returns:
        The job's arguments, in the job's process. The server itself never returns.
    """
    listener = socket.socket(fileno=listener_descriptor)
    gc.disable()
    # A fork cannot use CUDA if an import has initialized the driver to look for a GPU.
    os.environ[_NVML_CHECK_VARIABLE] = "1"
    for name in module_names:
        import_module(name)
    del os.environ[_NVML_CHECK_VARIABLE]
    gc.freeze()  # otherwise each fork would copy the pages that garbage collection writes to
    gc.enable()
    while sys.stdin not in select([sys.stdin, listener], [], [])[0]:
        connection = listener.accept()[0]
        if not os.fork():
            listener.close()
            return _supervise_job(connection)
        connection.close()
    listener.close()
    with suppress(ChildProcessError):
        while os.wait():
            pass
    os._exit(0)


def _supervise_job(connection: socket.socket) -> list[str]:
    """Read a job from `connection` and fork again. Return the job's arguments in the child.

    The parent sends the client its process ID and then the child's exit status, and exits.
    """
    try:
        arguments, environment = json.loads(connection.makefile().readline())
        connection.sendall(b"%d\n" % os.getpid())
        if (status := fork_and_wait()) is not None:
            connection.sendall(b"%d\n" % status)
            os._exit(0)
    except (OSError, ValueError):  # the client has exited
        os._exit(1)

    def terminate_on_disconnect() -> None:
        with suppress(OSError):
            connection.recv(1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=terminate_on_disconnect, daemon=True).start()
    os.environ.update(environment)
    return arguments


def submit_job(arguments: list[str]) -> int | None:
    """Run the job `arguments` on the server. Return its exit status, or None with no server."""
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile() as responses:
        try:
            connection.connect(
                f"{os.environ[_SOCKET_DIRECTORY_VARIABLE]}/{os.environ[_THREAD_VARIABLES[0]]}"
            )
            connection.sendall(json.dumps([arguments, dict(os.environ)]).encode() + b"\n")
            _forward_stop_signals(int(responses.readline()))
        except (KeyError, OSError, ValueError):
            return None
        return int(responses.readline() or 1)


def fork_and_wait() -> int | None:
    """Fork, and forward stop signals to the child until it exits.

    Returns:
        None in the child. In the parent, the child's exit status, or -N if signal N killed it.
    """
    # A stop signal that arrived before its handler was installed would leave the child running.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    if child_pid := os.fork():
        _forward_stop_signals(child_pid)
    signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) if child_pid else None


def _forward_stop_signals(pid: int) -> None:
    def forward_signal(signal_number: int, _frame: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)

    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, forward_signal)
