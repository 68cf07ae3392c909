"""Cuts, condition regions and interfaces: their points, normals and loss terms."""

import numpy as np
import pytest
import torch
import yaml

from helpers import make_run
from lossjump.core.pde.calculus import differentiate
from lossjump.core.pde.formula import evaluate_expression, evaluate_formula, to_formula
from lossjump.core.pde.functions import make_symbol
from lossjump.core.residuals.terms import LossTermBuilder
from lossjump.errors import InputError
from lossjump.workflow.jobs.tasks import build_task
from problem_builders import (
    INTERVAL_DOMAIN,
    SPACE_TIME_DOMAIN,
    SQUARE_DOMAIN,
    build_problem_from_yaml,
    check_problem_from_yaml,
)

LAPLACE = SQUARE_DOMAIN + "equations: laplace(u) = 0\n"


def sample_region(problem, label, size=4000):
    """Return `size` points with normals on the condition region `label` of `problem`."""
    (region,) = (region for region in problem.condition_regions if region.label == label)
    return problem.region.sample_points(region, size, np.random.default_rng(0))


def test_elliptical_cut_has_uniform_points_and_exact_normals():
    problem = build_problem_from_yaml(
        "domain: {x: [-30, 30], y: [-2, 2]}\nequations: laplace(u) = 0\n"
        "cut: {hole: (x/3)^2 + y^2 < 1}\nconditions: {hole: u_n = 0}"
    )
    points, normals = sample_region(problem, "hole")
    angles = np.arctan2(points[:, 1], points[:, 0] / 3)
    np.testing.assert_allclose(np.hypot(points[:, 0] / 3, points[:, 1]), 1, atol=1e-9)
    inward = -np.column_stack([np.cos(angles) / 3, np.sin(angles)])
    np.testing.assert_allclose(normals, inward / np.hypot(*inward.T)[:, None], atol=1e-9)
    dense_angles = np.linspace(-np.pi, np.pi, 10_001)
    arc_length = np.hypot(3 * np.sin(dense_angles), np.cos(dense_angles)).cumsum()
    arc_fractions = np.sort(np.interp(angles, dense_angles, arc_length / arc_length[-1]))
    assert np.abs(arc_fractions - np.linspace(0, 1, len(points))).max() < 0.03


def test_notch_samples_cover_both_edges_and_corner():
    problem = build_problem_from_yaml(
        LAPLACE + "cut: {notch: x > 0.25 and x < 1 and y > 0.75}\n"
        "conditions: {notch: u_n = 0, boundary: u = 0}"
    )
    points, normals = sample_region(problem, "notch")
    is_vertical = np.abs(points[:, 0] - 0.25) < 1e-9
    assert is_vertical.mean() == pytest.approx(0.25, abs=0.03)
    np.testing.assert_allclose(normals, np.column_stack([is_vertical, ~is_vertical]))
    assert np.hypot(*(points - [0.25, 0.75]).T).min() < 2e-3
    measures = [problem.region.compute_measure(region) for region in problem.condition_regions]
    assert measures == pytest.approx([1, 0.75, 1, 0.25, 1], abs=0.03)


def test_interior_samples_are_uniform_outside_cut():
    problem = build_problem_from_yaml(LAPLACE + "cut: {outside: x^2 + y^2 > 1}")
    points = problem.sample_interior(20_000, np.random.default_rng(0))
    assert (np.hypot(*points.T) < 1).all() and (points > 0).all()
    assert points.mean() == pytest.approx(4 / (3 * np.pi), abs=0.005)
    query_points = np.array([[0.6, 0.8], [0, 1], [0.8, 0.8], [-0.1, 0.5]])
    assert problem.contains(query_points).tolist() == [True, True, False, False]


