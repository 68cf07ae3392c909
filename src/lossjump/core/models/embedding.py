"""The map from the scaled coordinates to the first layer's inputs."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lossjump.core.models.jets import Jets
from lossjump.core.models.waves import compute_multipliers
from lossjump.core.pde.formula import Formula, evaluate_formula


@dataclass(frozen=True)
class Embedding:
    """The first layer's inputs, in this order.

    1. Each coordinate x, or cos(pi x) if its axis is periodic over [-1, 1].
    2. sin(pi x) for each periodic axis.
    3. The sign of each level-set function. The network can then be discontinuous across an
       interface, and only the interface conditions couple its two sides.
    4. The Fourier features: cos(k . x) for each wave vector k, then each sin(k . x).

    Attributes:
        axes: The names of the axes.
        periodic: The indices of the periodic axes.
        levels: The level-set functions of the interfaces.
        wave_vectors: The Fourier features' wave vectors, each with one component per axis.
    """

    axes: tuple[str, ...]
    periodic: tuple[int, ...] = ()
    levels: tuple[Formula, ...] = ()
    wave_vectors: tuple[tuple[float, ...], ...] = ()

    @property
    def size(self) -> int:
        """The number of inputs."""
        return len(self.axes) + len(self.periodic) + len(self.levels) + 2 * len(self.wave_vectors)

    def with_fourier_features(self, count: int, scale: float, seed: int) -> "Embedding":
        """Return a copy with `count` wave vectors, drawn from `seed`.

        Their components are normal with the standard deviation `scale`. Along a periodic axis they
        are rounded to multiples of pi, so that every input has the period 2.
        """
        vectors = np.random.default_rng(seed).normal(0, scale, (count, len(self.axes)))
        for axis in self.periodic:
            vectors[:, axis] = math.pi * np.round(vectors[:, axis] / math.pi)
        return replace(self, wave_vectors=tuple(map(tuple, vectors.tolist())))


class EmbeddingEvaluator:
    """Computes the channels of `jets` for the inputs of `embedding`.

    `tensor_template` gives the dtype and device. A call copies nothing from the host, so a CUDA
    graph can record it.
    """

    def __init__(self, embedding: Embedding, jets: Jets, tensor_template: Tensor) -> None:
        self._embedding, self._jets = embedding, jets
        # A periodic axis is a wave too, with the vector pi along that axis.
        periodic_vectors = (math.pi * np.eye(len(embedding.axes)))[list(embedding.periodic)]
        self._vectors: Tensor | None = None
        if wave_vectors := [*periodic_vectors.tolist(), *embedding.wave_vectors]:
            vectors = torch.tensor(wave_vectors, dtype=torch.float64)
            # Each channel's operator multiplies exp(i k . x) by a constant.
            multipliers = compute_multipliers(jets, 1j * vectors)[..., None]
            self._vectors, self._real, self._imaginary = (
                table.contiguous().to(tensor_template)
                for table in (vectors, multipliers.real, multipliers.imag)
            )

    def __call__(self, points: Tensor) -> Tensor:
        """Return the inputs, (inputs, channels, n), at `points`, (axes, n)."""
        embedding, channels = self._embedding, self._jets.channels
        if len(channels) == 1 and embedding.size == len(embedding.axes):
            return points[:, None]
        periodic_count = len(embedding.periodic)
        first_level_row = len(points) + periodic_count
        inputs = points.new_zeros(
            first_level_row + len(embedding.levels), len(channels), points.shape[1]
        )
        inputs[: len(points), 0] = points
        for channel, operator in enumerate(channels):
            for multi_index, coefficient in operator:
                if len(multi_index) == 1:
                    inputs[multi_index[0], channel].fill_(coefficient)
        coordinates = dict(zip(embedding.axes, points, strict=True))
        for row, level_set in enumerate(embedding.levels, start=first_level_row):
            is_positive = evaluate_formula(level_set, coordinates, torch) > 0
            inputs[row, 0] = torch.where(is_positive, 1.0, -1.0)
        if self._vectors is None:
            return inputs
        phase = (self._vectors @ points)[:, None]
        cosine, sine = phase.cos(), phase.sin()
        cosine_channels = self._real * cosine - self._imaginary * sine
        sine_channels = self._real * sine + self._imaginary * cosine
        for index, axis in enumerate(embedding.periodic):
            inputs[axis] = cosine_channels[index]
            inputs[len(points) + index] = sine_channels[index]
        return torch.cat([inputs, cosine_channels[periodic_count:], sine_channels[periodic_count:]])
