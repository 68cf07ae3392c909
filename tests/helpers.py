"""Builders of small runs, and slow reference implementations that check the fast ones."""

from pathlib import Path

import pandas as pd
import sympy
import torch

from lossjump.core.drivers.loop import TrainingLoop, create_initial_state
from lossjump.core.settings import NetworkSettings, SampleSettings, Stage
from lossjump.io.problem_file import ProblemFile, ProblemSpec, read_problem
from lossjump.workflow.jobs.tasks import build_task
from lossjump.workflow.run import Run

ROOT = Path(__file__).parent.parent
PROBLEM_DIRECTORY = ROOT / "config" / "problems"
SMALL_POINT_COUNTS = {"residual": 40, "initial": 8, "boundary": 8}


def make_problem_file(problem):
    """Return the file of `problem`: a dict of keys, a Path, or a name in PROBLEM_DIRECTORY."""
    if isinstance(problem, dict):
        return ProblemFile(path=Path("made_up.yaml"), spec=ProblemSpec(**problem))
    path = problem if isinstance(problem, Path) else PROBLEM_DIRECTORY / f"{problem}.yaml"
    return read_problem(path)[0]


def make_run(problem, network=None, grid="auto", precision="float64", seed=0, **stage):
    """Return a run of 5 epochs with a 2 x 7 network, overridden by `network` and `stage`.

    The data are the solution on `grid` ("auto": 7 points per axis), or 200 samples if it is None.
    """
    file = make_problem_file(problem)
    grid = dict.fromkeys(file.spec.domain, 7) if grid == "auto" else grid
    return Run(
        problem=file,
        network=NetworkSettings(
            **{"depth": 2, "width": 7, "initialisation": "fan_in"} | (network or {})
        ),
        seed=seed,
        precision=precision,
        grid=grid,
        samples=None if grid else SampleSettings(rows=200),
        stage=Stage(**{"epochs": 5, "points": SMALL_POINT_COUNTS} | stage),
    )


def train_in_memory(run, parent=None, device="cpu", compile=False):
    """Return the finished TrainingLoop of `run`. `parent` is an earlier such result."""
    checkpoint = None
    if parent:
        run = run.model_copy(update={"parent": parent.task.config})
        state = parent.state
        checkpoint = {"weights": state.weights, "epoch": state.done, "optimizer": state.optimizer}
    task = build_task(run, device, compile)
    training = TrainingLoop(task, create_initial_state(task, checkpoint))
    for _ in training:
        pass
    return training


def get_history(training):
    """Return the history of the TrainingLoop `training` as a DataFrame."""
    return pd.DataFrame(training.state.history.rows)


ACTIVATIONS = {
    "tanh": torch.tanh,
    "sin": torch.sin,
    "relu3": lambda z: torch.relu(z) ** 3 / 6,
    "gelu": torch.nn.functional.gelu,
    "silu": torch.nn.functional.silu,
    "softplus": lambda z: z.exp().log1p(),
}


def evaluate_reference_network(task, parameters, points):
    """Return the fields, (n, fields), at `points`, (n, axes), by a plain MLP with `parameters`."""
    activations, start = points, 0
    if wave_vectors := task.network.mlp.embedding.wave_vectors:
        phases = points @ points.new_tensor(wave_vectors).T
        activations = torch.cat([points, phases.cos(), phases.sin()], dim=1)
    for index, (rows, columns) in enumerate(task.network.mlp.shapes):
        if index:
            activations = ACTIVATIONS[task.config.network.activation](activations)
        end = start + rows * (columns + 1)
        matrix, bias = parameters[start:end].split([rows * columns, rows])
        activations = torch.nn.functional.linear(activations, matrix.view(rows, columns), bias)
        start = end
    return activations


def compute_autograd_derivative(task, parameters, points, field, multi_index):
    """Return the partial derivative `multi_index` of `field` at `points`, (n,), by autograd."""
    points = points.clone().requires_grad_()
    value = evaluate_reference_network(task, parameters, points)[:, field]
    for axis in multi_index:
        value = torch.autograd.grad(value.sum(), points, create_graph=True)[0][:, axis]
    return value


def compute_autograd_residuals(task, parameters, term, batch):
    """Return the residuals of `term` on `batch`, (expressions, n), by autograd and lambdify."""
    problem = task.problem
    points = batch[: len(problem.axes)].T
    scope = dict(zip((*problem.axes, *term.known_columns), batch, strict=False))
    scope |= dict(zip(problem.unknowns, parameters[task.network.size :], strict=True))
    for name, (field, multi_index) in problem.find_derivatives(*term.expressions).items():
        scope[name.name] = compute_autograd_derivative(task, parameters, points, field, multi_index)
    functions = {
        name: getattr(torch, name) for name in ("sin", "cos", "exp", "tanh", "sqrt", "erf")
    }
    residuals = []
    for expression in term.expressions:
        symbols = sorted(expression.free_symbols, key=str)
        # lambdify would print floats with 15 digits.
        exact = expression.xreplace({f: sympy.Float(f, 20) for f in expression.atoms(sympy.Float)})
        function = sympy.lambdify(symbols, exact, [functions, "math"], dummify=True)
        residuals.append(function(*(scope[s.name] for s in symbols)))
    residuals = torch.stack(residuals)
    if term.is_paired:
        return (residuals[:, ::2] - residuals[:, 1::2]).repeat_interleave(2, dim=1)
    return residuals
