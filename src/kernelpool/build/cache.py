"""The binary cache: a file for each key, shared by any number of processes, and perhaps read-only."""

import contextlib
import dataclasses
import zlib
from pathlib import Path

import msgpack

from kernelpool.build.languages import Binary
from kernelpool.files import set_aside, write_atomically
from kernelpool.home import home

_in_memory: dict[str, Binary] = {}


def lookup(key: str) -> Binary | None:
    if key not in _in_memory:
        try:
            # zlib's checksum is what notices a damaged file.
            _in_memory[key] = Binary(*msgpack.unpackb(zlib.decompress(_path(key).read_bytes())))
        except OSError:
            return None
        except (zlib.error, ValueError, TypeError) as error:
            set_aside(_path(key), error)
            return None
    return _in_memory[key]


def keep(key: str, binary: Binary) -> None:
    _in_memory[key] = binary
    with contextlib.suppress(OSError):  # a read-only cache only costs the next process a compile
        _path(key).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(_path(key), zlib.compress(msgpack.packb(dataclasses.astuple(binary))))


def _path(key: str) -> Path:
    return home() / "binaries-v1" / key
