"""`custom.config`, on our own kernels, and on hipBLASLt's if KERNELPOOL_TEST_TENSILE names their folder."""

import functools
import os
import random
import re
from pathlib import Path

import pytest
import yaml

from kernelpool.build.languages import hip
from kernelpool.errors import KernelpoolError
from kernelpool.foreign import files
from kernelpool.foreign.hipblaslt import load
from kernelpool.foreign.hipblaslt.semantics import _reciprocal
from kernelpool.foreign.hipblaslt.writer import with_config
from kernelpool.isa import codeobject
from kernelpool.isa.disassemble import disassemble
from kernelpool.manifest import Launch, Source
from kernelpool.manifest.expression import evaluate

HALF_TN = {
    "OperationType": "GEMM",
    "DataType": "h",
    "DestDataType": "h",
    "TransposeA": 1,
    "TransposeB": False,
}
PLAIN = (
    "DebugPattern Padding:uint64 AddressD AddressA AddressB Alpha:float16 Beta:float32 SizeFree0 SizeSum "
    "StrideA0Bytes StrideB0 StrideD0 DebugPattern StrideA1:int64 StrideB1:int64 StrideD1:int64"
)
AITER_HEAD = "AddressD AddressC AddressB AddressA Alpha Beta"
AITER, TENSILE = (os.environ.get(f"KERNELPOOL_TEST_{name}") for name in ("AITER", "TENSILE"))


def tensile_test(semantics, grid, problem=HALF_TN, macrotile=(64, 1, 1), threads=64, slot=0, **parameters):
    """Writes the Tensile test that describes k.s. With `slot`, each argument is padded to that size."""
    args = []
    for name, _, kind in (word.partition(":") for word in semantics.split()):
        is_address = name.startswith("Address")
        args.append({"type": kind or ("address" if is_address else "uint32"), "semantic": name})
        args[-1] |= {"padding": slot - (8 if is_address else 4)} if slot else {}
    kernel = {
        "name": "k",
        "args": args,
        "macrotile": list(macrotile),
        "threads": [threads, 1, 1],
        "grid": grid.split(),
    }
    forks = [{"CustomKernel": [kernel]}, *({name: [value]} for name, value in parameters.items())]
    Path("test.yaml").write_text(
        yaml.safe_dump({"BenchmarkProblems": [[problem, {"ForkParameters": forks}]]})
    )


def write_source(image):
    """Without a target or a version, as hipBLASLt keeps its sources."""
    text = disassemble(codeobject.parse(image)).text
    Path("k.s").write_text(re.sub(r"(?m)^\.amd(gcn_target|hsa_code_object_version).*\n", "", text))


@functools.cache
def compiled(**constants):
    source = Source("hip", str(Path(__file__).with_name("column_major.hip")), "", constants)
    return hip.compile_launch(Launch(source, (), ()), None, "gfx942").image


def test_a_block_is_written_from_a_tensile_test_and_the_kernel_passes(cli):
    write_source(compiled())
    tensile_test(PLAIN, "TilesX TilesY Batch", AssertSummationElementMultiple=2)
    before = Path("k.s").read_text()
    assert cli("kernel", "add", "k.s", "--tensile", "test.yaml", "--dry-run").startswith("custom.config:")
    assert Path("k.s").read_text() == before
    cli("kernel", "add", "k.s", "--tensile", "test.yaml", "--origin", "us")
    assert "already has" in cli("kernel", "add", "k.s", "--tensile", "test.yaml", fails=True)
    assert re.search(r"gemm\.k +us +1\.0\.0", cli("kernel", "list"))
    printed = cli("kernel", "run", "k")
    assert "b=2" in printed and "k=2 " in printed and "k=1 " not in printed


def test_a_source_keeps_its_windows_line_ends(cli):
    write_source(compiled())
    Path("k.s").write_text(Path("k.s").read_text(), newline="\r\n")
    tensile_test(PLAIN, "TilesX TilesY Batch")
    assert "gemm.k" in cli("kernel", "add", "k.s", "--tensile", "test.yaml")
    assert b"\n" not in Path("k.s").read_bytes().replace(b"\r\n", b"")


def test_split_k_goes_through_the_workspace(cli):
    write_source(compiled(SPLIT_K=1))
    tensile_test(
        "AddressD AddressA AddressB SizeFree0 SizeSum StrideCK SplitK", "TilesX TilesYGSU One", GlobalSplitU=4
    )
    cli("kernel", "add", "k.s", "--tensile", "test.yaml")
    assert "sum_splits" in cli("kernel", "run", "k", "--shape", "m=3 n=70 k=37 dtype=fp16", "--arguments")


def test_what_cannot_be_supplied_is_refused_by_name(cli, edit):
    write_source(compiled())
    tensile_test(PLAIN, "TilesX TilesY Batch")
    cli("kernel", "add", "k.s", "--tensile", "test.yaml")
    edit("k.s", "StrideB0", "RNDSeed", "AddressD", "AddressAmaxOut")
    printed, lines = cli("kernel", "validate", "k.s", fails=True), Path("k.s").read_text().split("\n")
    refused = re.findall(r"k\.s:(\d+): the semantic (\w+) cannot be supplied", printed)
    assert [name for line, name in refused if name in lines[int(line) - 1]] == ["AddressAmaxOut", "RNDSeed"]


