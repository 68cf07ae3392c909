"""Solve problems with the default solver, and then without each of its rules in turn.

A rule is removed only on the problems where it acts. Each run is limited to `--steps` steps.
All runs use networks alone, with no splines.
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd

import lossjump
from lossjump.core.control.actions import Action
from lossjump.core.control.controller import Controller, StepInfo
from lossjump.core.drivers.pde_solver import PDEResidualSolver
from lossjump.core.schema import merge_mappings
from lossjump.io.yamlfile import read_yaml


@dataclass(frozen=True)
class Ablation:
    """One rule's removal.

    Attributes:
        controller: The class name of the rule's controller, if it has one.
        without: The stage's `without` list, for a rule that users can turn off.
        options: Changes to that controller's options. With neither, the controller is removed.
    """

    controller: str | None = None
    without: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)


ABLATIONS = {
    "momentum": Ablation(without=("momentum",)),
    "geodesic acceleration": Ablation(without=("geodesic",)),
    "adaptive points": Ablation(without=("adaptive points",)),
    "proximal term": Ablation("RegularizationSchedule", without=("guard",)),
    "data term": Ablation("RegularizationSchedule", without=("data",)),
    "both penalties": Ablation("RegularizationSchedule", without=("guard", "data")),
    "relaxation": Ablation("RegularizationSchedule"),
    "relaxation on a stall": Ablation("RegularizationSchedule", options={"stalled_reduction": 0}),
    "relaxation of the data": Ablation("RegularizationSchedule", options={"data_reduction": 0}),
    "time windows": Ablation("NetworkTrial", without=("horizon",)),
    "feature points": Ablation("FeatureSampling"),
    "sample growth": Ablation("SampleGrowth", options={"min_reduction": 0}),
    "new waves": Ablation("BasisEnrichment"),
    "refinement": Ablation("RefinementSchedule", without=("polish",)),
    "long joint phase": Ablation("EstimationSchedule", options={"max_joint_steps": 0}),
    "restart": Ablation("EstimationSchedule", options={"restart_misfit_ratio": math.inf}),
}


def apply_ablation(solver: PDEResidualSolver, ablation: Ablation) -> None:
    """Remove the controller of `ablation` from `solver`, or change its options."""
    for controller in list(solver.controllers):
        if type(controller).__name__ != ablation.controller or ablation.without:
            continue
        if ablation.options:
            controller.options = replace(controller.options, **ablation.options)
        else:
            solver.controllers.remove(controller)
            solver.enrichment.state.failed_search_count += controller is solver.enrichment


def record_active_rules(controller: Controller, active: set[str]) -> None:
    """Make `controller` add to `active` each of its rules that affects one of its actions."""
    update, name = controller.update, type(controller).__name__
    ablations = {rule: each for rule, each in ABLATIONS.items() if each.controller == name}
    active.update(rule for rule, each in ablations.items() if each.without)

    def run_update(info: StepInfo) -> Sequence[Action]:
        alternatives = {}
        for rule, ablation in ablations.items():
            alternatives[rule] = []
            if ablation.options:
                options = replace(controller.options, **ablation.options)
                copied = replace(controller, options=options, state=replace(controller.state))
                alternatives[rule] = copied.update(info)
        actions = update(info)
        active.update(rule for rule, other in alternatives.items() if repr(other) != repr(actions))
        return actions

    controller.update = run_update


def run_ablation(
    create_problem: Callable[..., lossjump.Problem], ablation: Ablation, steps: int, seed: int
) -> tuple[dict[str, Any], set[str]]:
    """Return the measurements of one run, and the rules that acted if none was removed."""
    active, initialize_default = set[str](), PDEResidualSolver.__init__

    def initialize_solver(solver: PDEResidualSolver, *args: Any, **kwargs: Any) -> None:
        initialize_default(solver, *args, **kwargs)
        apply_ablation(solver, ablation)
        for controller in solver.controllers if ablation == Ablation() else ():
            record_active_rules(controller, active)

    problem = create_problem(branches={"guarded": {"without": ["splines", *ablation.without]}})
    start = time.process_time()
    # Other solvers contain this one, and each time window has its own.
    with patch.object(PDEResidualSolver, "__init__", initialize_solver):
        result = lossjump.solve(problem, steps=steps, seed=seed, progress=False)
    verdict, fields = result.verdict, result.verdict["fields"].values()
    measurements = {
        "error": max((each["relative_l2"] or 0 for each in fields), default=0) or None,
        "estimated_error": max(each["estimated_error"] or 0 for each in fields),
        "peak_ratio": verdict["peak_ratio"],
        "converged": verdict["converged"],
        "steps": len(result.history) - 1,
        "windows": verdict.get("window_count"),
        "cpu_seconds": round(time.process_time() - start, 1),
        "constants": " ".join(
            f"{c['value'] or math.nan:.5g}" for c in verdict["constants"].values()
        ),
    }
    return measurements, active


def iter_problems(names: list[str]) -> Iterator[tuple[str, Callable[..., lossjump.Problem]]]:
    """Yield a factory for each of `names`: a problem file, or an entry of ablation.yaml."""
    entries = read_yaml(Path(__file__).with_suffix(".yaml"))
    for name in names or entries:
        if name in entries:
            yield (
                name,
                lambda name=name, **keys: lossjump.Problem(**merge_mappings(entries[name], keys)),
            )
        else:
            yield Path(name).stem, lambda name=name, **keys: lossjump.Problem.load(name, **keys)


def main() -> None:
    """Write one row for each problem and rule, after each run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("problems", nargs="*", help="default: all of ablation.yaml")
    parser.add_argument("--rules", nargs="+", choices=ABLATIONS, default=list(ABLATIONS))
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    arguments, rows = parser.parse_args(), []
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    for name, create_problem in iter_problems(arguments.problems):
        active: set[str] = set()
        for rule in ["nothing", *arguments.rules]:
            ablation = ABLATIONS.get(rule, Ablation())
            if ablation.controller and rule not in active:
                continue
            measurements, acted = run_ablation(
                create_problem, ablation, arguments.steps, arguments.seed
            )
            active = acted if rule == "nothing" else active
            rows.append({"problem": name, "without": rule, **measurements})
            print(*rows[-1].values(), sep=" | ", flush=True)
            pd.DataFrame(rows).to_csv(arguments.output, index=False)


if __name__ == "__main__":
    main()
