"""What the readers share: the list that they fill, and the two ways in which an entry can fail."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelpool.errors import KernelpoolError
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.problem import Problem, ProblemError, dtype_name, parse_cell, problem_type

MOST_PROBLEMS = 200_000
MOST_CAUSES = 100
GEMM_OPS = ("gemm", "a8w8", "blockscale", "a16w4", "a4w4")
SCHEMES = ("none", "int8", "fp8", "blockscale", "a16w4", "a4w4")
USUAL_TOKENS = tuple(2**power for power in range(14))

_FLAG = re.compile(r"(?<!\S)(--?[A-Za-z_]\w*)(?:[\s=]+((?:-(?=\d))?\w[\w.+-]*))?")


class Unsupported(Exception):
    """A well-formed entry that no op computes. It is counted under this message, and reading goes on."""


@dataclass(frozen=True)
class Hints:
    """What a source may leave unsaid."""

    op: str | None = None  # of bare M,N,K columns
    quant: str | None = None
    tp: int = 1
    tokens: Sequence[int] = USUAL_TOKENS

    def __post_init__(self) -> None:
        for flag, word, allowed in (("--op", self.op, GEMM_OPS), ("--quant", self.quant, SCHEMES)):
            if word not in (None, *allowed):
                raise KernelpoolError(f"{flag} is {word!r}, not one of {', '.join(allowed)}")
        if min(self.tp, *self.tokens) < 1:
            raise KernelpoolError("--tp and --tokens must be at least 1")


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
    return _supported(op, problem_type(op), values)


def make_conv(**values: Any) -> Problem:
    return _supported("conv", Conv.of, values)


def _supported(op: str, construct: Callable[..., Problem], values: Mapping[str, Any]) -> Problem:
    """A problem that another tool ran. If it breaks one of our rules, it is unsupported, not malformed."""
    try:
        return construct(**values)
    except ProblemError as error:
        # Without the sizes, so that all entries which break one rule are counted together.
        _, broken, rule = str(error).partition(" breaks the rule that ")
        raise Unsupported(f"{op} needs that {rule}" if broken else str(error)) from None


def whole(cells: Mapping[str, str], name: str, default: int | None = None) -> int:
    if text := cells.get(name):
        return parse_cell(name, text, int)
    if default is None:
        raise ProblemError(f"{name} has no value")
    return default


def wholes(cells: Mapping[str, str], names: Iterable[str]) -> dict[str, int]:
    return {name: whole(cells, name) for name in names}


def truth(cells: Mapping[str, str], name: str, default: bool = False) -> bool:
    return parse_cell(name, cells[name], bool) if cells.get(name) else default


def word(cells: Mapping[str, str], name: str) -> str:
    """A dtype, or a member of an enum without its class."""
    return dtype_name(cells.get(name, "").lower().rpartition(".")[2])


def command_flags(command: str) -> dict[str, str]:
    """Each flag of a logged command with its value, which is empty for a switch."""
    return dict(_FLAG.findall(command))
