"""A kernel's instruction mix, loops and resources."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from typing import Any

from kernelpool.isa.listing import CATEGORIES, Line, Listing
from kernelpool.isa.occupancy import occupancy

_LEAVES = ("s_branch", "s_endpgm", "s_setpc", "s_set_pc", "BRA <", "EXIT", "RET")


def mix(lines: Iterable[Line]) -> dict[str, int]:
    counts = Counter(line.category for line in lines)
    return {"total": counts.total(), **{category: counts[category] for category in CATEGORIES}}


def loops(lines: list[Line]) -> list[tuple[int, int]]:
    """The first and last line of each: from where jumps lead back to, to the last jump that can recur."""
    at = {line.address: index for index, line in enumerate(lines)}
    found = {}
    for index, line in enumerate(lines):
        head = at.get(line.target) if line.target is not None else None
        if head is not None and head <= index and _reaches(lines, at, head, index):
            found[head] = index
    return sorted(found.items())


def statistics(kernel: Listing, threads: int | None = None, dynamic_shared: int = 0) -> dict[str, Any]:
    lines = kernel.lines
    spans = loops(lines)
    return {
        "kernel": kernel.name,
        "arch": kernel.arch,
        "mix": mix(lines),
        "loops": [
            {
                "start": lines[first].address,
                "end": lines[last].address,
                "depth": sum(outer <= first and last <= end for outer, end in spans),
                "mix": mix(lines[first : last + 1]),
            }
            for first, last in spans
        ],
        "registers_used": kernel.used,
        "registers_allocated": kernel.allocated,
        "shared_bytes": kernel.shared_bytes,
        "dynamic_shared_bytes": dynamic_shared,
        "scratch_bytes": kernel.scratch_bytes,
        "occupancy": dataclasses.asdict(occupancy(kernel, threads, dynamic_shared)),
        "arguments": [dataclasses.asdict(argument) for argument in kernel.args],
    }


def _reaches(lines: list[Line], at: dict[int, int], head: int, tail: int) -> bool:
    """Compilers also jump backwards to code that they moved out of the way, which is no loop."""
    seen, pending = set(), [head]
    while pending:
        index = pending.pop()
        if index == tail:
            return True
        if index not in seen and head <= index < len(lines):
            seen.add(index)
            line = lines[index]
            pending += [at[line.target]] if line.target is not None and line.target in at else []
            pending += [] if line.text.startswith(_LEAVES) else [index + 1]
    return False
