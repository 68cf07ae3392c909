"""Reports of trained runs, on problems small enough to solve in seconds."""

import html
import json
import os
import re
import shutil
import subprocess
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import lossjump
from helpers import PROBLEM_DIRECTORY, ROOT
from lossjump.study.plots import panels
from lossjump.study.report import write_report
from lossjump.study.runs import create_study_runs
from lossjump.study.summary import summarize_verdict
from lossjump.workflow.config import load_config
from lossjump.workflow.jobs.job import run_job
from lossjump.workflow.layout import ResultsLayout
from lossjump.workflow.plan import Plan, RunId
from lossjump.workflow.run import MachineSettings
from lossjump.workflow.studies import StudyLayout

POISSON = {
    "domain": {"x": [0, 1]},
    "equations": "u_xx = -pi^2*(sin(pi*x) + 4.5*sin(3*pi*x))",
    "conditions": {"x = 0": "u = 0", "x = 1": "u = 0"},
    "solution": "sin(pi*x) + sin(3*pi*x)/2",
    "samples": {"rows": 400, "noise": 0.01},
    "switch": {"epochs": 150, "learning_rate": 1e-3, "points": {"residual": 80, "boundary": 2}},
    "branches": {"joint": None, "scratch_gn": None, "guarded": {"epochs": 40}},
}
UNSAFE_SENSOR_NAME = "<b>$a_&" + "long" * 20
COOLING = {
    "domain": {"t": [0, 10]},
    "constants": {"h": {"fit": 1}, "m": {"fit": 3}, "room": {"fit": 10}},
    "equations": "u_t = -h/m*(u - room)",
    "conditions": {"t = 0": "u = 80"},
    "data": {"file": "log.csv", "sensors": {UNSAFE_SENSOR_NAME: "u", "B": "u"}},
}


class TrainedReport:
    """Trains `problem` in `directory` and writes its report. `kind` is studies or solutions."""

    def __init__(self, directory, problem, kind):
        self.directory = directory
        with chdir(directory):
            Path("pde.yaml").write_text(yaml.safe_dump(problem))
            config = load_config(ROOT / "config/config.yaml", {"problem": "pde.yaml"})
            layout = ResultsLayout(Plan(config, PROBLEM_DIRECTORY))
            studied = StudyLayout(layout, "pde", create_study_runs(layout.plan, Path("pde.yaml")))
            self.run, self.run_directories = (
                studied.get_primary_run(),
                list(map(Path, studied.get_run_directories(kind))),
            )
            for run_directory in self.run_directories:
                job = layout.get_job(RunId("study_pde", 0, run_directory.name))
                run_job(job, MachineSettings(device="cpu", compile=False))
        self.verdict, self.page = self.write_report(
            self.run, self.run_directories, Path(kind, "pde")
        )

    def write_report(self, run, run_directories, output_directory, failures=None):
        with chdir(self.directory):
            write_report(run, run_directories, output_directory, failures or {})
            page = (output_directory / "report.html").read_text(encoding="utf-8")
            return json.loads((output_directory / "verdict.json").read_text()), page


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return TrainedReport(tmp_path_factory.mktemp("study"), POISSON, "studies")


@pytest.fixture(scope="module")
def solution(tmp_path_factory):
    directory, t = tmp_path_factory.mktemp("solution"), np.linspace(0.1, 10, 60)
    values = 20 + 60 * np.exp(-t / 2) + 0.2 * np.random.default_rng(0).normal(size=(2, 60))
    values[0, 30] = -999
    pd.DataFrame({"t": t, UNSAFE_SENSOR_NAME: values[0], "B": values[1]}).to_csv(
        directory / "log.csv", index=False
    )
    return TrainedReport(directory, COOLING, "solutions")


def test_study_verdict_detects_jump_and_accurate_solution(study):
    verdict = study.verdict
    assert (verdict["jump"], verdict["physics"]) == (True, "helps")
    x = np.linspace(0, 1, 999)[:, None]
    expected = np.sin(np.pi * x) + np.sin(3 * np.pi * x) / 2
    predicted = lossjump.load(study.directory / verdict["checkpoint"])(x).detach().numpy()
    error = np.linalg.norm(predicted - expected) / np.linalg.norm(expected)
    assert verdict["fields"]["u"]["relative_l2"] == pytest.approx(error, rel=0.05) and error < 1e-5
    jumps = pd.read_csv(study.directory / "studies/pde/jumps.csv").set_index("branch")
    assert verdict["peak_ratio"] == pytest.approx(jumps["peak_ratio"]["guarded"])


