"""Winners as a CSV table that reviews well in git."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from kernelpool.errors import KernelpoolError
from kernelpool.files import refuse_newer, require_room, write_atomically
from kernelpool.home import BUNDLED
from kernelpool.problem import Problem, parse_cell, parse_problem
from kernelpool.store.winners import DETAILS, Winner, split
from kernelpool.tables import Row, format_table, parse_time, read_table
from kernelpool.target import Target

FORMAT = 1
_REQUIRED = ("format", "target", "op", "sizes", "kernel", "digest")
_TIMES = ("us", "default_us")
# A spreadsheet would turn a hash such as 12e45678 into a number, so hashes are written after this letter.
_HASHES, _HASH_MARK = ("digest", "binary", "best_binary_digest", "rivals"), "h"


def format_winners(winners: Iterable[Winner]) -> str:
    ordered = sorted(winners, key=lambda w: (str(w.target), w.problem.op, split(w.problem)))
    rows = (
        [FORMAT, str(w.target), w.problem.op, w.problem.sizes, *(_cell(w, name) for name in DETAILS)]
        for w in ordered
    )
    return format_table([*_REQUIRED[:4], *DETAILS], rows)


def read_winners(path: Path) -> list[Winner]:
    return list(map(_winner, _rows(path)))


def export(path: Path, winners: Iterable[Winner]) -> None:
    require_room(path, "table of winners", b"digest")
    write_atomically(path, format_winners(winners).encode())


def update(path: Path, winners: Iterable[Winner]) -> None:
    """Put the winners in a table, keeping its other rows. A file that is no such table is refused."""
    kept = read_winners(path) if path.is_file() and path.stat().st_size else []
    rows = {(winner.target, winner.problem): winner for winner in (*kept, *winners)}
    export(path, rows.values())


def merge(winners: Iterable[Winner], is_stale: Callable[[Winner], bool]) -> list[Winner]:
    """One for each target and problem, whatever their order: a sound one before a stale, then the fastest."""
    rivals: dict[tuple[Target, Problem], set[Winner]] = {}
    for winner in winners:
        rivals.setdefault((winner.target, winner.problem), set()).add(winner)

    def rank(winner: Winner) -> tuple[bool, float, str]:
        return is_stale(winner), winner.us or math.inf, repr(winner)

    return [min(rows, key=rank) if len(rows) > 1 else rows.pop() for rows in rivals.values()]


@functools.cache
def bundled(target: Target, op: str) -> list[Winner]:
    """Shipped for this architecture and CU count. They are defaults, so any such SKU takes them."""
    path = BUNDLED / "winners" / f"{target.arch}-{target.cus}.csv"
    return [_winner(row) for row in _rows(path) if row.cells["op"] == op] if path.is_file() else []


def _rows(path: Path) -> Iterator[Row]:
    # The version is read first, since a newer format may have other columns.
    for row in read_table(path, {"format", "op"}.issubset, ", ".join(_REQUIRED)):
        with row.naming_errors():
            version = parse_cell("format", row.cells["format"], int)
        refuse_newer(row.place, version, FORMAT)
        yield row


def _cell(winner: Winner, name: str) -> object:
    value = getattr(winner, name)
    if name in _TIMES:
        return round(value, 2)
    return f"{_HASH_MARK}{value}" if value and name in _HASHES else value


def _winner(row: Row) -> Winner:
    cells = row.cells
    with row.naming_errors():
        if empty := [name for name in _REQUIRED if not cells.get(name)]:
            raise KernelpoolError(f"{empty[0]} has no value")
        details = {name: cells.get(name, "") for name in DETAILS}
        hashes = {name: details[name].lower().removeprefix(_HASH_MARK) for name in _HASHES}
        times = {name: parse_time(name, details[name]) for name in _TIMES}
        problem = parse_problem(cells["op"], cells["sizes"])
        fields: dict[str, Any] = {**details, **hashes, **times}
        return Winner(Target.parse(cells["target"]), problem, **fields)
