"""The polynomial basis of the conditioning estimate."""

import numpy as np
import torch

from lossjump.core.models.polynomials import PolynomialBasis
from lossjump.core.pde.problem import PDE


def test_polynomial_derivatives_match_finite_differences():
    problem = PDE(("x", "y"), (1.0, -2.0), (4.0, 0.5), ("u",), {}, periodic=(1,))
    basis, step = PolynomialBasis(problem, 30), 1e-6
    points = torch.tensor(problem.sample_interior(20, np.random.default_rng(0)).T)
    assert len(basis.degrees[0]) == 28
    for multi_index in [(), (0,), (1,), (0, 1), (0, 0, 1)]:
        for axis, offset in enumerate(step * torch.eye(2, dtype=torch.float64)[..., None]):
            above, below = (
                basis.evaluate_operator(0, ((multi_index, 2.0),), points + shift)
                for shift in (offset, -offset)
            )
            derivatives = basis.evaluate_operator(0, (((*multi_index, axis), 2.0),), points)
            torch.testing.assert_close(
                derivatives, (above - below) / (2 * step), atol=1e-4, rtol=1e-5
            )
