"""Estimates and diagnostics, against closed-form models and scipy's least squares."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import least_squares

from closed_form_models import (
    POINTS,
    SLAB,
    evaluate_slab,
    fit_parameters,
    fit_slab,
    linearize_model,
    sample_ar1_noise,
)
from lossjump.core.inference.correlation import OUNoiseModel
from lossjump.core.inference.diagnostics import compute_fit_diagnostics
from lossjump.core.inference.estimate import estimate_parameters
from lossjump.core.observations import ObservationTable
from lossjump.core.pde.expressions import make_symbol
from lossjump.core.pde.problem import PDE
from lossjump.core.series import ChebyshevSeries

TRUTH = evaluate_slab(POINTS, 0.1, 3.0)
WHITE_NOISE = np.random.default_rng(0).normal(size=TRUTH.shape)
NOISY = TRUTH + 0.02 * WHITE_NOISE


def get_constant_entries(diagnostics, key):
    return np.array([constant[key] for constant in diagnostics["constants"].values()])


def fit_classical(values, noise=1.0, bounds=(-np.inf, np.inf)):
    """Return scipy's estimates of D and a from `values`, and their covariance."""
    optimum = least_squares(
        lambda p: ((evaluate_slab(POINTS, *p) - values) / noise).ravel(), [0.2, 2.0], bounds=bounds
    )
    variance = 2 * optimum.cost / (len(values) - 2)
    return optimum.x, variance * np.linalg.inv(optimum.jac.T @ optimum.jac)


def test_fit_matches_least_squares_for_white_noise():
    diagnostics = fit_slab(NOISY)
    values, covariance = fit_classical(NOISY)
    errors = np.sqrt(covariance.diagonal())
    assert (np.abs(get_constant_entries(diagnostics, "value") - values) < 0.05 * errors).all()
    assert get_constant_entries(diagnostics, "standard_error") == pytest.approx(errors, rel=0.01)
    assert diagnostics["correlations"]["D"]["a"] == pytest.approx(
        covariance[0, 1] / errors.prod(), 1e-3
    )
    assert not (diagnostics["outliers"] or diagnostics["disagreements"] or diagnostics["memory"])
    assert json.loads(json.dumps(diagnostics, allow_nan=False)) == diagnostics


def test_fit_ignores_duplicate_rows():
    duplicated, original = (
        fit_slab(np.tile(NOISY, (2, 1)), np.tile(POINTS, (2, 1))),
        fit_slab(NOISY),
    )
    for key in ("value", "standard_error"):
        assert get_constant_entries(duplicated, key) == pytest.approx(
            get_constant_entries(original, key)
        )
    assert not duplicated["disagreements"] and duplicated["memory"] is None


def test_lack_of_fit_tolerates_solver_error_on_exact_data():
    table = ObservationTable(POINTS, TRUTH)
    forward_model = linearize_model(lambda p: evaluate_slab(POINTS, *p), np.array([0.1, 3.0]))
    assert (estimate_parameters(SLAB, table, forward_model).noise > 0).all()
    solver_error = 1e-3 * np.sin(3 * POINTS[:, 1:])
    inexact = replace(forward_model, predicted=TRUTH + solver_error)
    assert compute_fit_diagnostics(SLAB, table, inexact)["disagreements"]
    diagnostics = compute_fit_diagnostics(
        SLAB, table, replace(inexact, numerical_error=np.array([solver_error.std()]))
    )
    assert not diagnostics["disagreements"] and not diagnostics["outliers"]


@pytest.mark.parametrize("is_scattered", [False, True])
def test_fit_excludes_outliers_and_lists_their_lines(is_scattered):
    points = np.random.default_rng(1).uniform(0, (1, 2), POINTS.shape) if is_scattered else POINTS
    values = evaluate_slab(points, 0.1, 3.0) + 0.02 * WHITE_NOISE
    outlier_rows = [0, 57, 58, 230, *range(310, 325)]
    values[[0, 57, 58, 230], 0] += [0.3, 2, 2.5, -0.2]
    values[310:325] = -999
    names = None if is_scattered else np.repeat(list("ABCD"), 100)
    diagnostics = fit_slab(values, points, line_numbers=np.arange(400) + 2, sensors=names)
    assert [outlier["line"] - 2 for outlier in diagnostics["outliers"]] == outlier_rows
    assert diagnostics["outliers"][3]["sensor"] == (None if is_scattered else "C")
    assert (
        abs(get_constant_entries(diagnostics, "value") - [0.1, 3])
        < 3 * get_constant_entries(diagnostics, "standard_error")
    ).all()
    assert not diagnostics["disagreements"]


