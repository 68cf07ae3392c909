"""Times Adam steps in lossjump and its peers, and a Gauss-Newton step, on one core or a GPU."""

import argparse
import itertools
import os
import statistics
import sys
import time
from pathlib import Path

import pandas as pd
import torch

from cases import build_paper_cases, build_variant_cases
from gauss_newton import create_gauss_newton_steps
from lossjump.core.models.kernels.products import multiply_matrices
from lossjump.core.optimizers.first_order import FirstOrderOptimizer
from lossjump.core.residuals.objective import CHECK_INTERVAL_EPOCHS, AdaptiveGaussQuadrature
from lossjump.core.residuals.term_group import TermBatch, TermGroup
from lossjump.core.residuals.terms import LossTermBuilder
from lossjump.core.task import Task
from lossjump.workflow.jobs.machine import keep_freed_memory
from lossjump.workflow.jobs.tasks import build_task
from lossjump.workflow.run import Run
from peers import (
    PeerSetup,
    Step,
    create_deepxde_step,
    create_jax_step,
    create_torch_step,
    wait_for_device,
)

ROUND_COUNT, SECONDS_PER_ROUND = 7, 0.3
COMPRESSED_CASES = ("heat_data", "poisson_wide_model")
GAUSS_NEWTON_CASE = "burgers_gauss_newton"
FIRST_TIMED_EPOCH, PRETRAINING_EPOCHS = 1001, 3000
MATMUL_SIZE = 1024
PEERS = {
    "torch_nested": create_torch_step,
    "deepxde": create_deepxde_step,
    "jax_forward": create_jax_step,
}
# Of a peer's initial loss, relative to lossjump's. DeepXDE adds the boundary points to those of
# the residual, so its loss differs more.
LOSS_TOLERANCE, DEEPXDE_LOSS_TOLERANCE = 1e-4, 2e-2


def create_lossjump_step(task: Task) -> Step:
    """Return the step of the training loop on `task`: sampling, gradient and update."""
    optimizer = FirstOrderOptimizer(task, task.initialize_weights(), {})
    epochs = itertools.count(FIRST_TIMED_EPOCH)
    return lambda: optimizer.step(next(epochs))


def create_compressed_steps(run: Run, task: Task) -> dict[str, Step]:
    """Return the step of `task` with quadrature compression, and its periodic accuracy check.

    Both start from the network of `run` after `PRETRAINING_EPOCHS` of pretraining.
    """
    pretraining = run.parent or run
    stage = pretraining.stage.model_copy(update={"compress": True})
    pretraining_task = build_task(pretraining.model_copy(update={"stage": stage}), compile=True)
    optimizer = FirstOrderOptimizer(pretraining_task, pretraining_task.initialize_weights(), {})
    for epoch in range(PRETRAINING_EPOCHS):
        optimizer.step(epoch)
    compressed_task = task.with_stage(compress=True)
    assert AdaptiveGaussQuadrature.is_applicable(compressed_task)
    timed_optimizer = FirstOrderOptimizer(compressed_task, optimizer.parameters, {})
    print(f"  compressed to {timed_optimizer.node_count} nodes", flush=True)
    quadrature = AdaptiveGaussQuadrature(compressed_task)
    parameters, node_count = timed_optimizer.parameters.clone(), timed_optimizer.node_count
    return {
        "lossjump_compressed": lambda: timed_optimizer.step(CHECK_INTERVAL_EPOCHS + 1),
        "check": lambda: quadrature.select_node_count(parameters, node_count),
    }


