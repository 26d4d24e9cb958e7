"""Code that Triton compiled, against torch. The compiler is the oracle for lane layouts and operand forms."""

import pytest
import torch
import triton
import triton.language as tl
from emulator import triton_samples as samples
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from kernelpool.emulator import DEFAULT_BUDGET
from kernelpool.emulator.launch import Function, Geometry
from kernelpool.emulator.memory import Buffer
from kernelpool.isa import codeobject
from kernelpool.target import AMD_ARCHS
from kernelpool.tuner.worker import Worker

pytestmark = pytest.mark.parametrize("arch", AMD_ARCHS)
# Triton 3.6 keeps the fp8 conversions of the first AMD chip that a process compiles for.
WORKERS = {arch: Worker() for arch in AMD_ARCHS}
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def run(arch, kernel, grid, *args, options=None, **constants):
    """Hints are given where they hold, as Triton's own launcher gives them."""
    values = [arg.data_ptr() if torch.is_tensor(arg) else arg for arg in args]
    types = [mangle_type(arg) if torch.is_tensor(arg) else "i32" for arg in args]
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    hints = {(i,): [["tt.divisibility", 16]] for i, value in enumerate(values) if value % 16 == 0}
    for (i,), hint in hints.items():
        hint += [["tt.pointer_range", 32]] * torch.is_tensor(args[i])
    width = 32 if arch == "gfx1201" else 64
    entry, target = kernel.__name__, GPUTarget("hip", arch, width)

    def compiled(report):
        source = ASTSource(getattr(samples, entry), signature, constants, hints)
        result = triton.compile(source, target=target, options=options)
        return result.asm["hsaco"], result.metadata.name, result.metadata.num_warps, result.metadata.shared

    image, name, warps, shared = WORKERS[arch].call(compiled, seconds=300)
    code = codeobject.parse(image)
    packed = bytearray(code.kernels[name].kernarg_size)
    for place, value in zip(code.kernels[name].args, values, strict=False):
        packed[place.offset : place.offset + place.size] = value.to_bytes(place.size, "little")
    geometry = Geometry(grid, (warps * width,), shared)
    buffers = [
        Buffer(f"tensor {i}", a.data_ptr(), a.nbytes) for i, a in enumerate(args) if torch.is_tensor(a)
    ]
    Function(code, name).launch(geometry, bytes(packed), buffers, DEFAULT_BUDGET)


def fp8_of(arch):
    return torch.float8_e4m3fnuz if arch == "gfx942" else torch.float8_e4m3fn


def assert_same(found, expected):
    torch.testing.assert_close(found.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "sizes", "tile"),
    [
        (torch.bfloat16, (70, 80, 208), (64, 64, 64)),
        (torch.float16, (19, 23, 41), (16, 16, 32)),
        (torch.float32, (20, 32, 48), (32, 32, 16)),
        (torch.int8, (40, 48, 160), (32, 32, 64)),
        ("fp8", (40, 48, 272), (32, 32, 128)),
        ("fp8", (16, 16, 256), (16, 16, 128)),
    ],
    ids=str,
)
def test_matmul_of_small_integers_is_exact(arch, dtype, sizes, tile):
    (m, n, k), (bm, bn, bk) = sizes, tile
    x, w = (torch.randint(-8, 9, (rows, k)).to(fp8_of(arch) if dtype == "fp8" else dtype) for rows in (m, n))
    kinds = (torch.int32, tl.int32) if dtype == torch.int8 else (torch.float32, tl.float32)
    out, grid = torch.empty(m, n, dtype=kinds[0]), (triton.cdiv(m, bm), triton.cdiv(n, bn))
    run(arch, samples.matmul, grid, x, w, out, m, n, k, BM=bm, BN=bn, BK=bk, ACC=kinds[1])
    assert_same(out, x.double() @ w.double().T)


def test_the_last_block_of_a_split_sums_the_others(arch):
    (m, n, k), splits = (5, 48, 208), 3
    x, w = (torch.randint(-8, 9, (rows, k)).bfloat16() for rows in (m, n))
    out, partial, counter = torch.empty(m, n), torch.empty(splits, m, n), torch.zeros(3, dtype=torch.int32)
    run(arch, samples.split_matmul, (3, splits), x, w, out, partial, counter, m, n, k, B=16, SPLITS=splits)
    assert_same(out, x.double() @ w.double().T)
    assert not counter.any()


