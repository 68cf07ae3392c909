"""The paper's claims as criteria, each checked on one seed at a time. See docs/claims.md."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lossjump.analysis.jumps import compute_sustained_rise, find_peak_epoch, is_jump
from lossjump.analysis.spectra import Spectrum
from lossjump.analysis.tables import format_markdown_table
from lossjump.paper.analysis.prediction import (
    MIN_MODE_COSINE,
    PREDICTION_FACTOR,
    PredictedBranch,
    iterate_predictions,
)
from lossjump.paper.analysis.runs import RunCollection
from lossjump.paper.analysis.spectra import compute_spectrum, load_spectrum
from lossjump.paper.analysis.stages import count_sign_changes
from lossjump.workflow.store.results import StoredRun

# A mode has converged while its error is at most this fraction of the target's amplitude in it.
MODE_TOLERANCE = 0.1
# The fraction of the squared error above which the low modes dominate it.
LOW_MODE_FRACTION_THRESHOLD = 0.5
KERNEL_TOLERANCE = 0.05

_CLAIM_STATEMENTS = {
    1: "The error jumps when training switches from the data loss to the model loss",
    2: "The error also jumps at small learning rates",
    3: "The jump is not an artefact of the optimiser, the precision or the sampling",
    4: "The jump occurs when the new loss contains higher derivatives",
    5: "Low frequencies are fitted first, and dominate the error at its peak",
    6: "After the jump, the error descends in several stages",
    7: "Theorem 1 predicts a wide network's kernels to within 5%",
    8: "The network linearized in its weights predicts the jump",
}


class CheckResult(NamedTuple):
    """One criterion on one seed.

    Attributes:
        value: The quantity that the criterion measures.
        passed: Whether it is met. None if the run stopped too early to decide.
    """

    value: float
    passed: bool | None


def check_jump(history: pd.DataFrame, control_history: pd.DataFrame) -> CheckResult:
    """Return the sustained ratio of `history`, and whether it is a jump given `control_history`."""
    rise = compute_sustained_rise(history)
    return CheckResult(rise.ratio, is_jump(rise, compute_sustained_rise(control_history)))


def check_run_jump(run: StoredRun, control_run: StoredRun) -> CheckResult:
    """Return `check_jump` for `run`, undecided if it fails but is shorter than `control_run`.

    The sustained ratio can only grow with more epochs, so a shortened run can confirm a jump but
    cannot refute one.
    """
    result = check_jump(run.history, control_run.history)
    stopped_early = run.stage["epochs"] < control_run.stage["epochs"] and not run.diverged
    return result._replace(passed=None) if stopped_early and not result.passed else result


def check_low_mode_converges_first(spectrum: Spectrum) -> CheckResult:
    """Return by how many epochs the target's lowest frequency converges before its highest.

    `spectrum` is that of a pretraining run. A frequency converges at the first snapshot from which
    its relative error stays within MODE_TOLERANCE. The check passes if the lead is positive.
    """
    convergence_epochs = []
    for frequency in spectrum.find_target_frequency_range():
        target_amplitude = spectrum.target[frequency].max()
        relative_errors = spectrum.error[:, frequency].max(axis=1) / target_amplitude
        index = max([-1, *np.flatnonzero(relative_errors > MODE_TOLERANCE)]) + 1
        has_converged = index < len(relative_errors)
        convergence_epochs.append(float(spectrum.epochs[index]) if has_converged else np.inf)
    low_epoch, high_epoch = convergence_epochs
    return CheckResult(high_epoch - low_epoch, low_epoch < high_epoch)


def check_peak_in_low_modes(history: pd.DataFrame, spectrum: Spectrum) -> CheckResult:
    """Return the low modes' fraction of the squared error in `spectrum` at the peak of `history`.

    The check passes if it exceeds both LOW_MODE_FRACTION_THRESHOLD and its value at the switch.
    """
    fraction = float(spectrum.low_share[spectrum.get_snapshot_index(find_peak_epoch(history))])
    passed = fraction > LOW_MODE_FRACTION_THRESHOLD and fraction > spectrum.low_share[0]
    return CheckResult(fraction, passed)


def check_multistage_descent(history: pd.DataFrame, spectrum: Spectrum) -> CheckResult:
    """Return `count_sign_changes(history, spectrum)`. The check passes if there is at least one."""
    change_count = count_sign_changes(history, spectrum)
    return CheckResult(change_count, change_count > 0)


def check_kernel_formula(responses: pd.DataFrame, formula: str) -> CheckResult:
    """Return the largest relative error of the column `formula` of `responses` against `measured`.

    The check passes if it is within KERNEL_TOLERANCE.
    """
    max_error = float(np.abs(responses[formula] / responses["measured"] - 1).to_numpy().max())
    return CheckResult(max_error, max_error <= KERNEL_TOLERANCE)


def check_predicted_height(branch: PredictedBranch) -> CheckResult:
    """Return the height ratio of `branch`. It passes within PREDICTION_FACTOR of 1."""
    ratio = branch.compute_height_ratio()
    return CheckResult(ratio, 1 / PREDICTION_FACTOR <= ratio <= PREDICTION_FACTOR)


def check_predicted_curve(branch: PredictedBranch) -> CheckResult:
    """Return the curve factor of `branch`. It passes up to PREDICTION_FACTOR."""
    factor = branch.compute_curve_factor()
    return CheckResult(factor, factor <= PREDICTION_FACTOR)


def check_predicted_modes(branch: PredictedBranch) -> CheckResult:
    """Return the mode cosine of `branch`. It passes from MIN_MODE_COSINE."""
    cosine = branch.compute_mode_cosine()
    return CheckResult(cosine, cosine >= MIN_MODE_COSINE)


def classify_results(results: Sequence[CheckResult]) -> str:
    """Return "supported" if all `results` pass, "not supported" if all fail, or "inconclusive"."""
    outcomes = {result.passed for result in results}
    if outcomes == {True}:
        return "supported"
    return "not supported" if outcomes == {False} else "inconclusive"


def build_claims_table(
    runs: RunCollection, layout: Mapping[str, Any], responses: pd.DataFrame
) -> pd.DataFrame:
    """Return claims.csv, with one row for each claim and measure.

    `value`, `low` and `high` are the median, minimum and maximum over the seeds. `held` counts the
    seeds that pass.

    Args:
        runs: The finished runs that `layout` names.
        layout: The parsed `Layout.claim_rows()`: which runs each claim compares.
        responses: The table of `build_response_table`, for claim 7.
    """
    rows = []
    for claim, experiment, measure, results in _run_checks(runs, layout, responses):
        values = pd.Series([result.value for result in results], dtype=float)
        rows.append(
            {
                "claim": claim,
                "experiment": experiment,
                "measure": measure,
                "value": values.median(),
                "low": values.min(),
                "high": values.max(),
                "seeds": len(results),
                "held": sum(bool(result.passed) for result in results),
                "verdict": classify_results(results),
            }
        )
    return pd.DataFrame(rows).sort_values("claim", kind="stable")


def _run_checks(
    runs: RunCollection, layout: Mapping[str, Any], responses: pd.DataFrame
) -> Iterator[tuple[int, str, str, list[CheckResult]]]:
    """Yield (claim number, experiment, measure, one result per seed) for each row of the table."""
    for comparison in layout["controls"]:
        experiment = comparison["experiment"]
        branch_runs = runs.get_runs(experiment, comparison["branch"])
        control_runs = runs.get_runs(experiment, comparison["sham"])
        results = [check_run_jump(*pair) for pair in zip(branch_runs, control_runs, strict=True)]
        yield comparison["claim"], experiment, f"sustained ratio: {comparison['label']}", results

    experiment = layout["modes"]["experiment"]
    pretraining_runs = runs.get_pretraining_runs(experiment)
    results = [check_low_mode_converges_first(load_spectrum(run)) for run in pretraining_runs]
    yield 5, experiment, "lead in epochs: lowest mode converges first", results
    results = [
        check_low_mode_converges_first(compute_spectrum(run, windowed=True))
        for run in pretraining_runs
    ]
    yield 5, experiment, "lead in epochs: lowest mode converges first, windowed", results

    for claim, key, check, measure in (
        (5, "modes", check_peak_in_low_modes, "share of the energy: low modes at the peak"),
        (6, "stages", check_multistage_descent, "number of pairs: maxima of opposite sign"),
    ):
        experiment = layout[key]["experiment"]
        branch_runs = runs.get_runs(experiment, layout[key]["branch"])
        results = [check(run.history, load_spectrum(run)) for run in branch_runs]
        yield claim, experiment, measure, results

    for comparison in layout["controls"]:
        if comparison["claim"] == 1:
            experiment = comparison["experiment"]
            results = [
                check_peak_in_low_modes(run.history, compute_spectrum(run, windowed=True))
                for run in runs.get_runs(experiment, comparison["branch"])
            ]
            yield 5, experiment, f"share of the energy: {comparison['label']}, windowed", results

    for formula in ("printed", "corrected"):
        measure = f"largest relative error: as {formula}"
        yield 7, "kernels", measure, [check_kernel_formula(responses, formula)]

    for quantity, aspect, check_prediction in (
        ("predicted over measured", "height", check_predicted_height),
        ("largest factor", "curve", check_predicted_curve),
        ("cosine", "modes", check_predicted_modes),
    ):
        for comparison, branches in iterate_predictions(runs, layout):
            measure = f"{quantity}: {comparison['label']} {aspect}"
            yield 8, comparison["experiment"], measure, list(map(check_prediction, branches))


def format_claims_summary(claims_table: pd.DataFrame) -> str:
    """Return a Markdown table with one line per claim of `claims_table`, grouped by verdict."""
    rows = []
    for claim, statement in _CLAIM_STATEMENTS.items():
        claim_rows = claims_table[claims_table["claim"] == claim]
        verdicts = [
            f"**{verdict}**: {', '.join(map(_format_case_name, group['measure']))}"
            for verdict, group in claim_rows.groupby("verdict", sort=False)
        ]
        if verdicts:
            rows.append((f"{claim}. {statement}", "; ".join(verdicts)))
    return format_markdown_table(pd.DataFrame(rows, columns=["Claim", "Verdict"]))


def _format_case_name(measure: str) -> str:
    """Return the case from a `measure` of the form "quantity: case"."""
    return measure.split(": ")[-1].replace(", windowed", " (windowed)")
