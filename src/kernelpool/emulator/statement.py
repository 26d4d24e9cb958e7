"""One instruction's text, taken apart."""

import functools
import re
from dataclasses import dataclass, field, replace

from kernelpool.emulator.errors import Stop
from kernelpool.emulator.waves import EXEC, M0, SCALARS, SCC, TTMP, VCC
from kernelpool.isa.decode import Instruction
from kernelpool.isa.effects import DUAL
from kernelpool.isa.targets import is_cdna

SHARED_APERTURE, PRIVATE_APERTURE = 1 << 48, 2 << 48
_SPECIAL = {
    "flat_scratch": (102, 2),
    "flat_scratch_lo": (102, 1),
    "flat_scratch_hi": (103, 1),
    "vcc": (VCC, 2),
    "vcc_lo": (VCC, 1),
    "vcc_hi": (VCC + 1, 1),
    "m0": (M0, 1),
    "exec": (EXEC, 2),
    "exec_lo": (EXEC, 1),
    "exec_hi": (EXEC + 1, 1),
    "src_scc": (SCC, 1),
}
# GFX12's spellings, to those of CDNA.
_RENAMES = {
    r"(_e32|_e64|_sdwa|_dpp)+$": "",
    r"^v_dual_": "v_",
    r"_(num|nc)_": "_",
    r"^s_(add|addk|sub)_co_(?!ci)": r"s_\1_",
    r"^s_add_co_ci_": "s_addc_",
    r"^s_sub_co_ci_": "s_subb_",
    r"^v_add_co_ci_": "v_addc_co_",
    r"^v_sub(rev)?_co_ci_": r"v_subb\1_co_",
    r"^v_mad_co_": "v_mad_",
    r"_not1_": "n2_",
    r"_not0_": "n1_",
    r"^v_s_": "v_",
    r"_2addr_stride64": "2st64",
    r"_2addr": "2",
    r"^ds_load": "ds_read",
    r"^ds_store(?!xchg)": "ds_write",
}
_TOKEN = re.compile(r"(?:[^\s,(\[]|\([^)]*\)|\[[^\]]*\])+")
_REGISTER = re.compile(r"(v|a|s|ttmp)(?:(\d+)|\[(\d+):(\d+)\])(\.[lh])?")
_WRAPPED = re.compile(r"(neg|abs|sext)\((.*)\)|(\|)(.*)\||(-)([^\d].*)")
_FLAGS = {"clamp", "offen", "idxen", "lds", "gds", "tfe", "row_mirror", "row_half_mirror", "high"}
# They steer caches, which are not modelled.
_CACHE_POLICY = {"glc", "slc", "dlc", "scc", "sc0", "sc1", "nt", "nv", "scope", "th"}


@dataclass(frozen=True)
class Machine:
    """What a kernel's descriptor fixes for every instruction."""

    arch: str
    width: int
    register_limits: dict[str, int]
    flushes: bool  # fp32 denormals
    may_saturate: bool  # MODE.FP16_OVFL is set at the start, or an instruction may set it

    @property
    def is_cdna(self) -> bool:
        return is_cdna(self.arch)


@dataclass(frozen=True)
class Operand:
    text: str
    file: str = ""  # "v" or "s"; anything else has only its text
    index: int = 0
    count: int = 1
    half: str = ""  # "l" or "h" of a 32-bit register; "" where the instruction does not say
    neg: bool = False
    abs: bool = False
    sext: bool = False
    indexed: bool = False  # M0 is added to `index`

    @property
    def rows(self) -> slice:
        return slice(self.index, self.index + self.count)

    @property
    def registers(self) -> range:
        """Numbered across both files."""
        first = self.index + SCALARS * (self.file == "v")
        return range(first, first + self.count) if self.file else range(0)


@dataclass
class Statement:
    """Whoever builds it takes the modifiers it understands; one that is left over is refused."""

    name: str
    operands: list[Operand]
    modifiers: dict[str, str]
    machine: Machine
    instruction: Instruction
    loaded: range = range(0)  # registers that it fills only when a wait says so
    used: dict[int, str] = field(default_factory=dict)  # registers that no load may still be filling

    def flag(self, name: str) -> bool:
        return self.modifiers.pop(name, None) is not None

    def number(self, name: str, default: int = 0) -> int:
        return int(self.modifiers.pop(name, str(default)), 0)

    def bits(self, name: str, default: int = 0) -> list[int]:
        """A modifier such as `op_sel:[0,1]`, padded to four entries."""
        given = [int(bit) for bit in re.findall(r"\d+", self.modifiers.pop(name, ""))]
        return given + [default] * (4 - len(given))

    def use(self, operand: Operand) -> Operand:
        self.used.update(dict.fromkeys(operand.registers, operand.text))
        return operand

    def special(self, name: str) -> Operand:
        """`vcc` or `exec` at the wave's width, `scc` or `m0`."""
        if name in ("vcc", "exec") and self.machine.width == 32:
            name += "_lo"
        return _operand("src_scc" if name == "scc" else name, self.machine)


def parse(instruction: Instruction, machine: Machine) -> list[Statement]:
    """One, or the two halves of a dual-issue instruction."""
    if "/*" in instruction.text or ";" in instruction.text:  # LLVM's remark on an operand
        raise Stop("an operand is not valid for this instruction")
    statements = []
    for text in instruction.text.split(DUAL):
        mnemonic, *tokens = _TOKEN.findall(text)
        statement = Statement(_cdna_name(mnemonic), [], {}, machine, instruction)
        for token in tokens:
            key, colon, value = token.partition(":")
            if key in _CACHE_POLICY:
                continue
            if key in _FLAGS or (colon and key.isidentifier()):
                statement.modifiers[key] = value
            else:
                statement.operands.append(_operand(token, machine))
        statements.append(statement)
    return statements


@functools.cache
def _cdna_name(mnemonic: str) -> str:
    for pattern, replacement in _RENAMES.items():
        mnemonic = re.sub(pattern, replacement, mnemonic)
    return mnemonic


def _operand(text: str, machine: Machine) -> Operand:
    if wrapped := _WRAPPED.fullmatch(text):
        how, inner = (group for group in wrapped.groups() if group is not None)
        operand = _operand(inner, machine)
        if how == "sext":
            return replace(operand, sext=True)
        return replace(operand, neg=True) if how in ("neg", "-") else replace(operand, abs=True)
    if text in _SPECIAL:
        return Operand(text, "s", *_SPECIAL[text])
    if not (register := _REGISTER.fullmatch(text)):
        return Operand(text)
    file, first = register[1], int(register[2] or register[3])
    count, half = int(register[4] or first) - first + 1, (register[5] or "")[1:]
    if file in ("s", "ttmp"):
        return Operand(text, "s", first + TTMP * (file == "ttmp"), count)
    limits = machine.register_limits
    if first + count > limits[file]:
        raise Stop(f"{text} is beyond the {limits[file]} `{file}` registers that the descriptor allocates")
    # Accumulation registers lie above the others, in the same file.
    return Operand(text, "v", first + (limits["v"] if file == "a" else 0), count, half)
