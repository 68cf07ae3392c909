"""A verdict as sentences, which both the terminal and the top of the report show."""

import math
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Any

type Verdict = dict[str, Any]  # the content of verdict.json

MAX_LISTED_OUTLIERS = 12
# The absolute correlation of two constants above which a warning names them.
CORRELATION_WARNING_THRESHOLD = 0.95
ERROR_LABELS = {"relative_l2": "true relative error", "estimated_error": "estimated relative error"}

_PHYSICS_SENTENCES = {
    "helps": "The physics helps.",
    "no gain": "The physics brings no gain.",
    "disagrees": "The data and the equations disagree.",
    "unknown": "Whether the physics helps is unknown.",
}
_JUMP_SENTENCES = {
    True: "The plain switch spoils a good fit: its error jumps.",
    False: "The plain switch spoils no good fit: there is no jump.",
    None: "Whether the plain switch's error jumps cannot be told.",
}


def summarize_verdict(verdict: Verdict) -> list[str]:
    """Return the sentences on the results in `verdict`, followed by its warnings."""
    return [*describe_results(verdict), *describe_warnings(verdict)]


def describe_results(verdict: Verdict) -> Iterator[str]:
    """Yield the results in `verdict`, starting with what the user asked for.

    That is the fitted constants if there are any, the comparison with pretraining in a study, and
    otherwise the solution's fields.
    """
    is_study, is_pretrained = verdict.get("study"), verdict.get("pretrained", True)
    is_forward = not verdict["constants"] and not (is_study and is_pretrained)
    if is_forward and verdict["converged"]:
        yield f"Solved for {format_list(verdict['fields'])}. The run converged."
    elif is_forward:
        yield f"The solve for {format_list(verdict['fields'])} has not converged."
    yield from _describe_method(verdict)
    for name, constant in verdict["constants"].items():
        if constant["determined"]:
            caveat = "" if constant["trusted"] else ", not to be trusted"
            error_kind = "estimated error" if _is_eigenvalue(constant) else "one standard error"
            ends = None if _is_eigenvalue(constant) else constant.get("interval")
            interval = f" Its 95% interval is {_format_interval(ends, constant)}." if ends else ""
            yield f"{name} = {format_estimate(constant)} ({error_kind}){caveat}.{interval}"
    yield from _describe_unidentifiable_constants(verdict)
    if is_pretrained or is_study:
        yield f"{_PHYSICS_SENTENCES[verdict['physics']]} {verdict['why']}"
    if is_study:
        yield _JUMP_SENTENCES[verdict["jump"]]
    for name, field in verdict["fields"].items():
        errors = [
            f"{label} {format_number(field[key])}"
            for key, label in ERROR_LABELS.items()
            if field[key] is not None
        ]
        if errors:
            yield f"{name}: {', '.join(errors)}."
        if (bound := field["zero_within"]) is not None:
            yield f"{name} is zero to within about {format_number(bound)}."
    if verdict["converged"] and not is_forward:
        yield "The run converged."
    if "checkpoint" in verdict:
        yield f"Checkpoint to use: {verdict['checkpoint']}"


def _is_eigenvalue(constant: dict[str, Any]) -> bool:
    return constant.get("source") == "conditions"


def _describe_method(verdict: Verdict) -> Iterator[str]:
    if (method := verdict.get("method", "network")) == "network":
        return
    if any(map(_is_eigenvalue, verdict["constants"].values())):
        yield "There are no data, so the extra conditions were solved, with classical splines."
        return
    count = verdict["window_count"]
    windows = f", in {count:,} time windows" if count > 1 else ""
    kind = "classical splines" if method == "splines" else "networks"
    yield f"One network did not converge, so the solution consists of {kind}{windows}."
    if verdict["has_shock"]:
        yield "It has a shock, which a small artificial viscosity smooths. The error includes that."


def _describe_unidentifiable_constants(verdict: Verdict) -> Iterator[str]:
    names = [name for name, constant in verdict["constants"].items() if not constant["determined"]]
    if not names:
        return
    name_list = format_list(names)
    if not verdict["assessed"]:
        yield f"No value is given for {name_list}: only Gauss-Newton steps estimate constants."
        return
    if _is_eigenvalue(verdict["constants"][names[0]]):
        yield f"The conditions give no value for {name_list}."
        return
    identifiable = [
        f"{combination['expression']} = {format_estimate(combination)}"
        if combination["expression"]
        else f"a combination of {format_list(combination['constants'])}"
        for combination in verdict["combinations"]
    ]
    detail = f": they fix only {format_list(identifiable)}" if identifiable else ""
    yield f"The data do not determine {name_list}{detail}."


