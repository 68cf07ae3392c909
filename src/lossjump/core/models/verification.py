"""Checks of a model's derivatives against finite differences of its values.

Finite differences share no derivative rule with torch's forward mode or its reverse mode, both of
which are wrong for some operations at higher orders. Each order is compared with the differences
of the order below it, so every comparison is of a first derivative.
"""

import numpy as np
import torch
from torch import Tensor

from lossjump.core.models.jets import Jets, plan_jets
from lossjump.core.models.model import DerivativeEvaluator, Model
from lossjump.core.pde.problem import PDE, Derivative
from lossjump.errors import InputError

POINT_COUNT = 8
RELATIVE_TOLERANCE = 1e-9
ABSOLUTE_TOLERANCE = 1e-11  # in the solver's units, in which each field varies by about 1
STEP_RATIO = 8
STEP_SIZES = tuple(float(STEP_RATIO) ** -power for power in range(1, 9))
# A deviation counts only above this multiple of the finite difference's own error estimate.
UNCERTAINTY_FACTOR = 100
# Zero weights are perturbed by up to this, as they would mask the derivatives of other layers.
ZERO_WEIGHT_PERTURBATION = 0.1

LINE_POINT_COUNT = 4001
REFINEMENT_POINT_COUNT = 101
REFINEMENT_COUNT = 2
# A jump keeps its size under refinement; a quadrature error shrinks below this fraction.
JUMP_PERSISTENCE = 0.1
JUMP_TOLERANCE = 1e-6  # relative to the largest value on the line


class DerivativeMismatchError(Exception):
    """Automatic differentiation disagrees with finite differences."""


def verify_derivatives(model: Model, weights: Tensor, problem: PDE) -> None:
    """Check the derivatives that `problem` uses, and their Jacobian with respect to `weights`.

    Args:
        model: The model to check.
        weights: Its weights, in float64.
        problem: The problem in the model's units.

    Raises:
        DerivativeMismatchError: A derivative is wrong. The message names it and its error.
    """
    rng = np.random.default_rng(0)
    points = weights.new_tensor(problem.sample_interior(POINT_COUNT, rng).T.copy())
    offsets = weights.new_tensor(rng.uniform(0, ZERO_WEIGHT_PERTURBATION, len(weights)))
    weights = torch.where(weights == 0, offsets, weights)
    jets = _plan_separate_channels(problem, _list_derivatives(problem))
    evaluator = model.create_evaluator(jets, weights)
    outputs = evaluator.forward(weights, points)[0]
    _verify_input_derivatives(evaluator, weights, points, outputs, jets, problem)
    _verify_jacobian(evaluator, weights, points, outputs, rng)


def _list_derivatives(problem: PDE) -> list[Derivative]:
    return list(problem.find_derivatives(*problem.equations, *problem.conditions).values())


def _plan_separate_channels(problem: PDE, derivatives: list[Derivative]) -> Jets:
    """Return jets with one channel for each of `derivatives` and for each of their lower orders."""
    return plan_jets(problem, [problem.get_symbol(*derivative) ** 2 for derivative in derivatives])[
        0
    ]


def _get_signed_steps(tensor_template: Tensor) -> Tensor:
    """Return the positive and the negative step sizes, (2, step_count)."""
    return torch.outer(tensor_template.new_tensor([1, -1]), tensor_template.new_tensor(STEP_SIZES))


def _verify_input_derivatives(
    evaluator: DerivativeEvaluator,
    weights: Tensor,
    points: Tensor,
    outputs: Tensor,
    jets: Jets,
    problem: PDE,
) -> None:
    channels = {operator[0][0]: index for index, operator in enumerate(jets.channels)}
    steps, samples = _get_signed_steps(points), {}
    for axis in {multi_index[-1] for multi_index in channels if multi_index}:
        stencil = points[..., None, None].repeat(1, 1, *steps.shape)
        stencil[axis] += steps
        # A module need not be defined outside the domain.
        outside = (stencil[axis] <= problem.low[axis]) | (stencil[axis] >= problem.high[axis])
        stencil = torch.where(outside, points[..., None, None], stencil)
        values = evaluator.forward(weights, stencil.flatten(1))[0].unflatten(-1, outside.shape)
        samples[axis] = values.masked_fill(outside, torch.nan)
    for multi_index in sorted(filter(None, channels), key=len):
        for field in range(len(problem.fields)):
            _compare_with_differences(
                str(problem.get_symbol(field, multi_index)),
                outputs[field, channels[multi_index]],
                samples[multi_index[-1]][field, channels[multi_index[:-1]]],
            )


