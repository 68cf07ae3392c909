"""Validates a run against its problem and its parent, before any job starts."""

from lossjump.core.config_validation import check_training_config
from lossjump.core.pde.problem import PDE
from lossjump.core.schema import format_value
from lossjump.core.settings import STATEFUL_OPTIMIZERS
from lossjump.errors import InputError
from lossjump.workflow.run import Run


def check_run(run: Run, problem: PDE, parent_problem: PDE | None, location: str) -> None:
    """Raise InputError unless `run` suits `problem` and can continue from its parent.

    `parent_problem` is the problem of the run's parent, if any. Messages start with `location`.
    """
    check_training_config(run, problem, location)

    def check_condition(condition: object, key: str, value: object, expected: str) -> None:
        if not condition:
            raise InputError(f"{location}: {key} = {format_value(value)}: {expected}")

    expected = "needs a branch that starts from a pretrained network"
    check_condition(run.parent or not run.stage.linearized, "linearized", True, expected)
    if run.parent and parent_problem:
        # Inputs, outputs and fitted constants are matched to the parent's by position.
        for part, parent_value, branch_value in (
            ("axes", parent_problem.axes, problem.axes),
            ("domain", (*parent_problem.low, *parent_problem.high), (*problem.low, *problem.high)),
            ("fields", parent_problem.fields, problem.fields),
            ("fitted constants", tuple(parent_problem.unknowns), tuple(problem.unknowns)),
        ):
            expected = (
                f"expected pretraining's {part}, {format_value(parent_value)}; "
                f"it has {format_value(branch_value)}"
            )
            check_condition(
                parent_value == branch_value, "problem", str(run.problem.path), expected
            )
        # A branch whose optimizer has no state may inherit `restart: false` from `switch`.
        stage = run.stage if run.stage.optimizer in STATEFUL_OPTIMIZERS else run.parent.stage
        can_continue = stage.can_continue_optimizer(run.parent.stage)
        expected = "needs a pretraining with the same one of adam, soap and muon, without patience"
        check_condition(can_continue or run.stage.restart, "restart", False, expected)
