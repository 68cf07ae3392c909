"""Load named arrays from NPZ and MAT files."""

from functools import partial
from math import prod
from pathlib import Path
from typing import BinaryIO
from zipfile import ZipFile

import numpy as np

from lossjump.errors import InputError
from lossjump.io.datafiles.columns import ColumnSpec, quote_text
from lossjump.io.datafiles.grid import LabeledArray
from lossjump.io.datafiles.hdf5 import check_matlab_class, load_hdf5
from lossjump.io.datafiles.selection import LazyArray, select_arrays

# Major versions as scipy.io.matlab.matfile_version numbers them.
_MAT_4, _MAT_7_3 = 0, 2


def load_npz(path: Path, spec: ColumnSpec, notes: list[str]) -> dict[str, LabeledArray]:
    """Return the arrays of `path` that `spec` names. `notes` receives what was interpreted."""

    def read_member(name: str) -> np.ndarray:
        try:
            return np.lib.format.read_array(archive.open(name), allow_pickle=False)
        except ValueError as error:
            raise InputError(
                f"array {quote_text(name.removesuffix('.npy'))} cannot be read ({error}). Python "
                "objects are never unpickled. Save it as an array of floats."
            ) from error

    with ZipFile(path) as archive:
        arrays = {
            member.filename.removesuffix(".npy"): LazyArray(
                member.file_size, partial(read_member, member.filename)
            )
            for member in archive.infolist()
        }
        return select_arrays(arrays, spec, notes)


def load_mat(path: Path, spec: ColumnSpec, notes: list[str]) -> dict[str, LabeledArray]:
    """Return the variables of `path` that `spec` names. `notes` receives what was interpreted."""
    from scipy.io import matlab

    with path.open("rb") as file:
        version = matlab.matfile_version(file)[0]
        if version == _MAT_7_3:
            return load_hdf5(path, spec, notes)
        if version == _MAT_4:
            return select_arrays(_list_mat_variables(file), spec, notes)
        # `whosmat` fails on an opaque object, so each variable is listed from its own stream.
        arrays: dict[str, LazyArray] = {}
        for label, stream in matlab.varmats_from_mat(file):
            if label:  # the unnamed variable holds the contents of the opaque objects
                arrays |= _list_mat_variables(stream, label)
        return select_arrays(arrays, spec, notes)


def _list_mat_variables(stream: BinaryIO, only_label: str = "") -> dict[str, LazyArray]:
    """List the variables of `stream`. `only_label` is the name if it holds a single variable."""
    from scipy.io import matlab

    def read_variable(label: str, matlab_class: str) -> np.ndarray:
        check_matlab_class(label, matlab_class)
        return matlab.loadmat(stream, variable_names=[label])[label]

    try:
        headers = matlab.whosmat(stream)
    except TypeError:  # an opaque object has no shape
        opaque = matlab.loadmat(stream)[only_label]
        headers = [(only_label, (), opaque["_Class"].item())]
    return {
        label: LazyArray(8 * prod(map(int, shape)), partial(read_variable, label, matlab_class))
        for label, shape, matlab_class in headers
    }
