"""`switch` on a `Problem` picks its optimizer by a module's size, and reports each step."""

import pytest
import torch
from torch import nn

import lossjump
from lossjump.api import switching
from lossjump.core.models import module_conversion
from pretrained_models import GRID, SOLUTION, compute_error, create_pretrained_network

DATA = {"x": GRID[:, 0].numpy(), "u": SOLUTION[:, 0].numpy()}


def create_problem(**settings):
    return lossjump.Problem(
        domain={"x": [-1, 1]},
        equations="u_xx = -36*sin(6*x)",
        conditions={"boundary": "u = sin(6*x)"},
        solution="sin(6*x)",
        branches={"guarded": {"points": {"residual": 64, "boundary": 2}}},
        **settings,
    )


def create_wrapped_network():
    """Return the pretrained network in a form that the library's own kernels do not take."""
    return nn.Sequential(create_pretrained_network())


def test_factored_jacobian_gives_steps_of_dense_one(monkeypatch):
    def compute_errors():
        result = lossjump.switch(
            create_wrapped_network(), create_problem(), steps=5, progress=False
        )
        return result.history["error"].tolist()

    dense_errors, calls = compute_errors(), []
    group_parameters = module_conversion.group_parameters
    monkeypatch.setattr(module_conversion, "MAX_UNFACTORED_SIZE", 0)
    monkeypatch.setattr(
        module_conversion,
        "group_parameters",
        lambda *arguments: calls.append(group_parameters(*arguments)) or calls[-1],
    )
    monkeypatch.setattr(switching, "MAX_DENSE_WEIGHT_COUNT", 0)
    assert compute_errors() == pytest.approx(dense_errors, rel=1e-3)
    assert calls[0].matrices == [0, 2, 4]


def test_module_too_large_for_gauss_newton_takes_guarded_soap_steps(monkeypatch):
    monkeypatch.setattr(switching, "MAX_WEIGHT_COUNT", 0)
    model = create_pretrained_network()
    result = lossjump.switch(model, create_problem(), DATA, steps=400, progress=False)
    assert result.history["learning_rate"].notna().all()
    assert result.verdict["peak_ratio"] < 3
    assert not result.verdict["converged"]
    assert compute_error(result.model) < 0.6 * compute_error(model)


@pytest.mark.parametrize("has_module", [True, False])
def test_callback_gets_each_step_and_its_model(has_module):
    outputs = {}

    def record_outputs(step, model):
        outputs[step] = model, model(GRID).detach()

    options = {"steps": 3, "progress": False, "callback": record_outputs}
    if has_module:
        result = lossjump.switch(create_pretrained_network(), create_problem(), DATA, **options)
    else:
        settings = {"network": {"width": 8, "waves": 0}, "samples": {"rows": 0}}
        result = lossjump.solve(create_problem(**settings), **options)
    assert list(outputs) == [1, 2, 3]
    torch.testing.assert_close(outputs[3][1], result.model(GRID).detach())
    first_model, first_outputs = outputs[1]
    assert torch.equal(first_model(GRID), first_outputs)
    assert not torch.equal(first_outputs, outputs[3][1])