def test_boundary_excludes_named_faces_parts_and_cuts():
    problem = build_problem_from_yaml(
        LAPLACE + "cut: {a: x^2 + y^2 < 0.04, b: (x - 0.5)^2 + (y - 0.5)^2 < 0.01}\nconditions:\n"
        "  {x = 0 or x = 1: u = 0, y = 1 and x < 0.3: u = 1, x = 0.9 and y = 0: u = 2, a: u = 3,"
        " boundary: u = 4}"
    )
    boundary_regions = [
        region for region in problem.condition_regions if region.label == "boundary"
    ]
    assert [region.face for region in boundary_regions] == [(1, 0), (1, 1), None]
    measures = [problem.region.compute_measure(region) for region in boundary_regions]
    assert measures == pytest.approx([0.8, 0.7, 0.2 * np.pi], abs=0.02)
    assert sample_region(problem, "x = 0.9 and y = 0").points.tolist() == [[0.9, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cut: {all: x < 2}", "cut.all.*leaves nothing"),
        ("cut: {a: x < 0.6, b: x > 0.4}", "cut = .*or nothing"),
        ("cut: {bore: x^2 + y^2 > 4}", "cut.bore.*removes nothing"),
        ("cut: {bore: x^2 + y^2 - 1}", "cut.bore.*expected inequalities"),
        ("cut: {bore: sqrt(x - 0.5) < y}", "cut.bore.*has no value"),
        ("cut: {bore: x < u}", "cut.bore.*uses u"),
        ("cut: {bore: sign(x - 0.5) > 0}", "cut.bore.*no normal"),
        ("conditions: {y = 0 and x > 2: u = 0}", "y = 0 and x > 2.*holds no points"),
        ("cut: {a: x > 0.5}\nconditions: {x = 1: u = 0}", "x = 1.*holds no points"),
        ("cut: {a: x > 0.5, b: x > 0.7}\nconditions: {b: u = 0}", "'b'.*holds no points"),
        ("conditions: {x = 2 and y = 0: u = 0}", "x ends at 0 and 1"),
        ("conditions: {x = 0 and x = 1: u = 0}", "join two faces with `or`"),
        ("conditions: {x < 0.5: u = 0}", "expected a face"),
        ("conditions: {x^2 + y^2 = 1: u = 0}", "A curve needs a `cut`"),
        ("conditions: {x = 0 and y = 0: u_n = 0}", "u_n needs a face"),
        ("periodic: [x, y]\nconditions: {boundary: u = 0}", "boundary.*holds no points"),
    ],
)
def test_empty_or_invalid_region_is_rejected_by_name(text, message):
    with pytest.raises(InputError, match=message):
        build_problem_from_yaml(LAPLACE + text)


def build_task_and_terms(text, precision="float64", **overrides):
    """Return the task and the model loss terms of the problem in `text` and `overrides`."""
    points = {"residual": 400, "boundary": 120, "initial": 50}
    problem = yaml.load(text, yaml.BaseLoader) | overrides
    run = make_run(problem, {"units": "scaled"}, None, precision, loss="model", points=points)
    task = build_task(run, "cpu", False)
    return task, LossTermBuilder(task).build_model_terms()


def compute_max_residual(task, term):
    """Return the largest residual of `term` for the problem's solution, in the network's units."""
    problem = task.problem
    batch = term.sampler.sample_batch(torch.Generator().manual_seed(0))
    assert batch[-1].sum().item() == pytest.approx(1)
    scope = dict(zip((*problem.axes, *term.known_columns), batch.double(), strict=False))
    coordinates = problem.split_coordinates(batch[: len(problem.axes)].T.double().numpy())
    for name, (field, multi_index) in problem.find_derivatives(*term.expressions).items():
        exact = differentiate(
            problem.solution[field], *(make_symbol(problem.axes[axis]) for axis in multi_index)
        )
        scope[name.name] = torch.tensor(evaluate_expression(exact, coordinates, batch.shape[1]))
    values = torch.stack([evaluate_formula(to_formula(e), scope, torch) for e in term.expressions])
    return (values[:, ::2] - values[:, 1::2] if term.is_paired else values).abs().max().item()


