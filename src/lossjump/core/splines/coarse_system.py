"""A steady problem on a small uniform mesh, with an explicit Jacobian, for global searches."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import scipy.linalg
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, eigsh

from lossjump.core.splines.adaptation import create_uniform_mesh
from lossjump.core.splines.collocation import Collocation
from lossjump.core.splines.formulation import Formulation
from lossjump.core.splines.residuals import Scope, TermResiduals
from lossjump.core.splines.resolution import Resolution
from lossjump.core.splines.system import join_rows
from lossjump.core.splines.window import Mesh, Window

MAX_SIZE = 3000  # coefficients: their Gram matrix is dense
_ELEMENT_COUNTS = {1: 24, 2: 10, 3: 4}  # along each axis, by the number of axes
_RELATIVE_JITTER, _ABSOLUTE_JITTER = 1e-13, 1e-15  # added to the Gram matrix's diagonal
_MODE_TOLERANCE = 1e-8


def create_coarse_mesh(formulation: Formulation, refinement: float = 1) -> Mesh:
    """Return a uniform mesh for `formulation`, with `refinement` times the default elements."""
    count = refinement * _ELEMENT_COUNTS[formulation.space_count]
    resolution = Resolution.from_tolerance(formulation, 1.0)
    degree, limits = resolution.space_degree, replace(resolution.mesh_limits, min_count=count)
    return create_uniform_mesh(formulation.problem, formulation.space_count, degree, limits)


def count_coefficients(formulation: Formulation, mesh: Mesh) -> int:
    """Return the number of coefficients of all fields of `formulation` on `mesh`."""
    return len(formulation.problem.fields) * math.prod(axis.size for axis in mesh)


class CoarseSystem:
    """The residuals of the steady `formulation` on `mesh`, as functions of one flat vector.

    The vector has each field's coefficients in units of its entry of `scales`.

    Attributes:
        size: The length of the vector.
        constants: The value of each fitted constant. It may be changed between calls.
    """

    def __init__(self, formulation: Formulation, mesh: Mesh, scales: np.ndarray) -> None:
        self.mesh, self.scales = mesh, scales
        self.size = count_coefficients(formulation, mesh)
        self.constants: Mapping[str, float] = formulation.problem.unknowns
        self._equations = formulation.problem.equations
        window = self.create_window(np.zeros(self.size))
        self._terms = [
            TermResiduals(formulation, Collocation(formulation, term, mesh), window, {})
            for term in formulation.terms
        ]

    def create_window(self, vector: np.ndarray) -> Window:
        """Return the fields that `vector` stands for."""
        coefficients = vector.reshape(-1, len(self.scales)) * self.scales
        return Window(self.mesh, 0.0, 0.0, coefficients[..., None])

    def flatten_window(self, window: Window) -> np.ndarray:
        """Return the vector that interpolates `window`."""
        return np.ravel(window.interpolate_on(self.mesh).coefficients[..., 0] / self.scales)

    def compute_residuals(self, vector: np.ndarray) -> np.ndarray:
        """Return the residuals at `vector`, with the weights of the last `linearize`."""
        pairs = zip(self._terms, self._create_scopes(vector), strict=True)
        return join_rows(term.compute_residuals(scope) for term, scope in pairs)

    def linearize(self, vector: np.ndarray, keep_weights: bool = False) -> None:
        """Set the Jacobian at `vector`, and unless `keep_weights`, the weights of the rows."""
        for term, scope in zip(self._terms, self._create_scopes(vector), strict=True):
            term.linearize(scope, self.scales, should_equilibrate=not keep_weights)

    def build_jacobian(self, principal_only: bool = False) -> sparse.csr_array:
        """Return the Jacobian of the last `linearize`.

        With `principal_only`, each equation keeps only its derivatives of the highest order.
        """
        blocks = []
        for term in self._terms:
            table, indices = term.collocation.table, term.collocation.indices
            is_truncated = principal_only and term.term.region.conditions == self._equations
            for partials in term.partials:
                orders = {name: len(term.term.derivatives[name].multi_index) for name in partials}
                local = np.zeros((len(table), *table.shape[2:], len(self.scales)))
                for name, partial in partials.items():
                    if not is_truncated or orders[name] == max(orders.values()):
                        field, channel, _ = term.channels[name]
                        local[..., field] += partial * table[:, channel]
                columns = indices[:, None, :, None] * len(self.scales) + np.arange(len(self.scales))
                offsets = np.arange(0, local.size + 1, local[0, 0].size)
                arrays = local.ravel(), np.broadcast_to(columns, local.shape).ravel(), offsets
                blocks.append(sparse.csr_array(arrays, shape=(len(offsets) - 1, self.size)))
        return sparse.vstack(blocks, format="csr")

    def _create_scopes(self, vector: np.ndarray) -> list[Scope]:
        coefficients = self.create_window(vector).coefficients
        return [{**term.create_scope(coefficients), **self.constants} for term in self._terms]


def factor_gram(jacobian: sparse.csr_array) -> np.ndarray:
    """Return the upper triangular R with R^T R = J^T J for `jacobian`, up to a small jitter.

    Raises:
        LinAlgError: `jacobian` is not finite.
    """
    gram = (jacobian.T @ jacobian).toarray()
    if not np.isfinite(gram).all():
        raise np.linalg.LinAlgError("the Jacobian is not finite")
    np.fill_diagonal(gram, gram.diagonal() * (1 + _RELATIVE_JITTER) + _ABSOLUTE_JITTER)
    return scipy.linalg.cholesky(gram, overwrite_a=True, check_finite=False)


def find_near_null_modes(
    jacobian: sparse.csr_array, metric: sparse.csr_array, count: int
) -> np.ndarray:
    """Return the `count` vectors v with the least |`jacobian` v| / |`metric` v|, in that order.

    They are the rows of the result, and each has the largest entry 1 in magnitude.
    """
    factor, size = factor_gram(jacobian), jacobian.shape[1]

    def solve_factor(vectors: np.ndarray, trans: str = "N") -> np.ndarray:
        return scipy.linalg.solve_triangular(factor, vectors, trans, check_finite=False)

    operator = LinearOperator(
        (size, size),
        matvec=lambda vector: solve_factor(metric.T @ (metric @ solve_factor(vector)), "T"),
        dtype=float,
    )
    _, vectors = eigsh(operator, count, which="LA", tol=_MODE_TOLERANCE, rng=0)
    modes = solve_factor(vectors).T[::-1]
    return modes / np.abs(modes).max(axis=1, keepdims=True)
