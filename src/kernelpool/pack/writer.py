"""Compiles a selection and writes it as a pack. The same selection gives the same bytes."""

import dataclasses
import hashlib
import io
import json
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from kernelpool import __version__
from kernelpool.build import Built, digest
from kernelpool.build.built import recipe_of
from kernelpool.errors import KernelpoolError
from kernelpool.files import write_atomically
from kernelpool.manifest import Manifest
from kernelpool.manifest.codec import changed_fields
from kernelpool.pack.selection import Draft
from kernelpool.store.archive import FORMAT, INDEX, MOST_MEMBER_BYTES, Index, Listing, PackError, key_of
from kernelpool.tuner.compiler import Compiler

Builds = dict[tuple[str, str], Built]  # by architecture and kernel


def compile_all(
    drafts: Mapping[tuple[str, str], Draft],
    jobs: int | None = None,
    note: Callable[[str], None] = print,
    track: Callable[[list[Any]], Iterable[Any]] = iter,
) -> Builds:
    """A kernel that does not build is left out, unless it is essential."""
    builds, essential = {}, {(arch, name) for (arch, _), draft in drafts.items() for name in draft.essential}
    with Compiler(jobs) as compiler:
        pending = [
            ((arch, name), compiler.submit(manifest, arch))
            for (arch, _), draft in drafts.items()
            for name, manifest in draft.manifests.items()
        ]
        for key, result in track(pending):
            try:
                builds[key] = result()
            except KernelpoolError as error:
                if key in essential:
                    raise PackError(f"{key[1]} for {key[0]}: {error}") from None
                note(f"left out {key[1]} for {key[0]}: {error}")
    return builds


def write(
    path: Path, drafts: Mapping[tuple[str, str], Draft], builds: Builds, *, is_private: bool = False
) -> None:
    members: dict[str, bytes] = {}

    def store(content: bytes) -> str:
        if len(content) > MOST_MEMBER_BYTES:
            raise PackError(f"{path}: a member would be larger than the limit of {MOST_MEMBER_BYTES} bytes")
        members[name := hashlib.sha256(content).hexdigest()] = content
        return name

    tables: dict[str, dict[str, str]] = {}
    for (arch, op), draft in drafts.items():
        listings = {
            name: _listing(manifest, arch, builds[arch, name], store)
            for name, manifest in draft.manifests.items()
            if (arch, name) in builds
        }
        table = _table(draft, listings, is_private)
        tables.setdefault(arch, {})[op] = store(_json(table))
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in [(INDEX, _json(Index(FORMAT, __version__, tables))), *sorted(members.items())]:
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=9)
    write_atomically(path, file.getvalue())


def _listing(source: Manifest, arch: str, built: Built, store: Callable[[bytes], str]) -> Listing:
    rest = {
        name: getattr(built.manifest, name)
        for name in ("launches", "workspace", "atomics", "repository", "version")
    }
    return Listing(
        digest(source),
        source.origin,
        source.requires,
        store(_json(rest)),
        tuple(map(store, built.images)),
        recipe_of(source, arch),
    )


def _table(draft: Draft, listings: Mapping[str, Listing], is_private: bool) -> dict[str, Any]:
    unbuilt = draft.manifests.keys() - listings.keys()
    rows: dict[str, list[Any]] = {}
    for (problem, _), row in sorted(draft.rows.items(), key=repr):
        row = dataclasses.replace(row, kernels=tuple(name for name in row.kernels if name not in unbuilt))
        rows.setdefault(key_of(problem, is_private=is_private), []).append(
            dataclasses.replace(row, size=0, sizes="") if is_private else row
        )
    return {
        "kernels": listings,
        "rows": rows,
        "rules": [rule for rule in draft.rules if rule.kernel not in unbuilt],
    }


def _json(value: object) -> bytes:
    return json.dumps(value, default=changed_fields, sort_keys=True, separators=(",", ":")).encode()
