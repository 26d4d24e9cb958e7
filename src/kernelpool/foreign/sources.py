"""Kernel files: their language, what they can run on, and the Python functions in them."""

import ast
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kernelpool.build import python_source
from kernelpool.errors import ManifestError
from kernelpool.isa import containers, cubin
from kernelpool.isa.errors import naming
from kernelpool.isa.source import declared_target
from kernelpool.manifest import Source

LANGUAGES = {
    ".py": "triton",
    ".cu": "cuda",
    ".hip": "hip",
    ".ptx": "ptx",
    **dict.fromkeys((".s", ".S", ".asm", ".amdgcn"), "assembly"),
    **dict.fromkeys((".co", ".hsaco", ".hipfb", ".cubin", ".fatbin"), "binary"),
}
_TRITON_OPTIONS = ("num_warps", "num_stages", "maxnreg", "waves_per_eu", "matrix_instr_nonkdim", "kpack")
_VENDORS = {
    "cuda": ["nvidia"],
    "ptx": ["nvidia"],
    "hip": ["amd"],
    "assembly": ["amd"],
    "triton": ["amd", "nvidia"],
}


def resolve(given: Source, manifest: Path, parameters: Mapping[str, str | int], has_grid: bool) -> Source:
    """The source with its file, language and entry settled, and the parameters that it takes."""
    if not given.path.isprintable():
        raise ManifestError("is not a file's name")
    path = (manifest.parent / given.path).resolve() if given.path else manifest.resolve()
    language = given.language or LANGUAGES.get(path.suffix)
    if not given.path and not language:
        raise ManifestError("is missing")
    if not os.access(path, os.R_OK) or not path.is_file():
        raise ManifestError(f"there is no file {path}")
    if not language:
        raise ManifestError(f"the language of {path.name} cannot be told from its name; give `language`")
    if language == "triton" and not (given.language or has_grid):
        language = "python"
    source = dataclasses.replace(given, language=language, path=str(path))
    if language in ("cuda", "hip", "assembly"):
        return dataclasses.replace(source, constants={**given.constants, **parameters})
    if language in ("ptx", "binary"):
        if given.constants:
            raise ManifestError(f"{language} takes no constants")
        return source
    function = python_function(path, given.entry)
    names = [argument.arg for argument in function.args.args]
    return dataclasses.replace(
        source,
        entry=function.name,
        constants=given.constants | {name: value for name, value in parameters.items() if name in names},
        options=given.options | {name: parameters[name] for name in _TRITON_OPTIONS if name in parameters},
    )


def python_function(path: Path, entry: str) -> ast.FunctionDef:
    """Read, not run. With no `entry`, the last one in the file, since helpers come first."""
    try:
        statements = ast.parse(containers.read_file(path)).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ManifestError(f"{path}: {error}") from None
    functions = [node for node in statements if isinstance(node, ast.FunctionDef)]
    if not (found := [function for function in functions if entry in ("", function.name)]):
        raise ManifestError(f"{path} defines no function {entry}".rstrip())
    return found[-1]


def targets_of(source: Source) -> list[str]:
    """The architectures or vendors that the file can serve."""
    if source.language not in ("binary", "assembly"):
        return _VENDORS[source.language]
    path = Path(source.path)
    return _targets_in(path, source.language, path.stat().st_mtime_ns)


@functools.lru_cache(maxsize=1 << 12)
def _targets_in(path: Path, language: str, modified: int) -> list[str]:
    if language == "assembly":
        return [(declared_target(containers.read_text(path)) or "amd").partition(":")[0]]
    if (data := containers.read_file(path)).startswith(cubin.FATBIN_MAGIC):
        return ["nvidia"]
    with naming(path):
        return list(dict.fromkeys(target.partition(":")[0] for target in containers.images(data)))


class FileFunction:
    """A function in a file, which is run only when the function is first called."""

    def __init__(self, source: Source) -> None:
        self.path, self.name = Path(source.path), source.entry

    @property
    def fingerprint(self) -> str:
        return python_source.fingerprint(self.path, self.name)

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(python_source.run(self.path), self.name)
        return function

    def __call__(self, *arguments: Any, **parameters: Any) -> Any:
        return self._function(*arguments, **parameters)

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "name": self.name}
