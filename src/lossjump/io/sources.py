"""Reads a problem's data, inputs and reference onto one time axis."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from lossjump.core.observations import ObservationTable
from lossjump.core.pde.problem import PDE
from lossjump.core.time_axis import TimeAxis
from lossjump.errors import InputError
from lossjump.io.datafiles.read import DataReader
from lossjump.io.datafiles.source import DataSource
from lossjump.io.datafiles.time_conversion import describe_axis
from lossjump.io.experiments import merge_observations, split_experiments
from lossjump.io.files import hash_file
from lossjump.io.problem_file import ProblemFile, ProblemSpec


def create_reader(spec: ProblemSpec, base_directory: Path, problem: PDE) -> DataReader:
    """Return a reader for the files of `spec`, which are relative to `base_directory`.

    A `time_unit` or `timezone` of the data or of any input is the default for all of them.
    `problem` gives the axes, the domain and the constants.
    """
    sources = spec.list_training_sources()
    units = list(dict.fromkeys(source.time_unit for source in sources if source.time_unit))
    if len(units) > 1:
        raise InputError(
            f"`time_unit` is {units[0]} for one file and {units[1]} for another. It is the unit of "
            "the problem's t, so give it once; a file names its own unit in its header: t [min]."
        )
    timezone = next((source.timezone for source in sources if source.timezone), None)
    time_axis = TimeAxis(unit=units[0] if units else None, timezone=timezone)
    return DataReader(
        base_directory, problem.axes, problem.domain, dict(problem.constants), time_axis
    )


def read_data(file: ProblemFile, problem: PDE) -> tuple[ObservationTable | None, TimeAxis]:
    """Return the data of `file`, if any, and the time axis that it shares with the inputs.

    `problem` gives the axes, fields and domain.
    """
    if problem.experiments:
        return _read_experiment_data(file, problem)
    reader = create_reader(file.spec, file.path.parent, problem)
    names = problem.fields, problem.observed_definitions
    rows = reader.read_observations(file.spec.data, *names) if file.spec.data else None
    for name, source in file.spec.inputs.items():
        reader.read_function(source, name)
    return rows, _merge_time_axes(file, reader.inferred_axes, reader.time_axis)


def _read_experiment_data(
    file: ProblemFile, problem: PDE
) -> tuple[ObservationTable | None, TimeAxis]:
    """Return the data of all experiments of `file`, with the columns of the merged `problem`.

    Each experiment counts t from its own start, so dates have an origin only if all agree on it.
    """
    files, tables, time_axes = split_experiments(file), {}, {}
    for name, part, _ in problem.experiments:
        rows, time_axes[name] = read_data(files[name], part)
        if rows is not None:
            tables[name] = rows
    names_by_unit = {axis.unit: name for name, axis in time_axes.items() if axis.unit}
    if len(names_by_unit) > 1:
        (unit, name), (other_unit, other_name), *_ = names_by_unit.items()
        raise InputError(
            f"{file.path}: t is in {unit} in the experiment {name}, but in {other_unit} in "
            f"{other_name}; set `time_unit` to the unit of the domain in each"
        )
    time_axis, *others = time_axes.values()
    if any(other != time_axis for other in others):
        time_axis = TimeAxis(unit=next(iter(names_by_unit), None))
    return merge_observations(problem, tables) if tables else None, time_axis


def read_reference(file: ProblemFile, problem: PDE) -> ObservationTable:
    """Return the reference of `file` on the data's time axis, which it never changes.

    `problem` gives the axes, fields and domain.
    """
    assert file.spec.reference
    _, time_axis = read_data(file, problem)
    reader = replace(create_reader(file.spec, file.path.parent, problem), time_axis=time_axis)
    rows = reader.read_observations(
        file.spec.reference, problem.fields, problem.observed_definitions
    )
    training_source = next(iter(file.spec.list_training_sources()), file.spec.reference)
    _merge_time_axes(file, [(training_source, time_axis), *reader.inferred_axes], time_axis)
    return rows


def describe_inputs(file: ProblemFile, problem: PDE) -> Iterator[str]:
    """Yield the summary lines of each input of `file`: its column, its ranges and its notes.

    `problem` gives the axes and the domain.
    """
    reader = create_reader(file.spec, file.path.parent, problem)
    for name, source in file.spec.inputs.items():
        notes: list[str] = []
        axes, points, _ = reader.read_function(source, name, notes)
        yield f"input: {name} from {source.name}, {len(points):,} rows"
        for axis, column in zip(axes, points.T, strict=True):
            yield f"  {axis}: {column.min():.6g} to {column.max():.6g}"
        yield from (f"  {note}" for note in notes)


def hash_sources(file: ProblemFile) -> tuple[str, ...]:
    """Return the SHA-256 of each file that the data and the inputs of `file` were read from."""
    sources = [source for source in file.spec.list_training_sources() if source.file]
    return tuple(
        hash_file(path) for source in sources for path in source.list_files(file.path.parent)
    )


def _merge_time_axes(
    file: ProblemFile, axes: Sequence[tuple[DataSource, TimeAxis]], default: TimeAxis
) -> TimeAxis:
    """Return the first of `axes` that has an origin, after checking that they all agree."""
    for (source, axis), (other_source, other) in combinations(axes, 2):
        if axis.unit and other.unit and axis.unit != other.unit:
            raise InputError(
                f"{file.path}: t is in {axis.unit} in {source.name}, but in {other.unit} in "
                f"{other_source.name}; set `time_unit` to the unit of the domain, once"
            )
        # Files that each count from their own first row would be shifted against each other.
        origins = {(each.kind == "date", each.origin) for each in (axis, other) if each.kind}
        if len(origins) > 1 and not (source.start and other_source.start):
            raise InputError(
                f"{file.path}: t is counted {describe_axis(axis)} in {source.name}, but "
                f"{describe_axis(other)} in {other_source.name}; give both a `start`, the time at "
                "which t = 0"
            )
    unit = next((axis.unit for _, axis in axes if axis.unit), default.unit)
    return replace(next((axis for _, axis in axes if axis.kind), default), unit=unit)
