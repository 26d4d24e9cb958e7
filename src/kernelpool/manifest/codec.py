"""Between dataclasses and plain data, as JSON or YAML hold it."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from typing import Any, Literal

from kernelpool.errors import ManifestError

_KINDS: dict[type, str] = {
    str: "text",
    int: "a whole number",
    float: "a fraction",
    bool: "true or false",
    tuple: "a list",
    list: "a list",
    dict: "a mapping",
    types.NoneType: "nothing",
}
field_types: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)
_fields: Callable[[Any], tuple[dataclasses.Field[Any], ...]] = functools.cache(dataclasses.fields)


def required_fields(kind: Any) -> list[str]:
    return [
        field.name for field in _fields(kind) if field.default is field.default_factory is dataclasses.MISSING
    ]


def changed_fields(value: Any) -> dict[str, Any]:
    """Those not at their default. Only they are stored or hashed, so that a new field changes nothing."""
    return {
        field.name: item
        for field in _fields(type(value))
        if (item := getattr(value, field.name)) != field.default
    }


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {name: encode(item) for name, item in changed_fields(value).items()}
    return list(map(encode, value)) if isinstance(value, tuple) else value


def decode[T](kind: type[T], data: object, place: str) -> T:
    """`data` as a `kind`, checked field by field. `place` starts every message."""
    return typing.cast(T, _decode(kind, data, place))


def _decode(kind: Any, data: object, place: str) -> Any:
    if type(data) is kind:
        return data
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        return _decode_fields(kind, data, place)
    if origin is tuple and isinstance(data, list | tuple):
        return tuple(_decode(parts[0], item, f"{place}[{index}]") for index, item in enumerate(data))
    if origin is dict and isinstance(data, dict):
        return {str(key): _decode(parts[1], item, f"{place}.{key}") for key, item in data.items()}
    if origin in (types.UnionType, typing.Union):
        return data if type(data) in parts else _decode(parts[0], data, place)
    if origin is Literal and data in parts:
        return data
    if kind is str and type(data) in (int, float):  # a number is an expression too
        return str(data)
    wanted = f"one of {', '.join(parts)}" if origin is Literal else _KINDS.get(origin or kind, "a mapping")
    found = repr(data) if origin is Literal else _KINDS.get(type(data), type(data).__name__)
    raise ManifestError(f"{place}: expected {wanted}, found {found[:80]}")


def _decode_fields(kind: Any, data: dict[Any, Any], place: str) -> Any:
    hints = field_types(kind)
    if unknown := [key for key in data if key not in hints]:
        raise ManifestError(f"{place}: unknown field {unknown[0]!r}; there are {', '.join(hints)}")
    if missing := [name for name in required_fields(kind) if name not in data]:
        raise ManifestError(f"{place}: {missing[0]} is missing")
    return kind(**{name: _decode(hints[name], item, f"{place}.{name}") for name, item in data.items()})
