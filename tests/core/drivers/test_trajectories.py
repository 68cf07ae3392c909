"""Short runs of each optimizer and loss reproduce the histories of the release of format 1.

The Gauss-Newton algorithm differs from that release's, so its pinned values are the current ones.
"""

import json
from pathlib import Path

import pytest

from helpers import get_history, make_run, train_in_memory

PINNED_PATH = Path(__file__).parents[2] / "samples" / "trajectories.json"
MODEL = {"loss": "model"}
RUNS = {
    "data": ("heat", {}),
    "data, float32": ("heat", {"precision": "float32"}),
    "data, compressed": ("poisson", {"grid": {"x": 600}, "network": {"units": "centred"}}),
    "model": ("burgers", MODEL | {"decay": {"factor": 0.5, "every": 2}, "warmup": 3}),
    "model, fixed points": ("wave", MODEL | {"sampling": "fixed"}),
    "model, relu3": ("poisson", MODEL | {"sampling": "grid", "network": {"activation": "relu3"}}),
    "model, sin": ("diffusion", MODEL | {"network": {"activation": "sin"}}),
    "model, moments kept": ("heat", MODEL | {"restart": False}),
    "anchored": ("heat", MODEL | {"weights": {"data": 10}, "anneal": 0.1}),
    "supervised": ("poisson", MODEL | {"supervised": [{"x": "1"}], "weights": {"supervised": 3}}),
    "weighted": ("heat", MODEL | {"frequency_power": 2}),
    "derivative": ("poisson", {"loss": "derivative", "derivative_weights": [0, 1, 1]}),
    "ritz": ("poisson", {"loss": "ritz"}),
    "sgd": ("heat", MODEL | {"optimizer": "sgd", "learning_rate": 1e-4}),
    "lbfgs": ("heat", MODEL | {"optimizer": "lbfgs", "sampling": "fixed", "epochs": 2}),
    "gauss-newton on data": ("heat", {"optimizer": "gauss_newton"}),
    "gauss-newton": ("burgers", MODEL | {"optimizer": "gauss_newton"}),
    "guarded": ("heat", MODEL | {"optimizer": "guarded"}),
}


def compute_trajectory(name):
    problem, settings = RUNS[name]
    shared = {key: settings[key] for key in ("precision", "grid", "network") if key in settings}
    branch = train_in_memory(
        make_run(problem, **settings), train_in_memory(make_run(problem, **shared))
    )
    return get_history(branch)[["error", "data_loss", "model_loss"]].to_numpy().ravel().tolist()


@pytest.mark.parametrize("name", RUNS)
def test_short_run_follows_pinned_trajectory(name):
    tolerance = 1e-4 if "float32" in name else 1e-7
    assert compute_trajectory(name) == pytest.approx(
        json.loads(PINNED_PATH.read_text())[name], rel=tolerance
    )
