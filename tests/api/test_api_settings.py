"""`solve` and `switch` apply or reject each setting, and `save` replaces no other problem."""

from functools import partial

import numpy as np
import pytest
import torch
import yaml
from torch import nn

import lossjump
from lossjump.core.schema import merge_mappings

DECAY = {
    "domain": {"t": [0, 1]},
    "equations": "u_t = -u",
    "conditions": {"t = 0": "u = 1"},
    "solution": "exp(-t)",
}
NO_DATA = {"samples": {"rows": 0}}
solve = partial(lossjump.solve, steps=2, progress=False)


def switch(problem):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))
    return lossjump.switch(module, problem, steps=2, progress=False)


def set_on_primary_branch(**settings):
    return {"branches": {"guarded": settings}}


@pytest.mark.parametrize(
    ("call", "settings", "message"),
    [
        (switch, {"switch": {"optimizer": "adam"}}, "set branches.guarded.optimizer"),
        (solve, {"switch": {"optimizer": "adam"}}, "set branches.guarded.optimizer"),
        (solve, {"switch": {"points": {"residual": 9}}}, "set branches.guarded.points.residual"),
        (switch, {"switch": {"learning_rate": 0.1}}, "learning_rate = 0.1.*adam and sgd"),
        (switch, {"network": {"width": 8}}, "network.width = 8.*keeps the architecture"),
        (switch, {"pretrain": {"epochs": 8}}, "already pretrained"),
        (solve, {"pretrain": {"epochs": 8}} | NO_DATA, "there are no data"),
        (solve, {"pretrain": {"weights": {"initial": 2}}}, "the loss is data"),
        (solve, {"branches": {"plain": {"epochs": 8}}}, "only `lossjump study`"),
        (solve, {"samples": {"rows": 0, "noise": 0.1}}, "samples.noise"),
        (solve, {"samples": {"rows": 9}, "solution": None}, "samples.rows"),
        (solve, set_on_primary_branch(optimizer="adam") | NO_DATA, "trained by gauss_newton"),
        (switch, set_on_primary_branch(optimizer="adam", tolerance=0.1), "applies to Gauss-Newton"),
        (
            switch,
            set_on_primary_branch(optimizer="adam", restart=False),
            "after a pretraining by adam",
        ),
        (switch, set_on_primary_branch(checkpoint_every=1), "only to runs of the pipeline"),
        (switch, set_on_primary_branch(weights={"data": 1}), "there are no data"),
        (switch, set_on_primary_branch(loss="data"), "there are no data"),
        (switch, set_on_primary_branch(sampling="grid"), "needs a grid"),
        (switch, set_on_primary_branch(scratch=True), "scratch"),
    ],
)
def test_call_rejects_setting_without_effect(call, settings, message):
    with pytest.raises(lossjump.InputError, match=message):
        call(lossjump.Problem(**DECAY | settings))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "settings",
    [
        {"switch": {"weights": {"initial": 50}}},
        {"network": {"units": "given"}},
        {"samples": {"rows": 50}},
        set_on_primary_branch(scoring={"t": 3}),
        set_on_primary_branch(optimizer="lbfgs", sampling="fixed"),
    ],
)
def test_switch_applies_accepted_setting(settings):
    default, changed = (
        switch(lossjump.Problem(**DECAY | overrides)) for overrides in ({}, settings)
    )
    assert changed.history["error"].tolist() != default.history["error"].tolist()


def test_switch_uses_optimizer_of_primary_branch():
    settings = set_on_primary_branch(optimizer="adam") | {"switch": {"learning_rate": 0.03}}
    history = switch(lossjump.Problem(**DECAY | settings)).history
    np.testing.assert_allclose(history["learning_rate"], 0.03)
    assert history["model_loss"].is_monotonic_decreasing


def test_switch_warns_about_study_settings_in_problem_file(tmp_path):
    path = tmp_path / "decay.yaml"
    settings = {"network": {"width": 8}, "switch": {"epochs": 9}, "branches": {"sham": None}}
    path.write_text(yaml.safe_dump(DECAY | settings))
    expected = switch(lossjump.Problem(**DECAY)).verdict
    with pytest.warns(UserWarning, match=r"(?s)network\.width = 8.*switch\.epochs = 9") as caught:
        assert switch(lossjump.Problem.load(path)).verdict == expected
    assert caught[0].filename == __file__

    path.write_text(yaml.safe_dump(DECAY | {"switch": {"optimizer": "adam"}}))
    with pytest.raises(lossjump.InputError, match=r"Problem.load\(path, switch=None\)"):
        switch(lossjump.Problem.load(path))
    assert switch(lossjump.Problem.load(path, switch=None)).verdict == expected


def test_save_replaces_only_checkpoint_of_same_problem(tmp_path):
    keys = DECAY | {"solution": None, "network": {"depth": 1, "width": 4}}
    solve(lossjump.Problem(**keys)).save(tmp_path)
    same_problem_result = solve(lossjump.Problem(**keys | {"equations": "u_t=-u"}), seed=1)
    same_problem_result.save(tmp_path)

    for change in ({"equations": "u_t = -2*u"}, {"conditions": {"t = 0": "u = 2"}}):
        other_problem_result = solve(lossjump.Problem(**merge_mappings(keys, change)))
        with pytest.raises(lossjump.InputError, match=r"another problem.*overwrite=True"):
            other_problem_result.save(tmp_path)
    assert torch.equal(lossjump.load(tmp_path).weights, same_problem_result.model.weights)
    other_problem_result.save(tmp_path, overwrite=True)
    assert torch.equal(lossjump.load(tmp_path).weights, other_problem_result.model.weights)

    torch.save({"weight": torch.ones(1)}, tmp_path / "checkpoint.pt")
    with pytest.raises(lossjump.InputError, match="not a lossjump checkpoint"):
        other_problem_result.save(tmp_path)
