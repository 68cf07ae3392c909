"""A solved problem's predictions at the data's rows, and their derivatives by the parameters."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lossjump.core.series import ChebyshevSeries

type ChiSquareMinimizer = Callable[
    [np.ndarray, np.ndarray, np.ndarray, int], tuple[np.ndarray, float]
]


@dataclass(frozen=True)
class LinearizedForwardModel:
    """The map from q parameters to predictions at n rows, to first order.

    The parameters are the unknown constants, then each series' coefficients. Values and constants
    are in the user's units. Coefficients are in the network's, where a field has unit scale.
    Derivatives are total: the solution changes so that the equations stay satisfied.

    Attributes:
        parameters: (q,). The linearization point.
        predicted: (n, fields).
        sensitivity: (n, fields, q). The derivative of `predicted` by `parameters`.
        numerical_error: (fields,). The solver's estimated RMS error in `predicted`.
        series: The basis of each unknown field.
        constraints: Conditions on the parameters p alone, as rows [A | b] with
            A (p - parameters) + b = 0.
        candidate_terms: The sensitivity, (n, fields), to each term that the problem may lack, by
            a description such as "a multiple of T in equation 1".
        effective_dof: The degrees of freedom with which the network's weights fit the data; 0 if
            the equations determine the solution.
        second_directional_derivative: Maps a change of the parameters, (q,), to the second
            derivative of `predicted` along it.
        minimize_chi_square: Solves the nonlinear problem, if that is affordable. It maps the data,
            their weights, the first parameters and the index of a fixed one to the best parameters
            and their chi-square.
    """

    parameters: np.ndarray
    predicted: np.ndarray
    sensitivity: np.ndarray
    numerical_error: np.ndarray
    series: tuple[ChebyshevSeries, ...] = ()
    constraints: np.ndarray | None = None
    candidate_terms: dict[str, np.ndarray] | None = None
    effective_dof: float = 0.0
    second_directional_derivative: Callable[[np.ndarray], np.ndarray] | None = None
    minimize_chi_square: ChiSquareMinimizer | None = None
