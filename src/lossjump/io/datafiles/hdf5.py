"""Load datasets from HDF5 files, including MAT 7.3 files."""

import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lossjump.errors import InputError
from lossjump.io.datafiles.cf import decode_values, get_text_attribute
from lossjump.io.datafiles.columns import ColumnSpec, quote_text
from lossjump.io.datafiles.grid import LabeledArray
from lossjump.io.datafiles.selection import LazyArray, assign_path_labels, select_arrays
from lossjump.io.datafiles.subprocess_reader import FileFormat


def load_hdf5(path: Path, spec: ColumnSpec, notes: list[str]) -> dict[str, LabeledArray]:
    """Return the datasets of `path` that `spec` names. `notes` receives what was interpreted."""
    import h5py

    arrays: dict[str, LazyArray] = {}
    identities: dict[str, Hashable] = {}
    with h5py.File(path, "r", locking=False) as file:
        for name, item in _walk_datasets(file):
            if not isinstance(item, h5py.Dataset):
                arrays[name] = LazyArray(0, partial(_raise_dangling_link, name, item))
                identities[name] = name
                continue
            members = "MATLAB_class" not in item.attrs and item.dtype.names
            unit = "" if members else get_text_attribute(item.attrs, "units")
            for member in members or [""]:
                member_path = f"{name}/{member}".rstrip("/")
                load = partial(_read_dataset, item, member)
                arrays[member_path] = LazyArray(item.nbytes, load, unit)
                identities[member_path] = (item.id, member)
        paths, spec = assign_path_labels(identities, spec)
        return select_arrays({label: arrays[name] for label, name in paths.items()}, spec, notes)


def list_linked_files(path: Path) -> list[Path]:
    """Return the other files whose datasets the HDF5 file `path` reaches by external links.

    The list is empty if `path` is unreadable, which `load_hdf5` reports.
    """
    with suppress(InputError, OSError):
        return FileFormat("an HDF5 file", _find_linked_files).read(path, ColumnSpec([], [], {}), [])
    return []


def check_matlab_class(label: str, matlab_class: str) -> None:
    """Raise InputError unless `matlab_class`, the class of the array `label`, is numeric."""
    if not re.fullmatch(r"double|single|u?int\d+", matlab_class):
        raise InputError(
            f"array {quote_text(label)} is of class {matlab_class}. Save it as a full numeric "
            "array."
        )


def _find_linked_files(path: Path, _spec: ColumnSpec, _notes: list[str]) -> list[Path]:
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        datasets = [item for _, item in _walk_datasets(file) if isinstance(item, h5py.Dataset)]
        return sorted({Path(item.file.filename) for item in datasets} - {path})


def _walk_datasets(
    group: Any, prefix: str = "", ancestors: tuple[Any, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Yield each path below `group` with its dataset, or with its link if that has no target."""
    import h5py

    ancestors = (*ancestors, group)
    for name in group:
        if not prefix and name.startswith("#"):  # MATLAB's internal groups
            continue
        item = group.get(name)
        if item is None:
            yield prefix + name, group.get(name, getlink=True)
        elif isinstance(item, h5py.Dataset):
            yield prefix + name, item
        elif isinstance(item, h5py.Group) and item not in ancestors:
            yield from _walk_datasets(item, f"{prefix}{name}/", ancestors)


def _raise_dangling_link(name: str, link: Any) -> np.ndarray:
    target = f"{link.filename}:{link.path}" if hasattr(link, "filename") else link.path
    raise InputError(
        f"array {quote_text(name)} is a link to {target!r}, which cannot be opened. Restore its "
        "target."
    )


def _read_dataset(dataset: Any, member: str) -> np.ndarray:
    if member:
        return dataset.fields(member)[()]
    if matlab_class := get_text_attribute(dataset.attrs, "MATLAB_class"):
        is_empty = dataset.attrs.get("MATLAB_empty")
        check_matlab_class(dataset.name[1:], "empty" if is_empty else matlab_class)
        values = dataset[()].T  # MATLAB is column-major
        return values["real"] + 1j * values["imag"] if values.dtype.names else values
    # NetCDF-4 stores its default fill value as the dataset's. HDF5's own default, 0, is data.
    is_netcdf = "_NCProperties" in dataset.file.attrs or "_Netcdf4Coordinates" in dataset.attrs
    fill_value = dataset.fillvalue if is_netcdf and dataset.fillvalue else None
    return decode_values(np.asarray(dataset[()]), dataset.attrs, fill_value)
