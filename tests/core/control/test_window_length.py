"""The choice of time windows, on made-up errors."""

import math

import numpy as np
import pytest

from lossjump.core.control.window_length import WindowLengthController

TARGET_ERROR = 1e-6


def run_controller(compute_error, step_count=20):
    """Return the controller at its end, and its accepted windows as rows (start, end)."""
    controller, windows = WindowLengthController(), []
    while not (controller.is_complete or controller.has_stalled):
        window = controller.propose_window()
        if controller.update(compute_error(*window), TARGET_ERROR, step_count):
            windows.append(window)
    return controller, np.array(windows).reshape(-1, 2)


def test_windows_shrink_where_the_error_is_large_and_cover_the_interval():
    def compute_error(start, end):
        return TARGET_ERROR * ((end - start) / (0.02 if end > 0.7 else 0.3)) ** 5

    controller, windows = run_controller(compute_error)
    assert controller.is_complete
    assert windows[0, 0] == 0 and windows[-1, 1] == 1
    assert (windows[1:, 0] == windows[:-1, 1]).all()
    assert max(compute_error(*window) for window in windows) <= 3 * TARGET_ERROR
    assert controller.state.attempt_count < 1.5 * len(windows) < 40


def test_windows_grow_geometrically_after_a_stiff_start():
    controller, windows = run_controller(lambda a, b: 1e-10 if b - a < 1e-6 + 2 * a else math.inf)
    assert controller.is_complete
    assert windows[0, 1] < 1e-6 and len(windows) < 25


def test_window_that_took_many_steps_grows_slowly():
    fast, slow = (len(run_controller(lambda *_: 1e-10, count)[1]) for count in (20, 60))
    assert fast < slow


@pytest.mark.parametrize("exponent", [0, -1, -3])
def test_error_that_splitting_does_not_lower_is_accepted(exponent):
    controller, windows = run_controller(lambda a, b: 1e-4 * (4 * (b - a)) ** exponent)
    assert controller.is_complete
    assert len(windows) <= 5 and controller.state.attempt_count <= 6


@pytest.mark.parametrize(("error", "max_length"), [(1e-3, 0.25), (0.05, 0.01)])
def test_target_error_applies_again_after_a_singular_start(error, max_length):
    controller, windows = run_controller(lambda start, end: 1e-7 if start else error)
    assert controller.is_complete
    assert max_length / 10 < windows[0, 1] <= max_length
    assert controller.state.error_floor <= 1e-7


@pytest.mark.parametrize("error", [0.2, math.inf])
def test_run_stalls_before_a_time_that_cannot_be_passed(error):
    controller, windows = run_controller(lambda start, end: error if end > 0.6 else 1e-8)
    assert controller.has_stalled and not controller.is_complete
    assert windows[-1, 1] == pytest.approx(0.6, abs=1e-6)


def test_run_stalls_after_the_maximum_number_of_attempts():
    controller, _ = run_controller(lambda start, end: 1e-8 if end - start < 1e-3 else math.inf)
    assert not controller.is_complete
    assert controller.state.attempt_count == controller.options.max_attempt_count
