"""Time `lossjump.switch` to the best final error of five plain methods, each at three rates.

Times are CPU seconds on one thread, without the measurement of the error. A run's time is that from
which its error stays at or under the best final error.
"""

import argparse
import copy
import math
import runpy
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from pytorch_optimizer import SOAP
from torch import Tensor, nn

import lossjump
from switch_cases import Case

RATES = (3e-4, 1e-3, 3e-3)
LBFGS_RATES = (0.1, 0.3, 1.0)
LBFGS_EVALUATIONS = 20  # in one call of its `step`
ANCHOR_WEIGHT = 0.1  # times the initial loss over the initial error
RECORDING_INTERVAL = 10


class Recorder:
    """The errors of a run on `case`, by the time since this object's creation."""

    def __init__(self, case: Case) -> None:
        self._case, self._start_time = case, time.process_time()
        self.seconds: list[float] = []
        self.errors: list[float] = []

    def record_error(self, model: nn.Module) -> None:
        """Append the error of `model`, with the clock stopped."""
        now = time.process_time()
        self.seconds.append(now - self._start_time)
        self.errors.append(compute_error(self._case, model))
        self._start_time += time.process_time() - now

    def find_seconds_to(self, error: float) -> float:
        """Return the time from which the run stays at or under `error`, or infinity."""
        above = [index for index, each in enumerate(self.errors) if not each <= error]
        return [*self.seconds, math.inf][above[-1] + 1 if above else 0]


@torch.no_grad()
def compute_error(case: Case, model: nn.Module) -> float:
    """Return the mean squared error of `model` on `case`, with infinity for NaN."""
    return float((case.predict(model) - case.target).square().mean().nan_to_num(math.inf))


def compute_loss(case: Case, model: nn.Module) -> Tensor:
    """Return the physics loss of `model` on `case`."""
    terms = case.residual(model)
    return sum(t.square().mean() for t in (terms if isinstance(terms, list) else [terms]))


def pretrain_model(case: Case) -> None:
    """Fit the model of `case` to its data."""
    optimizer = torch.optim.Adam(case.model.parameters(), 3e-3, fused=True)
    for step in range(case.pretraining_steps):
        optimizer.param_groups[0]["lr"] = 3e-3 * 0.03 ** (step / case.pretraining_steps)
        optimizer.zero_grad()
        case.data_loss(case.model).backward()
        optimizer.step()


def run_first_order(
    create_optimizer: Callable[..., Any],
    case: Case,
    rate: float,
    steps: int,
    warmup_fraction: float = 0.0,
    anchor_weight: float = 0.0,
) -> Recorder:
    """Train a copy of the model of `case` for `steps`; `rate` decays to 0 in the last half.

    `create_optimizer` takes the parameters. The rate rises during `warmup_fraction` of the steps.
    `anchor_weight` is that of the outputs' drift, as in ANCHOR_WEIGHT.
    """
    model, recorder = copy.deepcopy(case.model), Recorder(case)
    optimizer, anchor = create_optimizer(model.parameters()), case.predict(model).detach()
    weight = anchor_weight * compute_loss(case, model).item() / compute_error(case, model)
    for step in range(1, steps + 1):
        warmup = step / max(1, warmup_fraction * steps)
        optimizer.param_groups[0]["lr"] = rate * min(1, warmup, 2 * (1 - (step - 1) / steps))
        optimizer.zero_grad()
        loss = compute_loss(case, model)
        if weight:
            loss = loss + weight * (case.predict(model) - anchor).square().mean()
        loss.backward()
        optimizer.step()
        if step % RECORDING_INTERVAL == 0 or step == steps:
            recorder.record_error(model)
    return recorder


def run_lbfgs(case: Case, rate: float, steps: int) -> Recorder:
    """Train a copy of the model of `case` at `rate`, for `steps` gradients at fixed points."""
    model, recorder = copy.deepcopy(case.model), Recorder(case)
    optimizer = torch.optim.LBFGS(
        model.parameters(),
        rate,
        max_eval=LBFGS_EVALUATIONS,
        tolerance_grad=0,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )

    def compute_gradient() -> Tensor:
        torch.default_generator.manual_seed(0)
        optimizer.zero_grad()
        loss = compute_loss(case, model)
        loss.backward()
        return loss.detach()

    for _ in range(max(1, steps // LBFGS_EVALUATIONS)):
        optimizer.step(compute_gradient)
        recorder.record_error(model)
    return recorder


def run_switch(case: Case) -> Recorder:
    """Run `lossjump.switch` on `case` with its defaults. It gets the error, but not the target."""
    error, recorder = compute_error(case, case.model), Recorder(case)
    problem = lossjump.CallableProblem(case.residual, case.predict, validation_mse=error)
    lossjump.switch(
        case.model, problem, progress=False, callback=lambda _, model: recorder.record_error(model)
    )
    return recorder


run_adam = partial(run_first_order, partial(torch.optim.Adam, fused=True))
PEERS = {
    "adam": (run_adam, RATES),
    "adam_warmup": (partial(run_adam, warmup_fraction=1 / 3), RATES),
    "adam_anchor": (partial(run_adam, anchor_weight=ANCHOR_WEIGHT), RATES),
    "lbfgs": (run_lbfgs, LBFGS_RATES),
    "soap": (partial(run_first_order, partial(SOAP, weight_decay=0.0)), RATES),
}


def benchmark_case(case: Case, peers: list[str], steps: int) -> pd.DataFrame:
    """Return a row for `switch` and for each of `peers` and rate, with `steps` steps, on `case`."""
    pretrain_model(case)
    start_error = compute_error(case, case.model)
    runs = {("lossjump", math.nan): run_switch(case)}
    for name in peers:
        run_peer, rates = PEERS[name]
        runs |= {(name, rate): run_peer(case, rate, steps) for rate in rates}
    best_error = min(run.errors[-1] for (name, _), run in runs.items() if name in PEERS)
    return pd.DataFrame(
        {
            "method": name,
            "rate": rate,
            "peak_ratio": max(run.errors) / start_error,
            "final_ratio": run.errors[-1] / start_error,
            "seconds": run.seconds[-1],
            "seconds_to_best_peer_error": run.find_seconds_to(best_error),
        }
        for (name, rate), run in runs.items()
    )


def main() -> None:
    """Benchmark the cases on the command line, and write the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--case-file", default=str(Path(__file__).with_name("switch_cases.py")))
    parser.add_argument("--cases", nargs="+")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--steps", type=int, default=1500, help="of each peer")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    builders, tables = runpy.run_path(options.case_file)["CASES"], {}
    for name in options.cases or builders:
        torch.manual_seed(options.seed)
        tables[name] = table = benchmark_case(Case(*builders[name]()), options.peers, options.steps)
        best_rows = table.sort_values("final_ratio").drop_duplicates("method")
        print(name, best_rows.to_string(index=False, float_format="%.3g"), sep="\n", flush=True)
        pd.concat(tables, names=["case"]).droplevel(1).to_csv(options.output)


if __name__ == "__main__":
    main()
