"""A solution of the spline solver as a model that torch evaluates and differentiates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossjump.core.models.jets import Jets
from lossjump.core.pde.units import Units
from lossjump.core.splines.basis import SplineAxis, evaluate_bsplines, evaluate_legendre
from lossjump.core.splines.window import Window


@dataclass(frozen=True)
class SplineModel:
    """A `Model` whose weights are the `Window.coefficients` of each time window in turn.

    It can be evaluated, but not trained by lossjump's optimizers.

    Attributes:
        breakpoints: For each window, those of each space axis.
        times: The start of each window, then the end of the last. Empty for a steady problem.
            After that end, the fields keep their last values.
        degrees: The degree of the B-splines along each space axis.
        periodic: Whether each space axis is periodic.
        time_degree: The degree of the polynomials in time.
        field_count: The number of fields.
    """

    breakpoints: tuple[tuple[tuple[float, ...], ...], ...]
    times: tuple[float, ...]
    degrees: tuple[int, ...]
    periodic: tuple[bool, ...]
    time_degree: int
    field_count: int

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "SplineModel":
        """Return the model that `to_dict` serialized as `stored`."""
        return cls(**{name: value for name, value in stored.items() if name != "kind"})

    def to_dict(self) -> dict[str, Any]:
        """Return the architecture as plain values, for a checkpoint."""
        return {"kind": "splines", **{name: getattr(self, name) for name in self.__match_args__}}

    @cached_property
    def meshes(self) -> list[list[SplineAxis]]:
        """The axes of each window."""
        return [
            [*map(SplineAxis, map(np.array, window), self.degrees, self.periodic)]
            for window in self.breakpoints
        ]

    @cached_property
    def parameter_shapes(self) -> list[tuple[int, ...]]:
        """The shape of each window's coefficients."""
        block = self.field_count, self.time_degree + 1
        return [(math.prod(axis.size for axis in mesh), *block) for mesh in self.meshes]

    @cached_property
    def size(self) -> int:
        """The total number of weights."""
        return sum(map(math.prod, self.parameter_shapes))

    @property
    def activation_count(self) -> int:
        """About the number of values that autograd stores for one point."""
        local_count = math.prod(degree + 1 for degree in self.degrees)
        recursion_count = 4 * sum(degree**2 for degree in self.degrees)
        return (local_count + 4) * self.field_count * (self.time_degree + 1) + recursion_count

    def create_evaluator(
        self, jets: Jets, tensor_template: Tensor, compile: bool = False
    ) -> "SplineEvaluator":
        """Return an evaluator of `jets`, with the dtype and device of `tensor_template`.

        `compile` is ignored.
        """
        return SplineEvaluator(self, jets, tensor_template)

    @cached_property
    def lookup_tables(self) -> list[tuple[np.ndarray, ...]]:
        """For each space axis, its windows' knots as one array, and how to search that.

        The four entries are the knots; a key for each, which is its value plus its window's shift;
        and for each window, the index of its first knot and its number of elements.
        """
        tables = list[tuple[np.ndarray, ...]]()
        for axes in zip(*self.meshes, strict=True):
            shifts = _get_window_shift(axes[0]) * np.arange(len(axes))
            keys = [axis.knots + shift for axis, shift in zip(axes, shifts, strict=True)]
            offsets = np.cumulative_sum(
                [len(each) for each in keys[:-1]], dtype=int, include_initial=True
            )
            counts = np.array([len(axis.widths) for axis in axes])
            knots = np.concatenate([axis.knots for axis in axes])
            tables.append((knots, np.concatenate(keys), offsets, counts))
        return tables


def _get_window_shift(axis: SplineAxis) -> float:
    """Return a distance that exceeds the range of the knots of `axis`, wrapped ones included."""
    return 4 * axis.length


def convert_solution(windows: Sequence[Window], units: Units) -> tuple[SplineModel, Tensor]:
    """Return the model of `windows`, which are in the user's units, and its weights, in `units`."""
    mesh, (_, field_count, term_count) = windows[0].mesh, windows[0].coefficients.shape

    def normalize_axis(coordinates: Any, axis: int) -> tuple[float, ...]:
        return tuple(((coordinates - units.axes.shift[axis]) / units.axes.scale[axis]).tolist())

    times = np.array([windows[0].start, *(window.end for window in windows)])
    model = SplineModel(
        tuple(
            tuple(normalize_axis(axis.breakpoints, index) for index, axis in enumerate(window.mesh))
            for window in windows
        ),
        normalize_axis(times, -1) if len(mesh) < len(units.axes.shift) else (),
        tuple(axis.degree for axis in mesh),
        tuple(axis.is_periodic for axis in mesh),
        term_count - 1,
        field_count,
    )
    coefficients = np.concatenate([window.coefficients for window in windows])
    coefficients[..., 0] -= units.fields.shift  # B-splines sum to 1
    coefficients /= np.array(units.fields.scale)[:, None]
    return model, torch.from_numpy(coefficients.ravel())


