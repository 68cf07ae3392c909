"""Importance sampling of collocation points for Levenberg-Marquardt steps.

Points are denser where the network's curvature or residual is large. Their quadrature weights
compensate, so that the loss remains a mean over the domain. `sampling.py` defines a batch.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lossjump.core.pde.formula import evaluate_formula
from lossjump.core.residuals.normalization import normalize_residuals
from lossjump.core.residuals.system import PDEResiduals
from lossjump.core.residuals.term_group import TermBatch, TermGroup
from lossjump.core.residuals.terms import LossTerm, LossTermBuilder
from lossjump.core.residuals.transfers import read_tensors
from lossjump.core.residuals.unresolved_features import UnresolvedFeature, find_unresolved_features
from lossjump.core.settings import PointCounts
from lossjump.core.task import Task

CANDIDATES_PER_POINT = 2  # new candidates for each interior point of a step
CANDIDATE_LIFETIME_STEPS = 20  # steps for which a candidate can be sampled
# The point counts of a validation batch, as multiples of those of a training batch.
_VALIDATION_INTERIOR_FACTOR, _VALIDATION_CONDITION_FACTOR = 1.5, 3
_NORMALIZATION_POINT_COUNTS = PointCounts(residual=256, initial=256, boundary=256)
_SCORING_CHUNK_SIZE = 3000  # candidates in one forward pass
_MIN_SCORE = 1e-300  # keeps the mean score positive
_FACE_STRIDE = 4  # one candidate in this many is moved towards the faces


class CandidateSet(NamedTuple):
    """A `batch` of candidate points, and their unnormalized sampling `probabilities`, (n,)."""

    batch: Tensor
    probabilities: Tensor

    def draw_points(self, size: int, generator: torch.Generator) -> Tensor:
        """Return `batch` after `size` draws, by systematic resampling with `generator`.

        A point's quadrature weight is multiplied by its number of draws over its probability, so
        most weights are 0. `compact_batch` removes those points.
        """
        expected_totals = self.probabilities.cumsum(0) * (size / self.probabilities.sum())
        offset = expected_totals.new_empty(1).uniform_(generator=generator)
        totals = (expected_totals + offset).floor()
        draw_counts = totals.diff(prepend=totals.new_zeros(1))
        weights = (draw_counts * self.batch[-1] / self.probabilities).where(draw_counts > 0, 0.0)
        return torch.cat([self.batch[:-1], weights[None]])


def count_drawn_points(batch: Tensor) -> Tensor:
    """Return the number of points of `batch` whose quadrature weight is not 0, as a scalar."""
    return batch[-1].count_nonzero()


def compact_batch(batch: Tensor, drawn_count: int) -> Tensor:
    """Return the `drawn_count` points of `batch` that have a weight, with weights that sum to 1.

    The caller reads `drawn_count`, so that several batches can share one synchronization.
    """
    batch = batch[:, batch[-1].nonzero_static(size=drawn_count)[:, 0]]
    batch[-1] /= batch[-1].sum()
    return batch


class _PointSample(NamedTuple):
    """The batches of the `interior` and the `conditions`, and by term index those of `features`."""

    interior: Tensor
    conditions: list[Tensor]
    features: list[tuple[int, Tensor]]


class AdaptiveCollocationSampler:
    """Samples the training and validation points of each step on `task`.

    `sample_factor` multiplies the stage's point counts. The interior term has the index 0, and the
    condition terms follow it.

    Attributes:
        size: The number of interior points that a training batch draws.
    """

    def __init__(self, task: Task, sample_factor: float) -> None:
        self._task, problem = task, task.problem
        interior_term, *condition_terms = normalize_residuals(
            task, self._build_terms(_NORMALIZATION_POINT_COUNTS)
        )
        curvatures = tuple(
            sum(
                (problem.high[axis] - problem.low[axis]) ** 2
                * problem.get_symbol(field, (axis, axis))
                for axis, name in enumerate(problem.axes)
                if name != "t" or len(problem.axes) == 1
            )
            for field in range(len(problem.fields))
        )
        curvature_term = replace(interior_term, expressions=curvatures)
        self._scoring_group = TermGroup(task, [interior_term, curvature_term])
        self._term_groups = [TermGroup(task, [interior_term])]
        if condition_terms:
            self._term_groups.append(TermGroup(task, condition_terms))
        axes = [axis for axis in range(len(problem.axes)) if axis not in problem.periodic]
        template = task.tensor_template
        self._bounded_axes = template.new_tensor(axes, dtype=torch.long)
        self._bounds = template.new_tensor([problem.low, problem.high])[:, axes, None]
        self.resize(task, sample_factor)

    def resize(self, task: Task, sample_factor: float) -> None:
        """Use the model of `task` from now on, with `sample_factor` times the stage's points."""
        self._task, stage = task, task.config.stage
        for group in (self._scoring_group, *self._term_groups):
            group.set_task(task)
        # A step's cost depends on its rows, and each point gives one row for each equation.
        self.size = math.ceil(sample_factor * stage.points.residual / len(task.problem.equations))
        candidate_count = self.size * (CANDIDATES_PER_POINT if stage.sampling == "fresh" else 1)
        initial_count = math.ceil(sample_factor * stage.points.initial)
        boundary_count = math.ceil(sample_factor * stage.points.boundary)
        self._training_terms, self._validation_terms = (
            self._build_terms(
                PointCounts(
                    residual=candidate_count,
                    initial=factor * initial_count,
                    boundary=factor * boundary_count,
                )
            )
            for factor in (1, _VALIDATION_CONDITION_FACTOR)
        )

    def update_candidates(
        self, parameters: Tensor, generator: torch.Generator, scored_batches: list[Tensor]
    ) -> tuple[CandidateSet, list[Tensor]]:
        """Sample new interior candidates, and combine them with those of the previous steps.

        The probabilities are an equal mixture of three densities: uniform, proportional to the
        residual, and proportional to the curvature. A point appears only once in a batch, so a
        thin front needs more candidates than one step samples.

        Args:
            parameters: Where the residual and the curvature are evaluated.
            generator: The source of the new candidates.
            scored_batches: The previous steps' batches, newest first, each with its probabilities
                as an extra last row.

        Returns:
            The candidates, and the `scored_batches` for the next step.
        """
        interior_term, stage = self._training_terms[0], self._task.config.stage
        batch = interior_term.sampler.sample_batch(generator)
        is_adaptive = stage.sampling == "fresh" and "adaptive points" not in stage.without
        if is_adaptive and not interior_term.known_columns:
            batch = self._move_towards_faces(batch)
        if not is_adaptive:
            return CandidateSet(batch, batch[-1]), []
        scores = self._compute_scores(parameters, batch)
        probabilities = 1 + (scores / scores.mean(dim=1, keepdim=True)).sum(0, keepdim=True)
        newest = torch.cat([batch[:-1], batch[-1:] / batch[-1].mean(), probabilities])
        scored_batches = [newest, *scored_batches][:CANDIDATE_LIFETIME_STEPS]
        combined = torch.cat([scored.to(batch) for scored in scored_batches], dim=1)
        return CandidateSet(combined[:-1], combined[-1]), scored_batches

    def sample_residuals(
        self,
        candidates: CandidateSet,
        generator: torch.Generator,
        validation_flags: Sequence[bool],
        feature_batches: Sequence[tuple[int, Tensor]] = (),
    ) -> list[PDEResiduals]:
        """Return the residuals of the equations and conditions at several samples of new points.

        Args:
            candidates: The interior points are resampled from these.
            generator: The source of the points.
            validation_flags: For each sample, whether it has the larger size of a validation batch.
            feature_batches: For each narrow feature, its term's index and its points.
        """
        samples = [
            self._sample_points(candidates, generator, flag, feature_batches)
            for flag in validation_flags
        ]
        if self._training_terms[0].sampler.is_stochastic:
            counts = read_tensors([count_drawn_points(sample.interior) for sample in samples])
            samples = [
                sample._replace(interior=compact_batch(sample.interior, count))
                for sample, count in zip(samples, counts, strict=True)
            ]
        return [self._create_residuals(sample) for sample in samples]

    def find_worst_feature(
        self, parameters: Tensor, include_field_dependent: bool = False
    ) -> UnresolvedFeature | None:
        """Return the narrow feature with the largest error indicator at `parameters`, or None.

        `include_field_dependent` adds the features whose location depends on the solution.
        """
        # The first group has a single term, so a group's index is that of its first term.
        features = (
            feature
            for index, group in enumerate(self._term_groups)
            for feature in find_unresolved_features(
                group, parameters, index, include_field_dependent
            )
        )
        return max(
            (feature for feature in features if feature.mean_absolute_residual > 0),
            key=lambda feature: feature.error_indicator,
            default=None,
        )

    def _sample_points(
        self,
        candidates: CandidateSet,
        generator: torch.Generator,
        is_validation: bool,
        feature_batches: Sequence[tuple[int, Tensor]],
    ) -> _PointSample:
        """Return one sample of `sample_residuals`, whose interior batch is not yet compacted."""
        interior_term, *condition_terms = (
            self._validation_terms if is_validation else self._training_terms
        )
        size = int(_VALIDATION_INTERIOR_FACTOR * self.size) if is_validation else self.size
        is_stochastic = interior_term.sampler.is_stochastic
        interior = candidates.draw_points(size, generator) if is_stochastic else candidates.batch
        conditions = [term.sampler.sample_batch(generator) for term in condition_terms]
        features = []
        for term_index, batch in feature_batches:
            # Only half of the points, so that validation includes some that training did not.
            feature_candidates = CandidateSet(batch, torch.ones_like(batch[0]))
            drawn = feature_candidates.draw_points(batch.shape[1] // 2, generator)
            subsample = compact_batch(drawn, int(count_drawn_points(drawn)))
            subsample[-1] *= batch[-1].sum()
            features.append((term_index, subsample))
        return _PointSample(interior, conditions, features)

    def _create_residuals(self, sample: _PointSample) -> PDEResiduals:
        batches = [sample.interior, *sample.conditions]
        for term_index, batch in sample.features:
            batches[term_index] = torch.cat([batches[term_index], batch], dim=1)
        condition_batches = [
            TermBatch(index, batch) for index, batch in enumerate(batches[1:]) if batch.shape[1]
        ]
        batches_by_group = [[TermBatch(0, batches[0])], condition_batches]
        return PDEResiduals(list(zip(self._term_groups, batches_by_group, strict=False)))

    def _compute_scores(self, parameters: Tensor, batch: Tensor) -> Tensor:
        """Return the norms of the residual and of the curvature at each point, (2, n)."""
        scores = []
        for chunk in batch.split(_SCORING_CHUNK_SIZE, dim=1):
            (scope,), _ = self._scoring_group.forward(parameters, [TermBatch(0, chunk)])
            squared_norms = [
                sum((evaluate_formula(r.value, scope, torch) ** 2 for r in residuals), 0 * chunk[0])
                for residuals in self._scoring_group.residuals
            ]
            scores.append(torch.stack(squared_norms).sqrt())
        return torch.cat(scores, dim=1).nan_to_num(0.0, 0.0) + _MIN_SCORE

    def _move_towards_faces(self, batch: Tensor) -> Tensor:
        """Give some points the arcsine distribution, which resolves boundary layers and corners.

        The quadrature weights become inversely proportional to the mixture's density.
        """
        problem, axes, (low, high) = self._task.problem, self._bounded_axes, self._bounds
        unit_points, batch = (batch[axes] - low) / (high - low), batch.clone()
        moved = slice(None, None, _FACE_STRIDE)
        unit_points[:, moved] = torch.sin(math.pi / 2 * unit_points[:, moved]) ** 2
        # No point may be rounded onto a face, where a coefficient such as 1/r can be infinite.
        positions = low + (high - low) * unit_points
        batch[axes] = positions.clamp(low.nextafter(high), high.nextafter(low))
        arcsine_density = (math.pi**2 * unit_points * (1 - unit_points)).rsqrt().prod(0)
        batch[-1] = 1 / (_FACE_STRIDE - 1 + arcsine_density)
        if not problem.excluded_regions:
            return batch
        points = batch[: len(problem.axes)].T.cpu().numpy()
        return batch[:, torch.as_tensor(problem.contains(points, 0.0), device=batch.device)]

    def _build_terms(self, point_counts: PointCounts) -> list[LossTerm]:
        task = self._task
        terms = LossTermBuilder(task.with_stage(points=point_counts)).build_model_terms()
        redundant_name = "periodic" if task.is_exactly_periodic else None
        return [term for term in terms if term.weight and term.name != redundant_name]
