"""Fit a residual network of your own to data, then switch to the equation without a jump."""

import torch

import lossjump


class ResNet(torch.nn.Module):
    """A residual network with `width` neurons in each layer."""

    def __init__(self, width: int = 24) -> None:
        super().__init__()
        self.input_layer, self.output_layer = torch.nn.Linear(2, width), torch.nn.Linear(width, 1)
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(3))

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        """Return u, (n, 1), at `points`, (n, 2), whose columns are x and t."""
        hidden = self.input_layer(points).tanh()
        for block in self.blocks:
            hidden = hidden + block(hidden).tanh()
        return self.output_layer(hidden)


points = torch.rand(500, 2, generator=torch.manual_seed(0))
values = torch.sin(torch.pi * points[:, :1]) * torch.exp(-0.1 * torch.pi**2 * points[:, 1:])
network = ResNet()
optimizer = torch.optim.Adam(network.parameters(), lr=2e-3)
for _ in range(3000):
    optimizer.zero_grad()
    (network(points) - values).square().mean().backward()
    optimizer.step()
result = lossjump.switch(network, lossjump.Problem.load("examples/cooling_bar.yaml"), steps=80)
print(result.history[["epoch", "error"]].iloc[::10], result.verdict["peak_ratio"], sep="\n")
