"""A trained network as an ordinary torch module."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lossjump.core.models.bands import Bands
from lossjump.core.models.chunking import evaluate_in_chunks
from lossjump.core.models.definitions import Definitions, restore_definitions
from lossjump.core.models.jets import VALUE_JETS
from lossjump.core.models.loading import load_model
from lossjump.core.models.outputs import OutputEvaluator
from lossjump.core.observations import DOMAIN_TOLERANCE
from lossjump.core.pde.formula import evaluate_formula
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.units import Units
from lossjump.core.time_axis import TimeAxis
from lossjump.errors import InputError

_MASK_CHUNK_SIZE = 100_000


class OutsideDomainError(InputError):
    """A model was evaluated where it was not trained. `cause` names the axis and its range."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return (
            f"{self.cause}. Select points with model.contains(points), or pass extrapolate=True "
            "to get values that no equation or data constrain."
        )


class TrainedNetwork(nn.Module):
    """Maps points (..., len(axes)) to values (..., len(fields)), both in the user's units.

    It computes in float64, which preserves a small variation on a large offset.

    Args:
        checkpoint: The contents of a checkpoint in the current format.

    Attributes:
        axes: The names of the input columns.
        fields: The names of the output columns.
        domain: Each axis's range, or None for a checkpoint of format 1.
        periodic: The names of the periodic axes.
        constants: The values of the fitted constants, by name.
        bands: What gives the outputs' standard errors, or None if nothing was fitted.
    """

    axes_shift: Tensor
    axes_scale: Tensor
    fields_shift: Tensor
    fields_scale: Tensor

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        super().__init__()
        self.axes: tuple[str, ...] = tuple(checkpoint["axes"])
        self._all_fields: tuple[str, ...] = tuple(checkpoint["fields"])
        self._definitions: dict[str, Any] | None = checkpoint.get("definitions")
        definition_names = self._definitions["formulas"] if self._definitions else ()
        self.fields = tuple(name for name in self._all_fields if name not in definition_names)
        self.domain: dict[str, tuple[float, float]] | None = checkpoint["domain"]
        self.periodic: tuple[str, ...] = tuple(checkpoint["periodic"])
        self.time_axis = TimeAxis(**stored) if (stored := checkpoint["time_axis"]) else None
        self.source_digests: tuple[str, ...] = tuple(checkpoint["source_digests"])
        self.findings: dict[str, Any] = checkpoint["findings"]
        self.bands = Bands(**self.findings["bands"]) if "bands" in self.findings else None
        self.architecture = load_model(checkpoint["architecture"])
        self.units = Units.from_dict(checkpoint["units"])
        self._excluded_regions = checkpoint["cuts"]
        parameters, size = checkpoint["weights"].detach().cpu().double(), self.architecture.size
        self.weights = nn.Parameter(parameters[:size].clone())
        for name in ("axes", "fields"):
            for part, values in vars(getattr(self.units, name)).items():
                self.register_buffer(f"{name}_{part}", parameters.new_tensor(values))
        constant_values = self.units.unknowns.denormalize(parameters[size:].numpy()).tolist()
        self.constants: dict[str, float] = dict(
            zip(checkpoint["unknowns"], constant_values, strict=True)
        )

    def forward(self, points: Any, extrapolate: bool = False) -> Tensor:
        """Return the fields at `points`. Periodic axes wrap.

        Raises:
            OutsideDomainError: A point is outside the domain or not finite, and `extrapolate` is
                False. A point in a cut is not an error: `contains` gives the mask.
        """
        values = self.evaluate_all_fields(points, extrapolate)
        if self.fields == self._all_fields:
            return values
        return values[..., [self._all_fields.index(name) for name in self.fields]]

    def evaluate_all_fields(self, points: Any, extrapolate: bool = False) -> Tensor:
        """Return the fields of the solved PDE, which include its observed definitions.

        `points` and `extrapolate` are as in `forward`.
        """
        points = self.convert_points(points)
        if not extrapolate:
            self.check_domain(points)
        rows = points.reshape(-1, len(self.axes))
        width = self.architecture.activation_count
        values = evaluate_in_chunks(self._evaluate_rows, self.weights, rows, width)
        return values.reshape(*points.shape[:-1], len(self._all_fields))

    def compute_outputs(self, points: np.ndarray) -> tuple[dict[str, np.ndarray], ...]:
        """Return the fields and definitions at `points`, (n, axes), and their standard errors.

        Both map a name to a column. The second is empty if nothing was fitted.
        """
        weights = self.weights.detach().cpu().double()
        constants = self.units.unknowns.normalize(np.array(list(self.constants.values())))
        outputs = OutputEvaluator(
            PDE(self.axes, (), (), self._all_fields, self.constants),
            restore_definitions(self._definitions) if self._definitions else Definitions(),
            self.architecture,
            self.units,
            torch.cat([weights, weights.new_tensor(constants)]),
        )
        points = self._wrap_periodic_axes(weights.new_tensor(points)).numpy()
        values = dict(zip(outputs.names, outputs.evaluate(points).T, strict=True))
        if self.bands is None:
            return values, {}
        errors = self.bands.compute_standard_errors(outputs, points)
        return values, dict(zip(outputs.names, errors.T, strict=True))

    def contains(self, points: Any) -> np.ndarray:
        """Return whether each of `points` is finite, in the domain and outside every cut.

        The domain's bounds have the tolerance that data have, DOMAIN_TOLERANCE.
        """
        points = self.convert_points(points).detach()
        masks = []
        for chunk in points.reshape(-1, len(self.axes)).split(_MASK_CHUNK_SIZE):
            columns = self._wrap_periodic_axes(chunk).cpu().numpy().T
            coordinates = dict(zip(self.axes, columns, strict=True))
            mask = np.all([self._is_in_range(*item) for item in coordinates.items()], axis=0)
            with np.errstate(all="ignore"):
                for level_set in self._excluded_regions:
                    mask &= evaluate_formula(level_set, coordinates) <= 0
            masks.append(mask)
        return np.concatenate(masks).reshape(points.shape[:-1])

    def check_domain(self, points: Any) -> None:
        """Raise OutsideDomainError if any of `points` is outside the domain or not finite."""
        rows = self.convert_points(points).detach().reshape(-1, len(self.axes))
        if not len(rows):
            return
        extrema = _Extrema.apply(rows).cpu().tolist()
        for axis, (low, high) in zip(self.axes, extrema, strict=True):
            if not np.isfinite([low, high]).all():
                raise OutsideDomainError(f"{axis} has a value that is not finite")
            if self.domain and not self._is_in_range(axis, np.array([low, high])).all():
                start, end = self.domain[axis]
                raise OutsideDomainError(
                    f"{axis} runs from {low:.12g} to {high:.12g}, outside the domain "
                    f"[{start:.12g}, {end:.12g}]"
                )

    def convert_points(self, points: Any) -> Tensor:
        """Return the array `points` as a tensor (..., axes) of the model's dtype and device."""
        points = self.convert_array(points)
        if points.shape[-1:] != (len(self.axes),):
            raise InputError(
                f"expected points of shape (..., {len(self.axes)}), with the columns "
                f"{', '.join(self.axes)}; got {tuple(points.shape)}"
            )
        return points

    def convert_array(self, array: Any) -> Tensor:
        """Return the numbers `array` as a tensor of the model's dtype and device."""
        if isinstance(array, np.ndarray):
            if array.dtype.kind in "Mm":
                raise InputError('expected numbers; give dates and durations as {"t": times}')
            array = np.require(array, float, ["C", "W"])
            if min(array.strides, default=0) < 0:  # numpy calls a reversed single row contiguous
                array = array.copy()
        return torch.as_tensor(array, dtype=self.weights.dtype, device=self.weights.device)

    def _is_in_range(self, axis: str, values: np.ndarray) -> np.ndarray:
        if not self.domain or axis in self.periodic:
            return np.asarray(np.isfinite(values))
        low, high = self.domain[axis]
        tolerance = DOMAIN_TOLERANCE * (high - low)
        return (low - tolerance <= values) & (values <= high + tolerance)

    def _wrap_periodic_axes(self, rows: Tensor) -> Tensor:
        """Return `rows` with each periodic coordinate outside the domain moved into it."""
        if not (self.periodic and self.domain):
            return rows
        columns = dict(zip(self.axes, rows.unbind(1), strict=True))
        for axis in self.periodic:
            (low, high), column = self.domain[axis], columns[axis]
            wrapped = low + (column - low) % (high - low)
            columns[axis] = torch.where((column < low) | (column > high), wrapped, column)
        return torch.stack(list(columns.values()), dim=1)

    def _evaluate_rows(self, weights: Tensor, rows: Tensor) -> Tensor:
        scaled = (self._wrap_periodic_axes(rows) - self.axes_shift) / self.axes_scale
        evaluator = self.architecture.create_evaluator(VALUE_JETS, weights)
        outputs = evaluator.forward(weights, scaled.T)[0]
        return self.fields_shift + self.fields_scale * outputs[:, 0].T


class _Extrema(torch.autograd.Function):
    """Each column's minimum and maximum, (columns, 2), over all batches of a `torch.vmap` too."""

    @staticmethod
    def forward(rows: Tensor) -> Tensor:
        return torch.stack([rows.amin(0), rows.amax(0)], dim=1)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(_: Any, in_dims: tuple[int], rows: Tensor) -> tuple[Tensor, None]:
        return _Extrema.apply(rows.movedim(in_dims[0], 0).flatten(0, 1)), None
