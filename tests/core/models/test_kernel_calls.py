"""Direct calls of compiled kernels, and the choice of a matrix product's library."""

import inspect

import pytest
import torch

from helpers import make_run
from lossjump.core.models.jets import VALUE_JETS, plan_jets
from lossjump.core.models.kernels import products
from lossjump.core.models.kernels.compiler import is_compiler_available
from lossjump.core.models.kernels.unwrapping import unwrap_compiled_function
from lossjump.core.models.taylor import build_taylor_rule
from lossjump.workflow.jobs.tasks import build_task


def test_compiled_rule_bypasses_runtime_wrappers(monkeypatch):
    if not is_compiler_available():
        pytest.skip("there is no C++ compiler")
    compiled, eager = (
        build_taylor_rule(VALUE_JETS, "tanh", torch.float32, torch.device("cpu"), compile)
        for compile in (True, False)
    )
    assert not inspect.isfunction(compiled.activate)
    monkeypatch.setattr("torch._inductor.output_code.CompiledFxGraph.__call__", None)
    generator = torch.Generator().manual_seed(0)
    cotangent, product = torch.randn(2, 7, 1, 19, generator=generator)
    bias = torch.randn(7, 1, generator=generator)
    h = compiled.activate(product, bias)
    torch.testing.assert_close(h, eager.activate(product, bias))
    torch.testing.assert_close(
        compiled.pull_back(cotangent, product, h, bias),
        eager.pull_back(cotangent, product, h, bias),
    )


def test_unwrap_returns_function_without_graph_unchanged():
    assert unwrap_compiled_function(torch.neg, [torch.ones(2, 3)]) is torch.neg


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
@pytest.mark.parametrize(
    ("is_intel", "shape", "uses_onednn"),
    [(False, (40, 40, 4000), True), (True, (40, 40, 4000), False), (True, (40, 4000, 40), True)],
)
def test_multiply_matrices_selects_library_by_vendor(monkeypatch, is_intel, shape, uses_onednn):
    calls = []
    monkeypatch.setattr(products, "_USE_ONEDNN", True)
    monkeypatch.setattr(products, "_IS_INTEL", is_intel)
    monkeypatch.setattr(
        torch.ops.mkldnn._linear_pointwise, "default", lambda a, t, *_: calls.append(t) or a @ t.T
    )
    a, b = torch.rand(shape[:2]), torch.rand(shape[1:])
    torch.testing.assert_close(products.multiply_matrices(a, b), a @ b)
    assert bool(calls) == uses_onednn


def test_second_order_equations_share_one_chain_rule():
    def plan_rules(name):
        problem = build_task(make_run(name)).problem
        return plan_jets(problem, problem.equations)[0].rules

    assert len({plan_rules(name) for name in ("poisson", "heat", "burgers", "diffusion")}) == 1
