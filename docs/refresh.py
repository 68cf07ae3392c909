"""Update the numbers, tables and images in the docs from results/quick or results/paper.

Usage: python docs/refresh.py RESULTS_DIRECTORY

The finished runs are merged into the CSV files in docs/numbers, and the tables are written from
those files. An experiment that took hours therefore keeps its rows when only another is rerun.
"""

import json
import re
import sys
from pathlib import Path

import pandas as pd
from PIL import Image

from lossjump.analysis.tables import format_markdown_table
from lossjump.paper.analysis.claims import build_claims_table, format_claims_summary
from lossjump.paper.analysis.jumps import build_jump_table
from lossjump.paper.analysis.prediction import build_prediction_table
from lossjump.paper.analysis.runs import RunCollection
from lossjump.paper.analysis.spectra import SPECTRUM_FILENAME
from lossjump.paper.analysis.sweep import SETTING_COLUMNS, build_stage_table, summarize_settings
from lossjump.paper.theory.kernels import build_response_table
from lossjump.workflow.config import load_config
from lossjump.workflow.layout import ResultsLayout
from lossjump.workflow.plan import Plan
from lossjump.workflow.store.results import SETTINGS_FILE
from lossjump.workflow.sweep import format_learning_rate

DOCS_DIRECTORY = Path(__file__).parent
CONFIG_DIRECTORY, NUMBERS_DIRECTORY = DOCS_DIRECTORY.parent / "config", DOCS_DIRECTORY / "numbers"
# Scale -> the figures that the docs show at that scale.
DOCUMENTED_FIGURES = {
    "paper": {
        *(f"figure{n}" for n in (1, "1_relu3", 2, 3, 4, 5, "6_sweep", "6_chosen", 7)),
        *("controls", "orders", "modes", "peaks", "signs"),
    },
    "quick": {"prediction"},
}
FIGURE_BY_EXPERIMENT = {
    "poisson_tanh": "1",
    "poisson_relu3": "1",
    "burgers": "2",
    "heat": "3",
    "diffusion": "4, 5",
    "wave": "4, 5",
    "multistage": "6",
}
# Block of claims.md -> the heading of each column of prediction.csv that it shows.
PREDICTION_BLOCKS = {
    "prediction": {
        "measured_sustained_ratio": "Sustained ratio, measured",
        "predicted_sustained_ratio": "Predicted",
        "curve_factor": "Curve factor",
        "mode_cosine": "Cosine",
    },
    "linearization": {
        "early_gradient_error": "Early gradient error",
        "worst_epoch": "Worst epoch",
        "weight_change": "Weight change",
        "kernel_change": "Kernel change",
        "network_loss_ratio": "Network loss ratio",
    },
}
MIN_SEED_COUNT = 3  # for a claim to be recorded
MAX_POINTS_PER_SERIES = 1200  # in docs/numbers


