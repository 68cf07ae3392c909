"""Reads YAML strictly: keys are unique, sizes are limited, and numbers stay text."""

from pathlib import Path
from typing import Any

import yaml

from lossjump.errors import InputError

MAX_BYTES = 200_000
_MAX_JOINED_LENGTH = 10_000  # characters
_MAX_MAPPING_KEYS = 10_000


def _is_plain_scalar(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.style is None


def _try_join_scalars(previous: yaml.Node, fragment: yaml.Node) -> bool:
    """Append `fragment` to `previous` if that has an open parenthesis; return whether it did.

    Within [...] or {...}, YAML splits an entry such as diff(u, x) at its comma.
    """
    if not (_is_plain_scalar(previous) and _is_plain_scalar(fragment)):
        return False
    has_open_parenthesis = previous.value.count("(") > previous.value.count(")")
    if not has_open_parenthesis or len(previous.value) > _MAX_JOINED_LENGTH:
        return False
    previous.value += f", {fragment.value}"
    return True


class _Loader(yaml.SafeLoader):
    """A safe loader that rejoins entries split inside parentheses, and rejects duplicate keys."""

    def compose_sequence_node(self, anchor: Any) -> yaml.SequenceNode:
        node = super().compose_sequence_node(anchor)
        entries, node.value = node.value, node.value[:1]
        for entry in entries[1:]:
            if not (node.flow_style and _try_join_scalars(node.value[-1], entry)):
                node.value.append(entry)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        entries, node.value = node.value, node.value[:1]
        for key, value in entries[1:]:
            may_be_fragment = node.flow_style and value.value == ""
            if not (may_be_fragment and _try_join_scalars(node.value[-1][1], key)):
                node.value.append((key, value))
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen_keys:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark
                    )
                seen_keys.add(key.value)
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        # Merge keys that refer to each other grow exponentially.
        if len(node.value) > _MAX_MAPPING_KEYS:
            raise yaml.MarkedYAMLError(problem="too many keys", problem_mark=node.start_mark)


# Numbers stay text until their setting reads them, so 010 is ten and 1e-4 is a number.
for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)
# As in YAML 1.2, only true and false are booleans: NO is nitric oxide. A boolean setting still
# reads the text yes, no, on or off.
_Loader.add_constructor(
    "tag:yaml.org,2002:bool",
    lambda _, node: {"true": True, "false": False}.get(node.value.lower(), node.value),
)


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the top-level mapping of the UTF-8 file `path`.

    Raises:
        InputError: The file is unreadable, too large, invalid YAML, or not a mapping.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_BYTES:,} bytes")
        # Text copied from a web page has no-break spaces, which YAML does not treat as spaces.
        text = path.read_text(encoding="utf-8-sig").replace("\N{NO-BREAK SPACE}", " ")
        values = yaml.load(text, _Loader)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: not readable as YAML ({str(error).splitlines()[0]})") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: expected a YAML mapping of keys to values")
    return values
