"""The points, weights and mixing matrices of the loss terms."""

import numpy as np
import pytest
import torch

from helpers import (
    make_run,
)
from lossjump.core.residuals.terms import LossTermBuilder
from lossjump.workflow.jobs.tasks import build_task


def test_term_points_lie_on_faces_and_fill_box():
    task = build_task(make_run("wave", loss="model", points={"residual": 5000}))
    terms = LossTermBuilder(task).build_model_terms()
    interior, left, right, initial = (
        term.sampler.sample_batch(torch.Generator()) for term in terms
    )
    assert [t.weight for t in terms] == [1, 0.5, 0.5, 1]
    assert [t.sampler.size for t in terms] == [5000, 50, 50, 100]
    np.testing.assert_allclose(interior[:2].aminmax(dim=1), [[-np.pi, 0], [np.pi, 10]], atol=0.03)
    assert (left[0] == -np.pi).all() and (right[0] == np.pi).all() and (initial[1] == 0).all()


def test_mixing_matrix_divides_sine_mode_by_frequency_power():
    task = build_task(make_run("poisson", loss="model", frequency_power=2))
    term = LossTermBuilder(task).build_model_terms()[0]
    mode = torch.sin(3 * term.sampler.sample_batch(torch.Generator())[0] / 2)
    torch.testing.assert_close(term.mixing_matrix @ mode, mode / 9)


def test_ritz_energy_on_grid_is_stationary_at_solution():
    task = build_task(make_run("poisson", grid={"x": 256}, loss="ritz", sampling="grid"))
    x, *_, quadrature_weights = (
        LossTermBuilder(task).build_model_terms()[0].sampler.sample_batch(torch.Generator())
    )
    derivative, source = (
        torch.cos(x) + 10 * torch.cos(10 * x),
        -torch.sin(x) - 100 * torch.sin(10 * x),
    )
    # The energy's derivative at the solution, towards sin(x), which changes u_x at both ends.
    assert quadrature_weights @ (
        derivative * torch.cos(x) + source * torch.sin(x)
    ) == pytest.approx(0, abs=1e-9)
