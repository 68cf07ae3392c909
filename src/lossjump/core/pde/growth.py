"""Normal-mode analysis of the equations with frozen coefficients.

Along one axis q, a mode exp(z q + i k . other axes) solves the linearized equations if
det P(z, k) = 0, where the matrix P is their symbol. If Re z is unbounded as k grows, the mode must
be fixed by a condition on the face where it is largest. Otherwise a perturbation of the conditions
is amplified without bound, and the problem is ill-posed in Hadamard's sense.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import sympy

from lossjump.core.pde.calculus import differentiate
from lossjump.core.pde.formula import evaluate_expression
from lossjump.core.pde.functions import make_symbol
from lossjump.core.pde.problem import PDE, Derivative

# Radians per length of the domain. The growth rates at the two are compared.
WAVENUMBERS = (1e3, 1e5)
MIN_RATE_RATIO = 2.5  # between them; the slowest unbounded rate, k^(1/4), gives 3.16
MIN_GROWTH_EXPONENT = 20.0  # |Re z| times the axis's length, at the higher wavenumber
MIN_REAL_FRACTION = 1e-2  # |Re z| / |z| there, for growth that is of the principal order
ROUNDING_TOLERANCE = 1e-12  # of a polynomial's value, relative to the sum of its terms' moduli
MIN_RESIDUAL_RATIO = 1e3  # by which a computed root must be closer to a zero than a nearby point
STATE_COUNT = 12  # states about which nonlinear equations are linearized
MAX_MINOR_COUNT = 1000  # nonzero minors of one size; enough for 12 fully coupled fields
_SAMPLE_COUNT = 64

type _Linearization = list[dict[Derivative, np.ndarray]]  # by equation: each term's coefficients


def count_growing_modes(
    problem: PDE, equation_rows: Mapping[int, int], axis: int, points: np.ndarray
) -> np.ndarray:
    """Return how many modes grow without bound toward the low and the high face of `axis`.

    For nonlinear equations each count is the minimum over sampled states, so that a mode counts
    only if it grows in all of them. Fitted constants have their first guesses.

    Args:
        problem: The equations, and the conditions whose values bound the sampled states.
        equation_rows: The index of the equation of each field that is solved for.
        axis: The index of an axis.
        points: Where the coefficients are frozen, (point_count, axis_count).

    Returns:
        Integers, (point_count, 2). They are 0 where the analysis does not apply.
    """
    counts = np.zeros((len(points), 2), dtype=int)
    # A field with fewer axes has no modes that oscillate along the others.
    axes = max(map(problem.get_field_axes, equation_rows), key=len, default=())
    fields = [field for field in equation_rows if problem.get_field_axes(field) == axes]
    if axis not in axes or len(axes) == 1:
        return counts
    equations = [problem.equations[equation_rows[field]] for field in fields]
    rng = np.random.default_rng(0)
    state_count, linearization = _linearize_equations(problem, equations, points, rng)
    directions = _sample_directions(problem, axes, axis, len(points), rng).repeat(state_count, 0)
    # A dispersive wave packet crosses the domain so fast that a growth rate of lower order than
    # its frequency has a bounded effect, unless it meets the same rate again on each crossing.
    is_homogeneous = set(axes) - {axis} <= set(problem.periodic) and not any(
        differentiate(equation, name).has(*map(make_symbol, problem.axes))
        for equation in equations
        for name, term in problem.find_derivatives(equation).items()
        if term.multi_index
    )
    with np.errstate(all="ignore"):
        roots = np.stack(
            [
                _compute_roots(problem, linearization, fields, axis, wavenumber * directions)
                for wavenumber in WAVENUMBERS
            ]
        )
        for side, sign in enumerate((-1, 1)):
            ordered = np.sort(sign * roots)  # by real part
            low_rates, high_rates = ordered.real.clip(min=0)
            is_unbounded = (high_rates > MIN_GROWTH_EXPONENT) & (
                high_rates > MIN_RATE_RATIO * low_rates
            )
            if not is_homogeneous:
                low_fractions, high_fractions = np.nan_to_num(ordered.real / np.abs(ordered))
                is_unbounded &= (high_fractions > MIN_REAL_FRACTION) & (
                    MIN_RATE_RATIO * high_fractions > low_fractions
                )
            counts[:, side] = is_unbounded.sum(axis=1).reshape(-1, state_count).min(axis=1)
    return counts


def _sample_directions(
    problem: PDE, axes: tuple[int, ...], axis: int, size: int, rng: np.random.Generator
) -> np.ndarray:
    """Return unit wave vectors across `axis`, (size, axis_count). Half lie along one axis."""
    other_axes = [other for other in axes if other != axis]
    components = rng.normal(size=(size, len(other_axes)))
    components[::2] *= np.resize(np.eye(len(other_axes)), components[::2].shape)
    directions = np.zeros((size, len(problem.axes)))
    directions[:, other_axes] = components / np.linalg.norm(components, axis=1, keepdims=True)
    return directions


def _linearize_equations(
    problem: PDE, equations: list[sympy.Expr], points: np.ndarray, rng: np.random.Generator
) -> tuple[int, _Linearization]:
    """Return the number of states per point, and the coefficients at each point and state."""
    coefficients = [
        {
            term: differentiate(equation, name)
            for name, term in problem.find_derivatives(equation).items()
        }
        for equation in equations
    ]
    variables = problem.find_derivatives(*(value for row in coefficients for value in row.values()))
    state_count = STATE_COUNT if variables else 1
    size = len(points) * state_count
    scope = problem.split_coordinates(points.repeat(state_count, axis=0)) | problem.unknowns
    for name, (field, multi_index) in variables.items():
        value_range = None if multi_index else _find_prescribed_range(problem, field, rng)
        if value_range:
            scope[name.name] = rng.uniform(*value_range, size)
        else:
            # Each state is followed by its negative, so that both signs are always tried.
            scope[name.name] = np.outer(rng.normal(size=size // 2), (1, -1)).ravel()
    return state_count, [
        {term: evaluate_expression(value, scope, size) for term, value in row.items()}
        for row in coefficients
    ]


def _find_prescribed_range(
    problem: PDE, field: int, rng: np.random.Generator
) -> tuple[float, float] | None:
    """Return the range of the Dirichlet values of `field`, or None if none is nonzero."""
    name, values = problem.get_symbol(field), [np.empty(0)]
    for condition_region in problem.condition_regions:
        for condition in condition_region.conditions:
            if (
                list(problem.find_derivatives(condition)) == [name]
                and differentiate(condition, name).is_Number
            ):
                sample = problem.region.sample_points(condition_region, _SAMPLE_COUNT, rng)
                scope = problem.region.build_scope(sample) | problem.unknowns | {name.name: 0.0}
                value = -condition / differentiate(condition, name)
                values.append(evaluate_expression(value, scope, len(sample.points)))
    finite = np.concatenate(values)
    finite = finite[np.isfinite(finite)]
    return (finite.min(), finite.max()) if finite.any() else None


def _compute_roots(
    problem: PDE,
    linearization: _Linearization,
    fields: list[int],
    axis: int,
    wave_vectors: np.ndarray,
) -> np.ndarray:
    """Return the roots z of det P times the axis's length, (sample_count, degree), padded by 0."""
    span, sample_count = problem.region.span, len(wave_vectors)
    factors = 1j * wave_vectors / span
    factors[:, axis] = 1 / span[axis]
    rows = []
    for coefficients in linearization:
        terms = [
            (fields.index(field), index.count(axis), value * factors[:, list(index)].prod(axis=1))
            for (field, index), value in coefficients.items()
            if field in fields
        ]
        row_scale = np.max([np.abs(value) for *_, value in terms], axis=0)
        rows.append([(column, power, value / row_scale) for column, power, value in terms])
    determinant, moduli = _expand_determinant(rows, sample_count)
    determinant[np.abs(determinant) <= ROUNDING_TOLERANCE * moduli] = 0
    roots = np.zeros((sample_count, determinant.shape[1] - 1), dtype=complex)
    for sample in np.flatnonzero(np.isfinite(determinant).all(axis=1)):
        sample_roots = _find_nonimaginary_roots(determinant[sample, ::-1], moduli[sample, ::-1])
        roots[sample, : len(sample_roots)] = sample_roots
    return roots


