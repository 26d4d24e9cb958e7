"""Kernels from anywhere. A kernel is code: entering one needs the trust that running any code does."""

import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kernelpool.errors import ManifestError
from kernelpool.manifest import Kernel
from kernelpool.runtime import catalogue

__all__ = ["register"]


def register(
    kernel: str | os.PathLike[str] | Mapping[str, Any] | Callable[..., Any], /, **fields: Any
) -> list[str]:
    """Enter kernels in this process's pool, and return their names.

    `kernel` is a file that describes kernels or a folder of them; a manifest as a mapping; or a Python,
    Triton or Gluon function, with the manifest's fields as keywords: `register(my_linear, op="gemm")`.
    In a folder, what is broken costs a warning and the rest is entered.
    """
    from kernelpool.runtime.settings import forget_plans

    if isinstance(kernel, str | os.PathLike):
        if fields:
            raise TypeError("a file describes itself, so it takes no keywords")
        kernels = _from_path(Path(kernel))
    elif isinstance(kernel, Mapping):
        kernels = _from_fields({**kernel, **fields}, None)
    elif callable(kernel):
        kernels = _from_function(kernel, fields)
    else:
        raise TypeError(f"kernel must be a path, a mapping or a function, not {type(kernel).__name__}")
    for each in kernels:
        catalogue.enter(each)
    forget_plans()
    return [each.name for each in kernels]


def _from_path(path: Path) -> list[Kernel]:
    from kernelpool.foreign.discovery import Findings

    found = Findings()
    found.search(path)
    if not found.kernels:
        raise ManifestError(
            "\n".join(found.faults)
            or f"{path} describes no kernel; `kernelpool kernel add` drafts a manifest"
        )
    catalogue.warn_of(found.faults)
    return list(found.kernels.values())


def _from_function(function: Any, fields: dict[str, Any]) -> list[Kernel]:
    if not type(function).__module__.startswith("triton."):
        name = getattr(function, "__name__", "")
        if "name" not in fields and not name.isidentifier():
            raise TypeError("this function has no name of its own, so give it one by name=")
        return _from_fields({"name": name, **fields}, function)
    while not inspect.isfunction(function):  # under `jit`, and perhaps `autotune`
        function = function.fn
    if "." in function.__qualname__:
        raise ManifestError(
            f"{function.__qualname__} must be at the top level of its file, where workers can find it"
        )
    # Compiling runs the file again, so a script needs a `__main__` guard around its own work.
    own = {"name": function.__name__, "source": inspect.getfile(function), "entry": function.__name__}
    return _from_fields({**own, "language": "triton", **fields}, None)


def _from_fields(fields: dict[str, Any], function: Callable[..., Any] | None) -> list[Kernel]:
    from kernelpool.foreign import document
    from kernelpool.foreign.expand import expand
    from kernelpool.foreign.yamltext import Text

    fields = {document.MARKER: document.FORMAT, **fields}
    text = Text(fields, "register", {}, [])
    stem = Path(str(fields.get("source", "kernel"))).stem
    return expand(document.decode(text), text, Path.cwd() / stem, function)
