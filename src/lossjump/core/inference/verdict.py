"""The verdict: the summary of a solution that the report, the terminal and the Python API show."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lossjump.core.observations import MAX_SCORED_ROWS, Dataset, ObservationTable
from lossjump.core.pde.problem import PDE
from lossjump.core.pde.structure import find_gauge_fields

type Predictor = Callable[[np.ndarray], np.ndarray]  # points (n, axes) to values (n, fields)

# Below this estimated relative error, a solution is assessed even if its run has not converged.
ACCEPTABLE_ERROR = 1e-2
MIN_IMPROVEMENT_FACTOR = 2.0  # by which a mean squared error must fall for the physics to help
# A pretrained fit is good up to this RMS error, over the field's standard deviation.
GOOD_FIT_RELATIVE_ERROR = 0.25
MIN_HIT_COUNT = 2  # starts that must reach a minimum before the equations are judged by it
GOOD_FIT_POINT_COUNT = 2000  # interior points at which that is measured if the truth is unknown


def build_verdict(
    problem: PDE,
    data: Dataset,
    solution: Predictor,
    diagnostics: dict[str, Any],
    pretrained: Predictor | None,
    error_history: Sequence[float] | None,
    jump: bool | None = None,
) -> dict[str, Any]:
    """Return the content of verdict.json, without `checkpoint`.

    Args:
        problem: The problem, in the user's units.
        data: Its observations and, if known, its true solution.
        solution: The trained network.
        diagnostics: The diagnostics stored in the checkpoint of `solution`.
        pretrained: The network fitted to the data alone, if there is one.
        error_history: The mean squared error of `solution` from the switch onward.
        jump: Whether the error of the plain switch jumped; None if that was not measured.
    """
    is_converged = bool(diagnostics.get("converged"))
    true_errors = compute_relative_errors(problem, data, solution)
    solver_errors = [diagnostics.get("estimated_error", {}).get(name) for name in problem.fields]
    fields = {
        name: {"relative_l2": true_errors.get(name), **_combine_errors(diagnostics, name)}
        for name in problem.fields
    }
    is_accurate = is_converged or all(
        error is not None and error < ACCEPTABLE_ERROR for error in solver_errors
    )
    physics, reason = _classify_physics(
        problem, data, solution, pretrained, diagnostics, is_accurate
    )
    has_lack_of_fit = bool(diagnostics.get("disagreements"))
    constants, alternatives = _judge_constants(problem, diagnostics)
    if jump is not None and pretrained is not None:
        reference = solution if is_accurate and not has_lack_of_fit else None
        jump = _classify_jump(problem, data, pretrained, reference, jump)
    peak_ratio = None
    has_baseline = data.truth_known and pretrained is not None
    if has_baseline and error_history is not None and len(error_history):
        errors = np.asarray(error_history, float)
        peak_ratio = errors.max() / errors[0] if errors[0] > 0 else None
    outliers, line_numbers = diagnostics.get("outliers", []), data.measured.line_numbers
    has_line_numbers = line_numbers is not None and line_numbers.min(initial=1)
    return _convert_to_json_types(
        {
            "converged": is_converged,
            "physics": physics,
            "jump": jump,
            "peak_ratio": peak_ratio,
            "fields": fields,
            "constants": constants,
            "alternatives": alternatives,
            "search": diagnostics.get("search"),
            "censored": diagnostics.get("censored", []),
            "tested": bool(diagnostics.get("tested")),
            "outliers": sorted({outlier["line"] for outlier in outliers}),
            "stalled": bool(diagnostics.get("stalled")),
            "doubt": diagnostics.get("doubt"),
            "method": diagnostics.get("method", "network"),
            "window_count": diagnostics.get("window_count", 1),
            "valid_until": diagnostics.get("valid_until"),
            "has_shock": bool(diagnostics.get("has_shock")),
            "assessed": bool(diagnostics),
            "why": reason,
            "disagreements": diagnostics.get("disagreements", []),
            "correlations": diagnostics.get("correlations", {}),
            "combinations": diagnostics.get("combinations", []),
            "noise": diagnostics.get("noise", {}),
            "noise_memory": diagnostics.get("memory"),
            "outlier_readings": outliers,
            "outliers_are": "line" if has_line_numbers else "position",
        }
    )


def _judge_constants(
    problem: PDE, diagnostics: dict[str, Any]
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the verdict's `constants` and `alternatives`, with `trusted` for each constant."""
    defaults = dict.fromkeys(("value", "standard_error", "interval", "at_bound", "loose"), None)
    alternatives = diagnostics.get("alternatives", [])
    is_reliable = diagnostics.get("converged") and not diagnostics.get("disagreements")
    constants = {}
    for name in problem.unknowns:
        entry = {**defaults, "determined": False} | diagnostics.get("constants", {}).get(name, {})
        is_tested = diagnostics.get("tested") or entry.get("source") == "conditions"
        others = [each["constants"][name] for each in alternatives if name in each["constants"]]
        is_unique = entry["determined"] and all(
            other["determined"] and abs(other["value"] - entry["value"]) <= entry["standard_error"]
            for other in others
        )
        is_trusted = is_reliable and is_tested and is_unique and not entry["loose"]
        constants[name] = entry | {"trusted": bool(is_trusted)}
    return constants, [
        {key: value for key, value in each.items() if key != "checkpoint"}
        | {
            "constants": {
                name: entry | {"trusted": constants[name]["trusted"]}
                for name, entry in each["constants"].items()
            },
            "has_model": bool(each.get("checkpoint")),
        }
        for each in alternatives
    ]


