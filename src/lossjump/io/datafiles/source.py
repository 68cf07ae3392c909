"""The schema of a data source: a file or an in-memory table, with the options for reading it."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import Field, field_validator, model_validator

from lossjump.core.schema import PositiveFloat, Settings

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")


def _is_table(value: Any) -> bool:
    """Return whether `value` is a DataFrame or a mapping to arrays.

    A problem file never yields a table, because its numbers are loaded as strings.
    """
    if not isinstance(value, Mapping):
        return hasattr(value, "columns") and hasattr(value, "iloc")
    return any(
        hasattr(column, "shape")
        or (isinstance(column, Sequence) and any(isinstance(cell, int | float) for cell in column))
        for column in value.values()
    )


class DataSource(Settings):
    """A file or an in-memory table, with the options for reading it.

    A bare path is shorthand for `file`, and a bare DataFrame or dict of arrays for `table`.
    """

    file: str = ""
    table: Any = Field(default=None, exclude=True, repr=False)
    columns: dict[str, str] = {}
    """The problem's name of an axis or field -> the name of its column or array in the file."""
    axes: tuple[str, ...] | None = None
    """The order of a grid array's dimensions, in the problem's names."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of a text file, for numbers that are ambiguous."""
    encoding: str | None = None
    """The codec of a text file, by Python's name for it."""
    sheet: str | None = None
    """The name of the sheet to read from a workbook."""
    at: dict[str, str] = {}
    """An axis that the file lacks -> its value in every row."""
    sensors: dict[str, str] = {}
    """A column -> what it measures, such as `T at x = 0.02`."""
    noise: dict[str, PositiveFloat] = {}
    """A field or sensor -> its standard deviation."""
    start: str | None = None
    """The date or clock time at which t = 0."""
    time_unit: Literal["ns", "us", "ms", "s", "min", "h", "d", "week", "year"] | None = None
    """The unit of the problem's t, to which dates and columns with another unit are converted."""
    timezone: str | None = None
    """The IANA time zone of the dates that carry no UTC offset."""
    dates: Literal["day first", "month first", "none"] | None = None
    """The order of day and month. With "none", numbers are not checked for spreadsheet dates."""

    @property
    def name(self) -> str:
        """The source's name in messages."""
        return self.file or "the table"

    def list_files(self, base_directory: Path) -> list[Path]:
        """Return `base_directory / file`, followed by the files that it links to (XDMF, HDF5)."""
        path = base_directory / self.file
        if path.suffix.lower() in HDF5_SUFFIXES and path.is_file():
            # Imported here so that the workflow's planning does not import numpy.
            from lossjump.io.datafiles.hdf5 import list_linked_files

            return [path, *list_linked_files(path)]
        if path.suffix.lower() not in (".xdmf", ".xmf") or not path.is_file():
            return [path]
        linked_names = re.findall(
            r'Format=["\'](?:HDF|Binary)["\'][^<>]*>([^<:]+)', path.read_text("utf-8", "replace")
        )
        return [path, *(path.parent / name for name in sorted(set(map(str.strip, linked_names))))]

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, timezone: str | None) -> str | None:
        try:
            return timezone and ZoneInfo(timezone).key
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError("expected an IANA time zone, such as Europe/Berlin or UTC") from None

    @field_validator("start", mode="before")
    @classmethod
    def _format_start(cls, start: Any) -> Any:
        return start.isoformat() if hasattr(start, "isoformat") else start

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, str | os.PathLike):
            value = {"file": value}
        if isinstance(value, Mapping) and isinstance(value.get("file"), str | os.PathLike):
            return {**value, "file": os.fspath(value["file"])}
        has_table_key = isinstance(value, Mapping) and "table" in value
        return {"table": value} if not has_table_key and _is_table(value) else value

    @model_validator(mode="after")
    def _validate_file_or_table(self) -> Self:
        if bool(self.file) == (self.table is not None):
            raise ValueError("expected a file's name under `file` or, in Python, a `table`")
        if not (self.file or _is_table(self.table)):
            raise ValueError("expected a DataFrame or a dict of arrays; a file goes under `file`")
        return self
