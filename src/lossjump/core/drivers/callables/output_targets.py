"""A Gauss-Newton step in the space of a module's outputs, for a residual on a grid.

A residual by finite differences or FFTs depends on the weights only through the outputs U of the
module's calls: r = R(U). Products with A = dR/dU never enter the network, so they are cheap, and
A d = -r can be solved iteratively. U + d then estimates the solution on the grid.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, lsqr
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lossjump.core.residuals.module_problem import ModuleProblem, are_terms_equal
from lossjump.core.residuals.output_checks import depends_on_parameters

LSQR_TOLERANCE, MAX_LSQR_ITERATIONS = 1e-8, 20_000
MAX_HALVINGS = 10  # of a step that does not lower the loss
# An output is fixed by construction, as on a boundary, if it changes by under MIN_SENSITIVITY times
# the typical change, in each of several relative perturbations of the weights.
MIN_SENSITIVITY, PERTURBATION_COUNT, PERTURBATION_SIZE = 1e-4, 2, 1e-2


class _Call(NamedTuple):
    """The arguments of one call of the module, and its result."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


class OutputSpace:
    """The outputs of the `calls` that the residual of `problem` makes, as one vector."""

    def __init__(self, problem: ModuleProblem, calls: Sequence[_Call]) -> None:
        self._problem, self._calls = problem, calls
        self._is_free = self._find_free_outputs()

    @classmethod
    def try_create(cls, problem: ModuleProblem) -> Self | None:
        """Return the output space of `problem`, or None unless its residual is a fixed R(U)."""
        calls: list[_Call] = []
        with problem.module.register_forward_hook(
            lambda _, *call: calls.append(_Call(*call)), with_kwargs=True
        ):
            terms = problem.compute_terms("probe")
        inputs = tree_leaves([(call.args, call.kwargs) for call in calls])
        # Such an input is differentiated by autograd, or is an earlier call's output.
        has_variable_input = any(torch.is_tensor(each) and each.requires_grad for each in inputs)
        has_real_outputs = all(
            torch.is_tensor(call.output) and call.output.dtype in (torch.float32, torch.float64)
            for call in calls
        )
        if not calls or has_variable_input or not has_real_outputs:
            return None
        if not are_terms_equal(terms, problem.compute_terms("other probe")):
            return None
        try:
            space = cls(problem, [call._replace(output=call.output.detach()) for call in calls])
            outputs = space.compute_outputs().detach().requires_grad_()
            rows = space._compute_rows(outputs)
            space._create_operator(outputs, rows).matvec(np.ones(len(outputs)))
        except RuntimeError:  # the residual has no second derivative, or ignores the outputs
            return None
        return None if depends_on_parameters(rows, problem.parameters) else space

    def compute_outputs(self) -> Tensor:
        """Return U at the module's current weights."""
        outputs = (self._problem.module(*call.args, **call.kwargs) for call in self._calls)
        return torch.cat([output.flatten() for output in outputs])

    def compute_targets(self) -> Tensor:
        """Return U + t d for the longest t = 2^-k that lowers the loss, or U if there is none.

        d is the shortest solution of min |r + A d|. For a linear problem, each LSQR iteration
        moves U + d closer to the solution, so stopping early cannot raise the error.
        """
        outputs = self.compute_outputs().detach().requires_grad_()
        rows = self._compute_rows(outputs)
        solution = lsqr(
            self._create_operator(outputs, rows),
            -_to_array(rows),
            atol=LSQR_TOLERANCE,
            btol=LSQR_TOLERANCE,
            conlim=math.inf,
            iter_lim=MAX_LSQR_ITERATIONS,
        )[0]
        step = self._is_free * outputs.new_tensor(solution)
        for halvings in range(MAX_HALVINGS + 1):
            targets = outputs.detach() + 0.5**halvings * step
            if self._compute_rows(targets).norm() < rows.norm():
                return targets
        return outputs.detach()

    def _compute_rows(self, outputs: Tensor) -> Tensor:
        """Return R(`outputs`), scaled so that its squares sum to the loss."""
        segments = outputs.split([call.output.numel() for call in self._calls])
        replacements = (
            segment.view(call.output.shape).to(call.output.dtype, copy=True)
            for segment, call in zip(segments, self._calls, strict=True)
        )
        with self._problem.module.register_forward_hook(lambda *_: next(replacements)):
            terms = self._problem.compute_terms("probe")
        return torch.cat([term.flatten() / math.sqrt(term.numel()) for term in terms])

    def _create_operator(self, outputs: Tensor, rows: Tensor) -> LinearOperator:
        """Return the derivative A of `rows` by `outputs`, with zero columns for fixed outputs."""
        cotangent = torch.zeros_like(rows, requires_grad=True)
        # A^T v is linear in v, so its own transposed derivative is A.
        (pullback,) = torch.autograd.grad(rows, outputs, cotangent, create_graph=True)

        def multiply(vector: np.ndarray) -> np.ndarray:
            tangent = self._is_free * outputs.new_tensor(vector)
            return _to_array(
                torch.autograd.grad(pullback, cotangent, tangent, retain_graph=True)[0]
            )

        def multiply_transposed(vector: np.ndarray) -> np.ndarray:
            (gradient,) = torch.autograd.grad(
                rows, outputs, rows.new_tensor(vector), retain_graph=True
            )
            return _to_array(self._is_free * gradient)

        return LinearOperator((len(rows), len(outputs)), multiply, multiply_transposed, dtype=float)

    @torch.no_grad()
    def _find_free_outputs(self) -> Tensor:
        """Return whether each entry of U depends on the weights."""
        parameters, outputs = self._problem.parameters, self.compute_outputs()
        originals = [parameter.clone() for parameter in parameters]
        is_free = torch.zeros_like(outputs, dtype=torch.bool)
        for _ in range(PERTURBATION_COUNT):
            for parameter in parameters:
                magnitude = float(parameter.abs().mean()) or 1.0
                parameter.add_(torch.randn_like(parameter), alpha=PERTURBATION_SIZE * magnitude)
            change = (self.compute_outputs() - outputs).abs()
            is_free |= ~(change <= MIN_SENSITIVITY * change.nanmean())
            for parameter, original in zip(parameters, originals, strict=True):
                parameter.copy_(original)
        return is_free


def _to_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()
