"""FileFormat reports crashes, missing libraries and library errors; MAT 7.3 dispatches to HDF5."""

import os
import sys

import h5py
import numpy as np
import pytest
from reader_helpers import assert_linear_field, read_rows
from scipy.io import savemat

from lossjump.errors import InputError
from lossjump.io.datafiles.subprocess_reader import FileFormat

x, t = np.array([1.0, 2, 3]), np.array([4.0, 5, 7])
U = 10 * x[:, None] + t


def test_mat_7_3_is_column_major(tmp_path, in_process_readers):
    path = tmp_path / "a.mat"
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in {"x": x[None], "t": t[None], "u": U.T, "s": x}.items():
            file[name] = values
            file[name].attrs["MATLAB_class"] = np.bytes_("char" if name == "s" else "double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    assert_linear_field(read_rows(path, axes=("x", "t")), 9)
    with pytest.raises(InputError, match="of class char"):
        read_rows(path, columns={"u": "s"})


@pytest.mark.parametrize("suffix", ["xlsx", "vtu", "vtk", "msh", "xdmf", "h5", "nc", "mat"])
def test_file_of_another_format_is_refused(tmp_path, in_process_readers, suffix):
    (tmp_path / f"a.{suffix}").write_text("x,t,u\n1,2,3\n")
    with pytest.raises(InputError, match="cannot be read as"):
        read_rows(tmp_path / f"a.{suffix}")


def test_reader_crash_raises_input_error(tmp_path):
    path = tmp_path / "a.mat"
    savemat(path, {"x": x, "t": t[:2], "u": U[:, :2]})
    assert_linear_field(read_rows(path), 6)
    # scipy looks this type code up in a table without a check.
    content = bytearray(path.read_bytes())
    content[content.index(x.tobytes()) - 8 : content.index(x.tobytes()) - 6] = b"\xff\xff"
    path.write_bytes(content)
    with pytest.raises(InputError, match="cannot be read as a MAT file"):
        read_rows(path)


@pytest.mark.parametrize(
    ("suffix", "package", "extra"),
    [
        ("xlsx", "python_calamine", "excel"),
        ("vtu", "vtkmodules.vtkIOXML", "mesh"),
        ("ply", "meshio", "mesh"),
        ("h5", "h5py", "hdf5"),
        ("nc", "netCDF4", "netcdf"),
    ],
)
def test_missing_library_names_its_extra(
    tmp_path, monkeypatch, in_process_readers, suffix, package, extra
):
    monkeypatch.setitem(sys.modules, package, None)
    (tmp_path / f"a.{suffix}").touch()
    with pytest.raises(InputError, match=f"extra `{extra}`"):
        read_rows(tmp_path / f"a.{suffix}")


def test_file_format_error_quotes_library_reason(tmp_path):
    reason = "the compression filter with the identifier 32001 is not available in this build"

    def raise_library_error(path, spec, notes):
        raise OSError(reason)

    with pytest.raises(InputError, match=reason) as error:
        FileFormat("an HDF5 file", raise_library_error, requires_isolation=False).read(
            tmp_path, None, []
        )
    assert "damaged" not in str(error.value)


def load_with_native_output(path, spec, notes):
    os.write(1, b"a native library's log line\n")
    notes.append("a note")
    return path.name


def test_subprocess_result_survives_native_output(tmp_path):
    notes = []
    assert (
        FileFormat("a file", load_with_native_output).read(tmp_path, None, notes) == tmp_path.name
    )
    assert notes == ["a note"]
