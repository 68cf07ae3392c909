"""Mesh files, as their formats' own libraries write them, give each value at its own point."""

import sys

import gmsh
import meshio
import numpy as np
import pytest
import reader_helpers
from numpy.testing import assert_allclose, assert_array_equal
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkCommonCore import vtkStringArray
from vtkmodules.vtkCommonDataModel import vtkImageData
from vtkmodules.vtkFiltersCore import vtkAppendFilter, vtkProbeFilter
from vtkmodules.vtkFiltersParallel import vtkExtractUnstructuredGridPiece
from vtkmodules.vtkIOLegacy import vtkDataSetWriter
from vtkmodules.vtkIOXML import vtkXMLUnstructuredGridWriter

from lossjump.errors import InputError
from lossjump.io.datafiles import mesh
from lossjump.io.datafiles.read import DataReader
from lossjump.io.datafiles.source import DataSource

pytestmark = pytest.mark.usefixtures("in_process_readers")

CORNERS = np.array([[0.0, 0, 0], [3, 0, 0], [0, 3, 0], [3, 3, 0]])
TRIANGLES = [("triangle", np.array([[0, 1, 2], [1, 3, 2]], np.int32))]
GRADIENT = np.array([1, 10, 100])  # of the test field, along x, y and t


def read_rows(path, axes="xy", fields="u", **options):
    return reader_helpers.read_rows(path, axes, fields, **options)


def assert_linear_field(rows, point_count):
    assert len(np.unique(rows.points, axis=0)) == point_count
    expected = rows.points @ GRADIENT[: rows.points.shape[1]]
    assert_allclose(rows.values[:, 0], expected, rtol=0, atol=1e-11)


def add_vtk_array(collection, name, values):
    array = numpy_to_vtk(np.asarray(values), deep=True)
    array.SetName(name)
    collection.AddArray(array)


def create_vtk_image(width, height=4):
    """Return a grid with u = x + 10y at its points, and c likewise at its cells' centres."""
    image = vtkImageData()
    image.SetDimensions(width, height, 1)
    image.SetSpacing(0.1, 0.1, 1)
    u = 0.1 * np.arange(width) + np.arange(height)[:, None]
    add_vtk_array(image.GetPointData(), "u", u.ravel())
    add_vtk_array(image.GetCellData(), "c", u[:-1, :-1].ravel() + 0.55)
    return image


def write_vtu(path, dataset, *settings, piece_count=1):
    converter = vtkAppendFilter()
    converter.SetOutputPointsPrecision(converter.DOUBLE_PRECISION)
    converter.AddInputData(dataset)
    splitter = vtkExtractUnstructuredGridPiece()
    splitter.SetInputConnection(converter.GetOutputPort())
    writer = vtkXMLUnstructuredGridWriter()
    writer.SetInputConnection((splitter if piece_count > 1 else converter).GetOutputPort())
    writer.SetNumberOfPieces(piece_count)
    return run_vtk_writer(writer, path, settings)


def write_legacy_vtk(path, dataset, *settings):
    writer = vtkDataSetWriter()
    writer.SetInputData(dataset)
    return run_vtk_writer(writer, path, settings)


def run_vtk_writer(writer, path, settings):
    for setting in settings:
        getattr(writer, setting)()
    writer.SetFileName(str(path))
    assert writer.Write()
    return path


@pytest.mark.parametrize(
    "settings",
    [
        (),
        ("EncodeAppendedDataOff",),
        ("EncodeAppendedDataOff", "SetCompressorTypeToNone", "SetHeaderTypeToUInt64"),
        ("SetDataModeToBinary",),
        ("SetDataModeToAscii",),
        ("SetCompressorTypeToLZ4",),
    ],
)
def test_vtu_reads_in_every_encoding_and_size(tmp_path, settings):
    for width in (*range(2, 14), 1500):  # the last spans several compressed blocks
        path = write_vtu(tmp_path / "ä b.vtu", create_vtk_image(width), *settings)
        assert_linear_field(read_rows(path), 4 * width)
        assert_linear_field(read_rows(path, fields="c"), 3 * (width - 1))


def test_vtu_reads_every_piece(tmp_path):
    image = create_vtk_image(9)
    image.SetSpacing(1, 1, 1)  # the splitter stores float32 points
    path = write_vtu(tmp_path / "a.vtu", image, piece_count=3)
    assert path.read_bytes().count(b"<Piece ") == 3
    for field, point_count in (("u", 36), ("c", 24)):
        rows = read_rows(path, fields=field)
        assert len(np.unique(rows.points, axis=0)) == point_count
        assert_allclose(rows.values[:, 0], rows.points @ [0.1, 1])