def _combine_errors(diagnostics: dict[str, Any], field: str) -> dict[str, float | None]:
    """Return the relative error of `field` from the solver and the noise, or a bound on its RMS.

    Both refer to the whole region. A field that cannot be distinguished from zero, even at the
    data's rows, has the bound alone. One whose error has no finite estimate has neither.
    """
    solver_error = diagnostics.get("estimated_error", {}).get(field)
    if solver_error is None:
        return {"estimated_error": None, "zero_within": None}
    at_rows = diagnostics.get("uncertainty", {}).get(field, {"absolute": 0.0, "relative": 0.0})
    noise = diagnostics.get("domain_uncertainty", {}).get(field, at_rows)
    bound = diagnostics.get("zero_within", {}).get(field)
    if bound is None:
        if noise["relative"] < 1 or at_rows["relative"] < 1:
            error = min(math.hypot(solver_error, noise["relative"]), 1.0)
            return {"estimated_error": error, "zero_within": None}
        rms = diagnostics.get("rms", {}).get(field)
        if rms is None or noise["absolute"] < rms:
            return {"estimated_error": None, "zero_within": None}
        bound = rms * (1 + solver_error)
    return {"estimated_error": None, "zero_within": bound + noise["absolute"]}


def compute_relative_errors(problem: PDE, data: Dataset, model: Predictor) -> dict[str, float]:
    """Return the relative L2 error of `model` by field of `problem`.

    Fields whose truth in `data` is unknown or zero are omitted.
    """
    if not data.truth_known:
        return {}
    errors, norms = _compute_rms_errors(problem, model(data.scoring.points), data.scoring.values)
    return {
        name: error / norm
        for name, error, norm in zip(problem.fields, errors, norms, strict=True)
        if norm > 0
    }


