"""The reasons for which a training run ends."""

from enum import StrEnum, auto


class TerminationReason(StrEnum):
    """Why a run ended. `lossjump.messages.describe_termination` words it for users.

    Attributes:
        MAX_EPOCHS: The stage ran all its epochs.
        CONVERGED: The PDE solver met its convergence criterion.
        STALLED: The PDE solver's loss stopped decreasing.
        RESOLUTION_LIMIT: A finer solution by splines would exceed their limits.
        DATA_FITTED: The data were fitted to the tolerance.
        VALIDATION_PLATEAU: The validation loss did not improve for `Stage.patience` epochs.
        LINE_SEARCH_FAILED: The line search of L-BFGS found no lower loss.
        NON_FINITE_LOSS: A least-squares solver encountered a loss that is not finite.
        DIVERGED: The training loop detected divergence.
    """

    MAX_EPOCHS = auto()
    CONVERGED = auto()
    STALLED = auto()
    RESOLUTION_LIMIT = auto()
    DATA_FITTED = auto()
    VALIDATION_PLATEAU = auto()
    LINE_SEARCH_FAILED = auto()
    NON_FINITE_LOSS = auto()
    DIVERGED = auto()
