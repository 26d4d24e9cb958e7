"""Clang offload bundles, as `hipcc --genco` writes them: one code object for each target."""

import hashlib
import struct
import zlib
from collections.abc import Iterator

from kernelpool.isa import elf
from kernelpool.isa.errors import BinaryError

MAGIC, COMPRESSED_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"
MOST_BYTES = 1 << 30
_ENTRY = struct.Struct("<QQQ")
# By version: what follows the magic, version and method. The last two are the plain size and its hash.
_COMPRESSED_HEADERS = {1: struct.Struct("<I8s"), 2: struct.Struct("<II8s"), 3: struct.Struct("<QQ8s")}
_AMD = "-amd-amdhsa-"


def is_bundle(data: bytes) -> bool:
    return data.startswith((MAGIC, COMPRESSED_MAGIC))


def code_objects(data: bytes) -> dict[str, bytes]:
    """The AMD entries, by target."""
    return {
        _target(name): image
        for name, image in _entries(_inflate(data))
        if _AMD in name and "spirv" not in name and image
    }


def replace(data: bytes, target: str, image: bytes) -> bytes:
    """The bundle with another code object for one target. A compressed one that changes comes back plain."""
    if code_objects(data)[target] == image:
        return data
    entries = [(name, image if _target(name) == target else old) for name, old in _entries(_inflate(data))]
    table_size = len(MAGIC) + 8 + sum(_ENTRY.size + len(name.encode()) for name, _ in entries)
    table, body = MAGIC + struct.pack("<Q", len(entries)), bytearray()
    for name, content in entries:
        body += bytes(-(table_size + len(body)) % elf.PAGE)
        table += _ENTRY.pack(table_size + len(body), len(content), len(name.encode())) + name.encode()
        body += content
    return table + body


def _target(name: str) -> str:
    return name.rpartition(_AMD)[2].removeprefix("unknown").lstrip("-")


def _entries(data: bytes) -> Iterator[tuple[str, bytes]]:
    if not data.startswith(MAGIC):
        raise BinaryError("corrupt: it does not decompress to an offload bundle")
    count = int.from_bytes(elf.cut(data, len(MAGIC), 8, "the bundle's header"), "little")
    position, total = len(MAGIC) + 8, 0
    for _ in range(count):
        offset, size, name_size = _ENTRY.unpack(elf.cut(data, position, _ENTRY.size, "the bundle's table"))
        raw_name = elf.cut(data, position + _ENTRY.size, name_size, "a name in the bundle")
        name = raw_name.decode(errors="replace")
        position += _ENTRY.size + name_size
        image = elf.cut(data, offset, size, f"the entry {name[:80]!r}")
        if (total := total + size) > len(data):
            raise BinaryError("corrupt: the bundle's entries overlap")
        yield name, image


def _inflate(data: bytes) -> bytes:
    if not data.startswith(COMPRESSED_MAGIC):
        return data
    from compression import zstd  # a build of Python may lack it

    version, method = struct.unpack("<HH", elf.cut(data, 4, 4, "the bundle's header"))
    if version not in _COMPRESSED_HEADERS or method > 1:
        raise BinaryError(f"a compressed bundle of version {version} and method {method} is not supported")
    header = _COMPRESSED_HEADERS[version]
    *_, size, digest = header.unpack(elf.cut(data, 8, header.size, "the bundle's header"))
    if not 0 < size <= MOST_BYTES:
        raise BinaryError(f"the bundle holds {size} bytes, and the limit is {MOST_BYTES}")
    packed = data[8 + header.size :]
    try:
        plain = (zstd.ZstdDecompressor() if method else zlib.decompressobj()).decompress(packed, size)
    except (zlib.error, zstd.ZstdError) as error:
        raise BinaryError(f"corrupt: the bundle does not decompress ({error})") from None
    if hashlib.md5(plain, usedforsecurity=False).digest()[:8] != digest:
        raise BinaryError("truncated or corrupt: the bundle does not match its checksum")
    return plain