def _verify_jacobian(
    evaluator: DerivativeEvaluator,
    weights: Tensor,
    points: Tensor,
    outputs: Tensor,
    rng: np.random.Generator,
) -> None:
    """Compare one random projection of the Jacobian, and of the gradient, over all channels."""
    cotangent = weights.new_tensor(rng.normal(size=outputs.shape))
    cotangent /= 1 + outputs.abs().amax(-1, keepdim=True)
    jacobian = weights.new_empty(len(weights), POINT_COUNT)
    evaluator.compute_jacobian(weights, evaluator.forward(weights, points)[1], cotangent, jacobian)
    gradient = evaluator.compute_gradient(weights, evaluator.forward(weights, points)[1], cotangent)
    # No weight may dominate the direction, whatever its scale.
    direction = weights.new_tensor(rng.normal(size=len(weights)))
    direction /= 1 + jacobian.nan_to_num().abs().amax(1)
    steps = _get_signed_steps(weights)
    rows = [
        (cotangent * evaluator.forward(weights + step * direction, points)[0]).sum((0, 1))
        for step in steps.flatten()
    ]
    samples = torch.stack(rows, dim=1).unflatten(1, steps.shape)
    _compare_with_differences("the Jacobian in the weights", direction @ jacobian, samples)
    total = (direction @ torch.cat(gradient))[None]
    _compare_with_differences("the gradient in the weights", total, samples.sum(0, keepdim=True))


def _compare_with_differences(name: str, derivatives: Tensor, samples: Tensor) -> None:
    """Compare `derivatives` (n,) with Richardson extrapolations of central differences.

    `samples` (n, 2, step_count) holds the function at the signed steps, or NaN where it is not
    defined. Each point uses the step size that suits it, so it tolerates a nearby kink.
    """
    estimates = (samples[:, 0] - samples[:, 1]) / (2 * samples.new_tensor(STEP_SIZES))
    # A step below the function's resolution gives exactly 0, which says nothing of the accuracy.
    is_unresolved = (estimates == 0) & (estimates.nan_to_num() != 0).any(1, keepdim=True)
    for order in (2, 4):
        estimates = estimates[:, 1:] + estimates.diff() / (STEP_RATIO**order - 1)
    deviation = (estimates - derivatives[:, None]).abs().nan_to_num(torch.inf).amin(1)
    changes = estimates.diff().abs().nan_to_num(torch.inf)
    uncertainty = changes.masked_fill(is_unresolved[:, -changes.shape[1] :], torch.inf).amin(1)
    # Under rounding noise, two estimates of one point can agree by chance.
    uncertainty = torch.maximum(uncertainty, uncertainty.median())
    if not derivatives.isfinite().all():
        raise DerivativeMismatchError(f"{name} is not finite")
    scale = estimates.nanmedian(1).values.nan_to_num().abs().max()
    tolerance = ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * scale + UNCERTAINTY_FACTOR * uncertainty
    if (deviation > tolerance).any():
        raise DerivativeMismatchError(
            f"{name} differs from finite differences by {deviation.max():.1e}, where its "
            f"magnitude is {scale:.1e}"
        )


def verify_smoothness(model: Model, weights: Tensor, problem: PDE) -> None:
    """Check along a line that each derivative that `problem` uses integrates to the one below it.

    Args:
        model: A model whose derivatives are right almost everywhere.
        weights: Its weights, in float64.
        problem: The problem in the model's units.

    Raises:
        InputError: The lower derivative has a jump.
    """
    origin = weights.new_tensor(problem.sample_interior(2, np.random.default_rng(0)).mean(0))
    for field, multi_index in (
        derivative for derivative in _list_derivatives(problem) if derivative.multi_index
    ):
        jets = _plan_separate_channels(problem, [Derivative(field, multi_index)])
        evaluator, axis = model.create_evaluator(jets, weights), multi_index[-1]
        indices = [jets.channels.index(((a, 1.0),)) for a in (multi_index[:-1], multi_index)]
        start, end = problem.low[axis], problem.high[axis]
        defects, magnitude = [], 0.0
        for count in (LINE_POINT_COUNT, *[REFINEMENT_POINT_COUNT] * REFINEMENT_COUNT):
            line = origin[:, None].repeat(1, count)
            line[axis] = torch.linspace(start, end, count, dtype=line.dtype)
            lower, upper = evaluator.forward(weights, line)[0][field, indices]
            defect = (lower.diff() - line[axis].diff() * (upper[1:] + upper[:-1]) / 2).abs()
            defects.append(defect.nan_to_num(0.0, posinf=0.0))
            magnitude = max(magnitude, float(lower.nan_to_num(0.0, 0.0, 0.0).abs().max()))
            worst_index = int(defects[-1].argmax())
            start, end = line[axis, worst_index : worst_index + 2].tolist()
        noise = (
            UNCERTAINTY_FACTOR * defects[-1].median()
            + JUMP_TOLERANCE * magnitude
            + ABSOLUTE_TOLERANCE
        )
        if defects[-1].max() > max(JUMP_PERSISTENCE * defects[0].max(), noise):
            raise InputError(
                f"The problem needs {problem.get_symbol(field, multi_index)}, but the module's "
                f"{problem.get_symbol(field, multi_index[:-1])} has jumps, as with ReLU. "
                "Autograd ignores these discontinuities, so the residual would be wrong. Use a "
                "smooth activation, such as tanh, SiLU or sin."
            )
