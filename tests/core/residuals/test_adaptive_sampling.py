"""Importance sampling of collocation points."""

import pytest
import torch

from helpers import make_run
from lossjump.core.residuals.adaptive_sampling import (
    CANDIDATE_LIFETIME_STEPS,
    AdaptiveCollocationSampler,
    compact_batch,
    count_drawn_points,
)
from lossjump.core.residuals.sampling import UniformSampler
from lossjump.workflow.jobs.tasks import build_task


def test_candidates_accumulate_in_thin_front():
    task = build_task(make_run("burgers", {"depth": 1, "width": 1}, loss="model"))
    task = task.with_stage(points=task.config.stage.points.model_copy(update={"residual": 400}))
    parameters = task.tensor_template.new_tensor([400, 0, 0, -1, 0])  # -tanh(400 x)
    sampler, generator = AdaptiveCollocationSampler(task, 1.0), torch.Generator().manual_seed(0)
    scored_batches = []
    for _ in range(CANDIDATE_LIFETIME_STEPS + 5):
        candidates, scored_batches = sampler.update_candidates(
            parameters, generator, scored_batches
        )
    drawn = candidates.draw_points(400, generator)
    batch = compact_batch(drawn, int(count_drawn_points(drawn)))
    is_in_front = batch[0].abs() < 0.005
    assert len(scored_batches) == CANDIDATE_LIFETIME_STEPS
    assert is_in_front.sum() > 40  # a uniform sample would have 2
    assert float(batch[-1, is_in_front].sum()) == pytest.approx(0.005, rel=0.4)


def test_candidate_near_face_is_not_rounded_onto_it(monkeypatch):
    task = build_task(make_run("poisson", {"units": "scaled"}, loss="model"))
    sampler = AdaptiveCollocationSampler(task, 1.0)
    batch = task.tensor_template.new_tensor([[-1 + 1e-12] * 4 + [1 - 1e-12] * 4, [1 / 8] * 8])
    monkeypatch.setattr(UniformSampler, "sample_batch", lambda *_: batch)
    candidates, _ = sampler.update_candidates(task.initialize_weights(), torch.Generator(), [])
    assert 1 - 1e-15 < candidates.batch[0].abs().max() < 1
    assert candidates.batch.isfinite().all() and candidates.probabilities.isfinite().all()
