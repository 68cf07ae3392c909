"""Taylor mode and its explicit reverse pass, against nested autograd."""

import inspect
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import compute_autograd_residuals, evaluate_reference_network, make_run
from lossjump.core.linalg.jacobians import DenseJacobian, FactoredJacobian
from lossjump.core.models.activations import compute_rational_tanh
from lossjump.core.models.kernels.compiler import is_compiler_available
from lossjump.core.models.kernels.products import multiply_matrices
from lossjump.core.residuals import chunks
from lossjump.core.residuals.chunked_evaluator import ChunkedEvaluator
from lossjump.core.residuals.system import PDEResiduals
from lossjump.core.residuals.term_group import TermBatch, TermGroup
from lossjump.core.residuals.terms import LossTermBuilder
from lossjump.workflow.jobs.tasks import build_task


def make_problem(axes, *equations, fields=("u",), **extra_keys):
    domain = {axis: [-0.5, 1.25] for axis in axes}
    solution = dict.fromkeys(fields, "sin(x) + 2")
    return {
        "domain": domain,
        "equations": equations,
        "fields": fields,
        "solution": solution,
    } | extra_keys


OPERATORS = {
    "poisson": "poisson",
    "heat": "heat",
    "burgers": "burgers",
    "diffusion": "diffusion",
    "wave": "wave",
    "kdv": make_problem("xt", "u_t + 6*u*u_x + u_xxx = 0", periodic=["x"]),
    "beam": make_problem("xt", "u_tt + u_xxxx = 0", conditions={"x = -0.5": ["u = 0", "u_xx = t"]}),
    "biharmonic": make_problem("xy", "u_xxxx + 2*u_xxyy + u_yyyy = x*y"),
    "mixed": make_problem("xyzt", "u_t = u_xy + u_yzx - 3*u_zz + u_xyzt"),
    "variable": make_problem("xy", "(1 + x^2)*u_xx + exp(u)*u_yy = erf(y)"),
    "monge": make_problem("xy", "u_xx*u_yy - u_xy^2 = 1", conditions={"y = 1.25": "u_y + 2*u = x"}),
    "system": make_problem(
        "xt",
        "u_t = d*u_xx + u*v",
        "v_t = v_xx + 0.5*u_xx - k^2*u",
        fields=("u", "v"),
        constants={"d": {"fit": 0.1}, "k": {"fit": 0}},
        periodic=["x"],
    ),
    "algebraic": make_problem("x", "u^3 + u = x"),
}
FOURIER_FEATURES = {"fourier_features": {"count": 5, "scale": 2}}


def create_case(problem, activation="tanh", compile=False, network=None, **stage):
    """Return a task for `problem`, randomly perturbed parameters, and its loss terms."""
    run = make_run(
        problem, {"activation": activation} | (network or {}), **{"loss": "model"} | stage
    )
    task = build_task(run, compile=compile)
    generator = torch.Generator().manual_seed(1)
    parameters = task.initialize_weights()
    parameters += 0.3 * torch.randn(len(parameters), generator=generator, dtype=parameters.dtype)
    terms = [term for group in LossTermBuilder(task).build_term_groups() for term in group]
    return task, parameters, terms


def is_compiled(task, terms):
    if not is_compiler_available():
        pytest.skip("there is no C++ compiler")
    return not any(map(inspect.isfunction, TermGroup(task, terms).evaluator.taylor_rule[1:3]))


