"""Which profiler's file this is, told from its content."""

from pathlib import Path
from typing import Literal

from kernelpool.errors import KernelpoolError
from kernelpool.isa.containers import is_binary, require_file

Kind = Literal["database", "trace", "compressed trace", "thread trace", "table"]


def kind_of(path: Path) -> Kind:
    require_file(path)  # a pipe could not be read again from its start
    with path.open("rb") as file:
        start = file.read(1000)
    if is_binary(start):
        raise KernelpoolError(f"{path}: a binary, not a profile; `kernelpool isa stats` reads those")
    if start.startswith(b"SQLite format 3\0"):
        return "database"
    if start.startswith(b"\x1f\x8b"):
        return "compressed trace"
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")):
        return "trace"
    header = start.partition(b"\n")[0].lower()
    return "thread trace" if b"vaddr" in header and b"hitcount" in header else "table"
