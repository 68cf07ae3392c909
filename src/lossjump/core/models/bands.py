"""The standard errors of a fitted model's outputs at any point, by the delta method.

An output's variance is s' C s, for its sensitivity s to the estimates and their covariance C, plus
the variance that the solver's own error causes.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lossjump.core.models.outputs import OutputEvaluator

# An output depends on a null direction where its change along it exceeds both of these fractions:
# of the sum of the magnitudes of that change's terms, and of its own standard deviation.
MIN_UNCANCELLED_FRACTION, MIN_SPREAD_FRACTION = 0.02, 0.005


@dataclass(frozen=True)
class Bands:
    """What gives the standard errors for q estimates. The field names are keys of a checkpoint.

    Attributes:
        directions: The derivative of the parameter vector by each estimate, (parameters, q).
        covariance: Of the estimates, (q, q). It omits the null directions.
        null_directions: Changes of the estimates that the data do not constrain, (q, m).
        null_thresholds: The change along each of those that counts as an effect, (outputs, m).
        field_errors: The solver's RMS error in the network's units, or NaN where it is unknown.
        gauge_fields: The indices of the fields that are defined only up to a constant.
        residual_dof: The degrees of freedom of the noise's estimate.
    """

    directions: Tensor
    covariance: Tensor
    null_directions: Tensor
    null_thresholds: Tensor
    field_errors: tuple[float, ...]
    gauge_fields: tuple[int, ...]
    residual_dof: float

    def compute_fit_variance(self, sensitivity: np.ndarray) -> np.ndarray:
        """Return s' C s, (n, outputs), for each row s of `sensitivity`, (n, outputs, q).

        It is infinite where an output depends on a null direction.
        """
        variance = np.abs(((sensitivity @ self.covariance.numpy()) * sensitivity).sum(axis=2))
        changes = np.abs(sensitivity @ self.null_directions.numpy())
        return np.where((changes > self.null_thresholds.numpy()).any(axis=2), np.inf, variance)

    def compute_standard_errors(self, outputs: OutputEvaluator, points: np.ndarray) -> np.ndarray:
        """Return the standard errors of `outputs` at `points`, (n, axes), as (n, outputs)."""
        variances = [
            self.compute_fit_variance(outputs.differentiate(chunk, self.directions))
            + outputs.propagate_errors(chunk, self.field_errors, self.gauge_fields)
            for chunk in outputs.split_points(points)
        ]
        return np.sqrt(np.concatenate(variances))


def compute_null_thresholds(
    values: np.ndarray, sensitivity: np.ndarray, null_directions: np.ndarray
) -> np.ndarray:
    """Return `Bands.null_thresholds`, which are above the sensitivities' numerical error.

    Args:
        values: The outputs at points that fill the region, (n, outputs).
        sensitivity: Their derivatives by the estimates, (n, outputs, q).
        null_directions: Shape (q, m). Each changes some constant by its own size.
    """
    magnitudes = np.nan_to_num(np.abs(sensitivity)) @ np.abs(null_directions)
    spreads = np.ma.masked_invalid(values).std(axis=0).filled(0)
    return np.maximum(
        MIN_UNCANCELLED_FRACTION * np.sqrt(np.mean(magnitudes**2, axis=0)),
        MIN_SPREAD_FRACTION * spreads[:, None],
    )
