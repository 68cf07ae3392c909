"""Closed-form models that replace the network, so that the statistics are tested quickly."""

import numpy as np

from lossjump.core.inference.diagnostics import compute_fit_diagnostics
from lossjump.core.inference.estimate import estimate_parameters
from lossjump.core.inference.linearized_model import LinearizedForwardModel
from lossjump.core.observations import ObservationTable
from lossjump.core.pde.problem import PDE

SLAB = PDE(("x", "t"), (0.0, 0.0), (1.0, 2.0), ("u",), {"D": 0.2, "a": 2.0})
POINTS = np.array([(x, t) for x in (0.1, 0.3, 0.5, 0.8) for t in np.linspace(0.02, 2, 100)])

COMPLEX_STEP = 1e-30
MAX_ITERATIONS = 40
MAX_BACKTRACKS = 12
STEP_TOLERANCE = 0.02  # in standard errors


def evaluate_slab(points, D, a, loss=0.0):
    """Return the solution, (n, 1), of u_t = D u_xx - loss u from a sin(pi x) + sin(2 pi x)."""
    x, t = points.T
    modes = (
        amplitude * np.sin(k * np.pi * x) * np.exp(-D * (k * np.pi) ** 2 * t)
        for k, amplitude in ((1, a), (2, 1))
    )
    return (sum(modes) * np.exp(-loss * t))[:, None]


def linearize_model(model, parameters, **attributes):
    """Linearize `model`, which maps parameters to (n, fields), at `parameters` by complex steps.

    `attributes` are further arguments of the LinearizedForwardModel that is returned.
    """
    predicted = model(parameters)
    columns = [
        model(parameters + 1j * COMPLEX_STEP * unit_vector).imag / COMPLEX_STEP
        for unit_vector in np.eye(len(parameters))
    ]
    sensitivity = np.stack(columns, -1) if columns else np.zeros((*predicted.shape, 0))
    return LinearizedForwardModel(
        parameters, predicted, sensitivity, np.zeros(predicted.shape[1]), **attributes
    )


def fit_parameters(problem, table, linearize, coefficients=()):
    """Fit `problem` to `table` by Gauss-Newton with a line search, and return the diagnostics.

    `linearize` maps parameters to a LinearizedForwardModel. `coefficients` are the initial values
    of the unknown fields' series.
    """
    parameters = np.array([*problem.unknowns.values(), *coefficients], float)
    for iteration in range(MAX_ITERATIONS):
        model = linearize(parameters)
        estimate = estimate_parameters(problem, table, model)
        if estimate.standardized_step_length < STEP_TOLERANCE:
            return compute_fit_diagnostics(problem, table, model)
        objective = estimate.compute_objective(model.predicted, parameters) if iteration else np.inf
        for step_size in 0.5 ** np.arange(MAX_BACKTRACKS):
            trial = parameters + step_size * (estimate.parameters - parameters)
            if estimate.compute_objective(linearize(trial).predicted, trial) < objective:
                break
        parameters = trial
    raise AssertionError(f"Gauss-Newton did not converge in {MAX_ITERATIONS} iterations")


def fit_slab(values, points=POINTS, problem=SLAB, **columns):
    """Return the diagnostics of D and a, fitted to `values` at `points`.

    `columns` are further arguments of the ObservationTable. Heat loss is the one candidate term.
    """

    def linearize_slab(parameters):
        loss_sensitivity = -points[:, 1:] * evaluate_slab(points, *parameters)
        return linearize_model(
            lambda p: evaluate_slab(points, *p),
            parameters,
            candidate_terms={"a multiple of u": loss_sensitivity},
        )

    return fit_parameters(problem, ObservationTable(points, values, **columns), linearize_slab)


def sample_ar1_noise(rng, autocorrelation, sensor_count=4, time_count=100):
    """Return unit-variance AR(1) noise, (sensor_count * time_count, 1), independent by sensor."""
    noise = rng.normal(size=(sensor_count, time_count))
    for index in range(1, time_count):
        noise[:, index] = (
            autocorrelation * noise[:, index - 1]
            + (1 - autocorrelation**2) ** 0.5 * noise[:, index]
        )
    return noise.reshape(-1, 1)
