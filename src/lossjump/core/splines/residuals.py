"""The residuals of one term on one window, and their Jacobian in the spline coefficients."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lossjump.core.pde.formula import Formula, evaluate_formula, to_formula
from lossjump.core.pde.region import make_normal_symbol
from lossjump.core.splines.basis import get_gauss_rule
from lossjump.core.splines.collocation import FEATURE_OFFSET, Collocation
from lossjump.core.splines.diffusion import DIFFUSION_FACTOR
from lossjump.core.splines.formulation import Formulation
from lossjump.core.splines.window import Window

type Scope = dict[str, Any]

_EXTRA_TIME_POINT_COUNT = 1  # beyond the number of polynomials
# A row's gain is its response to a wave with these wavenumbers, times an element's or a window's
# length.
_SPACE_WAVENUMBER, _TIME_WAVENUMBER = 2.0, 4.0
# The weights of a row, relative to one of the equations in the interior. With more on the boundary,
# an error that the mesh cannot resolve there is traded for a smooth one over the whole region.
_INITIAL_WEIGHT, _BOUNDARY_WEIGHT, _CUT_EDGE_WEIGHT = 10.0, 0.3, 0.05
_MIN_RELATIVE_GAIN = 1e-6  # of a row, relative to its condition's mean
_CHUNK_ENTRIES = 2**21  # of the local Jacobians and Gram matrices that exist at one time


class TermResiduals:
    """The weighted residuals at the points of `collocation`, at the times of `window`.

    Arrays over points have the shape (groups, m, times). `constants` has the value of each symbol
    that is no axis, normal or field. `conservation_factor` multiplies the conservation weight.

    Attributes:
        weights: The multiplier of each row, (conditions, groups, m, times).
        partials: For each condition, its weighted derivative by each field symbol in it.
        channels: For each field symbol: its field, its index in `collocation.multi_indices`, and
            the time polynomials' derivative at the times, (times, degree + 1).
    """

    def __init__(
        self,
        formulation: Formulation,
        collocation: Collocation,
        window: Window,
        constants: Mapping[str, Any],
        conservation_factor: float = 1.0,
    ) -> None:
        self.collocation, self.term, self._window = collocation, collocation.term, window
        fractions, time_weights = _create_time_rule(formulation, window, self.term.is_initial)
        space_count, axes = formulation.space_count, formulation.problem.axes
        self._known: Scope = {"t": window.start + (window.end - window.start) * fractions}
        self._known[make_normal_symbol(space_count).name] = -1.0
        for axis in range(space_count):
            self._known[axes[axis]] = collocation.points[..., axis, None]
            self._known[make_normal_symbol(axis).name] = collocation.normals[..., axis, None]
        self._known |= {DIFFUSION_FACTOR: 1.0, **constants}
        self.quadrature = collocation.weights[..., None] * time_weights
        if (subset := self.term.region.subset_level_set) is not None:
            self.quadrature *= evaluate_formula(to_formula(subset), self._known) > 0
        orders = {d.multi_index.count(space_count) for d in self.term.derivatives.values()}
        self._time_tables = {k: window.tabulate_time(fractions, k) for k in {0, *orders}}
        self.channels = {
            name: (
                field,
                collocation.multi_indices.index(collocation.get_space_part(multi_index)),
                self._time_tables[multi_index.count(space_count)],
            )
            for name, (field, multi_index) in self.term.derivatives.items()
        }
        self._is_equation = self.term.region.conditions == formulation.problem.equations
        self.weights = np.empty((len(self.term.values), *self.quadrature.shape))
        self.partials: list[dict[str, np.ndarray]] = []
        is_flux = all(multi_index for _, multi_index in self.term.derivatives.values())
        is_balance = self._is_equation or self.term.is_initial or is_flux
        self._mean_weight = formulation.conservation_weight * conservation_factor * is_balance
        self._mean_directions: np.ndarray | None = None

    def create_scope(self, coefficients: np.ndarray) -> Scope:
        """Return the value of every symbol, for the fields with `coefficients`."""
        series = self._evaluate_in_space(coefficients, self.collocation.table)
        return self._known | {
            name: _multiply_last_axis(series[:, index, :, field], table.T)
            for name, (field, index, table) in self.channels.items()
        }

    def evaluate_fields(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the fields with `coefficients` at the points, (groups, m, fields, times)."""
        series = self._evaluate_in_space(coefficients, self.collocation.table[:, :1])
        return _multiply_last_axis(series[:, 0], self._time_tables[0].T)

    def compute_residuals(self, scope: Scope) -> np.ndarray:
        """Return the weighted residuals in `scope`, in the shape of `weights`."""
        return self._emphasize_means(
            self.weights * self._evaluate_formulas(self.term.values, scope)
        )

    def compute_boundary_error(self, scope: Scope) -> float:
        """Return the RMS residual of a boundary condition in `scope`, over its gain."""
        areas = self.collocation.widths.prod(axis=1)
        squares = np.sum(self.compute_residuals(scope) ** 2, axis=(0, 2, 3))
        return float(np.sqrt(np.average(squares, weights=areas))) / _BOUNDARY_WEIGHT

    def compute_constant_partials(self, scope: Scope, index: int) -> np.ndarray:
        """Return the derivative of `compute_residuals(scope)` by the fitted constant `index`."""
        formulas = tuple(partials[index] for partials in self.term.constant_partials)
        return self._emphasize_means(self.weights * self._evaluate_formulas(formulas, scope))

    def linearize(self, scope: Scope, scales: np.ndarray, should_equilibrate: bool) -> None:
        """Set `partials` at `scope`, for coefficients in units of each field's entry of `scales`.

        With `should_equilibrate`, first set `weights` so that all rows have the same gain. For an
        elliptic equation, that gives the mesh-dependent weights of Bramble and Schatz.
        """
        self.partials = []
        for weights, formulas in zip(self.weights, self.term.partials, strict=True):
            partials = {
                name: evaluate_formula(formula, scope) * scales[self.channels[name][0]]
                for name, formula in formulas.items()
            }
            if should_equilibrate:
                weights[:] = self._compute_weights(partials)
            self.partials.append({name: weights * value for name, value in partials.items()})
        if should_equilibrate and self._mean_weight:
            directions = self.quadrature / np.where(self.weights > 0, self.weights, np.inf)
            norms = np.sqrt(np.sum(directions**2, axis=(2, 3), keepdims=True))
            self._mean_directions = directions / (norms + 1e-300)

    def multiply_jacobian(self, step: np.ndarray) -> np.ndarray:
        """Return J `step`, in the shape of `weights`."""
        scope, product = self.create_scope(step), np.zeros_like(self.weights)
        for rows, partials in zip(product, self.partials, strict=True):
            for name, partial in partials.items():
                rows += partial * scope[name]
        return self._emphasize_means(product)

    def multiply_transpose(self, rows: np.ndarray) -> np.ndarray:
        """Return J^T `rows`, in the shape of the coefficients."""
        table, shape = self.collocation.table, self._window.coefficients.shape
        series, rows = np.zeros((*table.shape[:3], *shape[1:])), self._emphasize_means(rows)
        for name, (field, index, time_table) in self.channels.items():
            pairs = zip(rows, self.partials, strict=True)
            cotangent = sum(row * partials[name] for row, partials in pairs if name in partials)
            series[:, index, :, field] += _multiply_last_axis(np.asarray(cotangent), time_table)
        transposed = table.reshape(len(table), -1, table.shape[3]).swapaxes(1, 2)
        local = transposed @ series.reshape(len(table), -1, shape[1] * shape[2])
        return np.asarray(self.collocation.scatter @ local.reshape(-1, local.shape[2])).reshape(
            shape
        )

    def iter_local_grams(self, time_basis: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield basis indices (groups, local), and J^T J on their coefficients, in chunks.

        The polynomials in time are the columns of `time_basis`, as Legendre coefficients.
        """
        table, field_count = self.collocation.table, self._window.coefficients.shape[1]
        term_count = time_basis.shape[1]
        _, derivative_count, point_count, local_count = table.shape
        row_shape = len(self.partials), self.quadrature.shape[2]
        size = local_count * field_count * term_count
        chunk_size = _CHUNK_ENTRIES // (size * max(size, self.weights[:, 0].size)) + 1
        for start in range(0, len(table), chunk_size):
            chunk = slice(start, start + chunk_size)
            basis = table[chunk].transpose(0, 2, 3, 1)
            factors = np.zeros(
                (len(basis), point_count, *row_shape, derivative_count, field_count, term_count)
            )
            for row, partials in enumerate(self.partials):
                for name, partial in partials.items():
                    field, index, time_table = self.channels[name]
                    in_time = time_table @ time_basis
                    factors[:, :, row, :, index, field] += partial[chunk, ..., None] * in_time
            factors = factors.reshape(*basis.shape[:2], -1, derivative_count, size // local_count)
            jacobian = (basis[:, :, None] @ factors).reshape(*basis.shape[:2], *row_shape, size)
            if self._mean_directions is not None:
                directions = self._mean_directions[:, chunk].transpose(1, 2, 0, 3)
                means = np.einsum("gmet,gmets->ges", directions, jacobian)
                jacobian += self._mean_weight * directions[..., None] * means[:, None, :, None]
            jacobian = jacobian.reshape(len(basis), -1, size)
            yield self.collocation.indices[chunk], jacobian.swapaxes(1, 2) @ jacobian

    def _emphasize_means(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows` with more weight on each residual's integral over each element.

        That integral is the integral form of a conservation law. The map is symmetric.
        """
        if (directions := self._mean_directions) is None:
            return rows
        means = np.sum(directions * rows, axis=(2, 3), keepdims=True)
        return rows + self._mean_weight * means * directions

    def _evaluate_in_space(self, coefficients: np.ndarray, table: np.ndarray) -> np.ndarray:
        """Return the Legendre coefficients, (groups, multi_indices, m, fields, degree + 1)."""
        local = coefficients.reshape(len(coefficients), -1).take(self.collocation.indices, axis=0)
        series = table.reshape(len(table), -1, table.shape[3]) @ local
        return series.reshape(*table.shape[:3], *coefficients.shape[1:])

    def _evaluate_formulas(self, formulas: tuple[Formula, ...], scope: Scope) -> np.ndarray:
        values = np.empty_like(self.weights)
        for rows, formula in zip(values, formulas, strict=True):
            rows[:] = evaluate_formula(formula, scope)
        return values

    def _compute_weights(self, partials: Mapping[str, Any]) -> np.ndarray:
        window, gains = self._window, np.zeros_like(self.quadrature)
        widths = self.collocation.widths
        if self._is_equation and window.mesh:
            # By its own width, a thin element would make a source along a whole line almost free.
            lengths = np.array([axis.length for axis in window.mesh])
            widths = lengths * (widths / lengths).prod(axis=1, keepdims=True) ** (1 / len(lengths))
        wavenumbers = [*(_SPACE_WAVENUMBER / widths.T[..., None, None])]
        wavenumbers.append(_TIME_WAVENUMBER / (window.end - window.start or 1.0))
        for name, partial in partials.items():
            for axis in self.term.derivatives[name].multi_index:
                partial = partial * wavenumbers[axis]
            gains += np.abs(partial)
        gains = np.maximum(gains, _MIN_RELATIVE_GAIN * np.median(gains))
        factor = _INITIAL_WEIGHT if self.term.is_initial else _BOUNDARY_WEIGHT
        if self._is_equation:
            factor = _CUT_EDGE_WEIGHT if self.collocation.rules is None else 1.0
        return factor * np.sqrt(self.quadrature) / np.where(gains > 0, gains, np.inf)


def _multiply_last_axis(array: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return `array` @ `matrix` as one matrix product, which is faster than a batch of them."""
    product = array.reshape(-1, len(matrix)) @ matrix
    return product.reshape(*array.shape[:-1], -1)


def _create_time_rule(
    formulation: Formulation, window: Window, is_initial: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the collocation times as fractions of `window`, and their quadrature weights."""
    if is_initial or window.start == window.end:
        return np.zeros(1), np.ones(1)
    fractions, weights = get_gauss_rule(window.coefficients.shape[2] + _EXTRA_TIME_POINT_COUNT)
    fractions, features = fractions.copy(), formulation.features[-1]
    # Windows end at each feature, so a time next to that end reveals it.
    rounding = 4 * np.spacing(abs(window.end)) / (window.end - window.start)
    if window.start in features:
        fractions[0] = min(fractions[0], max(FEATURE_OFFSET, rounding))
    if window.end in features:
        fractions[-1] = max(fractions[-1], 1 - max(FEATURE_OFFSET, rounding))
    return fractions, weights
