"""Validation of a training configuration against the problem that it is applied to."""

from lossjump.core.pde.expressions import parse_number
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.structure import find_poisson_source, has_sine_modes
from lossjump.core.schema import format_value
from lossjump.core.settings import TrainingConfig
from lossjump.errors import InputError

_RELU3_MAX_DERIVATIVE_ORDER = 3


def check_training_config(config: TrainingConfig, problem: PDE, source: str) -> None:
    """Raise InputError, prefixed by `source`, if `config` cannot be applied to `problem`.

    The message names the first invalid key, its value and the requirement that it violates.
    """
    stage, grid, has_solution = config.stage, config.grid, problem.has_solution
    expected_axes = f"expected {', '.join(problem.axes)}"

    def check_setting(is_valid: object, key: str, value: object, requirement: str) -> None:
        if not is_valid:
            raise InputError(f"{source}: {key} = {format_value(value)}: {requirement}")

    for key, sizes in (("grid", grid), ("scoring", stage.scoring)):
        check_setting(sizes is None or set(sizes) == set(problem.axes), key, sizes, expected_axes)
    check_setting(has_solution or not grid, "grid", grid, "needs a problem with a solution")
    check_setting(grid or stage.sampling != "grid", "sampling", "grid", "needs a grid; use fixed")
    check_setting(not (grid and stage.patience), "patience", stage.patience, "is for studies only")
    check_setting(
        not stage.linearized or (grid and stage.is_first_order),
        "linearized",
        stage.linearized,
        "needs a first-order optimizer, in an experiment with a grid",
    )

    derivatives = problem.find_derivatives(*problem.equations, *problem.conditions).values()
    max_order = max(len(multi_index) for _, multi_index in derivatives)
    if stage.loss == "derivative":
        check_setting(problem.solution, "loss", stage.loss, "needs a solution given by expressions")
        weights = stage.derivative_weights
        check_setting(any(weights), "derivative_weights", weights, "expected one above zero")
        max_order = max(max_order, len(weights) - 1)
    check_setting(
        config.network.activation != "relu3" or max_order <= _RELU3_MAX_DERIVATIVE_ORDER,
        "network.activation",
        "relu3",
        "its fourth derivative is zero, and this loss needs one; use tanh or sin",
    )
    check_setting(
        stage.optimizer != "muon" or config.network.depth > 1,
        "optimizer",
        "muon",
        "it updates the matrices between hidden layers, so network.depth must be at least 2",
    )
    if stage.loss == "ritz":
        requirement = "needs Laplace(u) = f(x), with u prescribed on every face"
        check_setting(find_poisson_source(problem) is not None, "loss", stage.loss, requirement)
    if power := stage.frequency_power:
        requirement = "needs one space axis, with values prescribed at both ends"
        check_setting(has_sine_modes(problem), "frequency_power", power, requirement)
    if stage.loss != "data":
        check_setting(stage.weights.residual, "weights.residual", 0, "expected a number above zero")

    for point in stage.supervised:
        check_setting(has_solution, "supervised", point, "needs a problem with a solution")
        check_setting(set(point) == set(problem.axes), "supervised", point, expected_axes)
        coordinate_texts = {str(axis): text for axis, text in point.items()}
        for axis, (low, high) in problem.domain.items():
            try:
                is_in_domain = low <= parse_number(coordinate_texts[axis]) <= high
            except InputError:
                is_in_domain = False
            requirement = f"expected {axis} from {low:g} to {high:g}"
            check_setting(is_in_domain, "supervised", point, requirement)