def describe_warnings(verdict: Verdict) -> Iterator[str]:
    """Yield a sentence for each reason in `verdict` to distrust the results."""
    for name, message in verdict.get("failed", {}).items():
        yield f"The run {name} failed: {message}"
    yield from _describe_convergence_failure(verdict)
    yield from verdict["disagreements"]
    if verdict["physics"] == "disagrees":
        yield (
            "A term, a condition or a known constant may be wrong, or a sensor biased. The errors "
            "above assume that the equations are right."
        )
    if verdict["outliers"]:
        yield _describe_outliers(verdict)
    yield from _describe_fit_limits(verdict)
    yield from _describe_constant_warnings(verdict)
    yield from _describe_other_steady_states(verdict)
    if verdict["noise_memory"] and not verdict["disagreements"]:
        correlation_time = format_number(verdict["noise_memory"])
        yield (
            f"The misfit is correlated over a time of about {correlation_time}. "
            "That is taken for noise, and the standard errors allow for it."
        )
    for warning in verdict.get("warnings", []):
        yield f"Warning: {warning}"


def _describe_convergence_failure(verdict: Verdict) -> Iterator[str]:
    if verdict.get("fallback"):
        yield "So the checkpoint is the pretrained network, which has not seen the equations."
    elif verdict.get("doubt"):
        yield f"The run has not converged. {verdict['doubt']}"
    elif (valid_time := verdict.get("valid_until")) is not None and verdict["stalled"]:
        yield (
            f"The answer holds to 1% up to t = {valid_time:.12g}, and may not after that. Errors "
            "grow like this where the solution is chaotic, becomes infinite or needs a finer mesh."
        )
    elif verdict.get("stalled") and verdict.get("method", "network") != "network":
        yield "The run has not converged: a finer solution is over the solver's limits."
    elif not verdict["converged"] and verdict.get("stalled"):
        yield (
            "The run has not converged, and its loss has stopped falling. A larger network.width "
            "or branches.guarded.points.growth in the problem file may get further."
        )
    elif not verdict["converged"]:
        yield (
            "The run has not converged, so more steps may change the answer. "
            "Raise branches.guarded.epochs in the problem file to go on."
        )


def _describe_outliers(verdict: Verdict) -> str:
    readings, location_kind = verdict["outlier_readings"], verdict["outliers_are"]
    outlier_count = len(readings)
    # A line of the file can hold several readings, so there may be fewer locations than outliers.
    lines = sorted({(reading.get("experiment") or "", reading["line"]) for reading in readings})
    locations = [f"{line} of {experiment}" if experiment else line for experiment, line in lines]
    omitted_count = len(locations) - MAX_LISTED_OUTLIERS
    remainder = [f"{omitted_count:,} more"] if omitted_count > 0 else []
    return (
        f"{outlier_count:,} {'outliers were' if outlier_count > 1 else 'outlier was'} left out: "
        f"{location_kind}{'s' if len(locations) > 1 else ''} "
        f"{format_list([*locations[:MAX_LISTED_OUTLIERS], *remainder])}"
        f"{', counted from 0' if location_kind == 'position' else ''}."
    )


def _describe_other_steady_states(verdict: Verdict) -> Iterator[str]:
    if verdict["constants"] or not (alternatives := verdict.get("alternatives")):
        return
    count = len(alternatives)
    yield (
        f"The problem has at least {count} other solution{'s' if count > 1 else ''}. The equations "
        "do not say which one occurs. lossjump.load(checkpoint, alternative=0) opens the first."
    )
    for index, entry in enumerate(alternatives):
        ranges = (
            f"{name} from {field['min']:.3g} to {field['max']:.3g}"
            for name, field in entry["fields"].items()
        )
        yield f"Alternative {index} has {format_list(ranges)}."