def test_damaged_blocks_give_clear_errors(cli):
    write_source(compiled())
    tensile_test(PLAIN, "TilesX TilesY Batch", GlobalSplitU=2, AssertFree0ElementMultiple=8)
    cli("kernel", "add", "k.s", "--tensile", "test.yaml")
    whole, generator = Path("k.s").read_text(), random.Random(0)
    whole = whole[whole.index(".amdgpu_metadata") : whole.index("amdhsa.kernels")]
    words = list(re.finditer(r"\w+|\[.*?\]|\{.*?\}", whole))
    for _ in range(600):
        word, other = (
            generator.choice(words),
            generator.choice(["[]", "{}", "null", "-1", "0", "1e9", "F4", "I8", "9" * 30]),
        )
        Path("k.s").write_text(whole[: word.start()] + other + whole[word.end() :])
        try:
            files.load(Path("k.s"))
        except KernelpoolError as error:
            assert "k.s" in str(error)


@pytest.mark.parametrize("cus", [1, 7, 304])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (70, 130, 1031), (4103, 4103, 1031), (64 * 19, 64 * 16, 64)]
)
def test_stream_k_shares_out_every_step_once(cus, m, n, k):
    write_source(compiled())
    semantics = "AddressWorkspace AddressFlags ItersPerTile TotalIters "
    semantics += "SKItersPerWG SKGrid SKTilesAndSplit SKExtraIters"
    tensile_test(semantics, "StreamKNoBatch One One", macrotile=(64, 64, 32))
    [kernel] = load(Path("k.s"), with_config(Path("k.s"), Path("test.yaml"), "us", "", "")[1])
    facts, [launch] = {"m": m, "n": n, "k": k, "b": 1, "cus": cus}, kernel.launches
    steps, total, each, blocks, shared, extra = (evaluate(arg.value, facts) for arg in launch.args[2:])
    tiles = -(-m // 64) * -(-n // 64)
    assert (steps, total) == (-(-k // 32), tiles * steps)
    assert 0 < blocks == evaluate(launch.grid[0], facts) <= cus
    assert each * blocks + extra == shared * steps and each > 0 and extra < blocks
    assert (tiles - shared) % blocks == 0
    sizes = [(evaluate(space.bytes, facts), space.starts) for space in kernel.workspace]
    assert sizes == [(blocks * 64 * 64 * 4, "any"), (blocks * 4, "zero")]


def test_division_constants_divide():
    generator = random.Random(0)
    for divisor in [1, 2, 3, 7, 64, *(generator.randrange(1, 1 << 20) for _ in range(200))]:
        number, shift = (evaluate(text, {"d": divisor}) for text in _reciprocal("d"))
        for value in (0, divisor - 1, divisor, generator.randrange(1 << 31), (1 << 31) - 1):
            assert number < 1 << 32
            assert (value * number >> 32) + value * (shift >> 31) >> (shift & 0x7FFFFFFF) == value // divisor


@pytest.mark.skipif(not AITER, reason="KERNELPOOL_TEST_AITER is not set")
@pytest.mark.parametrize("kind", ["bf16", "mxfp4"])
def test_aiter_s_kernels_as_hipblaslt_describes_them(cli, kind):
    if kind == "bf16":
        file, problem = "bf16gemm/bf16gemm_bf16_tn_256x256.co", {"DataType": "b", "DestDataType": "b"}
        strides, tail = (
            "Stride{0}0Bytes Stride{0}1",
            "SplitK OutputBF16 AddressBias ConstantZero AddressSynchronizer",
        )
        shape = "m=256 n=512 k=192"
    else:
        file = "f4gemm/f4gemm_bf16_per1x32Fp4_BpreShuffle_256x256.co"
        problem = {
            "DataType": "F4",
            "DestDataType": "b",
            "SwizzleTensorA": True,
            "MXBlockA": 32,
            "MXBlockB": 32,
        }
        strides = "Stride{0}0 Stride{0}1"
        tail = (
            "AddressMXScaleB AddressMXScaleA StrideScaleB0 StrideScaleB1 StrideScaleA0 StrideScaleA1 SplitK"
        )
        shape = "m=256 n=512 k=512 w_layout=shuffled w_scale_layout=shuffled x_scale_layout=shuffled"
    write_source(Path(AITER, "hsa", "gfx950", file).read_bytes())
    semantics = f"{AITER_HEAD} {' '.join(map(strides.format, 'DCBA'))} SizeFree1 SizeFree0 SizeSum {tail}"
    multiples = {f"AssertFree{axis}ElementMultiple": 256 for axis in (0, 1)}
    tensile_test(semantics, "TilesX TilesY One", HALF_TN | problem, (256, 256, 64), 256, 16, **multiples)
    cli("kernel", "add", "k.s", "--tensile", "test.yaml")
    assert "passed" in cli("kernel", "run", "k", "--shape", shape)


@pytest.mark.skipif(not TENSILE, reason="KERNELPOOL_TEST_TENSILE is not set")
@pytest.mark.parametrize(
    ("pattern", "shape"),
    [
        (
            "*HHS*triple_buffer.s",
            "m=19 n=144 k=256 b=2 dtype=fp16",
        ),  # version 0, its header listed out of order
        ("*BBS*MT256x224x64*14_DTVA.s", "m=448 n=512 k=128 bias=1"),  # version 1
        ("*F8BS*MT256x256x128*16_DTVA.s", "m=256 n=512 k=128 q=fp8fnuz bias=1"),  # version 2
        ("*BBS*MT16x16x128*GSUM*_2.s", "m=19 n=48 k=512"),  # split-K in one kernel, with no ProblemType
    ],
)
def test_tensile_s_own_kernels_give_no_argument_list(cli, pattern, shape):
    [path] = Path(TENSILE).glob(pattern)
    assert "passed" in cli("kernel", "run", path, "--shape", shape)
