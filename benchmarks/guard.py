"""The time and the memory of a guarded step beside a plain Adam step, each in a new process.

The loss is Poisson's residual in 2D by autograd, and `predict` has a quarter of its points. Memory
is the process's peak beyond what it holds after its imports.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor, nn

import lossjump
from switch_cases import create_mlp, differentiate

# The width, the depth, the points of the loss and the timed steps.
SIZES = [(40, 4, 512, 200), (40, 4, 4096, 40), (256, 4, 1024, 20), (1000, 11, 256, 3)]
WARMUP_STEPS = 2
VALIDATION_MSE = 1e-2


def measure_steps(method: str, width: int, depth: int, point_count: int, steps: int) -> dict:
    """Return the cost of `steps` steps of `method`, for an MLP of `width` and `depth`.

    Its loss has `point_count` points.
    """
    import pytorch_optimizer  # noqa: F401  (so that every method has the same imports)

    torch.set_num_threads(1)
    create_guard, switch = lossjump.GuardedOptimizer, lossjump.switch
    base_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    torch.manual_seed(0)
    model, inputs = create_mlp(2, width, depth, 1), torch.rand(point_count // 4, 2)

    def compute_residual(module: nn.Module) -> Tensor:
        points = torch.rand(point_count, 2, requires_grad=True)
        gradient = differentiate(module(points), points)
        return 1 + sum(differentiate(gradient[:, axis], points)[:, axis] for axis in range(2))

    times: list[float] = []
    if method == "switch":
        problem = lossjump.CallableProblem(
            compute_residual, lambda module: module(inputs), validation_mse=VALIDATION_MSE
        )
        switch(
            model,
            problem,
            steps=WARMUP_STEPS + SIZES[-1][-1],
            progress=False,
            callback=lambda *_: times.append(time.process_time()),
        )
    else:
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        if method == "guarded":
            optimizer = create_guard(optimizer, lambda: model(inputs), VALIDATION_MSE)
        for _ in range(WARMUP_STEPS + steps):
            optimizer.zero_grad()
            loss = compute_residual(model).square().mean()
            loss.backward()
            optimizer.step(**({"loss": loss} if method == "guarded" else {}))
            times.append(time.process_time())
    durations = pd.Series(times).diff()[WARMUP_STEPS:]
    return {
        "weights": sum(parameter.numel() for parameter in model.parameters()),
        "points": point_count,
        "method": method,
        "milliseconds": 1e3 * statistics.median(durations),
        "megabytes": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - base_kilobytes) / 1024,
    }


def main() -> None:
    """Measure each size, and write the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    jobs = [(method, *size) for size in SIZES for method in ("plain", "guarded")]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        table = pd.DataFrame(pool.starmap(measure_steps, [*jobs, ("switch", *SIZES[-1])], 1))
    output.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(output, index=False)
    print(table.to_string(index=False, float_format="%.1f"))


if __name__ == "__main__":
    main()
