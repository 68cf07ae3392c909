"""The built wheel, used from a directory outside the checkout."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import lossjump
from helpers import ROOT
from lossjump.workflow.command import build_snakemake_arguments

pytestmark = pytest.mark.end_to_end

PROBLEM_NAME = "it's <b>my $(pde) {1}"


@pytest.fixture(scope="module")
def run_installed(tmp_path_factory):
    """Install the wheel in a new environment, and return a function that runs its command.

    The environment imports its dependencies from this one.
    """
    directory = tmp_path_factory.mktemp("installed")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", directory, ROOT], check=True
    )
    venv.create(directory / "env")
    (wheel,) = directory.glob("*.whl")
    subprocess.run([*pip, "--python", directory / "env", "install", "--no-deps", wheel], check=True)
    (packages,) = directory.glob("env/lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run_command(working_directory, *arguments):
        command_line = [directory / "env/bin/lossjump", *arguments]
        return subprocess.run(
            command_line, cwd=working_directory, env=environment, capture_output=True, text=True
        )

    run_command.packages = packages
    return run_command


def test_installed_workflow_draws_figure_with_user_config_and_two_seeds(run_installed, tmp_path):
    (tmp_path / "mine.yaml").write_text("scale: smoke\nseeds: [0, 1]\n")
    completed = run_installed(
        tmp_path, "run", "--cores", "2", "figure2", "--configfile", "mine.yaml"
    )
    assert completed.returncode == 0, completed.stderr
    plotted_values = pd.read_csv(tmp_path / "results/smoke/figures/figure2.csv").dropna(
        subset="low"
    )
    assert (plotted_values["low"] < plotted_values["y"]).all() and (
        plotted_values["y"] < plotted_values["high"]
    ).all()

    dry_run = run_installed(tmp_path, "run", "-n", "all_figures", "--profile", "slurm")
    assert dry_run.returncode == 0, dry_run.stderr
    assert (
        str(run_installed.packages / "lossjump/workflow/files/profiles/slurm")
        in dry_run.stdout + dry_run.stderr
    )


def test_installed_study_escapes_user_text(run_installed, tmp_path):
    directory = tmp_path / "my directory"
    directory.mkdir()
    rng = np.random.default_rng(0)
    x, t = 1000 * rng.random(100), rng.random(100)
    rows = pd.DataFrame({"X": x, "t": t, "c": 1e-4 * np.exp(-t) * np.sin(x / 300), "<script>": 1})
    rows.to_csv(directory / "a; b.csv", sep=";", decimal=",", index=False)
    (directory / f"{PROBLEM_NAME}.yaml").write_text(
        "domain: {x: [0, 1000], t: [0, 1]}\nfields: c\nconstants: {D: {fit: 5e4}}\n"
        "equations: c_t = D*c_xx\ndata: a; b.csv\nnetwork: {width: 6}\n"
    )
    completed = run_installed(
        tmp_path, "study", directory / f"{PROBLEM_NAME}.yaml", "-c1", "--config", "scale=smoke"
    )
    assert completed.returncode == 0, completed.stderr
    assert "too few conditions" in completed.stderr

    (study,) = (tmp_path / "results/smoke/studies").iterdir()
    assert json.loads((study / "verdict.json").read_text())["fields"]["c"]["relative_l2"] is None
    page = (study / "report.html").read_text()
    assert "&lt;b&gt;my $(pde) {1}" in page and "<script>" not in page and "<b>my" not in page
    assert not re.search(r'(src|href)="(?!data:)', page)
    assert pd.read_csv(study / "jumps.csv")["branch"].tolist() == [
        "plain",
        "sham",
        "joint",
        "guarded",
        "scratch_gn",
    ]

    (run,) = (tmp_path / "results/smoke/runs").glob("*/seed0/guarded")
    model, stored = lossjump.load(run), np.load(run / "predictions.npz")
    assert isinstance(model, torch.nn.Module) and (model.axes, model.fields) == (("x", "t"), ("c",))
    assert model.architecture.mlp.hidden[0] == 6
    np.testing.assert_allclose(model(stored["points"]).detach(), stored["values"][-1], rtol=1e-9)
    fitted = pd.read_csv(run / "history.csv")["constant_D"]
    assert model.constants["D"] == pytest.approx(fitted.iloc[-1]) != fitted[0]
    with pytest.raises(ValueError, match="columns x, t"):
        model(torch.zeros(5))


def test_installed_check_prints_one_line_error(run_installed, tmp_path):
    (tmp_path / "bad.yaml").write_text("domain: {x: [0, 1]}\nequations: u_xx = f\n")
    completed = run_installed(tmp_path, "check", "bad.yaml")
    assert completed.returncode == 1
    assert (
        completed.stderr.startswith("Error: bad.yaml: equations")
        and completed.stderr.count("\n") == 1
    )


def test_user_profile_takes_precedence_over_packaged_profile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert build_snakemake_arguments(["--profile=gpu"])[-1] == str(ROOT / "profiles/gpu")
    Path("gpu").mkdir()
    Path("gpu/config.yaml").touch()
    assert build_snakemake_arguments(["--profile", "gpu"])[-1] == "gpu"
