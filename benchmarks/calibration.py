"""Fits simulated data from far guesses; measures the minima found and the intervals' coverage.

    python benchmarks/calibration.py OUT.csv [--repeats N] [--seed N] [--cases NAME...]

Exits with 1 unless 95% of the fits find the best minimum, no fewer than scipy finds from the same
guesses; no constant of another minimum is trusted; 90% of the intervals and of the bands cover the
truth; and at most 5% of the fits fail a lack-of-fit test.
"""

import argparse
import sys
import time
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import lossjump
from fit_cases import CASES, fit_with_scipy
from lossjump.io.model import TrainedModel

AUTOCORRELATION = 0.8  # at lag 1, of the AR(1) part of the correlated noise
NOISE_KINDS = ("white", "correlated", "rounded")
MIN_SERIES_LENGTH = 50  # a shorter record has white noise: it cannot show another kind
MAX_GUESS_RATIO = 30
Z_95 = 1.96  # half-width of a 95% band, in standard errors
BEST_COST_RATIO = 1.1  # of a sum of squares at the best minimum to scipy's from the true values
MIN_SUCCESS_RATE, MIN_COVERAGE, MAX_DISAGREEMENT_RATE = 0.95, 0.9, 0.05


def add_noise(
    exact_values: np.ndarray, kind: str, noise_std: float, rng: np.random.Generator
) -> np.ndarray:
    """Return `exact_values` (sensors, times) with noise of one `kind`, scaled by `noise_std`."""
    white, correlated = rng.normal(size=(2, *exact_values.shape))
    if kind == "white":
        return exact_values + noise_std * white
    if kind == "rounded":
        resolution = noise_std * rng.uniform(2, 4)
        return resolution * np.round(exact_values / resolution + 0.1 * white)
    for index in range(1, exact_values.shape[1]):
        innovation = np.sqrt(1 - AUTOCORRELATION**2) * correlated[:, index]
        correlated[:, index] = AUTOCORRELATION * correlated[:, index - 1] + innovation
    return exact_values + noise_std * (correlated + 0.5 * white)


def is_covered(interval: list[float | None] | None, value: float) -> bool:
    """Return whether `interval` exists and contains `value`. An end that is None is open."""
    if interval is None:
        return False
    low, high = interval
    return (low is None or low <= value) and (high is None or value <= high)


def run_trial(name: str, kind: str, rng: np.random.Generator) -> dict[str, Any]:
    """Fit the case `name` to data with noise of this `kind`, and return its row of the table."""
    case = CASES[name]
    true_values = {key: value * rng.uniform(0.9, 1.1) for key, value in case.true_values.items()}
    guesses = {
        key: value * MAX_GUESS_RATIO ** rng.uniform(-1, 1) for key, value in true_values.items()
    }
    exact_values = case.solution(**case.points, **true_values)
    kind = kind if exact_values.shape[1] >= MIN_SERIES_LENGTH else "white"
    values = add_noise(exact_values, kind, case.noise_std, rng)
    data, start = pd.DataFrame(case.build_columns(values)), time.process_time()
    problem = lossjump.Problem(**case.build_keys(guesses))
    result = lossjump.solve(problem, data=data, seed=int(rng.integers(1000)), progress=False)
    seconds, verdict = time.process_time() - start, result.verdict
    assert isinstance(result.model, TrainedModel)
    predicted = result.model.predict(data[list(case.points)])
    max_cost = BEST_COST_RATIO * fit_with_scipy(case, values, true_values)
    is_in_band = (predicted["u"] - exact_values.ravel()).abs() <= Z_95 * predicted["u_std"]
    constants = verdict["constants"]
    return {
        "problem": name,
        "noise": kind,
        "best": ((predicted["u"] - data["u"]) ** 2).sum() <= max_cost,
        "scipy_best": fit_with_scipy(case, values, guesses) <= max_cost,
        "constants": len(constants),
        "trusted": sum(constant["trusted"] for constant in constants.values()),
        "covered": sum(is_covered(constants[key]["interval"], true_values[key]) for key in guesses),
        "band_coverage": is_in_band.mean(),
        "disagrees": bool(verdict["disagreements"]),
        "converged": verdict["converged"],
        "splines": verdict["method"] == "splines",
        "alternatives": len(verdict["alternatives"]),
        "outliers": len(verdict["outliers"]),
        "censored": len(verdict["censored"]),
        "cpu_seconds": seconds,
    }


def main() -> None:
    """Run every trial, write the table, and print the totals by problem and by kind of noise."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_path", type=Path, metavar="out")
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options, rows = parser.parse_args(), []
    options.output_path.parent.mkdir(parents=True, exist_ok=True)
    for repeat, name in product(range(options.repeats), options.cases):
        case_index = list(CASES).index(name)
        kind = NOISE_KINDS[(repeat + case_index) % len(NOISE_KINDS)]
        rows.append(
            run_trial(name, kind, np.random.default_rng([options.seed, repeat, case_index]))
        )
        pd.DataFrame(rows).to_csv(options.output_path, index=False)

    table = pd.DataFrame(rows).assign(fits=1)
    totals = table.sum(numeric_only=True)
    for key in ("problem", "noise"):
        print(table.groupby(key, sort=False).sum(numeric_only=True).round(1).to_string(), "\n")
    wrongly_trusted_count = table.loc[~table["best"], "trusted"].sum()
    print(totals.round(1).to_string(), f"\ntrusted at a wrong minimum: {wrongly_trusted_count}")
    sys.exit(
        bool(
            totals["best"] < max(MIN_SUCCESS_RATE * len(table), totals["scipy_best"])
            or wrongly_trusted_count
            or totals["covered"] < MIN_COVERAGE * totals["constants"]
            or totals["band_coverage"] < MIN_COVERAGE * len(table)
            or totals["disagrees"] > MAX_DISAGREEMENT_RATE * len(table)
        )
    )


if __name__ == "__main__":
    main()
