"""The schema of a problem file. Its expressions are still unparsed text."""

import re
import unicodedata
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from lossjump.core.schema import OneOrMore, Settings, ZeroOrMore, validate_settings
from lossjump.io.datafiles.source import DataSource
from lossjump.io.yamlfile import read_yaml

MAX_AXES = 8
MAX_EXPERIMENTS = 16
_MAX_TEXT_DEPTH = 2  # conditions nest deepest: a mapping to lists of strings

# Keys of a problem file that override the study's settings.
STUDY_KEYS = ("network", "samples", "pretrain", "switch", "branches")


def _format_number(value: Any) -> Any:
    """Return a Python or NumPy number as text with all its digits, and other values unchanged."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return repr(float(value)).removesuffix(".0") if is_number else value


Text = Annotated[str, BeforeValidator(_format_number)]


class FittedConstant(Settings):
    """An unknown constant, with its first guess and its bounds."""

    fit: Text
    min: Text | None = None
    max: Text | None = None


def _get_union_tag(value: Any) -> str:
    return "<mapping>" if isinstance(value, dict | FittedConstant) else "<text>"


_TaggedText = Annotated[Text, Tag("<text>")]
Constant = Annotated[
    _TaggedText | Annotated[FittedConstant, Tag("<mapping>")], Discriminator(_get_union_tag)
]
Solution = Annotated[
    _TaggedText | Annotated[dict[str, Text], Tag("<mapping>")], Discriminator(_get_union_tag)
]
Fields = Annotated[
    Annotated[OneOrMore[str], Field(max_length=16), Tag("<text>")]
    | Annotated[dict[str, OneOrMore[str]], Field(min_length=1, max_length=16), Tag("<mapping>")],
    Discriminator(_get_union_tag),
]
Conditions = Annotated[OneOrMore[str], Field(max_length=32)]


def _normalize_unicode(value: Any, depth: int = _MAX_TEXT_DEPTH) -> Any:
    """Return `value` with each string in NFC, down to `depth` levels of lists and mappings."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    if depth and isinstance(value, dict):
        return {
            _normalize_unicode(key): _normalize_unicode(item, depth - 1)
            for key, item in value.items()
        }
    if depth and isinstance(value, list | tuple):
        return [_normalize_unicode(item, depth - 1) for item in value]
    return value


def _normalize_source(source: Any) -> Any:
    """Return a data `source` with its options in NFC. Paths stay as they are."""
    if not isinstance(source, dict) or not {"file", "table"} & source.keys():
        return source
    # A file system may distinguish the normalization forms.
    return {
        key: value if key in ("file", "table", "sheet") else _normalize_unicode(value)
        for key, value in source.items()
    }


def _validate_experiment_name(name: str) -> str:
    if not re.fullmatch(r"\w{1,20}", name):
        raise ValueError("expected a name of at most 20 letters, digits and _")
    return name


ExperimentName = Annotated[str, AfterValidator(_validate_experiment_name)]


class ExperimentSpec(Settings):
    """The keys that may differ between the experiments of a problem."""

    constants: Annotated[dict[str, Constant], Field(max_length=100)] = {}
    inputs: Annotated[dict[str, DataSource], Field(max_length=32)] = {}
    definitions: Annotated[dict[str, Text], Field(max_length=100)] = {}
    data: DataSource | None = None

    @model_validator(mode="before")
    @classmethod
    def _normalize_text(cls, values: Any) -> Any:
        """Convert all names and expressions to Unicode NFC. Paths and tables stay as they are."""
        if not isinstance(values, dict):
            return values
        normalized = {}
        for key, value in values.items():
            if key in ("data", "reference"):
                normalized[key] = _normalize_source(value)
            elif key in ("inputs", "experiments") and isinstance(value, dict):
                normalized[key] = {
                    _normalize_unicode(name): _normalize_source(source)
                    for name, source in value.items()
                }
            else:
                normalized[key] = _normalize_unicode(value)
        return normalized


class ProblemSpec(ExperimentSpec):
    """The keys of a problem file that define the problem, as docs/problems.md describes them."""

    domain: Annotated[dict[str, tuple[Text, Text]], Field(min_length=1, max_length=MAX_AXES)]
    parameters: ZeroOrMore[str] = ()  # axes that are neither space nor time
    coordinates: Literal["cartesian", "cylindrical", "spherical"] | None = None
    fields: Fields = ("u",)  # their names, or each one's axes
    cut: Annotated[dict[str, str], Field(max_length=32)] = {}
    equations: Annotated[OneOrMore[str], Field(max_length=16)]
    conditions: Annotated[dict[str, Conditions], Field(max_length=64)] = {}
    periodic: ZeroOrMore[str] = ()
    solution: Solution | None = None
    reference: DataSource | None = None
    experiments: Annotated[
        dict[ExperimentName, ExperimentSpec], Field(max_length=MAX_EXPERIMENTS)
    ] = {}

    @property
    def has_data(self) -> bool:
        """Whether the problem or any of its experiments has `data`."""
        return any(part.data for part in (self, *self.experiments.values()))

    def list_training_sources(self) -> list[DataSource]:
        """Return the data and the inputs, with those of the experiments.

        The reference is omitted: a run's key ignores it, so it must not affect training.
        """
        parts = (self, *self.experiments.values())
        return [source for part in parts for source in (part.data, *part.inputs.values()) if source]


class ProblemFile(Settings):
    """A `spec` and its file's `path`, to whose directory the data files are relative."""

    path: Path
    spec: ProblemSpec


def read_problem(path: Path) -> tuple[ProblemFile, dict[str, Any]]:
    """Return the problem in the YAML file `path`, and its values for any of `STUDY_KEYS`."""
    values = {key: value for key, value in read_yaml(path).items() if value is not None}
    overrides = {key: values.pop(key) for key in STUDY_KEYS if key in values}
    return ProblemFile(path=path, spec=validate_settings(ProblemSpec, values, str(path))), overrides
