"""The JSON Schema of a manifest, derived from the classes that read one."""

import dataclasses
import types
import typing
from typing import Any, Literal

from kernelpool.foreign.document import FORMAT, MARKER, Document
from kernelpool.manifest.codec import field_types, required_fields
from kernelpool.problem import problem_types

# A number may stand wherever text does, since it is an expression too.
_SCALARS = {str: ["string", "number"], int: "integer", float: "number", bool: "boolean", type(None): "null"}


def json_schema() -> dict[str, Any]:
    definitions: dict[str, Any] = {}
    schema = _fields(Document, definitions)
    schema["properties"] |= {MARKER: {"const": FORMAT}, "op": {"enum": sorted(problem_types())}}
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "kernelpool manifest"}
    return {**head, **schema, "$defs": definitions}


def _fields(kind: Any, definitions: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "additionalProperties": False,
        "required": required_fields(kind),
        "properties": {name: _schema(hint, definitions) for name, hint in field_types(kind).items()},
    }


def _schema(kind: Any, definitions: dict[str, Any]) -> dict[str, Any]:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        definitions[kind.__name__] = _fields(kind, definitions)
        return {"$ref": f"#/$defs/{kind.__name__}"}
    if origin is tuple:
        return {"type": "array", "items": _schema(parts[0], definitions)}
    if origin is dict:
        return {"type": "object", "additionalProperties": _schema(parts[1], definitions)}
    if origin in (types.UnionType, typing.Union):
        return {"anyOf": [_schema(part, definitions) for part in parts]}
    return {"enum": list(parts)} if origin is Literal else {"type": _SCALARS[kind]}
