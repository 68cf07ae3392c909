"""The other minima that fit the data about as well as the best one."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from lossjump.core.inference.censoring import censor_readings
from lossjump.core.inference.classical_fit import ClassicalFit
from lossjump.core.inference.classical_model import SolveError
from lossjump.core.inference.diagnostics import compute_fit_diagnostics
from lossjump.core.inference.estimate import estimate_parameters
from lossjump.core.inference.linearized_model import LinearizedForwardModel

MAX_LIKELIHOOD_RATIO = 100  # of the best minimum to an alternative


def iter_equivalent_minima(
    fit: ClassicalFit,
    best: LinearizedForwardModel,
    statistics: dict[str, Any],
    candidates: np.ndarray,
) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
    """Yield the constants and the statistics of each distinct minimum that the data allow.

    A point of a flat valley, or of a plateau on which a constant has lost its effect, is none.

    Args:
        fit: The problem, its data and its classical model.
        best: The linearization at the best minimum.
        statistics: Its result of `compute_fit_diagnostics`.
        candidates: (m, k). The other minima of the search.
    """
    if not len(candidates):
        return
    table = censor_readings(fit.problem, fit.table, best)[0]
    estimate = estimate_parameters(fit.problem, table, best)
    min_cost = estimate.compute_objective(best.predicted, best.parameters)
    errors = np.sqrt(np.diagonal(statistics["estimates"]["covariance"]))
    is_determined = np.array([each["determined"] for each in statistics["constants"].values()])
    if not is_determined.any():
        return
    white_errors = np.linalg.norm(estimate.step.covariance_factor, axis=1)
    inflation = np.max(errors[is_determined] / white_errors[is_determined]) ** 2
    dof, max_increase = statistics["estimates"]["residual_dof"], 2 * np.log(MAX_LIKELIHOOD_RATIO)
    if np.isfinite(dof):  # A worse fit would have been explained by more noise.
        max_increase = dof * np.expm1(max_increase / max(dof, 1))
    accepted = [best.parameters]
    for constants in candidates:
        distances = np.abs(np.array(accepted) - constants)[:, is_determined] / errors[is_determined]
        if distances.max(axis=1).min() <= 1:
            continue
        with suppress(SolveError):
            linearized = fit.linearize(constants)
            increase = estimate.compute_objective(linearized.predicted, constants) - min_cost
            if increase > inflation * max_increase:
                continue
            other = compute_fit_diagnostics(fit.problem, fit.table, linearized)
            if (
                sum(each["determined"] for each in other["constants"].values())
                >= is_determined.sum()
            ):
                accepted.append(constants)
                yield constants, other
