"""One Levenberg-Marquardt step."""

import pytest
import torch

from helpers import make_run
from lossjump.core.drivers.pde_solver import PDEResidualSolver
from lossjump.workflow.jobs.tasks import build_task


@pytest.mark.parametrize("width", [3, 16], ids=["primal", "dual"])
def test_failed_factorization_keeps_parameters_and_raises_damping(monkeypatch, width):
    task = build_task(make_run("heat", {"width": width}, loss="model", optimizer="gauss_newton"))
    solver = PDEResidualSolver(task, task.initialize_weights(), {})
    method, problem = solver.method, solver.linearize(0)
    expected_damping = method.state.relative_damping * method.options.damping_factor**2
    assert not problem.linearization.create_damped_solver(1.0).has_failed()
    assert problem.linearization.create_damped_solver(-1e30).has_failed()
    # The factor is valid, so only the error code can stop the step.
    factorize = torch.linalg.cholesky_ex
    monkeypatch.setattr(
        torch.linalg, "cholesky_ex", lambda gram: (factorize(gram).L, torch.tensor(1))
    )
    assert torch.equal(method.step(problem).parameters, problem.parameters)
    assert method.state.relative_damping == pytest.approx(expected_damping)
