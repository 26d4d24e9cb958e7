"""A kernel's instruction mix, loops and resources."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from kernelpool.isa.listing import CATEGORIES, Line, Listing
from kernelpool.isa.occupancy import occupancy


def mix(lines: Iterable[Line]) -> dict[str, int]:
    counts = Counter(line.category for line in lines)
    return {"total": counts.total(), **{category: counts[category] for category in CATEGORIES}}


def loops(lines: list[Line]) -> list[tuple[int, int]]:
    """The first and last line of each: from where jumps lead back to, to the last jump that can recur."""
    jumps_to: defaultdict[int, list[int]] = defaultdict(list)  # by address
    for index, line in enumerate(lines):
        if line.target is not None:
            jumps_to[line.target].append(index)
    found = []
    for head, line in enumerate(lines):
        for tail in reversed(jumps_to.get(line.address, ())):
            if tail >= head and _reaches(lines, jumps_to, head, tail):
                found.append((head, tail))
                break
    return found


def statistics(kernel: Listing, threads: int | None = None, dynamic_shared: int = 0) -> dict[str, Any]:
    return {
        "kernel": kernel.name,
        "arch": kernel.arch,
        "mix": mix(kernel.lines),
        "loops": list(_loop_statistics(kernel.lines)),
        "registers_used": kernel.used,
        "registers_allocated": kernel.allocated,
        "shared_bytes": kernel.shared_bytes,
        "dynamic_shared_bytes": dynamic_shared,
        "scratch_bytes": kernel.scratch_bytes,
        "occupancy": dataclasses.asdict(occupancy(kernel, threads, dynamic_shared)),
        "arguments": [dataclasses.asdict(argument) for argument in kernel.args],
    }


def _loop_statistics(lines: list[Line]) -> Iterator[dict[str, Any]]:
    open_ends: list[int] = []
    for first, last in loops(lines):
        open_ends = [end for end in open_ends if end >= first] + [last]
        yield {
            "start": lines[first].address,
            "end": lines[last].address,
            "depth": sum(end >= last for end in open_ends),
            "mix": mix(lines[first : last + 1]),
        }


def _reaches(lines: list[Line], jumps_to: dict[int, list[int]], head: int, tail: int) -> bool:
    """Compilers also jump backwards from code that they moved out of the way, which is no loop.

    The search goes against the flow, so that it ends at the loop's edge and not at the kernel's.
    """
    seen, pending = set(), [tail]
    while pending:
        index = pending.pop()
        if index == head:
            return True
        if index > head and index not in seen:
            seen.add(index)
            if lines[index - 1].continues:
                pending.append(index - 1)
            pending += jumps_to.get(lines[index].address, ())
    return False
