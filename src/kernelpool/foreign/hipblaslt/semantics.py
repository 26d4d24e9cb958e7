"""What each of hipBLASLt's argument semantics and grid keywords is, as an expression over a call.

hipBLASLt is column-major, so its A is our w, its B our x, its Free0 our n and its Free1 our m.
"""

import re
from functools import cached_property

from kernelpool.foreign.hipblaslt.config import Config
from kernelpool.manifest import Workspace
from kernelpool.problem import DTYPE_BYTES

_DTYPES = {
    "s": "fp32",
    "d": "fp64",
    "h": "fp16",
    "b": "bf16",
    "i8": "int8",
    "f8": "fp8",
    "f8n": "fp8fnuz",
    "f4": "mxfp4",
}
_OPS = {"int8": "a8w8", "fp8": "a8w8", "fp8fnuz": "a8w8", "mxfp4": "a4w4"}
_TYPE_NUMBERS = {"fp32": 0, "fp64": 1, "fp16": 4, "bf16": 7}  # Tensile's DataType
_PERSISTENT = (
    "StreamKNoBatch",
    "PersistentGrid",
    "PersistentNoBatch",
    "StreamKWithBatch",
    "PersistentWithBatch",
)
PARTIALS, FLAGS = "partials", "flags"
_FLAG_BYTES_PER_BLOCK = 256  # a word for each wave and batch of stores


