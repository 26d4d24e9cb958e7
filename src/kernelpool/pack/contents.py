"""What a pack holds, and which problems it serves."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernelpool.manifest import Prebuilt
from kernelpool.problem import Problem
from kernelpool.runtime import packs
from kernelpool.runtime.choose import offered, why_not
from kernelpool.runtime.settings import Settings
from kernelpool.runtime.site import example_site
from kernelpool.store.archive import Archive, Table
from kernelpool.target import Target


@dataclass(frozen=True)
class Group:
    target: str
    op: str
    origin: str
    kernels: int
    binaries: int
    winners: int  # the problems that one of these kernels is packed for as the winner
    listed: int  # and as a candidate, with no winner


@dataclass(frozen=True)
class Cover:
    target: str
    op: str
    sizes: str
    cover: str  # "winner", "listed", "nearby" or "general"; "torch" for a callable alone; or "none"
    kernel: str


def groups(archive: Archive) -> Iterator[Group]:
    for table in archive.tables():
        rows = [row for key in table.keys for row in table.rows(key)]
        origins = collections.defaultdict(set)
        for name in table.names:
            origins[table.listing(name).origin].add(name)
        for origin, names in sorted(origins.items()):
            images = {image for name in names for image in table.listing(name).images}
            counts = collections.Counter(row.is_winner for row in rows if names.intersection(row.kernels))
            yield Group(table.arch, table.op, origin, len(names), len(images), counts[True], counts[False])


def coverage(archive: Archive, problems: Sequence[Problem], target: Target) -> Iterator[Cover]:
    """The first binary that takes each problem. A callable may still be preferred to it in Python."""
    for problem in dict.fromkeys(problem.native(target) for problem in problems):
        table = archive.table(target.arch, problem.op)
        cover, kernel = _cover(table, problem, target) if table else ("none", "")
        yield Cover(target.arch, problem.op, problem.sizes, cover, kernel)


def _cover(table: Table, problem: Problem, target: Target) -> tuple[str, str]:
    site, found = example_site(problem, target), ("none", "")
    offers = [
        ("nearby" if not offer.is_exact else "winner" if offer.has_won else "listed", offer)
        for offer in packs.listed([table], problem, target)
    ]
    for cover, offer in [*offers, *(("general", offer) for offer in packs.general([table], problem))]:
        for choice in offered([offer], site):
            if not why_not(choice.kernel, site, Settings()):
                if isinstance(choice.kernel, Prebuilt):
                    return cover, offer.kernel
                found = "torch", offer.kernel
    return found
