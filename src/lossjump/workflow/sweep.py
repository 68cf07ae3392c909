"""Expands an experiment's `sweep` into combinations of settings, and names them."""

import hashlib
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import reduce
from itertools import product
from typing import Any

from lossjump.core.schema import format_value, merge_mappings, validate_settings
from lossjump.errors import InputError
from lossjump.workflow.config import Experiment, Sweep

# The limit on a sweep's branches per seed. Its figures have a curve for each.
MAX_SWEEP_SIZE = 100

_MIN_DECIMAL_NOTATION = 0.01  # smaller numbers are written in scientific notation
# A value that does not match is replaced by a digest in the name of a directory.
_DIRECTORY_SAFE_VALUE = re.compile(r"[a-z0-9_.][a-z0-9_.-]{0,15}")
_DIGEST_LENGTH = 8  # hexadecimal digits


@dataclass(frozen=True)
class Combination:
    """One point of a sweep.

    Attributes:
        experiment: The experiment with this combination's values applied.
        values: The text of its value of each key that is swept in any grid.
        grid_index: The index of its grid in `sweep`. Several grids may have equal combinations.
        grid_keys: The keys of that grid.
    """

    experiment: Experiment
    values: dict[str, str]
    grid_index: int
    grid_keys: tuple[str, ...]

    def format_suffix(self, keys: Iterable[str]) -> str:
        """Return the values of `keys` as the suffix of a directory's name, such as "-gelu-20"."""
        texts = (self.values[key] for key in sorted(keys))
        return "".join(
            f"-{text if _DIRECTORY_SAFE_VALUE.fullmatch(text) else _compute_digest(text)}"
            for text in texts
        )


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]


def format_learning_rate(rate: float) -> str:
    """Return `rate` in its shortest exact scientific notation, such as "1e-4"."""
    return format(Decimal(repr(rate)).normalize(), "e").replace("e+", "e")


def format_swept_values(sweep: Sweep, experiment: Experiment) -> dict[str, str]:
    """Return the text of the value in `experiment` of each key of `sweep`.

    A mapping shows only the keys that `sweep` sets in it.
    """
    settings, texts = experiment.model_dump(), {}
    for key in dict.fromkeys(key for grid in sweep for key in grid):
        value: Any = settings
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        if isinstance(value, Mapping):
            listed_values = (item for grid in sweep for item in grid.get(key, ()))
            set_keys = merge_mappings(
                *(item for item in listed_values if isinstance(item, Mapping))
            )
            value = {name: value[name] for name in value if name in set_keys}
        texts[key] = _format_setting(value)
    return texts


def _format_setting(value: Any) -> str:
    """Return the validated `value` as text, so that equal values give equal text."""
    match value:
        case Mapping():
            items = (f"{key}: {_format_setting(value[key])}" for key in sorted(value))
            return f"{{{', '.join(items)}}}"
        case tuple():
            text = ", ".join(map(_format_setting, value))
            return text if len(value) == 1 else f"[{text}]"
        case float() if 0 < value < _MIN_DECIMAL_NOTATION:
            return format_learning_rate(value)
        case float():
            return repr(value).removesuffix(".0")
        case bool() | None:
            return str(value).lower()
    return str(value)


def check_sweep_size(name: str, size: int, unit: str) -> None:
    """Raise InputError if the sweep of experiment `name` has too large a `size`, in `unit`."""
    if size > MAX_SWEEP_SIZE:
        raise InputError(
            f"config: experiments.{name}.sweep has {size:,} {unit}; the limit is "
            f"{MAX_SWEEP_SIZE}. Remove values, or split it into several experiments"
        )


def expand_sweep(name: str, experiment: Experiment) -> list[Combination]:
    """Return the validated combinations of `experiment`, whose name is `name`, grid by grid.

    Within a grid the last key varies fastest. An experiment without a sweep has one combination.

    Raises:
        InputError: The sweep is too large, a combination is invalid, or a value is repeated.
    """
    grids = experiment.sweep or ({},)
    combination_count = sum(math.prod(map(len, grid.values())) for grid in grids)
    check_sweep_size(name, combination_count, "combinations")
    combinations = []
    for grid_index, grid in enumerate(grids):
        indices_by_values: dict[tuple[str, ...], tuple[int, ...]] = {}
        for indices in product(*(range(len(values)) for values in grid.values())):
            overrides = {key: grid[key][index] for key, index in zip(grid, indices, strict=True)}
            variant = _apply_overrides(name, experiment, overrides)
            values = format_swept_values(grids, variant)
            # Validated values are compared, since 1e-4 and 0.0001 differ as text.
            first_indices = indices_by_values.setdefault(tuple(values.values()), indices)
            for key, index, first_index in zip(grid, indices, first_indices, strict=True):
                if index != first_index:
                    raise InputError(
                        f"config: experiments.{name}.sweep.{key} = {format_value(grid[key])}: "
                        f"two of its values give {values[key]}; list each value once"
                    )
            combinations.append(Combination(variant, values, grid_index, tuple(grid)))
    return combinations


def _apply_overrides(name: str, experiment: Experiment, overrides: Mapping[str, Any]) -> Experiment:
    """Return `experiment`, named `name`, without its sweep and with the dotted keys `overrides`."""
    layers = [experiment.model_dump(exclude={"sweep"})]
    if "switch.learning_rate" in overrides:
        layers.append({"learning_rates": None})  # that list would replace the swept rate
    for key, value in overrides.items():
        layers.append(reduce(lambda inner, part: {part: inner}, reversed(key.split(".")), value))
    values = merge_mappings(*layers)
    return validate_settings(Experiment, values, "config", "experiments", name, "sweep")
