"""The public `Problem` class: a validated problem definition with its solver settings."""

import os
from pathlib import Path
from typing import Any

from lossjump.api.errstate import with_default_errstate
from lossjump.core.defaults import SolverDefaults
from lossjump.core.schema import validate_settings
from lossjump.errors import InputError
from lossjump.io.build import build_problem
from lossjump.io.problem_file import STUDY_KEYS, ProblemFile, ProblemSpec, read_problem


class Problem:
    """A differential equation with its domain, conditions, data and solver settings.

    Args:
        **keys: The keys of a problem file. A key that is None is omitted. Paths are relative to
            the working directory.

    Attributes:
        axes: The names of the coordinates, in the order of a model's input columns.
        fields: The names of the fields, in the order of a model's output columns.

    Raises:
        InputError: A key or its value is invalid.
    """

    def __init__(self, **keys: Any) -> None:
        keys = {key: value for key, value in keys.items() if value is not None}
        overrides = {key: keys.pop(key) for key in STUDY_KEYS if key in keys}
        spec = validate_settings(ProblemSpec, keys, "Problem")
        file = ProblemFile(path=Path("Problem"), spec=spec)
        self._set_definition(file, overrides, file_keys=set())

    @classmethod
    def load(cls, path: str | os.PathLike[str], **settings: Any) -> "Problem":
        """Return the problem in the problem file at `path`.

        Each of `settings` (network, samples, pretrain, switch or branches) replaces that key of
        the file, and None removes it.
        """
        if unknown_keys := [key for key in settings if key not in STUDY_KEYS]:
            raise InputError(
                f"Problem.load: {unknown_keys[0]}: expected one of {', '.join(STUDY_KEYS)}"
            )
        file, file_settings = read_problem(Path(path).absolute())
        overrides = {
            key: value for key, value in (file_settings | settings).items() if value is not None
        }
        problem = cls.__new__(cls)
        problem._set_definition(file, overrides, file_keys=file_settings.keys() - settings.keys())
        return problem

    @with_default_errstate
    def _set_definition(
        self, file: ProblemFile, overrides: dict[str, Any], file_keys: set[str]
    ) -> None:
        """Build the PDE in `file`, and validate `overrides` of the solver's default settings.

        `file_keys` are the keys of `overrides` that came from a file, and not from the caller.
        """
        self._file, self._overrides, self._file_keys = file, overrides, file_keys
        self._pde = build_problem(file)
        self.axes, self.fields = self._pde.axes, self._pde.declared.fields
        SolverDefaults.from_overrides(overrides, str(file.path))
