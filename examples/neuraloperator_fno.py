"""Tune a pretrained FNO on new source terms, with no label: -u'' + u + u^3 = f, periodic."""

import torch
from neuralop.models import FNO
from torch import Tensor, nn

import lossjump

POINT_COUNT = 64
torch.manual_seed(0)
wavenumbers = torch.arange(POINT_COUNT // 2 + 1)


def apply_operator(u: Tensor) -> Tensor:
    """Return -u'' + u + u^3 for `u`, (batch, 1, points), with a spectral derivative."""
    return torch.fft.irfft(wavenumbers**2 * torch.fft.rfft(u)) + u + u**3


# Smooth random solutions and their sources. The last 4 pairs are not trained on.
amplitudes = torch.randn(68, 1, len(wavenumbers), dtype=torch.complex64) / (1 + wavenumbers) ** 2
solutions = torch.fft.irfft(amplitudes * (wavenumbers <= 6), norm="forward") / 2
sources = apply_operator(solutions)


def compute_data_loss(model: nn.Module) -> Tensor:
    """Return the error of `model` on a random batch of the training pairs."""
    batch = torch.randint(64, (16,))
    return (model(sources[batch]) - solutions[batch]).square().mean()


fno = FNO(n_modes=(16,), in_channels=1, out_channels=1, hidden_channels=16, n_layers=2)
optimizer = torch.optim.Adam(fno.parameters(), lr=1e-2)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 400)
for _ in range(400):
    optimizer.zero_grad()
    compute_data_loss(fno).backward()
    optimizer.step()
    schedule.step()

problem = lossjump.CallableProblem(
    residual=lambda model: apply_operator(model(sources[64:])) - sources[64:],
    predict=lambda model: model(sources[64:]),
    data_loss=compute_data_loss,
    target=solutions[64:],  # without the truth, give validation_mse
)
report = lossjump.measure_jump(fno, problem, learning_rate=1e-3, steps=200)
result = lossjump.switch(fno, problem, steps=300)
peak_ratio, final_ratio = result.verdict["peak_ratio"], result.verdict["final_ratio"]
print(report)
print(f"With switch, it peaks at {peak_ratio:.2f} times that, and ends at {final_ratio:.2g} times.")
report.plot("neuraloperator_fno.png", guarded=result.history)
