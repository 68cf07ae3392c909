"""Fits on a classical forward model alone, with no network."""

import numpy as np

import lossjump
from lossjump.core.inference.best_fit import search_constants
from lossjump.core.inference.classical_fit import create_classical_fit
from lossjump.core.inference.diagnostics import compute_fit_diagnostics
from lossjump.core.inference.minima import iter_equivalent_minima
from lossjump.core.observations import ObservationTable
from lossjump.core.pde.units import choose_units


def create_fit(keys, coordinates, values):
    """Return the fit of the ODE `keys` to `values` of its first field, and its units."""
    problem = lossjump.Problem(**keys)._pde
    columns = np.full((len(values), len(problem.fields)), np.nan)
    columns[:, 0] = values
    table = ObservationTable(coordinates[:, None], columns)
    units = choose_units("scaled", problem, table)
    return create_classical_fit(problem, table, units, None), units


def search_and_assess(keys, coordinates, values):
    """Return the best minimum's statistics, with the other minima's constants as `alternatives`."""
    fit, units = create_fit(keys, coordinates, values)
    scales, rng = np.abs(units.unknowns.scale), np.random.default_rng(0)
    search = search_constants(fit, scales, fit.table.points, rng)
    assert search.is_accurate
    best = fit.linearize(search.minima[0])
    statistics = compute_fit_diagnostics(fit.problem, fit.table, best)
    others = iter_equivalent_minima(fit, best, statistics, search.minima[1:])
    return statistics | {"alternatives": [constants for constants, _ in others]}


def define_ode(end, equations, conditions, **guesses):
    """Return the keys of an initial value problem on [0, `end`] whose constants are all fitted."""
    return {
        "domain": {"t": [0, end]},
        "equations": equations,
        "conditions": {"t = 0": conditions},
        "constants": {name: {"fit": guess} for name, guess in guesses.items()},
    }