def test_terms_with_normals_and_tables_vanish_at_solution():
    nodes = np.linspace(0, 2, 9)
    task, terms = build_task_and_terms(
        "domain: {x: [-2, 2], y: [-1, 1], t: [0, 2]}\nequations: u_t = laplace(u) + diff(f, t) - 4"
        "\ncut: {bore: x^2 + y^2 < 0.25}\nsolution: x^2 + y^2 + t^3\nconditions:\n"
        "  {bore: u_n = -1, x = -2: u_n = 4, t = 0: u = x^2 + y^2, boundary: u = x^2 + y^2 + f}",
        inputs={"f": {"t": nodes, "f": nodes**3}},
    )
    assert [term.name for term in terms] == ["residual", *["boundary"] * 4, "initial", "boundary"]
    assert max(compute_max_residual(task, term) for term in terms) < 1e-9
    assert sum(term.weight for term in terms if term.name == "boundary") == pytest.approx(1)
    for sampler in (term.sampler for term in terms):
        batch, repeated, reseeded = (
            sampler.sample_batch(torch.Generator().manual_seed(seed)) for seed in (0, 0, 1)
        )
        assert batch.equal(repeated) and not batch.equal(reseeded)


def test_point_condition_has_one_row_and_significant_weight():
    _, terms = build_task_and_terms(
        SQUARE_DOMAIN + "equations: laplace(u) = 0\nsolution: x\n"
        "conditions: {boundary: u = x, x = 0.5 and y = 0.5: u = x}"
    )
    assert terms[-1].sampler.size == 1 and terms[-1].weight > 0.05


# Each has a textbook solution, and an incorrect one that also satisfies the equation on both sides.
INTERFACE_PROBLEMS = {
    "wall": (
        INTERVAL_DOMAIN + "equations: diff(where(x < 0.5, 1, 4)*u_x, x) = 0",
        "where(x < 0.5, 4*x, 1.5 + x)",
        "x",
    ),
    "coefficient outside": (
        SQUARE_DOMAIN + "equations: where(x + y < 1, 1, 4)*laplace(u) = 0",
        "x + y",
        "where(x + y < 1, 4*(x + y), 3 + x + y)",
    ),
    "inclusion": (
        "domain: {x: [-3, 3], y: [-2, 2]}\ndefinitions: {r2: x^2 + y^2}\n"
        "equations: div(where(r2 < 1, 3, 1)*grad(u)) = 0",
        "where(r2 < 1, x/2, x - x/r2/2)",
        "x",
    ),
    "stepped beam": (
        INTERVAL_DOMAIN + "equations: diff(where(x < 0.5, 1, 2)*u_xx, x, x) = 0",
        "where(x < 0.5, 2, 1)*((x - 0.5)^2 + (x - 0.5)^3)",
        "(x - 0.5)^2*where(x < 0.5, 2, 1) + (x - 0.5)^3",
    ),
    "switch in time": (
        "domain: {t: [0, 2]}\nequations: u_tt = where(t < 1, 2, 0)",
        "where(t < 1, t^2, 2*t - 1)",
        "min(t^2, 1)",
    ),
    "point load": (
        INTERVAL_DOMAIN + "equations: u_xx = diff(where(x < 0.3, 0, 2), x)",
        "abs(x - 0.3)",
        "x",
    ),
    "moving front": (
        SPACE_TIME_DOMAIN + "equations: diff(where(x < 0.2 + t/2, 1, 3)*u, t) + diff(2*u, x) = 0",
        "where(x < 0.2 + t/2, 1, 3)",
        "where(x < 0.2 + t/2, 1, 2)",
    ),
    "mixed form": (
        INTERVAL_DOMAIN + "fields: [u, q]\nequations: ['q = where(x < 0.5, 1, 4)*u_x', q_x = 0]",
        {"u": "where(x < 0.5, 4*x, 1.5 + x)", "q": "4"},
        {"u": "x", "q": "where(x < 0.5, 1, 4)"},
    ),
    "ring of two materials": (
        INTERVAL_DOMAIN
        + "periodic: x\nequations: diff(where(x < 0.5, 1, 4)*u_x, x) = where(x < 0.5, 8, -8)",
        "where(x < 0.5, 4*x*(x - 0.5), (x - 0.5)*(1 - x))",
        "where(x < 0.5, 4*x*(x - 0.5) + x, (x - 0.5)*(1 - x) + 1 - x)",
    ),
}


