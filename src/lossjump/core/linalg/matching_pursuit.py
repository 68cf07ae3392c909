"""Matching pursuit over damped plane waves exp(w . x), for a linearized objective.

The residual rows hold the data, the sources and the conditions, so all three reveal their
frequencies. A front has a broad spectrum, for which the MLP is the better basis. So waves are
accepted only if a few of them remove a large fraction of the objective.
"""

import math
from functools import cached_property
from itertools import product

import numpy as np
import torch
from torch import Tensor

from lossjump.core.models import waves
from lossjump.core.models.model import SupportsWaves
from lossjump.core.residuals.system import ResidualSystem

MAX_ROUNDS = 4  # each round adds one wave and its reflections
# The fraction of the objective that must be removed: by each round; by all rounds; and by all
# rounds if the first wave oscillates throughout the domain, which an MLP is slow to learn.
MIN_ROUND_GAIN, MIN_TOTAL_GAIN, MIN_OSCILLATORY_GAIN = 0.04, 0.6, 0.15
MAX_OSCILLATORY_GROWTH_RATE, MIN_OSCILLATORY_WAVENUMBER = 3, 5
NOISE_ROW_COUNT = 35  # the best of many waves removes about this many rows' worth of pure noise

_MAX_BLOCK_ROWS = 300  # larger blocks are subsampled
_FFT_BINS = {1: 1024, 2: 192, 3: 56, 4: 16}  # by the number of axes
_FFT_BLOCK_COUNT, _FFT_PEAK_COUNT = 3, 10
_COARSE_SCAN_RADIUS, _FINE_SCAN_RADIUS = 16.0, 2.0  # in wavenumber
_MAX_ASINH_GROWTH_RATE = 9
_MAX_REFLECTED_AXES = 3
_MIN_VECTOR_DISTANCE = 0.5
_MIN_REFLECTION_AMPLITUDE = 0.2  # relative to the largest of its family
_ROUGHNESS_PENALTY = 1e-2
_RELATIVE_JITTER = 1e-10
_BATCH_SIZE = 128  # candidate waves


def select_wave_vectors(
    model: SupportsWaves,
    training: ResidualSystem,
    validation: ResidualSystem,
    parameters: Tensor,
    damping: float,
    limits: Tensor,
    *,
    oscillatory_only: bool = False,
    refit: bool = False,
) -> list[Tensor]:
    """Return the complex vectors w of the waves to add to `model`, best first.

    Args:
        model: The model that `training` and `validation` evaluate.
        training: The rows on which waves are selected.
        validation: Independent rows on which each wave must lower the objective too.
        parameters: The point at which both systems are linearized.
        damping: The ridge parameter of the amplitudes.
        limits: Upper bounds on |Re w| and |Im w|, (2, axes).
        oscillatory_only: Whether to reject waves that do not oscillate throughout the domain.
        refit: Whether the model's own waves first take their least-squares amplitudes.
    """
    searches = [_WaveSearch(model, rows, parameters, damping) for rows in (training, validation)]
    search, check = searches
    if refit:
        existing = model.get_wave_vectors(parameters)
        existing = torch.cat([existing, existing.new_zeros(1, existing.shape[1])])
        amplitudes = search.fit_amplitudes(existing)
        for each in searches:
            each.subtract_waves(existing, amplitudes)
            each.reset_reference()
        harmonics = [existing + existing[0], existing - existing[0]]
        search.initial_vectors = torch.cat([search.initial_vectors, *harmonics])
    min_gain = max(MIN_ROUND_GAIN, NOISE_ROW_COUNT / len(search.residuals))
    selected: list[Tensor] = []
    total_gain = 0.0
    for _ in range(MAX_ROUNDS):
        vectors = torch.stack([*selected, *search.find_best_family(limits)])
        amplitudes = search.fit_amplitudes(vectors)
        if not all(each.subtract_waves(vectors, amplitudes) > min_gain for each in searches):
            break
        selected, total_gain = list(vectors), check.removed_fraction
    if selected and _is_oscillatory(selected[0]):
        return selected if total_gain > MIN_OSCILLATORY_GAIN else []
    return selected if not oscillatory_only and total_gain > MIN_TOTAL_GAIN else []


