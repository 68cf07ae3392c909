"""Write the examples' data: simulated rows with noise, and noise-free references."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.integrate import solve_ivp

from lossjump.io.build import build_problem
from lossjump.io.problem_file import read_problem

EXAMPLES_DIRECTORY = Path(__file__).parent
RELATIVE_NOISE = 0.02
PREY_DIFFUSIVITY = 0.04
PENDULUM_LENGTH, PENDULUM_FRICTION = 0.8, 0.3
INSULATION_CONDUCTIVITY = 0.04
RATE_CONSTANT, ACTIVATION_ENERGY, REACTION_ORDER = 0.05, 50_000, 1.5
PERIODIC_GRID = np.linspace(-1, 1, 400, endpoint=False)

type RateFunction = Callable[[np.ndarray, np.ndarray], list[np.ndarray]]


def integrate_periodic(
    compute_rate: RateFunction, initial_fields: list[np.ndarray], times: np.ndarray
) -> np.ndarray:
    """Return the fields on PERIODIC_GRID at `times`, (fields, x, t), by a Fourier spectral method.

    They start at `initial_fields`, and their time derivative is `compute_rate(fields, fields_xx)`.
    """
    wavenumbers = np.pi * np.arange(len(PERIODIC_GRID) // 2 + 1)

    def compute_flat_rate(_: float, flat: np.ndarray) -> np.ndarray:
        fields = flat.reshape(len(initial_fields), -1)
        return np.ravel(compute_rate(fields, np.fft.irfft(-(wavenumbers**2) * np.fft.rfft(fields))))

    solution = solve_ivp(
        compute_flat_rate,
        times[[0, -1]],
        np.ravel(initial_fields),
        t_eval=times,
        rtol=1e-9,
        atol=1e-11,
    )
    return solution.y.reshape(len(initial_fields), len(PERIODIC_GRID), len(times))


def write_noisy_csv(name: str, axes: dict[str, np.ndarray], fields: dict[str, np.ndarray]) -> None:
    """Write the columns `axes` and `fields` to `name`.csv, with Gaussian noise on `fields`."""
    rng = np.random.default_rng(1)
    noisy = {
        field: values + RELATIVE_NOISE * values.std() * rng.normal(size=len(values))
        for field, values in fields.items()
    }
    pd.DataFrame(axes | noisy).to_csv(
        EXAMPLES_DIRECTORY / f"{name}.csv", index=False, float_format="%.6g"
    )


def write_samples_and_reference(
    name: str, x: np.ndarray, t: np.ndarray, fields: dict[str, np.ndarray], row_count: int
) -> None:
    """Write `row_count` noisy samples to `name`.csv, and a coarse reference to `name`.npz.

    Each of `fields` is an array on the grid `x` by `t`.
    """
    rng = np.random.default_rng(0)
    i, j = rng.integers(len(x), size=row_count), rng.integers(len(t), size=row_count)
    write_noisy_csv(
        name, {"x": x[i], "t": t[j]}, {field: values[i, j] for field, values in fields.items()}
    )
    reference: dict[str, Any] = {
        field: values[::2, ::8].astype(np.float32) for field, values in fields.items()
    }
    np.savez_compressed(EXAMPLES_DIRECTORY / f"{name}.npz", x=x[::2], t=t[::8], **reference)


def write_allen_cahn_data() -> None:
    """Write the data of the periodic Allen-Cahn equation."""
    t = np.linspace(0, 1, 201)
    initial_fields = [0.5 * np.sin(np.pi * PERIODIC_GRID) + 0.3 * np.cos(2 * np.pi * PERIODIC_GRID)]
    (u,) = integrate_periodic(
        lambda f, fields_xx: [0.002 * fields_xx[0] + 5 * f[0] - 5 * f[0] ** 3], initial_fields, t
    )
    write_samples_and_reference("allen_cahn", PERIODIC_GRID, t, {"u": u}, row_count=500)


def write_predator_prey_data() -> None:
    """Write the data of a predator-prey reaction-diffusion system with no-flux boundaries."""

    def compute_rate(fields: np.ndarray, fields_xx: np.ndarray) -> list[np.ndarray]:
        u, v = fields
        return [
            PREY_DIFFUSIVITY * fields_xx[0] + 2 * u * (1 - u) - 3 * u * v,
            0.01 * fields_xx[1] + 3 * u * v - v,
        ]

    # Mirrored about x = 0, the closed channel is half of the periodic grid.
    t, is_in_channel = np.linspace(0, 2, 201), PERIODIC_GRID >= -1e-12
    initial_fields = [
        0.5 + 0.4 * np.cos(2 * np.pi * PERIODIC_GRID),
        0.3 + 0.2 * np.cos(np.pi * PERIODIC_GRID),
    ]
    u, v = integrate_periodic(compute_rate, initial_fields, t)[:, is_in_channel]
    write_samples_and_reference(
        "predator_prey", np.abs(PERIODIC_GRID[is_in_channel]), t, {"u": u, "v": v}, row_count=300
    )


def write_plate_data() -> None:
    """Write noisy samples of the closed-form solution in plate.yaml."""
    problem = build_problem(read_problem(EXAMPLES_DIRECTORY / "plate.yaml")[0])
    points = problem.sample_interior(300, np.random.default_rng(0)).round(1)
    write_noisy_csv(
        "plate", problem.split_coordinates(points), {"T": problem.evaluate_solution(points)[:, 0]}
    )


def write_pendulum_data() -> None:
    """Write the angle of a damped pendulum over time."""

    def compute_rate(_: float, state: np.ndarray) -> list[float]:
        return [state[1], -PENDULUM_FRICTION * state[1] - 9.81 / PENDULUM_LENGTH * np.sin(state[0])]

    t = np.linspace(0, 6, 121)
    angle = solve_ivp(compute_rate, t[[0, -1]], [2, 0], t_eval=t, rtol=1e-10, atol=1e-12).y[0]
    write_noisy_csv("pendulum", {"t": t}, {"angle": angle})


def write_wall_data() -> None:
    """Write a temperature log of a wall of brick and insulation.

    The simulation uses finite volumes around nodes at a spacing of 1 mm, one of them on the joint.
    """
    dx, t = 1e-3, np.arange(0, 12 * 3600 + 1, 600.0)
    is_brick = np.arange(160) < 100
    conductivity, heat_capacity = (
        np.where(is_brick, 0.7, INSULATION_CONDUCTIVITY),
        np.where(is_brick, 1.4e6, 2e5),
    )

    def compute_outside_temperature(t: Any) -> Any:
        return 18 + 14 * np.sin(np.pi * t / 57600) ** 2

    def compute_rate(t: float, interior_temperatures: np.ndarray) -> np.ndarray:
        flux = (
            conductivity
            * np.diff([compute_outside_temperature(t), *interior_temperatures, 18])
            / dx
        )
        return np.diff(flux) / dx / ((heat_capacity[1:] + heat_capacity[:-1]) / 2)

    solution = solve_ivp(
        compute_rate, t[[0, -1]], np.full(159, 18.0), "BDF", t, rtol=1e-9, atol=1e-9
    )
    temperatures = solution.y[[49, 99, 129]] + 0.05 * np.random.default_rng(1).normal(
        size=(3, len(t))
    )
    log = {"Time": pd.Timestamp("2026-06-01 06:00") + pd.to_timedelta(t, "s")}
    log["Outside [C]"] = compute_outside_temperature(t).round(3)
    log |= zip(("Brick [C]", "Joint [C]", "Insulation [C]"), temperatures.round(2), strict=True)
    pd.DataFrame(log).to_csv(EXAMPLES_DIRECTORY / "wall.csv", index=False)


def write_reaction_data() -> None:
    """Write the concentrations of reaction.yaml, from the closed form for its order n."""
    t, columns = np.arange(1.0, 31.0), {}
    rng = np.random.default_rng(1)
    for name, temperature, initial in (("cold", 290, 1), ("warm", 305, 2), ("hot", 320, 1.5)):
        rate = RATE_CONSTANT * np.exp(ACTIVATION_ENERGY / 8.314 * (1 / 300 - 1 / temperature))
        exponent = 1 - REACTION_ORDER
        concentration = (initial**exponent - exponent * rate * t) ** (1 / exponent)
        columns[name] = (concentration + 0.01 * rng.normal(size=len(t))).round(3)
    pd.DataFrame({"t": t} | columns).to_csv(EXAMPLES_DIRECTORY / "reaction.csv", index=False)


if __name__ == "__main__":
    write_allen_cahn_data()
    write_predator_prey_data()
    write_plate_data()
    write_pendulum_data()
    write_wall_data()
    write_reaction_data()
