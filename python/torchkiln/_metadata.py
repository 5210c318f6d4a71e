"""Reads the JSON in an entry of a file's metadata, which may be damaged."""

import dataclasses
import json
import math
import types
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Union, get_args, get_origin

from torchkiln.errors import FileError

MOST_CHARACTERS = 2**24
MOST_DEPTH = 32

_NAMES = {bool: "true or false", int: "a whole number", float: "a finite number", str: "a string"}


def damaged(key: str, reason: object) -> FileError:
    return FileError(f"The file's metadata '{key}' is damaged: {reason}.")


def require(condition: object, key: str, reason: str) -> None:
    if not condition:
        raise damaged(key, reason)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MOST_DEPTH):
        groups = (item.values() if type(item) is dict else item for item in level if type(item) in (dict, list))
        level = [child for group in groups for child in group if type(child) in (dict, list)]
    return bool(level)


def _is_scalar(value: Any, kind: Any) -> bool:
    if type(value) is int:
        return kind in (int, float) and abs(value) < 2**63
    if type(value) is str and kind is str:
        return not any("\ud800" <= letter <= "\udfff" for letter in value)  # JSON can spell half a character
    return type(value) is kind and (kind is not float or math.isfinite(value))


def _record(value: dict[str, Any], kind: Any) -> Any:
    """An unknown field is refused, since leaving its step out would change a result."""
    fields = {field.name: field for field in dataclasses.fields(kind)}
    if unknown := value.keys() - fields.keys():
        raise ValueError(f"it has the unknown field {min(unknown)!r:.60}")
    for name, field in fields.items():
        if name not in value and field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"it lacks the field '{name}'")
    return kind(**{name: _typed(item, fields[name].type, f"'{name}'") for name, item in value.items()})


def _typed(value: Any, kind: Any, place: str) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):  # with None
        return None if value is None else _typed(value, parts[0], place)
    if kind is Any or (origin is Literal and value in parts) or (kind in _NAMES and _is_scalar(value, kind)):
        return value
    if origin is Sequence and type(value) is list:
        return [_typed(item, parts[0], place) for item in value]
    if origin is tuple and type(value) is list and len(value) == len(parts):
        return tuple(_typed(item, part, place) for item, part in zip(value, parts, strict=True))
    if origin is Mapping and type(value) is dict:
        return {name: _typed(item, parts[1], f"{name!r:.60}") for name, item in value.items()}
    if dataclasses.is_dataclass(kind) and type(value) is dict:
        return _record(value, kind)
    groups: dict[Any, str] = {Literal: f"one of {parts}", Sequence: "a list", tuple: f"a list of {len(parts)}"}
    wanted = _NAMES.get(kind) or groups.get(origin, "an object")
    raise ValueError(f"{place} has {json.dumps(value):.60} where {wanted} belongs")


def read(metadata: Mapping[str, str], key: str, kind: Any) -> Any:
    """None if there is no such entry. `kind` is a dataclass, or an annotation made of those and of JSON's types."""
    if key not in metadata:
        return None
    require(len(metadata[key]) <= MOST_CHARACTERS, key, f"it is longer than {MOST_CHARACTERS:,} characters")
    too_deep = f"it nests more than {MOST_DEPTH} deep"
    try:
        value = json.loads(metadata[key])
        require(not _is_too_deep(value), key, too_deep)
        return _typed(value, kind, "it")
    except RecursionError:
        raise damaged(key, too_deep) from None
    except ValueError as error:
        raise damaged(key, error) from None
