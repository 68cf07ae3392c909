"""How a job's process starts and exits, with and without the fork server."""

import atexit
import os
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from lossjump.workflow import fork_server
from samples import tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the server")

START_COMMAND = [sys.executable, "-P", "-m", "lossjump.workflow.start"]
SERVER_THREADS, OTHER_THREADS = "1", "2"  # the server accepts only the first
MODULES = fork_server.TRAINING_MODULES + fork_server.PLOT_MODULES + fork_server.COMPILER_MODULES
WAIT_FOR_SIGTERM_SCRIPT = """
import signal, time
signal.signal(signal.SIGTERM, lambda *_: (write_line("saved"), sys.exit(143)))
write_line("ready")
time.sleep(60)
"""


@pytest.fixture(scope="module")
def environment():
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setattr(atexit, "register", stack.callback)
        patch.setattr(os, "environ", dict(tiny.ENVIRONMENT))
        fork_server.start_server(shlex.join(START_COMMAND), int(SERVER_THREADS), MODULES)
        variables = os.environ
        patch.undo()
        yield variables


@pytest.fixture
def start_job(environment, tmp_path):
    """Return a function that starts a script and returns its process and `write_line`'s pipe."""
    os.mkfifo(pipe := tmp_path / "output")

    def start_script(text, threads, *arguments):
        script = tmp_path / "script.py"
        script.write_text(
            f"import os, sys\npipe = os.open({str(pipe)!r}, os.O_WRONLY)\n"
            "def write_line(*values):\n"
            f"    os.write(pipe, ' '.join(map(str, values)).encode() + b'\\n')\n{text}"
        )
        variables = environment | {"OMP_NUM_THREADS": threads, "JOB_VARIABLE": "value"}
        job = stack.enter_context(
            subprocess.Popen([*START_COMMAND, script, *arguments], env=variables)
        )
        return job, stack.enter_context(pipe.open())

    with ExitStack() as stack:
        yield start_script


@pytest.mark.parametrize("threads", [SERVER_THREADS, OTHER_THREADS])
def test_job_is_forked_from_server_only_with_matching_threads(start_job, threads):
    text = (
        "write_line('torch' in sys.modules, sys.argv[1:], os.environ['JOB_VARIABLE'])\nsys.exit(3)"
    )
    job, output = start_job(text, threads, "two words")
    assert output.read() == f"{threads == SERVER_THREADS} ['two words'] value\n"
    assert job.wait() == 3


@pytest.mark.parametrize("threads", [SERVER_THREADS, OTHER_THREADS])
def test_client_forwards_sigterm_and_waits(start_job, threads):
    job, output = start_job(WAIT_FOR_SIGTERM_SCRIPT, threads)
    assert output.readline() == "ready\n"
    job.terminate()
    assert (job.wait(30), output.read()) == (143, "saved\n")


def test_server_imports_modules_without_initializing_cuda(start_job):
    text = (
        f"write_line(set({MODULES}) - set(sys.modules), "
        "sys.modules['torch'].cuda._is_in_bad_fork())"
    )
    job, output = start_job(text, SERVER_THREADS)
    assert (output.read(), job.wait()) == ("set() False\n", 0)


def test_fork_terminates_when_client_is_killed(start_job):
    job, output = start_job(WAIT_FOR_SIGTERM_SCRIPT, SERVER_THREADS)
    assert output.readline() == "ready\n"
    job.kill()
    assert (job.wait(), output.read()) == (-signal.SIGKILL, "saved\n")


def test_job_with_multiprocessing_lock_leaks_no_semaphore(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import multiprocessing\nlock = multiprocessing.RLock()")
    completed = subprocess.run(
        [*START_COMMAND, script], env=tiny.ENVIRONMENT, capture_output=True, text=True
    )
    assert (completed.returncode, completed.stderr) == (0, "")
