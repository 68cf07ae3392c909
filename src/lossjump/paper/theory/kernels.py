"""The frequency response of a wide network's kernels, beside what Theorem 1 predicts.

The response of a kernel K to a probe f is <f, K f> / <f, f>. It is measured on the network in x,
and predicted from F[f] in xi; by Parseval's identity the two agree if the theorem holds.
"""

from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import ndtri

from lossjump.paper.theory import multipliers, operators
from lossjump.paper.theory.network import TwoLayerNetwork
from lossjump.paper.theory.operators import KERNELS, Ensemble, Kernel

NEURON_COUNT, OUTER_WEIGHT, INNER_WEIGHT = 4096, 1.0, 2.0
PROBE_WIDTH = 4.0

# K(x, y) is the product of the parameter gradients of these derivatives of u, at x and at y.
_DERIVATIVE_ORDERS: dict[Kernel, tuple[Literal[0, 2], Literal[0, 2]]] = {
    "K1": (2, 2),
    "K2": (2, 0),
    "K3": (0, 2),
    "K4": (0, 0),
}


def create_position_grid() -> NDArray:
    """Return the grid in x, which extends to 7 PROBE_WIDTH on either side of 0."""
    return np.linspace(-28, 28, 1121)


def create_frequency_grid() -> NDArray:
    """Return the grid in xi. Its points are cell centres, which avoids the pole of L4 at 0."""
    return (np.arange(-1500, 1500) + 0.5) / 1000


def create_wave_packet(frequency: float, centre: float = 0.0) -> tuple[NDArray, NDArray]:
    """Return a wave packet on the position grid, and its Fourier transform on the frequency grid.

    The packet is exp(-(x - centre)^2 / (2 PROBE_WIDTH^2) + 2 pi i frequency x).
    """
    x, angular_offset = create_position_grid(), 2 * np.pi * (create_frequency_grid() - frequency)
    values = np.exp(-(((x - centre) / PROBE_WIDTH) ** 2) / 2 + 2j * np.pi * frequency * x)
    envelope = np.sqrt(2 * np.pi) * PROBE_WIDTH * np.exp(-((angular_offset * PROBE_WIDTH) ** 2) / 2)
    return values, envelope * np.exp(-1j * angular_offset * centre)


def create_wide_network(sigma_b: float) -> tuple[TwoLayerNetwork, Ensemble]:
    """Return a deterministic network and the distribution that its parameters represent.

    Its biases are at the quantiles of N(0, sigma_b^2).
    """
    a, w = np.full(NEURON_COUNT, OUTER_WEIGHT), np.full(NEURON_COUNT, INNER_WEIGHT)
    b = sigma_b * ndtri((np.arange(NEURON_COUNT) + 0.5) / NEURON_COUNT)
    return TwoLayerNetwork(a, w, b), Ensemble(a[:1], w[:1], sigma_b)


def measure_kernel_products(network: TwoLayerNetwork, probes: NDArray) -> dict[Kernel, NDArray]:
    """Return the (k, k) matrix <f_i, K f_j> for each tangent kernel K of `network`.

    `probes` is (k, n): the functions f_i on the position grid.
    """
    x = create_position_grid()
    step = x[1] - x[0]
    features = {
        order: step * probes @ network.compute_jacobian(x, order)
        for order in _DERIVATIVE_ORDERS["K2"]
    }
    return {
        kernel: features[left].conj() @ features[right].T
        for kernel, (left, right) in _DERIVATIVE_ORDERS.items()
    }


def build_response_table(sigma_b: float = 200.0) -> pd.DataFrame:
    """Return the measured and predicted responses, with one row per `kernel` and `frequency`.

    The probe is a Gaussian window times sin(2 pi frequency x).
    `measured` is the network's response. `printed` and `corrected` are those of Eq. 18-19, and
    `printed_diagonal` and `corrected_diagonal` those of Eq. 20-21. K2 and K3 are negative.
    The theorem assumes that `sigma_b`, the biases' standard deviation, is much larger than |w x|
    on the probe's support.
    """
    network, ensemble = create_wide_network(sigma_b)
    carrier_frequencies = np.arange(1, 11) / 10
    probes, spectra = zip(*map(_create_sine_packet, carrier_frequencies), strict=True)
    x = create_position_grid()
    squared_norms = np.sum(np.square(probes), axis=1) * (x[1] - x[0])
    products = measure_kernel_products(network, np.array(probes))
    return pd.DataFrame(
        {
            "kernel": kernel,
            "frequency": carrier_frequencies[k],
            "measured": products[kernel][k, k] / squared_norms[k],
            **_predict_responses(kernel, ensemble, spectrum),
        }
        for kernel in KERNELS
        for k, spectrum in enumerate(spectra)
    )


def _create_sine_packet(frequency: float) -> tuple[NDArray, NDArray]:
    # A sine has no mean, so its spectrum vanishes at the pole of L4.
    (values, positive_spectrum), (_, negative_spectrum) = (
        create_wave_packet(frequency),
        create_wave_packet(-frequency),
    )
    return values.imag, (positive_spectrum - negative_spectrum) / 2j


def _predict_responses(kernel: Kernel, ensemble: Ensemble, f: NDArray) -> dict[str, float]:
    """Return <f, L f> / <f, f> for each formula, where `f` is the probe's Fourier transform."""
    xi = create_frequency_grid()
    outputs = {
        "printed": operators.apply_printed_operator(kernel, ensemble, xi, f),
        "corrected": operators.apply_corrected_operator(kernel, ensemble, xi, f),
        "printed_diagonal": multipliers.compute_printed_multiplier(kernel, ensemble, xi) * f,
        "corrected_diagonal": multipliers.compute_corrected_multiplier(kernel, ensemble, xi) * f,
    }
    return {name: (np.vdot(f, output) / np.vdot(f, f)).real for name, output in outputs.items()}
