"""The winner for each target and problem."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

from kernelpool.problem import Problem, parse_problem
from kernelpool.store.database import Database
from kernelpool.target import Target

NEARBY_FACTOR = 2
MOST_NEIGHBOURS = 6  # on each side, so that a first call costs the same however many sizes were tuned


@dataclass(frozen=True)
class Winner:
    target: Target
    problem: Problem
    kernel: str
    digest: str  # of the kernel's description, source and callees
    binary: str = ""  # the hash of the binary that passed the gate; empty for a callable
    us: float = 0.0
    default_us: float = 0.0  # of what served the problem untuned; 0 if that was not measured
    best_binary: str = ""  # the fastest kernel that a pack can hold, where a callable won
    best_binary_digest: str = ""
    rivals: str = ""  # a hash of the foreign kernels that raced, so that a new one reopens the race


DETAILS = [field.name for field in dataclasses.fields(Winner)][2:]
_COLUMNS = f"target, op, sizes, {', '.join(DETAILS)}"
database = Database(
    "winners.sqlite",
    version=1,
    # `fixed` is the sizes without the elastic one, so that nearby problems lie together.
    schema=f"CREATE TABLE winners (fixed, elastic, {_COLUMNS}, "
    "PRIMARY KEY (target, op, fixed, elastic)) WITHOUT ROWID",
)


_unsaved: list[Winner] = []


def keep_in_memory(winner: Winner) -> None:
    """For a store that cannot be written: the winner serves this process alone."""
    _unsaved.append(winner)


def record(winners: Iterable[Winner]) -> None:
    places = ", ".join("?" * (5 + len(DETAILS)))
    database.write(f"INSERT OR REPLACE INTO winners VALUES ({places})", map(_row, winners))


def lookup(target: Target, problem: Problem) -> Winner | None:
    return next((winner for winner in around(target, problem) if winner.problem == problem), None)


def around(target: Target, problem: Problem) -> list[Winner]:
    """The winners of this problem and of nearby ones, the nearest first."""
    fixed, size = split(problem)
    alike = f"SELECT {_COLUMNS} FROM winners WHERE target = ? AND op = ? AND fixed = ? AND elastic"
    rows = database.read(
        f"SELECT * FROM ({alike} >= ? ORDER BY elastic LIMIT ?) UNION ALL "
        f"SELECT * FROM ({alike} < ? ORDER BY elastic DESC LIMIT ?)",
        *(str(target), problem.op, fixed, size, MOST_NEIGHBOURS) * 2,
    )
    return nearest([*map(_winner, rows), *(w for w in _unsaved if w.target == target)], problem)


def nearest(winners: Iterable[Winner], problem: Problem) -> list[Winner]:
    """Those that may serve the problem. A larger size comes before a smaller: its tiles cover this one."""
    fixed, size = split(problem)
    near = {}
    for winner in winners:
        other_fixed, other = split(winner.problem)
        is_near = other <= size * NEARBY_FACTOR and size <= other * NEARBY_FACTOR
        if is_near and (winner.problem.op, other_fixed) == (problem.op, fixed):
            near[other < size, abs(other - size)] = winner
    return [near[distance] for distance in sorted(near)]


def everything() -> list[Winner]:
    rows = database.read(f"SELECT {_COLUMNS} FROM winners ORDER BY target, op, fixed, elastic")
    return list(map(_winner, rows))


def split(problem: Problem) -> tuple[str, int]:
    return problem.text_without(problem.elastic), getattr(problem, problem.elastic)


def _row(winner: Winner) -> tuple[object, ...]:
    details = (getattr(winner, name) for name in DETAILS)
    return (*split(winner.problem), str(winner.target), winner.problem.op, winner.problem.sizes, *details)


def _winner(row: tuple[str, ...]) -> Winner:
    target, op, sizes, *details = row
    return Winner(Target.parse(target), parse_problem(op, sizes), *details)  # type: ignore[arg-type]
