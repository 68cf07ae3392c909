"""Local parameter estimation as an outer loop around the network, where no classical model serves.

The forward model solves the equations for given parameters, and gives the sensitivity of its
predictions to them. Least squares on the data alone then moves the parameters, so no weight between
data and equations enters the estimate.
"""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from lossjump.core.inference.censoring import censor_readings
from lossjump.core.inference.estimate import ParameterEstimate, estimate_parameters
from lossjump.core.inference.linearized_model import LinearizedForwardModel
from lossjump.core.observations import ObservationTable
from lossjump.core.pde.problem import PDE


class ForwardModel(Protocol):
    """Maps the estimated parameters, constants first, to predictions at the data's rows."""

    @property
    def parameter_scales(self) -> np.ndarray:
        """The typical size of each parameter."""

    def linearize(self) -> LinearizedForwardModel:
        """Return the current parameters, the predictions and their sensitivities."""

    def move_parameters(self, change: np.ndarray) -> None:
        """Add `change` to the parameters."""


@dataclass(frozen=True)
class EstimatorOptions:
    """The trust region of a Gauss-Newton iteration.

    Attributes:
        max_relative_step: The largest change of a parameter, as a fraction of its size.
        min_size_fraction: A constant's size counts as at least this fraction of its scale.
    """

    max_relative_step: float = 0.6
    min_size_fraction: float = 0.25


@dataclass
class ParameterEstimator:
    """Fits the constants and unknown fields of `problem` to `table`, in the user's units."""

    problem: PDE
    table: ObservationTable
    options: EstimatorOptions = field(default_factory=EstimatorOptions)

    def step(self, model: ForwardModel) -> ParameterEstimate:
        """Move the parameters of `model` by one iteration.

        Returns:
            The unsafeguarded Gauss-Newton step, with the noise and the outliers that it implies.
        """
        options, linearized = self.options, model.linearize()
        table = censor_readings(self.problem, self.table, linearized)[0]
        estimate = estimate_parameters(self.problem, table, linearized)
        parameters = linearized.parameters
        change = estimate.parameters - parameters
        min_sizes = options.min_size_fraction * np.abs(model.parameter_scales)
        max_change = options.max_relative_step * np.maximum(np.abs(parameters), min_sizes)
        max_change[len(self.problem.unknowns) :] = options.max_relative_step
        model.move_parameters(change / max(1.0, np.max(np.abs(change) / max_change)))
        return estimate
