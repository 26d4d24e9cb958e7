"""A manifest compiled for one architecture."""

import dataclasses
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from kernelpool.build import cache
from kernelpool.build.digest import hash_of
from kernelpool.build.languages import Binary, language
from kernelpool.build.signature import parameters_of
from kernelpool.errors import BuildError, ManifestError
from kernelpool.manifest import Launch, Manifest, Prebuilt, Source
from kernelpool.manifest.arguments import check_signature
from kernelpool.manifest.guarantees import Guarantees
from kernelpool.target import shared_limit


@dataclass(frozen=True)
class Built:
    """All that a launch needs, with no compiler: each launch is complete and has its binary."""

    manifest: Manifest
    images: tuple[bytes, ...]

    @property
    def binary_hash(self) -> str:
        return hashlib.sha256(b"".join(self.images)).hexdigest()[:16]


@dataclass(frozen=True)
class Unit:
    """One binary to compile. Manifests that differ only in launch arguments share it, by `key`."""

    key: str
    launch: Launch
    known: Guarantees
    arch: str

    def compile(self) -> Binary:
        source = self.launch.source
        binary = language(source.language).compile_launch(self.launch, self.known, self.arch)
        if _key(self.launch, self.known, self.arch) != self.key:  # it would be cached as the old source's
            raise BuildError(f"{source.path} has changed since it was read; run this again")
        return binary


def build(manifest: Manifest, arch: str) -> Built:
    if isinstance(manifest, Prebuilt):
        return Built(manifest, manifest.images)
    units, binaries = units_of(manifest, arch), []
    for unit in units:
        if not (binary := cache.lookup(unit.key)):
            cache.keep(unit.key, binary := unit.compile())
        binaries.append(binary)
    return link(manifest, units, binaries)


def units_of(manifest: Manifest, arch: str) -> list[Unit]:
    aligned = [f"{space.name}.align % 16 == 0" for space in manifest.workspace]
    known = Guarantees([*manifest.requires, *aligned])
    return [Unit(_key(launch, known, arch), launch, known, arch) for launch in manifest.launches]


def _key(launch: Launch, known: Guarantees, arch: str) -> str:
    return hash_of([arch, launch.source, language(launch.source.language).recipe(launch, known)])


def recipe_of(manifest: Manifest, arch: str) -> str:
    """Equal for two builds that give the same binaries."""
    return hash_of([unit.key for unit in units_of(manifest, arch)])[:16]


def link(manifest: Manifest, units: Sequence[Unit], binaries: Sequence[Binary]) -> Built:
    """Complete each launch from its binary, and refuse one that disagrees with it."""
    launches, workspace = [], list(manifest.workspace)
    for unit, binary in zip(units, binaries, strict=True):
        launch, scratch = language(unit.launch.source.language).lower(unit.launch, unit.known, binary)
        check_signature(launch.args, parameters_of(binary.image, launch.source.entry))
        if binary.atomics and not manifest.atomics:
            raise ManifestError(
                f"{manifest.name} has floating-point atomics, and its manifest does not say so"
            )
        if launch.shared > (limit := shared_limit(unit.arch)):
            raise BuildError(f"{manifest.name} needs {launch.shared} bytes of shared memory, of {limit}")
        launches.append(dataclasses.replace(launch, source=Source("binary", "", launch.source.entry)))
        workspace += scratch
    lowered = dataclasses.replace(manifest, launches=tuple(launches), workspace=tuple(workspace))
    return Built(lowered, tuple(binary.image for binary in binaries))