@pytest.mark.parametrize(
    ("values", "expected_text"),
    [
        (evaluate_slab(POINTS, 0.1, 3.0, loss=0.08) + 0.02 * WHITE_NOISE, "a multiple of u"),
        (NOISY + np.repeat([0, 0.1, 0, 0], 100)[:, None], "one side"),
        (NOISY + 0.1 * np.sin(40 * POINTS[:, 1:]), "oscillates"),
        (
            NOISY + (POINTS[:, :1] == 0.3) * np.exp(-(((POINTS[:, 1:] - 1) / 0.06) ** 2)),
            "x = 0.3, t = 1",
        ),
    ],
    ids=["missing term", "offset", "oscillation", "pulse"],
)
def test_lack_of_fit_reports_pattern_without_outliers(values, expected_text):
    diagnostics = fit_slab(values)
    assert any(expected_text in message for message in diagnostics["disagreements"])
    assert not diagnostics["outliers"]


def test_fit_uses_and_checks_specified_noise():
    overstated, understated = (
        fit_slab(NOISY, noise=np.full(TRUTH.shape, deviation)) for deviation in (0.04, 0.005)
    )
    reference_errors = get_constant_entries(fit_slab(NOISY), "standard_error")
    assert get_constant_entries(overstated, "standard_error") == pytest.approx(
        2 * reference_errors, rel=0.05
    )
    assert get_constant_entries(understated, "standard_error") == pytest.approx(
        reference_errors, rel=0.05
    )
    assert not overstated["disagreements"] and not understated["outliers"]
    assert "times the noise that was given" in understated["disagreements"][0]


def test_fit_downweights_noisy_sensor():
    noise = np.repeat([0.01, 0.01, 0.1, 0.01], 100)[:, None]
    diagnostics = fit_slab(TRUTH + noise * WHITE_NOISE)
    assert diagnostics["noise"]["u"]["sensors"]["x = 0.5"] == pytest.approx(0.1, rel=0.2)
    errors = np.sqrt(fit_classical(TRUTH + noise * WHITE_NOISE, noise)[1].diagonal())
    assert get_constant_entries(diagnostics, "standard_error") == pytest.approx(errors, rel=0.1)


@pytest.mark.parametrize(
    "sample_values",
    [
        lambda rng: TRUTH + 0.02 * sample_ar1_noise(rng, 0.9) + 0.01 * rng.normal(size=TRUTH.shape),
        lambda rng: np.round(TRUTH / (step := rng.uniform(0.1, 0.3))) * step,
        lambda rng: TRUTH * (1 + 0.02 * rng.normal(size=TRUTH.shape)),
    ],
    ids=["correlated", "rounded", "growing"],
)
def test_standard_errors_are_calibrated_for_nonideal_noise(sample_values):
    fits = [fit_slab(sample_values(np.random.default_rng(seed))) for seed in range(8)]
    assert not any(fit["outliers"] or fit["disagreements"] for fit in fits)
    z_scores = [
        (get_constant_entries(fit, "value") - [0.1, 3])
        / get_constant_entries(fit, "standard_error")
        for fit in fits
    ]
    assert 0.3 < np.sqrt(np.mean(np.square(z_scores))) < 1.6


def test_ou_noise_model_matches_dense_covariance():
    rng = np.random.default_rng(2)
    times, columns = np.sort(rng.uniform(size=30)), rng.normal(size=(30, 2))
    dense = 0.3 * np.eye(30) + 0.7 * np.exp(-np.abs(times - times[:, None]) / 0.2)
    noise_model = OUNoiseModel(np.diff(times, prepend=-np.inf), 0.2, 0.7)
    whitened = noise_model.whiten_columns(columns)
    assert whitened.T @ whitened == pytest.approx(columns.T @ np.linalg.solve(dense, columns))
    assert noise_model.project_covariance(columns) == pytest.approx(columns.T @ dense @ columns)
    assert noise_model.log_determinant == pytest.approx(np.linalg.slogdet(dense)[1])


@pytest.mark.parametrize(
    ("expression", "combine"),
    [("h/k", lambda h, k: h / k), ("h*k^2", lambda h, k: h * k**2), ("h + k", lambda h, k: h + k)],
)
@pytest.mark.parametrize("error", [0, 3e-4])
def test_fit_finds_identifiable_combination(expression, combine, error):
    equation = combine(make_symbol("h"), make_symbol("k"))
    problem = replace(SLAB, unknowns={"D": 0.2, "h": 1, "k": 1, "idle": 5}, equations=(equation,))

    def linearize_at(parameters):
        forward_model = linearize_model(
            lambda p: evaluate_slab(POINTS, p[0], combine(p[1], p[2])), parameters
        )
        perturbation = error * np.cos(POINTS[:, 1:, None] * np.arange(3, 7))
        return replace(
            forward_model,
            sensitivity=forward_model.sensitivity * (1 + perturbation) + 1e-2 * perturbation,
        )

    diagnostics = fit_parameters(problem, ObservationTable(POINTS, NOISY), linearize_at)
    reference = fit_slab(NOISY)["constants"]
    assert list(get_constant_entries(diagnostics, "determined")) == [True, False, False, False]
    assert diagnostics["constants"]["h"]["value"] is None
    (combination,) = diagnostics["combinations"]
    assert combination["expression"] == expression
    for key in ("value", "standard_error"):
        assert combination[key] == pytest.approx(reference["a"][key], rel=0.03)
        assert diagnostics["constants"]["D"][key] == pytest.approx(reference["D"][key], rel=0.03)


