"""A fingerprint of a Python function and all it calls, read from the files without running them.

It is blind to comments, docstrings, formatting, paths and the version of Python, so winners outlive them.
"""

import ast
import functools
import hashlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from kernelpool.errors import ManifestError

# Their versions are the toolchain's, which the binary's hash covers.
_LIBRARIES = {"triton", "torch", "numpy", *sys.stdlib_module_names}


def locate(path_or_module: str) -> Path:
    path = Path(path_or_module) if path_or_module.endswith(".py") else _module_file(path_or_module)
    if not (path and path.is_file()):
        raise ManifestError(f"there is no Python source {path_or_module}")
    return path


def run(path: Path) -> ModuleType:
    """The file as a module, under a name that changes with its content."""
    name = f"kernelpool_source_{hashlib.sha256(path.read_bytes()).hexdigest()}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def fingerprint(path: Path, name: str) -> str:
    found: dict[tuple[Path, str], str] = {}
    pending = [(path, name)]
    while pending:
        if (place := pending.pop()) not in found:
            found[place], uses = _definition(*place, place[0].stat().st_mtime_ns)
            pending += uses
    if not found[path, name] and len(found) == 1:
        raise ManifestError(f"{path} does not define {name}")
    return hashlib.sha256("".join(sorted(found.values())).encode()).hexdigest()


@functools.cache
def _definition(path: Path, dotted: str, modified: int) -> tuple[str, list[tuple[Path, str]]]:
    """The canonical text of a module-level name, and the names that it uses."""
    name, _, attribute = dotted.partition(".")
    text, uses = "", []
    for node in _bindings(path, modified).get(name, []):
        if isinstance(node, ast.Import | ast.ImportFrom):
            uses += _imported(path, node, name, attribute)
        else:
            text += _canonical(node)
            named = (part for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute))
            uses += [(path, _dotted(part)) for part in named]
    return ("", [(path, name)]) if text and attribute else (text, uses)


@functools.cache
def _bindings(path: Path, modified: int) -> dict[str, list[ast.stmt]]:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise ManifestError(f"{path}: {error}") from None
    bindings: dict[str, list[ast.stmt]] = {}
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [(alias.asname or alias.name).partition(".")[0] for alias in node.names]
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            names = [node.name]
        else:
            names = [name for part in ast.walk(node) if (name := _bound_by(part))]
        for name in names:
            bindings.setdefault(name, []).append(node)
    return bindings


def _bound_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return node.id
    return node.name if isinstance(node, ast.FunctionDef) else None


def _imported(path: Path, node: ast.Import | ast.ImportFrom, name: str, rest: str) -> list[tuple[Path, str]]:
    alias = next(alias for alias in node.names if (alias.asname or alias.name).partition(".")[0] == name)
    if isinstance(node, ast.Import):
        parts = (alias.name if alias.asname else name).split(".")
    else:
        parts = [*filter(None, (node.module or "").split(".")), alias.name]
    parts += filter(None, rest.split("."))
    if level := getattr(node, "level", 0):
        folder = path.parents[level - 1]
    elif parts[0] not in _LIBRARIES and (top := _module_file(parts[0])):
        folder = top.parents[top.name == "__init__.py"]
    else:
        return []
    for length in range(len(parts) - 1, 0, -1):
        module = folder.joinpath(*parts[:length])
        for file in (module.with_suffix(".py"), module / "__init__.py"):
            if file.is_file():
                return [(file, ".".join(parts[length:]))]
    return []


def _module_file(module: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _canonical(node: object) -> str:
    if isinstance(node, list):
        return "".join(map(_canonical, node))
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = (
        f"{name}={_canonical(value)}" for name, value in ast.iter_fields(node) if value not in (None, [])
    )
    return f"{type(node).__name__}({','.join(fields)})"