@pytest.mark.parametrize("settings", [(), ("SetFileTypeToBinary",)])
def test_legacy_vtk_reads_structured_grid_and_time(tmp_path, settings):
    image, title = create_vtk_image(5), vtkStringArray()
    title.SetName("title")
    title.InsertNextValue("run 1")
    image.GetFieldData().AddArray(title)
    add_vtk_array(image.GetFieldData(), "TimeValue", [0.5])
    rows = read_rows(write_legacy_vtk(tmp_path / "a.vtk", image, *settings), "xyt")
    assert len(rows) == 20
    assert_array_equal(rows.points[:, 2], 0.5)
    assert_allclose(rows.values[:, 0], rows.points @ [1, 10, 0])


def test_vtu_skips_resampled_points_outside_the_source(tmp_path):
    probe = vtkProbeFilter()
    probe.SetSourceData(create_vtk_image(3))
    probe.SetInputData(create_vtk_image(6))
    probe.Update()
    assert_linear_field(read_rows(write_vtu(tmp_path / "a.vtu", probe.GetOutput())), 12)


@pytest.mark.parametrize("suffix", [".vtu", ".vtk"])
def test_truncated_vtk_error_quotes_library_reason(tmp_path, suffix):
    write = write_vtu if suffix == ".vtu" else write_legacy_vtk
    path = write(tmp_path / f"a{suffix}", create_vtk_image(30))
    content = path.read_bytes()
    for lost_byte_count in range(148, 153):  # within a number, and between two
        path.write_bytes(content[:-lost_byte_count])
        with pytest.raises(InputError, match=r"cannot be read as a mesh \(ValueError: \w+"):
            read_rows(path)


@pytest.fixture
def write_msh(tmp_path):
    """Return a function that writes steps of u = x + 10y + 100t on a mesh with shuffled tags."""

    def write_steps(times, kind="NodeData", version=None, binary=False, has_unsaved_node=False):
        gmsh.initialize(readConfigFiles=False, interruptible=False)
        try:
            gmsh.option.setNumber("General.Terminal", 0)
            gmsh.option.setNumber("Mesh.Binary", binary)
            if version:
                gmsh.option.setNumber("Mesh.MshFileVersion", version)
            surface = gmsh.model.addDiscreteEntity(2)
            tags, cells = np.array([40, 7, 12, 3]), TRIANGLES[0][1]
            gmsh.model.mesh.addNodes(2, surface, tags, CORNERS.ravel())
            gmsh.model.mesh.addElementsByType(surface, 2, [9, 5], tags[cells].ravel())
            view = gmsh.view.add("u")
            if has_unsaved_node:  # one that is in no physical group
                gmsh.model.addPhysicalGroup(2, [surface])
                gmsh.model.mesh.addNodes(0, gmsh.model.addDiscreteEntity(0), [8], [9, 9, 0])
                gmsh.view.addHomogeneousModelData(view, 0, "", "NodeData", [8], [-1.0])
            for index, (step, time) in enumerate(times.items()):
                u = CORNERS @ [1, 10, 0] + 100 * (time or index)
                data_tags, values = {
                    "NodeData": (tags, u),
                    "ElementData": ([9, 5], u[cells].mean(axis=1)),
                    "ElementNodeData": ([9, 5], u[cells].ravel()),
                }[kind]
                gmsh.view.addHomogeneousModelData(view, step, "", kind, data_tags, values, time, 1)
            gmsh.view.write(view, str(tmp_path / "a.msh"))
        finally:
            gmsh.finalize()
        return tmp_path / "a.msh"

    return write_steps


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("version", [2.2, 4.1, None])
@pytest.mark.parametrize(
    ("kind", "point_count"), [("NodeData", 4), ("ElementData", 2), ("ElementNodeData", 4)]
)
def test_msh_values_follow_tags_and_times(write_msh, kind, point_count, version, binary):
    assert_linear_field(read_rows(write_msh({0: 0}, kind, version, binary)), point_count)
    path = write_msh({0: 0, 1: 0.25, 4: 2}, kind, version, binary)
    assert_linear_field(read_rows(path, "xyt"), 3 * point_count)


def test_msh_skips_values_outside_the_physical_groups(write_msh):
    rows = read_rows(write_msh({0: 0}, has_unsaved_node=True))
    assert_linear_field(rows, 4)
    assert "Skipped values of 'u' whose tags are not in the saved mesh." in rows.notes


