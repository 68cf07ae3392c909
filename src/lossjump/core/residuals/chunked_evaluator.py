"""Loss values and gradients of a `TermGroup`, accumulated over chunks of its points."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lossjump.core.models.kernels.fusion import compile_fused
from lossjump.core.models.mlp import MLP, MLPEvaluator
from lossjump.core.models.sparse_activation import INTERVAL_POINT_COUNT, SparseActivationMLP
from lossjump.core.residuals.chunks import (
    Chunk,
    compute_chunk_capacity,
    make_term_batches,
    split_into_chunks,
)
from lossjump.core.residuals.term_group import TermGroup
from lossjump.core.residuals.terms import LossTerm
from lossjump.core.task import Task

# Over a whole run. A fused gradient saves about 1 ns per activation, and takes 30 s to compile.
_MIN_FUSED_ACTIVATION_COUNT = 4e10
_MIN_SPARSE_WIDTH = 128  # of an MLP that is evaluated on its active neurons only
# Points in a chunk of such an MLP. It works on one interval at a time, so this only bounds memory.
_SPARSE_CHUNK_CAPACITY = 16 * INTERVAL_POINT_COUNT


class ChunkedEvaluator:
    """Evaluates `terms` for the model of `task`, at the points that were last sampled.

    `steps` is the expected number of gradient evaluations. It decides whether compiling the whole
    gradient into one fused function is worth its cost.

    Attributes:
        is_stochastic: Whether `resample_points` changes the points.
    """

    def __init__(self, task: Task, terms: Sequence[LossTerm], steps: int = 0) -> None:
        self.terms, self.term_group = terms, TermGroup(task, terms)
        self.is_stochastic = any(term.sampler.is_stochastic for term in terms)
        activations_per_point = task.config.network.width * len(self.term_group.jets.rules)
        point_count = sum(term.sampler.size for term in terms)
        self._chunk_capacity = compute_chunk_capacity(task.tensor_template, activations_per_point)
        self._chunks: list[Chunk] = []
        self._fused: Callable[..., Tensor] | None = None
        activation_count = steps * point_count * activations_per_point * task.config.network.depth
        can_fuse = task.compile and task.tensor_template.is_cpu
        evaluator = self.term_group.evaluator
        # The exact type excludes the linearized MLP, a subclass that computes another function.
        if type(evaluator) is MLPEvaluator and _should_use_sparse_activations(
            task, evaluator.mlp, point_count
        ):
            self.term_group.evaluator = SparseActivationMLP(evaluator)
            self._chunk_capacity = _SPARSE_CHUNK_CAPACITY
        elif can_fuse and activation_count >= _MIN_FUSED_ACTIVATION_COUNT:
            self.resample_points(torch.Generator())
            eager_group = TermGroup(replace(task, compile=False), terms)
            self._fused = compile_fused(
                lambda parameters, *batches: eager_group.compute_gradient(
                    parameters, make_term_batches(batches), with_loss=False
                ),
                task.initialize_weights(),
                *(batch for _, batch in self._chunks[0]),
            )

    def resample_points(self, generator: torch.Generator) -> None:
        """Sample each term's points from `generator`. Fixed points are sampled only once."""
        if self.is_stochastic or not self._chunks:
            batches = [term.sampler.sample_batch(generator) for term in self.terms]
            self._chunks = split_into_chunks(self.terms, batches, self._chunk_capacity)

    def compute_term_means(self, parameters: Tensor) -> Tensor:
        """Return each term's mean at `parameters` without its weight, (terms,)."""
        means = parameters.new_zeros(len(self.terms))
        for chunk in self._chunks:
            scopes = self.term_group.forward(parameters, chunk)[0]
            for (term_index, _), scope in zip(chunk, scopes, strict=True):
                means[term_index] += self.term_group.compute_term_mean(term_index, scope)
        return means

    def compute_gradient(self, parameters: Tensor, with_loss: bool) -> Tensor:
        """Return the loss's gradient at `parameters`, followed by the loss if `with_loss`."""
        chunk_gradients = (
            self._fused(parameters, *(batch for _, batch in chunk))
            if self._fused and not with_loss
            else self.term_group.compute_gradient(parameters, chunk, with_loss)
            for chunk in self._chunks
        )
        gradient = next(chunk_gradients)
        for chunk_gradient in chunk_gradients:
            gradient += chunk_gradient
        return gradient


def _should_use_sparse_activations(task: Task, mlp: MLP, point_count: int) -> bool:
    """Return whether `mlp` can be reduced on chunks of nearby points, and is faster that way."""
    return (
        mlp.activation == "relu3"
        and max(mlp.hidden) >= _MIN_SPARSE_WIDTH
        and len(mlp.hidden) > 1
        and mlp.embedding.size == 1
        and task.tensor_template.is_cpu
        and point_count > INTERVAL_POINT_COUNT
    )
