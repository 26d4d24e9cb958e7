"""Manifest expressions as C. Arithmetic that overflows or divides by zero sets `bad`, and so declines."""

import ast
import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kernelpool.errors import ManifestError
from kernelpool.manifest.expression import check_syntax, evaluate, parse
from kernelpool.store.archive import code_of

_CHECKED = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "div",
    ast.Mod: "mod",
    ast.LShift: "shl",
    ast.RShift: "shr",
}
_BITWISE = {ast.BitAnd: "&", ast.BitOr: "|"}
_REAL = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*"}
_COMPARISONS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_ARITIES = {"cdiv": 2, "log2": 1, "next_pow2": 1}
_ESCAPES = [
    chr(byte) if bytes([byte]).isalnum() or byte in b"_.:= " else f"\\{byte:03o}" for byte in range(256)
]
_MISSING = "kp_fail(&bad)"


def member_of(fact: str) -> str:
    """Its name in the struct of facts, clear of C's keywords."""
    return f"{fact.replace('.', '__')}_"


def string_of(content: bytes) -> str:
    """A literal in which no byte can end the string, or form a trigraph."""
    lines = (content[start : start + 64] for start in range(0, max(len(content), 1), 64))
    return "\n".join(f'"{"".join(map(_ESCAPES.__getitem__, line))}"' for line in lines)


def literal_of(value: int | float | str) -> str:
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ManifestError(f"{value} has no form in C")
        return repr(value)
    return f"({code}LL)" if abs(code := code_of(value)) < 1 << 63 else _MISSING


@dataclass
class Scope:
    """What the names in an expression stand for."""

    constants: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, type] = field(default_factory=dict)  # int, which words are too, or float
    choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def c(self, text: str) -> str:
        check_syntax(text)
        return self._c(parse(text))

    def _c(self, node: ast.expr) -> str:
        with contextlib.suppress(ManifestError):
            if not isinstance(value := evaluate(ast.unparse(node), self.constants), tuple):
                return literal_of(value)
        match node:
            case ast.Name() | ast.Attribute():
                return self._fact(ast.unparse(node))
            case ast.BinOp(left, op, right) if type(op) in _REAL and self._is_real(node):
                return f"({self._c(left)} {_REAL[type(op)]} {self._c(right)})"
            case ast.BinOp(left, op, right) if not self._is_real(node):
                if type(op) in _BITWISE:
                    return f"({self._c(left)} {_BITWISE[type(op)]} {self._c(right)})"
                return f"kp_{_CHECKED[type(op)]}(&bad, {self._c(left)}, {self._c(right)})"
            case ast.UnaryOp(ast.Not(), operand):
                return f"(!{self._truth(operand)})"
            case ast.UnaryOp(_, operand):
                return self._c(ast.BinOp(ast.Constant(0), ast.Sub(), operand))
            case ast.BoolOp(op, values):
                return f"({(' && ' if isinstance(op, ast.And) else ' || ').join(map(self._truth, values))})"
            case ast.Compare(left, ops, rights):
                return f"({' && '.join(map(self._comparison, (left, *rights), ops, rights))})"
            case ast.IfExp(condition, body, otherwise):
                return f"({self._truth(condition)} ? {self._c(body)} : {self._c(otherwise)})"
            case ast.Call(ast.Name("min" | "max" as name), [_, _, *_] as args) if not self._is_real(node):
                first, *rest = args
                later = ast.Call(node.func, rest, []) if len(rest) > 1 else rest[0]
                return f"kp_{name}({self._c(first)}, {self._c(later)})"
            case ast.Call(ast.Name(name), args) if not self._is_real(node) and name in _ARITIES:
                if len(args) == _ARITIES[name]:
                    return f"kp_{name}(&bad, {', '.join(map(self._c, args))})"
        raise ManifestError(f"`{ast.unparse(node)}` has no form in C")

    def _truth(self, node: ast.expr) -> str:
        return f"({self._c(node)} != 0)"

    def _fact(self, name: str) -> str:
        if name not in self.variables:
            return _MISSING
        presence = f"{name.partition('.')[0]}.present"
        value = f"f->{member_of(name)}"
        is_optional = "." in name and name != presence and presence in self.variables
        return f"(f->{member_of(presence)} ? {value} : {_MISSING})" if is_optional else value

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> str:
        if type(op) in _COMPARISONS:
            return f"{self._c(left)} {_COMPARISONS[type(op)]} {self._c(right)}"
        match left, right:
            case _, ast.Tuple(items):
                tests = [self._comparison(left, ast.Eq(), item) for item in items]
            case ast.Constant(str(part)), ast.Name(name) if name in self.choices:
                words = (word for word in self.choices[name] if part in word)
                tests = [self._comparison(right, ast.Eq(), ast.Constant(word)) for word in words]
            case _:
                raise ManifestError(f"`in {ast.unparse(right)}` has no form in C")
        return f"{'!' * isinstance(op, ast.NotIn)}({' || '.join(tests) or '0'})"

    def _is_real(self, node: ast.expr) -> bool:
        return any(
            isinstance(part.value, float)
            if isinstance(part, ast.Constant)
            else self.variables.get(part.id) is float
            for part in ast.walk(node)
            if isinstance(part, ast.Constant | ast.Name)
        )
