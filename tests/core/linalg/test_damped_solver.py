"""The damped least-squares solves of a linearization, in primal and in dual form."""

from dataclasses import replace

import pytest
import torch

from helpers import make_run
from lossjump.core.linalg.linearization import Linearization
from lossjump.core.residuals.observations import create_data_residuals
from lossjump.core.residuals.system import ResidualSystem
from lossjump.workflow.jobs.tasks import build_task


@pytest.mark.parametrize("row_count", [30, 300])
def test_damped_solver_matches_normal_equations(row_count):
    task = build_task(make_run("poisson", {"units": "scaled"}, grid={"x": row_count}))
    model, parameters = task.network.with_waves(
        task.initialize_weights(), [torch.tensor([3j]).cdouble()]
    )
    parameters[-2:] = 1
    data = create_data_residuals(replace(task, network=model), task.data.training)
    jacobian = torch.autograd.functional.jacobian(data, parameters)[:, :-2]
    damping_scale = torch.cat(
        [parameters.new_ones(len(parameters) - 4), parameters.new_tensor([5.0, 9.0])]
    )
    damping = 0.01 * damping_scale
    expected = torch.linalg.solve(
        jacobian.T @ jacobian + damping.diag(), -jacobian.T @ data(parameters)
    )
    step = Linearization(ResidualSystem(data), parameters, damping_scale).create_damped_solver(
        0.01
    )(data(parameters))
    torch.testing.assert_close(step, torch.cat([expected, parameters.new_zeros(2)]))


@pytest.mark.parametrize("row_count", [30, 300])
@pytest.mark.parametrize("include_regularization", [True, False])
def test_damped_solver_matches_iterated_tikhonov(row_count, include_regularization):
    task = build_task(make_run("poisson", {"units": "scaled"}, grid={"x": row_count}))
    parameters, data = task.initialize_weights(), create_data_residuals(task, task.data.training)
    system = ResidualSystem(
        data.select_points(slice(row_count - 9)), [data.select_points(slice(row_count - 9, None))]
    )
    active_rows = system if include_regularization else system.loss
    jacobian, expected = torch.autograd.functional.jacobian(active_rows, parameters), 0 * parameters
    for _ in range(3):
        gradient = jacobian.T @ (active_rows(parameters) + jacobian @ expected)
        expected -= torch.linalg.solve(
            jacobian.T @ jacobian + 0.01 * torch.eye(len(parameters)), gradient
        )
    linearization = Linearization(system, parameters)
    assert not linearization.create_damped_solver(0.01).has_failed()  # caches the Cholesky factor
    solve = linearization.create_damped_solver(
        0.01, include_regularization=include_regularization, tikhonov_iterations=3
    )
    torch.testing.assert_close(solve(linearization.residuals), expected)


@pytest.mark.parametrize("expected_indices", [[], [1, 4], [0, 1, 2, 3, 4]])
def test_data_rows_omit_entries_with_zero_scale(expected_indices):
    task = build_task(make_run("poisson", grid={"x": 5}))
    parameters, data = task.initialize_weights(), create_data_residuals(task, task.data.training)
    scale = torch.zeros_like(data.scale)
    scale[0, expected_indices] = 2
    expected = 2 * data.compute_differences(parameters)[0, expected_indices]
    data = replace(data, scale=scale)
    block_values = [block.values for block in data.iter_blocks(parameters)]
    torch.testing.assert_close(data(parameters), expected)
    torch.testing.assert_close(block_values, [expected] if expected_indices else [])
