"""NetCDF and HDF5 files are decoded as netCDF4 decodes them, through groups and links."""

import h5py
import netCDF4
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal
from reader_helpers import assert_linear_field, read_rows

from lossjump.errors import InputError
from lossjump.io.datafiles.columns import ColumnSpec
from lossjump.io.datafiles.hdf5 import list_linked_files
from lossjump.io.datafiles.load import load_columns
from lossjump.io.datafiles.source import DataSource

pytestmark = pytest.mark.usefixtures("in_process_readers")

x, t = np.array([1.0, 2, 3]), np.array([4.0, 5])
U = 10 * x[:, None] + t


def read_columns(path, axes="xt"):
    return load_columns(DataSource(file=path), path.parent, ColumnSpec(axes, ["u"], {}), [])


def write_grid(group, x=x, t=t, **time_attributes):
    for name, values in (("x", x), ("t", t)):
        group.createDimension(name, len(values))
        group.createVariable(name, "f8", (name,))[:] = values
    group["t"].setncatts(time_attributes)
    group.createVariable("u", "f8", ("x", "t"))[:] = 10 * x[:, None] + t


def write_profile(path, dtype, attributes, stored, file_format="NETCDF4"):
    """Write `stored` as the raw values of u(x), and leave one more entry unwritten."""
    with netCDF4.Dataset(path, "w", format=file_format) as dataset:
        dataset.createDimension("x", len(stored) + 1)
        dataset.createVariable("x", "f8", ("x",))[:] = np.arange(len(stored) + 1)
        u = dataset.createVariable("u", dtype, ("x",), fill_value=attributes.get("_FillValue"))
        u.setncatts({name: value for name, value in attributes.items() if name != "_FillValue"})
        u.set_auto_maskandscale(False)
        u[:-1] = np.array(stored, dtype)


@pytest.mark.parametrize(
    ("name", "file_format"), [("a.nc", "NETCDF4"), ("a.nc", "NETCDF3_CLASSIC"), ("a.h5", "NETCDF4")]
)
@pytest.mark.parametrize(
    ("dtype", "attributes", "gap_count"),
    [
        ("f4", {}, 1),
        ("f8", {}, 1),
        ("i2", {}, 1),
        ("f4", {"valid_range": [-10.0, 10.0]}, 3),
        ("f8", {"valid_min": 0.0}, 2),
        ("i4", {"valid_max": np.int32(5)}, 2),
        ("f8", {"missing_value": [-99.0, 100.0]}, 3),
        ("i2", {"_FillValue": -99, "scale_factor": 0.001, "add_offset": 1.0}, 2),
        ("i2", {"scale_factor": 0.01, "valid_range": np.int16([0, 5])}, 3),
        ("i1", {"_Unsigned": "true", "_FillValue": -1, "scale_factor": 0.5}, 1),
    ],
)
def test_gaps_and_packing_match_netcdf4(tmp_path, name, file_format, dtype, attributes, gap_count):
    write_profile(tmp_path / name, dtype, attributes, [-99, 0, 5, 100], file_format)
    with netCDF4.Dataset(tmp_path / name) as dataset:
        expected = dataset["u"][:].astype(float).filled(np.nan)
    assert np.isnan(expected).sum() == gap_count
    assert_allclose(read_columns(tmp_path / name, "x").numbers["u"], expected, rtol=1e-15)


@pytest.mark.parametrize(
    ("dtype", "attributes", "stored", "expected"),
    [
        ("f4", {"missing_value": -999.9}, [-999.9, 1], [np.nan, 1]),
        ("i2", {"scale_factor": 0.5, "valid_range": [0.0, 10.5]}, [20, 22], [10, np.nan]),
    ],
)
def test_attributes_of_a_wider_type_apply(tmp_path, dtype, attributes, stored, expected):
    write_profile(tmp_path / "a.nc", dtype, attributes, stored)
    assert_array_equal(read_columns(tmp_path / "a.nc", "x").numbers["u"], [*expected, np.nan])


@pytest.mark.parametrize("name", ["a.nc", "a.h5"])
def test_bytes_have_no_default_fill_value(tmp_path, name):
    write_profile(tmp_path / name, "u1", {}, [0, 255])
    assert_array_equal(read_columns(tmp_path / name, "x").numbers["u"][:2], [0, 255])


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf", "scipy"])
def test_netcdf_from_xarray_pairs_by_dimension(tmp_path, engine):
    path, packing = tmp_path / "a.nc", {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -99}
    time = ("time", t / 64, {"units": "minutes since 2027-01-02"})
    u = np.where(U == 14, np.nan, U)
    dataset = xarray.Dataset({"u": (("time", "x"), u.T)}, {"x": x, "time": time})
    dataset.to_netcdf(path, engine=engine, encoding={"u": packing})
    rows = read_rows(path, domain={"t": (0, 10)})
    assert len(rows) == 5
    assert_array_equal(rows.values[:, 0], rows.points[:, 0] * 10 + rows.points[:, 1] * 64 / 60)
    with pytest.raises(InputError, match="vary along 'time'"):
        read_rows(path, "x")


@pytest.mark.parametrize("engine", ["netcdf4", "scipy"])
@pytest.mark.parametrize(
    "times",
    [
        np.array(["2027-01-02", "2027-01-02T00:00:00.000000001", "NaT"], "M8[ns]"),
        np.array([1, 90], "m8[m]"),
        np.array(["2027-01-02 13:00", "2027-01-02 13:05"]),
    ],
)
def test_netcdf_times_round_trip(tmp_path, engine, times):
    dataset = xarray.Dataset({"u": ("row", np.ones(len(times))), "t": ("row", times)})
    encoding = {"t": {"dtype": "f8"}} if engine == "scipy" and times.dtype.kind == "M" else {}
    dataset.to_netcdf(tmp_path / "a.nc", engine=engine, encoding=encoding)
    assert_array_equal(read_columns(tmp_path / "a.nc", "t").numbers["t"], times)


