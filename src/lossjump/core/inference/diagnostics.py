"""The statistics of a fit at its optimum, as plain values that a checkpoint can store."""

from typing import Any

import numpy as np

from lossjump.core.inference.censoring import censor_readings
from lossjump.core.inference.constant_transform import get_bounds
from lossjump.core.inference.covariance import compute_parameter_covariance
from lossjump.core.inference.estimate import ParameterEstimate, estimate_parameters
from lossjump.core.inference.goodness_of_fit import MIN_TEST_DOF, run_lack_of_fit_tests
from lossjump.core.inference.identifiability import find_identifiable_combinations
from lossjump.core.inference.intervals import compute_interval
from lossjump.core.inference.linearized_model import LinearizedForwardModel
from lossjump.core.inference.residual_regression import ResidualRegression
from lossjump.core.observations import ObservationTable
from lossjump.core.pde.problem import PDE

# The noise is listed by sensor only up to this many sensors.
MAX_SENSORS = 50
# At this skew, a sensitivity that decays exponentially vanishes within two standard errors.
SKEW_THRESHOLD = 0.5
# A constant within this many standard errors of a bound is at that bound.
ACTIVE_BOUND_TOLERANCE = 1e-6
# The rows are thinned to at most this many to average the variance of the predictions.
MAX_UNCERTAINTY_ROWS = 5000


def compute_fit_diagnostics(
    problem: PDE, table: ObservationTable, forward_model: LinearizedForwardModel
) -> dict[str, Any]:
    """Return the statistics of the fit of `problem` to `table`, in the user's units.

    `forward_model` is linearized at the optimum. The keys are:

    constants      {name: {value, standard_error, interval, determined, at_bound: "min", "max" or
                   None, loose: "above", "below" or None}}; `loose` is the side to which the profile
                   likelihood is skewed
    correlations   {name: {other: coefficient}}, of the identifiable constants
    combinations   [{constants, expression, value, standard_error}], of the unidentifiable ones
    noise          {field: {deviation, given, grows, resolution, sensors: {name: deviation}}}
    memory         the noise's correlation time, or None
    outliers       [{line, row, field, sensor, experiment, value, predicted}], `row` from 0
    censored       [{field, limit, side, count}], as `censor_readings` gives them
    disagreements  a message for each lack-of-fit test that fails
    tested         whether there were enough residual degrees of freedom for those tests
    uncertainty    {field: {absolute, relative}}: its RMS standard error at the rows
    series         {field: {axes, degree, coefficients, covariance}}, in the network's units
    estimates      {covariance, null_directions, residual_dof} of all q parameters
    """
    table, censored = censor_readings(problem, table, forward_model)
    estimate = estimate_parameters(problem, table, forward_model)
    regression = ResidualRegression(estimate, forward_model) if estimate.fields else None
    covariance = compute_parameter_covariance(estimate, regression)
    correlation_time = None
    if regression and regression.is_correlated:
        time_axis = problem.axes.index("t")
        duration = problem.high[time_axis] - problem.low[time_axis]
        correlation_time = float(regression.best_noise_model.correlation_time * duration)
    residual_dof = regression.residual_dof if regression and table.noise is None else np.inf
    return {
        **_summarize_constants(problem, forward_model, estimate, covariance, residual_dof),
        "noise": _summarize_noise(problem, table, estimate),
        "memory": correlation_time,
        "outliers": _list_outliers(problem, table, forward_model, estimate),
        "censored": censored,
        "disagreements": run_lack_of_fit_tests(problem, table, regression) if regression else [],
        "tested": bool(regression and regression.residual_dof >= MIN_TEST_DOF),
        "uncertainty": _compute_field_uncertainty(problem, forward_model, estimate, covariance),
        "series": _summarize_series(problem, forward_model, covariance),
        "estimates": {
            "covariance": covariance.tolist(),
            "null_directions": estimate.step.null_directions.tolist(),
            "residual_dof": float(residual_dof),
        },
    }


def get_sensor_name(problem: PDE, table: ObservationTable, row: int) -> str:
    """Return the sensor's name at `row` of `table`, or else its position in `problem`."""
    if table.sensors is not None and table.sensors[row]:
        return str(table.sensors[row])
    coordinates = zip(problem.axes, table.points[row], strict=True)
    return ", ".join(f"{axis} = {value:g}" for axis, value in coordinates if axis != "t")


def _compute_skew(
    forward_model: LinearizedForwardModel,
    estimate: ParameterEstimate,
    covariance: np.ndarray,
    index: int,
) -> float:
    """Return the relative growth of the sensitivity to constant `index` over one standard error.

    The other parameters move with it, as along its profile likelihood.
    """
    second_derivative = forward_model.second_directional_derivative
    if second_derivative is None or not (error := max(covariance[index, index], 0) ** 0.5):
        return 0.0
    curvature = second_derivative(covariance[index] / error) * estimate.weights**2
    factor = estimate.step.covariance_factor
    return factor[index] @ factor.T @ np.tensordot(curvature, forward_model.sensitivity, 2) / error


def _find_loose_side(skew: float, interval: list[float | None] | None) -> str | None:
    """Return the side on which `interval` is unbounded, or to which `skew` stretches it."""
    if interval and None in interval:
        return "above" if interval[1] is None else "below"
    return ("above" if skew < 0 else "below") if abs(skew) > SKEW_THRESHOLD else None


