"""The runs of a user's problem: their names, their keys and their directories."""

import json
import logging
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from torch.nn.utils import parameters_to_vector

import lossjump
from helpers import PROBLEM_DIRECTORY, ROOT
from lossjump.core.drivers.loop import OPTIMIZERS
from lossjump.errors import InputError
from lossjump.study.runs import create_study_runs
from lossjump.workflow import resources
from lossjump.workflow.config import load_config
from lossjump.workflow.jobs.job import run_job
from lossjump.workflow.layout import ResultsLayout
from lossjump.workflow.plan import Plan, RunId
from lossjump.workflow.store.keys import compute_run_key
from lossjump.workflow.store.results import StoredRun
from lossjump.workflow.studies import StudyLayout, reserve_directory_name
from samples import tiny

X = np.linspace(0, 1, 60)
ROD_PROBLEM = {
    "domain": {"x": [0, 1]},
    "constants": {"a": {"fit": 1}, "b": {"fit": 2}},
    "equations": "u_xx = a + b*x",
    "conditions": {"x = 0": "u = 0", "x = 1": "u = 1"},
    "data": "rows.csv",
}
CONFIG = load_config(ROOT / "config/config.yaml", {"scale": "smoke"})


@pytest.fixture(autouse=True)
def _prepare_working_directory(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "lossjump")
    write_csv("rows.csv", X**2)


def write_csv(name, values, field="u"):
    np.savetxt(name, np.column_stack([X, values]), delimiter=",", header=f"x,{field}", comments="")


def create_study(**overrides):
    Path("rod.yaml").write_text(yaml.safe_dump(ROD_PROBLEM | overrides, sort_keys=False))
    layout = ResultsLayout(Plan(CONFIG, PROBLEM_DIRECTORY))
    return StudyLayout(layout, "rod", create_study_runs(layout.plan, Path("rod.yaml"))), layout


def list_run_names(study, kind):
    return [Path(directory).name for directory in study.get_run_directories(kind)]


def train_branches(*branches, **overrides):
    _, layout = create_study(**overrides)
    jobs = [layout.get_job(RunId("study_rod", 0, name)) for name in ("pretrain", *branches)]
    for job in jobs:
        run_job(job, tiny.CPU_MACHINE)
    return [StoredRun(job.output_directory) for job in jobs]


def compute_primary_key(**overrides):
    return compute_run_key(create_study(**overrides)[0].get_primary_run())


def test_solution_uses_two_study_runs_and_all_cores():
    study, _ = create_study(branches={"sham": None})
    assert list_run_names(study, "solutions") == ["pretrain", "guarded"]
    assert set(study.get_run_directories("solutions")) < set(study.get_run_directories("studies"))
    assert "plain" in list_run_names(study, "studies") and "sham" not in list_run_names(
        study, "studies"
    )
    assert resources.choose_thread_count(study.get_primary_run()) == min(
        8, resources.count_usable_cpus()
    )
    with pytest.raises(InputError, match="guarded gives the answer"):
        create_study(branches={"guarded": None})


@pytest.mark.parametrize("overrides", [{}, {"solution": "x^2", "samples": {"rows": 0}}])
def test_problem_without_data_has_one_scratch_run_and_no_study(overrides):
    study, _ = create_study(data=None, constants=None, equations="u_xx = 2", **overrides)
    assert (
        list_run_names(study, "solutions") == ["guarded"] and study.get_primary_run().parent is None
    )
    with pytest.raises(InputError, match="lossjump solve"):
        study.get_report_directory("studies")


def test_run_key_covers_order_and_contents_but_not_file_names():
    default_key = compute_primary_key()
    for part in ("constants", "conditions"):
        assert (
            compute_primary_key(**{part: dict(reversed(ROD_PROBLEM[part].items()))}) != default_key
        )
    write_csv("same.csv", X**2)
    assert compute_primary_key(data="same.csv") == default_key
    write_csv("rows.csv", X**3)
    assert compute_primary_key() != default_key


def test_run_key_covers_input_tables_and_order_of_axes_and_definitions():
    input_overrides = {"inputs": {"f": "f.csv"}, "equations": "u_xx = a + b*f"}
    keys = set()
    for table in (X, 2 * X + 0.5):
        write_csv("f.csv", table, "f")
        keys.add(compute_primary_key(**input_overrides))
    plate = {
        "data": None,
        "solution": "r",
        "constants": None,
        "conditions": None,
        "equations": "diff(u, r) = p + q",
    }
    axes, definitions = {"r": [0, 1], "s": [0, 1]}, {"p": "r", "q": "s"}
    for domain in (axes, dict(reversed(axes.items()))):
        for ordered_definitions in (definitions, dict(reversed(definitions.items()))):
            keys.add(compute_primary_key(**plate, domain=domain, definitions=ordered_definitions))
    assert len(keys) == 6


