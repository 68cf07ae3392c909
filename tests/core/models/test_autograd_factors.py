"""The Jacobian from two backward passes equals that from one pass for each row."""

import pytest
import torch
from torch import nn

from lossjump.core.models.autograd_factors import (
    compute_row_factors,
    expand_factors,
    group_parameters,
)
from pretrained_models import differentiate


class MixedNetwork(nn.Module):
    """Uses its parameters in every way that has factors, and `log_rate` in one that has none."""

    def __init__(self):
        super().__init__()
        self.first, self.unused = nn.Linear(2, 7), nn.Linear(3, 3)
        self.right, self.left = nn.Parameter(torch.randn(7, 6)), nn.Parameter(torch.randn(1, 6))
        self.shift, self.gain = nn.Parameter(torch.randn(1, 6)), nn.Parameter(torch.randn(6))
        self.slope, self.log_rate = nn.Parameter(torch.ones(())), nn.Parameter(torch.zeros(1))

    def forward(self, points):
        hidden = (self.slope * self.first(points)).tanh() @ self.right + self.shift
        return (self.left @ (hidden.sin() * self.gain).T).T * self.log_rate.exp()


def compute_laplacian(model, points):
    gradient = differentiate(model(points), points)
    return sum(differentiate(gradient[:, axis], points)[:, axis] for axis in range(2))


ROWS = {
    "values": lambda model, points: model(points)[:, 0],
    "subset": lambda model, points: model(points)[[7, 2], 0],
    "laplacian": compute_laplacian,
    "two samples in a row": lambda model, points: model(points).view(2, -1).diff(dim=0)[0],
}


def create_inputs():
    torch.manual_seed(0)
    return MixedNetwork().double(), torch.rand(10, 2, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("name", ROWS)
def test_factors_match_rowwise_gradients(name):
    model, points = create_inputs()
    rows, (names, parameters) = (
        ROWS[name](model, points),
        zip(*model.named_parameters(), strict=True),
    )
    groups = group_parameters([rows], parameters)
    assert [names[index] for index in groups.unfactored] == ["log_rate"]
    ordered = [parameters[index] for index in groups.order]
    gradients = (
        torch.autograd.grad(row, ordered, retain_graph=True, materialize_grads=True) for row in rows
    )
    expected = torch.stack(
        [nn.utils.parameters_to_vector(map(torch.ravel, g)) for g in gradients], 1
    )
    actual = torch.empty_like(expected)
    expand_factors(compute_row_factors(rows, parameters, groups), actual)
    torch.testing.assert_close(actual, expected)


def test_rows_that_share_a_sample_have_no_factors():
    model, points = create_inputs()
    assert group_parameters([model(points)[:, 0].diff()], list(model.parameters())) is None