def _compute_rms_errors(
    problem: PDE, values: np.ndarray, reference: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each field's RMS of `values` - `reference`, and of `reference`, where that is finite.

    A field that is defined up to an additive constant is compared up to that constant.
    """
    errors, norms = np.full((2, len(problem.fields)), np.nan)
    gauge_fields = find_gauge_fields(problem)
    for field, mask in enumerate(np.isfinite(reference).T):
        if mask.any():
            difference = values[mask, field] - reference[mask, field]
            is_gauge = field in gauge_fields
            errors[field] = difference.std() if is_gauge else np.sqrt(np.mean(difference**2))
            norms[field] = np.sqrt(np.mean(reference[mask, field] ** 2))
    return errors, norms


def _classify_physics(
    problem: PDE,
    data: Dataset,
    solution: Predictor,
    pretrained: Predictor | None,
    diagnostics: dict[str, Any],
    is_accurate: bool,
) -> tuple[str, str]:
    """Return the verdict's `physics` and `why`: whether `solution` improves on `pretrained`.

    `is_accurate` says that the run converged, or that its estimated errors are acceptable.
    """
    if diagnostics.get("disagreements"):
        has_unknowns = problem.unknowns or diagnostics.get("series")
        if diagnostics.get("converged") and problem.unknowns and not _is_best_fit(diagnostics):
            return "unknown", (
                "This fit misses the readings, but it is the result of a local search: other first "
                "guesses may fit better."
            )
        if diagnostics.get("converged") or (is_accurate and not has_unknowns):
            return "disagrees", "Their solution misses the readings by more than noise explains."
        return "unknown", "The answer misses the readings, but further steps may change that."
    if pretrained is None:
        return "unknown", "There is no pretrained network to compare with."
    if not is_accurate:
        return "unknown", "The equations are not yet solved well enough to judge them."
    if data.truth_known:
        truth = data.scoring
        initial_errors, final_errors = (
            _compute_rms_errors(problem, model(truth.points), truth.values)[0]
            for model in (pretrained, solution)
        )
        is_scored, error_kind = np.isfinite(truth.values).any(axis=0), "true"
    elif diagnostics.get("tested"):
        # The solution passes the lack-of-fit tests, so it is the reference, to within its error.
        table = data.measured.subsample_rows(MAX_SCORED_ROWS)
        reference = np.where(np.isfinite(table.values), solution(table.points), np.nan)
        distances, norms = _compute_rms_errors(problem, pretrained(table.points), reference)
        is_scored, error_kind = np.isfinite(table.values).any(axis=0), "estimated"
        solver_errors = norms * [
            diagnostics["estimated_error"].get(name, np.nan) for name in problem.fields
        ]
        # Both networks were fitted to the same noise, so both have the error that it causes.
        noise_errors = [diagnostics["uncertainty"][name]["absolute"] for name in problem.fields]
        initial_errors = np.hypot(distances, noise_errors)
        final_errors = np.hypot(solver_errors, noise_errors)
    else:
        return "unknown", "There are too few readings to test the equations."

    is_worse = is_scored & ~(final_errors <= initial_errors)  # NaN counts as worse.
    if is_worse.any():
        names = ", ".join(problem.fields[field] for field in np.flatnonzero(is_worse))
        return "no gain", f"The {error_kind} error of {names} is above the pretrained network's."
    if not (MIN_IMPROVEMENT_FACTOR * final_errors**2 < initial_errors**2)[is_scored].any():
        return "no gain", f"The {error_kind} error is about that of the pretrained network."
    return "helps", f"The {error_kind} error is below that of the network fitted to the data alone."


def _is_best_fit(diagnostics: dict[str, Any]) -> bool:
    """Return whether enough starts of a search reached the fit that `diagnostics` describe."""
    return bool(diagnostics.get("search", {}).get("hits", 0) >= MIN_HIT_COUNT)


def _classify_jump(
    problem: PDE, data: Dataset, pretrained: Predictor, reference: Predictor | None, has_risen: bool
) -> bool | None:
    """Return whether the plain switch spoiled a good fit, or None if that cannot be decided.

    `has_risen` says that its error rose. That is a jump only if `pretrained` is a good fit over
    the whole region, not just at the data's rows. `reference` replaces an unknown truth.
    """
    if not np.ptp(data.measured.points, axis=0).all():
        return False
    if data.truth_known:
        truth = data.scoring
    elif reference is not None:
        points = problem.sample_interior(GOOD_FIT_POINT_COUNT, np.random.default_rng(0))
        truth = ObservationTable(points, reference(points))
    else:
        return None
    mask = np.isfinite(data.measured.values).any(axis=0) & np.isfinite(truth.values).any(axis=0)
    errors = _compute_rms_errors(problem, pretrained(truth.points), truth.values)[0][mask]
    if not (errors <= GOOD_FIT_RELATIVE_ERROR * np.nanstd(truth.values[:, mask], axis=0)).any():
        return False
    # Noise in the held-out rows can hide a jump.
    return has_risen if has_risen or data.truth_known else None


def _convert_to_json_types(value: Any) -> Any:
    """Return `value` with built-in types for NumPy scalars, and None for non-finite numbers."""
    if isinstance(value, dict):
        return {key: _convert_to_json_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_convert_to_json_types(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
