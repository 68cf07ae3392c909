"""The examples with other libraries run, and the guard removes their rise of the error."""

import os
import runpy
from unittest import mock

import pytest

from helpers import ROOT

pytestmark = pytest.mark.end_to_end


@pytest.mark.parametrize("name", ["neuraloperator_fno", "lightning_module", "deepxde_network"])
def test_example_removes_jump_and_draws_figure(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        variables = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert variables["report"].peak_ratio > 5
    assert variables["peak_ratio"] < 3
    assert variables["final_ratio"] < 1
    assert (tmp_path / f"{name}.png").is_file()