def _is_oscillatory(vector: Tensor) -> bool:
    return bool(
        vector.real.abs().max() < MAX_OSCILLATORY_GROWTH_RATE
        and vector.imag.abs().max() > MIN_OSCILLATORY_WAVENUMBER
    )


class _WaveSearch:
    """The residuals of one system, less the waves that have been subtracted from them."""

    def __init__(
        self, model: SupportsWaves, system: ResidualSystem, parameters: Tensor, damping: float
    ) -> None:
        terms = (system.loss, *system.regularization_terms)
        self._full_blocks = [block for term in terms for block in term.iter_blocks(parameters)]
        self._blocks, self._periodic_axes, residuals = [], model.waves.periodic, []
        for block in self._full_blocks:
            stride = 1 if block.is_paired else math.ceil(block.row_count / _MAX_BLOCK_ROWS)
            cotangent = block.cotangent[model.mlp_fields, :, ::stride] * stride**0.5
            self._blocks.append(
                block._replace(points=block.points[:, ::stride], cotangent=cotangent)
            )
            residuals.append(block.values[::stride] * stride**0.5)
        self.residuals = self._reference = torch.cat(residuals)
        self._damping, self._axis_count = damping, len(self._full_blocks[0].points)
        # Between walls, a wave meets the boundary conditions only together with its reflections.
        signs = [(1.0,) * self._axis_count]
        if self._axis_count <= _MAX_REFLECTED_AXES:
            signs = [(1.0, *rest) for rest in product((1.0, -1.0), repeat=self._axis_count - 1)]
        self._reflection_signs = parameters.new_tensor(signs)

    @property
    def removed_fraction(self) -> float:
        return 1 - float((self.residuals @ self.residuals) / (self._reference @ self._reference))

    @cached_property
    def initial_vectors(self) -> Tensor:
        """Zero, and the peaks in the spectra of the blocks with the largest residuals."""
        wavenumbers = [self.residuals.new_zeros(1, self._axis_count)]
        bins = _FFT_BINS.get(self._axis_count, 0)
        blocks = sorted(self._full_blocks, key=lambda block: -block.values.norm())
        for block in blocks[: _FFT_BLOCK_COUNT if bins else 0]:
            points, values = block.points[:, :: 1 + block.is_paired], block.values
            cells = ((points + 1) / 2 * bins).long().clamp(0, bins - 1)
            grid = values.new_zeros([bins] * self._axis_count, dtype=torch.float32)
            grid.index_put_(tuple(cells), values.div(values.norm() + 1e-300).float(), True)
            # Points on a face do not determine the wavenumber normal to it.
            for axis in (cells.amin(1) == cells.amax(1)).nonzero().flatten().tolist():
                grid = grid.sum(axis, keepdim=True)
            power = torch.fft.rfftn(grid).abs()
            peaks = power.flatten().topk(min(_FFT_PEAK_COUNT, power.numel())).indices.cpu().numpy()
            index = values.new_tensor(np.transpose(np.unravel_index(peaks, power.shape)))
            wavenumbers.append(math.pi * ((index + bins // 2) % bins - bins // 2))
        return 1j * torch.cat(wavenumbers)

    def find_best_family(self, limits: Tensor) -> Tensor:
        """Return a wave vector within `limits` and its reflections, by coordinate search."""

        def apply_limits(vectors: Tensor) -> Tensor:
            return vectors * ((vectors.real.abs() <= limits[0]) & (vectors.imag.abs() <= limits[1]))

        vectors = apply_limits(self.initial_vectors)
        vectors = vectors[self._compute_gains(vectors).argsort(descending=True)[:2]]
        for radius in (_COARSE_SCAN_RADIUS, _FINE_SCAN_RADIUS):
            for axis in reversed(range(self._axis_count)):
                scans = [self._scan_axis(vector, axis, radius) for vector in vectors]
                candidates = apply_limits(torch.stack(scans))
                gains = self._compute_gains(candidates.flatten(0, 1)).view(len(vectors), -1)
                vectors = candidates[range(len(vectors)), gains.argmax(1)]
            vectors = vectors[gains.amax(1).argmax()][None]
        family = self._add_reflections(vectors)[0]
        distances = [(family[:, None] - other).abs().amax(2) for other in (family, family.conj())]
        family = family[~(torch.minimum(*distances) < _MIN_VECTOR_DISTANCE).tril(-1).any(1)]
        columns = self._compute_columns(family).flatten(0, 1)[None]
        amplitudes = self._solve_ridge(columns, self.residuals)[0]
        amplitudes = amplitudes.view(len(family), -1).norm(dim=1)
        if not amplitudes.max() > 0:
            return family[:1]
        return family[amplitudes >= _MIN_REFLECTION_AMPLITUDE * amplitudes.max()]

    def reset_reference(self) -> None:
        """Measure later gains against the current residuals."""
        self._reference = self.residuals

    def fit_amplitudes(self, vectors: Tensor) -> Tensor:
        """Return the amplitudes of `vectors` that best fit the reference residuals."""
        columns = self._compute_columns(vectors).flatten(0, 1)[None]
        return self._solve_ridge(columns, self._reference)[0]

    def subtract_waves(self, vectors: Tensor, amplitudes: Tensor) -> float:
        """Subtract the waves from the reference; return the increase of `removed_fraction`."""
        previous_fraction = self.removed_fraction
        self.residuals = self._reference - amplitudes @ self._compute_columns(vectors).flatten(0, 1)
        return self.removed_fraction - previous_fraction

    def _scan_axis(self, vector: Tensor, axis: int, radius: float) -> Tensor:
        """Return copies of `vector` with other wavenumbers and growth rates along `axis`."""
        current, offsets = vector[axis], torch.arange(-16, 17).to(self.residuals)
        if axis in self._periodic_axes:
            values = current + 1j * math.pi * offsets[12:21]
        else:
            rates = current.real.asinh() + offsets[::2] * radius / 32
            rates = rates.clamp(-_MAX_ASINH_GROWTH_RATE, _MAX_ASINH_GROWTH_RATE).sinh()
            shifted = current + 1j * offsets * radius / 16
            values = torch.cat([shifted, rates + 1j * current.imag, rates + 0j])
        if radius == _COARSE_SCAN_RADIUS and axis == self._axis_count - 1:
            # The solution's frequency in time can be far from any that the residuals contain.
            values = torch.cat([values, 1j * math.pi * (offsets + 22)])
        candidates = vector.repeat(len(values), 1)
        candidates[:, axis] = values
        return candidates

    def _add_reflections(self, vectors: Tensor) -> Tensor:
        return vectors.real[:, None] + 1j * vectors.imag[:, None] * self._reflection_signs

    def _compute_columns(self, vectors: Tensor) -> Tensor:
        """Return the rows' derivatives by each wave's amplitudes, (waves, 2 outputs, rows)."""
        columns = []
        for block in self._blocks:
            factors = waves.compute_multipliers(block.jets, vectors)
            derivatives = waves.contract_cotangent(
                factors, block.cotangent, waves.evaluate_wave_basis(vectors, block.points)
            )
            columns.append(block.sum_pairs(derivatives.flatten(1, 2)))
        return torch.cat(columns, dim=2)

    def _solve_ridge(self, columns: Tensor, target: Tensor) -> Tensor:
        gram = columns @ columns.mT
        diagonal = gram.diagonal(dim1=1, dim2=2)
        diagonal += self._damping + _RELATIVE_JITTER * diagonal.amax(1, keepdim=True) + 1e-300
        return torch.linalg.solve_ex(gram, columns @ target)[0]

    def _compute_gains(self, vectors: Tensor) -> Tensor:
        """Return the decrease of the objective that each vector's family would give."""
        gains, residuals = [], self.residuals
        batch_size = _BATCH_SIZE // len(self._reflection_signs)
        for batch in self._add_reflections(vectors).split(batch_size):
            columns = self._compute_columns(batch.flatten(0, 1))
            columns = columns.view(len(batch), -1, len(residuals))
            gains.append((self._solve_ridge(columns, residuals) * (columns @ residuals)).sum(1))
        # Of waves that the rows cannot distinguish, the smoothest is preferred.
        smoothness = 1 - _ROUGHNESS_PENALTY * vectors.abs().log1p().sum(1)
        return torch.cat(gains).nan_to_num(0.0) * smoothness
