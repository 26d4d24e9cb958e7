"""Logs, in which the lines that describe a problem lie among any others."""

import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from kernelpool.errors import KernelpoolError
from kernelpool.problem import Problem, ProblemError
from kernelpool.shapes import aiter, blas, miopen
from kernelpool.shapes.found import Hints, ShapeList, Unsupported

MOST_ENTRY_CHARACTERS = 4096
_REMEMBERED_ENTRIES = 1 << 20
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


class Format(NamedTuple):
    name: str
    mark: str  # lower-case text that each of its lines has; far quicker to look for than `start`
    start: re.Pattern[str]  # where an entry starts, after any timestamp or process id
    read: Callable[[str, Hints], Problem]


FORMATS = (
    Format("hipBLASLt", "hipblaslt-bench", re.compile(r"hipblaslt-bench\s+-"), blas.hipblaslt),
    Format("MIOpen", "miopendriver", re.compile(r"miopendriver\s+\w+\s+-"), miopen.driver_command),
    Format("AITER", "not found tuned config", re.compile(r"shape is "), aiter.missed_gemm),
    Format("AITER", "[fused_moe] using", re.compile(r"default for \("), aiter.missed_moe),
    Format("TunableOp", "tunableop_", re.compile(r"(scaled)?gemm[a-z]{0,20}tunableop_"), blas.tunable_op),
)
_BY_MARK = tuple((form.mark, form) for form in FORMATS)


def read_log(path: Path, lines: Iterator[str], hints: Hints, found: ShapeList) -> bool:
    """Whether any line was an entry."""
    # A log repeats its entries very many times, so each is read once, and its fate is kept under its hash.
    causes: dict[int, str | None] = {}
    for number, form, entry in _entries(lines):
        if (key := hash(entry)) not in causes:
            if len(causes) >= _REMEMBERED_ENTRIES:
                causes.clear()
            causes[key] = _add(f"{path}:{number}", form, entry, hints, found)
        if cause := causes[key]:
            found.skip(f"{path}:{number}", cause)
    return bool(causes)


def _entries(lines: Iterator[str]) -> Iterator[tuple[int, Format, str]]:
    """Each with the number of its line, and without the timestamp or process id that would make it new."""
    numbered = enumerate(lines, start=1)
    for number, line in numbered:
        if not line.isascii():  # pasted text has no-break spaces, and some letters grow in lower case
            line = _NOT_ASCII.sub(" ", line)
        lower = line.lower()
        for mark, form in _BY_MARK:
            if mark in lower and (start := form.start.search(lower)):
                break
        else:
            continue
        entry = line[start.start() :].rstrip()
        if line[0] == "{":  # a JSON record, in which the entry ends with its string
            entry = entry.partition('"')[0].rstrip("\\")
        while entry[-1] == "\\" and len(entry) < MOST_ENTRY_CHARACTERS:  # as in a shell script
            entry = f"{entry[:-1]} {next(numbered, (0, ''))[1].rstrip()}"
        yield number, form, entry


def _add(place: str, form: Format, entry: str, hints: Hints, found: ShapeList) -> str | None:
    """The cause for which the entry is skipped, if it is."""
    if len(entry) > MOST_ENTRY_CHARACTERS:
        return f"an unreadable {form.name} line (over {MOST_ENTRY_CHARACTERS} characters)"
    try:
        found.add(form.read(entry, hints))
    except Unsupported as cause:
        return sys.intern(str(cause))
    except ProblemError as error:  # processes write over each other, and die in the middle of a line
        return sys.intern(f"an unreadable {form.name} line ({error})")
    except KernelpoolError as error:
        raise KernelpoolError(f"{place}: {error}") from None
    return None
