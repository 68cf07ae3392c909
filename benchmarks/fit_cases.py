"""Inverse problems with simulated data, and their fit by scipy over a classical solver."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.integrate import ODEintWarning, odeint
from scipy.interpolate import CubicSpline
from scipy.optimize import least_squares

ROD_CELL_COUNT = 100
MAX_RESIDUAL = 1e6  # in noise deviations; replaces the residuals of a failed integration


class Case(NamedTuple):
    """An inverse problem in which the field u is observed. All its fitted constants are positive.

    Attributes:
        keys: Those of its Problem, without the fitted constants.
        true_values: Of the fitted constants.
        points: The rows' coordinates by axis. They broadcast to (sensors, times).
        solution: Maps the coordinates and the constants, by name, to u.
        noise_std: The noise's standard deviation.
    """

    keys: dict[str, Any]
    true_values: dict[str, float]
    points: dict[str, np.ndarray]
    solution: Callable[..., np.ndarray]
    noise_std: float

    def build_keys(self, guesses: dict[str, float]) -> dict[str, Any]:
        """Return the keys of the Problem whose fitted constants start from `guesses`."""
        fitted = {name: {"fit": float(guess), "min": 0} for name, guess in guesses.items()}
        return self.keys | {"constants": fitted}

    def build_columns(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Return the data's columns for the observed `values`, (sensors, times)."""
        columns = self.points | {"u": values}
        return {name: np.broadcast_to(each, values.shape).ravel() for name, each in columns.items()}


def make_times(end: float, count: int) -> np.ndarray:
    """Return `count` equally spaced times in (0, `end`], with shape (1, count)."""
    return np.linspace(0, end, count + 1)[None, 1:]


def integrate_states(
    compute_rates: Callable[..., Any], initial: Sequence[float], t: np.ndarray, **options: int
) -> np.ndarray:
    """Return the states, (states, times), at the times `t`. `options` are those of `odeint`."""
    states = odeint(
        lambda state, time: compute_rates(time, *state),
        initial,
        np.append(0, t),
        rtol=1e-9,
        atol=1e-9,
        mxstep=5000,
        **options,
    )
    return np.asarray(states[1:].T)


def solve_rod(x: np.ndarray, t: np.ndarray, D: float, h: float) -> np.ndarray:
    """Return the temperature of the case "rod" by finite differences, (sensors, times)."""
    nodes, width = np.linspace(0, 0.3, ROD_CELL_COUNT + 1, retstep=True)

    def compute_rates(time: float, *inner: float) -> np.ndarray:
        ghost = inner[-2] - 2 * width * h / 40 * (inner[-1] - 15)
        return D * np.diff([85 - 70 * np.exp(-time / 90), *inner, ghost], 2) / width**2

    states = integrate_states(compute_rates, [15.0] * ROD_CELL_COUNT, t, ml=1, mu=1)
    return np.asarray(CubicSpline(nodes[1:], states)(x.ravel()))


def define_ode(end: float, equations: list[str], **initial_values: Any) -> dict[str, Any]:
    """Return the keys of the `equations` on [0, `end`], with each field's initial value."""
    return {
        "domain": {"t": [0, end]},
        "fields": [name for name in initial_values if "_" not in name],
        "equations": equations,
        "conditions": {"t = 0": [f"{name} = {value}" for name, value in initial_values.items()]},
    }


