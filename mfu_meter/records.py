"""Frozen records to JSON and back, under a format name and a version that is checked on the way in."""

import dataclasses
import json
import types
import typing
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

Record = TypeVar("Record")

# Between these, the ratios and products that a report takes stay finite.
_SMALLEST_NUMBER, _LARGEST_NUMBER = 1e-60, 1e60


class Unreadable(ValueError):
    """Its message completes the sentence "the file ..."."""


class NewerVersion(Unreadable):
    pass


def encoded(record: Any) -> bytes:
    fields = {"format": record.FORMAT, "version": record.VERSION, **vars(record)}
    return json.dumps(fields, default=vars, allow_nan=False).encode()


def decoded(kind: type[Record], text: str | bytes) -> Record:
    """Fields that a record lacks take their defaults, so a version changes only when a meaning does."""
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        raise Unreadable("is torn, or is not JSON" if text.strip() else "is empty") from None
    name, newest = kind.FORMAT, kind.VERSION  # type: ignore[attr-defined]
    if not isinstance(data, Mapping) or data.get("format") != name or type(data.get("version")) is not int:
        raise Unreadable(f"is not in the format {name}")
    if data["version"] > newest:
        raise NewerVersion(f"has version {data['version']}, from a newer mfu_meter (this one reads {newest})")
    return typing.cast(Record, _checked(kind, data, "it"))


def _checked(kind: Any, value: Any, name: str) -> Any:
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _checked(inner[0], value, name)
    if origin in (list, tuple) and isinstance(value, list | tuple):
        return origin(_checked(inner[0], item, name) for item in value)
    if origin is dict and isinstance(value, Mapping):
        return {_checked(str, key, name): _checked(inner[1], item, name) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        fields = {key: _checked(hint, value[key], key) for key, hint in _hints(kind).items() if key in value}
        try:
            return kind(**fields)
        except TypeError:
            raise Unreadable("is damaged: a field is missing") from None
    if kind in (float, int) and type(value) in (kind, int) and -1e-6 < value < _LARGEST_NUMBER:
        return value if value == 0 or value > _SMALLEST_NUMBER else 0
    if kind in (str, bool) and type(value) is kind:
        return value
    raise Unreadable(f"is damaged: {name} is {value!r:.40}")


@cache
def _hints(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}
