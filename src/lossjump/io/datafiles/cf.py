"""Apply the CF conventions' attributes for missing and packed values, in NetCDF and HDF5."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_MASK_ATTRIBUTES = ("_FillValue", "missing_value", "valid_range", "valid_min", "valid_max")
_PACKING_ATTRIBUTES = ("scale_factor", "add_offset")


def get_text_attribute(attributes: Mapping[str, Any], name: str) -> str:
    """Return `attributes[name]` as a string, or "" if it is absent."""
    values = np.ravel(attributes.get(name, "")).tolist()
    value = values[0] if values else ""
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()


def decode_values(
    stored: np.ndarray, attributes: Mapping[str, Any], default_fill_value: Any = None
) -> np.ndarray:
    """Return `stored * scale_factor + add_offset`, with NaN for missing and invalid values.

    Args:
        stored: The values as they are in the file. They are returned as they are if they are not
            real numbers, or if no attribute changes them.
        attributes: The array's attributes.
        default_fill_value: The value of unwritten entries if there is no `_FillValue`. It does not
            apply to bytes, all of whose values are plausible data.
    """
    if stored.dtype.kind not in "fiu":
        return stored
    numbers = {}
    if default_fill_value is not None and stored.itemsize > 1:
        numbers["_FillValue"] = np.ravel(default_fill_value)
    for name in (*_MASK_ATTRIBUTES, *_PACKING_ATTRIBUTES):
        if (value := np.ravel(attributes.get(name, ""))).dtype.kind in "fiu":
            numbers[name] = value
    if stored.dtype.kind == "i" and get_text_attribute(attributes, "_Unsigned").lower() == "true":
        signed, unsigned = stored.dtype, stored.dtype.str.replace("i", "u")
        stored = stored.astype(unsigned)
        for name in numbers.keys() & _MASK_ATTRIBUTES:
            if numbers[name].dtype.kind == "i":
                numbers[name] = numbers[name].astype(signed).astype(unsigned)
    elif stored.dtype.kind == "f":  # a float64 marker such as -999.9 is rounded in float32 data
        with np.errstate(over="ignore"):
            for name in numbers.keys() & _MASK_ATTRIBUTES:
                numbers[name] = numbers[name].astype(stored.dtype)

    is_packed = not numbers.keys().isdisjoint(_PACKING_ATTRIBUTES)
    values = stored
    if is_packed:
        scale, offset = numbers.get("scale_factor", [1])[0], numbers.get("add_offset", [0])[0]
        values = stored.astype(float) * scale + offset
    is_missing = np.zeros(stored.shape, bool)
    for name in ("_FillValue", "missing_value"):
        is_missing |= np.isin(stored, numbers.get(name, []))
    for name, index, is_beyond in (("valid_min", 0, np.less), ("valid_max", -1, np.greater)):
        if (bounds := numbers.get("valid_range", numbers.get(name))) is not None:
            # Floating-point bounds on packed integers are in the unpacked unit.
            is_unpacked = bounds.dtype.kind == "f" and stored.dtype.kind != "f"
            is_missing |= is_beyond(values if is_unpacked else stored, bounds[index])
    return np.where(is_missing, np.nan, values) if is_missing.any() else values