CASES = {
    "cooling": Case(
        define_ode(600, ["u_t = -k*(u - room)"], u=90),
        {"k": 0.007, "room": 21.0},
        {"t": make_times(600, 150)},
        lambda t, k, room: room + (90 - room) * np.exp(-k * t),
        0.3,
    ),
    "growth": Case(
        define_ode(12, ["u_t = r*u*(1 - u/K)"], u=10),
        {"r": 0.8, "K": 500.0},
        {"t": make_times(12, 120)},
        lambda t, r, K: K / (1 + (K / 10 - 1) * np.exp(-r * t)),
        5.0,
    ),
    "spring": Case(
        define_ode(10, ["u_tt + 2*c*u_t + (w^2 + c^2)*u = 0"], u=1, u_t=0),
        {"c": 0.2, "w": 2.5},
        {"t": make_times(10, 200)},
        lambda t, c, w: np.exp(-c * t) * (np.cos(w * t) + c / w * np.sin(w * t)),
        0.02,
    ),
    "epidemic": Case(
        define_ode(60, ["S_t = -b*S*u/1000", "u_t = b*S*u/1000 - g*u"], S=995, u=5),
        {"b": 0.5, "g": 0.15},
        {"t": make_times(60, 60)},
        lambda t, b, g: integrate_states(
            lambda _, S, u: [-b * S * u / 1000, b * S * u / 1000 - g * u], [995, 5], t
        )[1:],
        6.0,
    ),
    "enzyme": Case(
        define_ode(40, ["u_t = -V*u/(K + u)"], u="start"),
        {"V": 0.6, "K": 3.0, "start": 10.0},
        {"t": make_times(40, 12)},
        lambda t, V, K, start: integrate_states(lambda _, u: [-V * u / (K + u)], [start], t),
        0.1,
    ),
    "predator": Case(
        define_ode(20, ["u_t = a*u - u*v", "v_t = b*u*v - c*v"], u=2, v="start"),
        {"a": 1.1, "b": 0.4, "c": 0.6, "start": 0.4},
        {"t": make_times(20, 80)},
        lambda t, a, b, c, start: integrate_states(
            lambda _, u, v: [a * u - u * v, b * u * v - c * v], [2, start], t
        )[:1],
        0.08,
    ),
    "compartments": Case(
        define_ode(24, ["u_t = q*v - (p + k)*u", "v_t = p*u - q*v"], u="dose", v=0),
        {"p": 0.9, "q": 0.4, "k": 0.3, "dose": 20.0},
        {"t": make_times(24, 96)},
        lambda t, p, q, k, dose: integrate_states(
            lambda _, u, v: [q * v - (p + k) * u, p * u - q * v], [dose, 0], t
        )[:1],
        0.1,
    ),
    "duffing": Case(
        define_ode(12, ["u_tt + c*u_t + k*u + b*u^3 = F*sin(w*t)"], u="start", u_t=0),
        {"c": 0.4, "k": 3.0, "b": 1.0, "F": 1.0, "w": 0.8, "start": 1.5},
        {"t": make_times(12, 150)},
        lambda t, c, k, b, F, w, start: integrate_states(
            lambda t, u, v: [v, F * np.sin(w * t) - c * v - k * u - b * u**3], [start, 0], t
        )[:1],
        0.02,
    ),
    "fin": Case(
        {
            "domain": {"x": [0, 1]},
            "equations": "u_xx = m^2*(u - air)",
            "conditions": {"x = 0": "u = 100", "x = 1": "u_x = 0"},
        },
        {"m": 3.0, "air": 25.0},
        {"x": make_times(1, 15)},
        lambda x, m, air: air + (100 - air) * np.cosh(m * (1 - x)) / np.cosh(m),
        0.5,
    ),
    "slab": Case(
        {
            "domain": {"x": [0, 1], "t": [0, 1]},
            "equations": "u_t = D*u_xx",
            "conditions": {"t = 0": "u = sin(pi*x)", "x = 0": "u = 0", "x = 1": "u = 0"},
        },
        {"D": 0.15},
        {"x": np.array([[0.2], [0.5], [0.7]]), "t": make_times(1, 80)},
        lambda x, t, D: np.sin(np.pi * x) * np.exp(-D * np.pi**2 * t),
        0.01,
    ),
}
ROD = Case(
    {
        "domain": {"x": [0, 0.3], "t": [0, 3600]},
        "equations": "u_t = D*u_xx",
        "conditions": {
            "t = 0": "u = 15",
            "x = 0": "u = 85 - 70*exp(-t/90)",
            "x = 0.3": "-40*u_x = h*(u - 15)",
        },
    },
    {"D": 1.4e-5, "h": 90.0},
    {"x": np.linspace(0.03, 0.29, 5)[:, None], "t": make_times(3600, 120)},
    solve_rod,
    0.1,
)


def fit_with_scipy(case: Case, values: np.ndarray, guesses: dict[str, float]) -> float:
    """Return the sum of squares at which `least_squares` ends for `values`, from `guesses`."""

    def compute_residuals(constants: np.ndarray) -> np.ndarray:
        predicted = case.solution(**case.points, **dict(zip(guesses, constants, strict=True)))
        residuals = np.nan_to_num((predicted - values).ravel() / case.noise_std, nan=np.inf)
        return np.asarray(residuals.clip(-MAX_RESIDUAL, MAX_RESIDUAL))

    start = list(guesses.values())
    with (
        warnings.catch_warnings(action="ignore", category=ODEintWarning),
        np.errstate(all="ignore"),
    ):
        result = least_squares(
            compute_residuals, start, bounds=(0, np.inf), x_scale=start, diff_step=1e-5
        )
    return float(2 * result.cost * case.noise_std**2)
