"""Logs, in which the lines that describe a problem lie among any others."""

import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from kernelpool.errors import KernelpoolError
from kernelpool.problem import Problem, ProblemError
from kernelpool.shapes import aiter, blas, miopen
from kernelpool.shapes.found import Hints, ShapeList, Unsupported

MOST_ENTRY_CHARACTERS = 4096
_REMEMBERED_ENTRIES = 1 << 14  # a log repeats a few entries very many times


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


def read_log(path: Path, lines: Iterator[str], hints: Hints, found: ShapeList) -> bool:
    """Whether any line was an entry."""

    @functools.lru_cache(_REMEMBERED_ENTRIES)
    def skip_cause(format_index: int, entry: str) -> str | None:
        name, _, _, read = FORMATS[format_index]
        try:
            found.add(read(entry, hints))
        except Unsupported as cause:
            return str(cause)
        except ProblemError as error:  # processes write over each other, and die in the middle of a line
            return f"an unreadable {name} line ({error})"
        return None

    has_entries = False
    marks = list(enumerate(form.mark for form in FORMATS))
    numbered = enumerate(lines, start=1)
    for number, line in numbered:
        # As ASCII, since a few other letters grow in lower case, which would shift the offsets.
        lower = (line if line.isascii() else line.encode("ascii", "replace").decode()).lower()
        for index, mark in marks:
            if mark in lower and (start := FORMATS[index].start.search(lower)):
                entry = line[start.start() :].rstrip()
                while entry.endswith("\\") and len(entry) < MOST_ENTRY_CHARACTERS:  # as in a shell script
                    entry = f"{entry[:-1]} {next(numbered, (0, ''))[1].rstrip()}"
                try:
                    cause = skip_cause(index, entry[:MOST_ENTRY_CHARACTERS])
                except KernelpoolError as error:
                    raise KernelpoolError(f"{path}:{number}: {error}") from None
                if cause:
                    found.skip(f"{path}:{number}", cause)
                has_entries = True
                break
    return has_entries
