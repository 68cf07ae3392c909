"""Every kind of model's derivatives and Jacobians, against autograd through its values."""

import pytest
import torch
from torch import nn

from helpers import make_run
from lossjump.core.linalg.jacobians import DenseJacobian, FactoredJacobian
from lossjump.core.models.jets import VALUE_JETS, plan_jets
from lossjump.core.models.module_adapter import ModuleAdapter
from lossjump.core.models.module_conversion import _find_mlp_activation, wrap_module
from lossjump.core.residuals.system import JacobianBlock
from lossjump.workflow.jobs.tasks import build_task

PROBLEM = {
    "domain": {"x": [0, 3], "y": [-1, 0], "t": [2, 4]},
    "fields": {"a": ["x", "y"], "u": ["x", "y", "t"], "v": ["x", "y", "t"]},
    "equations": ["u_t = div(a*grad(u)) + v_xyt", "v_t = u*v_xxx + 2*v_yy + 3*v_xx"],
    "periodic": ["x"],
    "solution": {"a": "1", "u": "7 + x*t", "v": "y"},
}
WAVE_VECTORS = torch.tensor(
    [[2j * torch.pi, 0.5 + 3j, -2], [0, -4, 1 + 5j]], dtype=torch.complex128
)


def create_composite_model():
    task = build_task(make_run(PROBLEM, {"units": "scaled", "width": 5}, grid=None))
    model, parameters = task.network.with_waves(task.initialize_weights(), list(WAVE_VECTORS))
    noise = 0.2 * torch.randn(
        len(parameters), generator=torch.manual_seed(0), dtype=parameters.dtype
    )
    # The waves stay periodic along x.
    noise[model.mlp.size : model.mlp.size + model.waves.size].view(2, -1)[:, :2] = 0
    return task, model, parameters + noise


def create_linearized_model():
    task, model, parameters = create_composite_model()
    displacement = torch.randn(
        len(parameters), generator=torch.manual_seed(2), dtype=parameters.dtype
    )
    displacement[model.mlp.size :] = 0
    return task, model.linearize(parameters), parameters + displacement


def create_module_adapter():
    task = create_composite_model()[0]
    module = nn.Sequential(nn.Linear(3, 6), nn.Softplus(), nn.Linear(6, 3)).double()
    model = ModuleAdapter(module, task.units)
    return task, model, torch.cat([p.detach().flatten() for p in module.parameters()])


def evaluate_values(model, parameters, points):
    return model.create_evaluator(VALUE_JETS, points).forward(parameters, points)[0]


def compute_autograd_channels(task, model, parameters, points, jets):
    points = points.clone().requires_grad_()
    evaluator = model.create_evaluator(VALUE_JETS, task.tensor_template)
    if isinstance(model, ModuleAdapter):
        values = evaluator._compute_outputs(model.split_parameters(parameters), points)[:, 0]
    else:
        values = evaluator.forward(parameters, points)[0][:, 0]

    def differentiate_value(value, multi_index):
        for axis in multi_index:
            (gradient,) = torch.autograd.grad(value.sum(), points, create_graph=True)
            # The zero term keeps a constant derivative connected to `points`.
            value = gradient[axis] + 0 * points[0] ** 5
        return value

    return torch.stack(
        [
            torch.stack(
                [
                    sum(c * differentiate_value(value, a) for a, c in operator)
                    for operator in jets.channels
                ]
            )
            for value in values
        ]
    )


