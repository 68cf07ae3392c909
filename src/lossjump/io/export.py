"""Writes the columns of `TrainedModel.predict` to a CSV, NPZ or VTU file."""

import hashlib
import io
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np

from lossjump.core.models.trained import OutsideDomainError, TrainedNetwork
from lossjump.core.pde.grids import make_cartesian_grid
from lossjump.errors import InputError
from lossjump.io.checkpoints import read_model
from lossjump.io.datafiles.limits import COORDINATE_TOLERANCE
from lossjump.io.datafiles.read import DataReader
from lossjump.io.datafiles.subprocess_reader import make_missing_dependency_error
from lossjump.io.files import hash_file, translate_write_errors, write_atomically

logger = logging.getLogger(__name__)

MAX_POINTS = 5_000_000
# The default grid has about _DEFAULT_POINT_COUNT points, with an odd number on each axis.
_DEFAULT_POINT_COUNT, _MAX_DEFAULT_AXIS_SIZE = 100_000, 201
_GRID_TOLERANCE = 1e-9  # of an axis's length, for a grid point on a cut's edge
# By dimension: the cell type, and its corners in VTK's order, as index offsets along the axes.
_SQUARE_CORNERS = [(0, 0), (1, 0), (1, 1), (0, 1)]
_CELLS: dict[int, tuple[str, list[tuple[int, ...]]]] = {
    0: ("vertex", [()]),
    1: ("line", [(0,), (1,)]),
    2: ("quad", [*_SQUARE_CORNERS]),
    3: ("hexahedron", [(*corner, level) for level in (0, 1) for corner in _SQUARE_CORNERS]),
}


@dataclass(frozen=True)
class _ExportTable:
    """A column for each axis and output. The outputs are NaN where `is_inside` is False."""

    columns: dict[str, np.ndarray]
    axes: tuple[str, ...]
    is_inside: np.ndarray
    shape: tuple[int, ...]  # of the grid, if the points are one

    def select_inside_rows(self) -> dict[str, np.ndarray]:
        """Return the columns without the points that lie in a cut."""
        return {name: column[self.is_inside] for name, column in self.columns.items()}


def export_model(
    checkpoint: Path,
    output_path: Path,
    at: Path | None = None,
    grid: dict[str, int] | None = None,
    *,
    experiment: str | None = None,
    alternative: int | None = None,
) -> None:
    """Write the predictions of the model in `checkpoint` to `output_path`.

    Args:
        checkpoint: A checkpoint file or its directory.
        output_path: Its suffix selects the format. An existing file is replaced only if it is
            empty or an unchanged earlier export.
        at: A data file with the points to evaluate, as in `--at`.
        grid: The number of grid points by axis name, as in `--grid`. It excludes `at`.
        experiment: Selects one experiment's columns, under the names in the problem file.
        alternative: Selects an entry of the verdict's `alternatives`, by its index.
    """
    encode = {".csv": _encode_csv, ".npz": _encode_npz, ".vtu": _encode_vtu}.get(
        output_path.suffix.lower()
    )
    if not encode:
        raise InputError(f"{output_path}: expected a name that ends in .csv, .npz or .vtu.")
    if at and grid:
        raise InputError("give the points with --at or with --grid, not with both.")
    for source in filter(None, (checkpoint, at)):
        if output_path.exists() and source.exists() and output_path.samefile(source):
            raise InputError(
                f"{output_path}: this is also the input. Choose another name for the output."
            )
    model = read_model(checkpoint, alternative)
    shape: tuple[int, ...] = ()
    if at:
        points = _read_points(model, at)
    else:
        points, shape = _build_grid(model, grid or {}, checkpoint)
    _check_replaceable(output_path, model)
    is_inside = model.compute_inside_mask(points, COORDINATE_TOLERANCE if at else _GRID_TOLERANCE)
    if not is_inside.any():
        raise InputError(f"{at or 'the grid'}: every point lies in a cut.")
    if at and not is_inside.all():
        logger.warning("%s: left out %d points that lie in a cut.", at, (~is_inside).sum())
    columns = model.compute_columns(points, is_inside, experiment)
    with translate_write_errors(output_path):
        content = encode(_ExportTable(columns, model.axes, is_inside, shape))
    write_atomically(output_path, content)
    write_atomically(_get_digest_path(output_path), hashlib.sha256(content).hexdigest().encode())


def _get_digest_path(output_path: Path) -> Path:
    """Return the hidden file that stores the SHA-256 of the last export to `output_path`."""
    return output_path.with_name(f".{output_path.name}.lossjump")


