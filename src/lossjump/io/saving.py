"""Saving a checkpoint from Python without replacing another problem's."""

import hashlib
from pathlib import Path
from typing import Any

from lossjump.core.pde.problem import PDE
from lossjump.errors import InputError
from lossjump.io import checkpoints
from lossjump.io.formats import CHECKPOINT_FILE


def compute_problem_key(problem: PDE) -> str:
    """Return a digest of the region, fields, equations and conditions of `problem`.

    The data, the first guesses and the training settings do not enter it.
    """
    conditions = sorted(
        str((region.fixed_coordinates, region.surface, region.subset_level_set, condition))
        for region in problem.condition_regions
        for condition in region.conditions
    )
    level_sets = [excluded.level_set for excluded in problem.excluded_regions]
    geometry = problem.domain, problem.periodic, level_sets
    definition = geometry, problem.fields, sorted(map(str, problem.equations)), conditions
    return hashlib.sha256(str(definition).encode()).hexdigest()


def save_checkpoint(directory: Path, key: str, content: dict[str, Any], overwrite: bool) -> None:
    """Write `content` to the checkpoint file in `directory`, under the problem's `key`.

    Raises:
        InputError: `directory` contains a run of the pipeline or, unless `overwrite` is set, a
            checkpoint file with another key.
    """
    if (directory / "settings.yaml").exists():
        raise InputError(f"{directory}: holds a run of the pipeline; choose another directory.")
    path = directory / CHECKPOINT_FILE
    if path.exists() and not overwrite:
        advice = "Choose another directory, or pass overwrite=True to replace it."
        try:
            stored_key = checkpoints.read_archive(path, "checkpoint").get("key")
        except InputError as error:
            raise InputError(f"{error} {advice}") from None
        if stored_key != key:
            cause = "belongs to another problem" if stored_key else "does not record its problem"
            raise InputError(f"{path}: this checkpoint {cause}. {advice}")
    checkpoints.save_archive(path, "checkpoint", key, content)
