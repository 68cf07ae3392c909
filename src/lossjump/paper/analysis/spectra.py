"""The error spectra of stored runs."""

from lossjump.analysis.spectra import Spectrum
from lossjump.workflow.store.results import StoredRun

SPECTRUM_FILENAME = "spectrum.npz"


def compute_spectrum(run: StoredRun, *, windowed: bool = False) -> Spectrum:
    """Return the spectrum of the predictions of `run`; `windowed` suppresses spectral leakage."""
    predictions = run.predictions
    return Spectrum.from_predictions(
        predictions.epochs,
        predictions.truth,
        predictions.values,
        # The training grid includes the domain's ends, and a scoring grid has cell centres.
        includes_endpoints=run.stage["scoring"] is None,
        windowed=windowed,
    )


def load_spectrum(run: StoredRun) -> Spectrum:
    """Return the unwindowed spectrum that the rule `spectrum` has saved beside `run`."""
    return Spectrum.load(run.directory / SPECTRUM_FILENAME)
