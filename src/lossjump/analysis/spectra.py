"""The error by frequency along the first axis of a grid.

Frequency k is k periods across the domain, and s is the first coordinate rescaled to [0, 1].
A snapshot is a prediction at one epoch. A slice is one line of the grid along its first axis,
such as all x at one time.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np

# The low modes are sin(n pi s) for n = 1 to LOW_MODE_COUNT.
LOW_MODE_COUNT = 3
# The first integer frequency above those of the low modes, which are n / 2.
MAX_LOW_FREQUENCY = 2
# A frequency is present in the target from this fraction of its largest amplitude.
MIN_RELATIVE_TARGET_AMPLITUDE = 0.01


def compute_amplitudes(
    values: np.ndarray, axis: int, includes_endpoints: bool = True
) -> np.ndarray:
    """Return |DFT| of `values` along `axis`, scaled so that a sin(2 pi k s) gives a at index k.

    With `includes_endpoints`, the grid contains both ends of the domain, and its last point is
    dropped as the periodic image of the first. Otherwise the points are cell centres.
    """
    point_count = values.shape[axis] - includes_endpoints
    magnitudes = np.abs(np.fft.rfft(values, point_count, axis))
    amplitudes = np.moveaxis(magnitudes, axis, 0) * (2 / point_count)
    # The constant and the Nyquist frequency have no negative counterpart to add.
    amplitudes[0] /= 2
    if point_count % 2 == 0:
        amplitudes[-1] /= 2
    return np.moveaxis(amplitudes, 0, axis)


def compute_windowed_amplitudes(
    values: np.ndarray, axis: int, includes_endpoints: bool = True
) -> np.ndarray:
    """Return `compute_amplitudes` of `values` times the window (8 / 3) sin^4(pi s) along `axis`.

    The DFT assumes a periodic input, so a step h between the two ends leaks h / (pi k) into each
    frequency k. With the window, the leakage decays as k^-5. In exchange, a sine of amplitude a
    adds 2a/3 and a/6 to the neighbouring frequencies, and values near the ends have little weight.
    `includes_endpoints` is as in `compute_amplitudes`.
    """
    point_count = values.shape[axis]
    cell_centres = (np.arange(point_count) + 0.5) / point_count
    s = np.linspace(0, 1, point_count) if includes_endpoints else cell_centres
    window = 8 / 3 * np.sin(np.pi * s) ** 4
    windowed_values = np.moveaxis(np.moveaxis(values, axis, -1) * window, -1, axis)
    return compute_amplitudes(windowed_values, axis, includes_endpoints)


def compute_cumulative_energy_fractions(amplitudes: np.ndarray) -> np.ndarray:
    """Return the fraction of the mean square up to each frequency, (snapshots, frequencies).

    `amplitudes` is (snapshots, frequencies, slices).
    """
    energy = (amplitudes**2).sum(axis=2)
    energy[:, 0] *= 2  # a constant has twice the mean square of a sine of equal amplitude
    return energy.cumsum(axis=1) / energy.sum(axis=1, keepdims=True)


def project_onto_low_modes(errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Project `errors`, (snapshots, points, slices), onto the low modes by least squares.

    The points include both ends of the domain. A DFT is unsuitable here, because an error that
    is not periodic leaks into all its frequencies.

    Returns:
        The coefficients of sin(n pi s), (snapshots, LOW_MODE_COUNT, slices), after subtracting the
        line through the two end values; and the fraction of the squared error in the span of
        those sines and the linear functions, (snapshots,).
    """
    s = np.linspace(0, 1, errors.shape[1])
    sines = np.sin(np.pi * np.outer(s, np.arange(1, LOW_MODE_COUNT + 1)))
    linear_part = errors[:, :1] * (1 - s)[:, None] + errors[:, -1:] * s[:, None]
    coefficients = np.linalg.pinv(sines) @ (errors - linear_part)
    orthonormal_basis = np.linalg.qr(np.column_stack([1 - s, s, sines]))[0]
    projected_energy = ((orthonormal_basis.T @ errors) ** 2).sum(axis=(1, 2))
    return coefficients, projected_energy / (errors**2).sum(axis=(1, 2))


def compute_slice_errors(truth: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Return `truth` - `predictions` for the first field, as (snapshots, points, slices).

    `truth` is (*grid, fields) and `predictions` is (snapshots, *grid, fields).
    """
    truth_slices = _reshape_to_slices(truth)
    return truth_slices - predictions[..., 0].reshape(-1, *truth_slices.shape)


def _reshape_to_slices(values: np.ndarray) -> np.ndarray:
    """Return the first field of `values`, (*grid, fields), as (points, slices)."""
    return values[..., 0].reshape(len(values), -1)


@dataclass(frozen=True)
class Spectrum:
    """The spectrum of the first field's error at each snapshot.

    The attribute names are the keys of spectrum.npz.

    Attributes:
        epochs: The epoch of each snapshot, (snapshots,).
        error: The error's amplitudes, (snapshots, frequencies, slices).
        target: The true solution's amplitudes, (frequencies, slices).
        sines: The error's low-mode coefficients, (snapshots, LOW_MODE_COUNT, slices).
        low_share: The fraction of the squared error in the low modes, (snapshots,).
    """

    epochs: np.ndarray
    error: np.ndarray
    target: np.ndarray
    sines: np.ndarray
    low_share: np.ndarray

    @classmethod
    def from_predictions(
        cls,
        epochs: np.ndarray,
        truth: np.ndarray,
        predictions: np.ndarray,
        *,
        includes_endpoints: bool = True,
        windowed: bool = False,
    ) -> Self:
        """Return the spectrum of `truth` - `predictions`.

        Args:
            epochs: The epoch of each snapshot, (snapshots,).
            truth: The true solution, (*grid, fields).
            predictions: The snapshots, (snapshots, *grid, fields).
            includes_endpoints: Whether the grid contains both ends of the first axis.
            windowed: Use `compute_windowed_amplitudes` for the error. `low_share` then covers the
                frequencies up to MAX_LOW_FREQUENCY instead of the span of the low modes.
        """
        errors = compute_slice_errors(truth, predictions)
        sines, low_mode_fraction = project_onto_low_modes(errors)
        if windowed:
            error_amplitudes = compute_windowed_amplitudes(errors, 1, includes_endpoints)
            fractions = compute_cumulative_energy_fractions(error_amplitudes)
            # A very coarse grid has no frequency as high as MAX_LOW_FREQUENCY.
            low_mode_fraction = fractions[:, min(MAX_LOW_FREQUENCY, fractions.shape[1] - 1)]
        else:
            error_amplitudes = compute_amplitudes(errors, 1, includes_endpoints)
        target_amplitudes = compute_amplitudes(_reshape_to_slices(truth), 0, includes_endpoints)
        return cls(epochs, error_amplitudes, target_amplitudes, sines, low_mode_fraction)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Return the spectrum in the .npz file `path`."""
        with np.load(path) as arrays:
            return cls(**arrays)

    def save(self, path: Path) -> None:
        """Write the spectrum to the .npz file `path`."""
        np.savez(path, **asdict(self))

    def get_snapshot_index(self, epoch: int) -> int:
        """Return the index of the snapshot taken at `epoch`."""
        return int(self.epochs.tolist().index(epoch))

    def find_target_frequency_range(self) -> tuple[int, int]:
        """Return the lowest and the highest frequency that are present in the true solution."""
        threshold = MIN_RELATIVE_TARGET_AMPLITUDE * self.target.max()
        frequencies = np.flatnonzero(self.target.max(axis=1) >= threshold)
        return int(frequencies[0]), int(frequencies[-1])
