"""The ODE forward model, against closed-form solutions."""

import numpy as np
import pytest

from classical_fits import create_fit, define_ode
from lossjump.core.inference.classical_model import SolveError
from lossjump.core.inference.ode_model import ODEModel

TIMES = np.array([7.0, 0.0, 2.0, 7.0, 10.0])  # unsorted, with the start and a repeat


def create_model(keys):
    return create_fit(keys, TIMES, np.cos(TIMES))[0].model


def test_ode_model_solves_second_order_and_algebraic_equations():
    keys = define_ode(10, ["q = w*u_t", "u_tt = -w^2*u"], ["u = a", "u_t = 0"], w=1, a=1)
    model = create_model(keys | {"fields": ["u", "q"]})
    values, compute_sensitivity = model.predict(np.array([2.0, 3.0]), TIMES[:, None], 1)
    cosine, sine = np.cos(2 * TIMES), np.sin(2 * TIMES)
    assert isinstance(model, ODEModel)
    assert values == pytest.approx(np.c_[3 * cosine, -12 * sine], abs=1e-5)
    assert compute_sensitivity()[:, 0] == pytest.approx(np.c_[-3 * TIMES * sine, cosine], abs=1e-2)


@pytest.mark.parametrize(
    ("pulse", "area"),
    [
        ("exp(-((t - 3.7)/1e-4)^2)", np.pi**0.5 * 1e-4),
        ("exp(-((t - 3.7*a)/1e-4)^2)", np.pi**0.5 * 1e-4),
        ("where(t > 3.7 and t < 3.72, 0.01, 0)", 2e-4),
    ],
)
def test_ode_model_resolves_narrow_pulse(pulse, area):
    model = create_model(define_ode(10, f"u_t = 1e4*a*{pulse}", "u = 0", a=1))
    values = model.predict(np.ones(1), TIMES[:, None], 0).values[:, 0]
    assert values == pytest.approx(1e4 * area * (TIMES > 4), abs=1e-3)


def test_ode_model_resolves_pulse_in_table(tmp_path):
    grid, path = np.linspace(0, 10, 1001), tmp_path / "inflow.csv"
    rows = np.c_[grid, np.exp(-(((grid - 5.3) / 0.03) ** 2))]
    np.savetxt(path, rows, delimiter=",", header="t,inflow", comments="")
    keys = define_ode(10, "u_t = a*inflow", "u = 0", a=1) | {"inputs": {"inflow": str(path)}}
    values = create_model(keys).predict(np.ones(1), TIMES[:, None], 0).values[:, 0]
    assert values == pytest.approx(0.03 * np.pi**0.5 * (TIMES > 6), abs=1e-4)


@pytest.mark.parametrize(
    ("equation", "conditions"),
    [("u_t = a*u^2", "u = 1"), ("u_tt = -1e12*a*u", ["u = 1", "u_t = 0"])],
)
def test_ode_model_abandons_solve_within_work_limit(equation, conditions):
    model = create_model(define_ode(10, equation, conditions, a=1))
    with pytest.raises(SolveError):
        model.predict(np.ones(1), TIMES[:, None], 0, max_work=0.01)
    assert model.work < 0.011


def test_implicit_ode_uses_splines():
    model = create_model(define_ode(10, "u_t + u_t^3 = 2*a", "u = 0", a=1))
    assert not isinstance(model, ODEModel)
    assert model.predict(np.ones(1), TIMES[:, None], 0).values[:, 0] == pytest.approx(
        TIMES, abs=1e-3
    )