@pytest.mark.parametrize(
    ("left", "size"), [("e2m1", 32), ("e2m1", 16), ("e4m3", 32), ("e4m3", 16), ("bf16", 32)]
)
def test_scaled_matmul(arch, left, size):
    if arch != "gfx950" and left != "bf16":
        pytest.skip("only gfx950 has scaled matrix instructions")
    k = 256

    def fp4():
        codes = torch.randint(0, 16, (size, k))
        return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8), FP4_VALUES[codes]

    def scales():
        codes = torch.randint(125, 130, (size, k // 32), dtype=torch.uint8)
        return codes, torch.exp2(codes.double() - 127).repeat_interleave(32, 1)

    (x, x_values), (w, w_values), (x_scale, x_factors), (w_scale, w_factors) = (
        fp4(),
        fp4(),
        scales(),
        scales(),
    )
    if left == "bf16":
        x, x_factors = x_values.bfloat16(), 1
    elif left == "e4m3":
        x = x_values.to(torch.float8_e4m3fn)
    out = torch.empty(size, size)
    run(arch, samples.scaled_matmul, (1,), x, w, x_scale, w_scale, out, k, B=size, BK=128, X=left)
    assert_same(out, (x_values.double() * x_factors) @ (w_values * w_factors).T)


@pytest.mark.parametrize("wide", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_fp8_conversions(arch, wide):
    codes = torch.arange(256, dtype=torch.uint8).view(fp8_of(arch))
    codes = codes[codes.float().isfinite()]
    widened = torch.empty(len(codes), dtype=wide)
    run(arch, samples.convert, (1,), codes, widened, len(codes), B=1024)
    assert_same(widened, codes)
    values = (torch.randn(2048) * torch.logspace(-3, 1.5, 2048)).to(wide)
    narrowed = torch.empty(2048, dtype=fp8_of(arch))
    run(arch, samples.convert, (2,), values, narrowed, 2048, B=1024)
    assert_same(narrowed, values.to(fp8_of(arch)))


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_to_sixteen_bits(arch, half):
    values, out = torch.randn(1008) * torch.logspace(-9, 6, 1008), torch.empty(1008, dtype=half)
    run(arch, samples.convert, (1,), values, out, 1008, B=1024)
    assert_same(out, values.to(half))


def test_float_functions(arch):
    a, b = torch.randn(2, 301) * 3
    out = torch.empty(16, 301)
    run(arch, samples.functions, (2,), a, b, out, 301, B=256)
    a, b = a.double(), b.double()
    size = a.abs()
    expected = (
        a.exp(), size.log(), a.erf(), a.sigmoid(), size.sqrt(), size.rsqrt(), a / b, a.floor(), a.ceil(),
        a.sin(), a.cos(), a.clamp(-1, 1), a.exp2(), size.sqrt(), a.maximum(b), (a - b).where(a > b, a * b),
    )  # fmt: skip
    torch.testing.assert_close(out.double(), torch.stack(expected), rtol=1e-6, atol=1e-7)


def test_division_is_correctly_rounded_over_the_whole_range(arch):
    a, b = torch.randint(-(1 << 31), 1 << 31, (2, 20000)).int().view(torch.float32)
    special = torch.tensor([0, -0.0, float("inf"), float("nan"), 1e-45, 3e38])
    a[:36], b[:36] = torch.cartesian_prod(special, special).T
    out = torch.empty_like(a)
    run(arch, samples.divide, (20,), a, b, out, len(a), B=1024)
    assert_same(out, a / b)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.int8, torch.int16, torch.int32, torch.int64], ids=str
)
def test_arithmetic(arch, dtype):
    a, b = torch.randint(-11, 12, (2, 592)).to(dtype)
    out = torch.empty(9, 592, dtype=dtype)
    run(arch, samples.arithmetic, (2,), a, b, out, 592, B=512)
    expected = (
        a + b, a - b, a * b, a.minimum(b), a.maximum(b), a.abs(), a.where(a < b, -b), b.where(a == b, a + a),
        a * b + a,
    )  # fmt: skip
    assert_same(out, torch.stack(expected))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integer_division_and_shifts(arch, dtype):
    most = torch.iinfo(dtype).max
    a, b = torch.randint(-most, most, (2, 301), dtype=dtype) >> torch.randint(0, 28, (2, 301)).to(dtype)
    b |= 1
    out = torch.empty(7, 301, dtype=dtype)
    run(arch, samples.integers, (2,), a, b, out, 301, B=256)
    quotient, sevenths = (a.div(divisor, rounding_mode="trunc") for divisor in (b, 7))
    uniform = quotient[0] + a[1].fmod(b[1])
    expected = quotient, a.fmod(b), sevenths, a >> (b & 7), a << (b & 7), (a & b) ^ ~(a | 5), a + uniform
    assert torch.equal(out, torch.stack(expected))


def test_reductions_across_lanes_and_waves(arch):
    x = torch.randn(7, 101).bfloat16()
    softmax, normed, argmax = torch.empty(7, 101), torch.empty(7, 101), torch.empty(7, dtype=torch.int32)
    run(arch, samples.row_statistics, (2,), x, softmax, normed, argmax, 7, 101, R=4, C=128)
    torch.testing.assert_close(softmax, x.float().softmax(1))
    torch.testing.assert_close(normed, torch.nn.functional.rms_norm(x.float(), (101,), eps=1e-6))
    assert_same(argmax, x.argmax(1))


def test_sort_scan_and_histogram(arch):
    ids = torch.randint(0, 16, (256,), dtype=torch.int32)
    ordered, running, counts = torch.empty_like(ids), torch.empty_like(ids), torch.empty_like(ids[:16])
    run(arch, samples.routing, (1,), ids, ordered, running, counts, B=256, BINS=16)
    assert_same(ordered, ids.sort().values)
    assert_same(running, ids.cumsum(0))
    assert_same(counts, ids.bincount(minlength=16))


def test_atomics_on_shared_addresses(arch):
    # Nothing negative: on CDNA 3 and 4, Triton 3.6 merges a wave's signed maxima with `v_max_u32`.
    index, x = torch.randint(0, 20, (400,), dtype=torch.int32), torch.randint(0, 99, (400,)).float()
    total, largest = torch.zeros(20), torch.zeros(20, dtype=torch.int32)
    run(arch, samples.scatter, (2,), index, x, total, largest, 400, B=256)
    assert_same(total, torch.zeros(20).index_add(0, index, x))
    assert_same(largest, torch.zeros(20).scatter_reduce(0, index.long(), x, "amax"))


def test_a_block_that_spins_lets_the_others_run(arch):
    flags, out = torch.zeros(4, dtype=torch.int32), torch.zeros(4, dtype=torch.int32)
    run(arch, samples.relay, (4,), flags, out, LAST=3)
    assert out.tolist() == [4, 3, 2, 1]
