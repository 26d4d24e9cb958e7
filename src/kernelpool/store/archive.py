"""The pack format, and its reader.

A pack is a zip file. `index.json` names a table for each architecture and op, and every other member is named
by the SHA-256 of its content: tables and manifests as JSON, and binaries. Nothing is ever extracted, and each
member is read and checked only when it is needed.
"""

import functools
import hashlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelpool.errors import KernelpoolError, ManifestError
from kernelpool.files import refuse_newer
from kernelpool.manifest import Manifest, Prebuilt
from kernelpool.manifest.codec import changed_fields, decode
from kernelpool.problem import Problem

FORMAT = 1
INDEX = "index.json"
MOST_MEMBER_BYTES = 64 << 20
KEY_PRIME, _KEY_MASK = 0x9E3779B97F4A7C15, (1 << 64) - 1
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, OverflowError)


class PackError(KernelpoolError):
    """A pack cannot be used."""


@dataclass(frozen=True)
class Index:
    format: int
    kernelpool: str  # the version that built it
    tables: dict[str, dict[str, str]]  # by architecture and op


@dataclass(frozen=True)
class Listing:
    """What is needed to choose a kernel, and the members that hold the rest of it."""

    digest: str
    origin: str
    requires: tuple[str, ...]
    manifest: str
    images: tuple[str, ...]
    recipe: str = ""  # a hash of all that decided the binaries, the compiler's version included


@dataclass(frozen=True)
class Row:
    """The kernels for one listed or tuned problem, the preferred first. A callable has no listing."""

    sku: str
    cus: int
    size: int  # the elastic one
    sizes: str
    kernels: tuple[str, ...]
    is_winner: bool


@dataclass(frozen=True)
class Rule:
    """A general kernel. Rules are tried in order."""

    kernel: str
    most: int  # the largest elastic size that it is meant for, or 0 for any
    example: str  # the sizes of a problem that it accepts


def code_of(value: int | str) -> int:
    """Words as numbers, which is how C sees them."""
    return zlib.crc32(value.encode()) if isinstance(value, str) else int(value)


def key_of(problem: Problem, *, is_private: bool = False) -> str:
    """What rows are filed under: a hash of the fields that are not at their default, cheap to work out in C.

    The elastic size is left out, so that nearby problems lie together. A private row, which has no sizes, has
    it in the key instead.
    """
    key = 0
    for name, value in changed_fields(problem).items():
        if is_private or name != problem.elastic:
            for part in (name, value):
                key = (key ^ key >> 29 ^ code_of(part)) * KEY_PRIME & _KEY_MASK
    return f"{key:016x}"


class Archive:
    def __init__(self, path: Path) -> None:
        self.path, file = path, _PositionalFile(os.fspath(path))
        try:
            self._zip = zipfile.ZipFile(file)
        except _UNREADABLE as error:
            raise PackError(f"{path} is not a pack, or is cut short ({error})") from None
        index = self.document(INDEX)
        refuse_newer(path, index.get("format"), FORMAT, PackError)
        self.index = self.decoded(Index, index, INDEX)
        self._tables: dict[tuple[str, str], Table] = {}

    @property
    def members(self) -> list[str]:
        return self._zip.namelist()

    def table(self, arch: str, op: str) -> "Table | None":
        if (arch, op) not in self._tables and (member := self.index.tables.get(arch, {}).get(op)):
            self._tables[arch, op] = Table(self, arch, op, member)
        return self._tables.get((arch, op))

    def tables(self) -> Iterator["Table"]:
        found = (self.table(arch, op) for arch, ops in self.index.tables.items() for op in ops)
        return filter(None, found)

    def read(self, member: str) -> bytes:
        try:
            info = self._zip.getinfo(member)
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("its compression is not deflate")  # the others unpack without a bound
            with self._zip.open(info) as file:
                content = file.read(MOST_MEMBER_BYTES + 1)
        except KeyError:
            raise self.damaged(member, "it is missing") from None
        except _UNREADABLE as error:
            raise self.damaged(member, error) from None
        if len(content) > MOST_MEMBER_BYTES:
            raise self.damaged(member, f"it is larger than the limit of {MOST_MEMBER_BYTES} bytes")
        if member != INDEX and hashlib.sha256(content).hexdigest() != member:
            raise self.damaged(member, "its checksum is wrong")
        return content

    def document(self, member: str) -> dict[str, Any]:
        try:
            document = json.loads(self.read(member))
        except (ValueError, RecursionError) as error:
            raise self.damaged(member, error) from None
        if not isinstance(document, dict):
            raise self.damaged(member, "it is not a JSON object")
        return document

    def decoded[T](self, kind: type[T], data: object, member: str) -> T:
        try:
            return decode(kind, data, kind.__name__.lower())
        except ManifestError as error:
            raise self.damaged(member, error) from None

    def damaged(self, member: str, cause: object) -> PackError:
        return PackError(f"{self.path} is damaged, in member {member[:16]!r}: {cause}")


class Table:
    """One op's kernels for one architecture."""

    def __init__(self, archive: Archive, arch: str, op: str, member: str) -> None:
        self.archive, self.arch, self.op, self.member = archive, arch, op, member
        document = archive.document(member)
        listings, rows = document.get("kernels"), document.get("rows")
        if not isinstance(listings, dict) or not isinstance(rows, dict):
            raise archive.damaged(member, "it is not a table")
        self._listings, self._rows, self._rules = listings, rows, document.get("rules")
        self.names: list[str] = list(self._listings)
        self.keys: list[str] = list(self._rows)
        self.listing, self.kernel = functools.cache(self._listing), functools.cache(self._kernel)

    @functools.cached_property
    def rules(self) -> tuple[Rule, ...]:
        return self.archive.decoded(tuple[Rule, ...], self._rules, self.member)

    def rows(self, key: str) -> tuple[Row, ...]:
        return self.archive.decoded(tuple[Row, ...], self._rows.get(key, []), self.member)

    def every_row(self) -> list[Row]:
        return [row for key in self.keys for row in self.rows(key)]

    def __contains__(self, name: str) -> bool:
        return name in self._listings

    def _listing(self, name: str) -> Listing:
        return self.archive.decoded(Listing, self._listings[name], self.member)

    def _kernel(self, name: str) -> Prebuilt:
        listing, archive = self.listing(name), self.archive
        manifest = archive.decoded(Manifest, archive.document(listing.manifest), listing.manifest)
        if len(manifest.launches) != len(listing.images):
            raise archive.damaged(listing.manifest, "its launches and binaries differ in number")
        listed: dict[str, Any] = {
            "name": name,
            "op": self.op,
            "origin": listing.origin,
            "requires": listing.requires,
        }
        images = tuple(map(archive.read, listing.images))
        return Prebuilt(**vars(manifest) | listed, digest=listing.digest, images=images)


class _PositionalFile(io.FileIO):
    """It keeps its own position, which forked processes would otherwise share."""

    _position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, os.fstat(self.fileno()).st_size)[whence]
        if position < 0:
            raise OSError("a position before the start of the file")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        left = max(os.fstat(self.fileno()).st_size - self._position, 0)
        wanted = left if size is None or size < 0 else min(size, left)
        content = os.pread(self.fileno(), wanted, self._position)
        self._position += len(content)
        return content
