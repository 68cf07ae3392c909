"""Times lossjump's Adam step beside JAX's under `lax.scan`, which needs no Python between steps."""

import argparse
import sys

import torch

from cases import build_paper_cases
from lossjump.core.models.kernels.compiler import get_compilation_status
from lossjump.core.residuals.term_group import TermBatch, TermGroup
from lossjump.core.residuals.terms import LossTermBuilder
from lossjump.workflow.jobs.tasks import build_task
from lossjump.workflow.run import Run
from peers import PeerSetup, create_jax_step
from steps import LOSS_TOLERANCE, create_lossjump_step, measure_milliseconds

SCAN_LENGTH = 100
DEFAULT_CASES = ("heat_model", "poisson_wide_model")


def measure_steps(run: Run, device: str) -> tuple[float, float]:
    """Return the milliseconds per Adam step of `run` on `device`, in lossjump and in JAX.

    Exits if their initial losses differ.
    """
    task = build_task(run, device, compile=True)
    (terms,) = LossTermBuilder(task).build_term_groups()
    generator = torch.Generator(device).manual_seed(0)
    batches = [term.sampler.sample_batch(generator) for term in terms]
    parameters = task.initialize_weights()
    term_batches = [TermBatch(*pair) for pair in enumerate(batches)]
    loss = float(TermGroup(task, terms).compute_gradient(parameters, term_batches, True)[-1])
    jax_loss, jax_steps = create_jax_step(PeerSetup(task, parameters, terms, batches), SCAN_LENGTH)
    if not abs(jax_loss / loss - 1) <= LOSS_TOLERANCE:
        sys.exit(f"JAX has the initial loss {jax_loss}, and lossjump {loss}")
    # A call that returned before its steps ended would let a round queue minutes of work.
    times = measure_milliseconds(
        {"lossjump": create_lossjump_step(task), "jax": lambda: jax_steps().block_until_ready()}
    )
    return times["lossjump"], times["jax"] / SCAN_LENGTH


def main() -> None:
    """Time the selected cases, and print one line for each."""
    runs = build_paper_cases()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=runs, default=DEFAULT_CASES)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for case in options.cases:
        milliseconds, jax_milliseconds = measure_steps(runs[case], options.device)
        print(
            f"{case}: lossjump {milliseconds:.3f} ms per step (compiled: "
            f"{get_compilation_status()}), JAX under lax.scan {jax_milliseconds:.3f} ms, "
            f"speedup {jax_milliseconds / milliseconds:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
