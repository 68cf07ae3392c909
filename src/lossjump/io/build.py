"""Builds a PDE from the text of a problem file, and rejects invalid entries by their key."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import sympy

from lossjump.core.pde.components import find_unsampled_component
from lossjump.core.pde.coordinates import CoordinateSystem, create_coordinate_system
from lossjump.core.pde.expressions import FUNCTIONS, parse_number
from lossjump.core.pde.functions import make_symbol, to_precise_float
from lossjump.core.pde.interfaces import with_interfaces
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.region import ConditionRegion, ExcludedRegion
from lossjump.core.pde.tables import build_table_function
from lossjump.errors import InputError
from lossjump.io.condition_regions import parse_condition_regions
from lossjump.io.contradictions import format_position
from lossjump.io.definitions import with_definitions
from lossjump.io.experiments import (
    check_experiments,
    merge_experiments,
    rename_symbols,
    split_experiments,
)
from lossjump.io.problem_file import FittedConstant, ProblemFile, ProblemSpec
from lossjump.io.sources import create_reader
from lossjump.io.symbol_table import SymbolTable, annotate_errors

_LEADING_AXES = ("x", "y", "z")  # any other axes follow these, and t is last
_MIN_RELATIVE_SPAN = 1e-12  # an axis's length over its largest absolute coordinate
_MIN_REGION_FRACTION = 1e-3  # of the domain, after all cuts
_CUT_CHECK_POINT_COUNT = 4096
# Bounds on the gap between an input table and an end of the domain, over the axis's length.
_MIN_COVERAGE_TOLERANCE, _MAX_COVERAGE_TOLERANCE = 1e-3, 0.1


def build_problem(file: ProblemFile) -> PDE:
    """Return the PDE that `file` defines, with its input tables read.

    Raises:
        InputError: An entry is invalid. The message names the file, the key and its value.
    """
    try:
        problem = (
            _build_merged(file) if file.spec.experiments else _ProblemBuilder(file).build_pde()
        )
        _check_unused_names(problem, file.spec.has_data)
    except InputError as error:
        raise InputError(f"{file.path}: {error}") from None
    return problem


def _build_merged(file: ProblemFile) -> PDE:
    """Return the PDE that holds all experiments of `file`."""
    check_experiments(file.spec)
    builders = {name: _ProblemBuilder(part) for name, part in split_experiments(file).items()}
    problems = {}
    for name, builder in builders.items():
        with annotate_errors("experiments", name):
            problems[name] = builder.build_pde()
    merged = merge_experiments(file.spec, problems)
    # The network is split at every experiment's interfaces, so all fields need conditions there.
    equations = [
        equation
        for experiment, builder in zip(merged.experiments, builders.values(), strict=True)
        for equation in rename_symbols(merged, experiment, builder.unexpanded_equations)
    ]
    symbols = SymbolTable(merged, read_coordinate_system(file.spec, merged))
    with annotate_errors("experiments", list(builders)):
        return with_interfaces(merged, symbols.expander, equations)


def read_coordinate_system(spec: ProblemSpec, problem: PDE) -> CoordinateSystem:
    """Return the coordinate system that `spec` declares on the axes of `problem`."""
    with annotate_errors("parameters", list(spec.parameters)):
        candidates = [axis for axis in problem.axes if axis != "t"]
        if set(spec.parameters) - set(candidates):
            raise InputError(
                f"expected axes of the domain other than t ({', '.join(candidates) or 'none'}); "
                "a single value goes under `constants`"
            )
    space = {axis: problem.domain[axis] for axis in candidates if axis not in spec.parameters}
    with annotate_errors("coordinates", spec.coordinates):
        return create_coordinate_system(spec.coordinates, space)


class _ProblemBuilder:
    """Parses the keys of `file` in dependency order. Each stage gets the PDE built so far."""

    def __init__(self, file: ProblemFile) -> None:
        self.file, self.base_directory, self.spec = file, file.path.parent, file.spec
        domain = self.spec.domain
        other_axes = (axis for axis in domain if axis not in (*_LEADING_AXES, "t"))
        self.axes = tuple(axis for axis in (*_LEADING_AXES, *other_axes, "t") if axis in domain)
        self.constants: dict[str, sympy.Expr] = {}
        self.unexpanded_equations: list[sympy.Expr] = []

    def build_pde(self) -> PDE:
        """Return the complete PDE. It may have unused fields and fitted constants."""
        spec = self.spec
        self._check_names()
        initial_guesses, bounds = self._read_constants()
        low, high = zip(*self._read_domain(), strict=True)
        problem = PDE(
            self.axes,
            low,
            high,
            tuple(spec.fields),
            initial_guesses,
            periodic=self._get_axis_indices("periodic", spec.periodic),
            bounds=bounds,
            field_axes=self._read_field_axes(),
            constants=tuple(self.constants.items()),
        )
        symbols = SymbolTable(problem, read_coordinate_system(spec, problem))
        self._check_derivative_names(symbols)
        symbols.values_by_name |= dict(self._read_inputs(problem))
        for name, text in spec.definitions.items():
            with annotate_errors(f"definitions.{name}", text):
                symbols.add_definition(name, text)
        problem = self._add_excluded_regions(problem, symbols)
        for text in spec.equations:
            with annotate_errors("equations", text):
                self.unexpanded_equations.append(symbols.parse_equation(text))
        equations = tuple(map(symbols.expander.expand_derivatives, self.unexpanded_equations))
        problem = replace(problem, equations=equations)
        problem = replace(
            problem,
            condition_regions=parse_condition_regions(spec.conditions, problem, symbols),
            **self._read_solution(problem, symbols),
        )
        problem = with_definitions(problem, self.file, symbols)
        with annotate_errors("equations", list(spec.equations)):
            return with_interfaces(problem, symbols.expander, self.unexpanded_equations)

    def _iter_declared_names(self) -> Iterator[tuple[str, str]]:
        """Yield (top-level key, name) for each name that the file declares."""
        for key in ("domain", "fields", "constants", "inputs", "definitions", "cut"):
            yield from ((key, name) for name in getattr(self.spec, key))

    def _check_names(self) -> None:
        reserved_names = {*FUNCTIONS, "pi", "and", "or"}
        for key, name in self._iter_declared_names():
            with annotate_errors(key, name):
                if not re.fullmatch(r"[^\W\d_]\w{0,39}", name):
                    raise InputError("expected a name of at most 40 letters, digits and _")
                if name in reserved_names or (key, name) == ("cut", "boundary"):
                    raise InputError("this name already means something else")
            reserved_names.add(name)

    def _check_derivative_names(self, symbols: SymbolTable) -> None:
        for key, name in self._iter_declared_names():
            with annotate_errors(key, name):
                if symbols.resolve_derivative(name) is not None:
                    raise InputError("this name already means something else: a derivative")

    def _read_constants(self) -> tuple[dict[str, float], tuple[tuple[float, float], ...]]:
        """Fill `self.constants`; return the fitted constants' initial guesses and bounds.

        The bounds are empty if all are infinite.
        """
        initial_guesses, bounds = {}, []
        for name, constant in self.spec.constants.items():
            if not isinstance(constant, FittedConstant):
                with annotate_errors(f"constants.{name}", constant):
                    self.constants[name] = to_precise_float(parse_number(constant, self.constants))
                continue
            texts = constant.model_dump(exclude_none=True)
            values = {"min": -math.inf, "max": math.inf}
            for key, text in texts.items():
                with annotate_errors(f"constants.{name}.{key}", text):
                    values[key] = parse_number(text, self.constants)
            with annotate_errors(f"constants.{name}", texts):
                if not values["min"] <= values["fit"] <= values["max"] > values["min"]:
                    raise InputError("expected min below max, and the first guess between them")
            self.constants[name], initial_guesses[name] = make_symbol(name), values["fit"]
            bounds.append((values["min"], values["max"]))
        return initial_guesses, tuple(bounds) if np.isfinite(bounds).any() else ()

    def _read_domain(self) -> Iterator[tuple[float, float]]:
        """Yield (low, high) for each axis."""
        for axis in self.axes:
            with annotate_errors(f"domain.{axis}", list(self.spec.domain[axis])):
                low, high = (parse_number(end, self.constants) for end in self.spec.domain[axis])
                if low >= high:
                    raise InputError("expected [low, high] with low below high")
                if not _MIN_RELATIVE_SPAN * max(abs(low), abs(high)) < high - low < math.inf:
                    raise InputError("too narrow for its distance from 0; move the origin")
            yield low, high

    def _get_axis_indices(self, key: str, axis_names: tuple[str, ...]) -> tuple[int, ...]:
        """Return the sorted indices of `axis_names`, which the file lists under `key`."""
        with annotate_errors(key, list(axis_names)):
            if set(axis_names) - set(self.axes):
                raise InputError(f"expected axes of the domain: {', '.join(self.axes)}")
        return tuple(index for index, axis in enumerate(self.axes) if axis in axis_names)

    def _read_field_axes(self) -> tuple[tuple[int, ...], ...]:
        """Return each field's axis indices, or () if every field depends on all axes."""
        fields = self.spec.fields if isinstance(self.spec.fields, dict) else {}
        field_axes = tuple(
            self._get_axis_indices(f"fields.{name}", axes) for name, axes in fields.items()
        )
        return field_axes if any(len(axes) < len(self.axes) for axes in field_axes) else ()

    def _read_inputs(self, problem: PDE) -> Iterator[tuple[str, sympy.Expr]]:
        """Yield the name and the interpolating function of each input table."""
        for name, source in self.spec.inputs.items():
            with annotate_errors(f"inputs.{name}", source.name):
                reader = create_reader(self.spec, self.base_directory, problem)
                axes, points, values = reader.read_function(source, name)
                for axis, coordinates in zip(axes, points.T, strict=True):
                    _check_coverage(axis, coordinates, *problem.domain[axis], len(axes))
                table = build_table_function(name, list(map(make_symbol, axes)), points, values)
            yield name, table

    def _add_excluded_regions(self, problem: PDE, symbols: SymbolTable) -> PDE:
        """Return `problem` without the regions that the key `cut` removes."""
        excluded_regions = []
        for name, text in self.spec.cut.items():
            with annotate_errors(f"cut.{name}", text):
                level_set = symbols.create_parser(text).parse_inequality().level_set
                excluded = ExcludedRegion(name, symbols.expand_coordinate_expression(level_set))
                _check_excluded_region(problem, excluded)
            excluded_regions.append(excluded)
        problem = replace(problem, excluded_regions=tuple(excluded_regions))
        with annotate_errors("cut", list(self.spec.cut)):
            if problem.region.compute_measure(ConditionRegion()) < _MIN_REGION_FRACTION:
                raise InputError("leaves less than a thousandth of the domain, or nothing")
        for name, level_set in problem.excluded_regions:
            with annotate_errors(f"cut.{name}", self.spec.cut[name]):
                _check_components(problem, ConditionRegion(surface=level_set))
        return problem

    def _read_solution(self, problem: PDE, symbols: SymbolTable) -> dict[str, Any]:
        """Return the attributes of the PDE that the key `solution` sets."""
        solution, fields = self.spec.solution, problem.fields
        if solution is None:
            return {}
        with annotate_errors("solution", solution):
            if solution == "cole_hopf":
                nu = self.constants.get("nu", make_symbol("nu"))
                if self.axes != ("x", "t") or len(fields) > 1 or not nu.is_number or nu <= 0:
                    raise InputError(
                        "needs the axes x and t, one field and a known constant nu > 0"
                    )
                return {"cole_hopf_viscosity": float(nu)}
            texts = solution if isinstance(solution, dict) else {fields[0]: solution}
            if set(texts) != set(fields):
                raise InputError(f"expected one expression for each of {', '.join(fields)}")
        expressions = []
        for index, field in enumerate(fields):
            with annotate_errors(f"solution.{field}", texts[field]):
                unexpanded = symbols.create_parser(texts[field]).parse_scalar()
                expression = symbols.expand_coordinate_expression(unexpanded)
                arguments = {make_symbol(self.axes[axis]) for axis in problem.get_field_axes(index)}
                if extra_axes := expression.free_symbols - arguments:
                    raise InputError(f"{field} does not depend on {min(map(str, extra_axes))}")
            expressions.append(expression)
        return {"solution": tuple(expressions)}


