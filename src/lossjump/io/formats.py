"""The version of the files that lossjump writes."""

from pathlib import Path
from typing import Any

from lossjump.errors import InputError

FORMAT_VERSION = 5
CHECKPOINT_FILE = "checkpoint.pt"


def check_format(path: Path, version: Any) -> None:
    """Raise InputError unless `version`, read from `path`, is a supported format version."""
    if not isinstance(version, int):
        raise InputError(f"{path}: not written by lossjump.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path}: has format {version}, and this lossjump reads up to {FORMAT_VERSION}; "
            "upgrade it."
        )
