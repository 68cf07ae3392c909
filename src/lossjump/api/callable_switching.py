"""`switch` for a `CallableProblem`: its loop, history and verdict."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd
from torch import nn

from lossjump.api.call import StepCallback
from lossjump.api.callable_problem import CallableProblem, bind_module_copy
from lossjump.api.result import Result
from lossjump.core.drivers.callables.selection import select_solver
from lossjump.core.residuals.module_problem import ModuleProblem
from lossjump.core.termination import TerminationReason
from lossjump.errors import LossjumpError
from lossjump.progress import TimeEstimator, track_epochs

# Reaching the truth takes a drift of `validation_mse`, so this multiple of it needs an explanation.
MAX_EXPECTED_DRIFT_RATIO = 10
MAX_LOSS_RATIO = 0.5  # a run that leaves more of its loss has not solved the equations


def switch_callable(
    module: nn.Module,
    problem: CallableProblem,
    seed: int,
    steps: int | None,
    progress: bool,
    callback: StepCallback | None,
) -> Result:
    """Return the result of `switch` for `module` and `problem`.

    `seed`, `steps`, `progress` and `callback` are as in `switch`, and already validated.
    """
    start_time = time.perf_counter()
    with bind_module_copy(problem, module, seed) as bound:
        rows = [_compute_row(bound, 0, start_time)]
        solver = select_solver(bound, steps)
        termination = None

        def iter_steps() -> Iterator[int]:
            nonlocal termination
            for step in range(1, solver.max_steps + 1):
                termination = solver.step(step - 1)
                if termination or step % solver.log_interval == 0 or step == solver.max_steps:
                    rows.append(_compute_row(bound, step, start_time))
                is_finite = math.isfinite(rows[-1]["model_loss"])
                if termination == TerminationReason.NON_FINITE_LOSS or not is_finite:
                    raise LossjumpError(
                        f"The loss is NaN or infinite at step {step}. Look for a root, logarithm "
                        "or division in `residual` that leaves its domain. Your model is unchanged."
                    )
                yield step
                if termination:
                    return

        tracked_steps: Iterable[int] = iter_steps()
        if progress:
            estimator = TimeEstimator(solver.max_steps, is_upper_bound=solver.may_stop_early)
            tracked_steps = track_epochs(
                tracked_steps,
                solver.name,
                estimator,
                lambda: f"model_loss {rows[-1]['model_loss']:.2e}",
            )
        for step in tracked_steps:
            if callback:
                callback(step, bound.module)
    bound.module.zero_grad()
    history = pd.DataFrame(rows)
    verdict = {"method": solver.name, "stalled": termination == TerminationReason.STALLED}
    verdict |= _summarize_history(history, bound.validation_mse)
    return Result(bound.module, history, verdict, [], None, "")


def _compute_row(problem: ModuleProblem, step: int, start_time: float) -> dict[str, float]:
    """Return the history's row for `problem` after `step` steps, with the loss at fixed points."""
    outputs, target = problem.compute_outputs(), problem.target
    return {
        "epoch": step,
        "error": math.nan if target is None else float((outputs - target).square().mean()),
        "drift": float((outputs - problem.initial_outputs).square().mean()),
        "model_loss": float(problem.compute_loss("monitor").detach()),
        "seconds": time.perf_counter() - start_time,
    }


def _summarize_history(history: pd.DataFrame, validation_mse: float) -> dict[str, Any]:
    """Return the verdict's ratios for `history`, and a warning if they contradict success."""
    errors, losses = history["error"].tolist(), history["model_loss"].tolist()
    has_target = not math.isnan(errors[0])
    loss_ratio = losses[-1] / losses[0] if losses[0] else 1.0
    drift_ratio = float(history["drift"].iloc[-1]) / validation_mse
    doubt = None
    if has_target and errors[-1] > errors[0]:
        doubt = "The error against `target` is larger than before the switch."
    elif not has_target and drift_ratio > MAX_EXPECTED_DRIFT_RATIO:
        doubt = (
            f"The outputs moved by {drift_ratio:.3g} times validation_mse. Either that is too "
            "small, or `residual` has another solution than the data: check it and its conditions."
        )
    elif loss_ratio > MAX_LOSS_RATIO:
        doubt = f"The physics loss is still {loss_ratio:.2g} times that at the switch."
    return {
        "converged": None,
        "loss_ratio": loss_ratio,
        "drift_ratio": drift_ratio,
        "peak_ratio": max(errors) / errors[0] if has_target else None,
        "final_ratio": errors[-1] / errors[0] if has_target else None,
        "doubt": doubt,
    }
