"""Connected components of cuts and interfaces that are too small to be sampled."""

import numpy as np
import pytest

from lossjump.errors import InputError
from problem_builders import SQUARE_DOMAIN, build_problem_from_yaml

LAPLACE = SQUARE_DOMAIN + "equations: laplace(u) = 0\nconditions: {boundary: u = 0}"
# Squared distances from the centers of two holes.
LEFT_R2, RIGHT_R2 = "(x - 0.3)^2 + (y - 0.5)^2", "(x - 0.75)^2 + (y - 0.5)^2"


@pytest.mark.parametrize(
    "inequality",
    [
        f"{LEFT_R2} < 0.1^2 or {RIGHT_R2} < 0.0002^2",
        f"{LEFT_R2} < 0.1^2 or {RIGHT_R2} < 1e-12",
        f"min(({LEFT_R2})/0.1^2, ({RIGHT_R2})/0.0002^2) < 1",
        f"({LEFT_R2} - 0.1^2)*({RIGHT_R2} - 0.0002^2) < 0",
        f"({LEFT_R2} < 0.1^2 or ({RIGHT_R2})/0.0002^2 < 1) and y > 0.45",
        f"{LEFT_R2} < 0.1^2 or abs(x - 0.75) < 1e-4 and abs(y - 0.5) < 1e-4",
    ],
)
def test_cut_with_unsampled_component_is_rejected(inequality):
    with pytest.raises(InputError, match=r"piece at x = 0\.7[45]\d*, y = 0\.[45]\d* is too small"):
        build_problem_from_yaml(LAPLACE, cut={"holes": inequality})


@pytest.mark.parametrize(
    "cuts",
    [
        {"holes": f"{LEFT_R2} < 0.1^2 or {RIGHT_R2} < 0.005^2"},
        {"large": f"{LEFT_R2} < 0.1^2", "small": f"{RIGHT_R2} < 0.002^2"},
    ],
)
def test_accepted_small_hole_is_sampled(cuts):
    problem = build_problem_from_yaml(LAPLACE, cut=cuts)
    region = problem.condition_regions[-1]
    points = problem.region.sample_points(region, 200, np.random.default_rng(0)).points
    assert (np.hypot(points[:, 0] - 0.75, points[:, 1] - 0.5) < 0.006).sum() >= 3


@pytest.mark.parametrize(
    "cuts",
    [
        {"holes": f"{RIGHT_R2} < 0.1^2 or {RIGHT_R2} < 0.0002^2"},
        {"holes": f"{LEFT_R2} < 0.1^2 or {RIGHT_R2} < 0.0002^2", "cover": "x > 0.7"},
        {"holes": f"{LEFT_R2} < 0.1^2 or abs(x - y - 0.3) < 0.002 and 0.2 < y < 0.6"},
    ],
)
def test_covered_or_elongated_component_is_accepted(cuts):
    problem = build_problem_from_yaml(LAPLACE, cut=cuts)
    assert not problem.contains(np.array([[0.7505, 0.45], [0.75, 0.45]])).any()


@pytest.mark.parametrize("operator", ["<", "<="])
def test_interface_with_unsampled_inclusion_is_rejected(operator):
    conductivity = f"where({LEFT_R2} {operator} 0.1^2 or {RIGHT_R2} {operator} 0.0002^2, 100, 1)"
    with pytest.raises(InputError, match=r"piece at \(0\.75, 0\.5\)"):
        build_problem_from_yaml(LAPLACE, equations=f"div({conductivity}*grad(u)) = 1")
