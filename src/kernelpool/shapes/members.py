"""A JSON object whose members are checked as they are taken."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernelpool.problem import ProblemError, parse_cell


@dataclass(frozen=True)
class Members:
    values: Mapping[str, Any]

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def whole(self, name: str, default: int | None = None) -> int:
        return parse_cell(name, str(self._take(name, (int, float, str), "a number", default)), int)

    def wholes(self, name: str) -> list[int]:
        return [Members({name: value}).whole(name) for value in self._take(name, list, "a list")]

    def truth(self, name: str, default: bool = False) -> bool:
        return parse_cell(name, str(self._take(name, (int, str), "true or false", default)), bool)

    def text(self, name: str, default: str | None = None) -> str:
        """In lower case."""
        return self._take(name, str, "text", default).strip().lower()

    def object(self, name: str) -> "Members":
        return Members(self._take(name, dict, "an object"))

    def objects(self, name: str) -> list["Members"]:
        return [Members({name: value}).object(name) for value in self._take(name, list, "a list")]

    def _take(self, name: str, kind: type | tuple[type, ...], described: str, default: Any = None) -> Any:
        value = self.values[name] if self.has(name) else default
        if value is None:
            raise ProblemError(f"{name} has no value")
        if not isinstance(value, kind):
            raise ProblemError(f"{name} is not {described}")
        return value
