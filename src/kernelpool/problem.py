"""The Problem: what shape files, logs and live calls all become."""

import dataclasses
import functools
import importlib
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from kernelpool.errors import KernelpoolError
from kernelpool.target import Target

DTYPE_BYTES = {
    "bf16": 2,
    "fp16": 2,
    "fp32": 4,
    "fp64": 8,
    "fp8": 1,
    "fp8fnuz": 1,
    "int8": 1,
    "uint8": 1,
    "int32": 4,
    "int64": 8,
}

_DTYPE_SPELLINGS = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    "float32": "fp32",
    "float": "fp32",
    "float64": "fp64",
    "double": "fp64",
    "float8_e4m3fn": "fp8",
    "float8_e4m3fnuz": "fp8fnuz",
}
_TRUTH = {
    "true": True,
    "yes": True,
    "1": True,
    "1.0": True,
    "false": False,
    "no": False,
    "0": False,
    "0.0": False,
}
_COMMA_BETWEEN_PAIRS = re.compile(r",(?= ?[a-z])")  # and not the one in 4,096


class ProblemError(KernelpoolError, ValueError):
    """Text or sizes that describe no problem."""


@dataclass(frozen=True)
class Problem:
    """An op's sizes, dtypes and layout class. Each op subclasses it in `ops/schemas/`.

    Fields are ints, bools and lower-case words. The text form leaves out fields at their default and
    keys what users store, so a released field never changes its name or its default.
    """

    op: ClassVar[str]
    function: ClassVar[str]  # the public function: `kernelpool.<function>`
    elastic: ClassVar[str]  # the size that varies from call to call; winners also serve nearby values
    choices: ClassVar[Mapping[str, tuple[str, ...]]] = {}  # the words that each text field may hold

    def __post_init__(self) -> None:
        for name, words in self.choices.items():
            if (value := getattr(self, name)) not in words:
                allowed = ", ".join(filter(None, words))
                raise ProblemError(f"{name} is {value!r}, and {self.op} takes {allowed}")
        for name, least in _least_sizes(type(self)).items():
            if (value := getattr(self, name)) < least:
                raise ProblemError(f"{name} is {value}, and must be at least {least}")

    def require(self, holds: bool, rule: str) -> None:
        if not holds:
            raise ProblemError(f"{self} breaks the rule that {rule}")

    @property
    def flops(self) -> int:
        raise NotImplementedError

    @property
    def traffic(self) -> int:
        """The bytes moved when each input is read once and each output written once."""
        raise NotImplementedError

    @property
    def unit(self) -> str:
        """The arithmetic whose rate bounds the problem: "bf16" or "fp8" matrix units, or "fp32" lanes."""
        return "bf16"

    def native(self, target: Target) -> Self:
        """The problem that a listed one stands for on `target`, such as with its own fp8 flavour."""
        return self

    @property
    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _fields(type(self))}

    @property
    def sizes(self) -> str:
        """The text form, such as `m=1 n=2048 k=4096 out=fp32`."""
        return self.text_without("")

    def text_without(self, left_out: str) -> str:
        return " ".join(
            f"{name}={int(value) if field.type is bool else value}"
            for name, field in _fields(type(self)).items()
            if (value := getattr(self, name)) != field.default and name != left_out
        )

    def __str__(self) -> str:
        return f"{self.op} {self.sizes}"

    @classmethod
    def from_cells(cls, cells: Mapping[str, str]) -> Self:
        """The problem that text cells describe, by field name. An empty cell means the default."""
        fields = _fields(cls)
        if unknown := [name for name in cells if name not in fields]:
            raise ProblemError(f"{cls.op} has no {unknown[0]!r}; it has {', '.join(fields)}")
        given = {name: parse_cell(name, text, fields[name].type) for name, text in cells.items() if text}
        for name, field in fields.items():
            if name not in given and field.default is dataclasses.MISSING:
                raise ProblemError(f"{cls.op} needs a value for {name}")
        return cls(**given)


_once_for_each_class: Callable[..., Any] = functools.cache  # to mypy, a dataclass's class is not hashable


@_once_for_each_class
def _fields(kind: type[Problem]) -> dict[str, Any]:
    return {field.name: field for field in dataclasses.fields(kind)}


@_once_for_each_class
def _least_sizes(kind: type[Problem]) -> dict[str, int]:
    """A size is positive, unless its default is not."""
    sizes = (field for field in dataclasses.fields(kind) if field.type is int)
    return {size.name: min(size.default, 1) if isinstance(size.default, int) else 1 for size in sizes}


@functools.lru_cache(maxsize=1 << 14)  # a long list has few distinct cells
def parse_cell(name: str, text: str, kind: object) -> Any:
    word = text.strip().lower()
    if kind is bool:
        if word not in _TRUTH:
            raise ProblemError(f"{name} is {text!r}, not true or false")
        return _TRUTH[word]
    if kind is int:
        # `1.000` is one to pandas and a thousand to a German spreadsheet, so it is not guessed at.
        if not (whole := re.fullmatch(r"\+?([0-9]{1,18})(\.(0{1,2}|0{4,}))?", word)):
            raise ProblemError(f"{name} is {text!r}, not a whole number in plain digits")
        return int(whole[1])
    return dtype_name(word)


def dtype_name(dtype: object) -> str:
    """Our word for a torch dtype or any spelling of one. Other words pass through."""
    word = str(dtype).removeprefix("torch.")
    return _DTYPE_SPELLINGS.get(word, word)


@functools.cache
def problem_types() -> dict[str, type[Problem]]:
    schemas = importlib.import_module("kernelpool.ops.schemas")
    found = {}
    for module in pkgutil.iter_modules(schemas.__path__):
        for value in vars(importlib.import_module(f"{schemas.__name__}.{module.name}")).values():
            if isinstance(value, type) and issubclass(value, Problem) and "op" in vars(value):
                found[value.op] = value
    return found


def problem_type(op: str) -> type[Problem]:
    types = problem_types()
    if (word := op.strip().lower()) not in types:
        raise ProblemError(f"there is no op {op!r}; there are {', '.join(sorted(types))}")
    return types[word]


def op_stem(op: str) -> str:
    """The name that an op's schema, its module and its folder of kernels share."""
    return problem_type(op).__module__.rpartition(".")[2]


def parse_problem(op: str, sizes: str) -> Problem:
    cells: dict[str, str] = {}
    spaced = _COMMA_BETWEEN_PAIRS.sub(" ", sizes.lower())
    for pair in "=".join(map(str.strip, spaced.split("="))).split():
        name, _, value = pair.partition("=")
        if not value or name in cells:
            raise ProblemError(f"{pair!r} is not a new name=value pair, such as m=16")
        cells[name] = value
    return problem_type(op).from_cells(cells)
