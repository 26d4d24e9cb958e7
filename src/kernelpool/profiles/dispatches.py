"""Each kernel's run times, from rocprofv3's database and CSV and from torch.profiler's traces."""

import contextlib
import gzip
import itertools
import json
import math
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from kernelpool.errors import KernelpoolError
from kernelpool.profiles.kinds import kind_of
from kernelpool.tables import read_table

MOST_TRACE_BYTES = 1 << 31
MOST_MICROSECONDS = 1e15
_TRACE_COLUMNS = {"kernel_name", "start_timestamp", "end_timestamp"}
# `kernels` is a view, and so a program: it may take this many steps for each byte of the database.
_STEPS_PER_BYTE = 100
_Dispatch = tuple[str, object, object]  # where it was found, the kernel, and microseconds


def read_durations(path: Path) -> dict[str, list[float]]:
    """Microseconds, by kernel."""
    kind = kind_of(path)
    if kind == "thread trace":
        raise KernelpoolError(f"{path}: a thread trace has no kernel times, and cannot be compared")
    if kind == "database":
        dispatches = _from_database(path)
    elif kind == "table":
        dispatches = _from_csv(path)
    else:
        dispatches = _from_chrome_trace(path, is_compressed=kind == "compressed trace")
    durations = defaultdict(list)
    for place, name, duration in dispatches:
        if not isinstance(name, str) or not name:
            raise KernelpoolError(f"{place}: the kernel has no name")
        if not isinstance(duration, int | float) or not 0 <= duration < MOST_MICROSECONDS:
            raise KernelpoolError(f"{place}: the kernel's time is missing, negative or not a number")
        durations[name].append(float(duration))
    if not durations:
        raise KernelpoolError(f"{path}: it records no GPU kernel; was the profiler tracing kernels?")
    return durations


def _from_csv(path: Path) -> Iterator[_Dispatch]:
    expected = "the columns of a rocprofv3 kernel trace or thread trace; nor is it a database or a JSON trace"
    for row in read_table(path, _TRACE_COLUMNS.issubset, expected):
        try:
            duration = (int(row.cells["end_timestamp"]) - int(row.cells["start_timestamp"])) / 1000
        except (ValueError, OverflowError):
            duration = math.nan
        yield row.place, row.cells["kernel_name"], duration


def _from_database(path: Path) -> Iterator[_Dispatch]:
    steps, most = itertools.count(step=1000), path.stat().st_size * _STEPS_PER_BYTE
    try:
        with contextlib.closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            database.set_progress_handler(lambda: next(steps) > most, 1000)
            rows = database.execute("SELECT name, duration / 1000.0 FROM kernels")
            for number, (name, duration) in enumerate(rows, start=1):
                yield f"{path}: row {number} of `kernels`", name, duration
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise KernelpoolError(f"{path}: not a readable rocprofv3 database: {error}") from None


def _from_chrome_trace(path: Path, is_compressed: bool) -> Iterator[_Dispatch]:
    try:
        # Some versions of torch write a kernel's control characters as they are.
        document = json.loads(_trace_text(path, is_compressed), strict=False, object_hook=_only_kernels)
    except (ValueError, RecursionError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise KernelpoolError(f"{path}: not a whole JSON trace: {error}") from None
    events = document["traceEvents"] if isinstance(document, dict) else document
    if not isinstance(events, list):
        raise KernelpoolError(f"{path}: not a torch.profiler trace: it has no traceEvents")
    for number, event in enumerate(events):
        if isinstance(event, tuple):
            name, duration = event
            yield f"{path}: traceEvents[{number}]", name, duration


def _trace_text(path: Path, is_compressed: bool) -> str:
    content = bytearray()
    with gzip.open(path) if is_compressed else path.open("rb") as file:
        while chunk := file.read(1 << 20):
            content += chunk
            if len(content) > MOST_TRACE_BYTES:
                raise KernelpoolError(f"{path}: larger than the limit of {MOST_TRACE_BYTES} bytes")
    return content.decode("utf-8-sig", errors="replace")


def _only_kernels(node: dict[str, object]) -> object:
    """Keeps a kernel's name and time, and drops the other events as they are parsed, to save memory."""
    if node.get("cat") in ("kernel", "Kernel") and node.get("ph") == "X":
        return node.get("name"), node.get("dur")
    return node if "traceEvents" in node else None