@pytest.mark.parametrize("name", INTERFACE_PROBLEMS)
def test_interface_conditions_accept_only_physical_solution(name):
    text, correct, incorrect = INTERFACE_PROBLEMS[name]
    check_problem_from_yaml(text, solution=correct)
    with pytest.raises(InputError, match="flux differs"):
        check_problem_from_yaml(text, solution=incorrect)
    for precision, tolerance in (("float64", 1e-8), ("float32", 1e-3)):
        task, terms = build_task_and_terms(text, precision, solution=correct)
        assert max(compute_max_residual(task, term) for term in terms) < tolerance
    task, terms = build_task_and_terms(text, solution=incorrect)
    assert compute_max_residual(task, terms[0]) < 1e-8
    assert max(compute_max_residual(task, term) for term in terms if term.is_paired) > 0.05


@pytest.mark.parametrize(
    ("source_term", "count"),
    [
        ("where(t < 100, 1, 2)", 0),
        ("where(t > 0, 1, 2) + abs(x + 1)", 0),
        ("where(x < 0.5, 1, 2) + where(2*x >= 1, x, 0)", 1),
        ("where(abs(x - 0.5) < 0.1 and t < 0.5, 1, 0)", 1),
        ("where(x < 0.5, 1, 2) + max(t, 0.5)", 2),
        ("where(u < 0.5, 1, 2) + diff(abs(u)*u_x, x)", 0),
    ],
)
def test_interface_level_sets_are_distinct_and_inside_domain(source_term, count):
    problem = build_problem_from_yaml(SPACE_TIME_DOMAIN, equations=f"u_t = u_xx + {source_term}")
    assert len(problem.interface_level_sets) == count


def test_thin_layer_is_oversampled():
    task, terms = build_task_and_terms(
        SPACE_TIME_DOMAIN
        + "equations: u_t = diff(where(0.5 < x < 0.501, 1e-3, 1)*u_x, x)\nsolution: 1"
    )
    points = terms[0].sampler.sample_batch(torch.Generator())[:2].T.numpy()
    x = task.units.axes.denormalize(points)[:, 0]
    assert ((x > 0.5) & (x < 0.501)).mean() > 0.05


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("u_t = diff(where(u < 1, 1, 2)*u_x, x)", "depends on a field"),
        ("u_t = diff(sign(u), x)", "depends on a field"),
        ("u_t = laplace(max(u, 0))", "depends on a field"),
        ("u_t = where(x < a, 1, 2)*u_xx", "moves with the fitted constant a"),
        ("u_t = diff(abs(x - a)*u_x, x)", "moves with the fitted constant a"),
        ("u_t = a*u_xx + laplace(where(x < 0.5, 0, 1))", "that no field balances"),
        ("u_t = a*diff(where((x - 0.3)^2 + (t - 0.3)^2 < 1e-7, 1, 2)*u_x, x)", "too thin"),
    ],
)
def test_unsupported_discontinuity_is_rejected(equation, message):
    with pytest.raises(InputError, match=message):
        build_problem_from_yaml(
            SPACE_TIME_DOMAIN, equations=equation, constants={"a": {"fit": 0.5}}
        )


def test_condition_with_derivative_of_discontinuity_is_rejected():
    with pytest.raises(InputError, match="differentiates a jump along x"):
        build_problem_from_yaml(
            SPACE_TIME_DOMAIN,
            equations="u_t = 0",
            conditions={"t = 0": "u = diff(sign(x - 0.5), x)"},
        )
