"""Takes more collocation points when the loss falls slowly."""

from dataclasses import dataclass, field, replace

from lossjump.core.control.actions import Action, ChangeObjective, TruncateLosses
from lossjump.core.control.controller import NoState, StepInfo
from lossjump.core.control.error_estimate import REVIEW_INTERVAL
from lossjump.core.control.loss_history import compute_loss_reduction
from lossjump.core.linalg.linearization import MAX_STEP_BYTES


@dataclass(frozen=True)
class SampleGrowthOptions:
    """When the number of points grows, and by how much.

    Attributes:
        factor: The multiplier of the number of points.
        min_reduction: It grows if the loss fell by less than this over `step_count` steps.
        step_count: The length of that comparison.
        kept_loss_count: The losses that still count after a growth.
        residual_noise_ratio: Where only the data determine the solution, it stops growing once the
            mean residual is under this fraction of the data's standard error.
        max_step_bytes: It does not grow if a step would then need more memory.
    """

    factor: float = 1.42
    min_reduction: float = 3.0
    step_count: int = 2 * REVIEW_INTERVAL
    kept_loss_count: int = REVIEW_INTERVAL
    residual_noise_ratio: float = 0.3
    max_step_bytes: float = MAX_STEP_BYTES


@dataclass
class SampleGrowth:
    """Grows `sample_factor` up to `max_sample_factor`.

    `is_underdetermined` says whether the conditions are too few to determine the solution.
    """

    max_sample_factor: float
    is_underdetermined: bool
    options: SampleGrowthOptions = field(default_factory=SampleGrowthOptions)
    state: NoState = field(default_factory=NoState)

    def can_grow(self, info: StepInfo) -> bool:
        """Return whether more points are allowed, affordable and useful, given `info`."""
        options = self.options
        noise_level = options.residual_noise_ratio * info.fit.data_error
        if self.is_underdetermined and info.error.mean_residual < noise_level:
            return False
        byte_count = info.step.problem.linearization.estimate_bytes(options.factor)
        is_allowed = info.objective.sample_factor < self.max_sample_factor
        return is_allowed and byte_count <= options.max_step_bytes

    def update(self, info: StepInfo) -> list[Action]:
        """Take more points if `info` is of a review, and its losses fell too slowly."""
        options = self.options
        if not (info.is_review_step and self.can_grow(info)):
            return []
        if compute_loss_reduction(info.losses, options.step_count) >= options.min_reduction:
            return []
        factor = min(self.max_sample_factor, options.factor * info.objective.sample_factor)
        settings = replace(info.objective, sample_factor=factor)
        return [ChangeObjective(settings), TruncateLosses(options.kept_loss_count)]
