"""Times lossjump and other libraries to a target relative L2 error, with no data.

Each run has a new process, with the CPU affinity of this one. `startup_seconds` covers imports,
setup and compilation, and `seconds` the training. A run that does not reach its target reports its
smallest error, and the time for which it ran.
"""

import argparse
import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np

from timed_run import CASES, TimedRun

# Each has a module solve_NAME.py, and these environment variables.
IMPLEMENTATIONS = {
    "lossjump": {},
    "scimba": {"MALLOC_ARENA_MAX": "1", "JAX_PLATFORMS": "cpu"},
    "deepxde": {"DDE_BACKEND": "pytorch", "CUDA_VISIBLE_DEVICES": ""},
}
COLUMNS = ("case", "implementation", "error", "seconds", "startup_seconds")
DEFAULT_TIME_LIMIT, SCORING_POINT_COUNT = 120.0, 20_000


def sample_solution(case: str) -> tuple[np.ndarray, np.ndarray]:
    """Return uniform random points in the domain of `case`, and the exact solution there."""
    # Each run's process imports this file before its timer starts, so these are not at the top.
    from lossjump.io.build import build_problem
    from lossjump.io.problem_file import read_problem

    pde = build_problem(read_problem(CASES[case].file.absolute())[0])
    points = pde.sample_interior(SCORING_POINT_COUNT, np.random.default_rng(2718))
    return points, pde.evaluate_solution(points)


def run_implementation(
    name: str, case: str, time_limit: float, points: np.ndarray, expected: np.ndarray
) -> TimedRun:
    """Train the implementation `name`; return its TimedRun, built from the other arguments."""
    run = TimedRun(case, time_limit, points, expected)
    import_module(f"solve_{name}").train_model(run)
    return run


def parse_time_limit(text: str) -> dict[str, float]:
    """Return {implementation: seconds} for `text`. The name "" stands for all of them."""
    name, _, seconds = text.rpartition("=")
    if name not in ("", *IMPLEMENTATIONS) or not 0 < float(seconds) < math.inf:
        raise ValueError(text)
    return {name: float(seconds)}


def main() -> None:
    """Run each implementation on each case, and write the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_path", type=Path, metavar="OUT.csv")
    for option, names in (("--cases", CASES), ("--implementations", IMPLEMENTATIONS)):
        parser.add_argument(option, nargs="+", choices=list(names), default=list(names))
    parser.add_argument(
        "--limit",
        nargs="+",
        action="extend",
        type=parse_time_limit,
        default=[{"": DEFAULT_TIME_LIMIT}],
        metavar="[IMPLEMENTATION=]SECONDS",
        help="the training time limit, for all implementations or for one, as in "
        f"`--limit 60 deepxde=300` (default {DEFAULT_TIME_LIMIT:g})",
    )
    options = parser.parse_args()
    limits = {name: seconds for entry in options.limit for name, seconds in entry.items()}

    import pandas as pd  # not at the top, for the reason in `sample_solution`

    options.output_path.parent.mkdir(parents=True, exist_ok=True)
    rows = []
    for case in options.cases:
        points, expected = sample_solution(case)
        for name in options.implementations:
            time_limit = limits.get(name, limits[""])
            with (
                patch.dict(os.environ, IMPLEMENTATIONS[name]),
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
            ):
                future = pool.submit(run_implementation, name, case, time_limit, points, expected)
                run = future.result()
            error, seconds = f"{run.error:.3e}", f"{run.seconds:.2f}"
            rows.append((case, name, error, seconds, f"{run.startup_seconds:.2f}"))
            # Written after each run, so that an interruption loses no finished run.
            table = pd.DataFrame(rows, columns=COLUMNS)
            table.to_csv(options.output_path, index=False, lineterminator="\n")
            suffix = "" if run.error <= CASES[case].target_error else ", short of the target"
            print(f"{case}, {name}: {error} in {seconds} s{suffix}", flush=True)


if __name__ == "__main__":
    main()
