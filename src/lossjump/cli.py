"""The `lossjump` command. Each subcommand imports what it needs, so that none waits for torch."""

import argparse
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from lossjump import __version__
from lossjump.errors import InputError, LossjumpError
from lossjump.progress import escape_unprintable
from lossjump.workflow import command, get_workflow_root, session

INTERRUPT_EXIT_STATUS = 130  # 128 + SIGINT


def main() -> None:
    """Run the subcommand in `sys.argv`. A LossjumpError exits with its message and status 1."""
    try:
        if sys.argv[1:2] == ["run"]:
            session.check_disk_space()
            sys.exit(command.run_snakemake(sys.argv[2:]))
        options = vars(_create_parser().parse_args())
        options.pop("action")(**options)
    except LossjumpError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print(session.INTERRUPT_MESSAGE, file=sys.stderr)
        sys.exit(INTERRUPT_EXIT_STATUS)


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lossjump")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    check_parser = commands.add_parser(
        "check", help="validate a problem file and print what was read"
    )
    check_parser.add_argument("file", type=Path)
    check_parser.set_defaults(action=run_check)

    for target, help_text in (
        ("solve", "solve a problem, and print the verdict"),
        ("study", "compare the ways to switch from a problem's data to its equations"),
    ):
        target_parser = commands.add_parser(target, help=help_text)
        target_parser.add_argument("file", type=Path)
        target_parser.add_argument(
            "--cores", "-c", type=_parse_cores, metavar="N", help="default: all"
        )
        target_parser.add_argument(
            "--profile", help="gpu, slurm, or the directory of a Snakemake profile"
        )
        target_parser.add_argument(
            "--config", nargs="+", action="extend", default=[], metavar="KEY=VALUE"
        )
        target_parser.set_defaults(action=run_target, target=target)

    export_parser = commands.add_parser("export", help="write a trained network's values to a file")
    export_parser.add_argument("checkpoint", type=Path, help="a checkpoint, or its run's directory")
    export_parser.add_argument(
        "output_path",
        type=Path,
        metavar="out",
        help="the file to write; its suffix sets the format",
    )
    points_group = export_parser.add_mutually_exclusive_group()
    points_group.add_argument("--at", type=Path, metavar="FILE", help="a table of points")
    points_group.add_argument(
        "--grid", nargs="+", action="extend", type=_parse_grid_size, metavar="AXIS=POINTS"
    )
    export_parser.add_argument("--experiment", metavar="NAME", help="only this one's columns")
    export_parser.add_argument(
        "--alternative", type=int, metavar="INDEX", help="another solution, counted from 0"
    )
    export_parser.set_defaults(action=run_export)

    commands.add_parser("run", help="run the workflow here; takes Snakemake's arguments")
    return parser


def _parse_cores(text: str) -> str:
    if text != "all" and not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r}: expected a count, or all")
    return text


def _parse_grid_size(text: str) -> tuple[str, int]:
    axis, _, count = text.partition("=")
    if not (axis and count.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r}: expected an axis and a count, such as x=100")
    return axis, int(count)


def run_check(file: Path) -> None:
    """Validate the problem file `file` and its data, and print the summary and the warnings."""
    from lossjump.io.check import check_problem
    from lossjump.study.runs import create_study_runs
    from lossjump.workflow.config import load_config
    from lossjump.workflow.plan import Plan

    config_directory = get_workflow_root() / "config"
    plan = Plan(load_config(config_directory / "config.yaml", {}), config_directory / "problems")
    create_study_runs(plan, file)  # checks the file's own settings against its equations
    report = check_problem(*plan.load_problem(file)[:2])
    _print_lines([*report.summary, *(f"Warning: {warning}" for warning in report.warnings)])


def run_target(
    target: str, file: Path, cores: str | None, profile: str | None, config: list[str]
) -> None:
    """Run the workflow on the problem file `file`, and print the verdict and the report's path.

    Args:
        target: "solve" or "study".
        cores: A count or "all", for Snakemake's `--cores`.
        profile: The name or the directory of a Snakemake profile.
        config: KEY=VALUE overrides of the configuration.
    """
    for entry in config:
        if not re.match(r"(?!problem=)[a-z_]{2,}=", entry):
            raise InputError(
                f"--config {escape_unprintable(entry)}: expected KEY=VALUE, for any top-level "
                "key but problem. A nested one is written as 'study={network: {width: 64}}'."
            )
    arguments = [target]
    for option, value in (("--cores", cores), ("--profile", profile)):
        arguments += [option, value] if value else []
    # Snakemake reads the value as YAML, so the name is quoted.
    arguments += ["--config", f"problem={json.dumps(str(file), ensure_ascii=False)}", *config]
    session.check_disk_space()
    report_path = command.run_with_progress(arguments)

    from lossjump.study.summary import summarize_verdict

    verdict = json.loads(report_path.with_name("verdict.json").read_text(encoding="utf-8"))
    _print_lines([*summarize_verdict(verdict), f"Report: {report_path}"])


def run_export(
    checkpoint: Path,
    output_path: Path,
    at: Path | None,
    grid: list[tuple[str, int]] | None,
    experiment: str | None,
    alternative: int | None,
) -> None:
    """Write the model in `checkpoint` to `output_path`.

    The points are those of the file `at`, or a grid with the (axis, size) pairs `grid`.
    `experiment` and `alternative` are as in `export_model`.
    """
    from lossjump.io.export import export_model

    sizes = dict(grid) if grid else None
    export_model(checkpoint, output_path, at, sizes, experiment=experiment, alternative=alternative)


def _print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(escape_unprintable(line))
