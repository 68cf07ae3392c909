"""Small pretrained models with their own losses, which jump under a plain switch."""

import copy
from functools import cache

import torch
from torch import nn

import lossjump

GRID = torch.linspace(-1, 1, 48)[:, None]
SOLUTION = (6 * GRID).sin()


def differentiate(values, points):
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def compute_residuals(model):
    """Return the residuals of u_xx = -36 sin(6 x), and of its two boundary values."""
    points = GRID.to(next(model.parameters()), copy=True).requires_grad_()
    u = model(points)
    u_xx = differentiate(differentiate(u, points), points)
    return [u_xx + 36 * (6 * points.detach()).sin(), (u - (6 * points.detach()).sin())[[0, -1]]]


def compute_loss(model):
    return sum(term.square().mean() for term in compute_residuals(model))


def predict_on_grid(model):
    return model(GRID.to(next(model.parameters())))


def compute_data_loss(model):
    outputs = predict_on_grid(model)
    return (outputs - SOLUTION.to(outputs)).square().mean()


def compute_error(model):
    return compute_data_loss(model).item()


def fit_model(model, compute_misfit, step_count):
    """Train `model` on `compute_misfit` for `step_count` steps of Adam, and return it."""
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(step_count):
        optimizer.param_groups[0]["lr"] = 2e-2 * (1 - step / step_count)
        optimizer.zero_grad()
        compute_misfit(model).backward()
        optimizer.step()
    optimizer.zero_grad()
    return model


@cache
def _pretrain_network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)]
        return fit_model(nn.Sequential(*layers), compute_data_loss, 500)


def create_pretrained_network():
    """Return a new copy of an MLP that was fitted to SOLUTION."""
    return copy.deepcopy(_pretrain_network())


def create_problem(**overrides):
    arguments = {
        "residual": compute_residuals,
        "predict": predict_on_grid,
        "data_loss": compute_data_loss,
        "target": SOLUTION,
    }
    return lossjump.CallableProblem(**arguments | overrides)


def flatten_parameters(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()
