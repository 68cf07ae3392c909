"""A `Problem` as a `CallableProblem`, so that any torch optimizer can train a module on it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lossjump.api.call import TrainingCall
from lossjump.api.callable_problem import CallableProblem
from lossjump.api.problem import Problem
from lossjump.core.drivers.module_monitor import find_input_dtype
from lossjump.core.models.copying import copy_module
from lossjump.core.models.module_adapter import ModuleAdapter
from lossjump.core.models.module_conversion import copy_and_validate_module, wrap_module
from lossjump.core.observations import ObservationTable
from lossjump.core.pde.structure import find_gauge_fields
from lossjump.core.pde.units import choose_units, nondimensionalize_problem
from lossjump.core.residuals.objective import Objective
from lossjump.core.task import Task
from lossjump.errors import InputError

MAX_ROW_COUNT = 4096  # of the truth or the data, at which each step's error is measured
_MAX_SEED = 2**62


def convert_to_callable(
    module: nn.Module, problem: Problem, data: Any, seed: int
) -> CallableProblem:
    """Return functions that evaluate `problem`, with `data`, for copies of `module`.

    The physics loss is that of the problem's `switch` settings, with the constants to be fitted
    held at their guesses. `seed` selects any sampled data.

    Raises:
        InputError: `module` does not fit `problem`, or there is neither a solution nor data.
    """
    call = TrainingCall(
        problem,
        data,
        seed,
        "cpu",
        None,
        progress=False,
        has_module=True,
        trains_primary_branch=False,
    )
    pde, dataset = call.pde, call.data
    if not (dataset.truth_known or len(dataset.measured)):
        raise InputError("measure_jump needs a `solution` or data, to know the module's error.")
    parameter = next(module.parameters(), None) if isinstance(module, nn.Module) else None
    device = "cpu" if parameter is None else parameter.device
    template = torch.empty(0, dtype=torch.float64, device=device)
    units = choose_units(call.defaults.network.units, pde, dataset.training)
    scaled_pde = nondimensionalize_problem(pde, units)
    double_module = copy_and_validate_module(module, pde, template)
    adapter = wrap_module(double_module, scaled_pde, units, keeps_parameters=True).model
    assert isinstance(adapter, ModuleAdapter)
    config = call.build_primary_config(is_pretrained=True)
    config = config.model_copy(update={"stage": call.defaults.switch})
    objective = Objective(Task(config, pde, scaled_pde, dataset, units, adapter, template))
    dtype = find_input_dtype(copy_module(module), pde)
    scales = np.abs(units.fields.scale) if len(pde.fields) > 1 else np.ones(1)

    def compute_residual(model: nn.Module) -> Tensor:
        """Return one number whose square is the loss, with the gradient of `objective`."""
        weights = adapter.flatten_parameters(model)
        objective.generator.manual_seed(int(torch.randint(_MAX_SEED, ())))
        objective.resample_points()
        with torch.no_grad():
            parameters = torch.cat([weights, weights.new_zeros(len(pde.unknowns))])
            result = objective.compute_gradient(parameters, with_loss=True)
        return (result[-1:] + result[: len(weights)] @ (weights - weights.detach())).sqrt()

    def create_misfit(rows: ObservationTable) -> Any:
        rows = rows.subsample_rows(MAX_ROW_COUNT)
        points, values = template.new_tensor(rows.points), template.new_tensor(rows.values)
        is_observed, divisors = values.isfinite(), template.new_tensor(scales)
        return lambda model: (
            ((model(points.to(dtype)) - values) / divisors)[is_observed].square().mean()
        )

    rows = (dataset.scoring if dataset.truth_known else dataset.measured).subsample_rows(
        MAX_ROW_COUNT
    )
    fields = np.flatnonzero(np.isfinite(rows.values).any(axis=0)).tolist()
    points = rows.points
    if dataset.truth_known:
        is_complete = np.isfinite(rows.values[:, fields]).all(axis=1)
        points, truth = points[is_complete], rows.values[is_complete]
    inputs = template.new_tensor(points).to(dtype)
    is_gauge = template.new_tensor(np.isin(fields, find_gauge_fields(pde)))

    def normalize_fields(values: Tensor) -> Tensor:
        """Return the known fields in `values`. Those defined up to a constant lose their mean."""
        scaled = values[:, fields] / values.new_tensor(scales[fields])
        return scaled - is_gauge.to(scaled) * scaled.mean(0)

    data_loss = create_misfit(dataset.training) if len(dataset.measured) else None
    target = validation_mse = None
    if dataset.truth_known:
        target = normalize_fields(template.new_tensor(truth))
    else:
        with torch.no_grad():
            validation_mse = create_misfit(dataset.measured)(copy_module(module))
    return CallableProblem(
        compute_residual,
        lambda model: normalize_fields(model(inputs)),
        data_loss,
        target,
        validation_mse,
    )
