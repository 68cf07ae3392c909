"""Checkpoints and resumable states: torch archives of plain data, with a format version."""

import io
import pickle
import zipfile
import zlib
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import torch

from lossjump.core.models.composite import CompositeModel
from lossjump.core.models.embedding import Embedding
from lossjump.core.models.mlp import MLP
from lossjump.errors import InputError
from lossjump.io.files import write_atomically
from lossjump.io.formats import CHECKPOINT_FILE, FORMAT_VERSION, check_format
from lossjump.io.model import TrainedModel

ArchiveKind = Literal["checkpoint", "state"]


def save_archive(path: Path, kind: ArchiveKind, key: str, content: dict[str, Any]) -> None:
    """Write `content` atomically to `path`, with its `kind` and the format version.

    `key` identifies the run or the problem that `content` belongs to.
    """
    buffer = io.BytesIO()
    torch.save({"lossjump": kind, "format": FORMAT_VERSION, "key": key, **content}, buffer)
    write_atomically(path, buffer.getvalue())


def read_archive(path: Path, kind: ArchiveKind, key: str | None = None) -> dict[str, Any]:
    """Return the content of `path`, on the CPU. A checkpoint is migrated to the current format.

    Raises:
        InputError: The file is unreadable, corrupt, not of this `kind` or of a newer format, or
            `key` is given and differs from the stored one.
    """
    try:
        # torch.load does not verify the archive's checksums.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile
        content = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError):
        raise InputError(f"{path}: truncated, damaged or not a lossjump {kind}.") from None
    except (pickle.UnpicklingError, RuntimeError):
        content = None
    if not isinstance(content, dict) or content.get("lossjump") != kind:
        raise InputError(f"{path}: not a lossjump {kind}.")
    check_format(path, content.get("format"))
    if key is not None and content.get("key") != key:
        raise InputError(f"{path}: written with other settings, code or data than this run needs.")
    for migrate in _MIGRATIONS[content["format"] - 1 :] if kind == "checkpoint" else ():
        content = migrate(content)
    return content


def _migrate_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Return `content` in format 2. Format 1 has a plain MLP, and no domain or diagnostics."""
    network, embedding = content["network"], Embedding(tuple(content["axes"]))
    hidden_widths = (network["width"],) * network["depth"]
    mlp = MLP(embedding, hidden_widths, len(content["fields"]), network["activation"])
    new_entries: dict[str, Any] = {
        "architecture": CompositeModel(mlp).to_dict(),
        "domain": None,
        "cuts": [],
        "findings": {},
    }
    return content | new_entries


def _migrate_format_2(content: dict[str, Any]) -> dict[str, Any]:
    """Return `content` in format 3.

    Format 2 has no time axis and no source digests. Only its embedding records periodic axes.
    """
    indices = content["architecture"]["mlp"]["embedding"]["periodic"]
    periodic = tuple(content["axes"][index] for index in indices)
    return content | {"periodic": periodic, "time_axis": None, "source_digests": ()}


# Formats 4 and 5 only add optional entries and kinds of model, so format 3 needs no migration.
_MIGRATIONS = (_migrate_format_1, _migrate_format_2)


def create_alternative_models(checkpoint: dict[str, Any]) -> list[TrainedModel | None]:
    """Return the model of each alternative solution in `checkpoint`, or None where it has none."""
    return [
        TrainedModel(checkpoint | {"findings": {}} | entry["checkpoint"])
        if entry.get("checkpoint")
        else None
        for entry in checkpoint["findings"].get("alternatives", [])
    ]


def read_model(path: Path, alternative: int | None = None) -> TrainedModel:
    """Return the model in `path`, which is a checkpoint file or its directory.

    `alternative` selects an entry of the verdict's `alternatives` instead, by its index.
    """
    checkpoint = read_archive(path / CHECKPOINT_FILE if path.is_dir() else path, "checkpoint")
    if alternative is None:
        return TrainedModel(checkpoint)
    models, location = (
        create_alternative_models(checkpoint),
        f"{path}: alternative = {alternative!r}",
    )
    if not isinstance(alternative, Integral) or not 0 <= alternative < len(models):
        expected = f"expected an index from 0 to {len(models) - 1}"
        raise InputError(f"{location}: {expected if models else 'no other solution was found'}")
    if (model := models[int(alternative)]) is None:
        raise InputError(f"{location}: has no model; solve with its constants as known values")
    return model
