"""The error behind a small residual, where the problem is ill-conditioned.

Let L be the equations and conditions, linearized at the solution. A near-null mode is a function v
with a small |L v| / |v|: an unstable mode, a resonance, or a shift of a steady front. The network's
tangent space may lack it, so the modes are computed in a polynomial basis. The error estimate is
their combination that best cancels the residual.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from lossjump.core.models.jets import VALUE_JETS
from lossjump.core.models.polynomials import PolynomialBasis
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.structure import find_gauge_fields
from lossjump.core.residuals.system import JacobianBlock

BASIS_SIZE = 600  # polynomials, over all fields
ROW_COUNT = 3600
# A large basis resolves a sharp mode, but overfits the points and so distorts a smooth one.
BASIS_FRACTIONS = (1.0, 0.6, 0.3, 0.12)
MODES_PER_FRACTION = 6
PSEUDOINVERSE_RTOL = 1e-6
RELATIVE_RIDGE = 1e-15

type BlockSampler = Callable[[], Iterable[JacobianBlock]]


def estimate_amplified_errors(
    problem: PDE, sample_blocks: BlockSampler, monitor_points: Tensor
) -> Tensor:
    """Return each field's RMS error at `monitor_points` that the near-null modes explain.

    The modes are computed on one sample and fitted on another, so a mode that vanishes only at the
    sampled points does not count.

    Args:
        problem: The problem, in the network's units.
        sample_blocks: Returns the linearized residuals at new points on each call.
        monitor_points: Shape (axes, n).

    Returns:
        Shape (fields,). NaN if the linearized operator is not finite.
    """
    field_count = len(problem.fields)
    basis = PolynomialBasis(problem, BASIS_SIZE // field_count)
    fields = [
        basis.evaluate_operator(f, VALUE_JETS.channels[0], monitor_points).T
        for f in range(field_count)
    ]
    for field in find_gauge_fields(problem):
        fields[field] = fields[field] - fields[field].mean(0)
    operator, _ = _sample_operator(basis, sample_blocks)
    fit_operator, residuals = _sample_operator(basis, sample_blocks)
    if not all(array.isfinite().all() for array in (operator, fit_operator, residuals)):
        return monitor_points.new_full((field_count,), math.nan)
    degrees = np.concatenate(basis.degrees).sum(1)
    columns = torch.as_tensor(degrees.argsort(kind="stable"), device=operator.device)
    # A zero column is a gauge freedom, such as a pressure's level at each time, and no error.
    columns = columns[operator.any(dim=0)[columns]]
    values = torch.block_diag(*fields)[:, columns]
    modes = _compute_near_null_modes(operator[:, columns], values)
    inverse = torch.linalg.pinv(fit_operator[:, columns] @ modes, rtol=PSEUDOINVERSE_RTOL)
    row_contributions = inverse * residuals
    # The coefficients depend on the sample, so their standard errors are added in quadrature.
    standard_errors = torch.linalg.qr(row_contributions.T).R.T
    coefficients = torch.cat([row_contributions.sum(1, keepdim=True), standard_errors], dim=1)
    return (values @ (modes @ coefficients)).square().sum(1).view(field_count, -1).mean(1).sqrt()


def _sample_operator(basis: PolynomialBasis, sample_blocks: BlockSampler) -> tuple[Tensor, Tensor]:
    """Return L applied to each polynomial, (rows, polynomials), and the residuals, (rows,)."""
    blocks: list[JacobianBlock] = []
    while sum(block.row_count for block in blocks) < ROW_COUNT:
        blocks += sample_blocks()
    rows = []
    for block in blocks:
        columns = [
            block.cotangent.new_zeros(len(d), block.cotangent.shape[2]) for d in basis.degrees
        ]
        for field, channel in block.cotangent.any(dim=2).nonzero().tolist():
            derivatives = basis.evaluate_operator(field, block.jets.channels[channel], block.points)
            columns[field] += block.cotangent[field, channel] * derivatives
        rows.append(block.sum_pairs(torch.cat(columns)).T)
    return torch.cat(rows), torch.cat([block.values for block in blocks])


def _compute_near_null_modes(operator: Tensor, values: Tensor) -> Tensor:
    """Return columns c with the smallest |operator c| / |values c|, for each basis fraction."""
    ridge = torch.diag(RELATIVE_RIDGE * operator.norm(dim=0))
    triangle = torch.linalg.qr(torch.cat([operator, ridge]), mode="r").R
    gains = torch.linalg.solve_triangular(triangle, values, upper=True, left=False)
    gram, modes = gains.T @ gains, []
    for fraction in BASIS_FRACTIONS:
        size = math.ceil(fraction * len(gram))
        largest = torch.linalg.eigh(gram[:size, :size]).eigenvectors[:, -MODES_PER_FRACTION:]
        modes.append(torch.nn.functional.pad(largest, (0, 0, 0, len(gram) - size)))
    return torch.linalg.solve_triangular(triangle, torch.cat(modes, dim=1), upper=True)
