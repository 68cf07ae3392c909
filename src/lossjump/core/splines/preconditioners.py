"""Approximate factors R with R^T R = J^T J, which precondition the least-squares solves."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import scipy.linalg
from scipy.linalg.lapack import dpbtrf, dtbtrs

from lossjump.core.splines.basis import get_gauss_rule
from lossjump.core.splines.residuals import TermResiduals
from lossjump.core.splines.window import Mesh, Window, multiply_along_axis

# Multiples of the diagonal that are added to it, in turn, until the factorization succeeds.
_RELATIVE_JITTERS = (1e-14, 1e-11, 1e-8)
# This much is added too. The rows have gains near 1, and a function in a cut may have no row.
_ABSOLUTE_JITTER = 1e-15
_START_PENALTY = 100.0  # on a time mode's initial value, relative to its slope


class Preconditioner(Protocol):
    """Applies the inverse of R, or of its transpose, to a flat vector of coefficients."""

    def solve(self, vector: np.ndarray) -> np.ndarray:
        """Return R^-1 `vector`."""

    def solve_transpose(self, vector: np.ndarray) -> np.ndarray:
        """Return R^-T `vector`."""


def _number_basis(mesh: Mesh) -> tuple[np.ndarray, int]:
    """Return a position for each basis function that keeps J^T J banded, and the band's width."""
    positions, stride, width = np.zeros([axis.size for axis in mesh], int), 1, 1
    reaches = [min(axis.size - 1, axis.degree * (1 + axis.is_periodic)) for axis in mesh]
    for index in sorted(range(len(mesh)), key=lambda index: mesh[index].size / reaches[index]):
        size = mesh[index].size
        order = np.arange(size)
        if mesh[index].is_periodic:  # folding the circle keeps its two ends adjacent
            order = np.minimum(2 * order, 2 * (size - order) - 1)
        positions += stride * order.reshape(-1, *[1] * (len(mesh) - 1 - index))
        width, stride = width + stride * reaches[index], stride * size
    return positions.ravel(), width


def measure_band(mesh: Mesh, block_size: int) -> tuple[int, int]:
    """Return the size and bandwidth of J^T J, for `block_size` unknowns per B-spline of `mesh`."""
    positions, width = _number_basis(mesh)
    return len(positions) * block_size, width * block_size


class BandedCholesky:
    """The factor for `terms` on `window`, with `damping`^2 added for each basis function in space.

    It is exact unless `should_split_time`. Then it omits the coupling between the eigenfunctions of
    the second derivative in time, which divides its cost by the square of their number.

    Raises:
        LinAlgError: The matrix is not positive definite, or not finite.
    """

    def __init__(
        self,
        terms: Sequence[TermResiduals],
        window: Window,
        damping: np.ndarray,
        should_split_time: bool,
    ) -> None:
        _, field_count, term_count = self._shape = window.coefficients.shape
        self._time_basis = _compute_time_modes(window) if should_split_time else np.eye(term_count)
        self._part_count = term_count if should_split_time else 1
        block_size = field_count * term_count // self._part_count
        positions = _number_basis(window.mesh)[0][:, None] * block_size + np.arange(block_size)
        self._positions, self._order = positions.ravel(), np.argsort(positions.ravel())
        shift = _ABSOLUTE_JITTER + damping.repeat(block_size)[self._order] ** 2
        self._factors = [
            _factorize_band(
                terms, positions, measure_band(window.mesh, block_size)[1], basis, shift
            )
            for basis in np.split(self._time_basis, self._part_count, axis=1)
        ]

    def solve(self, vector: np.ndarray) -> np.ndarray:
        """Return R^-1 `vector`."""
        parts = [
            dtbtrs(factor, part, uplo="L", trans="T")[0][self._positions]
            for factor, part in zip(
                self._factors, vector.reshape(self._part_count, -1), strict=True
            )
        ]
        modal = np.stack(parts, axis=1).reshape(-1, self._shape[2])
        return (modal @ self._time_basis.T).ravel()

    def solve_transpose(self, vector: np.ndarray) -> np.ndarray:
        """Return R^-T `vector`."""
        modal = vector.reshape(-1, self._shape[2]) @ self._time_basis
        pairs = zip(self._factors, modal.reshape(-1, self._part_count).T, strict=True)
        return np.concatenate([dtbtrs(f, part[self._order], uplo="L")[0] for f, part in pairs])


def _factorize_band(
    terms: Sequence[TermResiduals],
    positions: np.ndarray,
    width: int,
    time_basis: np.ndarray,
    shift: np.ndarray,
) -> np.ndarray:
    """Return the Cholesky factor of J^T J + diag(`shift`), in LAPACK's lower band storage."""
    for jitter in _RELATIVE_JITTERS:
        band = np.zeros(positions.size * width)
        for term in terms:
            for indices, grams in term.iter_local_grams(time_basis):
                local = positions[indices].reshape(len(indices), -1)
                rows, columns = local[:, :, None], local[:, None]
                is_lower = rows >= columns
                np.add.at(band, (columns * (width - 1) + rows)[is_lower], grams[is_lower])
        band[::width] += jitter * band[::width] + shift
        factor, status = dpbtrf(band.reshape(-1, width).T, lower=1, overwrite_ab=1)
        if not status:
            return np.asarray(factor)
    raise np.linalg.LinAlgError("the normal equations are not positive definite")


