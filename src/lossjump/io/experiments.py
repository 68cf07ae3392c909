"""Splits a problem file into its experiments, and merges their PDEs into one.

The merged PDE has a copy of each field, equation and condition for each experiment. Fitted
constants and coefficient fields are shared, so no solver needs to know of experiments.
"""

import difflib
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import sympy

from lossjump.core.observations import ObservationTable
from lossjump.core.pde.functions import make_symbol
from lossjump.core.pde.problem import PDE, Experiment
from lossjump.core.pde.region import ConditionRegion
from lossjump.core.pde.structure import find_coefficient_fields
from lossjump.errors import InputError
from lossjump.io.problem_file import ExperimentSpec, ProblemFile, ProblemSpec

MAX_MERGED_FIELDS = 48
_OVERRIDABLE_KEYS = ("constants", "inputs", "definitions")
_UNBOUNDED = (-math.inf, math.inf)


def split_experiments(file: ProblemFile) -> dict[str, ProblemFile]:
    """Return each experiment of `file` as a problem file of its own, without the reference.

    Raises:
        InputError: An experiment sets a name that the problem neither declares nor uses.
    """
    return {
        name: file.model_copy(update={"spec": _apply_overrides(file.spec, name, experiment)})
        for name, experiment in file.spec.experiments.items()
    }


def _apply_overrides(spec: ProblemSpec, name: str, experiment: ExperimentSpec) -> ProblemSpec:
    """Return `spec` with the entries of `experiment`, which is called `name`, and with its data."""
    declared_names = [item for key in _OVERRIDABLE_KEYS for item in getattr(spec, key)]
    expressions = [
        *spec.equations,
        *spec.conditions,
        *(text for texts in spec.conditions.values() for text in texts),
        *(spec.definitions | experiment.definitions).values(),
        *map(str, experiment.constants.values()),
        *(experiment.data.at | experiment.data.sensors if experiment.data else {}).values(),
    ]
    known_names = {*declared_names, *re.findall(r"\w+", " ".join(expressions))}
    overridden_keys = {item: key for key in _OVERRIDABLE_KEYS for item in getattr(experiment, key)}
    for item, key in overridden_keys.items():
        if item not in known_names:
            matches = difflib.get_close_matches(item, declared_names, n=1, cutoff=0.5)
            raise InputError(
                f"experiments.{name}.{key}: the problem neither declares nor uses {item!r}"
                + (f"; did you mean {matches[0]!r}?" if matches else "")
            )
    # An override may change a name's kind, as when a table replaces a constant.
    entries = {
        key: {
            item: value
            for item, value in getattr(spec, key).items()
            if overridden_keys.get(item, key) == key
        }
        | getattr(experiment, key)
        for key in _OVERRIDABLE_KEYS
    }
    return spec.model_copy(
        update={**entries, "data": experiment.data, "reference": None, "experiments": {}}
    )


def check_experiments(spec: ProblemSpec) -> None:
    """Raise InputError if the other keys of `spec` do not suit its experiments."""
    if spec.data:
        raise InputError("data: with `experiments`, each one names its own `data`; move it there")
    if spec.solution == "cole_hopf":
        raise InputError("solution = 'cole_hopf': is not available with `experiments`")
    _check_field_count(len(spec.experiments) * len(spec.fields))


def _check_field_count(field_count: int) -> None:
    if field_count > MAX_MERGED_FIELDS:
        raise InputError(
            f"experiments: they have {field_count} fields in all, over the limit of "
            f"{MAX_MERGED_FIELDS}; use fewer experiments"
        )


