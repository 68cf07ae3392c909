"""Settings without effect are reported, unless they restate their defaults."""

import pytest

from lossjump.core.defaults import SolverDefaults
from lossjump.core.unused_settings import CallScope, find_unused_settings


def find_unused_keys(settings):
    """Return the keys of `settings` that have no effect on `switch` without data."""
    defaults = SolverDefaults.from_overrides(settings, "test")
    stage = defaults.build_primary_config(0, True, "test").stage
    scope = CallScope(defaults, stage, has_module=True, has_data=False, is_sampled=False)
    return [setting.key for setting in find_unused_settings(settings, scope)]


@pytest.mark.parametrize(
    "settings",
    [
        {"samples": {"rows": 0}},
        {"samples": {"rows": 0, "noise": 0, "fields": None}},
        {"samples": {"rows": 2000}},
        {"network": {"width": 32, "activation": "tanh"}},
        {"pretrain": {"epochs": "100", "points": {"data": 800}}},
        {"switch": {"epochs": 3000, "learning_rate": "1e-4"}},
        {"branches": {"guarded": {"warmup": 0, "compress": "true"}}},
        {"branches": {"sham": {"loss": "data", "epochs": 3000}}},
    ],
)
def test_default_value_is_not_reported(settings):
    assert find_unused_keys(settings) == []


@pytest.mark.parametrize(
    ("settings", "expected_keys"),
    [
        ({"samples": {"rows": 0, "noise": 0.1}}, ["samples.noise"]),
        ({"network": {"width": 8, "depth": 4}}, ["network.width"]),
        (
            {"network": {"fourier_features": {"count": 4, "scale": 2}}},
            ["network.fourier_features.count", "network.fourier_features.scale"],
        ),
        ({"branches": {"guarded": {"optimizer": "soap", "warmup": 5, "epochs": 9}}}, []),
        ({"pretrain": {"optimizer": "adam", "epochs": 12000}}, ["pretrain.optimizer"]),
        ({"branches": {"guarded": {"warmup": 5}}}, ["branches.guarded.warmup"]),
        ({"branches": {"sham": {"loss": "model"}}}, ["branches.sham.loss"]),
        (
            {"pretrain": {"optimizer": "adam", "anneal": 0.5}},
            ["pretrain.optimizer", "pretrain.anneal"],
        ),
    ],
)
def test_non_default_value_is_reported(settings, expected_keys):
    assert find_unused_keys(settings) == expected_keys


def test_overridden_switch_optimizer_is_reported_at_its_default():
    assert find_unused_keys({"switch": {"optimizer": "adam"}}) == ["switch.optimizer"]
