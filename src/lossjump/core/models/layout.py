"""Which entries of the parameter vector are weights, series coefficients and constants."""

from dataclasses import dataclass

import numpy as np

from lossjump.core.models.model import Model
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.structure import find_coefficient_fields
from lossjump.core.series import ChebyshevSeries

DAMPING_DEGREE_EXPONENT = 4.0


@dataclass(frozen=True)
class ParameterLayout:
    """The order is: network weights, each unknown field's series coefficients, fitted constants.

    The last two groups are the *estimated* parameters, which only data can determine.

    Attributes:
        model_size: The number of weights and series coefficients.
        series: The series of the unknown fields.
        constant_count: The number of fitted constants.
    """

    model_size: int
    series: tuple[ChebyshevSeries, ...]
    constant_count: int

    @classmethod
    def from_model(cls, model: Model, problem: PDE) -> "ParameterLayout":
        """Return the layout of the vector that trains `model` on `problem`."""
        coefficient_fields = find_coefficient_fields(problem)
        series = tuple(
            field_series
            for field_series in getattr(model, "series", ())
            if field_series.field in coefficient_fields
        )
        return cls(model.size, series, len(problem.unknowns))

    @property
    def size(self) -> int:
        """The length of the parameter vector."""
        return self.model_size + self.constant_count

    @property
    def weight_count(self) -> int:
        """The number of parameters that are not estimated."""
        return self.model_size - sum(map(len, self.series))

    @property
    def constants(self) -> slice:
        """The fitted constants' entries."""
        return slice(self.model_size, self.size)

    @property
    def estimated(self) -> slice:
        """The estimated parameters' entries."""
        return slice(self.weight_count, self.size)

    @property
    def estimated_indices(self) -> list[int]:
        """The estimated parameters' indices in the order of the statistics: constants first."""
        return [*range(self.model_size, self.size), *range(self.weight_count, self.model_size)]

    def compute_damping_scale(self) -> np.ndarray:
        """Return a damping multiplier for each entry of `estimated`.

        It is (1 + degree)^4 for a series coefficient, which favors smooth fields, and 1 for a
        constant.
        """
        series_scales = [
            (1 + field_series.degrees.sum(1)) ** DAMPING_DEGREE_EXPONENT
            for field_series in self.series
        ]
        return np.concatenate([*series_scales, np.ones(self.constant_count)])
