"""A model that consists of one network for each time window, each in its own units."""

import math
from dataclasses import asdict, dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lossjump.core.models.composite import CompositeModel
from lossjump.core.models.jets import Jets, rescale_jets
from lossjump.core.pde.units import AffineMap, Units


@dataclass(frozen=True)
class Piece:
    """A `network` whose time window is [-1, 1] in its own units. Time is the last axis.

    Attributes:
        network: The model, in its own units.
        axes: Maps its coordinates to those of the piece.
        fields: Maps its values to those of the piece.
    """

    network: CompositeModel
    axes: AffineMap
    fields: AffineMap

    @property
    def end_time(self) -> float:
        """The end of the window."""
        return self.axes.shift[-1] + self.axes.scale[-1]

    def convert_units(self, units: Units) -> "Piece":
        """Return this piece, which is in the user's units, in the network units of `units`."""

        def compose_maps(own: AffineMap, outer: AffineMap) -> AffineMap:
            shift, scale = outer.normalize(np.array(own.shift)), np.divide(own.scale, outer.scale)
            return AffineMap(tuple(shift.tolist()), tuple(scale.tolist()))

        axes, fields = compose_maps(self.axes, units.axes), compose_maps(self.fields, units.fields)
        return Piece(self.network, axes, fields)


class PieceEvaluator:
    """The `DerivativeEvaluator` of `piece` for `jets`, in the dtype of `tensor_template`.

    With `is_held`, the value at every time is that at the end of the window.
    """

    def __init__(
        self, piece: Piece, jets: Jets, tensor_template: Tensor, is_held: bool = False
    ) -> None:
        slopes, offsets = [1 / scale for scale in piece.axes.scale], [0.0] * len(piece.axes.scale)
        if is_held:
            slopes[-1], offsets[-1] = 0.0, 1.0
        network_jets, channel_factors = rescale_jets(jets, slopes)
        self._evaluator = piece.network.create_evaluator(network_jets, tensor_template)
        value_shifts = np.outer(piece.fields.shift, np.arange(len(jets.channels)) == 0)
        self._origin, self._slopes, self._offsets, self._value_shifts, self._factors = (
            torch.tensor(array, dtype=tensor_template.dtype, device=tensor_template.device)[
                ..., None
            ]
            for array in (
                piece.axes.shift,
                slopes,
                offsets,
                value_shifts,
                np.outer(piece.fields.scale, channel_factors),
            )
        )

    def forward(self, parameters: Tensor, points: Tensor) -> tuple[Tensor, Any]:
        """Return the outputs (fields, channels, n) at `points` (axes, n), and a tape.

        `parameters` is the flat vector of the piece's network.
        """
        network_points = self._offsets + self._slopes * (points - self._origin)
        outputs, tape = self._evaluator.forward(parameters, network_points)
        return self._value_shifts + self._factors * outputs, tape

    def compute_gradient(self, parameters: Tensor, tape: Any, cotangent: Tensor) -> list[Tensor]:
        """Return the gradient of sum(`cotangent` * outputs) in segments, consuming `tape`.

        `tape` is what `forward` returned for `parameters`.
        """
        return self._evaluator.compute_gradient(parameters, tape, self._factors * cotangent)

    def compute_jacobian(
        self, parameters: Tensor, tape: Any, cotangent: Tensor, out: Tensor
    ) -> None:
        """Write each point's gradient of sum(`cotangent` * outputs) into `out`, (weights, n).

        `tape` is what `forward` returned for `parameters`.
        """
        self._evaluator.compute_jacobian(parameters, tape, self._factors * cotangent, out)


@dataclass(frozen=True)
class PiecewiseModel:
    """A `Model` whose weights are those of each piece in turn.

    Attributes:
        pieces: One for each of the consecutive time windows.
        is_complete: Whether they cover the domain. If not, the last state is held after them.
    """

    pieces: tuple[Piece, ...]
    is_complete: bool

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "PiecewiseModel":
        """Return the model that `to_dict` serialized as `stored`."""
        pieces = tuple(
            Piece(
                CompositeModel.from_dict(piece["network"]),
                AffineMap(**piece["axes"]),
                AffineMap(**piece["fields"]),
            )
            for piece in stored["pieces"]
        )
        return cls(pieces, stored["is_complete"])

    def to_dict(self) -> dict[str, Any]:
        """Return the architecture as plain values, for a checkpoint."""
        return {"kind": "piecewise", **asdict(self)}

    @property
    def size(self) -> int:
        """The total number of weights."""
        return sum(piece.network.size for piece in self.pieces)

    @property
    def parameter_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of each network's tensors."""
        return [shape for piece in self.pieces for shape in piece.network.parameter_shapes]

    @property
    def activation_count(self) -> int:
        """The most activations that autograd stores for one point."""
        return max(piece.network.activation_count for piece in self.pieces)

    def create_evaluator(
        self, jets: Jets, tensor_template: Tensor, compile: bool = False
    ) -> "PiecewiseEvaluator":
        """Return an evaluator of `jets`, with the dtype and device of `tensor_template`.

        `compile` is ignored, as each piece would need its own kernels.
        """
        return PiecewiseEvaluator(self, jets, tensor_template)


