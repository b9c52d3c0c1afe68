"""Frozen records to JSON and back, under a format name and a version that is checked on the way in."""

import dataclasses
import json
import types
import typing
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Generic, NewType, TypeVar

Record = TypeVar("Record")
Signed = NewType("Signed", float)  # a field that may be below zero
# From a whole file's JSON in one version to the same in the next.
Migration = Callable[[dict[str, Any]], dict[str, Any]]

# Between these, the ratios and products that a report takes stay finite.
_SMALLEST_NUMBER, _LARGEST_NUMBER = 1e-60, 1e60


class Unreadable(ValueError):
    """Its message completes the sentence "the file ..."."""


class NewerVersion(Unreadable):
    pass


@dataclasses.dataclass(frozen=True)
class Format(Generic[Record]):
    """`record` is a frozen dataclass with the fields of the newest version.

    A field without a default must be in the file. So a new field needs a default and no new version, and any
    other change needs a migration, which raises the version by one.
    """

    name: str
    record: type[Record]
    migrations: tuple[Migration, ...] = ()  # the first is from version 1 to version 2

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def encode(self, record: Record) -> bytes:
        fields = {"format": self.name, "version": self.version, **vars(record)}
        return json.dumps(fields, default=vars, allow_nan=False).encode()

    def decode(self, text: str | bytes) -> Record:
        try:
            data = json.loads(text)
        except (ValueError, RecursionError):
            raise Unreadable("is torn, or is not JSON" if text.strip() else "is empty") from None
        version = data.get("version") if isinstance(data, dict) and data.get("format") == self.name else None
        if type(version) is not int or version < 1:
            raise Unreadable(f"is not in the format {self.name}")
        if version > self.version:
            raise NewerVersion(
                f"has version {version}, from a newer mfu_meter (this one reads {self.version})"
            )
        try:
            for migrate in self.migrations[version - 1 :]:
                data = migrate(data)
        except (LookupError, TypeError, AttributeError):
            raise Unreadable(f"is damaged: it lacks what version {version} should hold") from None
        return typing.cast(Record, _checked(self.record, data, "it"))


def _checked(kind: Any, value: Any, name: str) -> Any:
    """`value` as a `kind`. `name` is its field's, for the error."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _checked(inner[0], value, name)
    if origin in (list, tuple) and isinstance(value, list | tuple):
        return origin(_checked(inner[0], item, name) for item in value)
    if origin is dict and isinstance(value, Mapping):
        return {_checked(str, key, name): _checked(inner[1], item, name) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        fields = {key: _checked(hint, value[key], key) for key, hint in _hints(kind).items() if key in value}
        for field in dataclasses.fields(kind):
            if field.name not in fields and field.default is field.default_factory is dataclasses.MISSING:
                raise Unreadable(f"is damaged: the field {field.name} is missing")
        return kind(**fields)
    if kind is Signed and type(value) in (float, int) and abs(value) < _LARGEST_NUMBER:
        return value
    # No other number is below zero, except by rounding.
    if kind in (float, int) and type(value) in (kind, int) and -1e-6 < value < _LARGEST_NUMBER:
        return value if value == 0 or value > _SMALLEST_NUMBER else 0
    if kind in (str, bool) and type(value) is kind:
        return value
    raise Unreadable(f"is damaged: {name} is {value!r:.40}")


@cache
def _hints(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}
