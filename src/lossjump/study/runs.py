"""The runs to train for a user's problem problem_file."""

from pathlib import Path

from lossjump.core.defaults import SolverDefaults, require_data
from lossjump.core.schema import merge_mappings
from lossjump.workflow.plan import Plan
from lossjump.workflow.run import Run
from lossjump.workflow.store.results import PRETRAIN


def create_study_runs(plan: Plan, path: Path) -> dict[str, Run]:
    """Return the runs for the problem in `path` under the config of `plan`, by name, at seed 0.

    Without data there is a single run, `guarded`, which starts from an untrained network.
    """
    problem_file, problem, overrides = plan.load_problem(path)
    policy = SolverDefaults.from_overrides(merge_mappings(plan.config.study, overrides), str(path))
    has_data = bool(problem_file.spec.has_data or (problem.has_solution and policy.samples.rows))
    samples = policy.samples if has_data else policy.samples.model_copy(update={"rows": 0})
    training_config = policy.build_pretraining_config(0, plan.config.precision)
    pretraining = Run(
        problem=problem_file,
        samples=None if problem_file.spec.has_data else samples,
        **dict(training_config),
    )
    runs = {}
    if has_data:
        pretraining = runs[PRETRAIN] = plan.validate_run(pretraining, f"{path}: pretrain")
    else:
        require_data(problem, str(path))
    for name, stage_overrides in policy.get_branch_overrides(has_data).items():
        stage_overrides = stage_overrides if has_data else stage_overrides | {"scratch": True}
        runs[name] = plan.create_branch(
            pretraining, policy.switch, stage_overrides, str(path), ("branches", name)
        )
    return runs
