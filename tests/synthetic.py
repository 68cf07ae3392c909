"""Synthetic training histories and spectra whose metrics are known exactly."""

import numpy as np
import pandas as pd

from lossjump.analysis.spectra import Spectrum

GRID = np.linspace(0, 2 * np.pi, 257)
SWITCH_EPOCH = 1000


def create_history(errors, epoch_offsets=None):
    """Return a history of `errors` at `epoch_offsets` from the switch, with a decreasing loss."""
    row_indices = np.arange(len(errors))
    epochs = SWITCH_EPOCH + (row_indices if epoch_offsets is None else np.asarray(epoch_offsets))
    return pd.DataFrame({"epoch": epochs, "error": errors, "model_loss": 1 / (1 + row_indices)})


def create_plateau_history(height, length=150):
    """Return 301 rows whose error is 1 at the switch, `height` for `length` rows, and then 0.5."""
    return create_history([1.0] + [height] * length + [0.5] * (300 - length))


def create_spectrum(errors, windowed=False):
    """Return the spectrum of `errors`, one per epoch on GRID, for the truth sin x + sin 10x."""
    truth = (np.sin(GRID) + np.sin(10 * GRID))[:, None]
    predictions = truth - np.array(errors)[:, :, None]
    epochs = SWITCH_EPOCH + np.arange(len(errors))
    return Spectrum.from_predictions(epochs, truth, predictions, windowed=windowed)
