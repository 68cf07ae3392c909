"""The part of the PDE objective that controllers change between steps."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class ObjectiveSettings:
    """What `PDEObjective` samples, and how strongly it regularizes.

    Attributes:
        sample_factor: The number of collocation points, as a multiple of the stage's.
        feature_batches: For each narrow feature, its term's index and its own points.
        proximal_radius_squared: R^2 for each field. It is empty until the first step sets it.
        data_weight_factor: The multiplier c of the data penalty.
        are_estimates_frozen: Whether steps leave the estimated parameters unchanged.
    """

    sample_factor: float = 1.0
    feature_batches: tuple[tuple[int, Tensor], ...] = ()
    proximal_radius_squared: tuple[float, ...] = ()
    data_weight_factor: float = 0.3
    are_estimates_frozen: bool = False
