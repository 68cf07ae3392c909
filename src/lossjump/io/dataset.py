"""Builds a run's dataset: the rows for training, validation and scoring."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from lossjump.core.observations import MAX_SCORED_ROWS, Dataset, ObservationTable
from lossjump.core.pde.grids import get_dense_grid_sizes, make_cartesian_grid, make_grid_axes
from lossjump.core.pde.problem import PDE
from lossjump.core.random_streams import derive_stream_seed
from lossjump.core.settings import SampleSettings, TrainingConfig
from lossjump.errors import InputError
from lossjump.io.datafiles.limits import COORDINATE_TOLERANCE
from lossjump.io.datafiles.read import format_point
from lossjump.io.problem_file import ProblemFile
from lossjump.io.sources import create_reader, hash_sources, read_data, read_reference

SCATTERED_POINT_COUNT = 15_000
MIN_GRID_POINTS = 1000
MAX_GRID_AXES = 3
HOLDOUT_DIVISOR = 10  # the validation set and the test set each get a tenth of the rows


def evaluate_finite_solution(file: ProblemFile, problem: PDE, points: np.ndarray) -> np.ndarray:
    """Return the solution of `problem` at `points` (n, axes), with shape (n, fields).

    An observed definition is NaN.

    Raises:
        InputError: A value is not finite. The message names `file`.
    """
    values = problem.evaluate_solution(points)
    is_finite = (np.isfinite(values) | np.isin(problem.fields, problem.observed_definitions)).all(1)
    if not is_finite.all():
        point = points[~is_finite][0]
        raise InputError(f"{file.path}: solution: has no finite value at {point.round(6).tolist()}")
    return values


def _create_unlabeled_rows(
    problem: PDE, points: np.ndarray, shape: tuple[int, ...] = ()
) -> ObservationTable:
    """Return rows at `points` with NaN values. `shape` is that of their grid, if any."""
    values = np.full((len(points), len(problem.fields)), np.nan)
    return ObservationTable(points, values, shape, line_numbers=np.arange(len(points)))


def _build_grid(problem: PDE, sizes: Mapping[Any, int], is_centered: bool) -> ObservationTable:
    """Return unlabeled rows on a grid of `sizes`, without the points in cuts."""
    grid_axes = make_grid_axes(problem, sizes, is_centered)
    rows = _create_unlabeled_rows(
        problem, make_cartesian_grid(grid_axes), tuple(map(len, grid_axes))
    )
    return rows.select_rows(problem.contains(rows.points)) if problem.excluded_regions else rows


def build_scoring_points(problem: PDE, sizes: Mapping[Any, int] | None) -> ObservationTable:
    """Return points that fill the region of `problem`, with NaN values.

    They are cell centers of a grid with `sizes` points per axis. Without `sizes`, a default grid is
    used, or random points if it would be too coarse: with more than `MAX_GRID_AXES` axes, or with
    fewer than `MIN_GRID_POINTS` points outside the cuts.
    """
    if sizes or len(problem.axes) <= MAX_GRID_AXES:
        rows = _build_grid(problem, sizes or get_dense_grid_sizes(problem), is_centered=True)
        if len(rows) >= (1 if sizes else MIN_GRID_POINTS):
            return rows
    rng = np.random.default_rng(derive_stream_seed(0, "scoring"))
    return _create_unlabeled_rows(problem, problem.sample_interior(SCATTERED_POINT_COUNT, rng))


def read_observations(
    file: ProblemFile, problem: PDE, key: Literal["data", "reference"]
) -> ObservationTable:
    """Return the rows of the `key` of `file`, which must lie in the region of `problem`."""
    rows = read_reference(file, problem) if key == "reference" else read_data(file, problem)[0]
    assert rows is not None
    return _check_region(file, problem, key, rows)


def _check_region(
    file: ProblemFile, problem: PDE, key: str, rows: ObservationTable
) -> ObservationTable:
    """Return `rows`, read from `key`, after checking that they are in the domain and in no cut."""
    source, reader = getattr(file.spec, key), create_reader(file.spec, file.path.parent, problem)
    location = f"{file.path}: {key} = {source.name!r}"
    reader.check_domain(rows.points, location)
    excluded_rows = rows.select_rows(~problem.contains(rows.points, COORDINATE_TOLERANCE))
    if len(excluded_rows) and excluded_rows.line_numbers is not None:
        point = format_point(problem.axes, excluded_rows.points[0])
        raise InputError(
            f"{location}: the point {point} (line or position {excluded_rows.line_numbers[0]}) "
            f"lies in a cut, as do {len(excluded_rows) - 1:,} more; remove them, or check `cut`, "
            "which states what is removed"
        )
    return rows


def _sample_solution(
    file: ProblemFile, problem: PDE, samples: SampleSettings | None, seed: int
) -> ObservationTable:
    """Return noisy samples of the problem's solution. There may be none."""
    samples = samples or SampleSettings()
    if unknown_fields := [name for name in samples.fields or () if name not in problem.fields]:
        raise InputError(
            f"{file.path}: samples.fields = {unknown_fields[0]!r}: expected one of "
            + ", ".join(problem.fields)
        )
    if not (problem.has_solution and samples.rows):
        return _create_unlabeled_rows(problem, np.empty((0, len(problem.axes))))
    rng = np.random.default_rng(derive_stream_seed(seed, "samples"))
    points = problem.sample_interior(samples.rows, rng)
    values = evaluate_finite_solution(file, problem, points)
    values = values + samples.noise * values.std(axis=0) * rng.normal(size=values.shape)
    values[:, ~np.isin(problem.fields, samples.fields or problem.fields)] = np.nan
    return ObservationTable(points, values, line_numbers=np.arange(len(points)))