def _check_replaceable(output_path: Path, model: TrainedNetwork) -> None:
    """Raise InputError unless `output_path` is absent, empty, or an unchanged earlier export."""
    with translate_write_errors(output_path):
        if not output_path.exists() or (output_path.is_file() and not output_path.stat().st_size):
            return
        digest, digest_path = (
            hash_file(output_path) if output_path.is_file() else "",
            _get_digest_path(output_path),
        )
        is_export = digest_path.is_file() and digest_path.read_bytes() == digest.encode()
    if digest in model.source_digests:
        raise InputError(
            f"{output_path}: contains the problem's own data. Choose another name for the output."
        )
    if not is_export:
        raise InputError(
            f"{output_path}: exists, and is not the unchanged output of an earlier export. Choose "
            "another name for the output, or delete this file."
        )


def _read_points(model: TrainedNetwork, path: Path) -> np.ndarray:
    points = DataReader(Path(), model.axes, model.domain).read_points(path, model.time_axis)
    try:
        model.check_domain(points)
    except OutsideDomainError as error:
        raise InputError(f"{path}: {error.cause}; check the units and the columns") from None
    return points


def _build_grid(
    model: TrainedNetwork, sizes: Mapping[str, int], checkpoint: Path
) -> tuple[np.ndarray, tuple[int, ...]]:
    """Return the points (n, axes) and the shape of a grid with `sizes` or default sizes."""
    if not model.domain:
        raise InputError(f"{checkpoint}: does not record its domain. Give the points with --at.")
    for axis, size in sizes.items():
        if axis not in model.axes or size < 2:
            raise InputError(
                f"--grid {axis}={size}: expected one of the axes {', '.join(model.axes)}, "
                "with at least 2 points."
            )
    default_size = min(
        _MAX_DEFAULT_AXIS_SIZE, round(_DEFAULT_POINT_COUNT ** (1 / len(model.axes))) // 2 * 2 + 1
    )
    shape = tuple(sizes.get(axis, default_size) for axis in model.axes)
    if math.prod(shape) > MAX_POINTS:
        raise InputError(
            f"a grid of {' x '.join(map(str, shape))} points on {', '.join(model.axes)} is over "
            f"the limit of {MAX_POINTS:,}. Ask for fewer with --grid."
        )
    grid_axes = [
        np.linspace(*model.domain[axis], size) for axis, size in zip(model.axes, shape, strict=True)
    ]
    return make_cartesian_grid(grid_axes), shape


def _encode_csv(table: _ExportTable) -> bytes:
    import pandas as pd  # slow to import

    return (
        pd.DataFrame(table.select_inside_rows()).to_csv(index=False, lineterminator="\n").encode()
    )


def _encode_npz(table: _ExportTable) -> bytes:
    """The axes' arrays have the grid's full shape too, so the order of dimensions is explicit."""
    buffer = io.BytesIO()
    with ZipFile(buffer, "w", ZIP_DEFLATED) as archive:  # savez could not take a field `file`
        for name, column in (table.columns if table.shape else table.select_inside_rows()).items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, column.reshape(table.shape or -1))
    return buffer.getvalue()


def _encode_vtu(table: _ExportTable) -> bytes:
    """The first three axes span the mesh, and every axis is an array on it as well."""
    try:
        import meshio
    except ModuleNotFoundError as error:
        raise make_missing_dependency_error(error, "a VTU file", "mesh") from None

    columns = table.select_inside_rows()
    points = np.zeros((table.is_inside.sum(), 3))
    for index, axis in enumerate(table.axes[:3]):
        points[:, index] = columns[axis]
    # Each point's index among the exported ones, or -1 in a cut.
    point_indices = np.where(table.is_inside, table.is_inside.cumsum() - 1, -1).reshape(
        table.shape or -1
    )
    cell_type, corners = _CELLS[len(table.shape[:3])]
    corner_slices = [tuple(slice(step, step - 1 or None) for step in corner) for corner in corners]
    cells = np.column_stack([point_indices[slices].ravel() for slices in corner_slices])
    cells = cells[(cells >= 0).all(axis=1)]
    if not len(cells):  # a coarse grid may have a corner of every cell in a cut
        cell_type, cells = "vertex", np.arange(len(points))[:, None]
    with TemporaryDirectory() as directory:  # meshio writes VTU to a path only
        path = Path(directory, "fields.vtu")
        meshio.Mesh(points, [(cell_type, cells)], point_data=columns).write(path)
        return path.read_bytes()
