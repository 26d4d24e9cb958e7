"""Which problems a pack serves, and how."""

import itertools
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
class Cover:
    target: str
    op: str
    sizes: str
    cover: str  # "winner", "listed", "nearby" or "general"; "torch" for a callable alone; or "none"
    kernel: str


def coverage(archive: Archive, problems: Sequence[Problem], target: Target) -> Iterator[Cover]:
    """The first binary that takes each problem. A callable may still be preferred to it in Python."""
    for problem in dict.fromkeys(problem.native(target) for problem in problems):
        table = archive.table(target.arch, problem.op)
        cover, kernel = _cover(table, problem, target) if table else ("none", "")
        yield Cover(target.arch, problem.op, problem.sizes, cover, kernel)


def _cover(table: Table, problem: Problem, target: Target) -> tuple[str, str]:
    site, found = example_site(problem, target), ("none", "")
    listed = ((_closeness(offer), offer) for offer in packs.listed([table], problem, target))
    general = (("general", offer) for offer in packs.general([table], problem))
    for cover, offer in itertools.chain(listed, general):
        for choice in offered([offer], site):
            if not why_not(choice.kernel, site, Settings()):
                if isinstance(choice.kernel, Prebuilt):
                    return cover, offer.kernel
                found = "torch", offer.kernel
    return found


def _closeness(offer: packs.Offer) -> str:
    if not offer.is_exact:
        return "nearby"
    return "winner" if offer.has_won else "listed"
