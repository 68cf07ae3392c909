"""One run's directory in the store. No rule declares it, so Snakemake never deletes it."""

import logging
import shutil
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from lossjump.errors import InputError
from lossjump.io.files import quarantine_file, translate_write_errors
from lossjump.workflow.store.keys import compute_file_digest
from lossjump.workflow.store.results import RESULT_FILES, SETTINGS_FILE, read_settings

logger = logging.getLogger(__name__)


def compute_file_digests(directory: Path) -> dict[str, str | None]:
    """Return the SHA-256 of each result file in `directory` by relative path; None if missing.

    settings.yaml is left out, since it stores these digests.
    """
    paths = [directory / name for name in RESULT_FILES if name != SETTINGS_FILE]
    paths += sorted(directory.glob("checkpoints/*.pt"))
    return {
        path.relative_to(directory).as_posix(): compute_file_digest(path)
        if path.is_file()
        else None
        for path in paths
    }


def find_integrity_error(directory: Path, key: str) -> str | None:
    """Return why `directory` is not the intact result with `key`, or None if it is."""
    try:
        settings = read_settings(directory)
    except InputError as error:
        return str(error)
    if settings.get("key") != key:
        return f"{directory / SETTINGS_FILE}: belongs to another run."
    expected_digests, actual_digests = settings["files"], compute_file_digests(directory)
    if not isinstance(expected_digests, dict) or actual_digests.keys() - expected_digests.keys():
        return f"{directory / SETTINGS_FILE}: its list of files is incomplete."
    for name, digest in expected_digests.items():
        if digest is None or actual_digests.get(name) != digest:
            return f"{directory / name}: missing or damaged, so {SETTINGS_FILE} is invalid."
    return None


def remove_checkpoints(directory: Path) -> None:
    """Remove the intermediate checkpoints that another run left in the output `directory`."""
    for path in directory.glob("checkpoints/*.pt"):
        path.unlink()


@dataclass(frozen=True)
class StoreEntry:
    """The directory of the run with `key`, inside the directory `store`."""

    store: Path
    key: str

    @property
    def directory(self) -> Path:
        """The path <store>/<key>."""
        return self.store / self.key

    @property
    def state_path(self) -> Path:
        """The path of the state from which training resumes."""
        return self.directory / "state.pt"

    @property
    def final_state_path(self) -> Path:
        """The path of the solver's state after the final refinement.

        Diagnostics are computed from it. A longer run must resume from `state_path` instead.
        """
        return self.directory / "final_state.pt"

    def acquire_lock(self) -> AbstractContextManager[object]:
        """Wait for the entry's lock, and return a context manager that releases it.

        The operating system releases it if the process dies.
        """
        lock = FileLock(self.directory / "lock", fallback_to_soft=False)
        with translate_write_errors(self.directory):
            self.directory.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout):
                return lock.acquire(timeout=0)
            logger.info("Another job is training the same run; waiting for its result.")
            return lock.acquire()

    def is_finished(self) -> bool:
        """Return whether the entry has an intact result. Quarantine an invalid settings.yaml."""
        if not (self.directory / SETTINGS_FILE).exists():
            return False
        if integrity_error := find_integrity_error(self.directory, self.key):
            quarantine_file(self.directory / SETTINGS_FILE, integrity_error)
        return not integrity_error

    def publish_to(self, output_directory: Path) -> None:
        """Copy the result files to `output_directory`, settings.yaml last.

        They are not linked, because editing a result must not change the store.
        """
        with translate_write_errors(output_directory):
            remove_checkpoints(output_directory)
            for name in [*read_settings(self.directory)["files"], SETTINGS_FILE]:
                (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.directory / name, output_directory / name)
