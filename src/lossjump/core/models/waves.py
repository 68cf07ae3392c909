"""Damped plane waves, Re(a exp(w . x)), with complex amplitudes a and complex wave vectors w.

An MLP needs many neurons for each period of an oscillation, whereas a wave needs one w. A linear
differential operator multiplies a wave by its symbol at w. Each wave is divided by prod cosh(Re w),
which keeps it of order 1 on [-1, 1]. Re w is stored as its asinh, so that the optimizer reaches a
steep boundary layer in a few steps.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lossjump.core.models.jets import Jets

# Products of much smaller envelopes would be subnormal, which is a hundred times slower.
MAX_LOG_ENVELOPE = 100


def evaluate_wave_basis(vectors: Tensor, points: Tensor) -> Tensor:
    """Return the normalized waves' real and imaginary parts, (waves, 2, n).

    `vectors` is complex, (waves, axes), and `points` is (axes, n).
    """
    growth_rate = vectors.real
    log_normalizer = (torch.logaddexp(growth_rate, -growth_rate) - math.log(2)).sum(1, keepdim=True)
    envelope = (
        (growth_rate @ points - log_normalizer).clamp(-MAX_LOG_ENVELOPE, MAX_LOG_ENVELOPE).exp()
    )
    phase = vectors.imag @ points
    return torch.stack([envelope * phase.cos(), envelope * phase.sin()], dim=1)


def compute_multipliers(jets: Jets, vectors: Tensor, derivative_axis: int | None = None) -> Tensor:
    """Return the symbol of each channel of `jets` at the wave `vectors`, (waves, channels).

    With `derivative_axis`, return the symbol's derivative with respect to that component of w.
    """
    columns = []
    for operator in jets.channels:
        total = torch.zeros_like(vectors[:, 0])
        for multi_index, coefficient in operator:
            axes = list(multi_index)
            if derivative_axis is not None:
                if derivative_axis not in axes:
                    continue
                coefficient *= axes.count(derivative_axis)
                axes.remove(derivative_axis)
            total = total + coefficient * math.prod(vectors[:, axis] for axis in axes)
        columns.append(total)
    return torch.stack(columns, dim=1)


def contract_cotangent(channel_factors: Tensor, cotangent: Tensor, basis: Tensor) -> Tensor:
    """Return sum_k channel_factors[w, k] cotangent[..., k, n] wave[w, n], (waves, ..., 2, n).

    `basis` is the waves from `evaluate_wave_basis`. The result's dimension of size 2 is the real
    part, then the negated imaginary part.
    """
    real, imaginary = (
        torch.tensordot(f, cotangent, ([1], [-2]))
        for f in (channel_factors.real, channel_factors.imag)
    )
    cosine, sine = basis.view(len(basis), *[1] * (cotangent.dim() - 2), 2, -1).unbind(-2)
    return torch.stack([real * cosine - imaginary * sine, -real * sine - imaginary * cosine], -2)


class WaveTape(NamedTuple):
    """The values of `PlaneWaves.forward` that the Jacobian needs."""

    points: Tensor
    basis: Tensor
    vectors: Tensor
    amplitudes: Tensor


@dataclass(frozen=True)
class PlaneWaves:
    """A sum of damped plane waves.

    A wave's weights are (asinh Re w, Im w) for each axis, then (Re a, Im a) for each output.

    Attributes:
        count: The number of waves.
        axis_count: The number of components of a wave vector.
        output_count: The number of amplitudes of a wave.
        periodic: The axes along which w stays at its initial multiple of i pi.
    """

    count: int
    axis_count: int
    output_count: int
    periodic: tuple[int, ...]

    @property
    def size(self) -> int:
        """The number of weights."""
        return self.count * 2 * (self.axis_count + self.output_count)

    def create_zero_amplitude_parameters(self, vectors: Tensor) -> Tensor:
        """Return the weights of zero-amplitude waves with the complex `vectors` (waves, axes)."""
        vector_parameters = torch.stack([vectors.real.asinh(), vectors.imag], dim=2)
        amplitude_parameters = vector_parameters.new_zeros(len(vectors), self.output_count, 2)
        return torch.cat([vector_parameters, amplitude_parameters], dim=1).flatten()

    def get_wave_vectors(self, parameters: Tensor) -> Tensor:
        """Return the complex wave vectors in `parameters`, (waves, axes)."""
        pairs = parameters[: self.size].view(self.count, self.axis_count + self.output_count, 2)
        vector_parameters = pairs[:, : self.axis_count]
        return torch.complex(vector_parameters[..., 0].sinh(), vector_parameters[..., 1])

    def forward(self, jets: Jets, parameters: Tensor, points: Tensor) -> tuple[Tensor, WaveTape]:
        """Return the outputs (outputs, channels of `jets`, n) at `points` (axes, n), and a tape.

        `parameters` is the model's flat vector.
        """
        vectors = self.get_wave_vectors(parameters)
        amplitude_parameters = parameters.view(self.count, -1, 2)[:, self.axis_count :]
        amplitudes = torch.complex(amplitude_parameters[..., 0], amplitude_parameters[..., 1])
        channel_factors = amplitudes[:, :, None] * compute_multipliers(jets, vectors)[:, None]
        basis = evaluate_wave_basis(vectors, points)
        mixing = torch.stack([channel_factors.real, -channel_factors.imag], dim=1)
        outputs = torch.tensordot(mixing, basis, ([0, 1], [0, 1]))
        return outputs, WaveTape(points, basis, vectors, amplitudes)

    def compute_jacobian(self, jets: Jets, tape: WaveTape, cotangent: Tensor, out: Tensor) -> None:
        """Write each point's gradient of sum(`cotangent` * outputs) into `out`, (weights, n).

        `tape` is what `forward` returned for `jets`.
        """
        points, basis, vectors, amplitudes = tape
        out = out.view(self.count, -1, 2, points.shape[1])
        multipliers = compute_multipliers(jets, vectors)
        out[:, self.axis_count :] = contract_cotangent(multipliers, cotangent, basis)

        def compute_contraction(channel_factors: Tensor) -> Tensor:
            coefficients = (amplitudes[:, :, None] * channel_factors[:, None]).flatten(1)
            return contract_cotangent(coefficients, cotangent.flatten(0, 1), basis)

        contracted = compute_contraction(multipliers)
        for axis in range(self.axis_count):
            if axis in self.periodic:
                out[:, axis] = 0
                continue
            growth_rate = vectors.real[:, axis, None]
            multiplier_derivatives = compute_multipliers(jets, vectors, axis)
            derivative = compute_contraction(multiplier_derivatives) + points[axis] * contracted
            # The tanh is from the normalization by cosh, and the square root from storing asinh.
            growth_derivative = derivative[:, 0] - growth_rate.tanh() * contracted[:, 0]
            out[:, axis, 0] = growth_derivative * (1 + growth_rate**2).sqrt()
            out[:, axis, 1] = derivative[:, 1]
