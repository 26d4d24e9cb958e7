"""Proof that a file can be edited safely: its source assembles back to the very same bytes."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from kernelpool.errors import KernelpoolError
from kernelpool.isa import codeobject, containers
from kernelpool.isa.assemble import assemble_into
from kernelpool.isa.disassemble import disassemble
from kernelpool.isa.errors import BinaryError, naming

SUFFIXES = (".co", ".hsaco", ".hipfb")
_FILES_PER_TASK = 16


@dataclass
class Outcome:
    """Of one code object, or of a file that could not be read."""

    path: str
    arch: str = ""
    error: str | None = None
    instructions: int = 0
    noted: int = 0
    raw: int = 0


def find_files(paths: Iterable[Path]) -> list[Path]:
    found = []
    for path in paths:
        inside = (file for file in path.rglob("*") if file.suffix in SUFFIXES and file.is_file())
        files = sorted(inside) if path.is_dir() else [path]
        if not files:
            raise KernelpoolError(f"{path}: it holds no {', '.join(SUFFIXES)} file")
        found += files
    return found


def round_trips(files: list[Path], jobs: int) -> Iterator[list[Outcome]]:
    if jobs == 1 or len(files) == 1:
        yield from map(round_trip, files)
        return
    with ProcessPoolExecutor(min(jobs, len(files))) as pool:
        # Neighbours in a folder share most of their instructions, which a process spells only once.
        yield from pool.map(round_trip, files, chunksize=min(_FILES_PER_TASK, max(len(files) // jobs, 1)))


def round_trip(path: Path) -> list[Outcome]:
    try:
        with naming(path):
            held = containers.images(containers.read_file(path))
            if not held:
                raise BinaryError("it holds no compiled GPU code")
            return [_round_trip(str(path), image) for image in held.values()]
    except (KernelpoolError, OSError) as error:
        return [Outcome(str(path), error=str(error))]


def _round_trip(name: str, image: bytes) -> Outcome:
    original = codeobject.parse(image, name)
    source = disassemble(original)
    rebuilt = assemble_into(source.text, original, f"the source of {name}")
    error = None
    if rebuilt != image:
        first = next((i for i, (a, b) in enumerate(zip(image, rebuilt, strict=False)) if a != b), len(image))
        error = f"{name}: it differs from byte {first:#x} on"
    return Outcome(name, original.arch, error, source.instructions, source.noted, source.raw)
