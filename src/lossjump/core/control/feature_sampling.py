"""Gives a narrow feature that the random points miss its own collocation points."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import Tensor

from lossjump.core.control.actions import Action, ChangeObjective, ReportResidual, TruncateLosses
from lossjump.core.control.controller import NoState, StepInfo
from lossjump.core.control.error_estimate import ERROR_PER_RESIDUAL
from lossjump.core.residuals.unresolved_features import UnresolvedFeature


@dataclass(frozen=True)
class FeatureSamplingOptions:
    """Which features get points.

    Attributes:
        min_residual_ratio: The feature's residual must be this many times the sampled mean.
        min_error: The error that it causes must exceed this fraction of a field's spread.
    """

    min_residual_ratio: float = 10
    min_error: float = 1e-3


@dataclass
class FeatureSampling:
    """`find_feature` returns the feature with the largest error indicator at given parameters."""

    find_feature: Callable[[Tensor], UnresolvedFeature | None]
    options: FeatureSamplingOptions = field(default_factory=FeatureSamplingOptions)
    state: NoState = field(default_factory=NoState)

    def update(self, info: StepInfo) -> list[Action]:
        """Add the points of an unresolved feature to the objective, if `info` is of a review."""
        options = self.options
        feature = self.find_feature(info.parameters) if info.is_review_step else None
        if (
            not feature
            or feature.mean_absolute_residual
            < options.min_residual_ratio * info.error.mean_residual
        ):
            return []
        if not info.error.is_significant(
            ERROR_PER_RESIDUAL * feature.error_indicator, options.min_error
        ).any():
            return []
        batches = (*info.objective.feature_batches, (feature.term_index, feature.batch))
        settings = replace(info.objective, feature_batches=batches)
        return [
            ChangeObjective(settings),
            ReportResidual(feature.mean_absolute_residual),
            TruncateLosses(),
        ]
