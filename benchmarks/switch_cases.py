"""Models of four kinds, each with its own loss, for `switch.py`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Case(NamedTuple):
    """An untrained `model`, the arguments of its `CallableProblem`, and its pretraining steps."""

    model: nn.Module
    data_loss: Callable[[nn.Module], Tensor]
    residual: Callable[[nn.Module], Tensor | list[Tensor]]
    predict: Callable[[nn.Module], Tensor]
    target: Tensor
    pretraining_steps: int


def differentiate(values: Tensor, inputs: Tensor) -> Tensor:
    """Return the gradient of pointwise `values` by `inputs`."""
    return torch.autograd.grad(values, inputs, torch.ones_like(values), create_graph=True)[0]


def create_mlp(input_size: int, width: int, depth: int, output_size: int) -> nn.Module:
    """Return `depth` tanh layers of `width`, from `input_size` to `output_size` values."""
    layers: list[nn.Module] = []
    for index in range(depth):
        layers += [nn.Linear(width if index else input_size, width), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, output_size))


class GatedNetwork(nn.Module):
    """An MLP whose layers blend two encodings of x and t, which are separate arguments."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(nn.Linear(2, width) for _ in range(3))
        self.gates = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.output = nn.Linear(width, 1)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        """Return u, (n,), at `x` and `t`, each (n,)."""
        first, second, hidden = (e(3 * torch.stack([x, t], 1)).tanh() for e in self.encoders)
        for gate in self.gates:
            hidden = torch.lerp(first, second, gate(hidden).tanh())
        return self.output(hidden)[:, 0]


def build_fisher_front() -> Case:
    """Return a traveling front of u_t = u_xx / 100 + 12 u (1 - u), on a gated network."""

    def compute_solution(x: Tensor, t: Tensor) -> Tensor:
        return (1 + (math.sqrt(200) * (x + 0.4) - 10 * t).exp()) ** -2

    def sample_points(count: int) -> tuple[Tensor, Tensor]:
        return 2 * torch.rand(count) - 1, torch.rand(count)

    def compute_residual(model: nn.Module) -> list[Tensor]:
        x, t = (coordinate.requires_grad_() for coordinate in sample_points(400))
        u = model(x, t)
        diffusion = differentiate(differentiate(u, x), x) / 100
        edge_x, edge_t = sample_points(100)
        edge_x[:40], edge_t[40:] = edge_x[:40].sign(), 0
        return [
            differentiate(u, t) - diffusion - 12 * u * (1 - u),
            model(edge_x, edge_t) - compute_solution(edge_x, edge_t),
        ]

    training, test = sample_points(400), sample_points(500)
    values = compute_solution(*training)
    return Case(
        GatedNetwork(),
        lambda model: (model(*training) - values).square().mean(),
        compute_residual,
        lambda model: model(*test),
        compute_solution(*test),
        1500,
    )


def build_kovasznay_flow() -> Case:
    """Return Kovasznay's Navier-Stokes flow at Re = 20, on an MLP with three outputs."""
    reynolds = 20
    rate = reynolds / 2 - math.hypot(reynolds / 2, 2 * math.pi)

    def compute_solution(points: Tensor) -> Tensor:
        decay, phase = (rate * (points[:, 0] + 1) / 2).exp(), math.pi * points[:, 1]
        v = rate / (2 * math.pi) * decay * phase.sin()
        return torch.stack([1 - decay * phase.cos(), v, (1 - decay**2) / 2], 1)

    interior, boundary, training, test = (2 * torch.rand(n, 2) - 1 for n in (256, 80, 300, 400))
    boundary[:40, 0], boundary[40:, 1] = boundary[:40, 0].sign(), boundary[40:, 1].sign()

    def compute_residual(model: nn.Module) -> list[Tensor]:
        # The points span twice the flow's unit square, so each derivative has a factor of 2.
        points = interior.clone().requires_grad_()
        fields = model(points)
        gradients = [2 * differentiate(fields[:, index], points) for index in range(3)]
        equations = [gradients[0][:, 0] + gradients[1][:, 1]]
        for axis, gradient in enumerate(gradients[:2]):
            laplacian = sum(2 * differentiate(gradient[:, i], points)[:, i] for i in range(2))
            advection = (fields[:, :2] * gradient).sum(1)
            equations.append(advection + gradients[2][:, axis] - laplacian / reynolds)
        return [torch.stack(equations, 1), model(boundary) - compute_solution(boundary)]

    values = compute_solution(training)
    return Case(
        create_mlp(2, 32, 3, 3),
        lambda model: (model(training) - values).square().mean(),
        compute_residual,
        lambda model: model(test),
        compute_solution(test),
        2000,
    )