def test_fit_converges_from_tiny_initial_guess():
    diagnostics = fit_slab(NOISY, problem=replace(SLAB, unknowns={"D": 0.2, "a": 1e-4}))
    assert get_constant_entries(diagnostics, "value") == pytest.approx(
        fit_classical(NOISY)[0], rel=1e-3
    )


@pytest.mark.parametrize(
    ("low", "high", "expected_sides"), [(0.11, 9, ["min", None]), (0, 2.9, [None, "max"])]
)
def test_fit_respects_bounds(low, high, expected_sides):
    diagnostics = fit_slab(NOISY, problem=replace(SLAB, bounds=((low, np.inf), (0, high))))
    optimum = fit_classical(NOISY, bounds=([low, 0], [np.inf, high]))[0]
    assert get_constant_entries(diagnostics, "value") == pytest.approx(optimum, rel=1e-3)
    assert list(get_constant_entries(diagnostics, "at_bound")) == expected_sides


def test_diagnostics_handle_no_unknowns_and_no_observations():
    problem_without_unknowns = replace(SLAB, unknowns={})
    for values, is_consistent in ((NOISY, True), (1.02 * NOISY, False)):
        diagnostics = compute_fit_diagnostics(
            problem_without_unknowns,
            ObservationTable(POINTS, values),
            linearize_model(lambda _: TRUTH, np.zeros(0)),
        )
        assert diagnostics["tested"] and (not diagnostics["disagreements"]) == is_consistent
    empty = fit_slab(TRUTH[:0], POINTS[:0])
    assert not empty["tested"] and not get_constant_entries(empty, "determined").any()


@pytest.mark.parametrize("is_constrained", [False, True])
def test_smoothness_prior_reduces_error_and_band_covers_truth(is_constrained):
    """u' = a(x), with u measured."""
    problem, series = PDE(("x",), (-1.0,), (1.0,), ("u", "a"), {}), ChebyshevSeries(1, (0,), 24)
    x = np.linspace(-1, 1, 300)[:, None]
    basis, true_field = series.evaluate_basis(x), 1 + np.sin(4 * x[:, 0])
    design = np.stack([np.cumsum(basis, axis=0) / 150, basis], axis=1)
    values = np.stack(
        [np.cumsum(true_field) / 150 + 0.01 * WHITE_NOISE[:300, 0], np.full(300, np.nan)], 1
    )

    def linearize_at(p):
        constraints = (
            np.tile(np.append(basis[0], basis[0] @ p - true_field[0]), (3, 1))
            if is_constrained
            else None
        )
        return linearize_model(lambda p: design @ p, p, series=(series,), constraints=constraints)

    diagnostics = fit_parameters(
        problem, ObservationTable(x, values), linearize_at, np.zeros(len(series))
    )
    summary = diagnostics["series"]["a"]
    error = basis @ summary["coefficients"] - true_field
    band = np.sqrt(np.abs(np.einsum("ij,jk,ik->i", basis, summary["covariance"], basis)))
    unsmoothed = basis @ np.linalg.lstsq(design[:, 0], values[:, 0])[0] - true_field
    assert error.std() < unsmoothed.std() / 3
    assert np.mean(np.abs(error) <= 3 * band + 1e-9) == 1 and band.mean() < 3 * error.std()
    assert (abs(error[0]) < 1e-9) == is_constrained and not diagnostics["disagreements"]


def test_fit_does_not_treat_single_observation_as_exact():
    problem = replace(SLAB, fields=("u", "v"), unknowns={**SLAB.unknowns, "c": 1.0})
    values = np.c_[NOISY, np.full(400, np.nan)]
    values[7, 1] = 4.0

    def predict_fields(p):
        return np.c_[evaluate_slab(POINTS, *p[:2]), np.full(400, p[2])]

    constants = fit_parameters(
        problem, ObservationTable(POINTS, values), lambda p: linearize_model(predict_fields, p)
    )["constants"]
    assert constants["D"]["determined"] and (constants["c"]["standard_error"] or np.inf) > 1
