"""Run a file reader in a subprocess, because a malformed file can crash a native library."""

import os
import pickle
import subprocess
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lossjump.errors import InputError
from lossjump.io.datafiles.columns import ColumnSpec

_TIMEOUT_SECONDS = 120
_TIMEOUT_SECONDS_PER_BYTE = 6e-6
_MAX_REASON_LENGTH = 400


@dataclass(frozen=True)
class FileFormat:
    """A file format and its reader.

    Attributes:
        description: The format's name in error messages, such as "a MAT file".
        load: The reader. It takes the path, the column spec and a list to append notes to.
        extra: The package extra that installs the reader's libraries.
        requires_isolation: Whether `load` runs in a subprocess.
    """

    description: str
    load: Callable[[Path, ColumnSpec, list[str]], Any]
    extra: str = ""
    requires_isolation: bool = True

    def read(self, path: Path, spec: ColumnSpec, notes: list[str]) -> Any:
        """Return `load(path, spec, notes)`. A crash or a timeout raises InputError."""
        if not self.requires_isolation:
            return self.read_in_process(path, spec, notes)
        timeout = _TIMEOUT_SECONDS + _TIMEOUT_SECONDS_PER_BYTE * path.stat().st_size
        try:
            process = subprocess.run(
                [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.serve_request()"],
                input=pickle.dumps((self, path, spec)),
                capture_output=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                timeout=timeout,
                check=True,
            )
        except subprocess.TimeoutExpired as error:
            raise self._create_error(f"the reader timed out after {timeout:.0f} s") from error
        except subprocess.CalledProcessError as error:
            last_line = error.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            reason = f"the reader exited with status {error.returncode}. {last_line}"
            raise self._create_error(reason) from error
        result, subprocess_notes = pickle.loads(process.stdout)
        if isinstance(result, Exception):
            raise result
        notes += subprocess_notes
        return result

    def read_in_process(self, path: Path, spec: ColumnSpec, notes: list[str]) -> Any:
        """Return `load(path, spec, notes)`. A library's exception becomes an InputError."""
        try:
            return self.load(path, spec, notes)
        except (InputError, PermissionError):
            raise
        except ModuleNotFoundError as error:
            raise make_missing_dependency_error(error, self.description, self.extra) from error
        except Exception as error:  # the libraries raise nearly every type on malformed input
            reason = ": ".join(filter(None, (type(error).__name__, str(error))))
            raise self._create_error(reason) from error

    def _create_error(self, reason: str) -> InputError:
        """Return an InputError that quotes the library's `reason`."""
        # The message names no other cause: an unsupported feature fails like a corrupt file.
        reason = textwrap.shorten(reason, _MAX_REASON_LENGTH).rstrip(".")
        return InputError(
            f"cannot be read as {self.description} ({reason}). Check that the file is complete, "
            "or save it in another format."
        )


def make_missing_dependency_error(
    error: ModuleNotFoundError, description: str, extra: str
) -> InputError:
    """Return an InputError that asks for `extra`, which the format `description` requires.

    `error` is the failed import's.
    """
    return InputError(
        f"{description} needs the package {error.name}. Install lossjump with the extra "
        f"`{extra}`: pip install '.[{extra}]' in its source directory."
    )


def serve_request() -> None:
    """Read a pickled (format, path, spec) from stdin and write (result, notes) to stdout."""
    file_format, path, spec = pickle.load(sys.stdin.buffer)
    notes: list[str] = []
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as response:
        # Native libraries print to file descriptor 1, which would corrupt the response.
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        try:
            result = file_format.read_in_process(path, spec, notes)
        except (InputError, PermissionError) as error:
            result = error
        pickle.dump((result, notes), response)
