"""The kinds of model that a checkpoint can hold."""

from typing import Any

from lossjump.core.models.composite import CompositeModel
from lossjump.core.models.model import Model
from lossjump.core.models.piecewise import PiecewiseModel
from lossjump.core.models.spline_model import SplineModel

type StoredModel = CompositeModel | PiecewiseModel | SplineModel

_MODEL_CLASSES: dict[str, type[StoredModel]] = {
    "network": CompositeModel,
    "piecewise": PiecewiseModel,
    "splines": SplineModel,
}


def load_model(architecture: dict[str, Any]) -> StoredModel:
    """Return the model that `serialize_model` stored as `architecture`."""
    return _MODEL_CLASSES[architecture.get("kind", "network")].from_dict(architecture)


def serialize_model(model: Model) -> dict[str, Any] | None:
    """Return the architecture of `model` as plain values, or None for a user's module."""
    if isinstance(model, CompositeModel | PiecewiseModel | SplineModel):
        return model.to_dict()
    return None
