"""The extrema of a multi-stage descent, and the choice of Figure 6's setting."""

import numpy as np
import pandas as pd

from lossjump.paper.analysis import sweep
from lossjump.paper.analysis.stages import find_extrema, find_most_prominent_extrema


def test_find_extrema_ignores_spikes_and_keeps_most_prominent():
    errors = np.exp(np.interp(np.arange(601), np.arange(7) * 100, [0, 5, 1, 4, 3, 3.9, 0]))
    errors[[150, 250]] *= 100
    extrema = find_extrema(errors)
    assert [extremum.is_maximum for extremum in extrema] == [True, False, True, False, True]
    np.testing.assert_allclose(
        [extremum.row_index for extremum in extrema], [100, 200, 300, 400, 500], atol=4
    )
    np.testing.assert_allclose(
        [extremum.row_index for extremum in find_most_prominent_extrema(errors, 3)],
        [100, 200, 300],
        atol=4,
    )
    assert find_extrema(np.geomspace(1, 1e-5, 100)) == []


def test_select_best_setting_prefers_most_frequent_stages():
    counts = {
        "one sign": [(9, 0), (7, 2)],
        "once": [(7, 3), (6, 3)],
        "noisy": [(90, 20), (70, 15)],
        "always": [(7, 3), (11, 4)],
    }
    table = pd.DataFrame(
        dict.fromkeys(sweep.SETTING_COLUMNS, name) | {"extrema": extrema, "sign_changes": changes}
        for name, seeds in counts.items()
        for extrema, changes in seeds
    )
    fractions = (
        sweep.summarize_settings(table)[
            ["extrema_fraction", "sign_change_fraction", "both_fraction"]
        ]
        .to_numpy()
        .tolist()
    )
    assert fractions == [[1, 0, 0], [0.5, 1, 0.5], [1, 1, 1], [1, 1, 1]]
    assert sweep.select_best_setting(table)["experiment"] == "always"