def _describe_fit_limits(verdict: Verdict) -> Iterator[str]:
    """Yield the sentences on censored readings, other minima, a local search and too few rows."""
    for entry in verdict.get("censored", []):
        yield (
            f"{entry['count']:,} readings of {entry['field']} are at {entry['limit']:.10g}, which "
            f"is taken for a sensor's {entry['side']} limit. They count as bounds, not as values."
        )
    fitted = [each for each in verdict["constants"].values() if not _is_eigenvalue(each)]
    if not any(constant["determined"] for constant in fitted):
        return
    for index, entry in enumerate(verdict.get("alternatives", [])):
        values = (
            f"{name} = {format_estimate(constant)}"
            for name, constant in entry["constants"].items()
            if constant["determined"]
        )
        hint = f" lossjump.load(checkpoint, alternative={index}) opens it."
        yield f"The data fit as well with {format_list(values)}.{hint * entry['has_model']}"
    if not verdict.get("tested", True):
        yield "There are too few readings to test the fit, so no constant is trusted."
    if "search" in verdict and (verdict["search"] or {}).get("starts", 0) <= 1:
        yield "The search was local: another first guess may give a fit as good, or better."


def _format_interval(interval: list[float | None], constant: dict[str, Any]) -> str:
    """Return `interval` in words, to two digits of the standard error of `constant`."""

    def format_end(end: float) -> str:
        if not (end and (error := constant["standard_error"])):
            return f"{end:.10g}"
        digit_count = math.floor(math.log10(abs(end))) - math.floor(math.log10(error)) + 2
        return f"{end:#.{min(max(digit_count, 2), 15)}g}".removesuffix(".")

    low, high = (None if end is None else format_end(end) for end in interval)
    if low and high:
        return f"{low} to {high}"
    return f"{low} or more" if low else f"{high} or less" if high else "unbounded"


def _describe_constant_warnings(verdict: Verdict) -> Iterator[str]:
    for name, constant in verdict["constants"].items():
        if skipped_values := constant.get("skipped_values"):
            values = format_list(dict.fromkeys(f"{value:.6g}" for value in skipped_values))
            yield (
                f"The guess is nearer to {name} = {values}, but the eigenfunction there is zero "
                "where the extra condition fixes the amplitude. Move that condition to get it."
            )
        if constant.get("is_nearest") is False:
            yield f"A value of {name} nearer to the guess may exist: its mode is too fine to find."
        if constant["at_bound"]:
            yield (
                f"{name} stopped at its {constant['at_bound']}. The data would take it further, "
                "and its standard error holds on one side only."
            )
        if skewed_side := constant.get("loose"):
            yield (
                f"{name} may lie much further {skewed_side} this value than its standard error "
                "says: its effect on the data fades on that side."
            )
    for first, second, value in list_correlations(verdict):
        if abs(value) > CORRELATION_WARNING_THRESHOLD:
            yield f"{first} and {second} can stand in for each other: correlation {value:.3f}."


def list_correlations(verdict: Verdict) -> list[tuple[str, str, float]]:
    """Return (name, other name, correlation) once for each pair of constants in `verdict`."""
    matrix = verdict["correlations"]
    return [(first, second, matrix[first][second]) for first, second in combinations(matrix, 2)]


def format_estimate(estimate: dict[str, Any]) -> str:
    """Return the `value` and `standard_error` of `estimate`, to two digits of the error.

    Examples are 150.20 ± 0.44 and (1.19985 ± 0.00053)e-5.
    """
    value, error = estimate["value"], estimate["standard_error"]
    if value is None or not error:
        return "unknown" if value is None else f"{value:.10g}"
    exponent = math.floor(math.log10(max(abs(value), error)))
    # A float64 has 15 significant digits, however small the error is.
    last_digit_exponent = max(int(f"{error:.1e}".split("e")[1]) - 1, exponent - 14)
    if -3 <= exponent <= 4 and last_digit_exponent <= 0:
        exponent = 0
    decimal_count = max(exponent - last_digit_exponent, 0)
    text = " ± ".join(f"{number / 10.0**exponent:.{decimal_count}f}" for number in (value, error))
    return f"({text})e{exponent}" if exponent else text


def format_number(value: float | None) -> str:
    """Return `value` to two significant digits, or a dash if it is None or not finite."""
    if value is None or not math.isfinite(value):
        return "\N{EN DASH}"
    rounded = f"{value:.1e}"
    mantissa, exponent = rounded.split("e")
    if value and not -2 <= int(exponent) <= 4:
        return f"{mantissa}e{int(exponent)}"
    return f"{float(rounded):,.{max(1 - int(exponent), 0)}f}"


def format_list(items: Iterable[Any]) -> str:
    """Return the non-empty `items` as "a, b and c"."""
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last
