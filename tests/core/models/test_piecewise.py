"""A model of one network for each time window, against its networks and against autograd."""

import pytest
import torch

from helpers import make_problem_file
from lossjump.core.models.composite import CompositeModel
from lossjump.core.models.jets import VALUE_JETS, plan_jets
from lossjump.core.models.loading import load_model
from lossjump.core.models.piecewise import Piece, PiecewiseModel
from lossjump.core.pde.units import AffineMap
from lossjump.core.settings import NetworkSettings
from lossjump.io.build import build_problem

PROBLEM = build_problem(
    make_problem_file(
        {
            "domain": {"x": [-1, 1], "t": [-1, 1]},
            "equations": "u_tt + u*u_x = 3*u_xx",
            "conditions": {"t = -1": ["u = 0", "u_t = 0"], "boundary": "u = 0"},
        }
    )
)
# One point in each window, and one after them.
POINTS = torch.tensor([[0.3, -0.6, 0.1], [-0.7, 0.2, 0.9]], dtype=torch.float64)


def create_model(is_complete=False):
    """Return a model with the windows [-1, -0.5] and [-0.5, 0.5], and its parameters."""
    network = CompositeModel.from_settings(NetworkSettings(depth=2, width=5), PROBLEM, 0)
    generator = torch.Generator().manual_seed(0)
    first, second = (network.initialize_weights("fan_in", generator) for _ in range(2))
    pieces = (
        Piece(network, AffineMap((0.0, -0.75), (1.0, 0.25)), AffineMap((1.0,), (0.1,))),
        Piece(
            network.linearize(first), AffineMap((0.1, 0.0), (2.0, 0.5)), AffineMap((0.0,), (3.0,))
        ),
    )
    return PiecewiseModel(pieces, is_complete), torch.cat([first, second])


def evaluate_values(model, parameters, points):
    return model.create_evaluator(VALUE_JETS, parameters).forward(parameters, points)[0][0, 0]


@pytest.mark.parametrize(("is_complete", "last_time"), [(False, 1.0), (True, 1.8)])
def test_piecewise_model_evaluates_each_window_in_its_units(is_complete, last_time):
    model, parameters = create_model(is_complete)
    first, second = (
        evaluate_values(piece.network, weights, parameters.new_tensor(points))
        for piece, weights, points in zip(
            model.pieces,
            parameters.chunk(2),
            ([[0.3], [0.2]], [[-0.35, 0.0], [0.4, last_time]]),
            strict=True,
        )
    )
    actual = evaluate_values(load_model(model.to_dict()), parameters, POINTS)
    torch.testing.assert_close(actual, torch.cat([1 + 0.1 * first, 3 * second]))


def test_piecewise_jets_agree_with_torch_func():
    model, parameters = create_model()
    jets = plan_jets(PROBLEM, PROBLEM.equations)[0]
    assert any(len(operator) > 1 for operator in jets.channels)

    def evaluate_point(point):
        return evaluate_values(model, parameters, point[:, None])[0]

    functions = (
        evaluate_point,
        torch.func.jacrev(evaluate_point),
        torch.func.hessian(evaluate_point),
    )
    derivatives = [torch.vmap(function)(POINTS.T) for function in functions]
    expected = [
        sum(factor * derivatives[len(index)][:, *index] for index, factor in operator)
        for operator in jets.channels
    ]
    actual = model.create_evaluator(jets, parameters).forward(parameters, POINTS)[0][0]
    torch.testing.assert_close(actual, torch.stack(expected))


def test_piecewise_weight_derivatives_agree_with_autograd():
    model, parameters = create_model()
    evaluator = model.create_evaluator(VALUE_JETS, parameters)
    expected = torch.func.jacrev(lambda each: evaluate_values(model, each, POINTS))(parameters).T
    outputs, tape = evaluator.forward(parameters, POINTS)
    jacobian, cotangent = torch.empty_like(expected), torch.ones_like(outputs)
    evaluator.compute_jacobian(parameters, tape, cotangent, jacobian)
    gradient = torch.cat(evaluator.compute_gradient(parameters, tape, cotangent))
    torch.testing.assert_close(jacobian, expected)
    torch.testing.assert_close(gradient, expected.sum(1))
