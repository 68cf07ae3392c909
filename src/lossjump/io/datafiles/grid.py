"""Convert named arrays, scattered or on a grid, to one row per point."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from lossjump.errors import InputError
from lossjump.io.datafiles import limits
from lossjump.io.datafiles.columns import Columns, extract_unit, quote_text

_COMPONENT_HINT = 'To select one column of an array, set `columns: {NAME: "ARRAY[0]"}`.'


@dataclass(frozen=True)
class LabeledArray:
    """An array of real numbers from a file.

    Attributes:
        label: The array's name in the file.
        values: Its entries.
        is_time: Whether it is the axis t, which may also hold dates, durations or their text.
        epoch: The date from which the file counts the dates in `values`.
        unit: The array's unit attribute, if the format has one.
    """

    label: str
    values: np.ndarray
    is_time: bool = False
    epoch: np.datetime64 | None = None
    unit: str = ""

    def __post_init__(self) -> None:
        kind = self.values.dtype.kind
        if kind == "c":
            raise InputError(f"array {self} is complex. Save its two parts as two real fields.")
        if kind not in ("fiuMmU" if self.is_time else "fiu") or not self.values.size:
            raise InputError(f"array {self} holds no numbers. Save it as an array of floats.")
        limits.check_size(
            self.values.size, limits.MAX_ROWS, f"values in array {quote_text(self.label)}"
        )

    def __str__(self) -> str:
        return f"{quote_text(self.label)} of shape {self.values.shape}"


def flatten_arrays(
    arrays: dict[str, LabeledArray],
    axes: Sequence[str],
    order: Sequence[str] | None,
    notes: list[str],
) -> Columns:
    """Return `arrays` as equally long vectors that pair each value with its coordinates.

    Args:
        arrays: The axes and fields, by the problem's names.
        axes: The names that are axes.
        order: The axes along the dimensions of a field on a grid, or None to infer them.
        notes: Receives the layout that was inferred.
    """
    values = {name: array.values.squeeze() for name, array in arrays.items()}
    values |= {
        name: value.astype(float) for name, value in values.items() if value.dtype.kind in "fiu"
    }
    axes = [axis for axis in axes if axis in values]
    scalars = {axis: values.pop(axis) for axis in axes if values[axis].ndim == 0}
    notes += [
        f"{axis} has one value, {value}, used at every point." for axis, value in scalars.items()
    ]
    axes = [axis for axis in axes if axis not in scalars]
    order = order and [axis for axis in order if axis in axes]
    shapes = {array.shape for array in values.values()}
    if len(shapes) == 1 and (axes or shapes == {()}):
        _check_meshgrid_order(values, order or [], arrays)
        if len(shape := shapes.pop()) > 1:
            notes.append(f"Paired the arrays entry by entry, in the shape {shape}.")
    elif all(values[axis].ndim == 1 for axis in axes):
        lengths = {axis: len(values[axis]) for axis in axes}
        for field in [name for name in values if name not in axes]:
            layout = _infer_layout(arrays[field], lengths, order)
            values[field] = values[field].transpose([layout.index(axis) for axis in axes])
            sizes = " x ".join(str(lengths[axis]) for axis in layout)
            notes.append(f"Read {field} as a {sizes} grid in the order [{', '.join(layout)}].")
        meshgrid = np.meshgrid(*(values[axis] for axis in axes), indexing="ij", copy=False)
        values.update(zip(axes, meshgrid, strict=True))
    else:
        raise InputError(
            f"the arrays have incompatible shapes: {', '.join(map(str, arrays.values()))}. "
            "Give them all one shape, or make every axis a vector. " + _COMPONENT_HINT
        )
    numbers = {name: array.ravel() for name, array in values.items()}
    row_count = len(next(iter(numbers.values())))
    numbers |= {axis: np.full(row_count, value) for axis, value in scalars.items()}
    return Columns(
        numbers,
        np.arange(row_count),
        lambda name, row: f"position {row}, array {quote_text(arrays[name].label)}",
        arrays["t"].epoch if "t" in arrays else None,
        units={name: unit for name, array in arrays.items() if (unit := _get_unit(array))},
        labels={name: array.label for name, array in arrays.items()},
    )


def _get_unit(array: LabeledArray) -> str:
    """Return the unit of a numeric `array`: "h" for "h since ignition" or the label "t [h]"."""
    if array.values.dtype.kind in "Mm":
        return ""
    label_unit = extract_unit(array.label)
    is_index = not label_unit.strip("0123456789:., ")
    return array.unit.partition(" since ")[0] or ("" if is_index else label_unit)


def _check_meshgrid_order(
    values: dict[str, np.ndarray], order: Sequence[str], arrays: dict[str, LabeledArray]
) -> None:
    """Raise InputError if an axis' array is constant along its dimension in `order`."""
    for dimension, axis in enumerate(order):
        coordinate = values[axis]
        if coordinate.ndim == len(order) > 1 and not np.ptp(coordinate, axis=dimension).any():
            raise InputError(
                f"`axes` puts {axis} along dimension {dimension + 1}, but array {arrays[axis]} is "
                "constant along it. Correct `axes` or remove it: meshgrid arrays need none."
            )


def _infer_layout(
    field: LabeledArray, lengths: dict[str, int], order: Sequence[str] | None
) -> Sequence[str]:
    """Return the permutation of the axes whose `lengths` equal the shape of `field`."""
    shape = field.values.squeeze().shape
    layouts = [
        layout
        for layout in permutations(lengths)
        if tuple(lengths[axis] for axis in layout) == shape
    ]
    if order and tuple(order) in layouts:
        return order
    if not order and len(layouts) == 1:
        return layouts[0]
    sizes = ", ".join(f"{axis} has {length}" for axis, length in lengths.items()) or "one each"
    options = " or ".join(f"`axes: [{', '.join(layout)}]`" for layout in layouts[:2])
    if not layouts:
        raise InputError(
            f"array {field} does not match the lengths of the axes ({sizes}). Give it one "
            "dimension per axis for a grid, or give all arrays one length for scattered points. "
            + _COMPONENT_HINT
        )
    cause = f"contradicts `axes: [{', '.join(order)}]`" if order else "is ambiguous"
    raise InputError(
        f"array {field} {cause} ({sizes} values). Give the order of its dimensions, such as "
        f"{options}."
    )
