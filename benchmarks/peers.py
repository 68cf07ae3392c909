"""The same Adam step in other libraries, the peers.

Each peer starts from lossjump's weights and first collocation points, so that the losses can be
compared. It then reuses those points, whereas lossjump's time includes sampling new ones.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lossjump.core.pde.formula import evaluate_formula, to_formula
from lossjump.core.pde.problem import MultiIndex
from lossjump.core.residuals.terms import LossTerm
from lossjump.core.task import Task

type Step = Callable[[], Any]
type Derivative = Callable[[int, MultiIndex], Any]  # (field, axes) -> values at a term's points

LEARNING_RATE = 1e-4
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8  # torch's defaults for Adam

_to_cached_formula = cache(to_formula)


def wait_for_device(result: Any) -> None:
    """Wait for the step that returned `result`: on a GPU, steps are asynchronous."""
    if hasattr(result, "block_until_ready"):
        result.block_until_ready()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@dataclass(frozen=True)
class PeerSetup:
    """What every peer gets: the `task`, the flat `parameters`, and one batch per loss term."""

    task: Task
    parameters: Tensor
    terms: Sequence[LossTerm]
    batches: Sequence[Tensor]

    @property
    def axis_count(self) -> int:
        """The number of the network's inputs."""
        return len(self.task.problem.axes)

    @cached_property
    def derivatives_by_expressions(self) -> dict[Any, Any]:
        """The (field, multi-index) of each derivative symbol, by a term's expressions."""
        return {
            term.expressions: self.task.problem.find_derivatives(*term.expressions)
            for term in self.terms
        }

    def apply_activation(self, z: Any, library: Any) -> Any:
        """Return the network's activation of `z`, by `library`: jax.nn or torch.nn.functional."""
        activation = self.task.config.network.activation
        if activation == "relu3":
            return library.relu(z) ** 3 / 6
        if activation == "gelu" and library is not functional:
            return library.gelu(z, approximate=False)  # JAX defaults to the tanh approximation
        return getattr(library, activation)(z)

    def compute_residuals(
        self, term: LossTerm, columns: Any, compute_derivative: Derivative, library: Any
    ) -> list[Any]:
        """Return the values of each expression of `term`, computed with the module `library`.

        `columns` are the coordinates, then the term's known values. `compute_derivative` supplies
        the fields and their derivatives.
        """
        scope = dict(zip((*self.task.problem.axes, *term.known_columns), columns, strict=False))
        for name, (field, multi_index) in self.derivatives_by_expressions[term.expressions].items():
            scope[name.name] = compute_derivative(field, multi_index)
        return [
            evaluate_formula(_to_cached_formula(expression), scope, library)
            for expression in term.expressions
        ]

    def load_weights(self, linears: Sequence[torch.nn.Linear]) -> None:
        """Copy `parameters` into the layers `linears`."""
        for linear, (matrix, bias) in zip(
            linears, self.task.network.mlp.split_layers(self.parameters), strict=True
        ):
            linear.weight.data, linear.bias.data = matrix.clone(), bias[:, 0].clone()


def create_torch_step(setup: PeerSetup) -> tuple[float, Step]:
    """Return the initial loss of `setup`, and a step that uses nested reverse-mode autograd."""
    linears = [torch.nn.Linear(columns, rows) for rows, columns in setup.task.network.mlp.shapes]
    setup.load_weights(linears)
    weights = list(torch.nn.ModuleList(linears).parameters())
    optimizer = torch.optim.Adam(weights, lr=LEARNING_RATE, fused=True)
    inputs = [
        batch[: setup.axis_count].T.contiguous().requires_grad_(_has_derivatives(setup, term))
        for term, batch in zip(setup.terms, setup.batches, strict=True)
    ]

    def evaluate_network(hidden: Tensor) -> Tensor:
        for linear in linears[:-1]:
            hidden = setup.apply_activation(linear(hidden), functional)
        return linears[-1](hidden)

    def compute_term_loss(term: LossTerm, batch: Tensor, points: Tensor) -> Tensor:
        outputs, gradients = evaluate_network(points), {}

        def compute_derivative(field: int, multi_index: tuple[int, ...]) -> Tensor:
            if not multi_index:
                return outputs[:, field]
            # One reverse pass gives the derivatives along all axes.
            if (field, multi_index[:-1]) not in gradients:
                lower_derivative = compute_derivative(field, multi_index[:-1]).sum()
                (gradients[field, multi_index[:-1]],) = torch.autograd.grad(
                    lower_derivative, points, create_graph=True
                )
            return gradients[field, multi_index[:-1]][:, multi_index[-1]]

        residuals = setup.compute_residuals(term, batch, compute_derivative, torch)
        return term.weight * sum(residual.square().mean() for residual in residuals)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = sum(map(compute_term_loss, setup.terms, setup.batches, inputs))
        loss.backward(inputs=weights)
        optimizer.step()
        return loss

    return step().item(), step


def _has_derivatives(setup: PeerSetup, term: LossTerm) -> bool:
    return any(
        multi_index
        for _, multi_index in setup.derivatives_by_expressions[term.expressions].values()
    )


