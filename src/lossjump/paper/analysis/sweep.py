"""How often Figure 6's stages appear, over the settings that the paper does not specify."""

import pandas as pd

from lossjump.paper.analysis.runs import RunCollection
from lossjump.paper.analysis.spectra import compute_spectrum
from lossjump.paper.analysis.stages import PAPER_EXTREMUM_COUNT, count_sign_changes, find_extrema
from lossjump.workflow.store.results import StoredRun

# The paper's seven extrema include four maxima of alternating sign.
PAPER_SIGN_CHANGE_COUNT = PAPER_EXTREMUM_COUNT // 2
SETTING_COLUMNS = ["experiment", "branch", "activation", "initialisation", "learning_rate", "decay"]


def build_stage_table(runs: RunCollection) -> pd.DataFrame:
    """Return stages.csv: the setting, extrema and sign changes of each switched run in `runs`."""
    # A StoredRun caches its predictions, so a temporary one limits memory to one run's.
    return pd.DataFrame(
        _build_stage_row(StoredRun(run.directory)) for run in runs.all if run.switched
    )


def _build_stage_row(run: StoredRun) -> dict[str, object]:
    network, errors = run.settings["run"]["network"], run.history["error"].to_numpy()
    return {
        "experiment": run.experiment,
        "branch": run.name,
        "activation": network["activation"],
        "initialisation": network["initialisation"],
        "learning_rate": run.stage["learning_rate"],
        "decay": run.stage["decay"]["factor"],
        "seed": run.seed,
        "extrema": len(find_extrema(errors)),
        "sign_changes": count_sign_changes(run.history, compute_spectrum(run)),
        "error_at_switch": errors[0],
        "final_error": errors[-1],
    }


def summarize_settings(stage_table: pd.DataFrame) -> pd.DataFrame:
    """Return one row for each setting in `stage_table`, aggregated over its seeds.

    `extrema_fraction`, `sign_change_fraction` and `both_fraction` are the fractions of the seeds
    that reach the paper's count of extrema, of sign changes, and both. `median_extrema` is the
    median count of extrema.
    """
    has_extrema = stage_table["extrema"] >= PAPER_EXTREMUM_COUNT
    has_sign_changes = stage_table["sign_changes"] >= PAPER_SIGN_CHANGE_COUNT
    flagged = stage_table.assign(
        has_extrema=has_extrema,
        has_sign_changes=has_sign_changes,
        has_both=has_extrema & has_sign_changes,
    )
    return flagged.groupby(SETTING_COLUMNS, sort=False, as_index=False).agg(
        extrema_fraction=("has_extrema", "mean"),
        sign_change_fraction=("has_sign_changes", "mean"),
        both_fraction=("has_both", "mean"),
        median_extrema=("extrema", "median"),
    )


def select_best_setting(stage_table: pd.DataFrame) -> pd.Series:
    """Return the row of `summarize_settings(stage_table)` with the largest `both_fraction`.

    Ties go to the setting whose median count of extrema is nearest to the paper's.
    """
    settings = summarize_settings(stage_table)
    settings["distance"] = (settings["median_extrema"] - PAPER_EXTREMUM_COUNT).abs()
    return settings.sort_values(["both_fraction", "distance"], ascending=[False, True]).iloc[0]
