"""The library behind the Snakemake workflow: its config, plan of runs, store and jobs."""

from pathlib import Path


def get_workflow_root() -> Path:
    """Return the directory of the Snakefile: inside the installed package, or else the checkout."""
    packaged_directory = Path(__file__).parent / "files"
    return packaged_directory if packaged_directory.is_dir() else Path(__file__).parents[3]