class _PieceRecord(NamedTuple):
    """The `tape` of `evaluator` at the points with `indices`, and the slice of its `weights`."""

    evaluator: PieceEvaluator
    weights: slice
    indices: Tensor
    tape: Any


class PiecewiseEvaluator:
    """The `DerivativeEvaluator` of `model` for `jets`, in the dtype of `tensor_template`.

    Each point is evaluated by the network of its window alone.
    """

    def __init__(self, model: PiecewiseModel, jets: Jets, tensor_template: Tensor) -> None:
        self._model, self._jets, self._template = model, jets, tensor_template
        offsets = accumulate((piece.network.size for piece in model.pieces), initial=0)
        self._weight_slices = [slice(*pair) for pair in pairwise(offsets)]
        end_times = [piece.end_time for piece in model.pieces]
        self._breakpoints = end_times[:-1] if model.is_complete else end_times

    def forward(self, parameters: Tensor, points: Tensor) -> tuple[Tensor, list[_PieceRecord]]:
        """Return the outputs (fields, channels, n) at `points` (axes, n), and the tape.

        `parameters` is the model's flat vector.
        """
        pieces, times, records = self._model.pieces, points[-1].detach(), []
        field_count = len(pieces[0].fields.shift)
        outputs = points.new_zeros(field_count, len(self._jets.channels), points.shape[1])
        for interval, (start, end) in enumerate(
            pairwise([-math.inf, *self._breakpoints, math.inf])
        ):
            is_inside = ~((times <= start) | (times > end))  # a NaN time gives NaN values
            indices = _AnyOverBatch.apply(is_inside).nonzero()[:, 0]
            if not len(indices):
                continue
            index = min(interval, len(pieces) - 1)
            evaluator = PieceEvaluator(pieces[index], self._jets, self._template, interval > index)
            weights = self._weight_slices[index]
            values, tape = evaluator.forward(parameters[weights], points[:, indices])
            outputs = outputs.index_add(2, indices, values.where(is_inside[indices], 0.0))
            records.append(_PieceRecord(evaluator, weights, indices, tape))
        return outputs, records

    def compute_gradient(
        self, parameters: Tensor, tape: list[_PieceRecord], cotangent: Tensor
    ) -> list[Tensor]:
        """Return the gradient of sum(`cotangent` * outputs) as one segment, consuming `tape`.

        `tape` is what `forward` returned for `parameters`.
        """
        gradient = parameters.new_zeros(self._model.size)
        for evaluator, weights, indices, piece_tape in tape:
            gradient[weights] += torch.cat(
                evaluator.compute_gradient(parameters[weights], piece_tape, cotangent[..., indices])
            )
        return [gradient]

    def compute_jacobian(
        self, parameters: Tensor, tape: list[_PieceRecord], cotangent: Tensor, out: Tensor
    ) -> None:
        """Write each point's gradient of sum(`cotangent` * outputs) into `out`, (weights, n).

        `tape` is what `forward` returned for `parameters`.
        """
        out.zero_()
        for evaluator, weights, indices, piece_tape in tape:
            block = out.new_empty(weights.stop - weights.start, len(indices))
            evaluator.compute_jacobian(
                parameters[weights], piece_tape, cotangent[..., indices], block
            )
            out[weights, indices] = block


class _AnyOverBatch(torch.autograd.Function):
    """The union of a mask over all batches of a `torch.vmap`, which cannot index by a mask."""

    @staticmethod
    def forward(mask: Tensor) -> Tensor:
        return mask.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(_: Any, in_dims: tuple[int], mask: Tensor) -> tuple[Tensor, None]:
        return _AnyOverBatch.apply(mask.any(in_dims[0])), None
