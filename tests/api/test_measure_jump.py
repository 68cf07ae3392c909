"""`measure_jump` reports what a plain loop does, for either kind of problem."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import lossjump
from lossjump.analysis.gridding import arrange_grid_outputs, arrange_point_outputs
from pretrained_models import (
    GRID,
    SOLUTION,
    compute_error,
    compute_loss,
    create_pretrained_network,
    create_problem,
    flatten_parameters,
)

measure_jump = partial(lossjump.measure_jump, progress=False)
EQUATIONS = {
    "domain": {"x": [-1, 1]},
    "equations": "u_xx = -36*sin(6*x)",
    "conditions": {"boundary": "u = sin(6*x)"},
    "switch": {"points": {"residual": 64, "boundary": 2}},
}


def test_report_matches_plain_loop(tmp_path):
    model = create_pretrained_network()
    initial_parameters = flatten_parameters(model)
    report = measure_jump(model, create_problem(), learning_rate=3e-4, steps=200)
    assert torch.equal(flatten_parameters(model), initial_parameters)

    optimizer, errors = torch.optim.Adam(model.parameters(), 3e-4), [compute_error(model)]
    for _ in range(200):
        optimizer.zero_grad()
        compute_loss(model).backward()
        optimizer.step()
        errors.append(compute_error(model))
    np.testing.assert_allclose(report.history["error"], errors, rtol=1e-3)
    assert report.peak_ratio == pytest.approx(max(errors) / errors[0], rel=1e-3)
    assert report.jumped is True
    assert report.control_ratio < 2 < 10 < report.sustained_ratio <= report.peak_ratio
    assert {0, int(np.argmax(errors)), 200} <= set(report.spectrum["epoch"])
    figure = report.plot(tmp_path / "jump.png", guarded=errors)
    assert len(figure.axes) == 3
    assert (tmp_path / "jump.png").stat().st_size > 10_000


def test_data_loss_as_residual_does_not_jump():
    problem = create_problem(residual=lambda model: model(GRID) - SOLUTION)
    assert measure_jump(create_pretrained_network(), problem, steps=120).jumped is False


def test_report_without_truth_gives_drift():
    problem = create_problem(target=None, data_loss=None, validation_mse=1e-4)
    optimizer = partial(torch.optim.SGD, lr=1e-5)
    report = measure_jump(create_pretrained_network(), problem, steps=20, optimizer=optimizer)
    assert report.metric == "drift"
    assert report.peak_ratio == pytest.approx(report.history["drift"].max() / 1e-4)
    assert report.jumped is None
    assert "no truth" in str(report)
    assert "drift" in report.plot().get_suptitle()


def test_spectrum_follows_coordinates_of_shuffled_points():
    points = GRID[torch.randperm(len(GRID), generator=torch.manual_seed(0))]
    model = create_pretrained_network()
    target = model(points).detach() + 0.25 * (3 * torch.pi * points).sin()
    problem = create_problem(predict=lambda module: module(points), target=target)
    spectrum = measure_jump(model, problem, steps=1).spectrum.query("epoch == 0")
    expected = 0.25 * (spectrum["frequency"] == 3)
    np.testing.assert_allclose(spectrum["amplitude"], expected, atol=1e-5)


def test_outputs_without_coordinates_have_no_spectrum():
    problem = create_problem(predict=lambda model: model.forward(GRID))
    report = measure_jump(create_pretrained_network(), problem, steps=1)
    assert report.spectrum.empty
    assert len(report.plot().axes) == 1


def test_gridding_finds_lines_of_operator_and_of_product_grid():
    assert arrange_grid_outputs((2, 10, 3))[:, 0].tolist() == list(range(0, 30, 3))
    assert arrange_grid_outputs((100, 3)) is None
    t, x = np.meshgrid([0.0, 1.0, 2.0], np.linspace(0, 1, 12), indexing="ij")
    indices = arrange_point_outputs(np.column_stack([x.ravel(), t.ravel()]), field_count=2)
    np.testing.assert_array_equal(indices, 2 * np.arange(36).reshape(3, 12).T)


@pytest.mark.parametrize("has_solution", [True, False])
def test_problem_with_equations_jumps(has_solution):
    problem = lossjump.Problem(**EQUATIONS, solution="sin(6*x)" if has_solution else None)
    data = {"x": GRID[:, 0].numpy(), "u": SOLUTION[:, 0].numpy()}
    report = measure_jump(create_pretrained_network(), problem, data, steps=40)
    assert report.metric == ("error" if has_solution else "drift")
    assert report.peak_ratio > 10
    assert report.history["model_loss"].iloc[-5:].mean() < report.history["model_loss"][:5].mean()
    assert not report.spectrum.empty


def test_diverging_run_raises():
    optimizer = partial(torch.optim.SGD, lr=1e6)
    with pytest.raises(lossjump.LossjumpError, match="NaN or infinite"):
        measure_jump(create_pretrained_network(), create_problem(), optimizer=optimizer)


@pytest.mark.parametrize(
    "options",
    [
        {"steps": 0},
        {"learning_rate": -1},
        {"optimizer": "adam"},
        {"optimizer": lambda _: torch.optim.Adam(nn.Linear(1, 1).parameters())},
    ],
)
def test_invalid_argument_is_refused(options):
    with pytest.raises(lossjump.InputError, match=next(iter(options))):
        measure_jump(create_pretrained_network(), create_problem(), **options)
