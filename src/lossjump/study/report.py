"""The output files of a solve or a study: verdict.json and a self-contained HTML report."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from lossjump import __version__
from lossjump.paper.analysis.jumps import build_jump_table
from lossjump.study import tables
from lossjump.study.plots.panels import render_panels
from lossjump.study.plots.residuals import generate_residual_panels
from lossjump.study.plots.solution import generate_solution_panels
from lossjump.study.plots.training import generate_training_panels
from lossjump.study.results import StudyResults
from lossjump.study.summary import describe_results, describe_warnings, format_number
from lossjump.workflow.run import Run

_RUN_DESCRIPTIONS = {
    "pretrain": "fits the data alone",
    "plain": "switches to the equations, as in the paper",
    "sham": "restarts Adam on the data",
    "joint": "keeps the data beside the equations",
    "guarded": "solves the equations by Gauss-Newton steps, and gives the answer",
    "scratch_gn": "takes such steps from a fresh network",
}


def write_report(
    run: Run, run_directories: Sequence[Path], output_directory: Path, failures: Mapping[str, str]
) -> None:
    """Write verdict.json, report.html and, for a study, jumps.csv.

    Args:
        run: The first seed's recommended run.
        run_directories: The finished runs, of all seeds.
        output_directory: Where to write. A directory under `studies` selects a study's report.
        failures: The error message of each failed run, by run name.
    """
    is_study = output_directory.parent.name == "studies"
    results = StudyResults(run, run_directories, failures, is_study=is_study)
    output_directory.mkdir(parents=True, exist_ok=True)
    verdict_json = json.dumps(results.verdict, indent=1, allow_nan=False)
    (output_directory / "verdict.json").write_text(verdict_json + "\n", encoding="utf-8")
    if is_study:
        build_jump_table(results.all_runs).to_csv(output_directory / "jumps.csv", index=False)
    page = _render_page(results)
    (output_directory / "report.html").write_text(page, encoding="utf-8", errors="replace")


def _render_page(results: StudyResults) -> str:
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    verdict = results.verdict
    return template.render(
        results=results,
        verdict=verdict,
        result_sentences=list(describe_results(verdict)),
        warning_sentences=list(describe_warnings(verdict)),
        solution_panels=render_panels(generate_solution_panels(results)),
        residual_panels=render_panels(generate_residual_panels(results)),
        training_panels=render_panels(generate_training_panels(results)),
        correlation_table=tables.build_correlation_table(verdict),
        noise_table=tables.build_noise_table(verdict),
        outlier_table=tables.build_outlier_table(verdict),
        run_table=tables.build_run_table(results),
        run_descriptions=_RUN_DESCRIPTIONS,
        format_number=format_number,
        version=__version__,
    )