def _expand_determinant(
    rows: list[list[tuple[int, int, np.ndarray]]], sample_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the determinant of a sparse matrix of polynomials in z, by Laplace expansion.

    Args:
        rows: Each row's terms, as (column, power of z, coefficient for each sample).
        sample_count: The length of those coefficients.

    Returns:
        The coefficients by ascending power, (sample_count, degree + 1), and for each the sum of
        the moduli of its terms. Both are zero if `MAX_MINOR_COUNT` is exceeded.
    """
    length = 1 + sum(max(power for _, power, _ in row) for row in rows)

    def create_zeros() -> np.ndarray:
        return np.zeros((2, sample_count, length), dtype=complex)

    # The set of columns of a minor of the first rows -> its coefficients and their moduli.
    minors = {frozenset[int](): create_zeros()}
    minors[frozenset()][:, :, 0] = 1
    for row in rows:
        next_minors: dict[frozenset[int], np.ndarray] = defaultdict(create_zeros)
        for columns, minor in minors.items():
            for column, power, value in (term for term in row if term[0] not in columns):
                sign = (-1) ** sum(other > column for other in columns)
                product = np.stack([sign * value, np.abs(value)])[:, :, None] * minor
                next_minors[columns | {column}][:, :, power:] += product[:, :, : length - power]
            if len(next_minors) > MAX_MINOR_COUNT:
                return create_zeros()[0], create_zeros()[1].real
        minors = next_minors
    determinant, moduli = minors[frozenset(range(len(rows)))]
    return determinant, moduli.real


def _find_nonimaginary_roots(coefficients: np.ndarray, moduli: np.ndarray) -> np.ndarray:
    """Return the roots of a polynomial whose real parts rounding does not explain.

    Rounding splits a multiple imaginary root by far more than the machine precision. A real part
    therefore counts only if the polynomial is clearly nonzero between the root and the imaginary
    axis. `coefficients` and `moduli` are as from `_expand_determinant`, by descending power.
    """
    try:
        roots = np.roots(coefficients)
    except np.linalg.LinAlgError:  # the monic polynomial overflows
        return np.empty(0)
    # Irrational fractions, so that the test points do not coincide with other roots.
    test_points = np.outer((1 / np.pi, 1 / np.e), roots.real) + 1j * roots.imag
    noise = ROUNDING_TOLERANCE * np.polyval(moduli, np.abs(test_points))
    noise += MIN_RESIDUAL_RATIO * np.abs(np.polyval(coefficients, roots))
    is_significant = (np.abs(np.polyval(coefficients, test_points)) > noise).any(axis=0)
    return np.asarray(roots[is_significant])