def test_msh_time_steps_require_a_time_axis(write_msh):
    path = write_msh({0: 0, 1: 0.25})
    for axes, options in (("xy", {}), ("xyt", {"at": {"t": "0"}})):
        with pytest.raises(InputError, match="holds 2 time steps"):
            read_rows(path, axes, **options)
    assert len(DataReader(path.parent, "xy").read_points(path, None)) == 4


def test_msh_single_step_at_zero_has_no_time(write_msh):
    assert_linear_field(read_rows(write_msh({0: 2}), "xyt"), 4)
    with pytest.raises(InputError, match="for t"):
        read_rows(write_msh({0: 0}), "xyt")
    with pytest.raises(InputError, match="several steps at the time 0"):
        read_rows(write_msh({0: 0, 1: 0}), "xyt")


def test_msh_reader_runs_no_gmsh_script(write_msh):
    path = write_msh({0: 0})
    script = 'View[0].Name = "renamed";\n'
    path.with_suffix(".msh.opt").write_text(script)
    assert_linear_field(read_rows(path), 4)
    path.write_text(script)
    with pytest.raises(InputError, match=r"first line is not \$MeshFormat"):
        read_rows(path)


def test_truncated_msh_is_refused(write_msh):
    path = write_msh({0: 0})
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="cannot be read as a mesh"):
        read_rows(path)


def test_msh_names_missing_system_libraries(write_msh, tmp_path, monkeypatch):
    path = write_msh({0: 0})
    (tmp_path / "gmsh.py").write_text("raise OSError('libGLU.so.1: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "gmsh")
    with pytest.raises(InputError, match=r"libGLU\.so\.1.*apt-get install"):
        read_rows(path)


@pytest.mark.parametrize("suffix", mesh.SUFFIXES)
def test_mesh_reads_meshio_output_for_every_suffix(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    source = meshio.Mesh(CORNERS, TRIANGLES, {"u": CORNERS @ [1, 10, 0]})
    source.write(path, file_format="gmsh" if suffix == ".msh" else None)
    assert_linear_field(read_rows(path), 4)


@pytest.mark.parametrize("name", ["a.vtu", "a.vtk", "a.xdmf", "a.med"])
def test_mesh_reads_vectors_and_cell_values(tmp_path, name):
    path = tmp_path / name
    meshio.Mesh(CORNERS, TRIANGLES, {"U": 2 * CORNERS}, {"p": [np.array([7.0, 8])]}).write(path)
    rows = read_rows(path, "xyt", "uvp", columns={"u": "U[0]", "v": "U[1]"}, at={"t": "1/2"})
    assert rows.points.tolist() == [[*point, 0.5] for point in [[1, 1], [2, 2], *CORNERS[:, :2]]]
    assert_array_equal(rows.values[:2], [[np.nan, np.nan, 7], [np.nan, np.nan, 8]])
    assert_array_equal(rows.values[2:], np.c_[2 * CORNERS[:, :2], [np.nan] * 4])
    with pytest.raises(InputError, match=r"duplicate arrays for u: 'U\[0\]', 'U\[1\]'"):
        read_rows(path)
    with pytest.raises(InputError, match="extends along its y"):
        read_rows(path, "x", "p")


def test_tecplot_with_several_zones_is_refused(tmp_path):
    path = tmp_path / "a.tec"
    meshio.Mesh(CORNERS, TRIANGLES, {"u": CORNERS[:, 0]}).write(path)
    text = path.read_text()
    path.write_text(text + text[text.index("ZONE") :])
    with pytest.raises(InputError, match="has 2 zones"):
        read_rows(path)


def test_xdmf_time_series_is_refused_with_its_cause(tmp_path):
    with meshio.xdmf.TimeSeriesWriter(tmp_path / "a.xdmf", data_format="XML") as writer:
        writer.write_points_cells(CORNERS, TRIANGLES)
        writer.write_data(0.5, point_data={"u": CORNERS[:, 0]})
    with pytest.raises(InputError, match="is a time series"):
        read_rows(tmp_path / "a.xdmf")


def test_list_files_includes_xdmf_heavy_data(tmp_path):
    meshio.Mesh(CORNERS, TRIANGLES).write(tmp_path / "a b.xdmf")
    assert DataSource(file="a b.xdmf").list_files(tmp_path) == sorted(
        tmp_path.iterdir(), reverse=True
    )