class Launching:
    """One kernel's way of being launched."""

    def __init__(self, config: Config, arch: str) -> None:
        self.config, self.tile, self.slots = config, config.macrotile, config.slots
        self.semantics = {slot.semantic for slot in self.slots}
        self.dtype, self.out = self._dtype("DataType", arch), self._dtype("DestDataType", arch)
        for field in ("DataTypeA", "DataTypeB"):
            if config.has("ProblemType", field) and self._dtype(field, arch) != self.dtype:
                raise config.fault(
                    f"no op takes a {field} that differs from the DataType", "ProblemType", field
                )
        if self.out not in _TYPE_NUMBERS:
            raise config.fault(f"no op gives {self.out}", "ProblemType", "DestDataType")
        self.op = _OPS.get(self.dtype, "gemm")
        self.version = config.get(int, "InternalSupportParams", "KernArgsVersion")
        is_x_flipped, is_w_flipped = (
            config.problem(bool, "TransposeB"),
            not config.problem(bool, "TransposeA"),
        )
        self.transposed = "x" * is_x_flipped + "w" * is_w_flipped
        self.batch = "1" if self.op == "a4w4" else "b"
        self.is_stream_k = "SKItersPerWG" in self.semantics
        # Older kernels say only by their name that they must be split, and how the splits are added up.
        is_named_split = not config.has("ProblemType") and bool(re.search("_GSUM_|^CustomGSUs_", config.name))
        splits = config.get(int, "GlobalSplitU", default=2 if is_named_split else 1)
        self.splits = 1 if self.is_stream_k else max(splits, 1)
        algorithm = config.get(str, "GlobalSplitUAlgorithm", default="")
        is_one_kernel = algorithm == "MultipleBufferSingleKernel" or (
            is_named_split and "AddressTD" in self.semantics
        )
        self.needs_reduction = self.splits > 1 and not is_one_kernel

    @cached_property
    def keywords(self) -> list[str]:
        if self.config.is_described:
            return [self.config.get(str, "CustomKernel", "grid", axis) for axis in range(3)]
        return ["StreamKNoBatch", "One", "One"] if self.is_stream_k else ["TilesX", "TilesYGSU", "Batch"]

    @cached_property
    def grid(self) -> list[str]:
        x, y, blocks = f"cdiv(n, {self.tile[0]})", f"cdiv(m, {self.tile[1]})", self._blocks
        sizes = {
            "One": "1",
            "TilesX": x,
            "TilesY": y,
            "Batch": self.batch,
            "TilesXY": f"{x} * {y}",
            "TilesYGSU": f"{y} * {self.splits}",
            "TilesXYBatch": self._tiles,
            "ComputeUnits": "cus",
            "TilesXYBatchGSU": f"{self._tiles} * {self.splits}",
            **{name: f"{blocks} * {self.batch}" if "With" in name else blocks for name in _PERSISTENT},
        }
        for axis, keyword in enumerate(self.keywords):
            if keyword not in sizes:
                raise self.config.fault(
                    f"the grid keyword {keyword} is not supported", "CustomKernel", "grid", axis
                )
        grid = [sizes[keyword] for keyword in self.keywords]
        return [" * ".join(grid)] if "NumWorkGroups" in self.semantics and self.version >= 1 else grid

    @property
    def workspace(self) -> list[Workspace]:
        each = self.config.get(int, "CustomKernel", "workspaceSizePerElemC", default=0) or 4
        tile = self.tile[0] * self.tile[1] * each
        if self.is_stream_k:
            return [
                Workspace(PARTIALS, f"{tile} * {self._blocks}"),
                Workspace(FLAGS, f"4 * {self._blocks}", "zero"),
            ]
        if self.splits == 1:
            return []
        partials = Workspace(PARTIALS, f"{tile * self.splits} * {self._tiles}")
        flags = Workspace(FLAGS, f"{_FLAG_BYTES_PER_BLOCK} * {self._tiles}", "zero")
        return [partials] if self.needs_reduction else [partials, flags]

    @cached_property
    def addresses(self) -> dict[str, str]:
        spaces = {space.name: space.name for space in self.workspace}
        result = PARTIALS if self.splits > 1 else "out"
        found = {"AddressA": "w", "AddressB": "x", "AddressC": result, "AddressD": result, "AddressTD": "out"}
        # Null is how hipBLASLt itself says that a call has none of these.
        found |= {
            "AddressScaleAlphaVec": "0",
            "DebugBuffer": "0",
            "AddressBias": "bias" if self.takes_bias else "0",
        }
        found["AddressWorkspace"] = spaces.get(PARTIALS, "0")
        found |= dict.fromkeys(
            ("AddressSynchronizer", "AddressFlags", "Synchronizer"), spaces.get(FLAGS, "0")
        )
        kind = {"a4w4": "MXScale", "a8w8": "Scale"}.get(self.op)
        return found | ({f"Address{kind}A": "w_scale", f"Address{kind}B": "x_scale"} if kind else {})

    @property
    def takes_bias(self) -> bool:
        return "AddressBias" in self.semantics and self.op != "a4w4" and not self.needs_reduction

    def scalars(self, which: int) -> dict[str, str]:
        """`which` is the argument's `index`."""
        sizes = ["n", "m", self.batch, "k"]
        values = {f"SizeFree{axis}": size for axis, size in enumerate(sizes)}
        values |= {"SizeSum": "k", "SizeSumDiv2": "k // 2", "SizeSum1": self.batch, "SizeSum2": "m"}
        values |= self._strides() | self._internal_words() | (self._stream_k() if self.is_stream_k else {})
        if 0 <= which < len(sizes):
            values["MagicNumberSize"], values["MagicShiftSize"] = _reciprocal(sizes[which])
        values |= {
            "Alpha": "1",
            "Beta": "0",
            "ConstantOne": "1",
            "ConstantZero": "0",
            "Padding": "0",
            "GemmInfo": "1",
            "GemmCount": "1",
            "NumWorkGroups": " * ".join(self.grid),
            "ComputeUnits": "cus",
            "OutputBF16": str(int(self.out == "bf16")),
            "BiasType": str(_TYPE_NUMBERS[self.out]),
            "SplitK": str(self.splits.bit_length() - 1),
            "StrideCK": "n * m" if self.splits > 1 else "0",
            # No activation, one bias for every batch, and no batch that starts at an offset.
            **dict.fromkeys(
                ("ActivationTypeArg", "ActivationArg", "StrideBias", "FactorDim", "GSUSync"), "0"
            ),
            **{f"BatchOffset{name}": "0" for name in "ABCD"},
        }
        if self.semantics & {"PersistentGrid", "ItersPerTile"}:
            values |= {"PersistentGrid": self._blocks, "ItersPerTile": self._steps}
        return values

    @property
    def _tiles(self) -> str:
        return f"cdiv(n, {self.tile[0]}) * cdiv(m, {self.tile[1]}) * {self.batch}"

    @property
    def _steps(self) -> str:
        return f"cdiv(k, {self.tile[2]})"

    @property
    def _blocks(self) -> str:
        """Of a persistent launch. They wait for each other, so there are no more than can run at once."""
        if not set(self.keywords) & set(_PERSISTENT):
            return f"({self._tiles})"
        return f"min(cus, {self._tiles} * {f'cdiv({self._steps}, 4)' if self.is_stream_k else 1})"

    def _stream_k(self) -> dict[str, str]:
        tiles, steps, blocks = f"({self._tiles})", self._steps, self._blocks
        # Each block takes an even share of these tiles' steps, and then whole tiles.
        shared = f"min({blocks} + {tiles} % {blocks}, {tiles})"
        values = {"TotalIters": f"{tiles} * {steps}", "SKGrid": blocks, "SKTilesAndSplit": shared}
        values |= {
            "SKItersPerWG": f"{shared} * {steps} // {blocks}",
            "SKExtraIters": f"{shared} * {steps} % {blocks}",
        }
        if "SKTilesAndSplit" not in self.semantics:  # the plainest form shares out every tile's steps
            values["SKItersPerWG"] = f"cdiv({tiles} * {steps}, {blocks})"
        row = f"cdiv(n, {self.tile[0]})"
        plane = f"{row} * cdiv(m, {self.tile[1]})"
        for name, divisor in (
            ("ItersPerTile", steps),
            ("ProblemNumGroupTiles0", row),
            ("ProblemNumGroupTiles0By1", plane),
        ):
            number, values[f"MagicShift{name}"] = _reciprocal(divisor)
            values |= {f"MagicNumber{name}": number, f"MagicNum{name}": number}
        return values

    def _strides(self) -> dict[str, str]:
        """In elements. Every tensor is packed, so they follow from the sizes."""
        leading = {
            "A": "n" if "w" in self.transposed else "k",
            "B": "m" if "x" in self.transposed else "k",
            "C": "n",
            "D": "n",
        }
        whole = {"A": "n * k", "B": "m * k", "C": "m * n", "D": "m * n"}
        values: dict[str, str] = {}
        for name, step in leading.items():
            dtype = self.dtype if name in "AB" else "fp32" if self.splits > 1 else self.out
            in_bytes = f"{step} // 2" if dtype == "mxfp4" else f"{step} * {DTYPE_BYTES[dtype]}"
            values |= {f"Stride{name}0": step, f"Stride{name}1": whole[name], f"Stride{name}0Bytes": in_bytes}
        for name in "AB" if self.op == "a4w4" else "":
            values |= {f"StrideScale{name}0": "k // 32", f"StrideScale{name}1": f"{whole[name]} // 32"}
        return values

    def _internal_words(self) -> dict[str, str]:
        """The split, the order of the tiles, and no staggering of K."""
        config = self.config
        maps = config.get(bool, "InternalSupportParams", "SupportCustomWGM", default=True)
        mapping = min(max(config.get(int, "WorkGroupMapping", default=8), 1), 255) * maps
        first = self.splits | (mapping << 8 if self.version == 0 else 0)
        second = f"cus << 22 | {1 << 16 | mapping}" if self.version >= 2 and maps else str(mapping)
        return {
            **dict.fromkeys(("InternalArgs", "TensileInternalArg0"), str(first)),
            **dict.fromkeys(("InternalArgs1", "TensileInternalArg1"), second),
        }

    def _dtype(self, field: str, arch: str) -> str:
        code = self.config.problem(str, field, self.config.problem(str, "DataType")).lower()
        if code not in _DTYPES:
            raise self.config.fault(f"no op takes the {field} {code.upper()}", "ProblemType", field)
        # Before there was F8N, F8 meant the chip's own flavour.
        return "fp8fnuz" if (code, arch) == ("f8", "gfx942") else _DTYPES[code]


def _reciprocal(divisor: str) -> tuple[str, str]:
    """A number and a shift by which a kernel divides: (high word of n * number + n) >> shift."""
    power = f"next_pow2({divisor})"
    return f"(({power} - {divisor}) << 32) // ({divisor}) + 1", f"1 << 31 | log2({power})"
