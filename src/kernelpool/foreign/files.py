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
        yield from (
            Path(folder, name) for name in sorted(names) if name.endswith((*_MANIFESTS, *_SOURCES, ".csv"))
        )


def load(path: Path, is_named: bool = False) -> list[Kernel]:
    """No kernels for a file that is no description, unless it is YAML or JSON that `is_named` as one."""
    if not path.exists():
        raise ManifestError(f"{path}: there is no such file or folder")
    if path.suffix == ".csv":
        return aiter_index.load(path)
    if not path.name.endswith((*_MANIFESTS, *_SOURCES)):
        return []
    content = containers.read_text(path)
    if path.suffix in _MANIFESTS:
        if not (is_named or (document.MARKER in content and _MARKED.search(content))):
            return []
        text = yamltext.parse(content, str(path))
    elif f"{document.MARKER}:" in content and (block := _BLOCK.search(content)):
        inner = re.sub(rf"(?m)^{block[1]} ?", "", block[0])
        text = yamltext.parse(inner, str(path), content.count("\n", 0, block.start()) + 1)
    else:
        return hipblaslt.load(path, content) if LANGUAGES[path.suffix] == "assembly" else []
    return expand(document.decode(text), text, path)
