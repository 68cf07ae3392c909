"""All residuals of one window as one vector, and least-squares solves with their Jacobian."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator, lsqr

from lossjump.core.splines.collocation import Collocation
from lossjump.core.splines.formulation import Formulation, format_state_name
from lossjump.core.splines.preconditioners import (
    BandedCholesky,
    ModalCholesky,
    Preconditioner,
    measure_band,
)
from lossjump.core.splines.residuals import Scope, TermResiduals
from lossjump.core.splines.window import Window, find_elements
from lossjump.core.splines.work import WorkCounter, WorkLimitError

_MAX_BAND_ENTRIES = 7e7
# A time window whose exact factor costs more gets one that is split in time; and on a box, if that
# costs more too, the modal one.
_MAX_WINDOW_BAND_FLOPS, _MAX_SPLIT_BAND_FLOPS = 3e8, 1e10
# Those of LSQR. On a periodic box, the modal factor leaves no slow modes that it could stop before.
_LINEAR_TOLERANCE, _PERIODIC_TOLERANCE = 1e-3, 1e-2
# With a new, exact factor, only modes below its rounding errors remain, such as slender bending.
_THOROUGH_TOLERANCE = 1e-8
_MAX_LINEAR_ITERATIONS = 60
_CUT_DAMPING = 1e-6  # of a step, in the coefficients of the functions that reach into a cut


def evaluate_state(
    formulation: Formulation, previous: Window, collocation: Collocation
) -> dict[str, np.ndarray]:
    """Return the final state of `previous` at the points of `collocation`, by symbol name."""
    points, values = collocation.points, {}
    for order in {len(multi_index) for _, multi_index in formulation.state}:
        final = previous.get_final_state(order)
        if final.mesh == collocation.mesh:
            values[order] = collocation.table[:, 0] @ final.coefficients[collocation.indices, :, 0]
        else:
            flat = final.evaluate_in_space(points.reshape(-1, points.shape[2]))
            values[order] = flat.reshape(*points.shape[:2], -1)
    return {
        format_state_name(index): values[len(multi_index)][..., field, None]
        for index, (field, multi_index) in enumerate(formulation.state)
    }


class WindowSystem:
    """The residuals at `collocations`, for coefficients on the mesh and the times of `window`.

    Args:
        formulation: The problem.
        collocations: The points of each term. Fields are measured at those of the first.
        window: Gives the basis.
        constants: The value of each fitted constant.
        work: Counts the operations.
        previous: The window before this one, if the last term is the continuity term.
        conservation_factor: Multiplies the conservation weight of `formulation`.

    Attributes:
        terms: The residuals of each collocation.
        iteration_count: That of the last linear solve.
    """

    def __init__(
        self,
        formulation: Formulation,
        collocations: Sequence[Collocation],
        window: Window,
        constants: Mapping[str, Any],
        work: WorkCounter,
        previous: Window | None = None,
        conservation_factor: float = 1.0,
    ) -> None:
        self.formulation, self.window, self._work = formulation, window, work
        if previous:
            constants = {**constants, **evaluate_state(formulation, previous, collocations[-1])}
        self.terms = [
            TermResiduals(formulation, each, window, constants, conservation_factor)
            for each in collocations
        ]
        self.iteration_count, self._scales = 0, np.ones((window.coefficients.shape[1], 1))
        self._preconditioner: Preconditioner | None = None
        self._factor_entries, self._linear_tolerance, self._is_thorough = (
            0,
            _LINEAR_TOLERANCE,
            False,
        )
        first = collocations[0]
        volumes = self.terms[0].quadrature * np.reshape(first.widths.prod(axis=1), (-1, 1, 1))
        self._volumes = volumes / volumes.sum()
        is_cut = np.zeros(window.coefficients.shape, bool)
        for collocation in collocations:
            is_cut[collocation.indices] |= collocation.rules is None
        self._damping = _CUT_DAMPING * is_cut.ravel()
        block_size = window.coefficients[0].size
        self._product_entries = sum(
            term.collocation.table.size * (1 + block_size / 8)
            + 2 * block_size * term.collocation.indices.size
            + 4 * term.quadrature.size * (len(term.channels) + sum(map(len, term.term.partials)))
            for term in self.terms
        )

    def measure_fields(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each field's RMS and standard deviation over the window, for `coefficients`."""
        values = np.moveaxis(self.terms[0].evaluate_fields(coefficients), 2, 0)
        values, volumes = values.reshape(len(values), -1), self._volumes.ravel()
        deviations = values - (values @ volumes)[:, None]
        return np.sqrt(values**2 @ volumes), np.sqrt(deviations**2 @ volumes)

    def create_scopes(self, coefficients: np.ndarray) -> list[Scope]:
        """Return each term's symbols, for the fields with `coefficients`."""
        self._work.add_work(calls=3 * len(self.terms), entries=2 * self._product_entries)
        return [term.create_scope(coefficients) for term in self.terms]

    def compute_residuals(self, scopes: Sequence[Scope]) -> np.ndarray:
        """Return all weighted residuals in `scopes`, as one vector."""
        pairs = zip(self.terms, scopes, strict=True)
        return join_rows(term.compute_residuals(scope) for term, scope in pairs)

    def sum_squares_by_element(self, coefficients: np.ndarray) -> list[np.ndarray]:
        """Return for each axis the sum of the squared residuals in each of its elements."""
        mesh = self.window.mesh
        sums = [np.zeros_like(axis.widths) for axis in mesh]
        for term, scope in zip(self.terms, self.create_scopes(coefficients), strict=True):
            squares = np.sum(term.compute_residuals(scope) ** 2, axis=(0, 2, 3))
            elements = find_elements(mesh, term.collocation.points[:, 0])
            for axis_sums, indices in zip(sums, elements.T, strict=True):
                np.add.at(axis_sums, indices, squares)
        return sums

    def linearize(self, scopes: Sequence[Scope], scales: np.ndarray | None = None) -> None:
        """Set the Jacobian at `scopes`.

        With `scales`, the size of each field, also set the rows' weights and the preconditioner.

        Raises:
            LinAlgError: The Jacobian has no Cholesky factor.
            WorkLimitError: The factor would be too large.
        """
        if scales is not None:
            self._scales = scales[:, None]
        for term, scope in zip(self.terms, scopes, strict=True):
            term.linearize(scope, self._scales[:, 0], should_equilibrate=scales is not None)
        if scales is not None:
            self._preconditioner = None  # frees its memory
            self._preconditioner = self._create_preconditioner()
        is_exact = scales is not None and isinstance(self._preconditioner, BandedCholesky)
        self._is_thorough = is_exact and self.window.start == self.window.end

    def multiply_jacobian(self, step: np.ndarray) -> np.ndarray:
        """Return J `step`, for a change `step` of the coefficients."""
        return join_rows(term.multiply_jacobian(step / self._scales) for term in self.terms)

    def solve_step(self, residuals: np.ndarray) -> np.ndarray:
        """Return the change d of the coefficients that minimizes |`residuals` + J d|, by LSQR."""
        preconditioner, shape = self._preconditioner, self.window.coefficients.shape
        assert preconditioner
        offsets = np.cumsum([term.weights.size for term in self.terms])

        def multiply_operator(vector: np.ndarray) -> np.ndarray:
            entries = 2 * self._product_entries + self._factor_entries
            self._work.add_work(calls=2 * len(self.terms), entries=entries)
            step = preconditioner.solve(vector)
            rows = self.multiply_jacobian(step.reshape(shape) * self._scales)
            return join_rows([rows, self._damping * step])

        def multiply_transpose(vector: np.ndarray) -> np.ndarray:
            *parts, gradient = np.split(vector, offsets)
            gradient = self._damping * gradient
            for term, rows in zip(self.terms, parts, strict=True):
                gradient += term.multiply_transpose(rows.reshape(term.weights.shape)).ravel()
            return preconditioner.solve_transpose(gradient)

        target = np.concatenate([-residuals, np.zeros_like(self._damping)])
        operator = LinearOperator(
            (len(target), len(self._damping)), multiply_operator, multiply_transpose, dtype=float
        )
        tolerance = _THOROUGH_TOLERANCE if self._is_thorough else self._linear_tolerance
        norm = np.linalg.norm(target) or 1.0
        solution, _, self.iteration_count, *_ = lsqr(
            operator, target / norm, atol=tolerance, btol=0, iter_lim=_MAX_LINEAR_ITERATIONS
        )
        return norm * preconditioner.solve(solution).reshape(shape) * self._scales

    def _create_preconditioner(self) -> Preconditioner:
        """Return the exact factor if it is cheap or nothing else serves, else an approximation."""
        window, (_, field_count, term_count) = self.window, self.window.coefficients.shape
        size, width = measure_band(window.mesh, field_count * term_count)
        # Neither approximation suits a field without a time derivative, such as a pressure.
        evolves = len({field for field, _ in self.formulation.state}) == field_count
        is_slow = term_count > 1 and evolves and size * width**2 > _MAX_WINDOW_BAND_FLOPS
        is_too_large = size * width > _MAX_BAND_ENTRIES and (evolves or field_count == 1)
        is_approximate = len(window.mesh) > 1 and (is_slow or is_too_large)
        is_box = all(term.collocation.rules is not None for term in self.terms)
        is_periodic = all(axis.is_periodic for axis in window.mesh)
        can_split = term_count > 1 and size * (width / term_count) ** 2 <= _MAX_SPLIT_BAND_FLOPS
        if not (is_approximate and is_box and (is_periodic or not can_split)):
            return self._create_banded_factor(term_count if is_approximate else 1)
        self._work.add_work(entries=10 * self._product_entries)
        self._factor_entries = 0
        self._linear_tolerance = _PERIODIC_TOLERANCE if is_periodic else _LINEAR_TOLERANCE
        return ModalCholesky(self.terms, window)

    def _create_banded_factor(self, part_count: int) -> BandedCholesky:
        """Return the banded factor, in `part_count` parts for the modes in time."""
        block_size = self.window.coefficients[0].size
        size, width = measure_band(self.window.mesh, block_size)
        self._factor_entries = size * width // part_count
        if self._factor_entries > _MAX_BAND_ENTRIES:
            raise WorkLimitError
        self._work.add_work(flops=size * (width // part_count) ** 2)
        for term in self.terms:
            group_count, local_count = term.collocation.indices.shape
            column_count = local_count * block_size
            gram_entries = group_count * column_count**2 / part_count
            self._work.add_work(
                calls=3 * part_count,
                entries=5 * gram_entries + 3 * column_count * term.weights.size,
                flops=term.weights.size * column_count**2 / part_count,
            )
        return BandedCholesky(self.terms, self.window, self._damping[::block_size], part_count > 1)


def join_rows(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Return the entries of all `arrays` as one vector."""
    return np.concatenate([array.ravel() for array in arrays])
