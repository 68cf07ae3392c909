"""The command that starts a job, and the inputs that tell Snakemake when to rerun it."""

import hashlib
import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path

from lossjump.io.files import translate_write_errors
from lossjump.workflow.jobs.job import Job
from lossjump.workflow.store.entry import find_integrity_error
from lossjump.workflow.store.keys import compute_result_key
from lossjump.workflow.store.source_digest import PACKAGE_DIRECTORY

SCRATCH_DIRECTORY = Path(".snakemake/lossjump")
_START_ARGUMENTS = (
    "-P -m lossjump.workflow.start"  # -P: a user's own random.py must not be imported
)


def build_python_command(in_conda: bool) -> str:
    """Return a shell command that runs a script with this copy of lossjump.

    With `in_conda` it uses the job's `python`. Otherwise it names this interpreter, so that no
    environment has to be activated.
    """
    # PYTHONPATH gets a directory with only this package, so that the other packages in its
    # site-packages do not shadow those of a conda environment.
    import_directory = (
        SCRATCH_DIRECTORY.resolve() / hashlib.sha256(bytes(PACKAGE_DIRECTORY)).hexdigest()[:12]
    )
    import_directory.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (import_directory / "lossjump").symlink_to(PACKAGE_DIRECTORY)
    path_assignment = (
        f"PYTHONPATH={shlex.quote(str(import_directory))}${{PYTHONPATH:+:$PYTHONPATH}}"
    )
    interpreter = "python" if in_conda else shlex.quote(sys.executable)
    return f"{path_assignment} {interpreter} {_START_ARGUMENTS}"


def list_source_files(*names: str) -> list[Path]:
    """Return the source files under `names`: files or directories, relative to the package."""
    paths = (PACKAGE_DIRECTORY / name for name in names)
    files = (file for path in paths for file in [path, *sorted(path.rglob("*"))])
    return [file for file in files if file.suffix in (".py", ".html")]


def _get_stamp_path(name: str) -> Path:
    """Return the path of the stamp `name`.

    Each stamp has its own directory: Snakemake caches directory listings, and misses later files.
    """
    return SCRATCH_DIRECTORY / "stamps" / f"{name}.stamp" / "content.txt"


def update_stamp(name: str, content: str, may_write: bool) -> Path:
    """Return the path of the stamp `name`: a rule input that changes when `content` does.

    The file is written only if `may_write` is set. Rule params cannot replace it: Snakemake has no
    record of them for results copied from elsewhere, and would treat those as up to date.
    """
    path = _get_stamp_path(name)
    if may_write and not (path.exists() and path.read_text(encoding="utf-8") == content):
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content, encoding="utf-8")
    return path


_START_TIME_NS = time.time_ns()
_INSPECTED_DIRECTORIES: set[Path] = set()


def update_run_stamp(job: Job, may_write: bool) -> Path:
    """Return a stamp that changes if the output directory of `job` lacks its intact result.

    That covers another run's files and a damaged copy. Each directory is inspected once per
    process, and only if `may_write` is set.
    """
    path = _get_stamp_path(str(job.output_directory))
    if may_write and job.output_directory not in _INSPECTED_DIRECTORIES:
        _INSPECTED_DIRECTORIES.add(job.output_directory)
        key = compute_result_key(job.run)
        if not path.exists() or find_integrity_error(job.output_directory, key):
            update_stamp(str(job.output_directory), f"{key} {_START_TIME_NS}", may_write)
    return path
