"""Times fits from guesses 1.5 times off, beside scipy's `least_squares` over a classical solver.

    python benchmarks/fit.py OUT.csv

`seconds` is the wall time of `lossjump.solve`, after the imports. For the rod, `command_seconds` is
that of `lossjump solve`, from the start of its process to the verdict and the report.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from fit_cases import CASES, ROD, Case, fit_with_scipy
from lossjump import Problem, solve
from lossjump.io.model import TrainedModel

GUESS_RATIO = 1.5


def time_command(keys: dict[str, Any], data: pd.DataFrame) -> float:
    """Return the seconds that `lossjump solve` takes on the problem `keys` with `data`."""
    with tempfile.TemporaryDirectory() as directory:
        data.to_csv(Path(directory, "data.csv"), index=False)
        text = yaml.safe_dump(keys | {"data": "data.csv"}, sort_keys=False)
        Path(directory, "problem.yaml").write_text(text)
        arguments = [str(Path(sys.executable).with_name("lossjump")), "solve", "problem.yaml"]
        start = time.perf_counter()
        subprocess.run(arguments, cwd=directory, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


def time_case(name: str, case: Case) -> dict[str, Any]:
    """Fit `case` by both methods, and return its row of the table, labeled `name`."""
    exact_values = case.solution(**case.points, **case.true_values)
    values = np.random.default_rng(0).normal(exact_values, case.noise_std)
    guesses = {key: GUESS_RATIO * value for key, value in case.true_values.items()}
    keys, data = case.build_keys(guesses), pd.DataFrame(case.build_columns(values))
    start = time.perf_counter()
    result = solve(Problem(**keys), data=data, progress=False)
    middle = time.perf_counter()
    scipy_cost = fit_with_scipy(case, values, guesses)
    end = time.perf_counter()
    assert isinstance(result.model, TrainedModel)
    predicted = result.model.predict(data[list(case.points)])["u"]
    return {
        "case": name,
        "constants": len(guesses),
        "seconds": middle - start,
        "scipy_seconds": end - middle,
        "command_seconds": time_command(keys, data) if case is ROD else None,
        "sum_of_squares_over_scipy": ((predicted - data["u"]) ** 2).sum() / scipy_cost,
        "method": result.verdict["method"],
    }


def main() -> None:
    """Time each case, then write and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_path", type=Path, metavar="out")
    output_path = parser.parse_args().output_path
    output_path.parent.mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame([time_case(*item) for item in (CASES | {"rod": ROD}).items()])
    table.to_csv(output_path, index=False)
    print(table.round(3).to_string(index=False))


if __name__ == "__main__":
    main()
