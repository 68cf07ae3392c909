"""The docs give each named option with its default."""

import dataclasses
import importlib
import pkgutil
import re

from helpers import ROOT
from lossjump import core


def iter_options_classes():
    for module in pkgutil.walk_packages(core.__path__, "lossjump.core."):
        for name, value in vars(importlib.import_module(module.name)).items():
            if name.endswith("Options") and getattr(value, "__module__", None) == module.name:
                yield value


def test_docs_list_every_option_with_its_default():
    page = "\n".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    classes = list(iter_options_classes())
    assert len(classes) >= 10
    for options in classes:
        table = page.partition(f"| `{options.__name__}` |")[2].partition("\n\n")[0]
        rows = re.findall(r"^\| `(\w+)` \| (.*?) \|", table, re.MULTILINE)
        assert {name: eval(text) for name, text in rows} == dataclasses.asdict(options())
