"""The Python blocks of the README and the docs run, and the names that they mention exist."""

import pkgutil
import re
import shutil
from pathlib import Path
from textwrap import dedent

import pytest
import torch
from torch import nn

import lossjump
from helpers import ROOT
from lossjump.core import defaults

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
STEP_COUNT = 2
WALL_RUN = "results/quick/runs/study_wall/seed0/guarded"


def extract_python_blocks(text):
    """Return the dedented source of each fenced Python block in the Markdown `text`."""
    return list(map(dedent, re.findall(r"^ *```py(?:thon)?\n(.*?)^ *```", text, re.S | re.M)))


def extract_dotted_names(text):
    """Return the names in `text` that start with `lossjump.` and are not part of a path."""
    return sorted(set(re.findall(r"(?<![\w/.-])lossjump(?:\.[A-Za-z_]\w*)+", text)))


@pytest.fixture
def short_training(monkeypatch):
    """Limit every stage to STEP_COUNT steps. Other tests check the accuracy."""

    def limit_steps(function):
        return lambda *args, **options: function(*args, **options | {"steps": STEP_COUNT})

    monkeypatch.setitem(defaults._GAUSS_NEWTON_PRETRAINING, "epochs", STEP_COUNT)
    for name in ("solve", "switch", "measure_jump"):
        monkeypatch.setitem(vars(lossjump), name, limit_steps(getattr(lossjump, name)))


def create_prerequisites(source):
    """Write the files that the code `source` reads, and return its predefined variables."""
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy("examples/cooling_bar.yaml", "my_pde.yaml")
    if WALL_RUN in source:
        lossjump.solve(lossjump.Problem.load("examples/wall.yaml")).save(WALL_RUN)
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
    inputs = torch.rand(8, 2)
    return {
        "lossjump": lossjump,
        "torch": torch,
        "my_network": network,
        "inputs": inputs,
        "compute_physics_loss": lambda model: model(inputs).square().mean(),
    }


@pytest.mark.usefixtures("short_training")
@pytest.mark.parametrize("page", [page for page in PAGES if extract_python_blocks(PAGES[page])])
def test_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = extract_python_blocks(PAGES[page])
    namespace = create_prerequisites("".join(blocks))
    for number, block in enumerate(blocks, start=1):
        exec(compile(block, f"{Path(page).name}, block {number}", "exec"), namespace)


@pytest.mark.parametrize("name", extract_dotted_names("\n".join(PAGES.values())))
def test_dotted_name_resolves(name):
    assert pkgutil.resolve_name(name) is not None


def test_extraction_finds_indented_blocks_and_skips_paths():
    text = "- `lossjump.a.b`, envs/lossjump.yaml, lossjump.c.\n  ```python\n  x = 1\n  ```\n"
    assert extract_python_blocks(text) == ["x = 1\n"]
    assert extract_dotted_names(text) == ["lossjump.a.b", "lossjump.c"]
