"""The workflow at smoke scale, in a copy of the checkout: its outputs, and what it reruns."""

import os
import re
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import yaml

from helpers import ROOT
from lossjump.paper.analysis.jumps import JUMP_COLUMNS

pytestmark = pytest.mark.end_to_end

CHECKOUT_PATHS = ("Snakefile", "config", "envs", "profiles", "rules", "src", "workflow")
BRANCH_DIRECTORY = "results/smoke/runs/heat/seed0/switch40_lr1e-4"


class Clone:
    """A copy of the workflow's sources in `directory`."""

    def __init__(self, directory):
        self.directory = directory
        directory.mkdir()
        for name in CHECKOUT_PATHS:
            if (ROOT / name).is_dir():
                shutil.copytree(
                    ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__")
                )
            else:
                shutil.copy(ROOT / name, directory)

    def run(self, *arguments, config=(), succeeds=True):
        command = [sys.executable, "-m", "snakemake", *arguments, "--cores", "2"]
        command += ["--config", "scale=smoke", *config]
        completed = subprocess.run(command, cwd=self.directory, capture_output=True, text=True)
        assert (completed.returncode == 0) == succeeds, completed.stdout + completed.stderr
        return completed.stdout + completed.stderr

    def run_and_list_trained(self, *arguments, config=()):
        return sorted(re.findall(r"\[(\S+)\] Training for", self.run(*arguments, config=config)))

    def count_dry_run_jobs(self, *arguments, config=()):
        output = self.run("--dry-run", *arguments, config=config)
        counts = re.findall(r"^(\w+) +(\d+)$", output, re.MULTILINE)
        return {rule: int(count) for rule, count in counts if rule != "total"}

    def replace_text(self, name, old, new):
        text = (self.directory / name).read_text()
        assert old in text
        (self.directory / name).write_text(text.replace(old, new))

    def list_store_entries(self):
        return {path.name for path in (self.directory / "results/store").iterdir()}


@pytest.fixture(scope="module")
def finished_clone(tmp_path_factory):
    clone = Clone(tmp_path_factory.mktemp("work") / "a clone")
    clone.trained_runs = clone.run_and_list_trained("all_figures")
    return clone


@pytest.fixture
def copied_clone(finished_clone, tmp_path):
    """Return a new clone with the results of `finished_clone` copied in."""
    clone = Clone(tmp_path / "fresh")
    shutil.copytree(
        finished_clone.directory / "results", clone.directory / "results", copy_function=shutil.copy
    )
    return clone


def test_all_figures_writes_figures_tables_and_runs(finished_clone):
    assert len(finished_clone.trained_runs) == len(set(finished_clone.trained_runs)) == 14
    for number in range(1, 8):
        figure = finished_clone.directory / f"results/smoke/figures/figure{number}"
        assert figure.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
        assert figure.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
        assert len(pd.read_csv(figure.with_suffix(".csv"))) > 100

    jumps = pd.read_csv(finished_clone.directory / "results/smoke/tables/jumps.csv").set_index(
        "experiment"
    )
    assert ("experiment", *jumps.columns) == JUMP_COLUMNS and len(jumps) == 7
    pretraining_history = pd.read_csv(
        finished_clone.directory / BRANCH_DIRECTORY / "../pretrain/history.csv"
    )
    branch_history = pd.read_csv(finished_clone.directory / BRANCH_DIRECTORY / "history.csv")
    assert list(branch_history.columns[:6]) == [
        "epoch",
        "error",
        "data_loss",
        "model_loss",
        "learning_rate",
        "seconds",
    ]
    assert branch_history.iloc[0, :4].tolist() == pretraining_history.iloc[-1, :4].tolist()
    assert jumps.loc["heat", "final_error"] == pytest.approx(branch_history["error"].iloc[-1])
    settings = yaml.safe_load(
        (finished_clone.directory / BRANCH_DIRECTORY / "settings.yaml").read_text()
    )
    assert settings["run"]["stage"]["learning_rate"] == 1e-4 and settings["machine"]["threads"] == 1
    assert (
        "Done after"
        in (finished_clone.directory / "results/smoke/logs/heat/seed0/pretrain.log").read_text()
    )


