"""What the readers share: the list that they fill, and the two ways in which an entry can fail."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kernelpool.errors import KernelpoolError
from kernelpool.problem import Problem, ProblemError, parse_cell, problem_type

MOST_PROBLEMS = 200_000
MOST_CAUSES = 100


class Unsupported(Exception):
    """A well-formed entry that no op computes. It is counted under this message, and reading goes on."""


@dataclass
class ShapeList:
    skipped: Counter[str] = field(default_factory=Counter)  # how many entries, by cause
    first_skipped: dict[str, str] = field(default_factory=dict)  # the place of each cause's first entry
    _found: dict[Problem, None] = field(default_factory=dict)

    @property
    def problems(self) -> list[Problem]:
        """The distinct problems, in the order of their first appearance."""
        return list(self._found)

    def add(self, problem: Problem) -> None:
        self._found[problem] = None
        if len(self._found) > MOST_PROBLEMS:
            raise KernelpoolError(f"more than {MOST_PROBLEMS} distinct problems; split the input")

    def skip(self, place: str, cause: str) -> None:
        if cause not in self.skipped and len(self.skipped) >= MOST_CAUSES:
            cause = "other causes"
        self.skipped[cause] += 1
        self.first_skipped.setdefault(cause, place)

    def read(self, place: str, reader: Callable[..., Problem], *arguments: Any) -> None:
        """Add the reader's problem. A malformed entry stops everything; an unsupported one is counted."""
        try:
            self.add(reader(*arguments))
        except Unsupported as cause:
            self.skip(place, str(cause))
        except KernelpoolError as error:
            raise KernelpoolError(f"{place}: {error}") from None


def make(op: str, **values: Any) -> Problem:
    """The problem for sizes that another tool ran, so that one which breaks our rules is only unsupported."""
    try:
        return problem_type(op)(**values)
    except ProblemError as error:
        raise Unsupported(str(error)) from None


def whole(cells: Mapping[str, str], name: str, default: int | None = None) -> int:
    text = cells.get(name, "")
    if text:
        return parse_cell(name, text, int)
    if default is None:
        raise ProblemError(f"{name} has no value")
    return default


def wholes(cells: Mapping[str, str], names: Iterable[str]) -> dict[str, int]:
    return {name: whole(cells, name) for name in names}


def truth(cells: Mapping[str, str], name: str, default: bool = False) -> bool:
    return parse_cell(name, cells[name], bool) if cells.get(name) else default