def create_adam_steps(
    case: str, run: Run, use_all_peers: bool, device: str
) -> tuple[dict[str, Step], float]:
    """Return the steps of `run` on `device` by name, and the scalar multiplications in lossjump's.

    Only matrix products are counted. Exits, naming `case`, if a peer has a different loss.
    Without `use_all_peers`, the only peer is nested autograd.
    """
    task = build_task(run, device, compile=True)
    (terms,) = LossTermBuilder(task).build_term_groups()
    generator = torch.Generator(device).manual_seed(0)
    setup = PeerSetup(
        task,
        task.initialize_weights(),
        terms,
        [term.sampler.sample_batch(generator) for term in terms],
    )
    term_group = TermGroup(task, terms)
    term_batches = [TermBatch(*pair) for pair in enumerate(setup.batches)]
    loss = term_group.compute_gradient(setup.parameters, term_batches, with_loss=True)[-1].item()

    steps = {"lossjump": create_lossjump_step(task)}
    for name in PEERS if use_all_peers else ["torch_nested"]:
        peer_loss, steps[name] = PEERS[name](setup)
        tolerance = DEEPXDE_LOSS_TOLERANCE if name == "deepxde" else LOSS_TOLERANCE
        if abs(peer_loss / loss - 1) > tolerance:
            sys.exit(f"{case}: {name} has the loss {peer_loss}, and lossjump {loss}")
    if case in COMPRESSED_CASES and device == "cpu":
        steps |= create_compressed_steps(run, task)
    column_count = len(term_group.jets.rules) * sum(term.sampler.size for term in terms)
    # One product per layer in the forward pass, and two in the backward pass.
    return steps, 3 * column_count * sum(
        rows * columns for rows, columns in task.network.mlp.shapes
    )


def measure_milliseconds(steps: dict[str, Step]) -> dict[str, float]:
    """Return the median time per call of each of `steps`.

    Their rounds are interleaved, so that background load affects all of them equally.
    """
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUND_COUNT):
        for name, step in steps.items():
            wait_for_device(step())
            start, count = time.perf_counter(), 0
            while time.perf_counter() - start < SECONDS_PER_ROUND:
                result = step()
                count += 1
            wait_for_device(result)
            times[name].append(1e3 * (time.perf_counter() - start) / count)
    return {name: statistics.median(values) for name, values in times.items()}


def measure_adam_steps(case: str, run: Run, is_paper_case: bool, device: str) -> dict[str, float]:
    """Return the milliseconds per Adam step of `run` on `device`, by implementation.

    With `is_paper_case`, all peers are timed. "matmul_limit" is then the time that the step's
    multiplications would take at the rate of one large matrix product.
    """
    steps, multiplication_count = create_adam_steps(case, run, is_paper_case, device)
    if is_paper_case:
        matrix = torch.rand(MATMUL_SIZE, MATMUL_SIZE, device=device)
        steps["matmul_limit"] = lambda: multiply_matrices(matrix, matrix)
    times = measure_milliseconds(steps)
    if is_paper_case:
        times["matmul_limit"] *= multiplication_count / MATMUL_SIZE**3
    if "check" in times:
        times["lossjump_compressed"] += times.pop("check") / CHECK_INTERVAL_EPOCHS
    return times


def main() -> None:
    """Time the selected cases, and write and print the table."""
    paper_runs = build_paper_cases()
    runs = paper_runs | build_variant_cases()
    names = [*runs, GAUSS_NEWTON_CASE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_path", type=Path, metavar="OUT.csv")
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    # JAX has no option for one thread, so the process is pinned to one core.
    if options.device == "cpu":
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    keep_freed_memory()
    path, rows = options.output_path, []
    for case in options.cases:
        if case == GAUSS_NEWTON_CASE:
            times = measure_milliseconds(create_gauss_newton_steps(options.device))
        else:
            times = measure_adam_steps(case, runs[case], case in paper_runs, options.device)
        print(case, {name: round(value, 2) for name, value in times.items()}, flush=True)
        rows += [(case, name, round(value, 3)) for name, value in times.items()]
    table = pd.DataFrame(rows, columns=["case", "implementation", "ms_per_step"])
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, index=False)
    print(
        table.pivot(index="case", columns="implementation", values="ms_per_step").to_string(
            na_rep=""
        )
    )


if __name__ == "__main__":
    main()
