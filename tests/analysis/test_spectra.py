"""Amplitudes and low-mode projections of known signals."""

import numpy as np
import pytest

from lossjump.analysis.spectra import (
    compute_amplitudes,
    compute_windowed_amplitudes,
    project_onto_low_modes,
)
from synthetic import GRID, create_spectrum


def test_amplitudes_match_known_signal():
    expected = np.zeros(129)
    expected[[0, 1, 10, 128]] = 0.5, 2, 0.25, 0.1
    signal = 0.5 + 2 * np.sin(GRID) + 0.25 * np.cos(10 * GRID + 1) + 0.1 * np.cos(128 * GRID)
    np.testing.assert_allclose(compute_amplitudes(signal, 0), expected, atol=1e-12)
    np.testing.assert_allclose(
        compute_amplitudes(signal[None, :-1], 1, includes_endpoints=False)[0], expected, atol=1e-12
    )


@pytest.mark.parametrize("phase", [0, 1, np.pi / 2])
@pytest.mark.parametrize("includes_endpoints", [True, False])
def test_windowed_amplitudes_resolve_high_mode_under_ramp(phase, includes_endpoints):
    x = GRID if includes_endpoints else (GRID[1:] + GRID[:-1]) / 2
    signal = x / np.pi - 0.3 + 1e-3 * np.sin(14 * x + phase)
    unwindowed, windowed = (
        compute_amplitudes(signal, 0, includes_endpoints),
        compute_windowed_amplitudes(signal, 0, includes_endpoints),
    )
    assert (np.diff(unwindowed[1:21]) < 0).all() and unwindowed[14] > 0.04
    assert 8 + windowed[8:].argmax() == 14
    assert windowed[14] == pytest.approx(1e-3, rel=0.01)
    assert windowed[17:].max() < 1e-5


def test_windowed_spectrum_excludes_leakage_from_low_mode_fraction():
    errors = [np.cos(9.5 * GRID), 1 + np.sqrt(2) * np.sin(9 * GRID), np.sin(GRID / 2)]
    fractions = create_spectrum(errors, windowed=True).low_share
    np.testing.assert_allclose(fractions, [0, 0.5, 1], atol=1e-3)


def test_low_mode_projection_matches_known_signal():
    errors = np.stack([1 - GRID + 2 * np.sin(GRID / 2), np.sin(1.5 * GRID) + 3 * np.sin(7 * GRID)])[
        :, :, None
    ]
    coefficients, fraction = project_onto_low_modes(errors)
    np.testing.assert_allclose(coefficients[:, :, 0], [[2, 0, 0], [0, 0, 1]], atol=1e-12)
    # The linear functions also capture a small part of the high mode.
    assert fraction[0] == pytest.approx(1) and 0.1 <= fraction[1] < 0.2
