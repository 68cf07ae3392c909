"""Finds the interfaces of piecewise equations, and derives the jump conditions on them.

An equation is satisfied across an interface only if it has no Dirac delta there. For
sum_i c_i d(F_i)/d(a_i) + ... this requires sum_i c_i n_{a_i} [F_i] = 0, where [F] is the jump of F
and n is the normal. The same rule applies recursively to each flux F_i, which may not contain a
delta either. For example, diff(k*u_x, x) makes both k*u_x and u continuous.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import sympy

from lossjump.core.pde.calculus import DerivativeExpander, differentiate
from lossjump.core.pde.components import find_unsampled_component
from lossjump.core.pde.formula import evaluate_expression
from lossjump.core.pde.functions import (
    DISCONTINUOUS_FUNCTIONS,
    PIECEWISE_FUNCTIONS,
    Diff,
    across,
    get_level_set,
    make_symbol,
)
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.region import ConditionRegion, make_normal_symbol
from lossjump.core.pde.tables import TableFunction
from lossjump.errors import InputError

MAX_INTERFACES = 32
_MAX_CANDIDATE_COUNT = 4 * MAX_INTERFACES  # level sets, before duplicates are removed
_MAX_LABEL_LENGTH = 80
_LABEL_DIGITS = 10
# Interior points, and pairs across each interface, on which two level sets are compared.
_INTERIOR_POINT_COUNT, _COMPARISON_PAIR_COUNT = 4096, 256
# The random search for a sign change: its radii, relative to the box, and its points per radius.
_SEARCH_RADII, _SEARCH_POINT_COUNT = 0.6 ** np.arange(3, 40), 128
_SIGN_TOLERANCE = 1e-8  # relative to a level set's mean magnitude
_JUMP_SAMPLE_COUNT = 512
_JUMP_TOLERANCE = 1e-5  # relative to the largest magnitude in the interior


def find_piecewise_terms(expression: sympy.Expr) -> Iterator[sympy.Expr]:
    """Yield the piecewise calls in `expression`, except those in the level set of a jump."""
    if isinstance(expression, PIECEWISE_FUNCTIONS):
        yield expression
    for arg in expression.args[isinstance(expression, DISCONTINUOUS_FUNCTIONS) :]:
        yield from find_piecewise_terms(arg)


def depends_only_on_axes(problem: PDE, level_set: sympy.Expr) -> bool:
    """Return whether `level_set` contains no table, and no symbol but the axes of `problem`."""
    axis_symbols = set(map(make_symbol, problem.axes))
    return level_set.free_symbols <= axis_symbols and not level_set.has(TableFunction)


def check_discontinuities(
    problem: PDE, expander: DerivativeExpander, expression: sympy.Expr
) -> None:
    """Reject the jumps in `expression` whose effect a pointwise residual cannot represent.

    Args:
        problem: Defines the axes, fields and fitted constants.
        expander: Expands `Diff` nodes.
        expression: An equation or a condition, with its `Diff` nodes unexpanded.

    Raises:
        InputError: A jump's position depends on a fitted constant, or a jump is differentiated
            and its position depends on anything but the axes.
    """
    # A jump that comes from differentiating a kink in a field is allowed: it moves with the field.
    expanded_terms = (
        term
        for term in find_piecewise_terms(expander.expand_derivatives(expression))
        if not problem.find_derivatives(term.args[0])
    )
    for term in (*find_piecewise_terms(expression), *expanded_terms):
        fitted_names = {symbol.name for symbol in term.args[0].free_symbols} & set(problem.unknowns)
        if fitted_names and isinstance(term, DISCONTINUOUS_FUNCTIONS):
            raise InputError(
                f"a jump that moves with the fitted constant {min(fitted_names)} cannot be fitted; "
                "give it a width, as in tanh((x - a)/0.01)"
            )
    for derivative in expression.atoms(Diff):
        operand, axis = derivative.args
        for term in (
            *find_piecewise_terms(operand),
            *find_piecewise_terms(expander.expand_derivatives(operand)),
        ):
            level_set = expander.expand_derivatives(term.args[0])
            is_varying = level_set.has(axis) or problem.find_derivatives(level_set)
            if (
                isinstance(term, DISCONTINUOUS_FUNCTIONS)
                and is_varying
                and not depends_only_on_axes(problem, level_set)
            ):
                raise InputError(
                    "differentiates a jump whose position depends on a field, a table or a fitted "
                    "constant; give the jump a width with tanh. A kink (min, max, abs) may be "
                    "differentiated once"
                )


def with_interfaces(
    problem: PDE, expander: DerivativeExpander, unexpanded_equations: Sequence[sympy.Expr]
) -> PDE:
    """Return `problem` with its `interface_level_sets` and `interfaces` set.

    `unexpanded_equations` are its equations with their `Diff` nodes, which `expander` expands.
    """
    # A step's derivative is 0 on both sides, so only the unexpanded form still contains the step.
    piecewise_terms = (
        term
        for equation in (*unexpanded_equations, *problem.equations)
        for term in find_piecewise_terms(equation)
    )
    level_sets = _select_level_sets(
        problem, [expander.expand_derivatives(get_level_set(term)) for term in piecewise_terms]
    )
    surfaces = [
        ConditionRegion(f"{_format_level_set(level_set)} = 0", surface=level_set, is_paired=True)
        for level_set in level_sets
    ]
    surfaces += [
        ConditionRegion(
            f"periodic {problem.axes[axis]}", ((axis, problem.low[axis]),), is_paired=True
        )
        for axis in problem.periodic
        if any(level_set.has(make_symbol(problem.axes[axis])) for level_set in level_sets)
    ]
    interfaces = []
    for surface in surfaces:
        builder = _InterfaceConditionBuilder(problem, expander, surface)
        conditions = builder.build_conditions(unexpanded_equations)
        interfaces.append(replace(surface, conditions=conditions))
    return replace(problem, interface_level_sets=tuple(level_sets), interfaces=tuple(interfaces))


def _format_level_set(level_set: sympy.Expr) -> str:
    """Return `level_set` in the syntax of problem files, truncated for use as a label."""
    rounded = {x: sympy.Float(x, _LABEL_DIGITS) for x in level_set.atoms(sympy.Float)}
    text = str(level_set.xreplace(rounded))
    text = text.replace("least", "min").replace("most", "max").replace("**", "^")
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: _MAX_LABEL_LENGTH - 3]}..."


def _select_level_sets(problem: PDE, candidates: list[sympy.Expr]) -> list[sympy.Expr]:
    """Return the `candidates` that define distinct, fixed surfaces within the region."""
    # A boundary value that switches at some time makes the solution nonsmooth at that time too.
    candidates += [
        get_level_set(term)
        for condition_region in problem.condition_regions
        for condition in condition_region.conditions
        for term in find_piecewise_terms(condition)
        if get_level_set(term).free_symbols == {make_symbol("t")}
        and not problem.is_initial(condition_region)
    ]
    region = problem.region
    selected: dict[sympy.Expr, np.ndarray] = {}  # level set -> pairs of points across it
    points = problem.sample_interior(_INTERIOR_POINT_COUNT, np.random.default_rng(0))
    candidates = [
        level_set
        for level_set in dict.fromkeys(candidates)
        if depends_only_on_axes(problem, level_set)
    ]
    if len(candidates) > _MAX_CANDIDATE_COUNT:
        raise InputError(f"more than {_MAX_CANDIDATE_COUNT} different switches")
    for level_set in candidates:
        interface = ConditionRegion(surface=level_set, is_paired=True)
        if not region.compute_measure(interface):
            _check_constant_sign(problem, level_set, points)
            continue
        _check_components(problem, interface)
        pairs = region.sample_pairs(
            interface, _COMPARISON_PAIR_COUNT, np.random.default_rng(0)
        ).points
        if not any(
            _is_same_partition(problem, level_set, other, (points, pairs, other_pairs))
            for other, other_pairs in selected.items()
        ):
            selected[level_set] = pairs
        if len(selected) > MAX_INTERFACES:
            raise InputError(f"more than {MAX_INTERFACES} interfaces")
    return list(selected)


def _check_components(problem: PDE, interface: ConditionRegion) -> None:
    """Raise InputError if an inclusion, on either side of `interface`, would get no points."""
    for sign in (1, -1):
        if (point := find_unsampled_component(problem.region, interface, sign)) is not None:
            position = ", ".join(f"{value:.4g}" for value in point)
            raise InputError(
                f"the piece at ({position}) of {_format_level_set(interface.surface)} = 0 is too "
                "small, beside the rest, to get interface points. Give it a `where` of its own, "
                "at least a thousandth of the domain wide"
            )


def _check_constant_sign(problem: PDE, level_set: sympy.Expr, points: np.ndarray) -> None:
    """Raise InputError if `level_set` changes sign on a set too small for the line scan to find.

    A random search with a shrinking radius starts at the one of `points` that is nearest to zero.
    """
    region, rng = problem.region, np.random.default_rng(0)
    values = np.nan_to_num(region.evaluate_at(level_set, points))
    # Both signs occur without an interface if excluded regions separate them.
    if values.min() < 0 < values.max():
        return
    sign, mean_magnitude = np.sign(values.sum()), np.abs(values).mean()
    for radius in _SEARCH_RADII:
        objective = np.nan_to_num(sign * region.evaluate_at(level_set, points), nan=np.inf)
        best = points[objective.argmin()]
        points = best + radius * region.span * rng.uniform(-1, 1, (_SEARCH_POINT_COUNT, len(best)))
        points = np.vstack([best, points[region.contains(points, 0)]])
    # A level set that is zero on a face can take either sign there, through rounding.
    margins = region.compute_edge_margins()
    points = points.clip(region.low + margins, region.high - margins)
    if (sign * region.evaluate_at(level_set, points) < -_SIGN_TOLERANCE * mean_magnitude).any():
        raise InputError(
            f"what {_format_level_set(level_set)} = 0 encloses is too thin to be found: under a "
            "thousandth of the domain's width"
        )


def _is_same_partition(
    problem: PDE, first: sympy.Expr, second: sympy.Expr, point_sets: Sequence[np.ndarray]
) -> bool:
    """Return whether two level sets have equal signs at all points, or opposite signs at all."""
    region, points = problem.region, np.concatenate(point_sets)
    is_equal = (region.evaluate_at(first, points) > 0) == (region.evaluate_at(second, points) > 0)
    return len(np.unique(is_equal)) == 1


class _InterfaceConditionBuilder:
    """Derives the expressions that must be continuous across `interface`."""

    def __init__(
        self, problem: PDE, expander: DerivativeExpander, interface: ConditionRegion
    ) -> None:
        self._problem, self._expander, self._interface = problem, expander, interface
        self._pairs = problem.region.sample_pairs(
            interface, _JUMP_SAMPLE_COUNT, np.random.default_rng(0)
        )
        self._has_normal_component = np.abs(self._pairs.normals).max(axis=0) > 0  # by axis
        self._continuous: dict[sympy.Expr, None] = {}  # an ordered set
        # Each maps fluxes to coefficients. Only their linear combination is continuous.
        self._flux_balances: list[dict[sympy.Expr, sympy.Expr]] = []

    def build_conditions(self, equations: Sequence[sympy.Expr]) -> tuple[sympy.Expr, ...]:
        """Return the expressions whose jump must be zero, given the unexpanded `equations`."""
        for equation in equations:
            self._collect_conditions(equation, is_equation=True)
        conditions = dict(self._continuous)
        for balance in self._flux_balances:
            total_flux = sum(
                coefficient * flux
                for flux, coefficient in balance.items()
                if flux not in self._continuous
            )
            conditions[total_flux] = None
        return tuple(
            condition
            for condition in conditions
            if condition != 0 and self._needs_training(condition)
        )

    def _collect_conditions(self, expression: sympy.Expr, is_equation: bool = False) -> None:
        """Record the conditions under which `expression` has no Dirac delta on the interface."""
        problem, expand = self._problem, self._expander.expand_derivatives
        dummies = {
            derivative: sympy.Dummy(real=True)
            for derivative in self._find_outermost_derivatives(expression)
        }
        algebraic_form = expression.xreplace(dummies)
        back_substitutions = {dummy: expand(derivative) for derivative, dummy in dummies.items()}
        balance: dict[sympy.Expr, sympy.Expr] = {}
        for derivative, dummy in dummies.items():
            operand, axis = self._split_derivative(derivative)
            self._collect_conditions(operand)
            if self._has_normal_component[axis]:
                factor = differentiate(algebraic_form, dummy).xreplace(back_substitutions)
                factor = self._average_across_interface(factor) * make_normal_symbol(axis)
                balance[expand(operand)] = balance.get(expand(operand), 0) + factor
        remaining = {
            flux: coefficient
            for flux, coefficient in balance.items()
            if flux not in self._continuous
        }
        is_separable = len(remaining) == 1 or all(flux.is_Symbol for flux in remaining)
        if is_separable and (not is_equation or problem.find_derivatives(*remaining.values())):
            self._continuous |= dict.fromkeys(remaining)
        else:
            self._flux_balances.append(remaining)

    def _find_outermost_derivatives(self, expression: sympy.Expr) -> Iterator[sympy.Expr]:
        """Yield the `Diff` nodes and derivative symbols that lie within no other `Diff` node."""
        derivative = self._problem.derivatives.get(expression)
        if isinstance(expression, Diff) or (derivative and derivative.multi_index):
            yield expression
        else:
            for arg in expression.args:
                yield from self._find_outermost_derivatives(arg)

    def _split_derivative(self, derivative: sympy.Expr) -> tuple[sympy.Expr, int]:
        """Return the operand and the axis index of the last differentiation in `derivative`.

        For a mixed derivative symbol, an axis that crosses the interface is taken as the last.
        """
        if isinstance(derivative, Diff):
            return derivative.args[0], self._expander.axes.index(derivative.args[1])
        field, multi_index = self._problem.derivatives[derivative]
        *inner_axes, axis = sorted(multi_index, key=lambda axis: self._has_normal_component[axis])
        return self._problem.get_symbol(field, tuple(sorted(inner_axes))), axis

    def _average_across_interface(self, factor: sympy.Expr) -> sympy.Expr:
        """Return the mean of `factor` over both sides.

        A factor outside a derivative is not part of the flux, so its jump must not count.
        """

        def is_fixed_jump(term: sympy.Expr) -> bool:
            return isinstance(term, DISCONTINUOUS_FUNCTIONS) and depends_only_on_axes(
                self._problem, term.args[0]
            )

        if not any(map(is_fixed_jump, find_piecewise_terms(factor))):
            return factor
        opposite_side = factor.replace(
            is_fixed_jump, lambda term: term.func(across(term.args[0]), *term.args[1:])
        )
        return (factor + opposite_side) / 2

    def _needs_training(self, condition: sympy.Expr) -> bool:
        """Return whether `condition` contains a field.

        Raises:
            InputError: It contains no field and has a jump, which training cannot remove.
        """
        problem, region, pairs = self._problem, self._problem.region, self._pairs
        if problem.find_derivatives(condition):
            return True
        values = evaluate_expression(
            condition, region.build_scope(pairs) | problem.unknowns, len(pairs.points)
        )
        interior = region.sample_points(
            ConditionRegion(), _JUMP_SAMPLE_COUNT, np.random.default_rng(0)
        )
        interior = interior._replace(normals=np.resize(pairs.normals, interior.points.shape))
        interior_values = evaluate_expression(
            condition, region.build_scope(interior) | problem.unknowns, len(interior.points)
        )
        max_jump = np.abs(values[::2] - values[1::2]).max()
        if not max_jump <= _JUMP_TOLERANCE * np.nanmax(np.abs(interior_values)):
            raise InputError(
                f"differentiates a jump at {self._interface.label} that no field balances"
            )
        return False
