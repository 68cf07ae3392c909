"""The preconditioned generalized conjugate residual method for min |r + J d|."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lossjump.core.linalg.linearization import Linearization, LinearSolve


def iter_conjugate_residual_steps(
    linearization: Linearization, preconditioner: LinearSolve
) -> Iterator[Tensor]:
    """Yield steps d with ever smaller |r + J d|, where `linearization` holds r and J.

    A Gram matrix loses every singular value below 1e-7 of the largest, and products with J do not.
    So the damped solve serves only as the `preconditioner`.
    """
    residuals, step = linearization.residuals, linearization.residuals.new_zeros(())
    basis: list[tuple[Tensor, Tensor]] = []  # directions, and their orthonormal images under J
    while True:
        direction = preconditioner(residuals)
        image = linearization.matvec(direction)
        for previous_direction, previous_image in basis:
            overlap = previous_image @ image
            direction = direction - overlap * previous_direction
            image = image - overlap * previous_image
        if not 0 < (norm := image.norm()) < math.inf:
            return
        basis.append((direction / norm, image / norm))
        length = torch.dot(image, residuals) / norm**2
        residuals, step = residuals - length * image, step - length * direction
        yield step
