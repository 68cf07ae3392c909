"""Approximate eigenpairs near a guess, from a homogeneous problem's linearization about zero."""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.optimize import least_squares

from lossjump.core.pde.problem import PDE
from lossjump.core.pde.units import Units
from lossjump.core.splines.adaptation import compute_space_indicators
from lossjump.core.splines.coarse_system import (
    MAX_SIZE,
    CoarseSystem,
    count_coefficients,
    create_coarse_mesh,
    find_near_null_modes,
)
from lossjump.core.splines.formulation import Formulation
from lossjump.core.splines.window import Window

_MODE_COUNT = 8
_RESOLVED_COUNT = 3  # the nearest modes, which the mesh must resolve
_MAX_INDICATOR = 3e-3  # of a resolved mode's error, over its largest coefficient
_REFINEMENT_FACTOR = 1.6  # of the number of elements along each axis
_SHIFT = 1e-3  # of the constant's scale: the step of a finite difference
_AMPLITUDE = 1e-6  # at which a mode is evaluated, so that nonlinear terms vanish
_MAX_RANK_RATIO = 1e-7  # of a singular value that counts as zero, to the largest
_MAX_IMAGINARY_RATIO = 1e-2  # of a real eigenvalue's imaginary part, to its magnitude


@dataclass(frozen=True)
class Eigenmode:
    """An approximate eigenfunction `window`, of magnitude 1 in the fields' scales, and its `value`.

    `is_real` is False if it is the real part of a complex one.
    """

    value: float
    window: Window
    is_real: bool


def find_eigenmodes(problem: PDE, units: Units) -> tuple[list[Eigenmode], bool]:
    """Return the modes of `problem`, nearest to its guess first, and whether they are resolved.

    `problem` has one fitted constant, and zero fields solve it. `units` gives the typical sizes.
    """
    formulation, scales = Formulation(problem), np.abs(units.fields.scale)
    modes: list[Eigenmode] = []
    for level in itertools.count():
        mesh = create_coarse_mesh(formulation, _REFINEMENT_FACTOR**level)
        if count_coefficients(formulation, mesh) > MAX_SIZE:
            break
        try:
            modes = _compute_modes(problem, CoarseSystem(formulation, mesh, scales), units)
        except np.linalg.LinAlgError:  # the equations have no linearization about zero
            return [], True
        indicators = (
            np.sqrt(np.mean(indicator**2))
            for mode in modes[:_RESOLVED_COUNT]
            for indicator in compute_space_indicators(formulation, mode.window, scales)
        )
        if max(indicators, default=0) < _MAX_INDICATOR:
            return modes, True
    return modes, False


def _compute_modes(problem: PDE, system: CoarseSystem, units: Units) -> list[Eigenmode]:
    """Return the modes of `system` nearest the guess of `problem`, the real ones first.

    With the Jacobian A + (c - guess) B for the constant c, this is the Rayleigh-Ritz method on the
    vectors with the least |A v| / |B v|. Unlike shift-invert, it allows a guess on an eigenvalue.
    """
    ((name, guess),), (scale,) = problem.unknowns.items(), units.unknowns.scale
    lower, upper = problem.bounds[0] if problem.bounds else (-np.inf, np.inf)
    step = _SHIFT * scale * (1 if guess + _SHIFT * scale < upper else -1)
    jacobians: list[sparse.csr_array] = []
    for value in (guess, guess + step):
        system.constants = {name: value}
        system.linearize(np.zeros(system.size), keep_weights=bool(jacobians))
        jacobians.append(system.build_jacobian())
    jacobian, slope = jacobians[0], (jacobians[1] - jacobians[0]) / step
    if not (slope_norm := abs(slope).max()) > 0:
        return []
    basis = find_near_null_modes(jacobian, slope / slope_norm, _MODE_COUNT).T
    # A constant in a point condition alone has fewer modes than the basis has vectors.
    responses = np.linalg.norm(slope @ basis, axis=0)
    basis = basis[:, responses > _MAX_RANK_RATIO * responses.max()]
    offsets, weights = np.linalg.eig(np.linalg.lstsq(slope @ basis, -jacobian @ basis)[0])

    def compute_residuals(values: np.ndarray, vector: np.ndarray) -> np.ndarray:
        system.constants = {name: values[0]}
        return system.compute_residuals(_AMPLITUDE * vector) / (_AMPLITUDE * scale * slope_norm)

    modes = []
    for offset, vector in zip(offsets, (basis @ weights).T, strict=True):
        vector = (vector / vector[np.abs(vector).argmax()]).real
        # The equations need not be linear in the constant, as with k^2.
        fit = least_squares(
            compute_residuals, guess + step, x_scale=scale, gtol=None, args=(vector,)
        )
        is_real = abs(offset.imag) <= _MAX_IMAGINARY_RATIO * abs(guess + offset)
        if lower - abs(step) <= fit.x[0] <= upper + abs(step):
            modes.append(Eigenmode(float(fit.x[0]), system.create_window(vector), is_real))
    return sorted(modes, key=lambda mode: (not mode.is_real, abs(mode.value - guess)))
