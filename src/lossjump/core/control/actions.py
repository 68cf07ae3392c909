"""What a controller can ask of the solver. Only the solver changes the run."""

from dataclasses import dataclass

from torch import Tensor

from lossjump.core.control.error_estimate import ErrorEstimatorState
from lossjump.core.models.model import Model
from lossjump.core.residuals.objective_settings import ObjectiveSettings
from lossjump.core.termination import TerminationReason


@dataclass(frozen=True)
class ChangeObjective:
    """Sample and regularize by `settings` from the next step on."""

    settings: ObjectiveSettings


@dataclass(frozen=True)
class TruncateLosses:
    """Keep only the last `count` losses, as earlier ones are not comparable with those to come."""

    count: int = 0


@dataclass(frozen=True)
class SetParameters:
    """Continue from `parameters`. The change is neither momentum nor a measure of the error."""

    parameters: Tensor


@dataclass(frozen=True)
class AddWaves:
    """Enrich the model with waves that have these complex `vectors` and zero amplitude."""

    vectors: list[Tensor]


@dataclass(frozen=True)
class ReportResidual:
    """Use `mean_residual` in the error estimate until the next review."""

    mean_residual: float


@dataclass(frozen=True)
class FitStatus:
    """The result of the last iteration of parameter estimation. As an action, it reports one.

    Attributes:
        data_error: The standard error of the mean of all data, in the network's units. It is 0
            before the first iteration.
        step_length: The iteration's change of the estimates, in standard errors per parameter.
    """

    data_error: float = 0.0
    step_length: float = 0.0


@dataclass(frozen=True)
class Refinement:
    """The result of a linearized refinement. As an action, it replaces the run's model.

    Attributes:
        model: The linearized model.
        parameters: Its parameters.
        error_state: Their error estimate.
        loss_reduction: The factor by which the loss fell.
        error_ratio: The estimated error, as a multiple of the tolerance.
        predicted_error_ratio: The same, or its prediction for the last pass if aborted earlier.
    """

    model: Model
    parameters: Tensor
    error_state: ErrorEstimatorState
    loss_reduction: float
    error_ratio: float
    predicted_error_ratio: float


@dataclass(frozen=True)
class Terminate:
    """End the run after this step, for `reason`."""

    reason: TerminationReason


type Action = (
    ChangeObjective
    | TruncateLosses
    | SetParameters
    | AddWaves
    | ReportResidual
    | FitStatus
    | Refinement
    | Terminate
)
