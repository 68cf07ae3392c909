"""Convert the values on a mesh to rows: one per point, and one per cell at its centre."""

from pathlib import Path

import numpy as np

from lossjump.errors import InputError
from lossjump.io.datafiles import limits
from lossjump.io.datafiles.columns import ColumnSpec
from lossjump.io.datafiles.grid import LabeledArray
from lossjump.io.datafiles.mesh_readers import READERS, Snapshot

SUFFIXES = tuple(READERS)
_FLATNESS_TOLERANCE = 1e-9  # relative to the mesh's largest extent


def load_mesh(path: Path, spec: ColumnSpec, notes: list[str]) -> dict[str, LabeledArray]:
    """Return the arrays of `path` that `spec` names, as vectors with one entry per row.

    `notes` receives what was interpreted.
    """
    snapshots = READERS[path.suffix.lower()](path)
    if not len(snapshots[0].points):
        raise InputError("the mesh has no points. Save the mesh together with its values.")
    notes += dict.fromkeys(note for snapshot in snapshots for note in snapshot.notes)
    point_columns = [_get_point_columns(snapshot) for snapshot in snapshots]
    cell_columns = [_split_components(snapshot.cell_data) for snapshot in snapshots]
    labels = list({label: None for table in point_columns + cell_columns for label in table})
    selected = spec.match_labels(labels, "array", notes)
    axis_labels = [label for name, label in selected.items() if name in spec.axes]
    field_labels = {label for name, label in selected.items() if name not in spec.axes}

    blocks, times, cell_labels = [], set(), set()
    for snapshot, point_arrays, cell_arrays in zip(
        snapshots, point_columns, cell_columns, strict=True
    ):
        if field_labels and field_labels.isdisjoint(point_arrays | cell_arrays):
            continue
        _check_extent(
            snapshot, [point_arrays[label] for label in axis_labels if label in point_arrays]
        )
        times.add(snapshot.time)
        if cell_only_labels := (cell_arrays.keys() - point_arrays.keys()) & set(selected.values()):
            cell_labels |= cell_only_labels
            centers = {
                label: snapshot.average_over_cells(point_arrays[label])
                for label in axis_labels
                if label in point_arrays
            }
            blocks.append(centers | {label: cell_arrays[label] for label in cell_only_labels})
        blocks.append(point_arrays)
        if not field_labels and "time" not in axis_labels:
            break  # only the points are requested, and every snapshot has the same ones
    if len(times) > 1 and "time" not in axis_labels:
        raise InputError(
            f"the file holds {len(times)} time steps, but no axis is read from its time. Save one "
            "step, or read them all along an axis t that `at` does not set."
        )
    if cell_labels:
        names = [name for name, label in selected.items() if label in cell_labels]
        notes.append(f"Read {', '.join(names)} at the centres of the cells.")
    row_counts = [len(next(iter(block.values()))) for block in blocks]
    limits.check_size(sum(row_counts), limits.MAX_ROWS, "points")

    def concatenate_blocks(label: str) -> np.ndarray:
        return np.concatenate(
            [
                block[label] if label in block else np.full(row_count, np.nan)
                for block, row_count in zip(blocks, row_counts, strict=True)
            ]
        )

    return {
        name: LabeledArray(label, concatenate_blocks(label)) for name, label in selected.items()
    }


def _get_point_columns(snapshot: Snapshot) -> dict[str, np.ndarray]:
    columns = dict(zip("xyz", snapshot.points.T, strict=False))
    if snapshot.time is not None:
        columns["time"] = np.broadcast_to(snapshot.time, len(snapshot.points))
    return columns | _split_components(snapshot.point_data)


def _split_components(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Replace each array `U` of several components by the vectors `U[0]`, `U[1]` and so on."""
    matrices = {name: array.reshape(len(array), -1) for name, array in arrays.items() if len(array)}
    return {
        f"{name}[{index}]" if matrix.shape[1] > 1 else name: column
        for name, matrix in matrices.items()
        for index, column in enumerate(matrix.T)
    }


def _check_extent(snapshot: Snapshot, axis_columns: list[np.ndarray]) -> None:
    """Raise InputError if a coordinate varies and equals none of `axis_columns`."""
    extents = np.ptp(snapshot.points, axis=0)
    for name, coordinate, extent in zip("xyz", snapshot.points.T, extents, strict=False):
        is_axis = any(np.array_equal(coordinate, column) for column in axis_columns)
        if extent > _FLATNESS_TOLERANCE * extents.max() and not is_axis:
            raise InputError(
                f"the mesh extends along its {name}, which is no axis of the problem. Save a "
                f"slice, or set `columns: {{AXIS: {name}}}`."
            )
