"""Two builds of a kernel compared by instruction, blind to where in memory each lies."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from kernelpool.isa.errors import needing_extra
from kernelpool.isa.listing import ADDRESS, Line, Listing
from kernelpool.isa.stats import mix

with needing_extra("isa"):
    from rapidfuzz.distance import LCSseq

CONTEXT = 2
_LABEL = "<label>:"
# An exact comparison takes time by the square of its length, so longer kernels are compared piece by piece.
_WINDOW = 1 << 15


@dataclass(frozen=True)
class Difference:
    old: str | None  # None for a kernel that only one side has
    new: str | None
    lines: list[str]  # as a unified diff
    changes: dict[str, tuple[int, int]]  # in the mix, the resources and the descriptor

    def __bool__(self) -> bool:
        return bool(self.lines or self.changes or not (self.old and self.new))


def compare(old: list[Listing], new: list[Listing]) -> list[Difference]:
    """Kernels are paired by name, unless each side has only one."""
    if len(old) == len(new) == 1:
        return [_compare(old[0], new[0])]
    before, after = _by_name(old), _by_name(new)
    return [
        _compare(a, b) if a and b else Difference(name if a else None, name if b else None, [], {})
        for name in before | after
        for a, b in itertools.zip_longest(before.get(name, ()), after.get(name, ()))
    ]


def _by_name(kernels: list[Listing]) -> dict[str, list[Listing]]:
    """The launches of a pool kernel may share a name."""
    named: dict[str, list[Listing]] = {}
    for kernel in kernels:
        named.setdefault(kernel.name, []).append(kernel)
    return named


def _compare(old: Listing, new: Listing) -> Difference:
    before, after = _figures(old), _figures(new)
    changes = {name: (before.get(name, 0), after.get(name, 0)) for name in before | after}
    changed = {name: pair for name, pair in changes.items() if pair[0] != pair[1]}
    return Difference(old.name, new.name, list(_hunks(old, new)), changed)


def _figures(kernel: Listing) -> dict[str, int]:
    return {
        **mix(kernel.lines),
        **{f"{kind} used": count for kind, count in kernel.used.items()},
        **{f"{kind} allocated": count for kind, count in kernel.allocated.items()},
        **(kernel.settings or {"shared bytes": kernel.shared_bytes, "scratch bytes": kernel.scratch_bytes}),
        "argument bytes": max((arg.offset + arg.size for arg in kernel.args), default=0),
    }


def _hunks(old: Listing, new: Listing) -> Iterator[str]:
    a, b = _with_labels(old), _with_labels(new)
    matches = _matches([line.text for line in a], [line.text for line in b])
    labels = {a[i].address: b[j].address for i, j in matches if a[i].text == _LABEL}
    # A jump that reads the same on both sides is the same only if it lands on the same label.
    same = [
        (i, j)
        for i, j in matches
        if a[i].target is None or labels.get(a[i].target or 0, b[j].target) == b[j].target
    ]
    for (i, j), (next_i, next_j) in itertools.pairwise([(-1, -1), *same, (len(a), len(b))]):
        removed, added = a[i + 1 : next_i], b[j + 1 : next_j]
        if removed or added:
            yield f"@@ -{_address_near(a, i + 1):#x} +{_address_near(b, j + 1):#x} @@"
            yield from (f"  {line.text}" for line in a[max(i + 1 - CONTEXT, 0) : i + 1])
            yield from (f"- {_shown(line)}" for line in removed)
            yield from (f"+ {_shown(line)}" for line in added)
            yield from (f"  {line.text}" for line in a[next_i : next_i + CONTEXT])


def _address_near(lines: list[Line], index: int) -> int:
    return lines[min(index, len(lines) - 1)].address if lines else 0


def _with_labels(kernel: Listing) -> list[Line]:
    targets, lines = {line.target for line in kernel.lines}, []
    for line in kernel.lines:
        lines += [Line(line.address, _LABEL, "", None), line] if line.address in targets else [line]
    return lines


def _shown(line: Line) -> str:
    return line.text if line.target is None else line.text.replace(ADDRESS, f"{line.target:#x}")


def _matches(a: list[str], b: list[str]) -> list[tuple[int, int]]:
    """Where the lines that both have are. `difflib` is far too slow on repetitive, unrolled code."""
    numbers: dict[str, int] = {}
    old, new = ([numbers.setdefault(text, len(numbers)) for text in side] for side in (a, b))
    matches: list[tuple[int, int]] = []
    i = j = 0
    while i < len(old) and j < len(new):
        blocks = LCSseq.editops(old[i : i + _WINDOW], new[j : j + _WINDOW]).as_matching_blocks()
        found = [(block.a + step, block.b + step) for block in blocks for step in range(block.size)]
        is_last = i + _WINDOW >= len(old) and j + _WINDOW >= len(new)
        # Matches near a window's end are forced by the cut, so the next window finds those again.
        kept = found if is_last else _first_half(found)
        matches += [(i + x, j + y) for x, y in kept]
        if is_last:
            break
        x, y = kept[-1] if kept else (_WINDOW // 2, _WINDOW // 2)
        i, j = i + x + 1, j + y + 1
    return matches


def _first_half(matches: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Up to and with the first match beyond the middle of either window."""
    return matches[: bisect.bisect_left(matches, _WINDOW // 2, key=max) + 1]