def format_ratio(value: float) -> str:
    """Return `value` as an integer from 100 upwards, and otherwise to two significant digits."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2g}"


def replace_block(page: Path, block_name: str, text: str) -> None:
    """Put `text` between `<!-- block_name -->` and `<!-- end -->` in the Markdown file `page`."""
    pattern = re.compile(f"(<!-- {block_name} -->\n).*?(<!-- end -->)", re.DOTALL)
    content = pattern.sub(lambda match: match[1] + text + match[2], page.read_text("utf-8"))
    page.write_text(content, "utf-8")


def write_table(page_name: str, block_name: str, table: pd.DataFrame) -> None:
    """Write `table` as the block `block_name` of docs/`page_name`."""
    replace_block(DOCS_DIRECTORY / page_name, block_name, format_markdown_table(table))


def load_finished_runs(results_directory: Path, run_directories: list[str]) -> RunCollection:
    """Return those of `run_directories` that have finished.

    They are relative to the working directory that contains `results_directory`, results/<scale>.
    """
    root = results_directory.parent.parent
    paths = (root / directory for directory in dict.fromkeys(run_directories))
    return RunCollection(path for path in paths if (path / SETTINGS_FILE).exists())


def merge_numbers(name: str, table: pd.DataFrame, key_columns: list[str]) -> pd.DataFrame:
    """Merge `table` into docs/numbers/`name`.csv, and return the merged rows.

    A row of `table` replaces, in its position, a stored row with the same `key_columns`.
    """
    path = NUMBERS_DIRECTORY / f"{name}.csv"
    stored_tables = [pd.read_csv(path)] if path.exists() else []
    rows = pd.concat([*stored_tables, table], ignore_index=True)
    if len(rows):
        key_order = rows.groupby(key_columns, sort=False).ngroup()
        rows = rows.loc[key_order.drop_duplicates(keep="last").sort_values().index]
        rows.to_csv(path, index=False, float_format="%.6g")
    return rows


def has_matching_seeds(runs: RunCollection, comparison: dict[str, str], role: str) -> bool:
    """Return whether `runs` has the same seeds of the branch of `comparison` as of its `role`."""
    branch_seeds, other_seeds = (
        [run.seed for run in runs.get_runs(comparison["experiment"], comparison[key])]
        for key in ("branch", role)
    )
    return branch_seeds == other_seeds


def refresh_claims(results_directory: Path, layout: ResultsLayout) -> None:
    """Update claims.md, and at `paper` the README, from `layout`'s runs in `results_directory`."""
    root, scale = results_directory.parent.parent, results_directory.name
    missing_spectra = {
        directory
        for directory in layout.get_claim_spectra()
        if not (root / directory / SPECTRUM_FILENAME).exists()
    }
    directories = [path for path in layout.get_claim_runs() if path not in missing_spectra]
    runs = load_finished_runs(results_directory, directories)
    claim_layout = json.loads(layout.serialize_claim_rows())
    claim_layout["controls"] = [
        comparison
        if has_matching_seeds(runs, comparison, "prediction")
        else comparison | {"prediction": None}
        for comparison in claim_layout["controls"]
        if has_matching_seeds(runs, comparison, "sham")
    ]
    table = build_claims_table(runs, claim_layout, build_response_table())
    table = table[(table["seeds"] >= MIN_SEED_COUNT) | (table["experiment"] == "kernels")]
    claims = merge_numbers(f"claims_{scale}", table, ["claim", "measure"])
    claims = claims.sort_values("claim", kind="stable")
    claims["range"] = claims["low"].map(format_ratio) + " to " + claims["high"].map(format_ratio)
    claims["median"] = claims["value"].map(format_ratio)
    claims["holds on"] = claims["held"].astype(str) + " of " + claims["seeds"].astype(str)
    columns = ["claim", "experiment", "measure", "median", "range", "holds on", "verdict"]
    write_table("claims.md", f"claims {scale}", claims[columns])
    if scale == "paper":
        replace_block(DOCS_DIRECTORY.parent / "README.md", "claims", format_claims_summary(claims))


def refresh_prediction(results_directory: Path, layout: ResultsLayout) -> None:
    """Update claim 8's tables in claims.md from `layout`'s runs in `results_directory`."""
    runs = load_finished_runs(results_directory, layout.get_prediction_runs())
    comparisons = [
        comparison
        for comparison in json.loads(layout.serialize_claim_rows())["controls"]
        if has_matching_seeds(runs, comparison, "prediction")
    ]
    table = build_prediction_table(runs, {"controls": comparisons})
    write_prediction_tables(merge_numbers("prediction_quick", table, ["label", "seed"]))


def write_prediction_tables(table: pd.DataFrame) -> None:
    """Write the blocks of PREDICTION_BLOCKS in claims.md, from the rows `table` of claim 8."""
    table = table.sort_values("seed", kind="stable")
    for block_name, headings in PREDICTION_BLOCKS.items():
        columns = {
            heading: table[name].astype(float).map(format_ratio).replace("nan", "-")
            for name, heading in headings.items()
        }
        cells = pd.DataFrame({"Seeds": table["seed"].astype(str), **columns})
        rows = cells.groupby(table["label"].rename("Equation"), sort=False).agg("; ".join)
        write_table("claims.md", block_name, rows.reset_index())


