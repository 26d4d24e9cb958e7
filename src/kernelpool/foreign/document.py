"""The manifest as an author writes it. docs/kernels.md describes each field."""

import dataclasses
import typing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from kernelpool.errors import ManifestError
from kernelpool.files import refuse_newer
from kernelpool.foreign.yamltext import Key, Text
from kernelpool.manifest import Arg, Kernel, Workspace, codec
from kernelpool.manifest.model import Constant, Expression

FORMAT = 1
MARKER = "kernelpool"
TODO = "TODO"


class Faults(ManifestError):
    """Everything that is wrong with one file, a line for each, and any kernels in it that are sound."""

    def __init__(self, faults: list[str], sound: Sequence[Kernel] = ()) -> None:
        super().__init__(faults)
        self.faults, self.sound = list(dict.fromkeys(faults)), sound

    def __str__(self) -> str:
        return "\n".join(self.faults)


@dataclass(frozen=True, kw_only=True)
class LaunchDocument:
    source: str = ""
    language: Literal["", "triton", "cuda", "hip", "ptx", "assembly", "binary", "python"] = ""
    entry: str = ""
    constants: dict[str, Constant] = field(default_factory=dict)
    options: dict[str, Constant] = field(default_factory=dict)
    args: tuple[Arg, ...] = ()
    grid: tuple[Expression, ...] = ()
    block: tuple[Expression, ...] = ()
    shared: Expression = "0"
    cluster: tuple[int, ...] = ()
    dependent: bool = False


@dataclass(frozen=True, kw_only=True)
class Document(LaunchDocument):
    kernelpool: int
    op: str
    name: str = ""
    origin: str = ""
    repository: str = ""
    version: str = ""
    targets: tuple[str, ...] = ()
    dtypes: dict[str, tuple[str, ...] | str] = field(default_factory=dict)
    layouts: dict[str, str] = field(default_factory=dict)
    features: tuple[str, ...] = ()
    requires: tuple[Expression, ...] = ()
    parameters: dict[str, tuple[str | int, ...]] = field(default_factory=dict)
    atomics: Literal["unreached"] | bool = False
    workspace: tuple[Workspace, ...] = ()
    launches: tuple[LaunchDocument, ...] = ()

    def each_launch(self) -> list[tuple[Key, LaunchDocument]]:
        """With the key that each has in the file."""
        return [(("launches", index), launch) for index, launch in enumerate(self.launches)] or [((), self)]


def decode(text: Text) -> Document:
    data = text.data
    version = data.get(MARKER) if isinstance(data, dict) else None
    refuse_newer(text.place(MARKER), version, FORMAT, ManifestError)
    if version != FORMAT:
        raise ManifestError(f"{text.place(MARKER)}: a manifest starts with `{MARKER}: {FORMAT}`")
    faults = [f"{text.place(*key)}: {key[-1]} is given twice" for key in text.repeated]
    faults += [
        f"{text.place(*key)}: {spelled(key)} is still to be filled in" for key in _unfinished(data, ())
    ]
    if faults := faults + list(_faults(Document, data, text, ())):
        raise Faults(faults)
    return codec.decode(Document, data, text.name)


def spelled(key: Key) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in key).lstrip(".")


def _unfinished(data: object, key: Key) -> Iterator[Key]:
    if data == TODO:
        yield key
    steps = data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ()
    for step, item in steps:
        yield from _unfinished(item, (*key, step))


def _faults(kind: Any, data: Any, text: Text, key: Key) -> Iterator[str]:
    """`codec.decode` stops at the first fault, so it is asked about each field apart."""
    if dataclasses.is_dataclass(kind) and isinstance(data, dict):
        hints = codec.field_types(kind)
        for name, item in data.items():
            if name in hints:
                yield from _faults(hints[name], item, text, (*key, name))
            else:
                yield f"{text.place(*key, str(name))}: unknown field {name!r}; there are {', '.join(hints)}"
        for name in codec.required_fields(kind):
            if name not in data:
                yield f"{text.place(*key)}: {spelled((*key, name))} is missing"
    elif typing.get_origin(kind) is tuple and isinstance(data, list):
        for index, item in enumerate(data):
            yield from _faults(typing.get_args(kind)[0], item, text, (*key, index))
    else:
        try:
            codec.decode(kind, data, f"{text.place(*key)}: {spelled(key)}")
        except ManifestError as error:
            yield str(error)
