"""Scales equations and conditions so that a residual has the size of the error that causes it."""

from dataclasses import replace

import numpy as np
import sympy
import torch

from lossjump.core.pde.expressions import make_symbol
from lossjump.core.pde.formula import evaluate_expression
from lossjump.core.residuals.terms import LossTerm
from lossjump.core.task import Task

TYPICAL_WAVENUMBER = 3.0  # of an error, on axes that run from -1 to 1
_MAX_SAMPLE_SIZE = 256  # points at which the gain is evaluated
_FIELD_STANDARD_DEVIATION = 0.5  # of the random fields and derivatives at those points
_SYMBOLIC_POINT_COUNT = 4  # points that give the gain's dependence on the fitted constants
_MIN_RELATIVE_SQUARED_GAIN = 1e-6  # keeps the gain positive for all values of those constants
# If the squared gain exceeds its median by the first factor anywhere, its pointwise value over the
# second is added to the median.
_MAX_SQUARED_GAIN_RATIO, _POINTWISE_GAIN_DIVISOR = 30, 10


def normalize_residuals(task: Task, terms: list[LossTerm]) -> list[LossTerm]:
    """Return `terms` with each expression divided by its gain.

    The gain is the size of the expression's response to a wave of amplitude 1 in the fields.
    `terms` is returned unchanged unless the units of `task` are balanced.
    """
    if not task.units.balanced:
        return terms
    return [
        replace(
            term, expressions=tuple(e / _estimate_gain(task, term, e) for e in term.expressions)
        )
        for term in terms
    ]


def _estimate_gain(task: Task, term: LossTerm, expression: sympy.Expr) -> sympy.Expr:
    """Return the median gain of `expression` over the points of `term`.

    It is a function of the fitted constants. Otherwise k = h = 0 would minimize the residual of
    k T_x = h T.
    """
    problem, rng = task.problem, np.random.default_rng(0)
    generator = torch.Generator(task.tensor_template.device).manual_seed(0)
    batch = term.sampler.sample_batch(generator)[:-1, :_MAX_SAMPLE_SIZE]
    scope = dict(zip((*problem.axes, *term.known_columns), batch.cpu().numpy(), strict=True))
    size, derivatives = batch.shape[1], problem.find_derivatives(expression)
    scope |= {symbol.name: rng.normal(0, _FIELD_STANDARD_DEVIATION, size) for symbol in derivatives}
    squared_gain: sympy.Expr = sum(
        (TYPICAL_WAVENUMBER ** len(multi_index) * expression.diff(symbol)) ** 2
        for symbol, (_, multi_index) in derivatives.items()
    )
    squared_gains = evaluate_expression(squared_gain, scope | problem.unknowns, size)
    valid_indices = np.flatnonzero(np.isfinite(squared_gains) & (squared_gains > 0))
    if not len(valid_indices):
        return sympy.Float(1)
    median = float(np.median(squared_gains[valid_indices]))
    symbolic_indices = valid_indices[:_SYMBOLIC_POINT_COUNT]
    substitutions = [
        {make_symbol(name): sympy.Float(values[index]) for name, values in scope.items()}
        for index in symbolic_indices
    ]
    estimate = sympy.Float(median)
    if squared_gain.free_symbols & set(map(make_symbol, problem.unknowns)):
        symbolic_sum = sum(squared_gain.xreplace(substitution) for substitution in substitutions)
        initial_sum = squared_gains[symbolic_indices].sum()
        estimate *= symbolic_sum / initial_sum + _MIN_RELATIVE_SQUARED_GAIN
    # A coefficient such as 1/r would let a few points outweigh all others.
    pointwise = squared_gain.xreplace({symbol: substitutions[0][symbol] for symbol in derivatives})
    if not term.is_paired:
        maximum = evaluate_expression(pointwise, scope | problem.unknowns, size).max()
        if maximum > _MAX_SQUARED_GAIN_RATIO * median:
            estimate += pointwise / _POINTWISE_GAIN_DIVISOR
    return sympy.sqrt(estimate)