def refresh_stages(results_directory: Path, layout: ResultsLayout) -> None:
    """Update Figure 6's sweep in figures.md from `layout`'s runs in `results_directory`."""
    table = build_stage_table(load_finished_runs(results_directory, layout.get_stage_runs()))
    stages = merge_numbers("stages_paper", table, ["experiment", "branch", "seed"])
    counts = stages.groupby(SETTING_COLUMNS, sort=False)[["extrema", "sign_changes"]]
    counts = counts.agg(lambda values: ", ".join(map(str, values))).reset_index()
    settings = summarize_settings(stages)
    columns = {
        "Activation": settings["activation"],
        "Initialisation": settings["initialisation"],
        "Rate": settings["learning_rate"].map(format_learning_rate),
        "Decay": settings["decay"].map("{:g}".format),
        "Extrema, by seed": counts["extrema"],
        "Sign changes": counts["sign_changes"],
        "At least 7 extrema": settings["extrema_fraction"].map("{:.0%}".format),
        "And 3 sign changes": settings["both_fraction"].map("{:.0%}".format),
    }
    write_table("figures.md", "stages", pd.DataFrame(columns))


def refresh_remedies(remedies_path: Path) -> None:
    """Update remedies.md with the median final errors and peak ratios in `remedies_path`."""
    remedies = pd.read_csv(remedies_path)
    medians = remedies.groupby(["branch", "experiment"], sort=False).median(numeric_only=True)
    peaks = medians["peak_ratio"].map(
        lambda ratio: f" ({format_ratio(ratio)})" if ratio > 0 else ""
    )
    cells = (medians["final_error"].map("{:.0e}".format) + peaks).reset_index(name="cell")
    table = cells.pivot(index="branch", columns="experiment", values="cell")
    table = table.loc[remedies["branch"].unique(), remedies["experiment"].unique()]
    write_table("remedies.md", "remedies", table.reset_index())


def refresh_architectures(directory: Path) -> None:
    """Update experiments.md from the results of the target `architectures` in `directory`."""
    jumps = pd.read_csv(directory / "jumps.csv")
    jumps.to_csv(NUMBERS_DIRECTORY / "architectures_quick.csv", index=False, float_format="%.6g")
    headings = {
        "network.activation": "Activation",
        "network.width": "Width",
        "network.fourier_features": "Fourier features",
        "switch.optimizer": "Optimizer",
    }
    groups = jumps.rename(columns=headings).groupby(list(headings.values()), sort=False)
    ratios = groups["sustained_ratio"]
    columns = {
        "Error at the switch": groups["error_at_switch"].median().map("{:.1e}".format),
        "Sustained ratio": ratios.median().map(format_ratio),
        "Range": ratios.min().map(format_ratio) + " to " + ratios.max().map(format_ratio),
        "Sham": groups["sham_sustained_ratio"].median().map(format_ratio),
        "Jumps on": groups["jumped"].sum().astype(str) + " of " + groups.size().astype(str),
    }
    write_table("experiments.md", "architectures", pd.DataFrame(columns).reset_index())
    refresh_image(directory / "jump.png", "architectures", directory / "jump_plotted.csv")


