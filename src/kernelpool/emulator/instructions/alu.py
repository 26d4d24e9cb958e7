"""Turns a row of the ALU tables into a step, in any of its encodings: VOP3, SDWA, DPP, packed or dual."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from kernelpool.emulator import operands as io
from kernelpool.emulator.errors import Unsupported
from kernelpool.emulator.formats import DTYPES, FLOATS
from kernelpool.emulator.instructions import arithmetic as math
from kernelpool.emulator.instructions.arithmetic import Function, Operation
from kernelpool.emulator.instructions.lanes import take_dpp
from kernelpool.emulator.instructions.registry import Step, instruction
from kernelpool.emulator.instructions.scalar_table import SCALAR
from kernelpool.emulator.instructions.vector_table import VECTOR, dot
from kernelpool.emulator.statement import Operand, Statement
from kernelpool.emulator.waves import Waves

_OPERATIONS = SCALAR | VECTOR
_SATURATING = re.compile(r"v_(pk_)?(add|sub|subrev)_[iu](16|32)")
Typed = list[tuple[Operand, str]]


class Calculation(NamedTuple):
    """Kept apart from its writes, since the halves of a packed or dual instruction both read first."""

    compute: Callable[[Waves], Sequence[np.ndarray]]
    writers: list[io.Writer]


def plain(statement: Statement, operation: Operation | None = None) -> Step:
    return _together([_calculation(statement, operation or _operation(statement.name))])


def dual(statements: Sequence[Statement]) -> Step:
    for statement in statements:
        if statement.name == "v_cndmask_b32":
            statement.operands.append(statement.special("vcc"))
    return _together([_calculation(statement, _operation(statement.name)) for statement in statements])


@instruction(r"v_cmpx_(\w+)")
def _compare_into_exec(statement: Statement, test: str) -> Step:
    signature, function = _operation(f"v_cmp_{test}")
    sources = signature.partition("=")[2]
    if statement.machine.is_cdna:
        return plain(statement, Operation(f"mask mask@exec = {sources}", lambda a, b: (function(a, b),) * 2))
    return plain(statement, Operation(f"mask@exec = {sources}", function))


@instruction(r"v_pk_(\w+)_([fiub](?:16|32))")
def _packed(statement: Statement, stem: str, kind: str) -> Step:
    result, *sources = statement.operands
    selects = statement.bits("op_sel"), statement.bits("op_sel_hi", 1)
    negations = statement.bits("neg_lo"), statement.bits("neg_hi")
    clamp = {"clamp": ""} if statement.flag("clamp") else {}
    halves = []
    for half in (0, 1):
        parts = [
            replace(_part(source, kind, selects[half][i]), neg=bool(negations[half][i]))
            for i, source in enumerate(sources)
        ]
        if stem == "mov":
            parts = [_part(sources[half], kind, selects[0][half])]
        one = replace(statement, operands=[_part(result, kind, half), *parts], modifiers=dict(clamp))
        halves.append(_calculation(one, _operation(f"v_{stem}_{kind}")))
    return _together(halves)


@instruction(r"v_(?:fma|mad)_mix(lo|hi)?_(f16|f32)")
def _mixed_precision(statement: Statement, half: str | None, kind: str) -> Step:
    highs, is_half = statement.bits("op_sel"), statement.bits("op_sel_hi")[:3]
    result, *sources = statement.operands
    statement.operands = [replace(result, half=(half or "")[:1])]
    statement.operands += [replace(source, half="lh"[highs[i]]) for i, source in enumerate(sources)]
    kinds = " ".join("f16" if bit else "f32" for bit in is_half)
    return plain(
        statement, Operation(f"{kind} = {kinds}", lambda *values: math.fma(*values).astype(np.float32))
    )


@instruction(r"v_bitop3_(b16|b32)")
def _truth_table(statement: Statement, kind: str) -> Step:
    truth = statement.number("bitop3")

    def apply(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        rows = (row for row in range(8) if truth >> row & 1)
        terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
        return reduce(np.bitwise_or, terms, np.zeros_like(a))

    return plain(statement, Operation(kind, apply))


@instruction(r"v_dot4_i32_iu8")
def _dot_of_either_sign(statement: Statement) -> Step:
    kinds = ["i8" if signed else "u8" for signed in statement.bits("neg_lo")[:2]]
    return plain(statement, Operation("i32 = b32 b32 i32", dot(*kinds)))


@instruction(r"v_mbcnt_(lo|hi)_u32_b32")
def _count_below_lane(statement: Statement, word: str) -> Step:
    below = [(1 << lane) - 1 >> 32 * (word == "hi") & 0xFFFFFFFF for lane in range(statement.machine.width)]
    masks = np.array([below], np.uint32)
    return plain(statement, Operation("u32", lambda a, b: math.count_ones(a & masks) + b))


@instruction(r"v_movrel(s|d)_b32")
def _move_relative(statement: Statement, which: str) -> Step:
    place = int(which == "s")
    statement.operands[place] = replace(statement.operands[place], indexed=True)
    return plain(statement, _operation("v_mov_b32"))


def _operation(name: str) -> Operation:
    if name not in _OPERATIONS:
        raise Unsupported("this instruction")
    return _OPERATIONS[name]


def _part(operand: Operand, kind: str, high: int) -> Operand:
    if kind.endswith("16"):
        return replace(operand, half="lh"[high])
    if operand.file:
        return replace(operand, index=operand.index + high, count=1)
    return Operand("0") if high else operand


def _together(calculations: list[Calculation]) -> Step:
    writers = [write for calculation in calculations for write in calculation.writers]
    if len(writers) == 1:
        compute, write = calculations[0].compute, writers[0]
        return lambda w: write(w, compute(w)[0])

    def step(w: Waves) -> None:
        # A result may be a view of a register that an earlier write replaces.
        results = [r if r.base is None else r.copy() for c in calculations for r in c.compute(w)]
        for write, result in zip(writers, results, strict=True):
            write(w, result)

    return step


def _calculation(statement: Statement, operation: Operation) -> Calculation:
    results, sources = _typed_operands(statement, operation.signature)
    function = operation.function
    if len(results) == 1:
        function = _with_output_modifiers(statement, function, results[0][1])
    dpp = take_dpp(statement)
    readers = []
    for place, (operand, kind) in enumerate(sources):
        if kind.endswith("x2"):  # two values in a word, and a constant fills only the lower
            readers.append(io.raw_reader(statement, operand, kind.removesuffix("x2")))
            continue
        raw = None
        if field := statement.modifiers.pop(f"src{place}_sel", None):
            raw = io.field_reader(io.raw_reader(statement, operand, kind), io.FIELDS[field], operand.sext)
        elif dpp and place == 0:
            raw = dpp.reader(io.raw_reader(statement, operand, kind))
        readers.append(io.reader(statement, operand, kind, raw))
    writers = [
        io.writer(statement, operand, kind, _sdwa_writer(statement, operand)) for operand, kind in results
    ]
    if dpp:
        writers = [dpp.writer(write) for write in writers]
    if len(writers) == 1:
        return Calculation(lambda w: (function(*[read(w) for read in readers]),), writers)
    return Calculation(lambda w: function(*[read(w) for read in readers]), writers)


def _typed_operands(statement: Statement, signature: str) -> tuple[Typed, Typed]:
    given = statement.operands
    if "=" not in signature:
        signature = f"{signature} = {f'{signature} ' * (len(given) - 1)}"
    sides = [[word.partition("@")[::2] for word in side.split()] for side in signature.split("=")]
    if sum(not place for side in sides for _, place in side) != len(given):
        raise Unsupported(f"this instruction with {len(given)} operands")
    written = iter(given)

    def find(place: str) -> Operand:
        return (
            next(written) if not place else given[int(place)] if place.isdigit() else statement.special(place)
        )

    results, sources = ([(find(place), kind) for kind, place in side] for side in sides)
    if any(kind.endswith("16") for _, kind in results + sources):
        _choose_halves(statement, results, sources)
    return results, sources


def _choose_halves(statement: Statement, results: Typed, sources: Typed) -> None:
    has_selects, highs = "op_sel" in statement.modifiers, statement.bits("op_sel")
    for place, (operand, kind) in enumerate(sources):
        if highs[place] and kind.endswith("16"):
            sources[place] = replace(operand, half="h"), kind
    result, kind = results[0]
    # CDNA's older 16-bit instructions, those of one or two sources, clear the other half of their result.
    is_newer = has_selects or (len(sources) == 3 and "legacy" not in statement.name)
    if result.file == "v" and not result.half and (is_newer or not statement.machine.is_cdna):
        results[0] = replace(result, half="lh"[highs[len(sources)]]), kind


def _with_output_modifiers(statement: Statement, function: Function, kind: str) -> Function:
    if kind in FLOATS:
        scale, clamps = statement.number("mul", 1) / statement.number("div", 1), statement.flag("clamp")
        if clamps:
            return lambda *values: np.fmin(np.fmax(function(*values) * scale, 0), 1)
        return function if scale == 1 else lambda *values: function(*values) * scale
    if _SATURATING.fullmatch(statement.name) and statement.flag("clamp"):
        limits = np.iinfo(DTYPES[kind])
        return lambda *values: np.clip(function(*map(math.wide, values)), limits.min, limits.max)
    return function


def _sdwa_writer(statement: Statement, operand: Operand) -> io.Writer | None:
    if "dst_sel" not in statement.modifiers:
        return None
    first, width = field = io.FIELDS[statement.modifiers.pop("dst_sel")]
    unused = statement.modifiers.pop("dst_unused")
    if unused == "UNUSED_PRESERVE":
        return io.field_writer(statement, operand, field)
    write, dtype = io.words_writer(statement.use(operand)), np.int32 if unused == "UNUSED_SEXT" else np.uint32
    return lambda w, bits: write(w, ((bits << 32 - width).view(dtype) >> 32 - width << first).view(np.uint32))