def _summarize_constants(
    problem: PDE,
    forward_model: LinearizedForwardModel,
    estimate: ParameterEstimate,
    covariance: np.ndarray,
    residual_dof: float,
) -> dict[str, Any]:
    """Return the entries `constants`, `correlations` and `combinations`."""
    names, count = list(problem.unknowns), len(problem.unknowns)
    values = forward_model.parameters[:count]
    errors = np.sqrt(np.maximum(covariance.diagonal()[:count], 0))
    is_noise_known = residual_dof >= 1
    unidentifiable_mask = estimate.step.unidentifiable_mask | (not is_noise_known)
    constants = {}
    for index, name in enumerate(names):
        bounds = zip(("min", "max"), problem.bounds[index] if problem.bounds else (), strict=False)
        active_bounds = [
            side
            for side, bound in bounds
            if abs(estimate.parameters[index] - bound) <= ACTIVE_BOUND_TOLERANCE * errors[index]
        ]
        is_identifiable = not unidentifiable_mask[index]
        skew, interval = 0.0, None
        if is_identifiable:
            skew = _compute_skew(forward_model, estimate, covariance, index)
            interval = compute_interval(
                forward_model, estimate, covariance, index, skew, residual_dof, get_bounds(problem)
            )
        constants[name] = {
            "value": float(values[index]) if is_identifiable else None,
            "standard_error": float(errors[index]) if is_identifiable else None,
            "interval": interval,
            "determined": is_identifiable,
            "at_bound": active_bounds[0] if active_bounds and is_identifiable else None,
            "loose": _find_loose_side(skew, interval),
        }
    indices = np.flatnonzero(~unidentifiable_mask & (errors > 0))
    correlations = {
        names[i]: {
            names[j]: float(covariance[i, j] / errors[i] / errors[j]) for j in indices if j != i
        }
        for i in indices
    }
    combinations = []
    if is_noise_known and unidentifiable_mask.any():
        directions = estimate.step.unidentifiable_directions
        combinations = find_identifiable_combinations(
            problem, values, directions, unidentifiable_mask, covariance[:count, :count]
        )
    return {"constants": constants, "correlations": correlations, "combinations": combinations}


def _summarize_noise(
    problem: PDE, table: ObservationTable, estimate: ParameterEstimate
) -> dict[str, Any]:
    """Return the entry `noise`."""
    summaries = {}
    for observations, noise in estimate.fields:
        rows, field = observations.rows, observations.field
        is_specified = table.noise is not None and np.isfinite(table.noise[rows, field])
        varies_by_sensor = noise.is_per_sensor or (
            np.any(is_specified) and np.ptp(noise.deviation) > 0
        )
        sensor_deviations = {}
        if varies_by_sensor and 0 < observations.sensor[-1] < MAX_SENSORS:
            for sensor in range(observations.sensor[-1] + 1):
                sensor_mask = observations.sensor == sensor
                name = get_sensor_name(problem, table, rows[sensor_mask][0])
                sensor_deviations[name] = float(np.sqrt(np.mean(noise.deviation[sensor_mask] ** 2)))
        summaries[problem.fields[field]] = {
            "deviation": float(np.sqrt(np.mean(noise.deviation**2))),
            "given": bool(np.all(is_specified)),
            "grows": noise.is_signal_dependent,
            "resolution": observations.resolution or None,
            "sensors": sensor_deviations,
        }
    return summaries


def _list_outliers(
    problem: PDE,
    table: ObservationTable,
    forward_model: LinearizedForwardModel,
    estimate: ParameterEstimate,
) -> list[dict]:
    """Return the entry `outliers`."""
    return [
        {
            "line": int(row if table.line_numbers is None else table.line_numbers[row]),
            "row": int(row),
            "field": problem.fields[field],
            "sensor": None if table.sensors is None else str(table.sensors[row]) or None,
            "experiment": None if table.experiments is None else str(table.experiments[row]),
            "value": float(table.values[row, field]),
            "predicted": float(forward_model.predicted[row, field]),
        }
        for row, field in np.argwhere(np.isfinite(table.values) & ~estimate.inlier_mask)
    ]


def _compute_field_uncertainty(
    problem: PDE,
    forward_model: LinearizedForwardModel,
    estimate: ParameterEstimate,
    covariance: np.ndarray,
) -> dict[str, Any]:
    """Return the entry `uncertainty`: the parameters' part, plus noise that the network fitted."""
    if not estimate.fields:
        return {}
    subsample = np.s_[:: len(forward_model.predicted) // MAX_UNCERTAINTY_ROWS + 1]
    sensitivity = forward_model.sensitivity[subsample]
    variance = ((sensitivity @ covariance) * sensitivity).sum(axis=2).mean(axis=0)
    observation_count = sum(len(observations) for observations, _ in estimate.fields)
    mean_leverage = forward_model.effective_dof / observation_count
    for observations, noise in estimate.fields:
        variance[observations.field] += mean_leverage * np.mean(noise.deviation**2)
    rms_values = np.sqrt(np.mean(forward_model.predicted[subsample] ** 2, axis=0))
    errors = np.abs(variance) ** 0.5
    return {
        name: {"absolute": float(error), "relative": float(error / rms) if rms else 0.0}
        for name, error, rms in zip(problem.fields, errors, rms_values, strict=True)
    }


def _summarize_series(
    problem: PDE, forward_model: LinearizedForwardModel, covariance: np.ndarray
) -> dict[str, Any]:
    """Return the entry `series`."""
    summaries, offset = {}, len(problem.unknowns)
    for series in forward_model.series:
        block = slice(offset, offset + len(series))
        offset += len(series)
        summaries[problem.fields[series.field]] = {
            "axes": list(series.axes),
            "degree": series.degree,
            "coefficients": forward_model.parameters[block].tolist(),
            "covariance": covariance[block, block].tolist(),
        }
    return summaries