def test_touching_files_or_rewording_training_code_reruns_nothing(finished_clone):
    finished_clone.replace_text(
        "src/lossjump/core/drivers/loop.py", "The one training loop.", "The only loop."
    )
    for name in CHECKOUT_PATHS:
        for path in [
            finished_clone.directory / name,
            *(finished_clone.directory / name).rglob("*"),
        ]:
            os.utime(path)
    assert finished_clone.count_dry_run_jobs("all_figures") == {}


def test_editing_plots_only_redraws(finished_clone):
    finished_clone.replace_text(
        "src/lossjump/analysis/plots/style.py", '"font.size": 8', '"font.size": 7'
    )
    assert finished_clone.count_dry_run_jobs("all_figures") == {"figure": 7, "all_figures": 1}
    finished_clone.replace_text(
        "src/lossjump/analysis/plots/style.py", '"font.size": 7', '"font.size": 8'
    )


def test_new_learning_rate_reruns_only_its_branch_and_dependents(finished_clone):
    overrides = ["experiments={heat: {learning_rates: [0.0001, 1e-3]}}"]
    assert finished_clone.count_dry_run_jobs("all_figures", config=overrides) == {
        "branch": 1,
        "figure": 1,
        "jumps": 1,
        "all_figures": 1,
    }


def test_copied_results_retrain_only_changed_runs(copied_clone):
    original_entries, overrides = (
        copied_clone.list_store_entries(),
        ["experiments={heat: {switch: {warmup: 5}}}"],
    )
    history = (copied_clone.directory / BRANCH_DIRECTORY / "history.csv").read_text()
    # The copies are newer than everything, and Snakemake has no record of how they were made.
    assert copied_clone.run_and_list_trained("figure3", config=overrides) == [
        "heat/seed0/switch40_lr1e-4"
    ]
    assert (copied_clone.directory / BRANCH_DIRECTORY / "history.csv").read_text() != history
    assert (
        copied_clone.run_and_list_trained("jumps") == []
    )  # the table reads every run of the figures
    assert (copied_clone.directory / BRANCH_DIRECTORY / "history.csv").read_text() == history
    assert (
        copied_clone.list_store_entries() > original_entries
        and len(copied_clone.list_store_entries()) == len(original_entries) + 1
    )


def test_damaged_copy_is_restored_from_store(finished_clone):
    path = finished_clone.directory / BRANCH_DIRECTORY / "predictions.npz"
    original_bytes, original_stat = path.read_bytes(), path.stat()
    path.write_bytes(original_bytes[:-1] + bytes([original_bytes[-1] ^ 1]))
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert finished_clone.run_and_list_trained(f"{BRANCH_DIRECTORY}/history.csv") == []
    assert path.read_bytes() == original_bytes


def test_changed_training_code_retrains_and_keeps_old_entries(copied_clone):
    original_entries = copied_clone.list_store_entries()
    copied_clone.replace_text(
        "src/lossjump/core/optimizers/first_order.py", '"beta1": 0.9', '"beta1": 0.8'
    )
    assert copied_clone.run_and_list_trained(f"{BRANCH_DIRECTORY}/history.csv") == [
        "heat/seed0/pretrain",
        "heat/seed0/switch40_lr1e-4",
    ]
    assert (
        copied_clone.list_store_entries() > original_entries
        and len(copied_clone.list_store_entries()) == len(original_entries) + 2
    )


def test_bad_config_stops_before_any_job(tmp_path):
    clone = Clone(tmp_path / "fresh")
    output = clone.run(
        "all_figures", config=["experiments={heat: {switch: {epochs: many}}}"], succeeds=False
    )
    assert "experiments.heat.switch.epochs = 'many': expected a number" in output
    assert "Traceback" not in output and not (clone.directory / "results").exists()