def refresh_jumps(results_directory: Path, layout: ResultsLayout) -> None:
    """Update the two jump tables in figures.md from `layout`'s runs in `results_directory`."""
    # Claim 1's branches add the seeds that the figures do not show.
    claim_branches = {
        (comparison.control.experiment, comparison.branch)
        for comparison in layout.plan.comparisons
        if comparison.control.claim == 1
    }
    claim_runs = load_finished_runs(results_directory, layout.get_claim_runs()).all
    runs = load_finished_runs(results_directory, layout.get_jump_runs()).all
    runs += [run for run in claim_runs if (run.experiment, run.name) in claim_branches]
    epoch_counts = [run.stage["epochs"] for run in runs if run.switched]
    table = build_jump_table(runs).assign(epochs=epoch_counts)
    jumps = merge_numbers("jumps_paper", table, ["experiment", "seed", "branch"])
    jumps["figure"] = jumps["experiment"].map(FIGURE_BY_EXPERIMENT)
    sort_columns = ["figure", "experiment", "seed", "switch_epoch", "learning_rate", "epochs"]
    jumps = jumps.sort_values(sort_columns)
    format_error, format_count = "{:.1e}".format, "{:,}".format

    figure_rows = jumps[jumps["branch"].str.startswith("switch") & (jumps["seed"] == 0)]
    columns = {
        "Figure": figure_rows["figure"],
        "Experiment": figure_rows["experiment"],
        "Switch": figure_rows["switch_epoch"].map(format_count),
        "Rate": figure_rows["learning_rate"].map(format_learning_rate),
        "Error at the switch": figure_rows["error_at_switch"].map(format_error),
        "Peak ratio": figure_rows["peak_ratio"].map(format_ratio),
        "Sustained ratio": figure_rows["sustained_ratio"].map(format_ratio),
        "Final error": figure_rows["final_error"].map(format_error),
    }
    write_table("figures.md", "jumps", pd.DataFrame(columns))

    dense_rows = jumps.dropna(subset="dense_peak_ratio")
    dense_rows = dense_rows.drop_duplicates(["experiment", "seed"], keep="last")
    columns = {
        "Experiment": dense_rows["experiment"],
        "Seed": dense_rows["seed"],
        "Epochs run": dense_rows["epochs"].map(format_count),
    }
    for heading, metric, formatter in (
        ("Error at the switch", "error_at_switch", format_error),
        ("Peak error", "peak_error", format_error),
        ("Sustained ratio", "sustained_ratio", format_ratio),
    ):
        columns[heading] = (
            dense_rows[metric].map(formatter) + " / " + dense_rows[f"dense_{metric}"].map(formatter)
        )
    write_table("figures.md", "dense", pd.DataFrame(columns))


def refresh_image(figure_path: Path, name: str, data_path: Path) -> None:
    """Save a reduced `figure_path` in docs/images, and a subsampled `data_path` in docs/numbers.

    Both files are called `name`.
    """
    image = Image.open(figure_path).convert("RGB")
    image.thumbnail((1000, 1300))
    image.quantize(128).save(DOCS_DIRECTORY / "images" / f"{name}.png", optimize=True)
    data = pd.read_csv(data_path)
    if "series" in data:
        series = data.groupby(["panel", "series"])["x"]
        stride = series.transform("size") // MAX_POINTS_PER_SERIES + 1
        data = data[series.cumcount() % stride == 0]
    compression = {"method": "gzip", "mtime": 0}  # equal data give an identical file
    path = NUMBERS_DIRECTORY / f"{name}.csv.gz"
    data.to_csv(path, index=False, float_format="%.5g", compression=compression)


def main(results_directory: Path) -> None:
    """Update everything that the docs take from `results_directory`, which is results/<scale>."""
    scale = results_directory.name
    if scale not in DOCUMENTED_FIGURES:
        sys.exit(f"Error: {results_directory}: expected results/quick or results/paper")
    config = load_config(CONFIG_DIRECTORY / "config.yaml", {"scale": scale})
    layout = ResultsLayout(Plan(config, CONFIG_DIRECTORY / "problems"))
    refresh_claims(results_directory, layout)
    for figure_path in (results_directory / "figures").glob("*.png"):
        if figure_path.stem in DOCUMENTED_FIGURES[scale]:
            refresh_image(figure_path, figure_path.stem, figure_path.with_suffix(".csv"))
    if scale == "paper":
        refresh_stages(results_directory, layout)
        refresh_jumps(results_directory, layout)
        return
    refresh_prediction(results_directory, layout)
    if (remedies_path := results_directory / "tables" / "remedies.csv").exists():
        refresh_remedies(remedies_path)
    if (jumps_path := results_directory / "experiments" / "architectures" / "jumps.csv").exists():
        refresh_architectures(jumps_path.parent)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
