"""The small expressions that manifests are written in: a subset of Python's syntax, never run as Python."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from kernelpool.errors import ManifestError

Facts = Mapping[str, Any]
_Evaluator = Callable[[Facts], Any]

MOST_CHARACTERS = 1000
MOST_DEPTH = 64


def _shift_left(value: int, bits: int) -> int:
    if bits > 64:
        raise ValueError("shift by more than 64 bits")
    return value << bits


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cdiv": lambda a, b: -(-a // b),
    "log2": lambda a: operator.index(a).bit_length() - 1,
    "next_pow2": lambda a: 1 << max(operator.index(a) - 1, 0).bit_length(),
    "min": min,
    "max": max,
}
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.LShift: _shift_left,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
}
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda a, b: a in b,
    ast.NotIn: lambda a, b: a not in b,
}


def evaluate(text: str, facts: Facts) -> Any:
    try:
        return _compiled(text)(facts)
    except KeyError as error:
        raise ManifestError(f"`{text}` names {error}, which this call does not have") from None
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ManifestError(f"`{text}`: {error}") from None


@functools.lru_cache(maxsize=1 << 14)
def parse(text: str) -> ast.expr:
    if len(text) > MOST_CHARACTERS:
        raise ManifestError(f"an expression is longer than {MOST_CHARACTERS} characters")
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        advice = "; in YAML, quote one that has a comma" * (text.count("(") != text.count(")"))
        raise ManifestError(f"`{text}` is not an expression{advice}") from None


def check_syntax(text: str) -> None:
    _compiled(text)


@functools.lru_cache(maxsize=1 << 14)
def _compiled(text: str) -> _Evaluator:
    return _compile(parse(text), 0)


def _compile(node: ast.expr, depth: int) -> _Evaluator:
    if depth > MOST_DEPTH:
        raise ManifestError(f"an expression is nested deeper than {MOST_DEPTH}")

    def each(*children: ast.expr) -> list[_Evaluator]:
        return [_compile(child, depth + 1) for child in children]

    match node:
        case ast.Constant(value=int() | float() | str() as value):
            return lambda _: value
        case ast.Name() | ast.Attribute(value=ast.Name()):
            return operator.itemgetter(ast.unparse(node))
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            apply, (a, b) = _ARITHMETIC[type(op)], each(left, right)
            # The unary plus refuses text, which `*` would otherwise repeat without bound.
            return lambda facts: apply(+a(facts), +b(facts))
        case ast.UnaryOp(ast.Not() | ast.USub() as op, operand):
            unary: Callable[[Any], Any] = operator.not_ if isinstance(op, ast.Not) else operator.neg
            (a,) = each(operand)
            return lambda facts: unary(a(facts))
        case ast.BoolOp(op, values):
            combine, parts = all if isinstance(op, ast.And) else any, each(*values)
            return lambda facts: combine(part(facts) for part in parts)
        case ast.Compare(left, ops, rights) if all(type(op) in _COMPARISONS for op in ops):
            tests, parts = [_COMPARISONS[type(op)] for op in ops], each(left, *rights)
            return lambda facts: all(
                test(parts[i](facts), parts[i + 1](facts)) for i, test in enumerate(tests)
            )
        case ast.IfExp(condition, body, otherwise):
            holds, a, b = each(condition, body, otherwise)
            return lambda facts: a(facts) if holds(facts) else b(facts)
        case ast.Tuple(items):
            parts = each(*items)
            return lambda facts: tuple(part(facts) for part in parts)
        case ast.Call(ast.Name(name), args, []) if name in FUNCTIONS:
            function, parts = FUNCTIONS[name], each(*args)
            return lambda facts: function(*[part(facts) for part in parts])
        case ast.BinOp(op=ast.Div()):
            raise ManifestError(f"`{ast.unparse(node)}` is not allowed: divide with // or cdiv")
    raise ManifestError(f"`{ast.unparse(node)}` is not allowed in a manifest expression")
