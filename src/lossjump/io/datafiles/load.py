"""Load the problem's columns from any kind of source."""

from functools import partial
from pathlib import Path

from lossjump.errors import InputError
from lossjump.io.datafiles import arrays, hdf5, limits, mesh, netcdf, workbook
from lossjump.io.datafiles.columns import Columns, ColumnSpec, quote_all, quote_text
from lossjump.io.datafiles.grid import flatten_arrays
from lossjump.io.datafiles.source import HDF5_SUFFIXES, DataSource
from lossjump.io.datafiles.subprocess_reader import FileFormat
from lossjump.io.datafiles.table import read_table
from lossjump.io.datafiles.text import read_text_table

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
_ARRAY_FORMATS = {
    ".npz": FileFormat("an NPZ file", arrays.load_npz, requires_isolation=False),
    ".mat": FileFormat("a MAT file", arrays.load_mat, "hdf5"),
    **dict.fromkeys(HDF5_SUFFIXES, FileFormat("an HDF5 file", hdf5.load_hdf5, "hdf5")),
    **dict.fromkeys(
        (".nc", ".nc4", ".cdf"), FileFormat("a NetCDF file", netcdf.load_netcdf, "netcdf")
    ),
    **dict.fromkeys(mesh.SUFFIXES, FileFormat("a mesh", mesh.load_mesh, "mesh")),
}


def load_columns(
    source: DataSource, base_directory: Path, spec: ColumnSpec, notes: list[str]
) -> Columns:
    """Return the columns of `source` that `spec` names, appending each interpretation to `notes`.

    A file's path is relative to `base_directory`.
    """
    _validate_option_names(source, spec)
    if source.table is not None:
        from lossjump.io.datafiles.in_memory import load_table  # pandas is slow to import

        loaded = load_table(source.table, spec, source.decimal, notes)
        return flatten_arrays(loaded, spec.axes, source.axes, notes)
    path = base_directory / source.file
    if not path.is_file():
        raise InputError("no such file. Give its path relative to the problem file.")
    limits.check_size(path.stat().st_size, limits.MAX_FILE_BYTES, "bytes")
    suffix = path.suffix.lower()
    for option, suffixes in (
        ("axes", _ARRAY_FORMATS),
        ("decimal", _TEXT_SUFFIXES + workbook.SUFFIXES),
        ("encoding", _TEXT_SUFFIXES),
        ("sheet", workbook.SUFFIXES),
    ):
        if getattr(source, option) and suffix not in suffixes:
            notes.append(f"Ignored `{option}`: it does not apply to this type of file.")
    if suffix in _ARRAY_FORMATS:
        return flatten_arrays(
            _ARRAY_FORMATS[suffix].read(path, spec, notes), spec.axes, source.axes, notes
        )
    if suffix in _TEXT_SUFFIXES:
        return read_text_table(path, source, spec, notes)
    if suffix in workbook.SUFFIXES:
        file_format = FileFormat(
            "a workbook", partial(workbook.load_workbook, sheet=source.sheet), "excel"
        )
        return read_table(file_format.read(path, spec, notes), spec, source.decimal, notes, "\t")
    raise InputError(
        f"the file type {quote_text(suffix)} is not read. "
        f"Save it as one of {', '.join([*_TEXT_SUFFIXES, *workbook.SUFFIXES, *_ARRAY_FORMATS])}."
    )


def _validate_option_names(source: DataSource, spec: ColumnSpec) -> None:
    """Raise InputError if `source.columns` or `source.axes` has a name that is not in `spec`."""
    names = [*spec.axes, *spec.fields]
    if unknown_names := [name for name in source.columns if name not in names]:
        raise InputError(
            f"`columns` has {quote_all(unknown_names)} where one of {', '.join(names)} belongs. "
            "Write `columns: {name in the problem: name in the file}`."
        )
    order = source.axes or ()
    if len(set(order) & set(spec.axes)) < len(order):
        raise InputError(
            f"`axes` lists {quote_all(order)}. List {', '.join(spec.axes)} once each, in the "
            "order of the grid's dimensions."
        )