def test_solution_verdict_reports_identifiable_constants_and_outliers(solution):
    verdict = solution.verdict
    room, (ratio,) = verdict["constants"]["room"], verdict["combinations"]
    assert room["trusted"] and abs(room["value"] - 20) < 3 * room["standard_error"] < 0.2
    assert ratio["expression"] == "h/m" and abs(ratio["value"] - 0.5) < 3 * ratio["standard_error"]
    assert (
        verdict["outliers"] == [32]
        and verdict["outlier_readings"][0]["sensor"] == UNSAFE_SENSOR_NAME
    )
    assert "<b>$a" not in solution.page and html.escape(UNSAFE_SENSOR_NAME) in solution.page


def test_report_opens_with_terminal_summary(study, solution):
    for report in (study, solution):
        sentences = re.findall("<p>(.*)</p>", report.page.partition("<h2>The answer")[0])
        assert list(map(html.unescape, sentences)) == summarize_verdict(report.verdict)
        assert report.page.count("<img") == report.page.count("<figure>") > 3


def test_report_is_written_despite_failed_run_and_failed_panels(solution, monkeypatch):
    monkeypatch.setattr(panels, "_render_svg", lambda draw: 1 / 0)
    failures = {"guarded": "out of memory."}
    verdict, page = solution.write_report(
        solution.run.parent, solution.run_directories[:1], Path("other"), failures
    )
    assert verdict["checkpoint"].endswith("pretrain") and verdict["physics"] == "unknown"
    assert verdict["constants"]["room"]["value"] is None and not verdict["converged"]
    assert "The run guarded failed: out of memory." in page and "could not be drawn" in page


LAYOUT_PROBE_HTML = """<body onload="document.body.textContent = JSON.stringify(
  [...document.querySelectorAll('iframe')].map(({contentDocument: page, width}) => ({
    width: +width,
    right: Math.max(
      page.documentElement.scrollWidth,
      ...[...page.body.querySelectorAll('*')].map(part => part.getBoundingClientRect().right)),
    narrowest: Math.min(...[...page.images].map(image => image.naturalWidth && image.width)),
  })))">"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_report_fits_phone_and_laptop_widths(study, solution, tmp_path):
    frames = [
        f'<iframe width="{width}" srcdoc="{html.escape(report.page)}"></iframe>'
        for report in (study, solution)
        for width in (360, 1280)
    ]
    probe = tmp_path / "probe.html"
    probe.write_text(
        f'<meta charset="utf-8">{LAYOUT_PROBE_HTML}{"".join(frames)}', encoding="utf-8"
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --hide-scrollbars --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = [
        "chromium",
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        probe.as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    pages = json.loads(re.search(r'>(\[\{"width.*\}\])', dom)[1])
    assert len(pages) == 4
    assert all(page["right"] <= page["width"] and page["narrowest"] > 320 for page in pages), pages


FEW_EPOCHS = {"pretrain": {"epochs": 2}, "branches": {"guarded": {"epochs": 2}}}
SHAPES = {
    "a cut and an unknown field": {
        "domain": {"x": [-1, 1], "y": [-1, 1]},
        "fields": {"u": ["x", "y"], "f": ["x"]},
        "cut": {"hole": "x^2 + y^2 < 0.2"},
        "equations": "laplace(u) = f",
        "conditions": {"boundary": "u = x^3 + y", "hole": "u = x^3 + y"},
        "solution": {"u": "x^3 + y", "f": "6*x"},
        "samples": {"rows": 200, "noise": 0.01, "fields": ["u"]},
    },
    "four axes and no data": {
        "domain": {"price": [0, 1], "age": [0, 1], "z": [0, 1], "t": [0, 1]},
        "equations": "u_t = -price*age*z*u",
        "conditions": {"t = 0": "u = 1"},
    },
}


@pytest.mark.parametrize("shape", SHAPES)
def test_report_renders_panels_for_any_domain_shape(shape, tmp_path):
    page = TrainedReport(tmp_path, SHAPES[shape] | FEW_EPOCHS, "solutions").page
    assert page.count("<img") == page.count("<figure>") >= 2
    assert ("confidence band" in page) == ("unknown field" in shape)


def test_forward_solve_summary_leads_with_the_solution(tmp_path):
    problem = {"domain": {"t": [0, 1]}, "equations": "u_t = -u", "conditions": {"t = 0": "u = 1"}}
    verdict = TrainedReport(tmp_path, problem, "solutions").verdict
    sentences = summarize_verdict(verdict)
    assert sentences[0] == "Solved for u. The run converged."
    assert not any("physics" in sentence for sentence in sentences)
    assert (
        summarize_verdict(verdict | {"converged": False})[0] == "The solve for u has not converged."
    )
