"""Load variables from NetCDF files, paired by their dimensions."""

import warnings
from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from lossjump.errors import InputError
from lossjump.io.datafiles import limits
from lossjump.io.datafiles.cf import decode_values, get_text_attribute
from lossjump.io.datafiles.columns import ColumnSpec, quote_text
from lossjump.io.datafiles.grid import LabeledArray
from lossjump.io.datafiles.selection import assign_path_labels

# Calendars whose dates are real days. The others, such as noleap, are those of climate models.
_REAL_CALENDARS = ("standard", "proleptic_gregorian", "julian")


def load_netcdf(path: Path, spec: ColumnSpec, notes: list[str]) -> dict[str, LabeledArray]:
    """Return the variables of `path` that `spec` names, as vectors with one entry per point.

    Each variable is broadcast over the dimensions of the others. `notes` receives what was
    interpreted.
    """
    import netCDF4
    import xarray

    with netCDF4.Dataset(path.absolute()) as dataset:
        if dataset.disk_format == "NETCDF3":
            _check_classic_length(path, dataset)
        dataset.set_auto_maskandscale(False)
        dataset.set_auto_chartostring(False)
        variables = dict(_walk_variables(dataset))
        paths, spec = assign_path_labels({name: name for name in variables}, spec)
        selected = spec.match_labels(list(paths), "variable", notes)
        variables = {name: variables[paths[label]] for name, label in selected.items()}
        dimensions = {name: _get_dimensions(variable) for name, variable in variables.items()}
        sizes = {name: size for shape in dimensions.values() for name, size in shape.items()}
        limits.check_size(prod(sizes.values()), limits.MAX_ROWS, "points")
        axis_dimensions = {name for axis in spec.axes for name in dimensions.get(axis, ())}
        if extra_dimensions := [name for name in sizes if name not in axis_dimensions]:
            raise InputError(
                f"the values vary along {quote_text(extra_dimensions[0])}, but no axis of the "
                "problem does. Save one slice, or name that axis in `columns`."
            )
        arrays = {}
        for name, variable in variables.items():
            values = _read_values(variable).reshape(tuple(dimensions[name].values()))
            epoch, unit = None, get_text_attribute(vars(variable), "units")
            if name == "t" and values.dtype.kind in "fiu":
                values, epoch = _decode_times(values, vars(variable), notes)
            values = xarray.Variable(list(dimensions[name]), values).set_dims(sizes).values
            arrays[name] = LabeledArray(selected[name], values.ravel(), name == "t", epoch, unit)
        return arrays


def _check_classic_length(path: Path, dataset: Any) -> None:
    """Raise InputError for a truncated NetCDF-3 file, which netCDF4 would pad with zeros."""
    from scipy.io import netcdf_file

    data_size = sum(item.size * item.dtype.itemsize for item in dataset.variables.values())
    try:
        if data_size > path.stat().st_size:
            raise ValueError("the variables are larger than the file")
        if dataset.data_model != "NETCDF3_64BIT_DATA":  # which SciPy does not support
            netcdf_file(path, mmap=True).close()
    except ValueError as error:
        raise InputError(
            f"the file is shorter than its header declares ({error}). Copy it again."
        ) from error


def _walk_variables(group: Any) -> Iterator[tuple[str, Any]]:
    """Yield the path and the variable, for `group` and its descendants."""
    for name, variable in group.variables.items():
        yield f"{group.path}/{name}".lstrip("/"), variable
    for child in group.groups.values():
        yield from _walk_variables(child)


def _get_dimensions(variable: Any) -> dict[str, int]:
    """Return the sizes other than 1 by path: two groups may each define a dimension `x`."""
    dimensions = variable.get_dims()
    if variable.dtype == "S1":  # the last dimension is the string length
        dimensions = dimensions[:-1]
    return {
        f"{dimension.group().path}/{dimension.name}".lstrip("/"): dimension.size
        for dimension in dimensions
        if dimension.size != 1
    }


def _read_values(variable: Any) -> np.ndarray:
    import netCDF4

    stored = np.asarray(variable[...])
    if variable.dtype is str:
        return stored.astype(str)
    if variable.dtype == "S1":
        return netCDF4.chartostring(np.atleast_1d(stored))
    return decode_values(stored, vars(variable), netCDF4.default_fillvals.get(stored.dtype.str[1:]))


def _decode_times(
    values: np.ndarray, attributes: Mapping[str, Any], notes: list[str]
) -> tuple[np.ndarray, np.datetime64 | None]:
    """Return `values` as datetime64, timedelta64 or numbers, and the epoch of the dates."""
    import xarray

    time_attributes = {
        name: attributes[name] for name in ("units", "calendar", "dtype") if name in attributes
    }
    units = get_text_attribute(attributes, "units")
    is_valid = np.isfinite(values)
    offsets = np.concatenate([np.zeros(1, values.dtype), values[is_valid]])  # 0 is the epoch
    try:
        with warnings.catch_warnings(action="ignore", category=xarray.SerializationWarning):
            dataset = xarray.Dataset({"t": ("index", offsets, time_attributes)})
            decoded = xarray.decode_cf(dataset)["t"].values
    except ValueError:  # such as "seconds since ignition"
        notes.append(f"Read t as numbers: its units {quote_text(units)} do not define dates.")
        return values, None
    if decoded.dtype.kind in "fiu":
        return values, None
    if decoded.dtype.kind == "O":  # cftime dates
        origin = decoded[0]
        decoded = (decoded - origin).astype("timedelta64[us]")
        if origin.calendar in _REAL_CALENDARS:
            origin = origin.change_calendar("proleptic_gregorian", has_year_zero=True)
            decoded = np.datetime64(origin.isoformat(), "us") + decoded
        else:
            notes.append(f"Read t as durations since {origin} in the {origin.calendar} calendar.")
    times = np.full(values.shape, "NaT", decoded.dtype)
    times[is_valid] = decoded[1:]
    return times, decoded[0] if decoded.dtype.kind == "M" else None
