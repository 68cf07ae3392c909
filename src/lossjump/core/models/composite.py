"""The library's own network: an MLP plus plane waves, and Chebyshev series for some fields."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lossjump.core.models.embedding import Embedding
from lossjump.core.models.jets import Jets
from lossjump.core.models.mlp import MLP, JacobianFactors, MLPEvaluator
from lossjump.core.models.model import DerivativeEvaluator
from lossjump.core.models.waves import PlaneWaves
from lossjump.core.pde.formula import to_formula
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.structure import find_coefficient_fields
from lossjump.core.random_streams import derive_stream_seed
from lossjump.core.series import ChebyshevSeries
from lossjump.core.settings import NetworkSettings

# The degree of a Chebyshev series, by its number of axes.
_SERIES_DEGREES = {0: 0, 1: 28, 2: 14, 3: 8}
_FALLBACK_SERIES_DEGREE = 3


@dataclass(frozen=True)
class CompositeModel:
    """A `Model` whose weights are the MLP's, then the waves', then each series' coefficients.

    Attributes:
        mlp: The MLP, with one output for each field that has no series.
        wave_count: The number of plane waves that are added to the MLP's outputs.
        series: With scaled units, a series for each field that omits an axis or is an unknown
            coefficient. The unknown coefficients come last.
    """

    mlp: MLP
    wave_count: int = 0
    series: tuple[ChebyshevSeries, ...] = ()

    @classmethod
    def from_settings(cls, network: NetworkSettings, problem: PDE, seed: int) -> "CompositeModel":
        """Return the model that `network` specifies for `problem`, in the network's units.

        The Fourier features are drawn from a stream of the run's `seed`.
        """
        all_axes, coefficient_fields = (
            tuple(range(len(problem.axes))),
            find_coefficient_fields(problem),
        )
        field_axes = problem.field_axes or (all_axes,) * len(problem.fields)
        series = [
            ChebyshevSeries(field, axes, _SERIES_DEGREES.get(len(axes), _FALLBACK_SERIES_DEGREE))
            for field, axes in enumerate(field_axes)
            if network.units == "scaled" and (axes != all_axes or field in coefficient_fields)
        ]
        series.sort(key=lambda entry: entry.field in coefficient_fields)
        periodic = problem.periodic if network.units == "scaled" else ()
        embedding = Embedding(
            problem.axes, periodic, tuple(map(to_formula, problem.interface_level_sets))
        )
        if features := network.fourier_features:
            embedding = embedding.with_fourier_features(
                features.count, features.scale, derive_stream_seed(seed, "fourier features")
            )
        output_count = len(problem.fields) - len(series)
        mlp = MLP(embedding, (network.width,) * network.depth, output_count, network.activation)
        return cls(mlp, 0, tuple(series))

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "CompositeModel":
        """Return the model that `to_dict` serialized as `stored`."""
        mlp = MLP(**stored["mlp"] | {"embedding": Embedding(**stored["mlp"]["embedding"])})
        return cls(
            mlp, stored["wave_count"], tuple(ChebyshevSeries(**entry) for entry in stored["series"])
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the architecture as plain values, for a checkpoint."""
        return asdict(self)

    @property
    def waves(self) -> PlaneWaves:
        """The plane waves that are added to the MLP's outputs."""
        embedding = self.mlp.embedding
        return PlaneWaves(
            self.wave_count, len(embedding.axes), self.mlp.outputs, embedding.periodic
        )

    @property
    def is_plain_mlp(self) -> bool:
        """Whether the model has no waves and no series."""
        return not (self.wave_count or self.series)

    @property
    def component_sizes(self) -> list[int]:
        """The number of weights of the MLP, of the waves and of each series."""
        return [self.mlp.size, self.waves.size, *map(len, self.series)]

    @property
    def size(self) -> int:
        """The total number of weights."""
        return sum(self.component_sizes)

    @property
    def activation_count(self) -> int:
        """The number of activations that autograd stores for one point."""
        return self.mlp.embedding.size + sum(self.mlp.hidden) + sum(self.component_sizes[1:])

    @property
    def parameter_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of each layer's matrix and bias, then of the waves and of each series."""
        layers = [shape for matrix in self.mlp.shapes for shape in (matrix, matrix[:1])]
        return [*layers, *((size,) for size in self.component_sizes[1:])]

    @property
    def mlp_fields(self) -> list[int]:
        """The indices of the fields that the MLP and the waves represent."""
        series_fields = [series.field for series in self.series]
        return [
            field
            for field in range(self.mlp.outputs + len(series_fields))
            if field not in series_fields
        ]

    def initialize_weights(self, initialization: str, generator: torch.Generator) -> Tensor:
        """Return `MLP.initialize_weights(initialization, generator)`, padded with zeros."""
        weights = self.mlp.initialize_weights(initialization, generator)
        return torch.cat([weights, weights.new_zeros(self.size - len(weights))])

    def with_waves(
        self, parameters: Tensor, vectors: Sequence[Tensor]
    ) -> tuple["CompositeModel", Tensor]:
        """Return the model and its `parameters` with one more wave for each of `vectors`.

        The new waves have zero amplitude, so the function is unchanged.
        """
        end = self.mlp.size + self.waves.size
        added = self.waves.create_zero_amplitude_parameters(torch.stack(list(vectors)))
        enriched = replace(self, wave_count=self.wave_count + len(vectors))
        return enriched, torch.cat([parameters[:end], added, parameters[end:]])

    def get_wave_vectors(self, parameters: Tensor) -> Tensor:
        """Return the complex wave vectors in `parameters`, (waves, axes)."""
        return self.waves.get_wave_vectors(parameters[self.mlp.size :])

    def remove_mlp_output(self, parameters: Tensor) -> Tensor:
        """Return a copy of `parameters` in which the MLP's last layer is zero."""
        copied = parameters.clone()
        for tensor in self.mlp.split_layers(copied)[-1]:
            tensor.zero_()
        return copied

    def find_nonlinear_parameters(self, tensor_template: Tensor) -> Tensor:
        """Return a mask like `tensor_template`: 1 for a wave vector's entries, otherwise 0."""
        vectors = tensor_template.new_ones(self.wave_count, self.waves.axis_count) * (1 + 1j)
        mlp_size, _, *series_sizes = self.component_sizes
        wave_mask = self.waves.create_zero_amplitude_parameters(vectors).abs()
        return torch.cat(
            [
                tensor_template.new_zeros(mlp_size),
                wave_mask,
                tensor_template.new_zeros(sum(series_sizes)),
            ]
        )

    def linearize(self, parameters: Tensor) -> "CompositeModel":
        """Return the model expanded to first order in the MLP's weights about `parameters`."""
        return replace(
            self, mlp=replace(self.mlp, base=tuple(parameters[: self.mlp.size].tolist()))
        )

    def create_evaluator(
        self, jets: Jets, tensor_template: Tensor, compile: bool = False
    ) -> DerivativeEvaluator:
        """Return an evaluator of `jets`. The arguments are as in `Model.create_evaluator`.

        `tensor_template` gives the dtype and device, and `compile` selects compiled kernels.
        """
        mlp = self.mlp.create_evaluator(jets, tensor_template, compile)
        return CompositeEvaluator(self, jets, mlp) if self.wave_count or self.series else mlp