def assert_matches_autograd(task, parameters, terms, tolerance=1e-10):
    evaluator = ChunkedEvaluator(task, terms)
    evaluator.resample_points(torch.Generator().manual_seed(2))
    generator = torch.Generator().manual_seed(2)  # draws the evaluator's points again
    leaf = parameters.double().clone().requires_grad_()
    means = []
    for term in terms:
        batch = term.sampler.sample_batch(generator).double()
        residuals = compute_autograd_residuals(task, leaf, term, batch)
        if term.mixing_matrix is not None and not term.is_paired:
            residuals = (residuals.view(-1, len(term.mixing_matrix)) @ term.mixing_matrix).view(
                residuals.shape
            )
        means.append((batch[-1] * (residuals**2 if term.is_squared else residuals)).sum())
    loss = sum(term.weight * mean for term, mean in zip(terms, means, strict=True))
    (gradient,) = torch.autograd.grad(loss, leaf)
    gradient_and_loss = evaluator.compute_gradient(parameters, with_loss=True).double()
    assert gradient.norm() > 0
    assert (gradient_and_loss[:-1] - gradient).norm() <= tolerance * gradient.norm()
    assert gradient_and_loss[-1].item() == pytest.approx(loss.item(), rel=tolerance)
    np.testing.assert_allclose(
        evaluator.compute_term_means(parameters), torch.stack(means).detach(), rtol=10 * tolerance
    )


@pytest.mark.parametrize("activation", ["tanh", "sin", "relu3"])
@pytest.mark.parametrize("name", OPERATORS)
def test_model_loss_and_gradient_match_autograd(name, activation):
    assert_matches_autograd(*create_case(OPERATORS[name], activation))


@pytest.mark.parametrize("activation", ["gelu", "silu", "softplus"])
@pytest.mark.parametrize("name", ["algebraic", "burgers", "kdv", "biharmonic"])
def test_model_loss_with_smooth_rectifier_matches_autograd(name, activation):
    assert_matches_autograd(*create_case(OPERATORS[name], activation))


@pytest.mark.parametrize("name", ["algebraic", "heat", "mixed", "biharmonic", "system"])
def test_model_loss_with_fourier_features_matches_autograd(name):
    assert_matches_autograd(*create_case(OPERATORS[name], network=FOURIER_FEATURES))


@pytest.mark.parametrize(
    "stage",
    [
        {"loss": "data"},
        {"loss": "ritz"},
        {"loss": "derivative", "derivative_weights": [1, 2, 3]},
        {"frequency_power": 2},
        {"sampling": "grid", "supervised": [{"x": "2*pi/3"}], "weights": {"supervised": 10}},
    ],
    ids=lambda stage: next(iter(map(str, stage.items()))),
)
def test_other_losses_match_autograd(stage):
    assert_matches_autograd(*create_case("poisson", network={"units": "centred"}, **stage))


DERIVATIVE = st.lists(st.sampled_from("xyt"), min_size=1, max_size=4).map("".join)
SUMMAND = st.builds(
    "{}*{}_{}".format,
    st.sampled_from(["2", "-0.7", "x", "u", "v_x", "sin(v)"]),
    st.sampled_from("uv"),
    DERIVATIVE,
)


@given(
    st.lists(st.lists(SUMMAND, min_size=1, max_size=4), min_size=1, max_size=2), st.integers(1, 3)
)
def test_random_operator_matches_autograd(equations, depth):
    texts = [f"{' + '.join(summands)} = u*v" for summands in equations]
    problem = make_problem("xyt", *texts, fields=("u", "v"))
    assert_matches_autograd(*create_case(problem, network={"depth": depth}))


@pytest.mark.parametrize(
    ("name", "channels"),
    [("heat", 3), ("diffusion", 3), ("burgers", 3), ("poisson", 3), ("wave", 4)],
)
def test_plan_jets_shares_channel_between_highest_derivatives(name, channels):
    task, _, terms = create_case(name)
    assert len(TermGroup(task, terms).jets.rules) == channels


@pytest.mark.parametrize("stage", [{}, {"frequency_power": 1}])
def test_chunked_evaluation_matches_autograd(monkeypatch, stage):
    monkeypatch.setattr(chunks, "_LAYER_BYTES", 1)
    task, parameters, terms = create_case("wave", points={"residual": 2500}, **stage)
    evaluator = ChunkedEvaluator(task, terms)
    evaluator.resample_points(torch.Generator())
    assert len(evaluator._chunks) > 2
    assert_matches_autograd(task, parameters, terms)


