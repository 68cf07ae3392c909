"""Match the problem's axes and fields to the column names in a file."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from unicodedata import normalize

import numpy as np

from lossjump.errors import InputError
from lossjump.io.datafiles.time_units import parse_time_unit

_DATE_ALIASES = ("timestamp", "datetime", "date time", "date/time", "date")
_CLOCK_FORMAT = re.compile(r"[hms]+:.*")
_MAX_SYMBOL_LENGTH = 2  # A longer column name is a word, such as "Elapsed".
_MAX_QUOTED_LENGTH = 40
_MAX_QUOTED_COUNT = 8


@dataclass(frozen=True)
class Columns:
    """The columns of a data source, with each row's location in it.

    Attributes:
        numbers: Problem's name -> vector of length row_count. All are float64, except that t may
            contain timestamps or their text.
        line_numbers: Each row's line in a text file or sheet, or else its index.
        format_location: Maps a name and a row index to that cell's location, for messages.
        epoch: The time origin that the file declares.
        sensors: Each row's sensor name.
        units: Problem's name -> unit or format in the header or the unit row, such as "mm:ss".
        labels: Problem's name -> column name in the file.
    """

    numbers: dict[str, np.ndarray]
    line_numbers: np.ndarray
    format_location: Callable[[str, int], str]
    epoch: np.datetime64 | None = None
    sensors: np.ndarray | None = None
    units: Mapping[str, str] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)


def quote_text(text: str) -> str:
    """Return `text` in quotes, escaped and truncated for a message."""
    is_short = len(text) <= _MAX_QUOTED_LENGTH
    return repr(text if is_short else text[: _MAX_QUOTED_LENGTH - 3] + "...")


def quote_all(texts: Sequence[str]) -> str:
    """Return the first few `texts` in quotes, followed by the count of the others."""
    omitted_count = len(texts) - _MAX_QUOTED_COUNT
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(map(quote_text, texts[:_MAX_QUOTED_COUNT])) + suffix


def extract_unit(label: str) -> str:
    """Return the unit or format in the column name `label`, or "": "min" for "t [min]"."""
    match = re.search(r"\[(.*)\]|\((.*)\)", label.partition("@")[0])
    return (match[1] or match[2] or "").strip() if match else ""


def strip_unit(label: str) -> str:
    """Return the column name `label` without its unit and without COMSOL's `@ t=0`."""
    return re.split(r"[(\[@]", label, maxsplit=1)[0].strip() or label


def fold_text(text: str) -> str:
    """Return `text` in one letter case and Unicode normal form, with single spaces."""
    return " ".join(normalize("NFKC", text).casefold().split())


def normalize_label(label: str) -> str:
    """Return the column name `label` without its unit, as `fold_text` spells it."""
    return fold_text(strip_unit(label))


