"""LDS instructions, and the permutes that go through its crossbar."""

import re
from collections.abc import Callable

import numpy as np

from kernelpool.emulator import operands as io
from kernelpool.emulator.errors import Unsupported
from kernelpool.emulator.formats import nibbles
from kernelpool.emulator.instructions import access
from kernelpool.emulator.instructions.access import Atomic, Locator, Place, Width
from kernelpool.emulator.instructions.arithmetic import wide
from kernelpool.emulator.instructions.lanes import gather
from kernelpool.emulator.instructions.registry import Step, instruction
from kernelpool.emulator.statement import Operand, Statement
from kernelpool.emulator.waves import Waves

_MASKED = 1 << 31
_ATOMIC_NAMES = {"wrxchg": "swap", "storexchg": "swap", "cmpst": "cmpswap", "cmpstore": "cmpswap"}
_SWIZZLES: dict[str, Callable[..., np.ndarray]] = {
    "SWAP": lambda lane, size: lane ^ size,
    "REVERSE": lambda lane, size: lane ^ size - 1,
    "BROADCAST": lambda lane, size, index: lane & -size | index,
    "QUAD_PERM": lambda lane, *order: lane & ~3 | np.array(order)[lane & 3],
}


def in_lds(w: Waves, offsets: np.ndarray, size: int, may_mask: bool = False) -> Place:
    """Past the end of LDS a chip reads zeros. Here only the offsets that Tensile masks lanes with do."""
    lanes = w.lanes & (offsets >> 16 != _MASKED >> 16) if may_mask else w.lanes
    return Place(w.lds, w.lds.locate(w.block, offsets, size, lanes), lanes)


def _locators(
    statement: Statement, address: Operand, pair: str | None = None, size: int = 0
) -> list[Locator]:
    """One, or two for the instructions that take two offsets in units of their size."""
    read, is_read = io.raw_reader(statement, address), statement.name.startswith("ds_read")

    def at(offset: int) -> Locator:
        return lambda w, size: in_lds(w, wide(read(w) + np.uint32(offset)), size, is_read)

    if not pair:
        return [at(statement.number("offset"))]
    return [at(statement.number(f"offset{i}") * size * (64 if "st64" in pair else 1)) for i in range(2)]


def _transposed(data: np.ndarray, bits: int) -> np.ndarray:
    """Each 16 lanes have read the rows of a matrix 16 elements wide, and each lane gets a column."""
    elements = nibbles(data) if bits == 4 else data.view(f"u{bits // 8}")
    columns = elements.reshape(len(data), 4, -1, 16).transpose(0, 1, 3, 2).reshape(elements.shape)
    return columns[..., ::2] | columns[..., 1::2] << 4 if bits == 4 else columns.view(np.uint8)


@instruction(r"ds_read(2|2st64)?_(\w+?)(?:_tr_b(4|8|16))?")
def _read(statement: Statement, pair: str | None, suffix: str, transposed_bits: str | None) -> Step:
    width, (result, address) = Width.parse(suffix), statement.operands
    locators = _locators(statement, address, pair, width.size)
    unpack = access.unpacker(statement, result, width)

    def step(w: Waves) -> None:
        if transposed_bits and (w.lanes != w.lanes[:, :1]).any():
            raise Unsupported("what a transposing read gives with inactive lanes")
        parts = []
        for locate in locators:
            place = locate(w, width.size)
            w.waits.check_lds(place.addresses, place.lanes)
            parts.append(access.load(place, width.size))
        data = np.concatenate(parts, axis=2) if pair else parts[0]
        unpack(w, _transposed(data, int(transposed_bits)) if transposed_bits else data)

    return step


@instruction(r"ds_write(2|2st64)?_(\w+)")
def _write(statement: Statement, pair: str | None, suffix: str) -> Step:
    width, (address, *data) = Width.parse(suffix), statement.operands
    packers = [access.packer(statement, operand, width) for operand in data]
    parts = list(zip(_locators(statement, address, pair, width.size), packers, strict=True))

    def step(w: Waves) -> None:
        for locate, pack in parts:
            access.store(locate(w, width.size), pack(w))

    return step


@instruction(
    r"ds_((?:pk_)?(?:add|sub|min|max|and|or|xor|inc|dec|\w+xchg|cmpst|cmpstore))(_rtn)?_(b?[fuib]\d\d)"
)
def _atomic(statement: Statement, name: str, returns: str | None, kind: str) -> Step:
    atomic, operands = Atomic.parse(f"{_ATOMIC_NAMES.get(name, name)}_{kind}"), list(statement.operands)
    result = operands.pop(0) if returns else None
    address, *data = operands
    (locate,) = _locators(statement, address)
    return atomic.step(statement, locate, data[::-1] if name == "cmpst" else data, result)


def _crossbar(statement: Statement, move: io.Reader) -> Step:
    result = statement.operands[0]
    statement.loaded, write = result.registers, io.words_writer(result)
    return lambda w: write(w, move(w))


@instruction(r"ds_(b?)permute_b32")
def _permute(statement: Statement, pulls: str) -> Step:
    address, data = (io.raw_reader(statement, operand) for operand in statement.operands[1:])
    offset = statement.number("offset")

    def move(w: Waves) -> np.ndarray:
        partners = (wide(address(w)) + offset) // 4 % w.width
        if pulls:
            return gather(data(w) * w.lanes, partners)
        pushed = np.zeros(w.lanes.shape, np.uint32)
        pushed[w.lanes.nonzero()[0], partners[w.lanes]] = data(w)[w.lanes]
        return pushed

    return _crossbar(statement, move)


@instruction(r"ds_swizzle_b32")
def _swizzle(statement: Statement) -> Step:
    pattern = statement.modifiers.pop("offset", "").removeprefix("swizzle")
    mode, *arguments = re.findall(r"\w+", pattern) or [""]
    lane = np.arange(statement.machine.width)
    if mode == "BITMASK_PERM":  # from the top bit down: set to 0, set to 1, preserve or invert
        choices = {"0": lane & 0, "1": lane | 31, "p": lane, "i": ~lane}
        sources = sum((choices[how] & 16 >> i for i, how in enumerate(arguments[0])), lane & 32)
    elif mode in _SWIZZLES:
        sources = _SWIZZLES[mode](lane, *map(int, arguments))
    else:
        raise Unsupported("this swizzle")
    data = io.raw_reader(statement, statement.operands[1])
    return _crossbar(statement, lambda w: (data(w) * w.lanes)[:, sources])