class CompositeEvaluator:
    """The `DerivativeEvaluator` of `model` for `jets`, given the evaluator `mlp` of its MLP.

    Its tape is a tuple of the MLP's tape, the waves' tape and each series' basis.
    """

    def __init__(self, model: CompositeModel, jets: Jets, mlp: MLPEvaluator) -> None:
        self._model, self._jets, self._mlp = model, jets, mlp
        self.mlp, self.hidden_width = model.mlp, mlp.hidden_width
        self._component_sizes, self._mlp_fields = model.component_sizes, model.mlp_fields
        self._waves = model.waves

    def forward(self, parameters: Tensor, points: Tensor) -> tuple[Tensor, Any]:
        """Return the outputs (fields, channels, n) at `points` (axes, n), and the tape.

        `parameters` is the model's flat vector.
        """
        weights = parameters[: sum(self._component_sizes)]
        _, wave_parameters, *coefficients = weights.split(self._component_sizes)
        outputs, mlp_tape = self._mlp.forward(parameters, points)
        wave_tape, bases = None, []
        if self._waves.count:
            wave_outputs, wave_tape = self._waves.forward(self._jets, wave_parameters, points)
            outputs = outputs + wave_outputs
        if self._model.series:
            fields = dict(zip(self._mlp_fields, outputs, strict=True))
            for series, field_coefficients in zip(self._model.series, coefficients, strict=True):
                bases.append(
                    torch.stack(series.evaluate_operators(points, self._jets.channels, torch))
                )
                fields[series.field] = field_coefficients @ bases[-1]
            outputs = torch.stack([fields[field] for field in sorted(fields)])
        return outputs, (mlp_tape, wave_tape, bases)

    def compute_gradient(self, parameters: Tensor, tape: Any, cotangent: Tensor) -> list[Tensor]:
        """Return the gradient of sum(`cotangent` * outputs) in segments, consuming `tape`.

        `tape` is what `forward` returned for `parameters`.
        """
        dense_rows = cotangent.new_empty(sum(self._component_sizes[1:]), cotangent.shape[2])
        self._compute_dense_rows(tape, cotangent, dense_rows)
        mlp_gradient = self._mlp.compute_gradient(
            parameters, tape[0], self._select_mlp_fields(cotangent)
        )
        return [*mlp_gradient, dense_rows.sum(1)]

    def compute_jacobian(
        self, parameters: Tensor, tape: Any, cotangent: Tensor, out: Tensor
    ) -> None:
        """Write each point's gradient of sum(`cotangent` * outputs) into `out`, (weights, n).

        `tape` is what `forward` returned for `parameters`.
        """
        mlp_size = self._component_sizes[0]
        self._mlp.compute_jacobian(
            parameters, tape[0], self._select_mlp_fields(cotangent), out[:mlp_size]
        )
        self._compute_dense_rows(tape, cotangent, out[mlp_size:])

    def compute_jacobian_factors(
        self, parameters: Tensor, tape: Any, cotangent: Tensor
    ) -> JacobianFactors:
        """Return the per-point gradients of sum(`cotangent` * outputs), with the MLP's factored.

        `tape` is what `forward` returned for `parameters`, and `cotangent` has the outputs' shape.
        """
        dense_rows = cotangent.new_empty(sum(self._component_sizes[1:]), cotangent.shape[2])
        self._compute_dense_rows(tape, cotangent, dense_rows)
        factors = self._mlp.compute_jacobian_factors(
            parameters, tape[0], self._select_mlp_fields(cotangent)
        )
        return factors._replace(dense_rows=dense_rows)

    def _select_mlp_fields(self, cotangent: Tensor) -> Tensor:
        """Return the rows of `cotangent` for the MLP's fields, of which there may be none."""
        # Indexing with a list would copy it from the host, which waits for a GPU.
        return torch.cat([cotangent[:0], *(cotangent[field, None] for field in self._mlp_fields)])

    def _compute_dense_rows(self, tape: Any, cotangent: Tensor, out: Tensor) -> None:
        """Write the Jacobian's rows for the waves and the series into `out`."""
        wave_rows, *series_rows = out.split(self._component_sizes[1:])
        if self._waves.count:
            self._waves.compute_jacobian(
                self._jets, tape[1], self._select_mlp_fields(cotangent), wave_rows
            )
        for series, basis, rows in zip(self._model.series, tape[2], series_rows, strict=True):
            rows.copy_((cotangent[series.field, :, None] * basis).sum(0))