def split_observations(rows: ObservationTable, seed: int) -> list[ObservationTable]:
    """Split `rows` at random, by `seed`, into [validation, test, training] rows.

    Duplicate rows go to the same set.
    """
    # Adding zero makes -0.0 and 0.0 the same bytes.
    table = (
        np.ascontiguousarray(np.nan_to_num(np.hstack([rows.points, rows.values]), nan=np.inf)) + 0.0
    )
    row_bytes = table.view(f"V{table.itemsize * table.shape[1]}")[:, 0]
    _, first_indices, unique_indices = np.unique(row_bytes, return_index=True, return_inverse=True)
    rng = np.random.default_rng(derive_stream_seed(seed, "split"))
    shuffled = rng.permutation(np.sort(first_indices))
    # Each row's rank is the position of its first duplicate in the shuffled order.
    rank = np.empty(len(rows), int)
    rank[shuffled] = np.arange(len(first_indices))
    rank = rank[first_indices[unique_indices]]
    order = np.argsort(rank, kind="stable")
    holdout_size = min(len(first_indices) // HOLDOUT_DIVISOR, MAX_SCORED_ROWS)
    split_indices = rank[order].searchsorted([holdout_size, 2 * holdout_size])
    return [rows.select_rows(indices) for indices in np.split(order, split_indices)]


def load_dataset(
    file: ProblemFile, problem: PDE, config: TrainingConfig, samples: SampleSettings | None
) -> Dataset:
    """Return the training, validation and scoring rows of one run.

    Args:
        file: Names the data and the reference.
        problem: The PDE built from `file`.
        config: Gives the seed and the scoring grid. With `config.grid`, the training rows are the
            exact solution on that grid.
        samples: How to sample the solution if `file` has no data.
    """
    sizes = config.stage.scoring
    rows, time_axis = read_data(file, problem)
    create_dataset = partial(Dataset, time_axis=time_axis, source_digests=hash_sources(file))

    def with_solution(rows: ObservationTable) -> ObservationTable:
        return replace(rows, values=evaluate_finite_solution(file, problem, rows.points))

    if config.grid:
        training = with_solution(_build_grid(problem, config.grid, is_centered=False))
        if not training:
            raise InputError(f"{file.path}: every point of the training grid lies in a cut")
        needs_dense_grid = len(problem.axes) > 1 and not sizes
        dense = with_solution(build_scoring_points(problem, None)) if needs_dense_grid else None
        scoring = with_solution(build_scoring_points(problem, sizes)) if sizes else training
        return create_dataset(training, training, scoring, truth_known=True, dense=dense)

    if rows is None:
        rows = _sample_solution(file, problem, samples, config.seed)
    elif not problem.experiments:  # `check_problem` has checked the rows of each experiment
        _check_region(file, problem, "data", rows)
    validation, test, training = split_observations(rows, config.seed)
    if file.spec.reference:
        scoring = read_observations(file, problem, "reference").subsample_rows(MAX_SCORED_ROWS)
    elif problem.has_solution:
        scoring = with_solution(build_scoring_points(problem, sizes))
    else:
        scoring = test or build_scoring_points(problem, sizes)
    has_ground_truth = bool(file.spec.reference or problem.has_solution)
    return create_dataset(
        rows, training, scoring, has_ground_truth, validation or None, test or None
    )