def test_paper_scale_dag_has_expected_job_counts(finished_clone):
    counts = finished_clone.count_dry_run_jobs("all_figures", config=["scale=paper"])
    assert (counts["pretrain"], counts["branch"], counts["figure"]) == (7, 2 * 12 + 5, 7)


def test_claims_and_remedies_write_tables_and_report(finished_clone):
    # One control of each kind; the others differ only in their settings.
    enabled_controls = {"heat", "rate5", "descent", "velocity", "ritz"}
    controls = yaml.safe_load((ROOT / "config/config.yaml").read_text())["scales"]["paper"][
        "controls"
    ]
    config = [
        "controls={"
        + ", ".join(f"{name}: null" for name in controls if name not in enabled_controls)
        + "}"
    ]
    trained = finished_clone.run_and_list_trained(
        "all_figures", "claims", "remedies", config=config
    )
    assert not set(trained) & set(finished_clone.trained_runs)

    tables = finished_clone.directory / "results/smoke/tables"
    claims = pd.read_csv(tables / "claims.csv")
    assert list(claims.columns) == [
        "claim",
        "experiment",
        "measure",
        "value",
        "low",
        "high",
        "seeds",
        "held",
        "verdict",
    ]
    assert claims["claim"].tolist() == [1, 2, 3, 3, 4, 5, 5, 5, 5, 6, 7, 7, 8, 8, 8]
    assert claims["verdict"][claims["claim"] == 7].tolist() == ["not supported", "supported"]
    remedies = pd.read_csv(tables / "remedies.csv").set_index("branch")
    assert list(remedies.columns[-2:]) == ["seconds", "relative_l2"] and len(remedies) == 9
    assert remedies["switch_epoch"].isna().tolist() == [
        name.startswith("scratch") for name in remedies.index
    ]
    assert remedies["error_at_switch"].max() == pytest.approx(
        remedies["error_at_switch"].min(), rel=1e-4
    )

    finished_clone.run("all_figures", "claims", "--report", "report.html", config=config)
    report = (finished_clone.directory / "report.html").read_text()
    for name in ("figure6.png", "controls.png", "claims.csv", "Multi-stage descent"):
        assert name in report


def test_figures_do_not_import_torch():
    code = "import sys, lossjump.paper.plots.catalogue, lossjump.workflow.jobs.job;"
    code += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT / "src").returncode == 0


def test_several_runs_can_be_named_as_targets(tmp_path):
    runs = [
        f"results/smoke/runs/heat/seed{seed}/{name}/history.csv"
        for seed in (0, 7)
        for name in ("guarded", "plain")
    ]
    assert Clone(tmp_path / "clone").count_dry_run_jobs(*runs) == {"pretrain": 2, "branch": 4}


def test_experiment_target_writes_results_and_added_width_trains_only_new_runs(tmp_path):
    clone = Clone(tmp_path / "a clone")
    (clone.directory / "mine.yaml").write_text(
        "experiments:\n  mine:\n    like: heat\n    switch: {epochs: 5}\n"
        "    sweep: {network.width: [6], switch.learning_rate: [1e-4, 1e-5]}\n"
    )
    arguments = ("experiment_mine", "--configfile", "mine.yaml")
    assert clone.run_and_list_trained(*arguments) == [
        f"mine-6/seed0/{name}" for name in ("pretrain", "switch40_lr1e-4", "switch40_lr1e-5")
    ]
    directory = clone.directory / "results/smoke/experiments/mine"
    jumps = pd.read_csv(directory / "jumps.csv")
    assert jumps["network.width"].tolist() == [6, 6]
    assert jumps["switch.learning_rate"].tolist() == jumps["learning_rate"].tolist() == [1e-4, 1e-5]
    for name in ("jump.png", "spectrum.png"):
        assert (directory / name).read_bytes().startswith(b"\x89PNG")

    clone.replace_text("mine.yaml", "[6]", "[4, 6]")
    assert clone.count_dry_run_jobs(*arguments) == {
        "pretrain": 1,
        "branch": 2,
        "summarize_experiment": 1,
        "experiment_mine": 1,
    }
