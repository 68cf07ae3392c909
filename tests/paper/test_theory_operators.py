"""Theorem 1 against quadrature, reference values and a wide network."""

import numpy as np
import pytest
import sympy
import torch
from numpy.testing import assert_allclose

from lossjump.errors import InputError
from lossjump.paper.theory import kernels, multipliers, operators, rates
from lossjump.paper.theory.network import TwoLayerNetwork
from lossjump.paper.theory.operators import KERNELS, Ensemble
from lossjump.paper.theory.transforms import compute_fourier_transform

# For a = 1, r = 2 and sigma_b = 200: M, B, and the responses of K4, of K2 and K3, and of K1.
REFERENCE = {
    0.1: (4.09747e-2, 3.68077e-3, 8.93537e-2, -2.64534e-2, 1.49168e-2),
    0.2: (1.02886e-2, 2.91213e-3, 3.41357e-2, -5.12218e-2, 9.24753e-2),
    0.3: (4.28108e-3, 2.01388e-3, 2.06551e-2, -7.11159e-2, 2.67886e-1),
    0.5: (9.96153e-4, 7.08862e-4, 6.88521e-3, -6.65067e-2, 6.64631e-1),
    0.7: (2.30028e-4, 1.90613e-4, 1.84306e-3, -3.50489e-2, 6.78288e-1),
    1.0: (2.21388e-5, 2.01020e-5, 1.95154e-4, -7.60465e-3, 2.98890e-1),
}
XI = np.array(list(REFERENCE))
M, B, Q4, Q2, Q1 = np.array(list(REFERENCE.values())).T
RESPONSES = {"K1": Q1, "K2": Q2, "K3": Q2, "K4": Q4}
UNIFORM = Ensemble(np.array([1.0]), np.array([2.0]), 200.0)
# The error of the theorem goes like (r x / sigma_b)^2, so off-centre probes need a wider spread.
MIXED = Ensemble(np.array([0.7, -1.6]), np.array([1.5, 2.5]), 400.0)


@pytest.fixture(scope="module")
def table():
    return kernels.build_response_table()


@pytest.mark.parametrize("index", range(1, 6))
def test_transforms_match_quadrature(index):
    z, a = sympy.Symbol("z"), 1.7
    s = [sympy.tanh(z).diff(z, order) for order in range(4)]
    # tanh has no integral, so erf, whose transform is known, is subtracted and added back.
    g = {
        1: [s[0] - sympy.erf(z), a * s[1]],
        2: [a * s[1]],
        3: [s[2], a * s[3]],
        4: [2 * a * s[2]],
        5: [a * s[3]],
    }[index]
    grid, xi = np.linspace(-20, 20, 801), np.array([-0.8, -0.1, 0.05, 0.4, 1.1])
    values = np.array(sympy.lambdify(z, g, "scipy")(grid))
    expected = values @ np.exp(-2j * np.pi * np.outer(grid, xi)) * (grid[1] - grid[0])
    if index == 1:
        expected[0] += np.exp(-((np.pi * xi) ** 2)) / (1j * np.pi * xi)
    assert_allclose(compute_fourier_transform(index, xi, a), expected, rtol=1e-8)


