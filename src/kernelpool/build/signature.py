"""The parameters that a binary itself declares for a kernel."""

import functools
import io
import struct
from collections.abc import Iterator

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from kernelpool.errors import ManifestError
from kernelpool.isa import codeobject
from kernelpool.manifest.arguments import Parameter

_EM_CUDA = b"\xbe\x00"
_SIZED_RECORD = 4  # EIFMT_SVAL; every other format has its value in the 4-byte header
_KPARAM_INFO, _KPARAM_INFO_V2 = 0x17, 0x45


def is_cubin(image: bytes) -> bool:
    return image[:4] == b"\x7fELF" and image[18:20] == _EM_CUDA


@functools.lru_cache(maxsize=256)
def parameters_of(image: bytes, entry: str) -> list[Parameter]:
    if is_cubin(image):
        return sorted(_cubin_parameters(image, entry), key=lambda parameter: parameter.offset)
    kernels = codeobject.parse(image).kernels
    if entry not in kernels:
        raise ManifestError(f"the binary has no kernel {entry}; it has {', '.join(kernels)}")
    own = (arg for arg in kernels[entry].args if not arg.kind.startswith("hidden_"))
    return [Parameter(arg.offset, arg.size, arg.name or "") for arg in own]


def cubin_attributes(image: bytes, entry: str) -> Iterator[tuple[int, bytes]]:
    """The records of a kernel's `.nv.info` section, as `cuobjdump -elf` lists them."""
    try:
        section = ELFFile(io.BytesIO(image)).get_section_by_name(f".nv.info.{entry}")
        if section is None:
            raise ManifestError(f"the binary has no kernel {entry}")
        records = io.BytesIO(section.data())
        while header := records.read(4):
            form, attribute, size = struct.unpack("<BBH", header)
            yield attribute, records.read(size) if form == _SIZED_RECORD else header[2:]
    except (ELFError, struct.error) as error:
        raise ManifestError(f"the cubin is corrupt: {error}") from None


def _cubin_parameters(image: bytes, entry: str) -> Iterator[Parameter]:
    for attribute, value in cubin_attributes(image, entry):
        if attribute in (_KPARAM_INFO, _KPARAM_INFO_V2) and len(value) == 12:
            _, _, offset, packed = struct.unpack("<IHHI", value)
            yield Parameter(offset, packed >> 18 if attribute == _KPARAM_INFO else packed & 0xFFFF)
