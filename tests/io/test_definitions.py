"""Data may observe a definition, and conditions may use the components of the normal."""

import numpy as np
import pytest
import torch
import yaml
from numpy.testing import assert_allclose

import lossjump
from helpers import make_run
from lossjump.core.pde.formula import evaluate_expression
from lossjump.core.pde.structure import find_coefficient_fields, find_missing_conditions
from lossjump.core.residuals.objective_settings import ObjectiveSettings
from lossjump.core.residuals.regularization import ProximalRegularizer, RegularizerState
from lossjump.errors import InputError
from lossjump.io.build import build_problem
from lossjump.io.sources import read_data
from lossjump.workflow.jobs.tasks import build_task
from problem_builders import (
    SPACE_TIME_DOMAIN,
    SQUARE_DOMAIN,
    build_problem_from_yaml,
    check_problem_from_yaml,
    parse_problem_file,
)

HEAT = f"""{SPACE_TIME_DOMAIN}constants: {{k: {{fit: 1}}}}
definitions: {{q: -k*u_x, curvature: u_xxx, shape: sin(pi*x)}}
equations: u_t = k*u_xx
conditions: {{t = 0: u = shape, boundary: u = 0}}
"""
T, VALUES = np.array([0.2, 0.4, 0.6]), np.array([1.0, 2.0, 3.0])


@pytest.mark.parametrize(
    "data",
    [
        {"table": {"t": T, "q": VALUES, "shape": VALUES}, "at": {"x": "0"}},
        {"table": {"t": T, "gauge": VALUES}, "columns": {"q": "gauge"}, "at": {"x": "0"}},
        {"table": {"t": T, "gauge": VALUES}, "sensors": {"gauge": "q at x = 0"}},
    ],
    ids=["column", "alias", "sensor"],
)
def test_observed_definition_becomes_a_field(data):
    file = parse_problem_file(HEAT, data=data | {"noise": {"q": 0.1}})
    problem = build_problem(file)
    assert (problem.fields, problem.declared.fields) == (("u", "q"), ("u",))
    rows = read_data(file, problem)[0]
    assert_allclose(rows.values, np.column_stack([np.nan * T, VALUES]))
    assert_allclose(rows.noise[:, 1], 0.1)


def test_observed_definition_needs_no_condition_and_no_solution():
    data = {"t": T, "x": T, "curvature": VALUES, "q": VALUES}
    solution = "sin(pi*x)*exp(-t)"
    assert not check_problem_from_yaml(HEAT, data=data, solution=solution).warnings
    assert find_missing_conditions(build_problem_from_yaml(HEAT, data=data, conditions={}))


def test_observed_definition_leaves_coefficient_field_unknown():
    problem = build_problem_from_yaml(
        f"{SQUARE_DOMAIN}fields: [u, k]\ndefinitions: {{q: -k*grad(u)}}\nequations: div(q) = 1",
        data={"x": T, "y": T, "q_y": VALUES},
    )
    assert problem.fields == ("u", "k", "q_y") and find_coefficient_fields(problem) == (1,)


def test_stacked_array_holds_the_fields_but_no_definition(tmp_path):
    np.savez(tmp_path / "a.npz", t=T, state=np.column_stack([T, VALUES]), total=T + VALUES)
    file = parse_problem_file(
        "domain: {t: [0, 1]}\nfields: [a, b]\ndefinitions: {total: a + b, product: a*b}\n"
        "equations: [a_t = b - a, b_t = a - b]",
        data=str(tmp_path / "a.npz"),
    )
    rows = read_data(file, build_problem(file))[0]
    assert_allclose(rows.values, np.column_stack([T, VALUES, T + VALUES]))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"definitions": {"q": "u_n"}}, "u_n has no value inside the region"),
        ({"definitions": {"q": "2*u"}, "conditions": {"boundary": "u_n = 0"}}, "the level of u"),
        ({"definitions": {"q": "u - x"}, "periodic": ["x"]}, "not periodic in x"),
        ({"definitions": {"q": "u_x + log(x - 2)"}}, "definitions.q: part of it has no finite"),
        ({"definitions": {"q": "u", "p": "c*u"}, "constants": {"c": {"fit": "1"}}}, "no equation"),
    ],
)
def test_check_rejects_unobservable_definition(keys, message):
    text = f"{SQUARE_DOMAIN}equations: laplace(u) = 0\nconditions: {{boundary: u = 0}}"
    with pytest.raises(InputError, match=message):
        check_problem_from_yaml(text, data={"x": T, "y": T, "q": VALUES}, **keys)


