"""What a pack holds. This needs no torch."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass

from kernelpool.store.archive import Archive


@dataclass(frozen=True)
class Group:
    target: str
    op: str
    origin: str
    kernels: int
    binaries: int
    winners: int  # the problems that one of these kernels is packed for as the winner
    listed: int  # and as a candidate, with no winner


def groups(archive: Archive) -> Iterator[Group]:
    for table in archive.tables():
        rows = table.every_row()
        origins = collections.defaultdict(set)
        for name in table.names:
            origins[table.listing(name).origin].add(name)
        for origin, names in sorted(origins.items()):
            images = {image for name in names for image in table.listing(name).images}
            counts = collections.Counter(row.is_winner for row in rows if names.intersection(row.kernels))
            yield Group(table.arch, table.op, origin, len(names), len(images), counts[True], counts[False])
