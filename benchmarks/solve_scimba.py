"""scimba's natural gradient, in JAX and float64, with the best settings found for each case."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scimba_jax.domains.meshless_domains.domains_1d import Segment1D
from scimba_jax.nonlinear_approximation.approximation_spaces.approximation_spaces import (
    ApproximationSpace,
)
from scimba_jax.nonlinear_approximation.integration.monte_carlo import (
    DomainSampler,
    TensorizedSampler,
)
from scimba_jax.nonlinear_approximation.integration.monte_carlo_time import UniformTimeSampler
from scimba_jax.nonlinear_approximation.networks.mlp import MLP
from scimba_jax.nonlinear_approximation.numerical_solvers.projectors import Projector
from scimba_jax.physical_models.abstract_physical_model import AbstractPhysicalModel
from scimba_jax.physical_models.abstract_residuals import InteriorResidual
from scimba_jax.physical_models.temporal_pde.viscous_burgers import ViscousBurgers1D
from scimba_jax.physical_models.temporal_pde.wave_equations import WaveND
from scimba_jax.utils.scimba_pytree import strip_weak_types

from timed_run import TimedRun

TIME_DOMAIN, ARGUMENTS = (0.0, 1.0), "t_x"
OPTIONS = {"linesearch": "armijo"}
DAMPING = 1e-6  # scimba's default


class Setup(NamedTuple):
    """A case's problem, network and optimizer settings."""

    model: AbstractPhysicalModel
    space: ApproximationSpace
    point_counts: tuple[int, ...]  # in the interior, on the boundary and at t = 0
    options: dict[str, Any]  # of the optimizer
    damping_per_loss: float = 0.0  # the damping is at least this many times the loss


class HeatResidual(InteriorResidual):
    """u_t - u_xx."""

    def construct_residual(self, u: Any) -> Any:
        return u.d_t() - u.laplacian("x")


class WaveResidual(InteriorResidual):
    """u_tt - 4 u_xx."""

    def construct_residual(self, u: Any) -> Any:
        return u.d_tt() - 4.0 * u.laplacian("x")


def _create_space(
    hidden_widths: list[int], activation: str, **processing: Any
) -> ApproximationSpace:
    network = MLP(2, 1, hidden_widths, activation, key=jax.random.PRNGKey(0))
    return ApproximationSpace({"x": 1}, [(network, "scalar", None)], ARGUMENTS, **processing)


def _set_equation(model: AbstractPhysicalModel, equation: type[InteriorResidual]) -> None:
    interval = model.main_domain
    residual = equation(interval, model_type=ARGUMENTS, time_domain=TIME_DOMAIN)
    model.physical_residuals[interval.get_label()] = residual


def build_burgers() -> Setup:
    """Return the setup for Burgers' equation, with hard constraints.

    With a fixed damping, the error stalls near 0.4.
    """
    interval = Segment1D((-1.0, 1.0), is_main_domain=True)
    model = ViscousBurgers1D(interval, TIME_DOMAIN, bc="strong", ic="strong", sigma=0.01 / jnp.pi)
    space = _create_space(
        [12] * 4,
        "tanh",
        post_processing=lambda u, t, x: t * (1 - x**2) * u - jnp.sin(jnp.pi * x),
    )
    return Setup(model, space, (6000, 2, 2), {"matrix_regularization": 1e-3}, damping_per_loss=1e-3)


def build_heat() -> Setup:
    """Return the setup for the heat equation, with hard constraints."""
    model = AbstractPhysicalModel(Segment1D((0.0, 1.0), is_main_domain=True), TIME_DOMAIN)
    _set_equation(model, HeatResidual)
    space = _create_space(
        [16] * 2,
        "tanh",
        post_processing=lambda u, t, x: jnp.sin(jnp.pi * x) + t * x * (1 - x) * u,
    )
    return Setup(model, space, (2000, 2, 2), {})


def build_wave1d() -> Setup:
    """Return the setup for the wave equation. Inputs span [-6, 6]; the equation has weight 1e-3."""

    def compute_initial_state(x: jax.Array) -> jax.Array:
        return jnp.concatenate([jnp.sin(jnp.pi * x) + jnp.sin(4 * jnp.pi * x) / 2, 0 * x])

    interval = Segment1D((0.0, 1.0), is_main_domain=True)
    model = WaveND(interval, TIME_DOMAIN, f_ic_rhs=compute_initial_state)
    _set_equation(model, WaveResidual)
    weights = {name: [10.0] * residual.size for name, residual in model.physical_residuals.items()}
    weights[interval.get_label()] = [1e-3]
    space = _create_space(
        [20] * 2, "sine", pre_processing=lambda t, x: (12 * jnp.concatenate([t, x]) - 6,)
    )
    return Setup(model, space, (2000, 400, 400), {"weights": weights})


SETUP_BUILDERS = {"burgers": build_burgers, "heat": build_heat, "wave1d": build_wave1d}


def train_model(run: TimedRun) -> None:
    """Train on `run.case` until `run` is finished."""
    model, space, point_counts, options, damping_per_loss = SETUP_BUILDERS[run.case]()
    samplers = [UniformTimeSampler(TIME_DOMAIN), DomainSampler(model.main_domain)]
    sampler = TensorizedSampler(samplers, ARGUMENTS)
    projector = Projector(model, space, sampler, "ENG", **OPTIONS | options)
    state = strip_weak_types((space, jax.random.PRNGKey(1), projector.optimizer))
    # Compiled ahead of time, so that the training time includes no compilation.
    step = projector.build_one_step_optim(*point_counts).lower(*state).compile()
    evaluate = jax.jit(projector.evaluator.evaluate_variables)
    run.start_training()
    while not run.is_finished:
        losses, *state = step(*state)
        damping = max(DAMPING, damping_per_loss * float(losses["total"]))
        state[2].matrix_regularization = jax.device_put(np.float64(damping))
        run.score_model(lambda xt, space=state[0]: evaluate(space, xt[:, 1:], xt[:, :1]))