def _compute_time_modes(window: Window) -> np.ndarray:
    """Return the eigenfunctions of -u'' on `window` that vanish at its start, and one more.

    They are the columns, as Legendre coefficients.
    """
    fractions, weights = get_gauss_rule(window.coefficients.shape[2])
    values = np.sqrt(weights)[:, None] * window.tabulate_time(fractions, 0)
    slopes = np.sqrt(weights)[:, None] * window.tabulate_time(fractions, 1)
    slopes = np.vstack(
        [
            slopes * (window.end - window.start),
            _START_PENALTY * window.tabulate_time(np.zeros(1), 0),
        ]
    )
    return scipy.linalg.eigh(slopes.T @ slopes, values.T @ values)[1]


class ModalCholesky:
    """The factor for `terms` on `window` if their coefficients were constant in space.

    This is the fast diagonalization method: the eigenfunctions of the second derivative along each
    axis then almost decouple J^T J, into one block over fields and time for each mode.

    Raises:
        LinAlgError: A block is not positive definite.
    """

    def __init__(self, terms: Sequence[TermResiduals], window: Window) -> None:
        self._shape = (*(axis.size for axis in window.mesh), -1)
        self._modes = []
        for index in range(len(window.mesh)):
            mass, stiffness = (self._tabulate_axis(terms[0], index, order) for order in (0, 2))
            self._modes.append(scipy.linalg.eigh(stiffness.T @ stiffness, mass.T @ mass)[1])
        blocks = sum(self._compute_blocks(term, window) for term in terms if term.collocation.rules)
        identity = np.eye(window.coefficients[0].size)
        blocks = blocks * (1 + _RELATIVE_JITTERS[1] * identity) + _ABSOLUTE_JITTER * identity
        self._inverse_factors = np.linalg.inv(np.linalg.cholesky(blocks))

    def solve(self, vector: np.ndarray) -> np.ndarray:
        """Return R^-1 `vector`."""
        tensor = np.vecmat(vector.reshape(len(self._inverse_factors), -1), self._inverse_factors)
        tensor = tensor.reshape(self._shape)
        for index, modes in enumerate(self._modes):
            tensor = multiply_along_axis(modes, tensor, index)
        return tensor.ravel()

    def solve_transpose(self, vector: np.ndarray) -> np.ndarray:
        """Return R^-T `vector`."""
        tensor = vector.reshape(self._shape)
        for index, modes in enumerate(self._modes):
            tensor = multiply_along_axis(modes.T, tensor, index)
        factors = self._inverse_factors
        return np.matvec(factors, tensor.reshape(len(factors), -1)).ravel()

    @staticmethod
    def _tabulate_axis(term: TermResiduals, index: int, order: int) -> np.ndarray:
        """Return the weighted derivative `order` along axis `index`, in units of each element."""
        assert term.collocation.rules
        axis, rule = term.collocation.mesh[index], term.collocation.rules[index]
        coordinates = rule.coordinates.ravel()
        factors = (
            np.sqrt(rule.weights.ravel()) * axis.widths[axis.find_elements(coordinates)] ** order
        )
        return factors[:, None] * axis.build_matrix(coordinates, order)

    def _compute_blocks(self, term: TermResiduals, window: Window) -> np.ndarray:
        """Return the part of each mode's block that `term` contributes, (modes, block, block)."""
        collocation, (_, field_count, term_count) = term.collocation, window.coefficients.shape
        names, time_count = list(term.channels), term.quadrature.shape[2]
        symbols = np.ones((len(names), *self._shape[:-1]), complex)
        time_tables = np.zeros((len(names), time_count, field_count, term_count))
        partials = np.zeros((time_count, len(names), *term.weights.shape[:3]))
        for row, name in enumerate(names):
            field, channel, time_table = term.channels[name]
            time_tables[row, :, field] = time_table
            multi_index = collocation.multi_indices[channel]
            for index, modes in enumerate(self._modes):
                order = multi_index.count(index)
                norms = np.linalg.norm(self._tabulate_axis(term, index, order) @ modes, axis=0)
                symbols[row] *= 1j**order * norms.reshape(-1, *[1] * (len(self._modes) - 1 - index))
            widths = collocation.widths[:, list(multi_index)].prod(axis=1)[:, None]
            for condition, values in enumerate(term.partials):
                if name in values:
                    partials[:, row, condition] = np.moveaxis(values[name], 2, 0) / widths
        partials = partials.reshape(time_count, len(names), -1)
        moments = partials @ partials.swapaxes(1, 2) / len(collocation.widths)
        time_tables = time_tables.reshape(len(names), time_count, -1)
        pair_blocks = np.einsum("tab,ati,btj->abij", moments, time_tables, time_tables)
        symbols = symbols.reshape(len(names), math.prod(self._shape[:-1])).T
        return np.tensordot((symbols.conj()[:, :, None] * symbols[:, None]).real, pair_blocks, 2)
