"""Pinned Levenberg-Marquardt runs that pass through each control rule and each termination.

Run this file as a script to regenerate the pinned values after an intended change of behaviour.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import lossjump

PINNED_PATH = Path(__file__).parents[2] / "samples" / "solver_trajectories.json"
TIMES = np.linspace(0, 1, 60)
NOISE = np.random.default_rng(0).normal(size=60)

DECAY = {"domain": {"t": [0, 1]}, "equations": "u_t = -2*u", "conditions": {"t = 0": "u = 1"}}
FITTED_DECAY = DECAY | {"equations": "u_t = -k*u", "constants": {"k": {"fit": 1}}}
BUMP = {
    "domain": {"x": [-1, 1]},
    "definitions": {"g": "1/(1 + 9*x^2)"},
    "equations": "u_xx - u^3 = diff(g, x, x) - g^3",
    "conditions": {"boundary": "u = g"},
}


def create_run(keys, steps, data=None, waves=0, depth=2, width=8, **stage):
    points = {"residual": 60, "initial": 10, "boundary": 10, "growth": stage.pop("growth", 1)}
    settings = {
        "network": {"depth": depth, "width": width, "waves": waves},
        "pretrain": {"epochs": 15} if data else None,
        "branches": {"guarded": {"points": points, **stage}},
    }
    return keys | settings, data, steps


RUNS = {
    "relaxation of both penalties": create_run(
        DECAY, 70, {"t": TIMES, "u": np.exp(-2 * TIMES) + 0.03 * np.sin(5 * TIMES)}
    ),
    "new waves": create_run(
        {
            "domain": {"x": [0, 1]},
            "equations": "u_xx = -900*sin(30*x) + 6*x",
            "conditions": {"x = 0": "u = 0", "x = 1": "u = sin(30) + 1"},
        },
        24,
        waves=8,
    ),
    "new waves under the proximal term": create_run(
        {
            "domain": {"x": [0, 1]},
            "equations": "u_xx = -80*sin(40*x)",
            "conditions": {"x = 0": "u = 0", "x = 1": "u = sin(40)/20 + 1"},
        },
        24,
        {"x": TIMES, "u": TIMES + 0.1 * NOISE},
        waves=4,
    ),
    "new waves in the data fit": create_run(
        {"domain": {"x": [0, 1]}, "equations": "u_xx = -900*u", "conditions": {"x = 0": "u = 0"}},
        3,
        {"x": TIMES, "u": np.sin(30 * TIMES) + 1e-3 * NOISE},
        waves=4,
    ),
    "more points, then a stall": create_run(BUMP, 200, width=2, growth=1.5, without="splines"),
    "narrow feature": create_run(
        DECAY | {"domain": {"t": [0, 10]}, "equations": "u_t = -u + exp(-((t - 3.7)/1e-4)^2)/1e-4"},
        24,
        width=16,
    ),
    "fit of a constant": create_run(
        FITTED_DECAY, 60, {"t": TIMES, "u": np.exp(-1.5 * TIMES) + 0.02 * NOISE}, without="search"
    ),
    "fit at a bound": create_run(
        FITTED_DECAY | {"constants": {"k": {"fit": 1, "max": 1.2}}},
        40,
        {"t": TIMES, "u": np.exp(-1.5 * TIMES) + 0.02 * NOISE},
        without="search",
    ),
    "fit after a search": create_run(
        FITTED_DECAY, 60, {"t": TIMES, "u": np.exp(-1.5 * TIMES) + 0.02 * NOISE}
    ),
    "fit of a field": create_run(
        {
            "domain": {"x": [0, 1]},
            "fields": ["u", "q"],
            "equations": "u_x = q",
            "conditions": {"x = 0": "u = 0"},
        },
        40,
        {"x": TIMES, "u": np.sin(2 * TIMES) + 0.01 * NOISE},
    ),
    "refinement that meets the tolerance": create_run(BUMP, 60, waves=4, tolerance=1e-4),
    "refinement after the last step": create_run(BUMP, 33, tolerance=1e-12),
}


def compute_trajectory(name):
    keys, data, steps = RUNS[name]
    result = lossjump.solve(lossjump.Problem(**keys), data, steps=steps, progress=False)
    verdict = result.verdict
    return {
        "model_loss": result.history["model_loss"].tolist(),
        "constants": [constant["value"] for constant in verdict["constants"].values()],
        "estimated_error": verdict["fields"]["u"]["estimated_error"],
        "outcome": {
            "converged": verdict["converged"],
            "stalled": verdict["stalled"],
            "wave_count": result.model.architecture.wave_count,
            "is_linearized": bool(result.model.architecture.mlp.base),
        },
    }


@pytest.mark.filterwarnings("ignore:too few conditions")
@pytest.mark.parametrize("name", RUNS)
def test_solve_follows_pinned_trajectory(name):
    actual, expected = compute_trajectory(name), json.loads(PINNED_PATH.read_text())[name]
    assert actual["outcome"] == expected["outcome"]
    assert actual["constants"] == pytest.approx(expected["constants"], rel=1e-4)
    # The run amplifies rounding, which differs between processors, as its loss falls.
    assert actual["model_loss"] == pytest.approx(expected["model_loss"], rel=1e-2, abs=1e-9)
    assert actual["estimated_error"] == pytest.approx(
        expected["estimated_error"], rel=0.5, abs=1e-8
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    lines = [f"{json.dumps(name)}: {json.dumps(compute_trajectory(name))}" for name in RUNS]
    PINNED_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
