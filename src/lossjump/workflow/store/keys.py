"""A run's key: a hash of its settings, its data, the training code and its parent's key."""

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from lossjump.errors import InputError
from lossjump.io.datafiles.source import DataSource
from lossjump.io.problem_file import ProblemFile
from lossjump.workflow.run import Run
from lossjump.workflow.store.source_digest import compute_code_digest, find_imported_modules

_TRAINING = ("core/drivers/loop.py", "io/build.py", "io/dataset.py")
_DATA_FIT, _PDE_SOLVER = "core/drivers/data_fit.py", "core/drivers/solver_selection.py"
_FALLBACKS = "core/drivers/adaptive_solver.py"
_GUARDED_STAGE = "core/optimizers/guarded_stage.py"
_DIAGNOSTICS = "core/drivers/diagnostics.py"
_READERS = "io/datafiles"
# Like the device, the compiler only affects how a run is computed, so keys omit it.
_COMPILER = "core/models/kernels/compiler.py"
_KEY_LENGTH = 20  # hexadecimal digits


def compute_run_key(run: Run) -> str:
    """Return a hash of everything that can change the weights of `run`.

    That excludes the problem's reference, which training never reads.
    """
    run = run.without_reference()
    description = run.model_dump(mode="json", exclude={"parent", "problem"})
    # Serialized without sorting, since the order of axes, fields and fitted constants matters.
    description["problem"] = json.dumps(_replace_files_with_digests(run.problem, run.problem.spec))
    description["parent"] = run.parent and compute_run_key(run.parent)
    description["code"] = [compute_code_digest(path) for path in list_training_modules(run)]
    return _hash_description(description)


def compute_result_key(run: Run) -> str:
    """Return the key of the results of `run`: its own, plus its reference and its diagnostics."""
    parts: list[Any] = []
    if run.has_reference:
        parts.append(_replace_files_with_digests(run.problem, run.problem.spec.reference))
        parts.append(
            [compute_code_digest(path) for path in find_imported_modules((f"{_READERS}/read.py",))]
        )
    if run.has_diagnostics:
        parts.append(
            [
                compute_code_digest(path)
                for path in find_imported_modules((_DIAGNOSTICS,), (_COMPILER,))
            ]
        )
    return _hash_description([compute_run_key(run), *parts]) if parts else compute_run_key(run)


def list_training_modules(run: Run) -> list[Path]:
    """Return the modules whose code can change the weights of `run`."""
    reads_files = run.without_reference().list_data_files()
    is_used = {_COMPILER: False, _READERS: reads_files}
    is_used[_DATA_FIT] = run.stage.is_least_squares and run.stage.loss == "data"
    is_used[_PDE_SOLVER] = run.stage.is_least_squares and run.stage.loss != "data"
    is_used[_FALLBACKS] = run.stage.optimizer == "gauss_newton"
    is_used[_GUARDED_STAGE] = run.stage.optimizer in ("guarded_adam", "guarded_soap")
    return find_imported_modules(_TRAINING, tuple(name for name in is_used if not is_used[name]))


def _hash_description(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[
        :_KEY_LENGTH
    ]


def _replace_files_with_digests(problem: ProblemFile, part: Any) -> Any:
    """Return `part` of `problem` as plain values, with each file name replaced by its digest."""
    if isinstance(part, DataSource):
        try:
            paths = [path.absolute() for path in part.list_files(problem.path.parent)]
            digests = [
                _compute_cached_file_digest(path, path.stat().st_mtime_ns, path.stat().st_size)
                for path in paths
            ]
        except OSError as error:
            raise InputError(
                f"{problem.path}: {error.filename} cannot be read ({error.strerror})"
            ) from None
        return part.model_dump(mode="json") | {"file": digests}
    if isinstance(part, Mapping | BaseModel):
        return {
            name: _replace_files_with_digests(problem, value) for name, value in dict(part).items()
        }
    return part


@cache
def _compute_cached_file_digest(path: Path, *_version: int) -> str:
    """Return the digest of `path`. `_version`, its mtime and size, only keys the cache."""
    return compute_file_digest(path)


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
