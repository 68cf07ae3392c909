"""The Python interface, which runs the pipeline's training loop and defaults without Snakemake."""

from lossjump.analysis.report import JumpReport
from lossjump.api.callable_problem import CallableProblem
from lossjump.api.measuring import measure_jump
from lossjump.api.problem import Problem
from lossjump.api.result import Result
from lossjump.api.solving import solve
from lossjump.api.switching import switch
from lossjump.core.optimizers.guarded import GuardedOptimizer

__all__ = [
    "CallableProblem",
    "GuardedOptimizer",
    "JumpReport",
    "Problem",
    "Result",
    "measure_jump",
    "solve",
    "switch",
]
