"""Reading problem files: YAML booleans, commas in parentheses, Unicode forms and name lookup."""

import math
import unicodedata

import pytest

from lossjump.core.defaults import SolverDefaults
from lossjump.io.build import build_problem
from lossjump.io.check import check_problem
from lossjump.io.problem_file import read_problem
from problem_builders import INTERVAL_DOMAIN, build_problem_from_yaml

DECAY = "domain: {t: [0, 2]}\nequations: u_t = -u\nconditions: {t = 0: u = 4}\n"


def read_problem_text(directory, text):
    path = directory / "problem.yaml"
    path.write_text(text, encoding="utf-8")
    return read_problem(path)


@pytest.mark.parametrize("name", ["NO", "No", "on", "OFF", "yes"])
def test_read_problem_keeps_boolean_words_as_names(tmp_path, name):
    file, _ = read_problem_text(
        tmp_path,
        f"domain: {{t: [0, 1]}}\nfields: [{name}]\nequations: {name}_t = 1\n"
        f"data: {{file: log.csv, sensors: {{{name}: {name}}}}}",
    )
    assert build_problem(file).fields == (name,)
    assert file.spec.data.sensors == {name: name}


@pytest.mark.parametrize(("word", "expected"), [("no", False), ("false", False), ("On", True)])
def test_boolean_setting_reads_yaml_words(tmp_path, word, expected):
    _, overrides = read_problem_text(tmp_path, DECAY + f"switch: {{compress: {word}}}")
    assert SolverDefaults.from_overrides(overrides, "problem.yaml").switch.compress is expected


def test_read_problem_normalizes_names_but_not_paths(tmp_path):
    composed = "temp\N{LATIN SMALL LETTER E WITH ACUTE}rature"
    decomposed = unicodedata.normalize("NFD", composed)
    (tmp_path / f"{decomposed}.csv").write_text(f"t,{composed}\n0,4\n1,2\n2,1\n", encoding="utf-8")
    file, _ = read_problem_text(
        tmp_path,
        f"domain: {{t: [0, 2]}}\nfields: [{decomposed}]\nequations: {decomposed}_t = -{composed}\n"
        f"conditions: {{t = 0: [{decomposed} = 4]}}\n"
        f"data: {{file: {decomposed}.csv, columns: {{{decomposed}: {decomposed}}}}}",
    )
    summary = check_problem(file, build_problem(file)).summary
    assert f"  {composed}: 1 to 4, mean 2.33333" in summary


def test_ln_is_natural_logarithm():
    problem = build_problem_from_yaml(
        INTERVAL_DOMAIN + "constants: {ln: 3}\nequations: u_x = ln(ln)"
    )
    (equation,) = problem.equations
    assert float(problem.get_symbol(0, (0,)) - equation) == pytest.approx(math.log(3))


def test_read_problem_keeps_commas_inside_parentheses(tmp_path):
    file, _ = read_problem_text(
        tmp_path,
        "domain: {x: [0, max(1, 2)]}\ndefinitions: {k: where(x < 1, -1, max(1, 1, x)), f: 2}\n"
        "equations: [diff(k*u_x, x) = f]\nconditions: {x = 0: [diff(u, x) = 0, u = min(1, 2)]}",
    )
    assert file.spec.domain == {"x": ("0", "max(1, 2)")}
    assert file.spec.definitions == {"k": "where(x < 1, -1, max(1, 1, x))", "f": "2"}
    assert file.spec.equations == ("diff(k*u_x, x) = f",)
    assert file.spec.conditions == {"x = 0": ("diff(u, x) = 0", "u = min(1, 2)")}


@pytest.mark.parametrize("name", ["text", "self"])
def test_cut_name_may_equal_python_parameter_name(name):
    problem = build_problem_from_yaml(
        INTERVAL_DOMAIN
        + f"cut: {{{name}: x > 0.5}}\nequations: u_x = 1\nconditions: {{{name}: u = 0}}"
    )
    (region,) = problem.condition_regions
    assert region.surface == problem.excluded_regions[0].level_set
