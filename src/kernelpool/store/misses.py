"""The problems that were called for and had no winner, kept for the next `tune`."""

import contextlib

from kernelpool.problem import Problem, parse_problem
from kernelpool.store.database import Database, StoreError

database = Database(
    "missed.sqlite",
    version=1,
    schema="CREATE TABLE missed (op, sizes, PRIMARY KEY (op, sizes))",
    wait_seconds=0.05,
    is_precious=False,
)


def log(problem: Problem) -> None:
    with contextlib.suppress(StoreError):  # a user's call neither fails nor waits for this
        database.write("INSERT OR IGNORE INTO missed VALUES (?, ?)", [(problem.op, problem.sizes)])


def everything() -> list[Problem]:
    return [parse_problem(*row) for row in database.read("SELECT op, sizes FROM missed ORDER BY rowid")]
