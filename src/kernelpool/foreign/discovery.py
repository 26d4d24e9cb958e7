"""The foreign kernels that every process finds by itself. One that is broken never stops the others."""

import importlib.metadata
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from kernelpool.errors import KernelpoolError
from kernelpool.foreign import aiter_package
from kernelpool.foreign.document import Faults
from kernelpool.manifest import CallableKernel, Kernel, Manifest
from kernelpool.runtime import catalogue

ENTRY_POINTS = "kernelpool.kernels"


@dataclass
class Findings:
    kernels: dict[str, Kernel] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)  # by kernel, where it is described
    faults: list[str] = field(default_factory=list)
    _read: dict[Path, bool] = field(default_factory=dict)  # whether each file describes anything

    def search(self, path: Path) -> bool:
        """Whether anything there describes a kernel, soundly or not."""
        from kernelpool.foreign import files  # only now, since reading a manifest needs torch

        candidates = {Path(os.path.realpath(file)): file for file in files.candidates(path)}
        for real, file in candidates.items():
            if real not in self._read:
                kernels: Sequence[Kernel] = ()
                faults = []
                try:
                    kernels = files.load(real, is_named=file == path)
                except Faults as error:
                    kernels, faults = error.sound, error.faults
                except (KernelpoolError, OSError) as error:
                    faults = [str(error) if str(real) in str(error) else f"{real}: {error}"]
                self._read[real] = bool(kernels or faults)
                self.faults += faults
                self.add(kernels, str(real))
        return any(self._read[real] for real in candidates)

    def add(self, kernels: Iterable[Kernel], place: str) -> None:
        for kernel in kernels:
            if clash := catalogue.clash(kernel):
                self.faults.append(f"{place}: {clash}")
            elif kernel.name in self.kernels:
                self.faults.append(f"{place}: the name {kernel.name} is taken by {self.places[kernel.name]}")
            else:
                self.kernels[kernel.name], self.places[kernel.name] = kernel, place


def discover() -> Findings:
    found = Findings()
    for folder in filter(None, os.environ.get(catalogue.PATH_VARIABLE, "").split(os.pathsep)):
        found.search(Path(folder).expanduser())
    for link in sorted(catalogue.added_folder().glob("*")):
        found.search(link)
    for point in importlib.metadata.entry_points(group=ENTRY_POINTS):
        place = f"the entry point {point.name} = {point.value}"
        try:
            for item in _offered(point.load()):
                if isinstance(item, Path):
                    found.search(item)
                else:
                    found.add([item], place)
        except Exception as error:  # a package's own code, which may raise anything
            found.faults.append(f"{place}: {type(error).__name__}: {error}")
    found.add(aiter_package.kernels(), "the installed aiter package")
    return found


def _offered(value: object) -> Iterator[Path | Kernel]:
    if isinstance(value, ModuleType):
        yield from map(Path, getattr(value, "__path__", None) or [str(value.__file__)])
    elif isinstance(value, str | os.PathLike):
        yield Path(value)
    elif isinstance(value, Manifest | CallableKernel):
        yield value
    elif callable(value):
        yield from _offered(value() or ())  # it may call `register` itself
    elif isinstance(value, Iterable):
        for item in value:
            yield from _offered(item)
    else:
        raise TypeError(f"expected a package, a path, or a function that returns paths, not {value!r}")