class DeepONet(nn.Module):
    """Maps a source at `sensor_count` sensors to a function of x that is 0 at x = 0 and x = 1."""

    def __init__(self, sensor_count: int) -> None:
        super().__init__()
        self.branch, self.trunk = create_mlp(sensor_count, 32, 1, 24), create_mlp(1, 32, 2, 24)

    def forward(self, sources: Tensor, x: Tensor) -> Tensor:
        """Return u, (batch, n), for `sources`, (batch, sensors), at `x`, (batch, n)."""
        basis = self.trunk(8 * x[..., None] - 4)
        return 4 * x * (1 - x) * torch.einsum("bk,bnk->bn", self.branch(sources), basis)


def build_deeponet() -> Case:
    """Return a DeepONet for -u'' = f, tuned on 6 new sources with derivatives by autograd."""
    wavenumbers, x = math.pi * torch.arange(1, 6)[:, None], torch.linspace(0, 1, 32)
    amplitudes = torch.randn(46, 5) / torch.arange(1, 6)
    solutions = amplitudes @ (wavenumbers * x).sin()
    sources = amplitudes @ (wavenumbers**2 * (wavenumbers * x).sin()) / 100

    def compute_residual(model: nn.Module) -> Tensor:
        points = x.repeat(6, 1).requires_grad_()
        u_xx = differentiate(differentiate(model(sources[40:], points), points), points)
        return u_xx / 100 + sources[40:]

    return Case(
        DeepONet(len(x)),
        lambda model: (model(sources[:40], x.expand(40, -1)) - solutions[:40]).square().mean(),
        compute_residual,
        lambda model: model(sources[40:], x.expand(6, -1)),
        solutions[40:],
        2000,
    )


def build_convolutional_solver() -> Case:
    """Return a dilated CNN for u - 0.02 laplace(u) = f on 16 x 16 nodes, tuned on 2 new sources."""
    size, spacing = 16, 1 / 17

    def apply_operator(u: Tensor) -> Tensor:
        padded = nn.functional.pad(u, (1, 1, 1, 1))
        laplacian = padded.diff(2, dim=2)[..., 1:-1] + padded.diff(2, dim=3)[:, :, 1:-1]
        return u - 0.02 * laplacian / spacing**2

    modes = (math.pi * torch.arange(1, 4)[:, None] * spacing * torch.arange(1, size + 1)).sin()
    solutions = modes.T @ torch.randn(18, 1, 3, 3) @ modes / 3
    sources = apply_operator(solutions)
    layers: list[nn.Module] = []
    for index, dilation in enumerate((1, 2, 4, 1)):
        layers += [nn.Conv2d(12 if index else 1, 12, 3, 1, dilation, dilation), nn.GELU()]
    return Case(
        nn.Sequential(*layers, nn.Conv2d(12, 1, 1)),
        lambda model: (model(sources[:16]) - solutions[:16]).square().mean(),
        lambda model: apply_operator(model(sources[16:])) - sources[16:],
        lambda model: model(sources[16:]),
        solutions[16:],
        800,
    )


CASES = {
    "fisher_front": build_fisher_front,
    "kovasznay_flow": build_kovasznay_flow,
    "deeponet": build_deeponet,
    "convolutional_solver": build_convolutional_solver,
}
