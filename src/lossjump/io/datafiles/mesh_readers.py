"""Read mesh files with their formats' libraries: VTK, Gmsh, and meshio for the others."""

import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from xml.etree import ElementTree

import numpy as np

from lossjump.errors import InputError

_GMSH_HEADERS = (b"$MeshFormat", b"$Comments", b"$NOD")
_GMSH_DEBIAN_PACKAGES = "libgl1 libglu1-mesa libgomp1 libxcursor1 libxft2 libxinerama1"


@dataclass(frozen=True)
class Snapshot:
    """A mesh and its values at one time.

    Attributes:
        points: Coordinates, of shape (point_count, dimension).
        connectivity: The point indices of all cells, concatenated.
        cell_sizes: Each cell's number of points.
        point_data: Arrays with one row per point. NaN is a missing value.
        cell_data: Arrays with one row per cell.
        time: None if the file does not record it.
        notes: What the reader skipped.
    """

    points: np.ndarray
    connectivity: np.ndarray
    cell_sizes: np.ndarray
    point_data: dict[str, np.ndarray]
    cell_data: dict[str, np.ndarray]
    time: float | None = None
    notes: list[str] = field(default_factory=list)

    def average_over_cells(self, point_values: np.ndarray) -> np.ndarray:
        """Return the mean of the vector `point_values` over each cell's points."""
        cell_count = len(self.cell_sizes)
        cell_indices = np.repeat(np.arange(cell_count), self.cell_sizes)
        sums = np.bincount(cell_indices, point_values[self.connectivity], cell_count)
        return sums / np.where(self.cell_sizes, self.cell_sizes, np.nan)


