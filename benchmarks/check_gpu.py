"""Runs the GPU tests, the step benchmark and the paper's figures on a GPU, and writes one log.

Every part uses this script's interpreter and this checkout's source, so nothing has to be installed
in an image that has the dependencies. The exit status is 1 if a part fails or there is no GPU.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TextIO

ROOT = Path(__file__).resolve().parent.parent

_DEVICE_PROGRAM = """
import sys, torch
print("Python", sys.version, "torch", torch.__version__)
if not torch.cuda.is_available():
    sys.exit("torch finds no GPU")
print(torch.cuda.device_count(), "x", torch.cuda.get_device_name())
"""


@dataclass(frozen=True)
class Part:
    """One command of the check: the interpreter's `arguments`, killed after `timeout_seconds`.

    If a part with `is_prerequisite` fails, the later parts are skipped.
    """

    name: str
    arguments: Sequence[str | Path]
    timeout_seconds: float
    is_prerequisite: bool = False


def build_parts(scale: str, working_directory: Path) -> list[Part]:
    """Return the parts of the check, whose timeouts sum to less than 9 minutes.

    The figures are made at `scale` in `working_directory`. It must be empty: a run's key omits the
    device, so an existing store would supply runs that were trained on a CPU.
    """
    tests = ["-m", "pytest", "-v", "--numprocesses=4", "tests/core/drivers/test_gpu.py"]
    figures = [
        *("-m", "snakemake", "all_figures", "--keep-going", "--show-failed-logs"),
        *("--directory", working_directory, "--profile", ROOT / "profiles/gpu"),
        *("--config", f"scale={scale}"),
    ]
    return [
        Part("device", ["-c", _DEVICE_PROGRAM], timeout_seconds=30, is_prerequisite=True),
        Part("tests", tests, timeout_seconds=110),
        Part("benchmark", ["benchmarks/scan.py"], timeout_seconds=95),
        Part("figures", figures, timeout_seconds=300),
    ]


def run_part(part: Part, log: TextIO) -> str | None:
    """Run `part` with its output in `log`, and return why it failed, or None if it passed."""
    command = [sys.executable, *map(str, part.arguments)]
    print(f"\n=== {part.name}: {shlex.join(command)}", file=log, flush=True)
    import_path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": import_path, "PYTHONUNBUFFERED": "1"},
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    ) as process:
        try:
            status = process.wait(part.timeout_seconds)
        except subprocess.TimeoutExpired:
            return "timeout"
        finally:
            # A surviving child would share the GPU with the next part.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return f"exit status {status}" if status else None


def run_parts(parts: Sequence[Part], log_path: Path) -> bool:
    """Run `parts` in order, and return whether all passed.

    Their output and a summary replace the file at `log_path`. The summary is also printed.
    """
    log_path.parent.mkdir(parents=True, exist_ok=True)
    summary, has_passed = [], True
    with log_path.open("w", encoding="utf-8") as log:
        for part in parts:
            start = time.monotonic()
            failure = run_part(part, log)
            outcome = f"FAILED ({failure})" if failure else "passed"
            summary.append(f"{part.name}: {outcome} after {time.monotonic() - start:.0f} s")
            print(summary[-1], flush=True)
            has_passed = has_passed and not failure
            if failure and part.is_prerequisite:
                break
        print("\n=== summary", *summary, sep="\n", file=log)
    return has_passed


def main() -> None:
    """Run the check, and exit with its status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log_path", type=Path, metavar="OUT.log")
    parser.add_argument("--scale", default="quick", help="the scale of the figures")
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        has_passed = run_parts(build_parts(options.scale, Path(directory)), options.log_path)
    if not has_passed:
        sys.exit(f"The GPU check failed. The cause is in {options.log_path}.")
    print(f"The GPU check passed. The log is {options.log_path}.")


if __name__ == "__main__":
    main()
