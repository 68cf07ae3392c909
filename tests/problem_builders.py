"""Problems from YAML text, for the tests of the problem language."""

from pathlib import Path

import numpy as np
import yaml

from lossjump.core.observations import ObservationTable
from lossjump.core.schema import validate_settings
from lossjump.io.build import build_problem
from lossjump.io.check import check_problem
from lossjump.io.problem_file import ProblemFile, ProblemSpec

INTERVAL_DOMAIN = "domain: {x: [0, 1]}\n"
SPACE_TIME_DOMAIN = "domain: {x: [0, 1], t: [0, 1]}\n"
SQUARE_DOMAIN = "domain: {x: [0, 1], y: [0, 1]}\n"


def parse_problem_file(text, **overrides):
    """Return the ProblemFile of the YAML `text`, with the top-level keys in `overrides`."""
    values = yaml.load(text, yaml.BaseLoader) | overrides
    return ProblemFile(
        path=Path("made_up.yaml"), spec=validate_settings(ProblemSpec, values, "made_up.yaml")
    )


def build_problem_from_yaml(text, **overrides):
    """Return the PDE that `text` and `overrides` define."""
    return build_problem(parse_problem_file(text, **overrides))


def check_problem_from_yaml(text, **overrides):
    """Return the result of `check_problem` for the problem that `text` and `overrides` define."""
    file = parse_problem_file(text, **overrides)
    return check_problem(file, build_problem(file))


def make_empty_observations(problem):
    """Return a table with the columns of `problem` and no rows."""
    return ObservationTable(np.empty((0, len(problem.axes))), np.empty((0, len(problem.fields))))