def _check_unused_names(problem: PDE, has_data: bool) -> None:
    """Reject a field or a fitted constant that `problem` does not use.

    A field that depends on only some of the axes may appear in conditions alone. Unless the
    problem `has_data`, a constant may appear in a definition alone, which later data may observe.
    """
    equation_fields = problem.find_fields(*problem.declared.equations)
    condition_fields = problem.find_fields(*problem.conditions)
    for name in problem.declared.fields:
        with annotate_errors("fields", name):
            field = problem.fields.index(name)
            has_fewer_axes = len(problem.get_field_axes(field)) < len(problem.axes)
            if field not in equation_fields and not (has_fewer_axes and field in condition_fields):
                raise InputError("appears in no equation")
    expressions = problem.equations + problem.conditions
    expressions += () if has_data else tuple(dict(problem.definitions).values())
    for name in problem.unknowns:
        with annotate_errors("constants", name):
            if not any(expression.has(make_symbol(name)) for expression in expressions):
                raise InputError("is to be fitted, but appears in no equation or condition")


def _check_excluded_region(problem: PDE, excluded: ExcludedRegion) -> None:
    """Reject `excluded` if its level set is NaN somewhere, or it removes all or nothing."""
    points = problem.sample_interior(_CUT_CHECK_POINT_COUNT, np.random.default_rng(0))
    is_undefined = np.isnan(problem.region.evaluate_at(excluded.level_set, points))
    if is_undefined.any():
        position = ", ".join(f"{value:.6g}" for value in points[is_undefined.argmax()])
        raise InputError(f"has no value at ({position}); square both sides of a root")
    remainder = replace(problem, excluded_regions=(excluded,)).region
    if not remainder.compute_measure(ConditionRegion()):
        raise InputError("leaves nothing of the domain; it states what is removed")
    if not remainder.compute_measure(ConditionRegion(surface=excluded.level_set)):
        raise InputError("removes nothing from the domain, or less than a thousandth of its width")


