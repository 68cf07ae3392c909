"""Interface detection on an axis whose origin is far larger than its length."""

import pytest

from lossjump.errors import InputError
from problem_builders import build_problem_from_yaml

SHIFTED_AXES = pytest.mark.parametrize(("origin", "length"), [(1e9, 1), (-3e7, 0.03), (7e14, 7e5)])


def build_shifted_problem(source, origin, length):
    """Return a Poisson problem whose `source` is a function of X, which runs from 0 to 1, and y."""
    return build_problem_from_yaml(
        "domain: {x: [x0, x0 + x1], y: [0, 1]}\nconditions: {boundary: u = 0}",
        constants={"x0": origin, "x1": length},
        definitions={"X": "(x - x0)/x1"},
        equations=f"x1^2*u_xx + u_yy = {source}",
    )


@SHIFTED_AXES
def test_interface_is_accepted_at_large_origin(origin, length):
    problem = build_shifted_problem("where(X < 0.4, 1, 3)", origin, length)
    assert len(problem.interfaces) == 1


@SHIFTED_AXES
def test_kink_on_face_is_no_interface_at_large_origin(origin, length):
    assert not build_shifted_problem("abs(X) + abs(1 - X)", origin, length).interfaces


@SHIFTED_AXES
def test_unsampled_inclusion_is_rejected_at_large_origin(origin, length):
    source = "where(X < 0.4 or (X - 0.75)^2 + (y - 0.5)^2 < 0.0001^2, 1, 3)"
    with pytest.raises(InputError, match=r", 0\.5\) of .* is too small"):
        build_shifted_problem(source, origin, length)
