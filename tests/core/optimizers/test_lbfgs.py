"""The L-BFGS optimizer."""

from helpers import (
    get_history,
    make_run,
    train_in_memory,
)


def test_lbfgs_reports_line_search_failure():
    run = make_run(
        "heat", {"depth": 1, "width": 1}, {"x": 3, "t": 2}, optimizer="lbfgs", epochs=500
    )
    training = train_in_memory(run)
    assert training.termination == "line_search_failed"
    assert get_history(training)["epoch"].iloc[-1] == training.state.done < 500