class SplineEvaluator:
    """Computes the channels of `jets` for `model`, on the device of `tensor_template`."""

    def __init__(self, model: SplineModel, jets: Jets, tensor_template: Tensor) -> None:
        self._model, self._jets, self._device = model, jets, tensor_template.device
        sizes = [shape[0] for shape in model.parameter_shapes]
        self._first_rows = self._upload(np.cumulative_sum(sizes, include_initial=True))
        self._times = self._upload(np.array(model.times))

    def forward(self, parameters: Tensor, points: Tensor) -> tuple[Tensor, None]:
        """Return the outputs (fields, channels, n) at `points` (axes, n), and no tape.

        `parameters` is the model's flat vector.
        """
        model, space_count = self._model, len(self._model.degrees)
        windows = torch.searchsorted(
            self._times[1:-1], points[-1].detach().to(torch.float64, copy=True), right=True
        )
        rows, axis_knots = torch.zeros_like(windows)[None], []
        for axis in range(space_count):
            knots, indices, sizes = self._locate_points(axis, points[axis], windows)
            rows = (rows[:, None] * sizes + indices).flatten(0, 1)
            axis_knots.append(knots.to(points.dtype))
        coefficients = parameters[: model.size].reshape(
            -1, model.field_count, model.time_degree + 1
        )
        local = coefficients[rows + self._first_rows[windows]]

        def evaluate_derivative(multi_index: tuple[int, ...]) -> Tensor:
            basis = torch.ones_like(points[:1])
            for axis, knots in enumerate(axis_knots):
                factor = evaluate_bsplines(knots, points[axis], multi_index.count(axis), torch)
                basis = (basis[:, None] * factor).flatten(0, 1)
            polynomials = self._tabulate_time(points[-1], windows, multi_index.count(space_count))
            series = (local * basis[..., None, None]).sum(0)
            return (series * polynomials.T[:, None]).sum(2).T

        channels = [
            torch.stack([factor * evaluate_derivative(index) for index, factor in operator]).sum(0)
            for operator in self._jets.channels
        ]
        return torch.stack(channels, dim=1), None

    def compute_gradient(self, parameters: Tensor, tape: Any, cotangent: Tensor) -> list[Tensor]:
        """Raise TypeError for any `parameters`, `tape` and `cotangent`."""
        raise TypeError("only the spline solver changes a SplineModel's weights")

    def compute_jacobian(
        self, parameters: Tensor, tape: Any, cotangent: Tensor, out: Tensor
    ) -> None:
        """Raise TypeError for any `parameters`, `tape`, `cotangent` and `out`."""
        raise TypeError("only the spline solver changes a SplineModel's weights")

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self._device)

    def _locate_points(self, axis: int, coordinates: Tensor, windows: Tensor) -> tuple[Tensor, ...]:
        """Return each point's knots, (2 degree, n), B-splines, (degree + 1, n), and axis size."""
        model, degree = self._model, self._model.degrees[axis]
        knots, keys, offsets, counts = map(self._upload, model.lookup_tables[axis])
        offsets, counts = offsets[windows], counts[windows]
        queries = (
            coordinates.detach().double()
            + _get_window_shift(model.meshes[0][axis]) * windows.double()
        )
        elements = torch.searchsorted(keys, queries, right=True) - degree - offsets
        elements = torch.minimum(elements.clamp(min=0), counts - 1)
        steps = torch.arange(2 * degree, device=self._device)[:, None]
        sizes = counts + (0 if model.periodic[axis] else degree)
        return knots[offsets + elements + steps], (elements + steps[: degree + 1]) % sizes, sizes

    def _tabulate_time(self, times: Tensor, windows: Tensor, order: int) -> Tensor:
        """Return time derivative `order` of the polynomials at `times`, (degree + 1, n)."""
        if not self._model.times:
            return torch.ones_like(times)[None]
        starts, ends = (self._times[index].to(times.dtype) for index in (windows, windows + 1))
        # In the network's units, rounding can leave a very short first window no length.
        slopes = 2 / (ends - starts).clamp(min=torch.finfo(times.dtype).eps)
        is_held = times > ends + 4 * torch.finfo(times.dtype).eps
        positions = ((times - starts) * slopes - 1).where(~is_held, 1.0)
        polynomials: Tensor = evaluate_legendre(positions, self._model.time_degree, order, torch)
        return polynomials * slopes.where(~is_held, 0.0) ** order
