"""COMSOL's wide tables, which have a column for each field at each time: `u (m) @ t=0.1`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lossjump.errors import InputError
from lossjump.io.datafiles.columns import quote_all, quote_text

_ASSIGNMENT = re.compile(r"(\w+)\s*=\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(?:[,;]|$)")


@dataclass(frozen=True)
class WideLayout:
    """A table as slices that lie side by side. An ordinary table is one slice."""

    labels: list[str]
    column_indices: np.ndarray  # (slice_count, labels that have a column)
    coordinates: dict[str, list[float]]  # for each remaining label, its value in each slice

    def get_columns(self, label_indices: Mapping[str, int]) -> dict[str, list[int]]:
        """Return each name's column in each slice. `label_indices` gives its index in `labels`."""
        return {
            name: self.column_indices[:, index].tolist()
            for name, index in label_indices.items()
            if index < self.column_indices.shape[1]
        }

    def map_columns(self, label_indices: Mapping[str, int]) -> dict[int, str]:
        """Return the inverse of `get_columns(label_indices)`: column index -> name."""
        columns = self.get_columns(label_indices)
        return {index: name for name, indices in columns.items() for index in indices}


def parse_wide_layout(labels: list[str], axes: Sequence[str]) -> WideLayout:
    """Group the column names `labels` by the values that their `@` suffix assigns to `axes`."""
    shared_indices: list[int] = []
    groups: dict[str, list[int]] = {}
    assignments = {}
    for index, label in enumerate(labels):
        suffix = label.partition("@")[2].strip()
        assignments[suffix] = {
            name: float(value) for name, value in _ASSIGNMENT.findall(suffix) if name in axes
        }
        (groups.setdefault(suffix, []) if assignments[suffix] else shared_indices).append(index)
    if not groups:
        return WideLayout(labels, np.array([shared_indices]), {})
    names = {
        suffix: [labels[i].partition("@")[0].strip() for i in indices]
        for suffix, indices in groups.items()
    }
    first = next(iter(groups))
    suffix_by_coordinates: dict[tuple[float, ...], str] = {}
    for suffix in groups:
        if names[suffix] != names[first] or assignments[suffix].keys() != assignments[first].keys():
            raise InputError(
                f"the columns at {quote_text(suffix)} are {quote_all(names[suffix])}, but those at "
                f"{quote_text(first)} are {quote_all(names[first])}. Export the same at every step."
            )
        other = suffix_by_coordinates.setdefault(tuple(assignments[suffix].values()), suffix)
        if other != suffix:
            raise InputError(
                f"{quote_text(other)} and {quote_text(suffix)} are different solutions at the same "
                "coordinates. Export one value of each parameter that is not an axis."
            )
    return WideLayout(
        [*(labels[i] for i in shared_indices), *names[first], *assignments[first]],
        np.array([shared_indices + group for group in groups.values()]),
        {axis: [assignments[suffix][axis] for suffix in groups] for axis in assignments[first]},
    )