def create_jax_step(setup: PeerSetup, scan_length: int = 1) -> tuple[float, Step]:
    """Return the initial loss of `setup`, and a compiled step that uses forward-mode JAX.

    With a `scan_length` over 1, each call takes that many steps under `lax.scan`.
    """
    os.environ["JAX_PLATFORMS"] = setup.parameters.device.type
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_default_matmul_precision", "highest")  # no TF32, as in torch
    layers = setup.task.network.mlp.split_layers(setup.parameters.cpu())
    weights = [
        (jnp.array(matrix.T.numpy()), jnp.array(bias[:, 0].numpy())) for matrix, bias in layers
    ]
    batches = [jnp.array(batch.cpu().numpy()) for batch in setup.batches]

    def evaluate_network(weights: Any, hidden: Any) -> Any:
        for matrix, bias in weights[:-1]:
            hidden = setup.apply_activation(hidden @ matrix + bias, jax.nn)
        return hidden @ weights[-1][0] + weights[-1][1]

    def compute_term_loss(weights: Any, term: LossTerm, batch: Any) -> Any:
        def differentiate_network(multi_index: tuple[int, ...], points: Any) -> Any:
            if not multi_index:
                return evaluate_network(weights, points)
            direction = jnp.zeros_like(points).at[:, multi_index[-1]].set(1)
            return jax.jvp(
                lambda p: differentiate_network(multi_index[:-1], p), (points,), (direction,)
            )[1]

        def compute_derivative(field: int, multi_index: tuple[int, ...]) -> Any:
            return differentiate_network(multi_index, batch[: setup.axis_count].T)[:, field]

        return term.weight * sum(
            jnp.mean(residual**2)
            for residual in setup.compute_residuals(term, batch, compute_derivative, jnp)
        )

    def compute_loss(weights: Any, batches: Any) -> Any:
        return sum(
            compute_term_loss(weights, *pair) for pair in zip(setup.terms, batches, strict=True)
        )

    def update(state: Any, batches: Any) -> Any:
        weights, first_moment, second_moment, count = state
        value, gradient = jax.value_and_grad(compute_loss)(weights, batches)
        first_moment = jax.tree.map(
            lambda m, g: BETA1 * m + (1 - BETA1) * g, first_moment, gradient
        )
        second_moment = jax.tree.map(
            lambda s, g: BETA2 * s + (1 - BETA2) * g * g, second_moment, gradient
        )
        rate = LEARNING_RATE * jnp.sqrt(1 - BETA2**count) / (1 - BETA1**count)
        weights = jax.tree.map(
            lambda w, m, s: w - rate * m / (jnp.sqrt(s) + EPSILON),
            weights,
            first_moment,
            second_moment,
        )
        return (weights, first_moment, second_moment, count + 1), value

    def scan_updates(state: Any, batches: Any) -> Any:
        state, values = jax.lax.scan(
            lambda state, _: update(state, batches), state, length=scan_length
        )
        return state, values[0]

    compiled_update = jax.jit(scan_updates if scan_length > 1 else update, donate_argnums=0)
    state = weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)), jnp.ones(())

    def step() -> Any:
        nonlocal state
        state, value = compiled_update(state, batches)
        return value if setup.parameters.is_cuda else jax.block_until_ready(value)

    return float(step()), step


def create_deepxde_step(setup: PeerSetup) -> tuple[float, Step]:
    """Return the initial loss of `setup`, and DeepXDE's training step on PyTorch."""
    os.environ["DDE_BACKEND"] = "pytorch"
    import deepxde as dde

    torch.set_default_device(None)  # importing DeepXDE changes it wherever there is a GPU
    problem, interior_term = setup.task.problem, setup.terms[0]
    batches = [batch.cpu().numpy() for batch in setup.batches]
    interior_points = batches[0][: setup.axis_count].T

    def compute_pde_residuals(x: Tensor, y: Tensor) -> list[Tensor]:
        def compute_derivative(field: int, multi_index: tuple[int, ...]) -> Tensor:
            if len(multi_index) == 2:
                return dde.grad.hessian(y, x, i=multi_index[0], j=multi_index[1])
            return dde.grad.jacobian(y, x, j=multi_index[0]) if multi_index else y

        return setup.compute_residuals(interior_term, x.split(1, dim=1), compute_derivative, torch)

    def create_condition(term: LossTerm, batch: np.ndarray) -> Any:
        # Each condition here has the form u - g = 0, so g is minus its residual at u = 0.
        residuals = setup.compute_residuals(term, batch, lambda *_: 0.0, np)[0]
        values = -np.broadcast_to(residuals, batch.shape[1])[:, None]
        return dde.icbc.PointSetBC(batch[: setup.axis_count].T, values)

    with _use_default_device(setup):
        conditions = [
            create_condition(term, batch)
            for term, batch in zip(setup.terms, batches, strict=True)
            if not _has_derivatives(setup, term)
        ]
    is_data_loss = not _has_derivatives(setup, interior_term)
    geometry = dde.geometry.Hypercube(problem.low, problem.high)
    if is_data_loss:
        values = batches[0][setup.axis_count][:, None]
        data = dde.data.DataSet(interior_points, values, interior_points, values)
    else:
        data = dde.data.PDE(geometry, compute_pde_residuals, conditions, anchors=interior_points)
    shapes = setup.task.network.mlp.shapes
    sizes = [setup.axis_count, *(rows for rows, _ in shapes)]
    network = dde.nn.FNN(sizes, lambda z: setup.apply_activation(z, functional), "Glorot normal")
    setup.load_weights(network.linears)
    model = dde.Model(data, network)
    model.compile(
        "adam", lr=LEARNING_RATE, loss_weights=[term.weight for term in setup.terms], verbose=0
    )
    inputs, targets, *_ = data.train_next_batch()

    def step() -> None:
        with _use_default_device(setup):
            model.train_step(inputs, targets, None)

    with _use_default_device(setup):
        return model.outputs_losses_train(inputs, targets, None)[1].sum().item(), step


def _use_default_device(setup: PeerSetup) -> AbstractContextManager[Any]:
    return setup.parameters.device if setup.parameters.is_cuda else nullcontext()
