"""Switch a Lightning module from data to the equation u'' = -sin(x) - 25 sin(5x)."""

from typing import Any

import lightning
import torch
from torch import Tensor, nn

import lossjump

lightning.seed_everything(0, verbose=False)
grid = torch.linspace(-torch.pi, torch.pi, 128)[:, None]


def compute_solution(x: Tensor) -> Tensor:
    """Return the true solution at `x`."""
    return x.sin() + (5 * x).sin()


def compute_residuals(model: nn.Module) -> list[Tensor]:
    """Return the residuals of `model` in the equation, and in u = 0 at both ends."""
    x = grid.clone().requires_grad_()
    u = model(x)
    (u_x,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
    return [u_xx + x.sin() + 25 * (5 * x).sin(), u[[0, -1]]]


def compute_error(model: nn.Module) -> Tensor:
    """Return the mean squared error of `model` on the grid."""
    return (model(grid) - compute_solution(grid)).square().mean()


class PhysicsModule(lightning.LightningModule):
    """Trains `network`, whose error after pretraining is `validation_mse`, on the equation."""

    def __init__(self, network: nn.Module, validation_mse: float) -> None:
        super().__init__()
        self.network, self.validation_mse = network, validation_mse
        self.errors: list[Tensor] = []

    def training_step(self, batch: Any) -> Tensor:
        """Return the physics loss. The points are fixed, so `batch` is not used."""
        self.errors.append(compute_error(self.network).detach())
        return torch.stack([r.square().mean() for r in compute_residuals(self.network)]).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Return Adam inside the guard. This is the only change to a plain module."""
        adam = torch.optim.Adam(self.parameters(), lr=1e-3)
        return lossjump.GuardedOptimizer(adam, lambda: self.network(grid), self.validation_mse)


network = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(network.parameters(), lr=1e-2)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1500)
for _ in range(1500):
    optimizer.zero_grad()
    compute_error(network).backward()
    optimizer.step()
    schedule.step()

problem = lossjump.CallableProblem(
    compute_residuals, lambda model: model(grid), compute_error, target=compute_solution(grid)
)
report = lossjump.measure_jump(network, problem, steps=600)
print(report)

module = PhysicsModule(network, compute_error(network).item())
trainer = lightning.Trainer(
    accelerator="cpu", max_steps=600, logger=False, enable_checkpointing=False
)
trainer.fit(module, range(600))
errors = torch.stack(module.errors)
peak_ratio, final_ratio = max(errors) / errors[0], errors[-1] / errors[0]
print(f"Guarded, it peaks at {peak_ratio:.2f} times that, and ends at {final_ratio:.2g} times.")
report.plot("lightning_module.png", guarded=errors)
