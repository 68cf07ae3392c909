"""The base of all settings: validated number types, merging, and error messages."""

import difflib
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from lossjump.errors import InputError

_MAX_INTEGER = 10**9
# Limits on a value that is quoted in a message.
_MAX_QUOTED_LENGTH = 90
_MAX_QUOTED_DEPTH = 2


def _parse_number(value: Any) -> Any:
    """Return `value`, as a float if it is a string. Booleans are rejected.

    YAML parses 1e-4 as a string, and --config passes every item of a list as one.
    """
    if isinstance(value, bool):
        raise ValueError("expected a number")
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("expected a number") from None


def _wrap_scalar(value: Any) -> Any:
    """Return [value] if `value` is a scalar, so that a list of one item needs no brackets."""
    return [value] if isinstance(value, str | int | float) else value


PositiveFloat = Annotated[float, BeforeValidator(_parse_number), Field(gt=0, allow_inf_nan=False)]
NonNegativeFloat = Annotated[
    float, BeforeValidator(_parse_number), Field(ge=0, allow_inf_nan=False)
]
NonNegativeInt = Annotated[int, BeforeValidator(_parse_number), Field(ge=0, le=_MAX_INTEGER)]
PositiveInt = Annotated[int, BeforeValidator(_parse_number), Field(gt=0, le=_MAX_INTEGER)]
Identifier = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]*$")]

T = TypeVar("T")
OneOrMore = Annotated[tuple[T, ...], BeforeValidator(_wrap_scalar), Field(min_length=1)]
ZeroOrMore = Annotated[tuple[T, ...], BeforeValidator(_wrap_scalar)]


class Settings(BaseModel):
    """An immutable model that rejects an unknown key and suggests the closest valid one."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        for key, value in values.items():
            if key not in cls.model_fields:
                matches = difflib.get_close_matches(str(key), cls.model_fields, n=1)
                hint = f"did you mean {matches[0]!r}? " if matches else ""
                raise _UnknownKeyError(
                    key, value, f"unknown key; {hint}expected one of {', '.join(cls.model_fields)}"
                )
        return values


class _UnknownKeyError(ValueError):
    """Carries `key` and `value`, because pydantic locates the error at the enclosing model."""

    def __init__(self, key: Any, value: Any, message: str) -> None:
        super().__init__(message)
        self.key, self.value = key, value


def validate_settings[S: BaseModel](
    settings_class: type[S], values: Any, source: str, *key_prefix: str
) -> S:
    """Return `values` as a validated instance of `settings_class`.

    Raises:
        InputError: For the first invalid setting, as "source: key = value: requirement". The key
            is a dotted path that starts with `key_prefix`.
    """
    try:
        return settings_class.model_validate(values)
    except ValidationError as failure:
        error = failure.errors()[0]
    # Markers such as "[key]" in the location are not keys that the user wrote.
    keys = [str(part) for part in error["loc"] if not str(part).startswith(("[", "<"))]
    path = [*key_prefix, *keys]
    value, cause = error["input"], error.get("ctx", {}).get("error")
    if isinstance(cause, _UnknownKeyError):
        path, value = [*path, str(cause.key)], cause.value
    requirement = str(cause) if isinstance(cause, ValueError) else error["msg"]
    if error["type"] == "missing":
        raise InputError(f"{source}: {'.'.join(path)} is missing")
    if error["type"] in ("model_type", "dict_type"):
        requirement = "expected a mapping of keys to values"
    if value is None and error["type"].endswith("_type"):
        requirement = "it has no value; give one, or remove the key"
    raise InputError(
        f"{source}: {'.'.join(path) or 'top level'} = {format_value(value)}: {requirement}"
    )


def format_value(value: Any) -> str:
    """Return an abbreviated repr of `value` on one line, for use in a message."""
    formatter = reprlib.Repr()
    formatter.maxstring, formatter.maxlevel = _MAX_QUOTED_LENGTH, _MAX_QUOTED_DEPTH
    return formatter.repr(value)


def merge_mappings(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Return the recursive merge of `layers`, in which later layers override earlier ones.

    Nested mappings are merged. Other values, including lists, are replaced. No layer is modified.
    """
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            are_mappings = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = merge_mappings(merged[key], value) if are_mappings else value
    return merged