@pytest.mark.parametrize(
    "stage", [{}, {"loss": "ritz"}, {"frequency_power": 1}, {"weights": {"data": 1}}], ids=str
)
def test_sparse_mlp_omits_inactive_neurons_and_matches_autograd(stage):
    network = {"width": 128, "depth": 3, "units": "centred"}
    task, parameters, terms = create_case(
        "poisson", "relu3", network=network, points={"residual": 3000}, **stage
    )
    assert_matches_autograd(task, parameters, terms)
    neighboring_points = torch.linspace(0.1, 0.2, 50, dtype=parameters.dtype)[None]
    evaluator = ChunkedEvaluator(task, terms).term_group.evaluator
    (interval,) = evaluator.forward(parameters, neighboring_points)[1].intervals
    assert all(len(indices) < 100 for indices in interval.neurons)


def test_linearized_relu3_mlp_matches_dense_evaluation():
    network = {"width": 128, "depth": 2}
    task, parameters, terms = create_case(
        "poisson", "relu3", network=network, points={"residual": 600}
    )
    task = replace(task, network=task.network.linearize(0.5 * parameters))
    evaluator, generator = ChunkedEvaluator(task, terms), torch.Generator()
    evaluator.resample_points(generator.manual_seed(0))
    generator.manual_seed(0)
    batches = [
        TermBatch(index, term.sampler.sample_batch(generator)) for index, term in enumerate(terms)
    ]
    expected = TermGroup(task, terms).compute_gradient(parameters, batches, with_loss=True)
    torch.testing.assert_close(evaluator.compute_gradient(parameters, with_loss=True), expected)


def test_sparse_mlp_treats_nan_neuron_as_active():
    network = {"width": 128, "depth": 2}
    task, parameters, terms = create_case(
        "poisson", "relu3", network=network, points={"residual": 600}
    )
    parameters[5] = torch.nan
    evaluator = ChunkedEvaluator(task, terms)
    evaluator.resample_points(torch.Generator())
    assert evaluator.compute_term_means(parameters).isnan().all()


@pytest.mark.parametrize(("width", "points"), [(40, 1000), (1, 1), (17, 33)])
def test_compiled_layer_accepts_any_shape(width, points):
    arguments = {
        "network": {"width": width},
        "points": {"residual": points},
        "precision": "float32",
    }
    task, parameters, terms = create_case("heat", compile=True, **arguments)
    assert is_compiled(task, terms)
    assert_matches_autograd(task, parameters, terms, tolerance=2e-5)


@pytest.mark.parametrize(
    "network",
    [{}, {"activation": "gelu", "depth": 1, "units": "scaled"} | FOURIER_FEATURES],
    ids=["tanh", "gelu with periodic features"],
)
def test_fused_step_of_long_run_matches_uncompiled_gradient(monkeypatch, network):
    monkeypatch.setattr(chunks, "_LAYER_BYTES", 1)
    arguments = {"network": {"width": 40, "depth": 2} | network, "points": {"residual": 1500}}
    task, parameters, terms = create_case(
        OPERATORS["system"], compile=True, precision="float32", **arguments
    )
    if not is_compiler_available():
        pytest.skip("there is no C++ compiler")
    fused = ChunkedEvaluator(task, terms, steps=10**6)
    assert fused._fused
    assert not ChunkedEvaluator(task, terms, steps=1000)._fused
    uncompiled = ChunkedEvaluator(replace(task, compile=False), terms)
    for seed in (0, 1):
        parameters *= 0.9
        for evaluator in (fused, uncompiled):
            evaluator.resample_points(torch.Generator().manual_seed(seed))
        expected = uncompiled.compute_gradient(parameters, with_loss=False)
        actual = fused.compute_gradient(parameters, with_loss=False)
        assert (actual - expected).norm() < 2e-5 * expected.norm()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
