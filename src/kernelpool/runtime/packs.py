"""The packs that this process serves from, and what they offer for a problem."""

import functools
import importlib
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kernelpool.errors import KernelpoolWarning
from kernelpool.home import BUNDLED
from kernelpool.problem import Problem
from kernelpool.runtime.settings import is_set
from kernelpool.store.archive import Archive, PackError, Row, Table, key_of
from kernelpool.store.winners import NEARBY_FACTOR
from kernelpool.target import Target

BUNDLED_PACK = BUNDLED / "general.pack"


@dataclass
class _Loaded:
    archives: list[Archive] = field(default_factory=list)  # the latest first
    is_strict: bool = False


loaded = _Loaded()


class Offer(NamedTuple):
    table: Table
    kernel: str
    reason: str
    is_exact: bool = False  # it was packed for this very problem
    has_won: bool = False  # on some card
    is_settled: bool = False  # it won this very problem on this very target


def is_strict() -> bool:
    return loaded.is_strict or is_set("KERNELPOOL_STRICT")


def why_no_compiler() -> str | None:
    """This imports Triton, so it is asked only when no loaded pack has the answer."""
    if is_strict():
        return "strict mode forbids compiling"
    return None if _has_triton() else "Triton is not installed"


def tables_for(arch: str, op: str) -> list[Table]:
    """Those of the loaded packs, or of the bundled one where nothing can be compiled."""
    if arch == "cpu":
        return []
    archives = _archives()
    if tables := [table for archive in archives if (table := archive.table(arch, op))]:
        return tables
    if archives and not any(arch in archive.index.tables for archive in archives):
        if is_strict():
            raise wrong_target(archives[0], [arch])
        warnings.warn(f"{wrong_target(archives[0], [arch])}; it is not used", KernelpoolWarning, stacklevel=1)
    return [table] if why_no_compiler() and (table := bundled_table(arch, op)) else []


def bundled_table(arch: str, op: str) -> Table | None:
    return _opened(BUNDLED_PACK).table(arch, op) if BUNDLED_PACK.is_file() else None


def every_table(op: str) -> Iterator[Table]:
    return filter(None, (archive.table(arch, op) for archive in _archives() for arch in archive.index.tables))


def wrong_target(archive: Archive, archs: Sequence[str]) -> PackError:
    has, wanted = ", ".join(archive.index.tables), ", ".join(archs)
    return PackError(f"{archive.path} has kernels for {has}, and the GPU is {wanted}")


def listed(tables: Sequence[Table], problem: Problem, target: Target) -> Iterator[Offer]:
    """For the problem and nearby ones. The same CU count comes first, then the nearest size, larger first."""
    size, found = getattr(problem, problem.elastic), []
    for table in tables:
        found += [(size, table, row) for row in table.rows(key_of(problem, is_private=True))]
        found += [(row.size, table, row) for row in table.rows(key_of(problem))]
    near = [entry for entry in found if entry[0] <= size * NEARBY_FACTOR and size <= entry[0] * NEARBY_FACTOR]

    def rank(entry: tuple[int, Table, Row]) -> tuple[int, ...]:
        other, _, row = entry
        return (
            row.cus != target.cus,
            other < size,
            abs(other - size),
            not row.is_winner,
            row.sku != target.sku,
        )

    for other, table, row in sorted(near, key=rank):
        is_own = other == size and row.is_winner and (row.sku, row.cus) == (target.sku, target.cus)
        role = f"winner on {row.sku}" if row.is_winner else "default"
        reason = f"the {role} for {row.sizes or problem.sizes} in {table.archive.path}"
        yield from (Offer(table, name, reason, other == size, row.is_winner, is_own) for name in row.kernels)


def general(tables: Sequence[Table], problem: Problem) -> Iterator[Offer]:
    for table in tables:
        for rule in table.rules:
            if not rule.most or getattr(problem, problem.elastic) <= rule.most:
                yield Offer(table, rule.kernel, f"a general kernel of {table.archive.path}")


def has_winner(problem: Problem, target: Target) -> bool:
    return any(offer.is_settled for offer in listed(tables_for(target.arch, problem.op), problem, target))


def _archives() -> list[Archive]:
    named = filter(None, os.environ.get("KERNELPOOL_PACKS", "").split(os.pathsep))
    return [*loaded.archives, *(_opened(Path(name)) for name in named)]


_opened = functools.cache(Archive)


@functools.cache
def _has_triton() -> bool:
    try:
        importlib.import_module("triton")
    except ImportError:
        return False
    return True