def test_proximal_term_leaves_observed_definition_free():
    data = {"t": T, "x": 0 * T, "q": VALUES}
    problem = yaml.safe_load(HEAT) | {"data": data}
    task = build_task(make_run(problem, {"units": "scaled"}, None, optimizer="guarded"))
    parameters = task.initialize_weights()
    regularizer = ProximalRegularizer(task, RegularizerState(parameters))
    regularizer.update_weights(parameters, parameters.new_ones(()), ObjectiveSettings())
    assert (regularizer.weights[0] > 0).tolist() == [True, False]


def test_solve_fits_layer_to_steady_flux_alone():
    problem = lossjump.Problem(
        domain={"x": [0, 0.7]},
        constants={"k": {"fit": 0.3, "min": 0}},
        definitions={"q": "-where(x < 0.3, 1, k)*u_x"},
        equations="diff(q, x) = 0",
        conditions={"x = 0": "u = 320", "x = 0.7": "u = 300"},
        network={"depth": 1, "width": 10},
        pretrain={"epochs": 2},
    )
    flux = 20 / (0.3 + 0.4 / 0.05) + 0.01 * np.random.default_rng(0).normal(size=12)
    verdict = lossjump.solve(problem, {"x": 0 * flux, "q": flux}, steps=80, progress=False).verdict
    k = verdict["constants"]["k"]
    assert verdict["converged"]
    assert k["value"] == pytest.approx(0.4 / (20 / flux.mean() - 0.3), abs=k["standard_error"] / 2)


def test_switch_rejects_observed_definition():
    problem = lossjump.Problem(domain={"t": [0, 1]}, definitions={"q": "2*u"}, equations="u_t = u")
    with pytest.raises(InputError, match="observe the definition q"):
        lossjump.switch(torch.nn.Linear(1, 1), problem, {"t": T, "q": VALUES})


def evaluate_condition(problem, label):
    """Return points of the region `label`, and its condition there with u = 0."""
    region = next(each for each in problem.condition_regions if each.label == label)
    sample = problem.region.sample_points(region, 16, np.random.default_rng(0))
    scope = problem.region.build_scope(sample) | {"u": 0.0}
    return sample.points.T, evaluate_expression(region.conditions[0], scope, len(sample.points))


def test_normal_components_point_out_of_the_region():
    problem = build_problem_from_yaml(
        "domain: {x: [-2, 2], y: [-4, 4]}\ncut: {hole: x^2 + y^2 < 1}\nequations: laplace(u) = 0\n"
        "definitions: {load: n_x + 10*n_y}\n"
        "conditions: {hole: u = -load, x = -2: u = -load, y = 4: u = -load}"
    )
    (x, y), values = evaluate_condition(problem, "hole")
    assert_allclose(values, -x - 10 * y, atol=1e-5)
    assert_allclose(evaluate_condition(problem, "x = -2")[1], -1)
    assert_allclose(evaluate_condition(problem, "y = 4")[1], 10)


def test_normal_components_use_the_local_orthonormal_basis():
    problem = build_problem_from_yaml(
        "domain: {r: [1, 3], theta: [0, 1]}\ncoordinates: cylindrical\nequations: laplace(u) = 0\n"
        "cut: {wall: r*cos(theta) > 2.5}\n"
        "conditions: {wall: u = -n_r - 10*n_theta, theta = 1: u = -n_theta}"
    )
    (_, theta), values = evaluate_condition(problem, "wall")
    assert_allclose(values, np.cos(theta) - 10 * np.sin(theta), atol=1e-5)
    assert_allclose(evaluate_condition(problem, "theta = 1")[1], 1)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"constants": {"n": "5"}}, {"u"}),
        ({"fields": ["u", "n"], "equations": ["u_xx = n", "n_x = 1"]}, {"u", "n_x"}),
        ({"constants": {"n_x": {"fit": "1"}}}, {"u", "n_x"}),
    ],
    ids=["constant n", "field n", "constant n_x"],
)
def test_declared_names_take_precedence_over_normal_components(keys, expected):
    text = "domain: {x: [0, 1]}\nequations: u_xx = 1\nconditions: {x = 0: u = n_x}"
    (condition,) = build_problem_from_yaml(text, **keys).conditions
    assert set(map(str, condition.free_symbols)) == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"equations": "u_t = u_xx + n_x"}, "n_x needs a face"),
        ({"conditions": {"t = 0": "u = n_x"}}, "n_x needs a face"),
        ({"conditions": {"x = 0": "u = diff(n_x, x)"}}, "n_x cannot be differentiated"),
        ({"conditions": {"x = 0": "n_x = 1"}}, "no field appears"),
    ],
)
def test_build_rejects_misplaced_normal_component(keys, message):
    with pytest.raises(InputError, match=message):
        build_problem_from_yaml(f"{SPACE_TIME_DOMAIN}equations: u_t = u_xx", **keys)
