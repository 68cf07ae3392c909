"""Sentences about a training run. No training code imports them, so they are in no run's key."""

from lossjump.core.drivers.loop import TrainingLoop
from lossjump.core.termination import TerminationReason

_TERMINATION_CLAUSES = {
    TerminationReason.MAX_EPOCHS: "it ran all its epochs",
    TerminationReason.CONVERGED: "it had converged",
    TerminationReason.STALLED: "its loss had stopped falling",
    TerminationReason.RESOLUTION_LIMIT: "a finer solution was over the solver's limits",
    TerminationReason.DATA_FITTED: "it fitted the data to the tolerance",
    TerminationReason.VALIDATION_PLATEAU: "the validation rows stopped improving",
    TerminationReason.LINE_SEARCH_FAILED: "the line search found no lower loss",
    TerminationReason.NON_FINITE_LOSS: (
        "its loss is not finite; look for a term that overflows or leaves its domain"
    ),
    TerminationReason.DIVERGED: "it had diverged by epoch {epoch:,}",
}


def describe_termination(training: TrainingLoop) -> str:
    """Return the clause that completes "The run stopped because", for the finished `training`."""
    assert training.termination
    return _TERMINATION_CLAUSES[training.termination].format(epoch=training.last_epoch)
