"""A solution on one time window: B-splines in space times Legendre polynomials in time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lossjump.core.pde.grids import make_cartesian_grid
from lossjump.core.pde.problem import MultiIndex
from lossjump.core.splines.basis import SplineAxis, evaluate_legendre

type Mesh = tuple[SplineAxis, ...]  # an entry for each space axis

_CHUNK_ENTRIES = 2**22  # of the coefficients that one evaluation gathers at a time


def multiply_along_axis(matrix: np.ndarray, array: np.ndarray, axis: int) -> np.ndarray:
    """Return `array` with `matrix` applied to each of its vectors along `axis`."""
    return np.moveaxis(np.tensordot(matrix, array, (1, axis)), 0, axis)


def get_flat_indices(mesh: Mesh, elements: np.ndarray) -> np.ndarray:
    """Return the basis functions of `mesh` that are nonzero on `elements`, (n, local).

    `elements`, (n, axes), has an index along each axis. The result is in row-major order.
    """
    indices = np.zeros((len(elements), 1), int)
    for axis, column in zip(mesh, elements.T, strict=True):
        product = indices[:, :, None] * axis.size + axis.get_basis_indices(column)[:, None]
        indices = product.reshape(len(elements), -1)
    return indices


def tabulate_basis(
    mesh: Mesh, points: np.ndarray, elements: np.ndarray, multi_indices: Sequence[MultiIndex]
) -> np.ndarray:
    """Return each derivative of the functions of `get_flat_indices`, (n, derivatives, m, local).

    `points`, (n, m, axes), has m points in each of `elements`, (n, axes).
    """
    table = np.ones((len(points), len(multi_indices), points.shape[1], 1))
    for index, axis in enumerate(mesh):
        orders = [multi_index.count(index) for multi_index in multi_indices]
        coordinates, first, inverse = np.unique(points[..., index], True, True)
        owners = elements[first // points.shape[1], index]
        factors = {
            order: axis.evaluate_basis(coordinates[:, None], owners, order)[inverse, 0]
            for order in set(orders)
        }
        stacked = np.stack([factors[order] for order in orders], axis=1)
        table = (table[..., None] * stacked[..., None, :]).reshape(*table.shape[:3], -1)
    return table


def find_elements(mesh: Mesh, points: np.ndarray) -> np.ndarray:
    """Return the element of each of `points`, (n, axes), as an index along each axis of `mesh`."""
    columns = [axis.find_elements(points[:, index]) for index, axis in enumerate(mesh)]
    return np.array(columns, int).reshape(len(mesh), len(points)).T


@dataclass(frozen=True, eq=False)
class Window:
    """Fields from the time `start` to `end`. For a steady problem, the two are equal.

    Attributes:
        mesh: The B-splines along each space axis.
        coefficients: Shape (B-splines in row-major order, fields, time degree + 1).
    """

    mesh: Mesh
    start: float
    end: float
    coefficients: np.ndarray

    @property
    def tensor(self) -> np.ndarray:
        """The coefficients, with a dimension for each space axis."""
        shape = *(axis.size for axis in self.mesh), *self.coefficients.shape[1:]
        return self.coefficients.reshape(shape)

    def tabulate_time(self, fractions: np.ndarray, order: int) -> np.ndarray:
        """Return time derivative `order` of the polynomials at `fractions` of the window.

        The shape is (n, degree + 1).
        """
        values = evaluate_legendre(2 * fractions - 1, self.coefficients.shape[2] - 1, order, np).T
        return values * (2 / (self.end - self.start or 1.0)) ** order

    def evaluate_in_space(self, points: np.ndarray, multi_index: MultiIndex = ()) -> np.ndarray:
        """Return the Legendre coefficients of a space derivative at `points`, (n, space axes).

        The shape is (n, fields, degree + 1).
        """
        entry_count = self.coefficients[0].size * math.prod(axis.degree + 1 for axis in self.mesh)
        results = []
        for chunk in np.array_split(points, len(points) * entry_count // _CHUNK_ENTRIES + 1):
            elements = find_elements(self.mesh, chunk)
            table = tabulate_basis(self.mesh, chunk[:, None], elements, [multi_index])[:, 0, 0]
            local = self.coefficients[get_flat_indices(self.mesh, elements)]
            results.append(np.einsum("nl,nlft->nft", table, local))
        return np.concatenate(results)

    def evaluate(self, points: np.ndarray, multi_index: MultiIndex = ()) -> np.ndarray:
        """Return a derivative of the fields at `points`, (n, axes), as (n, fields).

        After `end`, the fields keep their last values.
        """
        space_count = len(self.mesh)
        series = self.evaluate_in_space(points[:, :space_count], multi_index)
        fractions = ((points[:, -1] - self.start) / (self.end - self.start or 1.0)).clip(0, 1)
        polynomials = self.tabulate_time(fractions, multi_index.count(space_count))
        return np.einsum("nft,nt->nf", series, polynomials)

    def get_final_state(self, order: int = 0) -> "Window":
        """Return time derivative `order` of the fields at `end`, as a window of no duration."""
        values = self.coefficients @ self.tabulate_time(np.ones(1), order).T
        return Window(self.mesh, self.end, self.end, values)

    def extend_to(self, end: float, degree: int) -> "Window":
        """Return the window of `degree` that follows this one up to `end`, and is constant."""
        values = self.get_final_state().coefficients
        return Window(self.mesh, self.end, end, np.pad(values, ((0, 0), (0, 0), (0, degree))))

    def interpolate_on(self, mesh: Mesh) -> "Window":
        """Return the interpolant of the fields on another `mesh`."""
        tensor = self.tensor
        for index, (old, new) in enumerate(zip(self.mesh, mesh, strict=True)):
            if new != old:
                points = new.greville_points
                matrix = np.linalg.solve(new.build_matrix(points), old.build_matrix(points))
                tensor = multiply_along_axis(matrix, tensor, index)
        return replace(self, mesh=mesh, coefficients=tensor.reshape(-1, *tensor.shape[-2:]))


def interpolate_values(values: np.ndarray, mesh: Mesh) -> Window:
    """Return the steady window on `mesh` that has `values`, (n, fields), at its Greville points."""
    values = values.reshape(*(axis.size for axis in mesh), -1)
    for index, axis in enumerate(mesh):
        inverse = np.linalg.inv(axis.build_matrix(axis.greville_points))
        values = multiply_along_axis(inverse, values, index)
    return Window(mesh, 0.0, 0.0, values.reshape(-1, values.shape[-1], 1))


def interpolate_function(function: Callable[[np.ndarray], np.ndarray], mesh: Mesh) -> Window:
    """Return the steady window on `mesh` that interpolates `function`, from points to fields."""
    points = make_cartesian_grid([axis.greville_points for axis in mesh])
    return interpolate_values(function(points), mesh)
