"""One guarded Gauss-Newton step on Burgers' equation, for the built-in MLP and an nn.Module."""

import sys
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
import yaml
from torch import Tensor, nn

from cases import CONFIG_DIRECTORY
from lossjump.api import Problem
from lossjump.api.call import TrainingCall
from lossjump.core.defaults import PRIMARY_BRANCH
from lossjump.core.drivers.loop import build_checkpoint, create_initial_state
from lossjump.core.drivers.pde_solver import PDEResidualSolver
from lossjump.core.models.module_adapter import ModuleAdapter
from lossjump.core.pde.units import choose_units
from lossjump.core.residuals.pde_objective import SamplerState
from lossjump.core.task import Task
from peers import Step

SETTINGS = {
    "network": {"depth": 4, "width": 40, "waves": 0},
    "pretrain": {"epochs": 20},
    "branches": {
        PRIMARY_BRANCH: {"points": {"residual": 800, "initial": 100, "boundary": 160, "growth": 1}}
    },
}
MAX_RELATIVE_DIFFERENCE = 1e-2  # between the steps of the two paths


def _create_first_step(task: Task, parameters: Tensor) -> Step:
    """Return a function that takes the first step from `parameters`, and returns the update.

    It resets the solver at each call, as later steps drop the regularization rows and cost less.
    """
    solver = PDEResidualSolver(task, parameters, {})
    settings = solver.objective.settings
    components: list[Any] = [
        solver,
        solver.method,
        solver.objective.regularizer,
        *solver.controllers,
    ]
    initial_states = [deepcopy(component.state) for component in components]

    @torch.no_grad()
    def step() -> Tensor:
        solver.parameters = parameters
        for component, state in zip(components, initial_states, strict=True):
            component.state = deepcopy(state)
        solver.objective.settings, solver.objective.sampler_state = settings, SamplerState()
        solver.step(0)
        return solver.parameters - parameters

    return step


def _wrap_in_module(task: Task) -> Task:
    """Return `task` with an equivalent nn.Sequential as its network.

    The MLP's weights are in the order of the module's parameters, and already in scaled units.
    """
    linears = [
        nn.Linear(input_size, output_size) for output_size, input_size in task.network.mlp.shapes
    ]
    layers = [layer for linear in linears for layer in (linear, nn.Tanh())]
    identity_units = choose_units("given", task.problem, task.data.training)
    return replace(
        task,
        network=ModuleAdapter(nn.Sequential(*layers[:-1]).to(task.tensor_template), identity_units),
    )


def create_gauss_newton_steps(device: str) -> dict[str, Step]:
    """Return the step of each path on `device`, by name. Exits if their updates differ."""
    keys = yaml.safe_load((CONFIG_DIRECTORY / "problems/burgers.yaml").read_text())
    problem = Problem(**keys, **SETTINGS)
    call = TrainingCall(
        problem, None, seed=0, device="cpu", steps=None, progress=False, has_module=False
    )
    pretraining_task = Task.from_problem(
        call.pde, call.data, call.defaults.build_pretraining_config(0)
    )
    pretraining = call.run_stage(
        "pretrain", pretraining_task, create_initial_state(pretraining_task, None)
    )
    parent = build_checkpoint(pretraining.task, pretraining.state)
    task = Task.from_problem(
        call.pde, call.data, call.build_primary_config(is_pretrained=True), device, parent=parent
    )
    parameters = parent["weights"].to(task.tensor_template)
    fast_step, general_step = (
        _create_first_step(each, parameters) for each in (task, _wrap_in_module(task))
    )
    update = fast_step()
    difference = float((general_step() - update).norm() / update.norm())
    if not difference < MAX_RELATIVE_DIFFERENCE:
        sys.exit(f"the two paths' Gauss-Newton steps differ by {difference:.1e} of their length")
    return {"lossjump": fast_step, "lossjump_general": general_step}
