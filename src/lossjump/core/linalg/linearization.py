"""A residual system to first order in the parameters, and damped least squares with it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lossjump.core.linalg.jacobians import DenseJacobian, FactoredJacobian, compute_lower_gram
from lossjump.core.models.model import SupportsFactoredJacobian
from lossjump.core.residuals.system import JacobianBlock, ResidualSystem
from lossjump.errors import InputError

MAX_STEP_BYTES = 4e9
_ALWAYS_FACTORED_WIDTH = 64  # layers wider than this are never written out
_GRAM_COPY_COUNT = 4  # Gram matrices and Cholesky factors that exist at one time

type LinearSolve = Callable[[Tensor], Tensor]


class StepMemoryError(InputError):
    """A linearization would need more memory than it is allowed."""


@dataclass(frozen=True)
class DampedSolver:
    """Calls `solve`, which uses the Cholesky `factor`. A failed factorization gives NaN."""

    solve: LinearSolve
    factor: Tensor

    def __call__(self, residuals: Tensor) -> Tensor:
        """Return the step for each column of `residuals`."""
        return self.solve(residuals)

    def has_failed(self) -> bool:
        """Return whether the factorization failed, with a synchronization."""
        return bool(self.factor[0, 0].isnan())


def _should_factor(
    blocks: Sequence[JacobianBlock], parameter_count: int, row_factor: float = 1
) -> bool:
    row_count, evaluator = sum(block.row_count for block in blocks), blocks[0].evaluator
    if parameter_count <= row_factor * row_count:
        return False
    if not isinstance(evaluator, SupportsFactoredJacobian):
        return False
    # Per layer, an entry of J J^T costs 2 channels^2 width from factors, and width^2 when dense.
    channel_count = sum(b.points.shape[1] * len(b.jets.channels) for b in blocks) / row_count
    return evaluator.hidden_width > min(_ALWAYS_FACTORED_WIDTH, channel_count**2)


def estimate_step_bytes(
    blocks: Sequence[JacobianBlock], parameter_count: int, row_factor: float = 1
) -> float:
    """Return the memory of a float64 linearization with `row_factor` times the rows of `blocks`.

    `parameter_count` is the number of the Jacobian's columns.
    """
    row_count = row_factor * sum(block.row_count for block in blocks)
    is_factored = _should_factor(blocks, parameter_count, row_factor)
    jacobian_size = 0 if is_factored else row_count * parameter_count
    gram_size = _GRAM_COPY_COUNT * min(row_count, parameter_count) ** 2
    return torch.float64.itemsize * (gram_size + jacobian_size)


def create_jacobian(
    blocks: Sequence[JacobianBlock], parameters: Tensor
) -> DenseJacobian | FactoredJacobian:
    """Return the Jacobian of `blocks` at `parameters`, in the cheaper of its two forms."""
    return (FactoredJacobian if _should_factor(blocks, len(parameters)) else DenseJacobian)(
        blocks, parameters
    )


class Linearization:
    """The residuals r and the Jacobian J of `system` at `parameters`.

    Solves use the smaller Gram matrix: J^T J (primal) or J J^T (dual).

    Args:
        system: The loss rows, followed by the regularization rows.
        parameters: The linearization point.
        damping_scale: A damping multiplier for each leading parameter. Parameters beyond its
            length are frozen. By default all are free, with the multiplier 1.
        max_bytes: The memory limit.

    Raises:
        StepMemoryError: J and the Gram matrices would exceed `max_bytes`.
    """

    def __init__(
        self,
        system: ResidualSystem,
        parameters: Tensor,
        damping_scale: Tensor | None = None,
        max_bytes: float = math.inf,
    ) -> None:
        self.blocks = list(system.loss.iter_blocks(parameters))
        self.loss_row_count = sum(block.row_count for block in self.blocks)
        self.blocks += [
            block for term in system.regularization_terms for block in term.iter_blocks(parameters)
        ]
        self.residuals = torch.cat([block.values for block in self.blocks])
        self._parameter_count = len(parameters)
        if (byte_count := self.estimate_bytes()) > max_bytes:
            raise StepMemoryError(
                f"A Gauss-Newton step with {len(self.residuals):,} rows and {len(parameters):,} "
                f"weights needs {byte_count / 1e9:.1f} GB, over the limit of {max_bytes / 1e9:.0f} "
                "GB. Each point gives a row for each of its equations: use fewer points, or a "
                "smaller network."
            )
        self.jacobian = create_jacobian(self.blocks, parameters)
        self._damping_scale = (
            torch.ones_like(parameters) if damping_scale is None else damping_scale
        )
        self._cached_factor: tuple[tuple[float, float], Tensor] | None = None
        free_count, loss_rows = len(self._damping_scale), slice(self.loss_row_count)
        self._is_primal = False
        if isinstance(self.jacobian, DenseJacobian) and free_count <= len(self.residuals):
            self._is_primal, transposed = True, self.jacobian.matrix[:free_count]
            self._loss_gram = self._gram = compute_lower_gram(transposed[:, loss_rows])
            if system.regularization_terms:
                self._gram = compute_lower_gram(transposed[:, self.loss_row_count :]).add_(
                    self._loss_gram
                )
        else:
            frozen = parameters.new_zeros(len(parameters) - free_count)
            self._inverse_damping_scale = torch.cat([1 / self._damping_scale, frozen])
            gram_scale = None if damping_scale is None else self._inverse_damping_scale
            self._gram = self.jacobian.compute_gram(gram_scale)
            self._loss_gram = self._gram[loss_rows, loss_rows]

    def estimate_bytes(self, row_factor: float = 1) -> float:
        """Return the memory of a linearization with `row_factor` times as many rows."""
        return estimate_step_bytes(self.blocks, self._parameter_count, row_factor)

    def matvec(self, step: Tensor) -> Tensor:
        """Return J `step`."""
        return self.jacobian.matmat(step[:, None])[:, 0]

    def create_damped_solver(
        self,
        damping: float,
        *,
        include_regularization: bool = True,
        relative_jitter: float = 1e-14,
        tikhonov_iterations: int = 1,
    ) -> DampedSolver:
        """Return a function that maps each column r to argmin_d |r + J d|^2 + damping |d|^2.

        Args:
            damping: The Levenberg-Marquardt parameter.
            include_regularization: Whether J includes the regularization rows.
            relative_jitter: The Gram matrix's diagonal is multiplied by 1 + relative_jitter.
            tikhonov_iterations: Iterated Tikhonov steps that reuse one Cholesky factor. Their
                effect is about that of dividing `damping` by their number.
        """
        shift = damping * (self._damping_scale[:, None] if self._is_primal else 1)
        factor = self._factorize_gram(damping, relative_jitter, include_regularization)

        def apply_inverse(right_hand_side: Tensor) -> Tensor:
            solution = torch.zeros_like(right_hand_side)
            active = solution[: len(factor)]
            for _ in range(tikhonov_iterations):
                shifted = right_hand_side[: len(factor)] + shift * active
                intermediate = torch.linalg.solve_triangular(factor, shifted, upper=False)
                active[:] = torch.linalg.solve_triangular(factor.T, intermediate, upper=True)
            return solution

        def solve(residuals: Tensor) -> Tensor:
            columns = -residuals.view(len(residuals), -1)
            if not include_regularization:
                columns[self.loss_row_count :] = 0
            if self._is_primal:
                steps = apply_inverse(self.jacobian.rmatmat(columns))
            else:
                unscaled = self.jacobian.rmatmat(apply_inverse(columns))
                steps = self._inverse_damping_scale[:, None] * unscaled
            return steps.view(self._parameter_count, *residuals.shape[1:])

        return DampedSolver(solve, factor)

    def _factorize_gram(
        self, damping: float, relative_jitter: float, include_regularization: bool
    ) -> Tensor:
        """Return the Cholesky factor, whose diagonal is NaN if the factorization fails."""
        gram = self._gram if include_regularization else self._loss_gram
        # In dual form, the factor of the loss rows is the leading block of that of all rows.
        is_leading_block = not self._is_primal or gram is self._gram
        key = damping, relative_jitter
        if is_leading_block and self._cached_factor and self._cached_factor[0] == key:
            return self._cached_factor[1][: len(gram), : len(gram)]
        diagonal = gram.diagonal().clone()
        shift = damping * (self._damping_scale if self._is_primal else 1)
        gram.diagonal().mul_(1 + relative_jitter).add_(shift)
        factor, error_code = torch.linalg.cholesky_ex(gram)
        factor.diagonal().masked_fill_(error_code != 0, torch.nan)
        gram.diagonal().copy_(diagonal)
        if include_regularization:
            self._cached_factor = key, factor
        return factor
