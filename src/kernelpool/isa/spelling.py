"""Source text that assembles to exactly the bytes that an instruction or a descriptor came from.

Where LLVM's encoding differs, a `; xor MASK` note gives the bits to flip. Raw words are the last resort.
"""

import functools
import re
import struct
from collections.abc import Iterable, Sequence

from kernelpool.isa import descriptor, elf, llvm
from kernelpool.isa.decode import INVALID, Instruction
from kernelpool.isa.descriptor import Descriptor
from kernelpool.isa.source import LLVM_PLACE
from kernelpool.isa.targets import Dialect

_REMEMBERED_INSTRUCTIONS = 1 << 19
_SLOT = 32
_PACKED_FLOAT = re.compile(r"v_pk_(add|mul|fma)_f32 ")
_MOST_CDNA_SGPRS = 102
_SPELLINGS: dict[Dialect, dict[bytes, str]] = {}


def spell(instructions: Iterable[Instruction], dialect: Dialect) -> dict[bytes, str]:
    """A line for each of the instructions, and for others seen before, by their bytes."""
    known = _SPELLINGS.setdefault(dialect, {})
    if len(known) > _REMEMBERED_INSTRUCTIONS:
        known.clear()
    new = list({each.raw: each for each in instructions if each.raw not in known}.values())
    valid = [each for each in new if each.mnemonic != INVALID]
    known |= {each.raw: f"\t{words(each.raw)}" for each in new}
    texts = [_acceptable(each, dialect) for each in valid]
    for each, text, encoded in zip(valid, texts, _encode(texts, dialect), strict=True):
        if len(encoded) == each.size:
            known[each.raw] = f"\t{text}{_xor_note(encoded, each.raw)}"
        else:
            known[each.raw] += f" ; {each.text}"
    return known


def words(data: bytes) -> str:
    if len(data) % 4:
        return ".byte " + ", ".join(f"{byte:#04x}" for byte in data)
    return f"{INVALID} " + ", ".join(f"{word:#010x}" for (word,) in struct.iter_unpack("<I", data))


def descriptor_block(name: str, original: Descriptor, dialect: Dialect) -> str | None:
    """The `.amdhsa_kernel` block, or None if LLVM refuses its fields."""
    raw = bytearray(original.raw)
    raw[descriptor.ENTRY_OFFSET] = bytes(8)  # the link fills it in
    body = _descriptor_body(bytes(raw), dialect)
    return body and f".amdhsa_kernel {name}\n{body}"


@functools.lru_cache(maxsize=4096)
def _descriptor_body(raw: bytes, dialect: Dialect) -> str | None:
    decoded = Descriptor(raw, dialect.arch)
    # The count of scalar registers leaves out VCC and the like, for which LLVM makes room itself.
    sgprs = descriptor.GFX12_SGPRS
    if decoded.sgprs:
        sgprs = min(decoded.sgprs - descriptor.RESERVED_SGPRS, _MOST_CDNA_SGPRS)
    fields = {"next_free_vgpr": decoded.vgprs, "accum_offset": decoded.accum_offset, "next_free_sgpr": sgprs}
    fields |= decoded.fields
    if dialect.version < 5:
        del fields["uses_dynamic_stack"]
    lines = "".join(f"\t.amdhsa_{name} {value}\n" for name, value in fields.items() if value is not None)
    body = f"{lines}.end_amdhsa_kernel"
    sections, errors = _assemble(f".rodata\n.amdhsa_kernel k\n{body}\n", dialect)
    return None if errors else body + _xor_note(sections[".rodata"], raw)


def _acceptable(instruction: Instruction, dialect: Dialect) -> str:
    """The text, reworded where LLVM would refuse what it printed or would shorten it."""
    text, raw = instruction.text, instruction.raw
    if instruction.mnemonic == "s_set_vgpr_msb":  # the high byte only records the mode before
        return f"s_set_vgpr_msb {raw[0]:#x}"
    if dialect.arch == "gfx1250" and _PACKED_FLOAT.match(text) and "op_sel" not in text:
        sources = instruction.operands.split(", ")[1:]
        if any(source.startswith("s") for source in sources):  # which have no high half on this chip
            halves = ",".join("0" if source.startswith("s") else "1" for source in sources)
            registers, separator, modifiers = text.partition(" neg_")
            return f"{registers} op_sel_hi:[{halves}]{separator}{modifiers}"
    literal = int.from_bytes(raw[4:], "little", signed=True)
    if len(raw) == 8 and 0x80 <= raw[3] < 0xB0 and -16 <= literal <= 64:  # scalar, and could have been inline
        # LLVM shortens even `lit(-1)`, but not what it must leave for the layout to work out.
        return ", ".join(f"(.-.)+{part}" if part == str(literal) else part for part in text.split(", "))
    return text


def _xor_note(encoded: bytes, wanted: bytes) -> str:
    mask = int.from_bytes(encoded, "little") ^ int.from_bytes(wanted, "little")
    return f" ; xor {mask:#x}" if mask else ""


def _encode(texts: Sequence[str], dialect: Dialect) -> list[bytes]:
    """Each instruction's bytes, or none for one that LLVM refuses or crashes on."""
    if not texts:
        return []
    # Each has a slot of its own, where a 1 and then zeros show where it ends.
    source = "".join(f"{text}\n.long 1\n.p2align 5, 0\n" for text in texts)
    try:
        sections, errors = _assemble(f".text\n{source}", dialect)
    except llvm.LlvmCrash:
        sections, errors = {}, ("",)
    if not errors:
        slots = (sections[".text"][start : start + _SLOT] for start in range(0, _SLOT * len(texts), _SLOT))
        return [slot.rstrip(b"\0")[:-1] for slot in slots]
    refused = {(int(place[1]) - 2) // 3 for error in errors if (place := LLVM_PLACE.match(error))}
    if refused & set(range(len(texts))):
        rest = iter(_encode([text for index, text in enumerate(texts) if index not in refused], dialect))
        return [b"" if index in refused else next(rest) for index in range(len(texts))]
    half = len(texts) // 2
    return [*_encode(texts[:half], dialect), *_encode(texts[half:], dialect)] if half else [b""]


def _assemble(source: str, dialect: Dialect) -> tuple[dict[str, bytes], tuple[str, ...]]:
    data, errors = llvm.assemble(source, dialect)
    if errors:
        return {}, errors
    file = elf.Elf(data)
    return {file.names[index]: file.content(index) for index in file.indices(elf.SHT_PROGBITS)}, ()