@dataclass(frozen=True)
class ColumnSpec:
    """The axes and fields to read from a file.

    Attributes:
        axes: The problem's axis names. The file needs all of them.
        fields: The problem's field names. The file needs at least one.
        aliases: Problem's name -> column name in the file, from the option `columns`.
        is_function: Whether the file tabulates an input. It then needs only one of `axes`, and its
            value column may have any name.
        definitions: Those of `fields` that the problem defines by an expression. They are found by
            name only, never by their position in an array.
    """

    axes: Sequence[str]
    fields: Sequence[str]
    aliases: Mapping[str, str]
    is_function: bool = False
    definitions: Sequence[str] = ()

    def get_label(self, name: str) -> str:
        """Return the column name that is expected for the problem's `name`."""
        return self.aliases.get(name, name).strip()

    def get_aliases(self, name: str) -> tuple[str, ...]:
        """Return the normalized column names that match `name`, in order of preference."""
        if name != "t" or name not in self.axes or name in self.aliases:
            return (normalize_label(self.get_label(name)),)
        # In a function's table, T is more probably the value than the time.
        return ("time", *_DATE_ALIASES, "t") if self.is_function else ("time", "t", *_DATE_ALIASES)

    def find_columns(self, labels: Sequence[str], kind: str) -> dict[str, int]:
        """Return the index in `labels` of each name that occurs. Messages call a label a `kind`.

        Exact matches take precedence and each label is used once, which separates t from T.
        """
        names = sorted([*self.axes, *self.fields], key=lambda name: name not in self.aliases)
        unitless_names = [
            name for name in names if self.get_label(name) == strip_unit(self.get_label(name))
        ]
        attempts: list[tuple[str, str, Callable[[str], str]]] = [
            *((name, self.get_label(name), str) for name in names),
            *((name, self.get_label(name), lambda label: "".join(label.split())) for name in names),
            *((name, self.get_label(name), strip_unit) for name in unitless_names),
            *(
                (name, alias, normalize_label)
                for name in unitless_names
                for alias in self.get_aliases(name)
            ),
        ]
        composed_labels = [normalize("NFC", label) for label in labels]
        indices: dict[str, int] = {}
        for name, target, compute_key in attempts:
            if name in indices:
                continue
            used_indices, key = set(indices.values()), compute_key(normalize("NFC", target))
            matches = [
                index
                for index, label in enumerate(composed_labels)
                if index not in used_indices and compute_key(label) == key
            ]
            if len(matches) > 1:
                raise InputError(
                    f"duplicate {kind}s for {name}: {quote_all([labels[i] for i in matches])}. "
                    "Keep one, or give them different names and choose with `columns`."
                )
            if matches:
                indices[name] = matches[0]
        return indices

    def match_columns(self, labels: Sequence[str], kind: str, notes: list[str]) -> dict[str, int]:
        """Return the indices as `find_columns` does, and append each interpretation to `notes`.

        Raises:
            InputError: A required name is not among `labels`, or its `kind` is ambiguous.
        """
        indices = self.find_columns(labels, kind)
        if self.is_function and len(indices) == len(labels) > 1 and self.fields[0] not in indices:
            # No column remains for the value, so T is a temperature and not the axis t.
            indices = {name: i for name, i in indices.items() if strip_unit(labels[i]) != "T"}
        unused = [i for i, label in enumerate(labels) if label and i not in indices.values()]
        unused_labels = [labels[i] for i in unused]
        required_names = [*self.aliases, *self.axes]
        if self.is_function and not indices.keys().isdisjoint(self.axes):
            required_names = list(self.aliases)
            if len(unused) == 1 and self.fields[0] not in {*indices, *self.aliases}:
                indices[self.fields[0]] = unused.pop()
        missing_names = [name for name in required_names if name not in indices]
        if missing_names or (self.fields and indices.keys().isdisjoint(self.fields)):
            lacks_axis = self.is_function and indices.keys().isdisjoint(self.axes)
            reported_names = self.axes if lacks_axis else missing_names[:1] or self.fields
            raise InputError(
                f"no {kind} of its own for {' or '.join(reported_names)}: looked for "
                f"{quote_all([self.get_label(name) for name in reported_names])} among "
                f"{quote_all(labels) or 'none'}. Add it, or set "
                f"`columns: {{{reported_names[0]}: NAME}}`."
            )
        matched_labels = {name: labels[i] for name, i in indices.items()}
        self._check_time_temperature_ambiguity(matched_labels, unused_labels, kind)
        notes += [
            f"Read {name} from the {kind} {quote_text(label)}"
            + (", without converting units." if re.search(r"[(\[](?![\d:., ]+\])", label) else ".")
            for name, label in matched_labels.items()
            if label != name
        ]
        if unused:
            notes.append(f"Ignored extra {kind}s: {quote_all([labels[i] for i in unused])}.")
        return indices

    def match_labels(self, labels: Sequence[str], kind: str, notes: list[str]) -> dict[str, str]:
        """Return `match_columns(labels, kind, notes)` with each index replaced by its label."""
        return {name: labels[i] for name, i in self.match_columns(labels, kind, notes).items()}

    def _check_time_temperature_ambiguity(
        self, matched_labels: Mapping[str, str], unused_labels: Sequence[str], kind: str
    ) -> None:
        """Raise InputError if t matched "T", or T "t", and no unit or other label confirms it."""
        for name in {"t", "T"} & matched_labels.keys() - self.aliases.keys():
            label = matched_labels[name]
            if strip_unit(label) != name.swapcase():
                continue
            other_labels = {
                key: strip_unit(value) for key, value in matched_labels.items() if key != name
            }
            if unit := fold_text(extract_unit(label)):
                is_time = bool(parse_time_unit(unit) or _CLOCK_FORMAT.fullmatch(unit))
                is_ambiguous = is_time != (name == "t")
            elif any(other == key.swapcase() for key, other in other_labels.items()):
                # The file has its own letter case, as in X, T, U, V.
                is_ambiguous = any(
                    len(strip_unit(unused)) > _MAX_SYMBOL_LENGTH for unused in unused_labels
                )
            else:
                is_ambiguous = bool(unused_labels) or (
                    name == "t" and any(other_labels.get(axis) == axis for axis in self.axes)
                )
            if is_ambiguous:
                alternatives = f", or name one of {quote_all(unused_labels)}" * bool(unused_labels)
                raise InputError(
                    f"the {kind} {quote_text(label)} is ambiguous: it may be a time or a "
                    f"temperature. Set `columns: {{{name}: {strip_unit(label)}}}` if it holds "
                    f"{name}{alternatives}."
                )
