"""Which files describe kernels, and the kernels that each describes."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from kernelpool.errors import ManifestError
from kernelpool.foreign import aiter_index, document, hipblaslt, yamltext
from kernelpool.foreign.expand import expand
from kernelpool.foreign.sources import LANGUAGES
from kernelpool.isa import containers
from kernelpool.manifest import Kernel

_MANIFESTS = (".yaml", ".yml", ".json")
_INDEX = ".csv"
_SOURCES = tuple(suffix for suffix, language in LANGUAGES.items() if language != "binary")
_MARKED = re.compile(rf"""(?:^|[{{,])[ \t]*["']?{document.MARKER}["']?[ \t]*:[ \t]*["']?\d""", re.MULTILINE)
_BLOCK = re.compile(rf"""^(//|#|;) ?{document.MARKER}: *["']?\d.*\n?(?:\1.*\n?)*""", re.MULTILINE)


def candidates(path: Path) -> Iterator[Path]:
    """The file itself, or each file at any depth of a folder that may describe kernels."""
    if not path.is_dir():
        yield path
        return
    seen = {path.resolve()}
    for folder, folders, names in os.walk(path, followlinks=True):
        fresh = {Path(folder, name).resolve(): name for name in sorted(folders) if not name.startswith(".")}
        folders[:] = [name for real, name in fresh.items() if real not in seen]
        seen |= fresh.keys()
        files = (Path(folder, name) for name in sorted(names))
        yield from (file for file in files if is_description(file) or file.suffix in _SOURCES)


def is_description(path: Path) -> bool:
    """Whether its name is that of a file that describes kernels which lie elsewhere."""
    return path.suffix.lower() in (*_MANIFESTS, _INDEX)


def load(path: Path, is_named: bool = False) -> list[Kernel]:
    """No kernels for a file that is no description, unless it is YAML or JSON that `is_named` as one."""
    if not path.exists():
        raise ManifestError(f"{path}: there is no such file or folder")
    if path.suffix.lower() == _INDEX:
        return aiter_index.load(path)
    if not (is_description(path) or path.suffix in _SOURCES):
        return []
    content = containers.read_text(path)
    if is_description(path):
        if not (is_named or (document.MARKER in content and _MARKED.search(content))):
            return []
        text = yamltext.parse(content, str(path))
    elif f"{document.MARKER}:" in content and (block := _BLOCK.search(content)):
        inner = re.sub(rf"(?m)^{block[1]} ?", "", block[0])
        text = yamltext.parse(inner, str(path), content.count("\n", 0, block.start()) + 1)
    else:
        return hipblaslt.load(path, content) if LANGUAGES[path.suffix] == "assembly" else []
    return expand(document.decode(text), text, path)