@pytest.mark.parametrize(
    ("calendar", "units", "offsets", "expected"),
    [
        ("noleap", "days since 2000-01-01", [58, 59.5], np.array([1392, 1428], "m8[h]")),
        ("360_day", "days since 2000-01-01", [59, 360], np.array([59, 360], "m8[D]")),
        ("standard", "days since 2000-01-01", [59, 60], np.array([11016, 11017], "M8[D]")),
        ("standard", "days since 0001-01-01", [719164, 719165], np.array([0, 1], "M8[D]")),
        ("julian", "days since 1970-01-01", [0, 1], np.array([13, 14], "M8[D]")),
    ],
)
def test_netcdf_calendar_decodes_to_dates_or_durations(
    tmp_path, calendar, units, offsets, expected
):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as dataset:
        write_grid(dataset, t=np.array(offsets), units=units, calendar=calendar)
    assert_array_equal(read_columns(tmp_path / "a.nc").numbers["t"], np.tile(expected, 3))


@pytest.mark.parametrize("name", ["a.nc", "a.h5"])
@pytest.mark.parametrize("units", ["minutes", "minutes since ignition"])
def test_numeric_time_keeps_its_unit(tmp_path, name, units):
    with netCDF4.Dataset(tmp_path / name, "w") as dataset:
        write_grid(dataset, units=units)
    columns = read_columns(tmp_path / name)
    assert_array_equal(columns.numbers["t"], np.tile(t, 3))
    assert columns.units == {"t": "minutes"}


@pytest.mark.parametrize("name", ["a.nc", "a.h5"])
def test_axes_come_from_the_fields_group(tmp_path, name):
    path = tmp_path / name
    with netCDF4.Dataset(path, "w") as dataset:
        write_grid(dataset.createGroup("runs/first"))
    assert_linear_field(read_rows(path))
    with netCDF4.Dataset(path, "a") as dataset:
        write_grid(dataset.createGroup("runs/second"), x=x + 7)
    with pytest.raises(InputError, match="'runs/second/u'"):
        read_rows(path)
    with netCDF4.Dataset(path, "a") as dataset:
        write_grid(dataset, x=x + 3)
    for field_path, first_x in (("/runs/second/u", 8), ("runs/first/u", 1), ("/u", 4)):
        rows = read_rows(path, columns={"u": field_path})
        assert_linear_field(rows)
        assert rows.points[0, 0] == first_x


def test_netcdf_dimensions_of_different_groups_are_not_paired(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as dataset:
        write_grid(dataset.createGroup("a"))
        write_grid(dataset.createGroup("b"), x=x + 7)
    with pytest.raises(InputError, match="vary along 'b/x'"):
        read_rows(tmp_path / "a.nc", columns={"u": "b/u", "x": "a/x"})


@pytest.mark.parametrize(
    "file_format", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA", "NETCDF4"]
)
def test_truncated_netcdf_is_refused(tmp_path, file_format):
    path = tmp_path / "a.nc"
    with netCDF4.Dataset(path, "w", format=file_format) as dataset:
        write_grid(dataset, x=np.arange(100.0))
    assert_linear_field(read_rows(path), 200)
    # In the 64-bit data format, a loss smaller than the header is not detected.
    lost_byte_count = 800 if file_format == "NETCDF3_64BIT_DATA" else 8
    path.write_bytes(path.read_bytes()[:-lost_byte_count])
    with pytest.raises(InputError, match=r"shorter than its header|cannot be read"):
        read_rows(path)


def test_hdf5_selects_by_name_path_or_member(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file["grid/x"], file["grid/t"], file["a/u"], file["b/u"] = x, t, -U, U.T
    assert_linear_field(read_rows(path, columns={"u": "/b/u", "x": "grid/x"}))
    with pytest.raises(InputError, match="'a/u', 'b/u'"):
        read_rows(path)
    with h5py.File(path, "w") as file:
        file["table"] = np.rec.fromrecords([[1, 4, 14], [2, 0.1, 20.1]], names=["x", "t", "u"])
    assert_linear_field(read_rows(path), 2)


def test_hdf5_zero_is_data(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = x
        file.create_dataset("u", data=x - 1, fillvalue=0)
    assert_array_equal(read_columns(tmp_path / "a.h5", "x").numbers["u"], [0, 1, 2])


def test_hdf5_follows_links(tmp_path):
    path, linked_path = tmp_path / "a.h5", tmp_path / "values.h5"
    with h5py.File(linked_path, "w") as file:
        file["solution"] = U
    with h5py.File(path, "w") as file:
        file["raw/position"], file["raw/t"] = x, t
        file["x"] = file["raw/position"]
        file["view/t"] = h5py.SoftLink("/raw/t")
        file["raw/root"] = h5py.SoftLink("/")
        file["unused"] = h5py.SoftLink("/deleted")
        file["u"] = h5py.ExternalLink("values.h5", "/solution")
    assert_linear_field(read_rows(path))
    assert list_linked_files(path) == [linked_path]
    linked_path.unlink()
    with pytest.raises(InputError, match=r"link to 'values\.h5:/solution'"):
        read_rows(path)