def _check_components(problem: PDE, edge: ConditionRegion) -> None:
    """Reject a cut if a connected component of its `edge` would get no collocation points."""
    if not problem.region.compute_measure(edge):
        return
    if (point := find_unsampled_component(problem.region, edge)) is not None:
        raise InputError(
            f"its piece at {format_position(problem, point)} is too small, beside the rest, to get "
            "boundary points. Make it a cut with a name of its own, at least a thousandth of the "
            "domain wide"
        )


def _check_coverage(
    axis: str, coordinates: np.ndarray, low: float, high: float, axis_count: int
) -> None:
    """Reject a table over `axis_count` axes whose `coordinates` do not cover [low, high].

    It may end one grid spacing before each end, as cell centers do.
    """
    points_per_axis = len(coordinates) ** (1 / axis_count) if axis_count > 1 else np.inf
    spacing = 1 / min(len(np.unique(coordinates)), points_per_axis)
    tolerance = max(_MIN_COVERAGE_TOLERANCE, min(spacing, _MAX_COVERAGE_TOLERANCE)) * (high - low)
    if coordinates.min() > low + tolerance or coordinates.max() < high - tolerance:
        raise InputError(
            f"{axis} runs from {coordinates.min():.12g} to {coordinates.max():.12g}, which does "
            f"not cover the domain [{low:.12g}, {high:.12g}]; check the units, or shorten the "
            "domain"
        )
