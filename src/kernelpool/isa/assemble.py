"""AMD assembly text to a code object that a driver can load."""

from kernelpool.isa import codeobject, source
from kernelpool.isa.codeobject import CodeObject
from kernelpool.isa.descriptor import ENTRY_ALIGNMENT
from kernelpool.isa.errors import AssemblyError, naming
from kernelpool.isa.link import link
from kernelpool.isa.patch import patch
from kernelpool.isa.targets import arch_of


def assemble(text: str, target: str | None = None, name: str = "source") -> bytes:
    """A fresh code object. `target`, such as "gfx942", is needed where the text has no `.amdgcn_target`."""
    parsed = source.read(text, name, target)
    if target and parsed.dialect.arch != arch_of(target):
        raise AssemblyError(f"{name}: it is written for {parsed.dialect.arch}, not {target}")
    return _loadable(link(parsed, parsed.assemble()), name)


def assemble_into(text: str, original: CodeObject, name: str = "source") -> bytes:
    """A copy of `original` with the text's code, data and metadata in place of its own."""
    parsed = source.read(text, name, original.target_id)
    if parsed.dialect.arch != original.arch:
        raise AssemblyError(
            f"{name}: it is written for {parsed.dialect.arch}, and the original for {original.arch}"
        )
    with naming(f"the original of {name}"):
        return _loadable(patch(parsed, parsed.assemble(), original), name)


def _loadable(image: bytes, name: str) -> bytes:
    for kernel in codeobject.parse(image, name).kernels.values():
        if kernel.entry % ENTRY_ALIGNMENT:
            cause = f"kernel {kernel.name} must start on {ENTRY_ALIGNMENT} bytes"
            raise AssemblyError(f"{name}: {cause}; put .p2align 8 before it")
    return image
