"""Helpers shared by the tests of the file readers."""

import numpy as np
from numpy.testing import assert_array_equal

from lossjump.io.datafiles.read import DataReader
from lossjump.io.datafiles.source import DataSource


def read_rows(path, axis_names="xt", fields="u", domain=None, **options):
    """Return the observations in the file `path`. `options` are those of DataSource."""
    reader = DataReader(path.parent, axis_names, domain)
    return reader.read_observations(DataSource(file=path, **options), fields)


def assert_linear_field(rows, point_count=6):
    """Assert that `rows` has `point_count` distinct points, with u = 10 x + t at each."""
    assert len(np.unique(rows.points, axis=0)) == point_count
    assert_array_equal(rows.values[:, 0], rows.points @ [10, 1])
