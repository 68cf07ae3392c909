"""The report's tables, as DataFrames whose headings and cells are formatted for display."""

import pandas as pd

from lossjump.study.results import StudyResults
from lossjump.study.summary import ERROR_LABELS, Verdict, format_number, list_correlations

MAX_OUTLIER_ROWS = 100


def build_correlation_table(verdict: Verdict) -> pd.DataFrame:
    """Return one row for each pair of fitted constants in `verdict`."""
    rows = [(first, second, f"{value:.3f}") for first, second, value in list_correlations(verdict)]
    return pd.DataFrame(rows, columns=["Constant", "Other constant", "Correlation"])


def build_noise_table(verdict: Verdict) -> pd.DataFrame:
    """Return the noise level of each measured field in `verdict`, and of each of its sensors."""
    rows = []
    for field, noise in verdict["noise"].items():
        source = "given" if noise["given"] else "estimated from the misfit"
        if noise["grows"]:
            source += "; grows with the signal"
        if noise["resolution"]:
            source += f"; rounded to {noise['resolution']:.3g}"
        rows.append((field, format_number(noise["deviation"]), source))
        for sensor, deviation in noise["sensors"].items():
            rows.append((f"{field}, {sensor}", format_number(deviation), ""))
    return pd.DataFrame(rows, columns=["Readings", "Noise (standard deviation)", "Source"])


def build_outlier_table(verdict: Verdict) -> pd.DataFrame:
    """Return the first MAX_OUTLIER_ROWS outliers in `verdict`: location, value and prediction."""
    rows = [
        (
            " of ".join(filter(None, [str(outlier["line"]), outlier.get("experiment")])),
            f"{outlier['sensor'] or outlier['field']} = {outlier['value']:.10g}",
            f"{outlier['predicted']:.6g}",
        )
        for outlier in verdict["outlier_readings"][:MAX_OUTLIER_ROWS]
    ]
    return pd.DataFrame(rows, columns=[verdict["outliers_are"].capitalize(), "Reading", "Answer"])


def build_run_table(results: StudyResults) -> pd.DataFrame:
    """Return each run in `results` with its true errors, final model loss and reason to stop."""
    error_label = ERROR_LABELS["relative_l2"].capitalize()
    errors_by_run = {name: results.compute_relative_errors(name) for name in results.runs_by_name}
    return pd.DataFrame(
        {
            "Run": name,
            **{
                f"{error_label} of {field}": format_number(error)
                for field, error in errors_by_run[name].items()
            },
            "Model loss": format_number(run.history["model_loss"].iloc[-1]),
            "Stopped because": run.settings["stopped_because"],
        }
        for name, run in results.runs_by_name.items()
    )
