"""What a manifest's conditions prove about its arguments.

Compiler hints come from here alone. The matcher checks the same conditions on every call that it
accepts, so a hint can never be false.
"""

import ast
import math
from collections.abc import Iterable

from kernelpool.manifest.expression import parse

_WIDEST_HINT = 16


class Guarantees:
    def __init__(self, conditions: Iterable[str]) -> None:
        self._divisors: dict[str, int] = {}
        self._values: dict[str, int] = {}
        self._conditions: set[str] = set()
        for text in conditions:
            self._learn(parse(text))

    def divisor(self, text: str) -> int:
        """The largest power of two, up to 16, that surely divides the expression."""
        return self._divisor(parse(text))

    def is_one(self, text: str) -> bool:
        return text == "1" or self._values.get(ast.unparse(parse(text))) == 1

    def is_under_2gib(self, tensor: str) -> bool:
        return f"{tensor}.span < 1 << 31" in self._conditions

    def _learn(self, node: ast.expr) -> None:
        self._conditions.add(ast.unparse(node))
        match node:
            case ast.BoolOp(ast.And(), parts):
                for part in parts:
                    self._learn(part)
            case ast.Compare(
                ast.BinOp(left, ast.Mod(), ast.Constant(int(by))), [ast.Eq()], [ast.Constant(0)]
            ):
                key = ast.unparse(left)
                self._divisors[key] = math.lcm(self._divisors.get(key, 1), by or 1)
            case ast.Compare(left, [ast.Eq()], [ast.Constant(int(value))]):
                self._values[ast.unparse(left)] = value

    def _divisor(self, node: ast.expr) -> int:
        derived = 1
        match node:
            case ast.Constant(int(value)):
                derived = value
            case ast.BinOp(left, ast.Mult(), right):
                derived = self._divisor(left) * self._divisor(right)
            case ast.BinOp(left, ast.Add() | ast.Sub(), right):
                derived = min(self._divisor(left), self._divisor(right))
            case ast.Call(ast.Name("min" | "max"), [_, *_] as parts):
                derived = min(map(self._divisor, parts))
        key = ast.unparse(node)
        known = (derived, self._divisors.get(key, 1), self._values.get(key, 1))
        return max(math.gcd(value, _WIDEST_HINT) for value in known)