def test_new_reference_rescores_every_row_without_training(caplog):
    original_histories = [result.history for result in train_branches("plain", "guarded")]
    for truth in (X**2, X**2 + 1):
        write_csv("truth.csv", truth)
        caplog.clear()
        results = train_branches("plain", "guarded", reference="truth.csv")
        assert "Training for" not in caplog.text
        for result, original_history in zip(results, original_histories, strict=True):
            history, predictions = result.history.set_index("epoch"), result.predictions
            assert result.history.drop(columns="error").equals(
                original_history.drop(columns="error")
            )
            errors = ((predictions.values[..., 0] - truth) ** 2).mean(axis=1)
            assert history["error"][predictions.epochs].tolist() == pytest.approx(errors, rel=1e-9)
            final_values = lossjump.load(result.directory)(X[:, None]).detach().numpy()
            assert predictions.values[-1] == pytest.approx(final_values, abs=1e-5)
        first_error = results[1].history["error"].iloc[0]
        assert first_error == pytest.approx(results[0].history["error"].iloc[-1], rel=1e-5)
    caplog.clear()
    assert all(
        result.history.equals(history)
        for result, history in zip(
            train_branches("plain", "guarded"), original_histories, strict=True
        )
    )
    assert caplog.text.count("Found in the store") == 3


def test_new_diagnostics_code_gives_the_same_findings_without_training(caplog, monkeypatch):
    first = train_branches("guarded")[1]
    first_key, expected = first.settings["key"], lossjump.load(first.directory).findings
    monkeypatch.setattr("lossjump.workflow.store.keys._DIAGNOSTICS", "core/inference/verdict.py")
    caplog.clear()
    second = train_branches("guarded")[1]
    assert "Training for" not in caplog.text and second.settings["key"] != first_key
    findings = lossjump.load(second.directory).findings
    assert findings.keys() == expected.keys() and findings["constants"]
    assert findings["estimated_error"] == pytest.approx(expected["estimated_error"], rel=1e-9)
    assert findings["uncertainty"]["u"] == pytest.approx(expected["uncertainty"]["u"], rel=1e-9)


def test_growing_network_is_resumed_and_scored(tmp_path, caplog):
    oscillatory_problem = {
        "data": None,
        "constants": None,
        "equations": "u_xx = 2 - 900*sin(10*pi*x)",
    }
    network = {"depth": 2, "width": 3, "waves": 8}
    write_csv("truth.csv", X**2)

    def train_primary_run(epochs, directory):
        branches = {"guarded": {"epochs": epochs}}
        study, _ = create_study(
            **oscillatory_problem, network=network, branches=branches, reference="truth.csv"
        )
        job = tiny.make_job(study.get_primary_run(), tmp_path / directory, f"steps{epochs}")
        run_job(job, tiny.CPU_MACHINE)
        return StoredRun(job.output_directory)

    shorter, longer, uninterrupted = (
        train_primary_run(7, "parts"),
        train_primary_run(30, "parts"),
        train_primary_run(30, "whole"),
    )
    assert "Resuming after 7 epochs" in caplog.text
    assert tiny.find_differing_files(longer.directory, uninterrupted.directory) == []
    initial_model, grown_model = (lossjump.load(result.directory) for result in (shorter, longer))
    assert len(parameters_to_vector(initial_model.parameters())) < len(
        parameters_to_vector(grown_model.parameters())
    )
    for model, epoch in ((initial_model, 7), (grown_model, -1)):
        error = np.mean((model(X[:, None]).detach().numpy()[:, 0] - X**2) ** 2)
        assert longer.history["error"].iloc[epoch] == pytest.approx(error)


def test_failed_branch_is_reported_and_retried(monkeypatch):
    def raise_error(*arguments):
        raise RuntimeError("the matrix is singular")

    with monkeypatch.context() as patch:
        patch.setitem(OPTIMIZERS, "sgd", raise_error)
        patch.setitem(OPTIMIZERS, "guarded", raise_error)
        with pytest.raises(RuntimeError, match="singular"):
            train_branches(pretrain={"optimizer": "sgd"})
        directories = [str(result.directory) for result in train_branches("plain", "guarded")]
        # The script reconfigures the logger, so its attributes are restored afterwards.
        for name in ("handlers", "propagate"):
            patch.setattr(logger := logging.getLogger("lossjump"), name, getattr(logger, name))
        arguments = [
            "--run",
            create_study()[0].get_primary_run().model_dump_json(),
            "--runs",
            *directories,
        ]
        arguments += [
            "--log",
            "log",
            "--out",
            "studies/rod/report.html",
            "studies/rod/verdict.json",
        ]
        patch.setattr(sys, "argv", ["study.py", *arguments])
        runpy.run_path(str(ROOT / "workflow/scripts/study.py"))
    verdict = json.loads(Path("studies/rod/verdict.json").read_text())
    assert verdict["checkpoint"] == directories[0] and not verdict["converged"]
    assert "RuntimeError: the matrix is singular" in Path("studies/rod/report.html").read_text()
    assert train_branches("guarded")[1].failure is None


def test_problem_files_with_same_stem_get_distinct_directories(tmp_path, monkeypatch):
    assert reserve_directory_name(Path("b/rod.yaml"), may_write=False) == "rod"
    paths = ["a/rod.yaml", "b/rod.yaml", "a/rod.yml", tmp_path / "b/rod.yaml", "b/../a/rod.yaml"]
    reserved_names = [reserve_directory_name(Path(path), may_write=True) for path in paths]
    assert reserved_names == ["rod", "rod-2", "rod-3", "rod-2", "rod"]
    Path("moved").mkdir()
    Path("results").rename("moved/results")
    monkeypatch.chdir("moved")
    assert reserve_directory_name(Path("b/rod.yaml"), may_write=True) == "rod-2"
