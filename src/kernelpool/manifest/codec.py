"""Plain data, as JSON or YAML give it, to dataclasses. `dataclasses.asdict` is the way back."""

import dataclasses
import functools
import types
import typing
from typing import Any, Literal, TypeVar

from kernelpool.errors import ManifestError

T = TypeVar("T")
_field_types = functools.cache(typing.get_type_hints)


def decode(kind: type[T], data: object, place: str) -> T:
    """`data` as a `kind`, checked field by field. `place` starts every message."""
    return typing.cast(T, _decode(kind, data, place))


def _decode(kind: Any, data: object, place: str) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        return _decode_fields(kind, data, place)
    if origin is tuple and isinstance(data, list | tuple):
        return tuple(_decode(parts[0], item, f"{place}[{index}]") for index, item in enumerate(data))
    if origin is dict and isinstance(data, dict):
        return {str(key): _decode(parts[1], item, f"{place}.{key}") for key, item in data.items()}
    if origin in (types.UnionType, typing.Union):
        return data if type(data) in parts else _decode(parts[0], data, place)
    if (origin is Literal and data in parts) or type(data) is kind:
        return data
    if kind is str and type(data) in (int, float):  # a number is an expression too
        return str(data)
    wanted = f"one of {', '.join(parts)}" if origin is Literal else (origin or kind).__name__
    raise ManifestError(f"{place}: expected {wanted.replace('tuple', 'a list')}, found {type(data).__name__}")


def _decode_fields(kind: Any, data: dict[Any, Any], place: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(kind)}
    if unknown := [key for key in data if key not in fields]:
        raise ManifestError(f"{place}: unknown field {unknown[0]!r}; there are {', '.join(fields)}")
    for name, field in fields.items():
        if name not in data and field.default is field.default_factory is dataclasses.MISSING:
            raise ManifestError(f"{place}: {name} is missing")
    hints = _field_types(kind)
    return kind(**{name: _decode(hints[name], item, f"{place}.{name}") for name, item in data.items()})
