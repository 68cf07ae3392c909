"""Select the problem's axes and fields among the arrays of a file, loading no others."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from math import prod
from posixpath import basename, dirname

import numpy as np

from lossjump.errors import InputError
from lossjump.io.datafiles import limits
from lossjump.io.datafiles.columns import ColumnSpec, quote_text
from lossjump.io.datafiles.grid import LabeledArray

_COMPONENT = re.compile(r"(.+?)\s*\[(?:(?::|\.\.\.)\s*,\s*)*(\d{1,9})\]")


@dataclass(frozen=True)
class LazyArray:
    """An array of `byte_count` uncompressed bytes, which `load` reads. `unit` is from the file."""

    byte_count: int
    load: Callable[[], np.ndarray]
    unit: str = ""


def select_arrays(
    arrays: Mapping[str, LazyArray], spec: ColumnSpec, notes: list[str]
) -> dict[str, LabeledArray]:
    """Load the `arrays` that `spec` names, and append what was interpreted to `notes`.

    The label `a[1]` selects index 1 along the last dimension of `a`.
    """
    components = {
        match[0]: (match[1], int(match[2]))
        for match in (_COMPONENT.fullmatch(spec.get_label(name)) for name in spec.aliases)
        if match and match[0] not in arrays and match[1] in arrays
    }
    if not components and (field_labels := _find_stacked_fields(arrays, spec)):
        return select_arrays(arrays, replace(spec, aliases={**spec.aliases, **field_labels}), notes)
    parents = {label: parent for label, (parent, _) in components.items()}
    labels = [*components, *(label for label in arrays if label not in parents.values())]
    selected = spec.match_labels(labels, "array", notes)
    loaded = _load_arrays(arrays, [parents.get(label, label) for label in selected.values()])
    for label, (parent, index) in components.items():
        if loaded[parent].ndim < 2 or index >= loaded[parent].shape[-1]:
            raise InputError(
                f"{quote_text(label)} is not in an array of shape {loaded[parent].shape}. "
                "Indices along the last dimension start at 0."
            )
        loaded[label] = loaded[parent][..., index]
    return {
        name: LabeledArray(
            label, loaded[label], name == "t", unit=arrays[parents.get(label, label)].unit
        )
        for name, label in selected.items()
    }


def assign_path_labels(
    identities: Mapping[str, Hashable], spec: ColumnSpec
) -> tuple[dict[str, str], ColumnSpec]:
    """Assign a label to each array of a file that has groups.

    An array's label is its base name, unless `spec` gives its path or another array has that name
    too. Of several with one name, the one in the same group as the fields takes the base name.

    Args:
        identities: Each array's path, without a leading slash -> a value that is equal for links
            to the same array.
        spec: The names to look for.

    Returns:
        Each label's path, and `spec` without the leading slashes of its paths.
    """
    spec = replace(spec, aliases={name: path.lstrip("/") for name, path in spec.aliases.items()})
    explicit_paths = {
        label.partition("[")[0] for label in spec.aliases.values()
    } & identities.keys()
    paths_by_name = defaultdict(list)
    for path in identities:
        paths_by_name[basename(path)].append(path)

    def assign_labels(field_groups: set[str]) -> dict[str, str]:
        labels = {}
        for name, paths in paths_by_name.items():
            candidates = [path for path in paths if dirname(path) in field_groups] or paths
            is_unique = len({identities[path] for path in candidates}) == 1
            primary_path = candidates[0] if is_unique and explicit_paths.isdisjoint(paths) else None
            for path in paths:
                if path == primary_path:
                    labels[name] = path
                else:
                    labels[f"/{path}" if primary_path and path == name else path] = path
        return labels

    labels = assign_labels(set())
    label_list = list(labels)
    field_paths = [
        labels[label_list[index]]
        for name, index in spec.find_columns(label_list, "array").items()
        if name in spec.fields
    ]
    return assign_labels({dirname(path) for path in field_paths}), spec


def _find_stacked_fields(arrays: Mapping[str, LazyArray], spec: ColumnSpec) -> dict[str, str]:
    """Return each field's component label if one array unambiguously holds all the fields."""
    fields = [name for name in spec.fields if name not in spec.definitions]
    labels, field_count = list(arrays), len(fields)
    matches = {name: labels[i] for name, i in spec.find_columns(labels, "array").items()}
    labels = [label for label in labels if label not in map(matches.get, spec.definitions)]
    matches = {name: label for name, label in matches.items() if label in labels}
    axes = [matches.pop(axis) for axis in spec.axes if axis in matches]
    candidates = list(matches.values()) or [label for label in labels if label not in axes]
    if field_count < 2 or len(candidates) != 1 or len(axes) < len(spec.axes):
        return {}
    loaded = _load_arrays(arrays, [*axes, *candidates])
    stacked, axis_sizes = loaded[candidates[0]], [loaded[axis].size for axis in axes]
    point_counts = {prod(axis_sizes), max(axis_sizes, default=1)}
    if (
        stacked.shape[-1:] != (field_count,)
        or stacked.size in point_counts
        or stacked.size // field_count not in point_counts
    ):
        return {}
    return {field: f"{candidates[0]}[{i}]" for i, field in enumerate(fields)}


def _load_arrays(arrays: Mapping[str, LazyArray], labels: list[str]) -> dict[str, np.ndarray]:
    byte_count = sum(arrays[label].byte_count for label in set(labels))
    limits.check_size(byte_count, limits.MAX_ARRAY_BYTES, "bytes of uncompressed arrays")
    return {label: np.asarray(arrays[label].load()) for label in dict.fromkeys(labels)}
