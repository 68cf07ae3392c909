"""Combines the summaries and the warnings of a problem's experiments."""

from collections.abc import Iterator, Mapping, Sequence

from lossjump.core.pde.problem import PDE

_INDENT = "  "


def combine_summaries(problem: PDE, summaries: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Yield the entries that all `summaries` share, then those of each experiment of `problem`."""
    entries = {name: _group_entries(lines) for name, lines in summaries.items()}
    first, *others = entries.values()
    shared = [entry for entry in first if all(entry in other for other in others)]
    yield from (line for entry in shared for line in entry)
    for name, part, names in problem.experiments:
        items = (*part.fields, *part.unknowns)
        renamed = [f"{item} is {names[item]}" for item in items if item != names[item]]
        yield f"experiment: {name}, whose {', '.join(renamed)}"
        yield from (
            _INDENT + line for entry in entries[name] if entry not in shared for line in entry
        )


def combine_warnings(warnings: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Yield each of the experiments' `warnings` once. It names them unless all have it."""
    for text in dict.fromkeys(text for texts in warnings.values() for text in texts):
        names = [name for name, texts in warnings.items() if text in texts]
        yield text if len(names) == len(warnings) else f"experiment {', '.join(names)}: {text}"


def _group_entries(lines: Sequence[str]) -> list[list[str]]:
    """Return each of `lines` that is not indented, together with the indented ones below it."""
    entries: list[list[str]] = []
    for line in lines:
        if not line.startswith(_INDENT):
            entries.append([])
        entries[-1].append(line)
    return entries