@pytest.mark.parametrize(
    "create_model", [create_composite_model, create_linearized_model, create_module_adapter]
)
def test_evaluator_outputs_gradient_and_jacobian_match_autograd(create_model):
    task, model, parameters = create_model()
    jets, _ = plan_jets(task.problem, task.problem.equations)
    generator = torch.manual_seed(1)
    points = 2 * torch.rand(3, 4, generator=generator, dtype=torch.float64) - 1
    evaluator, leaf = (
        model.create_evaluator(jets, task.tensor_template),
        parameters.clone().requires_grad_(),
    )
    outputs, tape = evaluator.forward(parameters, points)
    expected_outputs = compute_autograd_channels(task, model, leaf, points, jets)
    torch.testing.assert_close(outputs, expected_outputs.detach())

    cotangent = torch.randn(outputs.shape, generator=generator, dtype=torch.float64)
    rows = (cotangent * expected_outputs).sum((0, 1))
    expected = torch.stack([torch.autograd.grad(r, leaf, retain_graph=True)[0] for r in rows], 1)
    block = JacobianBlock(
        evaluator,
        jets,
        points,
        tape,
        cotangent,
        parameters.new_zeros(0, 4),
        parameters.new_zeros(4),
    )
    if create_model is not create_module_adapter:
        expected[model.mlp.size : model.mlp.size + model.waves.size].view(2, -1, 4)[:, :2] = 0
        inverse_damping_scale = torch.linspace(-20, 1, len(parameters), dtype=torch.float64).clamp(
            min=0.1
        )
        inverse_damping_scale[: model.mlp.size] = 1
        gram = FactoredJacobian([block], parameters).compute_gram(inverse_damping_scale)
        torch.testing.assert_close(
            gram.tril(), (expected.T * inverse_damping_scale @ expected).tril()
        )
    torch.testing.assert_close(DenseJacobian([block], parameters).matrix, expected)
    torch.testing.assert_close(
        torch.cat(evaluator.compute_gradient(parameters, tape, cotangent)), expected.sum(1)
    )


def test_linearized_model_matches_first_order_expansion():
    _, model, linearization_point = create_composite_model()
    _, linearized, parameters = create_linearized_model()
    points = torch.rand(3, 5, generator=torch.manual_seed(1), dtype=torch.float64)
    value, tangent = torch.autograd.functional.jvp(
        lambda weights: evaluate_values(model, weights, points),
        linearization_point,
        parameters - linearization_point,
    )
    actual = evaluate_values(linearized, parameters, points)
    torch.testing.assert_close(actual, value + tangent)


def test_composite_model_is_periodic_and_series_ignores_omitted_axes():
    task, model, parameters = create_composite_model()
    points = task.tensor_template.new_tensor([[-1, 1, 1], [0.3, 0.3, 0.3], [0.2, 0.2, -0.7]])
    a, u, v = evaluate_values(model, parameters, points)[:, 0]
    torch.testing.assert_close((u[0], v[0], a[1]), (u[1], v[1], a[2]))
    assert abs(u[1] - u[2]) > 1e-3


@pytest.mark.parametrize(
    "activations",
    [(nn.GELU("tanh"),) * 2, (nn.Softplus(beta=2),) * 2, (nn.Tanh(), nn.SiLU())],
    ids=["approximate gelu", "scaled softplus", "mixed"],
)
def test_find_mlp_activation_rejects_other_functions(activations):
    first, second = activations
    module = nn.Sequential(nn.Linear(3, 6), first, nn.Linear(6, 6), second, nn.Linear(6, 3))
    assert _find_mlp_activation(module) is None


@pytest.mark.parametrize("create_activation", [nn.Tanh, nn.GELU, nn.SiLU, nn.Softplus])
def test_wrap_module_converts_sequential_to_mlp_and_back(create_activation):
    task = create_composite_model()[0]
    module = nn.Sequential(nn.Linear(3, 6), create_activation(), nn.Linear(6, 3)).double()
    wrapped = wrap_module(module, task.problem, task.units)
    assert not isinstance(wrapped.model, ModuleAdapter)
    points = torch.rand(3, 5, dtype=torch.float64)
    adapter = ModuleAdapter(module, task.units)
    flat_weights = nn.utils.parameters_to_vector(module.parameters()).detach()
    torch.testing.assert_close(
        evaluate_values(wrapped.model, wrapped.weights, points),
        evaluate_values(adapter, flat_weights, points),
    )
    torch.testing.assert_close(
        wrapped.to_module_parameters(wrapped.weights), dict(module.state_dict())
    )
