"""The statistics of a fit whose constants a search on a classical forward model has found."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossjump.core.drivers.alternatives import create_alternative_checkpoint
from lossjump.core.drivers.fit_solver import FitSolver
from lossjump.core.inference.classical_model import SolveError
from lossjump.core.inference.diagnostics import compute_fit_diagnostics
from lossjump.core.inference.minima import iter_equivalent_minima
from lossjump.core.pde.grids import make_cartesian_grid
from lossjump.core.splines.window import Window, interpolate_values


def compute_search_statistics(
    solver: FitSolver, candidate_terms: dict[str, np.ndarray] | None
) -> dict[str, Any] | None:
    """Return the keys of `compute_fit_diagnostics` at the best minimum of `solver`, and one more.

        alternatives  [{constants, checkpoint}], for each other minimum that fits as well

    The result is None if the search's constants are not final. `candidate_terms` are as in
    `LinearizedForwardModel`.
    """
    search, fit = solver.search, solver.create_fit()
    if not search.is_accurate or search.minima is None:
        return None
    try:
        best = replace(fit.linearize(search.minima[0]), candidate_terms=candidate_terms)
    except SolveError:  # a steady solve starts from the model, which has changed since the search
        return None
    statistics, alternatives = compute_fit_diagnostics(fit.problem, fit.table, best), []
    for constants, other in iter_equivalent_minima(fit, best, statistics, search.minima[1:]):
        values = dict(zip(fit.problem.unknowns, constants.tolist(), strict=True))
        checkpoint = create_alternative_checkpoint(solver.task, values)
        alternatives.append({"constants": other["constants"], "checkpoint": checkpoint})
    return statistics | {"alternatives": alternatives}


def differentiate_spline_parameters(solver: FitSolver, windows: Sequence[Window]) -> Tensor:
    """Return the derivative by each constant, (parameters, k), of the model made of `windows`.

    It interpolates the sensitivities of the classical forward model of `solver` in each window.
    The constants are in the user's units.
    """
    task, fit, minima = solver.task, solver.create_fit(), solver.search.minima
    assert minima is not None
    degree, is_transient = windows[0].coefficients.shape[2] - 1, windows[0].end > windows[0].start
    fractions = (np.polynomial.chebyshev.chebpts1(degree + 1) + 1) / 2
    grids = [
        make_cartesian_grid(
            [axis.greville_points for axis in window.mesh]
            + [window.start + fractions * (window.end - window.start)] * bool(is_transient)
        )
        for window in windows
    ]
    sensitivity = fit.model.predict(minima[0], np.vstack(grids), fit.level).compute_sensitivity()
    sensitivity = sensitivity / np.array(task.units.fields.scale)[:, None]
    parts = np.split(sensitivity, np.cumsum([len(grid) for grid in grids[:-1]], dtype=int))
    blocks = []
    for window, values in zip(windows, parts, strict=True):
        values = values.reshape(len(window.coefficients), -1)
        if window.mesh:
            values = interpolate_values(values, window.mesh).coefficients
        values = values.reshape(len(values), degree + 1, *sensitivity.shape[1:])
        inverse = np.linalg.inv(window.tabulate_time(fractions, 0))
        blocks.append(np.einsum("dt,btfk->bfdk", inverse, values).reshape(-1, len(minima[0])))
    return torch.from_numpy(np.vstack([*blocks, np.diag(np.reciprocal(task.units.unknowns.scale))]))