@pytest.mark.parametrize("order", [0, 2])
def test_jacobian_matches_autograd(order):
    theta, x = np.random.default_rng(0).normal(size=(3, 5)), np.linspace(-2, 2, 7)

    def compute_output(parameters):
        a, w, b = parameters
        points = torch.tensor(x, requires_grad=True)
        u = torch.tanh(points[:, None] * w + b) @ a / 5**0.5
        for _ in range(order):
            (u,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        return u

    expected = torch.autograd.functional.jacobian(compute_output, torch.tensor(theta)).flatten(1)
    assert_allclose(
        TwoLayerNetwork(*theta).compute_jacobian(x, order), expected.numpy(), atol=1e-12
    )


@pytest.mark.parametrize("kernel", KERNELS)
def test_responses_match_reference(table, kernel):
    rows = table[table["kernel"] == kernel].set_index("frequency").loc[XI]
    assert_allclose(rows["corrected"], RESPONSES[kernel], rtol=1e-5)
    assert_allclose(rows["measured"], RESPONSES[kernel], rtol=3e-3)


def test_only_corrected_theorem_matches_network(table):
    assert len(table) == 40
    assert_allclose(table["corrected"], table["measured"], rtol=3e-3)
    assert (table["printed"] / table["measured"]).min() > 5
    measured_to_printed_ratio = (table["measured"] / table["printed_diagonal"])[
        table["kernel"] == "K1"
    ]
    assert measured_to_printed_ratio.between(3.3, 17.6).all()


def test_theorem_fails_for_small_bias_variance():
    table = kernels.build_response_table(sigma_b=10)
    assert (table["corrected"] / table["measured"]).min() > 1.1


def test_multipliers_match_reference():
    p = (2 * np.pi * XI) ** 2
    corrected = {"K1": p**2 * M + 4 * p * B, "K2": -p * M, "K3": -p * M, "K4": M}
    twice_printed = corrected | {"K1": p**2 * M + 4 * p * B / UNIFORM.r**2}
    for kernel in KERNELS:
        assert_allclose(
            multipliers.compute_corrected_multiplier(kernel, UNIFORM, XI),
            corrected[kernel],
            rtol=1e-5,
        )
        assert_allclose(
            multipliers.compute_printed_multiplier(kernel, UNIFORM, XI),
            twice_printed[kernel] / 2,
            rtol=1e-5,
        )


@pytest.mark.parametrize("kernel", KERNELS)
def test_printed_operators_match_their_expansion(kernel):
    """Eq. 18-19 multiplied out for xi > 0, and differentiated symbolically."""
    z, a, r, pi = sympy.Symbol("z"), 0.7, 1.5, sympy.pi
    ensemble = Ensemble(np.array([a]), np.array([r]), 200.0)
    f = sympy.exp(-20 * (z - 0.5) ** 2)
    p, s = (2 * pi * z) ** 2, ensemble.c / 2 * (pi / sympy.sinh(pi**2 * z / r)) ** 2
    b = p * a**2 * s / r**3
    m, odd, f_derivative = s / r + b, 4j * pi * z * b, f.diff(z)
    expected = {
        "K1": (p**2 * m + 4 * p * b + (p * odd).diff(z)) * f
        + p * odd * f_derivative
        - (p**2 * b * f_derivative).diff(z),
        "K2": -p * m * f - odd * f_derivative + (r * p * b * f_derivative).diff(z),
        "K3": -p * m * f + odd * f_derivative + (r * p * b * f_derivative).diff(z),
        "K4": m * f - (b * f_derivative).diff(z),
    }[kernel]
    xi = np.linspace(0.1, 1, 901)
    actual = operators.apply_printed_operator(kernel, ensemble, xi, sympy.lambdify(z, f)(xi))
    assert_allclose(actual[10:-10], sympy.lambdify(z, expected)(xi[10:-10]), rtol=1e-5)


def test_unequal_packets_distinguish_l2_from_l3():
    """K2 and K3 are each other's transpose, so only two different probes can separate them."""
    uniform_network, _ = kernels.create_wide_network(MIXED.sigma_b)
    network = TwoLayerNetwork(
        np.resize(MIXED.a, uniform_network.b.size),
        np.resize(MIXED.r * [1, -1], uniform_network.b.size),
        uniform_network.b,
    )
    (left, left_hat), (right, right_hat) = (
        kernels.create_wave_packet(0.4, 2.0),
        kernels.create_wave_packet(0.46, -1.0),
    )
    measured = kernels.measure_kernel_products(network, np.array([left, right]))
    xi = kernels.create_frequency_grid()
    predicted = {
        kernel: np.vdot(left_hat, operators.apply_corrected_operator(kernel, MIXED, xi, right_hat))
        * (xi[1] - xi[0])
        for kernel in KERNELS
    }
    for kernel in KERNELS:
        assert_allclose(measured[kernel][0, 1], predicted[kernel], rtol=3e-3)
    assert abs(measured["K2"][0, 1] / predicted["K3"] - 1) > 0.5


@pytest.mark.parametrize(
    ("n", "expected_frequency", "expected_rate"),
    [(2, 0, 1), (3, 1.287839, 0.761718), (4, 1.915008, 1.220258), (8, 3.997303, 87.99871)],
)
def test_rate_peaks_match_reference(n, expected_frequency, expected_rate):
    peak = rates.find_peak_frequency(n)
    assert_allclose(
        [peak, rates.compute_convergence_rate(n, np.array(peak))],
        [expected_frequency, expected_rate],
        rtol=1e-5,
    )


def test_find_peak_frequency_rejects_unbounded_rate():
    with pytest.raises(InputError, match="n >= 2"):
        rates.find_peak_frequency(1)
