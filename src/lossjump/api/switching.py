"""The public `switch` function, which trains a user's module on the equations."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lossjump.api.call import StepCallback, TrainingCall, check_arguments
from lossjump.api.callable_problem import CallableProblem, reject_data
from lossjump.api.callable_switching import switch_callable
from lossjump.api.errstate import with_default_errstate
from lossjump.api.problem import Problem
from lossjump.api.result import Result
from lossjump.core.defaults import PRIMARY_BRANCH
from lossjump.core.drivers.callables.gauss_newton import MAX_WEIGHT_COUNT
from lossjump.core.drivers.loop import TrainingLoop, TrainingState
from lossjump.core.drivers.module_monitor import (
    ModuleMonitor,
    add_rounding_error,
    create_predictor,
    find_input_dtype,
)
from lossjump.core.models.copying import copy_module, copy_with_parameters
from lossjump.core.models.jets import VALUE_JETS
from lossjump.core.models.model import Model, SupportsFactoredJacobian
from lossjump.core.models.module_conversion import copy_and_validate_module, wrap_module
from lossjump.core.pde.units import choose_units, nondimensionalize_problem
from lossjump.core.settings import TrainingConfig
from lossjump.core.task import Task
from lossjump.errors import InputError

MAX_DENSE_WEIGHT_COUNT = 50_000  # for Gauss-Newton on a module whose Jacobian has no factors


@with_default_errstate
def switch(
    module: nn.Module,
    problem: Problem | CallableProblem,
    data: Any = None,
    *,
    seed: int = 0,
    device: str = "auto",
    steps: int | None = None,
    progress: bool = True,
    callback: StepCallback | None = None,
) -> Result:
    """Return a copy of `module` that is trained on the equations, without a loss jump.

    It uses Gauss-Newton where a step is cheap, and otherwise guarded SOAP.

    Args:
        module: A module that was fitted to data. It is not modified. For a `Problem`, it maps
            points (n, axes) to values (n, fields) in the user's units.
        problem: The equations, or the functions that compute their residuals.
        data: For a `Problem`: a DataFrame, a dict of arrays or a path. The default is its `data`.
        seed: The seed of all sampling.
        device: "cpu", "cuda", or "auto" for a GPU if one is available. With a `CallableProblem`,
            the module trains on the device that it is on.
        steps: The maximum number of steps on the equations.
        progress: Whether to show progress on standard error.
        callback: Called as `callback(step, model)` after each step. It must not change the model.

    Raises:
        InputError: `module` cannot be trained, another argument is invalid, or a setting would
            have no effect.
        LossjumpError: The training diverged.
    """
    check_arguments(seed, device, steps, callback)
    if isinstance(problem, CallableProblem):
        reject_data(data)
        _check_module_device(module, str(device))
        return switch_callable(module, problem, seed, steps, progress, callback)
    call = TrainingCall(problem, data, seed, device, steps, progress, has_module=True)
    pde, template = call.pde, torch.empty(0, dtype=torch.float64, device=call.device)
    double_module = copy_and_validate_module(module, pde, template)
    units = choose_units(call.defaults.network.units, pde, call.data.training)
    scaled_pde = nondimensionalize_problem(pde, units)
    wrapped = wrap_module(double_module, scaled_pde, units)
    config = _freeze_architecture(call.build_primary_config(is_pretrained=True))
    if not _is_gauss_newton_cheap(wrapped.model, template):
        config = call.select_first_order_config(config)
    task = Task(config, pde, scaled_pde, call.data, units, wrapped.model, template)
    state = TrainingState(torch.cat([wrapped.weights, template.new_zeros(len(pde.unknowns))]))
    initial_module = copy_module(module)
    dtype = find_input_dtype(initial_module, pde)
    initial_predictor = create_predictor(initial_module, dtype)
    points = template.new_tensor(pde.sample_interior(2, np.random.default_rng(0)))

    def build_module(weights: Tensor) -> nn.Module:
        parameters = wrapped.to_module_parameters(weights)
        return copy_with_parameters(module, double_module, parameters, points)

    def report_step(loop: TrainingLoop) -> None:
        if callback:
            callback(loop.state.done, build_module(loop.state.weights))

    with torch.no_grad():
        first_row = ModuleMonitor(task, initial_predictor).compute_metrics(state.weights)[0]
        training = call.run_stage(PRIMARY_BRANCH, task, state, report_step)
        trained_module = build_module(state.weights)
        final_predictor = create_predictor(trained_module, dtype)
        # Training evaluates only the float64 copy. The first and last rows must describe the
        # modules that the user has, in their own precision.
        last_row = ModuleMonitor(task, final_predictor).compute_metrics(state.weights)[0]
        state.history.rows[-1] |= last_row
        state.history.rows[0] |= first_row
        state.findings = add_rounding_error(
            state.findings, task, state.weights, final_predictor, dtype
        )
    return call.build_result(training, trained_module, final_predictor, initial_predictor, None)


def _freeze_architecture(config: TrainingConfig) -> TrainingConfig:
    """Return `config` without waves or linearized refinement: a module takes back only weights."""
    network = config.network.model_copy(update={"waves": 0})
    stage = config.stage.model_copy(
        update={"without": (*config.stage.without, "polish", "splines")}
    )
    return config.model_copy(update={"network": network, "stage": stage})


def _is_gauss_newton_cheap(model: Model, tensor_template: Tensor) -> bool:
    evaluator = model.create_evaluator(VALUE_JETS, tensor_template)
    is_factored = isinstance(evaluator, SupportsFactoredJacobian)
    return model.size <= (MAX_WEIGHT_COUNT if is_factored else MAX_DENSE_WEIGHT_COUNT)


def _check_module_device(module: nn.Module, device: str) -> None:
    """Raise InputError if `device` is neither "auto" nor that of the parameters of `module`."""
    parameters = module.parameters() if isinstance(module, nn.Module) else ()
    if device != "auto" and any(parameter.device.type != device for parameter in parameters):
        raise InputError(
            f"device = {device!r}: with a CallableProblem, move the module and the tensors that "
            "its functions use to that device yourself"
        )