def _flatten_cells(blocks: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the connectivity and cell sizes of `blocks`, each (cell_count, points_per_cell)."""
    connectivity = np.concatenate([np.empty(0), *(block.ravel() for block in blocks)])
    sizes = np.concatenate([np.empty(0), *(np.full(len(b), b.shape[1]) for b in blocks)])
    return connectivity.astype(int), sizes.astype(int)


def _get_time(field_data: Mapping[str, Any]) -> float | None:
    times = [value for name, value in field_data.items() if name.lower() in ("timevalue", "time")]
    return float(np.ravel(times[0])[0]) if times else None


@contextmanager
def _copy_to_temporary_file(path: Path) -> Iterator[str]:
    with TemporaryDirectory() as directory:
        yield str(shutil.copyfile(path, Path(directory, f"mesh{path.suffix.lower()}")))


def _read_vtu(path: Path) -> list[Snapshot]:
    from vtkmodules.vtkIOXML import vtkXMLUnstructuredGridReader

    reader = vtkXMLUnstructuredGridReader()
    dataset = _run_vtk_reader(reader, str(path))
    if (step_count := reader.GetNumberOfTimeSteps()) > 1:
        raise InputError(f"the file holds {step_count} time steps. Save one step per file.")
    return [_convert_vtk_dataset(dataset)]


def _read_legacy_vtk(path: Path) -> list[Snapshot]:
    from vtkmodules.vtkIOLegacy import vtkDataSetReader

    reader = vtkDataSetReader()
    for kind in ("Scalars", "ColorScalars", "Vectors", "Normals", "Tensors", "Fields"):
        getattr(reader, f"ReadAll{kind}On")()
    with _copy_to_temporary_file(path) as filename:
        # Without a final newline, VTK returns uninitialised memory for a truncated ASCII array.
        with Path(filename).open("ab") as file:
            file.write(b"\n")
        return [_convert_vtk_dataset(_run_vtk_reader(reader, filename))]


def _run_vtk_reader(reader: Any, filename: str) -> Any:
    """Return the dataset in `filename`. VTK only logs its errors, so raise the first of them."""
    from vtkmodules.vtkCommonCore import vtkOutputWindow, vtkStringOutputWindow

    log = vtkStringOutputWindow()
    vtkOutputWindow.SetInstance(log)
    reader.SetFileName(filename)
    reader.Update()
    if log.GetOutput() or reader.GetOutput() is None:
        first_message = log.GetOutput().strip().partition("\n\n")[0]
        raise ValueError(re.sub(r"^.*, line \d+\n(vtk\w+ \(\w+\): )?", "", first_message))
    return reader.GetOutput()


def _convert_vtk_dataset(dataset: Any) -> Snapshot:
    from vtkmodules.util.numpy_support import vtk_to_numpy
    from vtkmodules.vtkFiltersCore import vtkAppendFilter

    time = _get_time(_convert_vtk_arrays(dataset.GetFieldData()))
    if not dataset.GetNumberOfPoints():
        return Snapshot(np.empty((0, 3)), *_flatten_cells([]), {}, {})
    if not dataset.IsA("vtkUnstructuredGrid"):
        converter = vtkAppendFilter()
        converter.SetOutputPointsPrecision(converter.DOUBLE_PRECISION)
        converter.AddInputData(dataset)
        converter.Update()
        dataset = converter.GetOutput()
    connectivity, cell_sizes = _flatten_cells([])
    if dataset.GetNumberOfCells():
        connectivity = vtk_to_numpy(dataset.GetCells().GetConnectivityArray())
        cell_sizes = np.diff(vtk_to_numpy(dataset.GetCells().GetOffsetsArray()))
    point_data = _convert_vtk_arrays(dataset.GetPointData())
    cell_data = _convert_vtk_arrays(dataset.GetCellData())
    _mask_vtk_arrays(point_data, dataset.GetPointData().HIDDENPOINT)
    _mask_vtk_arrays(cell_data, dataset.GetCellData().HIDDENCELL)
    points = vtk_to_numpy(dataset.GetPoints().GetData())
    return Snapshot(points, connectivity, cell_sizes, point_data, cell_data, time)


def _convert_vtk_arrays(collection: Any) -> dict[str, np.ndarray]:
    """Return the named numeric arrays of the vtkFieldData `collection`."""
    from vtkmodules.util.numpy_support import vtk_to_numpy

    arrays = map(collection.GetAbstractArray, range(collection.GetNumberOfArrays()))
    return {
        array.GetName(): vtk_to_numpy(array)
        for array in arrays
        if array.IsA("vtkDataArray") and not array.IsA("vtkBitArray") and array.GetName()
    }


def _mask_vtk_arrays(arrays: dict[str, np.ndarray], hidden_flag: int) -> None:
    """Set NaN where VTK stores placeholders: in blanked entries and outside a resampled mesh."""
    is_hidden = (arrays.pop("vtkGhostType", 0) & hidden_flag) != 0
    is_invalid = is_hidden | (arrays.pop("vtkValidPointMask", 1) == 0)
    if np.any(is_invalid):
        for name, array in arrays.items():
            arrays[name] = np.where(is_invalid, np.nan, array.T).T


def _read_msh(path: Path) -> list[Snapshot]:
    with path.open("rb") as file:
        header = file.readline(100)
    if header.lstrip().startswith(b"("):  # ANSYS Fluent uses the same suffix
        return _read_with_meshio(path, "ansys")
    if not header.startswith(_GMSH_HEADERS):  # Gmsh would execute the file as a script
        raise ValueError("the first line is not $MeshFormat")
    try:
        import gmsh
    except OSError as error:
        raise InputError(
            f"the package gmsh cannot load a system library ({error}). On Debian or Ubuntu, run "
            f"`apt-get install {_GMSH_DEBIAN_PACKAGES}`."
        ) from error

    gmsh.initialize(readConfigFiles=False, interruptible=False)
    try:
        gmsh.option.setNumber("General.Terminal", 0)
        with _copy_to_temporary_file(path) as filename:  # Gmsh would execute an adjacent .opt file
            gmsh.merge(filename)
        return _convert_gmsh_model(gmsh)
    finally:
        gmsh.finalize()


def _convert_gmsh_model(gmsh: Any) -> list[Snapshot]:
    """Return the snapshots of Gmsh's current model. ElementNodeData gets snapshots of its own."""
    node_tags, coordinates, _ = gmsh.model.mesh.getNodes()
    _, tags_by_type, nodes_by_type = gmsh.model.mesh.getElements()
    element_tags = np.concatenate([np.empty(0, node_tags.dtype), *tags_by_type])
    blocks = [
        _find_tag_indices(node_tags, nodes).reshape(len(tags), -1)
        for tags, nodes in zip(tags_by_type, nodes_by_type, strict=True)
    ]
    mesh = Snapshot(coordinates.reshape(-1, 3), *_flatten_cells(blocks), {}, {})
    snapshots: dict[tuple[float, bool], Snapshot] = {}
    for name, kind, tags, rows, time, component_count in _read_gmsh_steps(gmsh):
        # With physical groups, Gmsh saves only their part of the mesh, but all values of a view.
        mesh_tags = node_tags if kind == "NodeData" else element_tags
        is_in_mesh = np.isin(tags, mesh_tags)
        if not is_in_mesh.all():
            mesh.notes.append(f"Skipped values of {name!r} whose tags are not in the saved mesh.")
        if not is_in_mesh.any():
            continue
        is_discontinuous = kind == "ElementNodeData"
        if (time, is_discontinuous) not in snapshots:
            geometry = _duplicate_shared_points(mesh) if is_discontinuous else mesh
            snapshots[time, is_discontinuous] = replace(
                geometry, point_data={}, cell_data={}, time=time
            )
        snapshot = snapshots[time, is_discontinuous]
        indices = _find_tag_indices(mesh_tags, tags[is_in_mesh])
        rows = list(compress(rows, is_in_mesh))
        if is_discontinuous:
            sizes, starts = mesh.cell_sizes[indices], mesh.cell_sizes.cumsum() - mesh.cell_sizes
            if not np.array_equal([len(row) for row in rows], sizes * component_count):
                raise InputError(
                    f"the view {name!r} is of another order than its elements, so its values are "
                    "not at their nodes. Save it as NodeData."
                )
            indices = np.concatenate(list(map(np.arange, starts[indices], starts[indices] + sizes)))
        arrays, row_count = snapshot.point_data, len(snapshot.points)
        if kind == "ElementData":
            arrays, row_count = snapshot.cell_data, len(element_tags)
        array = arrays.setdefault(name, np.full((row_count, component_count), np.nan))
        previous, values = array[indices], np.concatenate(rows).reshape(-1, component_count)
        if np.any((previous != values) & ~np.isnan(previous)):
            raise InputError(
                f"the view {name!r} has several steps at the time {time:g}. Save one step, or "
                "give each step its time."
            )
        array[indices] = values
    if all(time == 0 for time, _ in snapshots):  # Gmsh writes 0 for a view that has no time
        return [replace(snapshot, time=None) for snapshot in snapshots.values()] or [mesh]
    return list(snapshots.values())


def _read_gmsh_steps(gmsh: Any) -> Iterator[tuple[str, str, np.ndarray, list, float, int]]:
    """Yield (name, kind, tags, rows, time, component_count) for each step of each view."""
    for view in gmsh.view.getTags():
        name = gmsh.view.option.getString(view, "Name")
        for step in range(int(gmsh.view.option.getNumber(view, "NbTimeStep"))):
            kind, tags, rows, time, component_count = gmsh.view.getModelData(view, step)
            if len(tags):  # step numbers may have gaps
                yield name, kind, tags, rows, time, component_count


def _duplicate_shared_points(mesh: Snapshot) -> Snapshot:
    """Return `mesh` with a copy of each point for every cell that has it."""
    points = mesh.points[mesh.connectivity]
    return replace(mesh, points=points, connectivity=np.arange(len(points)))


def _find_tag_indices(all_tags: np.ndarray, tags: np.ndarray) -> np.ndarray:
    """Return the index in `all_tags` of each of `tags`, all of which must be there."""
    order = np.argsort(all_tags)
    return order[np.searchsorted(all_tags, tags, sorter=order)]


def _read_with_meshio(path: Path, module_name: str) -> list[Snapshot]:
    import meshio

    # Unlike `meshio.read`, a format's own module raises its error instead of exiting.
    mesh = getattr(meshio, module_name).read(str(path))
    blocks = [block.data for block in mesh.cells]
    cell_data = {name: np.concatenate(arrays) for name, arrays in mesh.cell_data.items()}
    time = _get_time(mesh.field_data)
    return [Snapshot(mesh.points, *_flatten_cells(blocks), mesh.point_data, cell_data, time)]


def _read_xdmf(path: Path) -> list[Snapshot]:
    if (grid_count := len(ElementTree.parse(path).findall(".//Grid"))) > 1:
        raise InputError(
            f"the file is a time series or another collection of {grid_count} grids. Save a "
            "single grid, or one time step as .vtu."
        )
    return _read_with_meshio(path, "xdmf")


def _read_tecplot(path: Path) -> list[Snapshot]:
    # meshio would return the first zone only.
    if (zone_count := len(re.findall(rb"(?im)^\s*ZONE\b", path.read_bytes()))) > 1:
        raise InputError(f"the file has {zone_count} zones. Save a single zone, or a .vtu file.")
    return _read_with_meshio(path, "tecplot")


# Suffix -> a function that returns at least one snapshot of the file at a path.
READERS: Mapping[str, Callable[[Path], list[Snapshot]]] = {
    ".vtu": _read_vtu,
    ".vtk": _read_legacy_vtk,
    ".xdmf": _read_xdmf,
    ".xmf": _read_xdmf,
    ".msh": _read_msh,
    ".med": partial(_read_with_meshio, module_name="med"),
    ".h5m": partial(_read_with_meshio, module_name="h5m"),
    ".hmf": partial(_read_with_meshio, module_name="hmf"),
    ".ply": partial(_read_with_meshio, module_name="ply"),
    ".avs": partial(_read_with_meshio, module_name="avsucd"),
    ".tec": _read_tecplot,
}
