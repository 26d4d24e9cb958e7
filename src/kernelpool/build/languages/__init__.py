"""One module for each language that a kernel's source may be in, named as manifests name it."""

import functools
import importlib
import pkgutil
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

from kernelpool.errors import ManifestError
from kernelpool.manifest import Launch, Source, Workspace
from kernelpool.manifest.guarantees import Guarantees


@dataclass(frozen=True)
class Binary:
    image: bytes  # a cubin or an AMD code object
    atomics: bool  # an instruction scan found floating-point atomics
    notes: dict[str, Any] = field(default_factory=dict)  # plain data from `compile_launch` for `lower`


class Language(Protocol):
    def fingerprint(self, source: Source) -> str:
        """Text that changes when the source or anything it calls does, on any machine alike."""

    def recipe(self, launch: Launch, known: Guarantees) -> object:
        """Plain data on whatever else decides the binary, such as the compiler's version."""

    def compile_launch(self, launch: Launch, known: Guarantees, arch: str) -> Binary: ...

    def lower(self, launch: Launch, known: Guarantees, binary: Binary) -> tuple[Launch, list[Workspace]]:
        """The launch with its block and every argument that the binary takes, and any scratch it adds."""


@functools.cache
def language(name: str) -> Language:
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    if name not in names:
        raise ManifestError(f"there is no source language {name!r}; there are {', '.join(names)}")
    return cast(Language, importlib.import_module(f"{__name__}.{name}"))
