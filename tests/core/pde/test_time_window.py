"""The problem of one time window."""

import numpy as np
import pytest

from helpers import make_problem_file
from lossjump.core.pde.formula import evaluate_expression
from lossjump.core.pde.time_window import list_state_derivatives, restrict_to_window
from lossjump.io.build import build_problem

DOMAIN = {"x": [0, 1], "t": [0, 4]}
WAVE = {
    "domain": DOMAIN,
    "equations": "u_tt = u_xx + where(t > 1, 1, 0) + where(x > 0.5, 1, 0)",
    "conditions": {"t = 0": ["u = 0", "u_t = 0"], "boundary": "u = 0"},
}
TANK = {
    "domain": DOMAIN,
    "fields": {"u": ["x", "t"], "h": ["t"]},
    "equations": "u_xx = 0",
    "conditions": {"t = 0": "h = 1", "x = 0": ["u = h", "h_t = u_x"], "x = 1": "u = 0"},
}


@pytest.mark.parametrize(("keys", "expected"), [(WAVE, ["u", "u_t"]), (TANK, ["h"])])
def test_state_has_the_derivatives_below_the_highest_in_time(keys, expected):
    problem = build_problem(make_problem_file(keys))
    state = list_state_derivatives(problem)
    assert [problem.get_symbol(*derivative).name for derivative in state] == expected


def test_window_starts_from_the_given_state():
    problem = build_problem(make_problem_file(WAVE))
    window = restrict_to_window(problem, 2.0, 3.0, lambda points: points.T**2)
    (initial,) = filter(window.is_initial, window.condition_regions)
    scope = {"x": np.array([0.1, 0.5]), "u": 0.0, "u_t": 0.0}
    targets = [-evaluate_expression(condition, scope, 2) for condition in initial.conditions]
    assert initial.face == (1, 2.0)
    np.testing.assert_allclose(targets, [[0.01, 0.25], [4, 4]])
    assert len(window.condition_regions) == len(problem.condition_regions)


@pytest.mark.parametrize(("start", "end", "count"), [(0, 1, 1), (0.5, 1.5, 2), (1, 2, 1)])
def test_window_keeps_only_the_interfaces_that_cross_it(start, end, count):
    window = restrict_to_window(build_problem(make_problem_file(WAVE)), start, end, None)
    assert len(window.interfaces) == len(window.interface_level_sets) == count