def merge_experiments(spec: ProblemSpec, problems: Mapping[str, PDE]) -> PDE:
    """Return one PDE, without interfaces, from the `problems` of the experiments of `spec`.

    Raises:
        InputError: The regions of the experiments differ, or a merged name is ambiguous.
    """
    (first_name, first), *_ = problems.items()
    for name, problem in problems.items():
        if (problem.domain, problem.excluded_regions) != (first.domain, first.excluded_regions):
            raise InputError(
                f"experiments.{name}: its domain or a cut differs from that of {first_name}, but "
                "all experiments share one region. Use the longest range of t, and divide a space "
                "axis by its length"
            )
    shared_fields = set.intersection(
        *(
            {problem.fields[field] for field in find_coefficient_fields(problem)}
            for problem in problems.values()
        )
    )
    experiments = tuple(
        Experiment(name, problem, _create_names(name, spec, problem, shared_fields))
        for name, problem in problems.items()
    )
    field_axes: dict[str, tuple[int, ...]] = {}
    unknowns: dict[str, float] = {}
    bounds: dict[str, tuple[float, float]] = {}
    solution: dict[str, sympy.Expr] = {}
    for _, problem, names in experiments:
        for index, field in enumerate(problem.fields):
            field_axes.setdefault(names[field], problem.get_field_axes(index))
            if problem.solution:
                solution.setdefault(names[field], problem.solution[index])
        for index, (constant, guess) in enumerate(problem.unknowns.items()):
            unknowns.setdefault(names[constant], guess)
            limits = problem.bounds[index] if problem.bounds else _UNBOUNDED
            bounds.setdefault(names[constant], limits)
    _check_field_count(len(field_axes))
    has_field_axes = any(problem.field_axes for problem in problems.values())
    merged = replace(
        first,
        fields=tuple(field_axes),
        field_axes=tuple(field_axes.values()) if has_field_axes else (),
        unknowns=unknowns,
        bounds=tuple(bounds.values()) if set(bounds.values()) - {_UNBOUNDED} else (),
        solution=tuple(solution.values()) or None,
        constants=tuple(
            item
            for item in first.constants
            if all(item in problem.constants for problem in problems.values())
        ),
        interface_level_sets=(),
        interfaces=(),
        experiments=experiments,
        observed_definitions=tuple(
            names[name]
            for _, problem, names in experiments
            for name in problem.observed_definitions
        ),
    )
    _check_merged_names(merged)
    conditions_by_region: dict[ConditionRegion, list[sympy.Expr]] = {}
    for experiment in experiments:
        for region in experiment.problem.condition_regions:
            conditions = conditions_by_region.setdefault(replace(region, conditions=()), [])
            conditions += rename_symbols(merged, experiment, region.conditions)
    return replace(
        merged,
        definitions=tuple(
            (experiment.names[name], rename_symbols(merged, experiment, [expression])[0])
            for experiment in experiments
            for name, expression in experiment.problem.definitions
        ),
        equations=tuple(
            equation
            for experiment in experiments
            for equation in rename_symbols(merged, experiment, experiment.problem.equations)
        ),
        condition_regions=tuple(
            # A condition on shared fields alone is the same in each experiment.
            replace(region, conditions=tuple(dict.fromkeys(conditions)))
            for region, conditions in conditions_by_region.items()
        ),
    )


def _create_names(
    name: str, spec: ProblemSpec, problem: PDE, shared_fields: set[str]
) -> dict[str, str]:
    """Return the merged name of each field, fitted constant and definition of an experiment."""
    own_constants = spec.experiments[name].constants
    shared_names = shared_fields | (problem.unknowns.keys() - own_constants.keys())
    return {
        item: item if item in shared_names else f"{item}_{name}"
        for item in (*problem.fields, *problem.unknowns, *dict(problem.definitions))
    }


def _check_merged_names(merged: PDE) -> None:
    """Reject a name in `merged` that has two meanings, such as u_t for the experiment `t`."""
    reserved_names = {*merged.axes, *dict(merged.constants)}
    reserved_names |= {
        symbol.name
        for problem in (merged, merged.experiments[0].problem)
        for symbol, (_, multi_index) in problem.derivatives.items()
        if multi_index
    }
    for _, _, names in merged.experiments:
        reserved_names |= {item for item, merged_name in names.items() if item == merged_name}
    for name, _, names in merged.experiments:
        for item, merged_name in names.items():
            if item != merged_name and merged_name in reserved_names:
                raise InputError(
                    f"experiments.{name}: its {item} would be called {merged_name}, which already "
                    "means something else; rename the experiment"
                )
            reserved_names.add(merged_name)


def rename_symbols(
    merged: PDE, experiment: Experiment, expressions: Iterable[sympy.Expr]
) -> list[sympy.Expr]:
    """Return the `expressions` of `experiment` in the symbols of the PDE `merged`."""
    _, problem, names = experiment
    substitutions = {make_symbol(name): make_symbol(names[name]) for name in problem.unknowns}
    for symbol, (field, multi_index) in problem.derivatives.items():
        merged_field = merged.fields.index(names[problem.fields[field]])
        substitutions[symbol] = merged.get_symbol(merged_field, multi_index)
    return [expression.xreplace(substitutions) for expression in expressions]


def merge_observations(merged: PDE, tables: Mapping[str, ObservationTable]) -> ObservationTable:
    """Return the rows of the experiments' `tables`, with a column for each field of `merged`."""
    experiments = np.repeat(list(tables), [len(table) for table in tables.values()])
    values, noise = np.full((2, len(experiments), len(merged.fields)), np.nan)
    for name, problem, names in merged.experiments:
        if (table := tables.get(name)) is not None:
            columns = [merged.fields.index(names[field]) for field in problem.fields]
            block = np.ix_(experiments == name, columns)
            values[block], noise[block] = (
                table.values,
                np.nan if table.noise is None else table.noise,
            )
    sensors = np.concatenate(
        [
            np.full(len(part), "") if part.sensors is None else part.sensors
            for part in tables.values()
        ]
    )
    return ObservationTable(
        np.concatenate([table.points for table in tables.values()]),
        values,
        line_numbers=np.hstack([table.line_numbers for table in tables.values()]),
        sensors=sensors if (sensors != "").any() else None,
        noise=noise if np.isfinite(noise).any() else None,
        experiments=experiments,
    )
