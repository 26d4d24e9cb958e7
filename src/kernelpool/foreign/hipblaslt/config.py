"""A `custom.config` block, completed from the names of Tensile's own kernels and of their arguments."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kernelpool.errors import ManifestError
from kernelpool.foreign import yamltext
from kernelpool.foreign.yamltext import Key, Text

KEY = "custom.config"
_METADATA = re.compile(r"^---\r?$(.*?)(?:^\.\.\.\r?$|\Z)", re.MULTILINE | re.DOTALL)
# As in Cijk_Alik_Bljk_BBS: how A and B lie, then the types of the inputs, the output and the arithmetic.
_NAMED_PROBLEM = re.compile(r"Cijk_A(ilk|lik)_B(ljk|jlk)_(F8N?|I8|[HBSD])([HBSD])[SD]_")
_NAMED_TILE = re.compile(r"_MT(\d+)x(\d+)x(\d+)")
# Tensile's names for its arguments, where the semantic is not the same with a capital.
_SEMANTICS = {
    **{f"SizesFree{axis}": f"SizeFree{axis}" for axis in range(4)},
    **{name: f"Address{name}" for name in "ABCDE"},
    **{f"activation{name}": "ActivationArg" for name in ("Alpha", "Beta", "Gamma", "Delta")},
    "SizesSum0": "SizeSum",
    "Gemm info": "GemmInfo",
    "kernel info": "TensileInternalArg0",
    "kernel info0": "TensileInternalArg0",
    "kernel info1": "TensileInternalArg1",
    "internalArgs": "TensileInternalArg0",
    "numWG": "NumWorkGroups",
    "bias": "AddressBias",
    "activationType": "ActivationTypeArg",
    "dstD": "AddressTD",
    "AddressWS": "AddressWorkspace",
    "skGrid": "SKGrid",
    "skTiles": "SKTilesAndSplit",
    "skExtraIters": "SKExtraIters",
}
_HEADER = ("GemmInfo", "TensileInternalArg0", "TensileInternalArg1", "NumWorkGroups")


class Slot(NamedTuple):
    semantic: str
    type: str
    padding: int
    which: int  # its `index`
    place: str


@dataclass(frozen=True)
class Config:
    text: Text
    name: str  # the kernel's

    def get[T](self, kind: type[T], *key: str | int, default: T | None = None) -> T:
        """A value under `custom.config`. Without a default it is required."""
        return self._at(kind, (KEY, *key), default)

    def has(self, *key: str) -> bool:
        return (KEY, *key) in self.text.lines

    def fault(self, message: str, *key: str | int) -> ManifestError:
        return ManifestError(f"{self.text.place(KEY, *key)}: {message}")

    def sizes(self, *key: str) -> list[int]:
        found = self.get(list, *key)
        if len(found) != 3 or not all(type(size) is int and 0 < size < 1 << 20 for size in found):
            raise self.fault(f"{key[-1]} must be three positive numbers", *key)
        return found

    def problem[T](self, kind: type[T], field: str, default: T | None = None) -> T:
        if not self.has("ProblemType") and (named := _NAMED_PROBLEM.search(self.name)):
            fields: dict[str, Any] = {"TransposeA": named[1] == "lik", "TransposeB": named[2] == "jlk"}
            fields |= {"DataType": named[3], "DestDataType": named[4]}
            default = fields.get(field, default)
        return self.get(kind, "ProblemType", field, default=default)

    @property
    def is_described(self) -> bool:
        return self.has("CustomKernel", "args")

    @property
    def macrotile(self) -> list[int]:
        if self.has("CustomKernel", "macrotile") or self.is_described:
            return self.sizes("CustomKernel", "macrotile")
        if named := _NAMED_TILE.search(self.name):
            return [max(int(size), 1) for size in named.groups()]
        if len(self.get(list, "MatrixInstruction")) != 9:
            raise self.fault("the macrotile cannot be told from fewer than nine numbers", "MatrixInstruction")
        m, n, _, blocks, blocks_m, tiles_m, tiles_n, waves_m, waves_n = (
            max(self.get(int, "MatrixInstruction", index), 1) for index in range(9)
        )
        return [
            m * blocks_m * tiles_m * waves_m,
            n * max(blocks // blocks_m, 1) * tiles_n * waves_n,
            self.get(int, "DepthU"),
        ]

    @property
    def threads(self) -> list[int]:
        if self.is_described:
            return self.sizes("CustomKernel", "threads")
        return [self._at(int, ("amdhsa.kernels", 0, ".max_flat_workgroup_size"), None)]

    @property
    def slots(self) -> list[Slot]:
        if not self.is_described:
            return self._inferred_slots()
        keys = [
            ("CustomKernel", "args", index) for index in range(len(self.get(list, "CustomKernel", "args")))
        ]
        return [
            Slot(
                self.get(str, *key, "semantic"),
                self.get(str, *key, "type"),
                self.get(int, *key, "padding", default=0),
                self.get(int, *key, "index", default=0),
                self.text.place(KEY, *key),
            )
            for key in keys
        ]

    def _inferred_slots(self) -> list[Slot]:
        args, slots = ("amdhsa.kernels", 0, ".args"), []
        for index in range(len(self._at(list, args, None))):
            key = (*args, index)
            name, size = self._at(str, (*key, ".name"), None), self._at(int, (*key, ".size"), None)
            semantic = _SEMANTICS.get(name, name[:1].upper() + name[1:])
            is_address = self._at(str, (*key, ".value_kind"), "") == "global_buffer"
            kind = "address" if is_address else f"uint{8 * size}"
            slots.append(Slot(semantic, kind, padding=0, which=0, place=self.text.place(*key)))
        # Some versions of Tensile list the header after the sizes, though the kernel reads it first.
        has_header = any(slot.semantic == "GemmInfo" for slot in slots)
        return sorted(slots, key=lambda slot: not (has_header and slot.semantic in _HEADER))

    def _at[T](self, kind: type[T], key: Key, default: T | None) -> T:
        value: Any = self.text.data
        try:
            for step in key:
                value = value[step]
        except (LookupError, TypeError):
            if default is None:
                raise ManifestError(
                    f"{self.text.place(*key)}: {'.'.join(map(str, key))} is missing"
                ) from None
            return default
        if kind in (bool, int) and isinstance(value, int) and abs(value) < 1 << 32:  # 0 and 1 stand for truth
            return kind(value)  # type: ignore[call-arg]
        if kind is str and not isinstance(value, list | dict):
            return str(value)  # type: ignore[return-value]
        if not isinstance(value, kind) or kind is int:
            raise ManifestError(f"{self.text.place(*key)}: {key[-1]} must be of type {kind.__name__}")
        return value


def metadata_block(content: str) -> re.Match[str] | None:
    return _METADATA.search(content, max(content.find(".amdgpu_metadata"), 0))


def read(path: Path, content: str) -> Config | None:
    if not (f"\n{KEY}:" in content and (block := metadata_block(content))):
        return None
    text = yamltext.parse(block[1], str(path), content.count("\n", 0, block.start()) + 1)
    return Config(text, path.stem) if (KEY,) in text.lines else None