def test_multiply_matrices_passes_contiguous_operand_to_onednn(monkeypatch):
    operands = []
    monkeypatch.setattr("lossjump.core.models.kernels.products._USE_ONEDNN", True)
    monkeypatch.setattr("lossjump.core.models.kernels.products._IS_INTEL", False)
    monkeypatch.setattr(
        torch.ops.mkldnn._linear_pointwise,
        "default",
        lambda a, t, *_: operands.append(t) or a @ t.T,
    )
    a, b = torch.rand(40, 40), torch.rand(40, 3, 700)[:, 0]
    torch.testing.assert_close(multiply_matrices(a, b), a @ b)
    assert operands[0].T.is_contiguous()


def test_field_values_match_reference_network():
    task, parameters, _ = create_case(OPERATORS["system"])
    points = torch.rand(7000, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        task.evaluate_fields(parameters, points.T).T,
        evaluate_reference_network(task, parameters, points),
    )


def test_rational_tanh_is_within_five_ulp():
    z = torch.cat([torch.linspace(-12, 12, 1_000_001), torch.logspace(-30, 30, 10_000)])
    error = (compute_rational_tanh(z).double() - z.double().tanh()).abs().numpy()
    assert (error / np.spacing(z.tanh().abs().numpy())).max() < 5
    assert compute_rational_tanh(torch.tensor(torch.nan)).isnan()


@pytest.mark.parametrize("name", ["wave", "kdv", "system"])
@pytest.mark.parametrize(
    ("network", "jacobian_class"),
    [
        ({"width": 6}, DenseJacobian),
        ({"width": 3}, FactoredJacobian),
        ({"width": 30}, FactoredJacobian),
        ({"activation": "gelu"} | FOURIER_FEATURES, FactoredJacobian),
    ],
)
def test_jacobian_products_match_autograd(name, network, jacobian_class):
    task, parameters, terms = create_case(
        OPERATORS[name], network=network, points={"residual": 230}
    )
    generator = torch.Generator().manual_seed(0)
    batches = [term.sampler.sample_batch(generator) for term in terms]
    residuals = PDEResiduals(
        [(TermGroup(task, terms), [TermBatch(*pair) for pair in enumerate(batches)])]
    )
    leaf = parameters.clone().requires_grad_()
    expected = torch.cat(
        [
            (
                ((1 + term.is_paired) * term.weight * batch[-1]).sqrt()
                * compute_autograd_residuals(task, leaf, term, batch)
            )[:, :: 1 + term.is_paired].flatten()
            for term, batch in zip(terms, batches, strict=True)
        ]
    )
    torch.testing.assert_close(residuals(parameters), expected.detach())

    jacobian = jacobian_class(list(residuals.iter_blocks(parameters)), parameters)
    a, b = torch.randn(2, len(expected), dtype=torch.float64, generator=generator)
    expected_vjps = [torch.autograd.grad(expected, leaf, v, retain_graph=True)[0] for v in (a, b)]
    torch.testing.assert_close(jacobian.rmatmat(a[:, None])[:, 0], expected_vjps[0])
    torch.testing.assert_close(
        b @ jacobian.matmat(expected_vjps[0][:, None])[:, 0], expected_vjps[0] @ expected_vjps[1]
    )
    lower = jacobian.compute_gram(torch.ones_like(parameters)).tril()
    torch.testing.assert_close(
        a @ (lower + lower.tril(-1).T) @ b, expected_vjps[0] @ expected_vjps[1]
    )


@pytest.mark.parametrize("name", ["burgers", "poisson"])
def test_compiler_handles_several_equations_in_one_process(name):
    task, parameters, terms = create_case(name, compile=True, precision="float32")
    assert is_compiled(task, terms)
    assert_matches_autograd(task, parameters, terms, tolerance=2e-5)
