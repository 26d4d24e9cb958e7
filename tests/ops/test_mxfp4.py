"""The two MXFP4 GEMMs, against ml_dtypes' own e2m1 and e8m0."""

import random
import re
import subprocess

import ml_dtypes
import numpy as np
import pytest
import torch
import triton

import kernelpool as kp
from kernelpool.build import build
from kernelpool.errors import ManifestError
from kernelpool.kernels.gemm_a16w4.operands import Operands
from kernelpool.manifest.matcher import refusal
from kernelpool.problem import parse_problem
from kernelpool.runtime import catalogue
from kernelpool.runtime.choose import why_not
from kernelpool.runtime.device import device_at
from kernelpool.runtime.settings import local
from kernelpool.runtime.site import example_site
from kernelpool.target import Target
from kernelpool.tuner.gate import Gate

H100 = Target("sm_90", "H100", 132)
GPU_FAMILIES = ["skinny", "hopper", "tiled"]
LARGE = (512, 8192)  # M and N at which Hopper's first guess is the persistent kernel
FAMILIES_AND_SIZES = [("skinny", 8, 256), ("hopper", 40, 256), ("hopper", *LARGE), ("tiled", 40, 256)]
# Between them they take every path. The sizes leave ragged edges all round, and an odd number of steps.
PERSISTENT = [
    ("a16w4", "m=2300 n=4104 k=1056 bias=1", "bm=256:bn=128:share=2"),
    ("a16w4", "m=70 n=104 k=32 w_layout=paired", "bm=80:bn=128"),
    ("a16w4", "m=300 n=328 k=4128 dtype=fp16 bias=1", "bm=192:bn=192:split=3"),
    ("a4w4", "m=4100 n=1032 k=1056", "bm=128:bn=192:swap=1"),
    ("a4w4", "m=1100 n=200 k=160 w_layout=paired out=fp16", "bm=256:bn=128:split=2:swap=1"),
    ("a4w4", "m=1100 n=4104 k=96 w_layout=paired", "bm=144:bn=128"),
    ("a4w4", "m=1100 n=392 k=160", "bm=112:bn=128:swap=1"),
    ("a4w4", "m=1100 n=392 k=160", "bm=192:bn=128:split=2:swap=1"),
    ("a16w4", "m=300 n=328 k=1056 dtype=fp16", "bm=104:bn=128"),
    ("a16w4", "m=2300 n=2056 k=2080 bias=1", "bm=256:bn=128:pieces=3"),
    ("a16w4", "m=600 n=4104 k=4128 dtype=fp16", "bm=160:bn=192:pieces=1"),
]


def decoded(data, scale):
    codes = np.stack([data.cpu().numpy() & 15, data.cpu().numpy() >> 4], -1).reshape(*scale.shape, 32)
    factors = scale.cpu().numpy().view(ml_dtypes.float8_e8m0fnu).astype(float)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(float) * factors[..., None]
    return torch.from_numpy(values).flatten(-2).to(data.device)


def operand(*shape, place="cpu"):
    """Sums of their products are exact in fp32."""
    *rows, k = shape
    data = torch.randint(256, (*rows, k // 2), dtype=torch.uint8, device=place)
    return data, torch.randint(126, 129, (*rows, k // 32), dtype=torch.uint8, device=place)


def integers(*shape, place="cpu", dtype=torch.bfloat16):
    return torch.randint(-3, 4, shape, device=place).to(dtype)


def surrounded(values, before, after):
    """The values as a view of a wider tensor whose other bytes are all ones: NaN, as a float or a scale."""
    whole = values.new_empty((*values.shape[:-1], before + values.shape[-1] + after))
    whole.view(torch.uint8).fill_(255)
    return whole[..., before : before + values.shape[-1]].copy_(values)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected.to(found.dtype), rtol=0, atol=0, equal_nan=True)


def check_shapes(place, cases, margins):
    torch.manual_seed(0)
    for index, (m, n, k) in enumerate(cases):
        margin, dtype = margins[index % len(margins)], torch.float16 if index % 3 == 2 else torch.bfloat16
        w, w_scale = operand(n, k, place=place)
        weights = decoded(w, w_scale).T
        w, w_scale = kp.prepack(w) if index % 2 else surrounded(w, *margin), surrounded(w_scale, 1, 2)
        x, bias = integers(m, k, place=place, dtype=dtype), integers(n, place=place, dtype=dtype)
        out = surrounded(x.new_zeros(m, n), *margin)
        assert kp.gemm_a16w4(surrounded(x, *margin), w, w_scale, bias, out=out) is out
        assert_same(out, x.double() @ weights + bias)
        assert out._base.isnan().sum() == out._base.numel() - out.numel()
        x, x_scale = operand(m, k, place=place)
        found = kp.gemm_a4w4(
            surrounded(x, *margin), w, surrounded(x_scale, 2, 1), w_scale, out_dtype=torch.float32
        )
        assert_same(found, decoded(x, x_scale) @ weights)


def every_code_and_scale(place, m, n):
    """Row e of w has every code, at every place in a group, under the scale byte e. x picks single values."""
    codes = (torch.arange(16)[:, None] + torch.arange(32)).flatten() % 16
    w = (codes[0::2] | codes[1::2] << 4).to(place, torch.uint8).repeat(256, 1)
    w_scale = torch.arange(256, device=place).to(torch.uint8)[:, None].repeat(1, 16)
    w[253:255] &= 0x99  # larger codes would be beyond fp32
    # A warp takes one way for all its rows, so after the first 256, sixteen neighbours have the same scale.
    rows = torch.cat([torch.arange(256), torch.arange(n - 256) // 16 % 256])
    w, w_scale = w[rows], w_scale[rows]
    return w, w_scale, torch.eye(512, device=place)[torch.randperm(512)[:m]]


def check_every_code_and_scale(place, m, n=256):
    w, w_scale, picks = every_code_and_scale(place, m, n)
    for packed in (w, kp.prepack(w)):
        for dtype, size in ((torch.bfloat16, 1.0), (torch.float16, 2.0**-24), (torch.float16, 2047.0)):
            x = (size * picks).to(dtype)
            assert_same(kp.gemm_a16w4(x, packed, w_scale), x.double() @ decoded(w, w_scale).T)


def test_awkward_shapes_and_layouts(place):
    check_shapes(place, [(1, 1, 32), (3, 67, 352), (17, 40, 96), (70, 101, 160)], [(0, 0), (16, 16), (1, 2)])


def test_every_code_under_every_scale(place):
    check_every_code_and_scale(place, 16)


def test_native_instructions_agree_at_the_ends_of_the_scales():
    with kp.emulate("gfx950"):
        check_every_code_and_scale("cpu", 16)
        check_shapes("cpu", [(3, 67, 352)], [(0, 0)])


@pytest.mark.parametrize(
    "tiling", ["bm=8:bn=64:bk=256:stages=4:parts=4:split=2", "bm=256:bn=128:bk=128:stages=3"]
)
def test_the_tiles_of_x_start_hoppers_shared_memory(tiling):
    """The kernel's own TMA loads assume so. Anything that Triton put before them would add to the total."""
    manifest = catalogue.find(f"a16w4.hopper:{tiling}:layout=paired")
    t = {"parts": 1} | {name: int(value) for name, value in (pair.split("=") for pair in tiling.split(":"))}
    of_triton = build(manifest, "sm_90").manifest.launches[0].shared - manifest.launches[0].shared
    assert of_triton == 2 * t["stages"] * t["parts"] * t["bm"] * t["bk"]


def persistent(problem, tiling):
    operands = "".join(f":{name}={value}" for name, value in Operands.of(problem).parameters.items() if value)
    return catalogue.find(f"{problem.op}.hopper:persistent=1:{tiling}{operands}")


@pytest.mark.parametrize(("op", "sizes", "tiling"), PERSISTENT)
def test_the_compiler_keeps_what_the_persistent_kernel_relies_on(op, sizes, tiling, tmp_path):
    manifest = persistent(parse_problem(op, sizes), tiling)
    (binary := tmp_path / "kernel.cubin").write_bytes(build(manifest, "sm_90").images[-1])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", binary]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", listing).groups())
    # With fewer registers than it shares out, a block would wait for them for ever.
    assert registers == manifest.launches[-1].source.options["maxnreg"] and stack <= 64
    products = re.findall(r"HGMMA.*", listing)
    assert 2 * sum("gsb0" in product for product in products) == len(products) > 0, "they are serialised"


@pytest.mark.parametrize(
    "name",
    [
        "a16w4.hopper:persistent=1:bm=208:bn=192",
        "a16w4.hopper:persistent=1:bm=136:bn=128:split=2",
        "a16w4.hopper:persistent=1:bm=128:bn=128:swap=1",
        "a16w4.hopper:persistent=1:bm=128:bn=128:split=0",
        "a16w4.hopper:persistent=1:bm=128:bn=128:pieces=-1",
        "a16w4.hopper:persistent=1:bm=128:bn=128:split=2:pieces=1",
        "a4w4.hopper:persistent=1:bm=128:bn=128:x=mxfp4:out=fp32",
        "a16w4.hopper:bm=8:bn=64:bk=256:stages=4:repair=1:layout=paired",
    ],
)
def test_a_tiling_that_would_be_wrong_is_no_kernel(name):
    with pytest.raises(ManifestError, match="there is no kernel"):
        catalogue.find(name)


@pytest.mark.parametrize("rest", ["k=512", "k=512 w_layout=paired", "k=512 dtype=fp16", "k=736 dtype=fp16"])
def test_the_large_cases_below_reach_the_persistent_kernel(rest):
    problem = parse_problem("a16w4", f"m={LARGE[0]} n={LARGE[1]} {rest}")
    assert ":persistent=1:" in next(catalogue.members("hopper", problem, H100)).name


def test_hoppers_first_guess_accepts_any_packed_problem():
    rng = random.Random(0)
    for _ in range(40):
        op, extra = rng.choice(
            [("a16w4", "dtype=fp16"), ("a16w4", "bias=1"), ("a4w4", "out=fp32"), ("a4w4", "")]
        )
        m, n, groups = (round(2 ** rng.uniform(0, most)) for most in (14, 12, 9))
        layout = rng.choice(["", "w_layout=paired"])
        problem = parse_problem(op, f"m={m} n={n * rng.choice([1, 8])} k={32 * groups} {extra} {layout}")
        facts = example_site(problem, H100).facts
        assert refusal(next(catalogue.members("hopper", problem, H100)), facts) is None, problem


def device_with(family):
    device = device_at(torch.device("cuda", 0))
    if not catalogue.runs_on("a16w4", family, device.target):
        pytest.skip(f"{family} does not run on this GPU")
    return device


def forced(family):
    device_with(family)
    return kp.force(family)


@pytest.mark.gpu
@pytest.mark.parametrize("family", GPU_FAMILIES)
def test_each_family_on_awkward_shapes(family):
    rows = (1, 7, 3, 8) if family == "skinny" else (1, 33, 7, 300)
    with forced(family):
        check_shapes("cuda", zip(rows, (1, 264, 101, 520), (32, 2880, 1184, 4128), strict=True), [(16, 16)])


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "m", "n"), FAMILIES_AND_SIZES)
def test_each_family_on_every_code_and_scale(family, m, n):
    with forced(family):
        check_every_code_and_scale("cuda", m, n)


@pytest.mark.gpu
@pytest.mark.parametrize("repair", [0, 1])
def test_teams_decode_every_code_and_scale_either_way(repair):
    device_with("hopper")
    with kp.force(f"a16w4.hopper:bm=32:bn=64:bk=128:stages=4:parts=4:repair={repair}"):
        w, w_scale, picks = every_code_and_scale("cuda", 32, LARGE[1])
        assert_same(kp.gemm_a16w4(picks.bfloat16(), w, w_scale), picks.double() @ decoded(w, w_scale).T)


def scales_far_apart(m, n, groups):
    """Each group of w has any scale from 2^-25 to 2^15, or 2^-127, and x makes up for it."""
    torch.manual_seed(0)
    w, w_scale = operand(n, 32 * groups, place="cuda")
    exponents = torch.randint(-24, 15, (groups,), device="cuda")
    x = integers(m, groups, 32, place="cuda", dtype=torch.float32) * 2.0 ** (-10.0 - exponents)[:, None]
    x, w_scale = x.flatten(1).half(), (w_scale + exponents).to(torch.uint8)
    w_scale[::3, ::4] = 0
    return x, w, w_scale


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "m", "n"), FAMILIES_AND_SIZES)
def test_fp16_x_meets_scales_far_apart_within_a_row(family, m, n):
    x, w, w_scale = scales_far_apart(m, n, 23)
    with forced(family):
        assert_same(kp.gemm_a16w4(x, w, w_scale), x.double() @ decoded(w, w_scale).T)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "tiling",
    ["bm=256:bn=128:share=2", "bm=192:bn=192:split=3", "bm=160:bn=192:pieces=1", "bm=104:bn=128"],
)
def test_one_warp_may_fall_behind_to_add_what_it_left_out(tiling):
    """There are several rounds of tiles, each ending in half a slot, and most warps meet nothing unusual."""
    x, w, w_scale = scales_far_apart(1100, 4104, 21)
    w_scale[torch.arange(4104) % 97 > 2] = 0
    device_with("hopper")
    with kp.force(f"a16w4.hopper:persistent=1:{tiling}:x=fp16:out=fp16"):
        assert_same(kp.gemm_a16w4(x, w, w_scale), x.double() @ decoded(w, w_scale).T)


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "sizes", "tiling"), PERSISTENT)
def test_every_path_of_the_persistent_kernel_passes_the_gate(op, sizes, tiling):
    problem = parse_problem(op, sizes)
    Gate(problem, device_with("hopper")).check(persistent(problem, tiling))


@pytest.mark.gpu
@pytest.mark.parametrize("split", [3, 4])
def test_the_parts_of_k_are_added_in_one_order_for_every_row(split):
    """Overlapping tiles must agree bit for bit. Here two parts cancel, and would swallow any added before."""
    torch.manual_seed(0)
    w, w_scale = (tensor.repeat(1, split) for tensor in operand(328, 128, place="cuda"))
    part = integers(1, 128, place="cuda")
    x = torch.cat([part * 2**30, part * -(2**30), *[part] * (split - 2)], 1).repeat(300, 1)
    device_with("hopper")
    with kp.force(f"a16w4.hopper:persistent=1:bm=192:bn=128:split={split}"):
        assert_same(kp.gemm_a16w4(x, w, w_scale), x.double() @ decoded(w, w_scale).T)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", ["m=5 n=200 k=4128", "m=40 n=264 k=2080 w_layout=paired"])
def test_every_kernel_passes_the_gate(sizes):
    problem, device = parse_problem("a16w4", sizes), device_at(torch.device("cuda", 0))
    gate = Gate(problem, device)
    for kernel in catalogue.kernels_for(problem, device.target):
        if not why_not(kernel, gate.site, local.settings):
            gate.check(kernel)


@pytest.mark.gpu
@pytest.mark.parametrize("family", GPU_FAMILIES)
def test_weights_past_2_to_the_31_bytes(family):
    n, k = (1 << 18) + 64, 1 << 14
    w, w_scale = operand(n, k, place="cuda")
    x = integers(2, k, place="cuda")
    with forced(family):
        assert_same(kp.gemm_a16w4(x, w, w_scale)[:, -80:], x.double() @ decoded(w[-80:], w_scale[-80:]).T)


def test_leading_dimensions_and_torchs_own_dtypes(place):
    (x, x_scale), (w, w_scale) = operand(2, 3, 64, place=place), operand(5, 64, place=place)
    expected = decoded(x, x_scale) @ decoded(w, w_scale).T
    typed = [t.view(torch.float4_e2m1fn_x2) for t in (x, w)] + [
        t.view(torch.float8_e8m0fnu) for t in (x_scale, w_scale)
    ]
    assert_same(kp.gemm_a4w4(*typed), expected)
    swapped = [t.transpose(0, 1) if t.ndim == 3 else t for t in typed]
    assert_same(kp.gemm_a4w4(*swapped), expected.transpose(0, 1))
    wide = decoded(x, x_scale).bfloat16()
    assert_same(kp.gemm_a16w4(wide.transpose(0, 1), typed[1], typed[3]), expected.transpose(0, 1))
    assert_same(kp.gemm_a16w4(wide[0, 0], w, w_scale), expected[0, 0])


@pytest.mark.parametrize("shape", [(0, 4, 32), (3, 0, 32), (3, 4, 0)])
def test_empty_sizes(place, shape):
    m, n, k = shape
    (x, x_scale), (w, w_scale), bias = (
        operand(m, k, place=place),
        operand(n, k, place=place),
        integers(n, place=place),
    )
    for weights in (w, kp.prepack(w)):
        assert_same(kp.gemm_a4w4(x, weights, x_scale, w_scale), torch.zeros(m, n, device=place))
        assert_same(kp.gemm_a16w4(integers(m, k, place=place), weights, w_scale, bias), bias.expand(m, n))


def test_gradients_reach_x_and_the_bias():
    w, w_scale = operand(5, 64)
    x, bias, gradient = integers(2, 3, 64).requires_grad_(), integers(5).requires_grad_(), integers(2, 3, 5)
    kp.gemm_a16w4(x, kp.prepack(w), w_scale, bias).backward(gradient)
    assert_same(x.grad, gradient.double() @ decoded(w, w_scale))
    assert_same(bias.grad, gradient.sum((0, 1)))


def test_compiles_whole_with_a_dynamic_row_count():
    w, w_scale = kp.prepack(*operand(8, 64))

    def layers(x):
        data, scale = kp.quantize(x, "mxfp4")
        return kp.gemm_a4w4(data, w, scale, w_scale) + kp.gemm_a16w4(x, w, w_scale)

    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (integers(3, 64), integers(7, 64)):
        assert_same(compiled(x), layers(x))


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        ({"x": torch.zeros(2, 64)}, TypeError, "x must be"),
        ({"x": integers(2, 32)}, ValueError, "differ in K"),
        ({"w": torch.zeros(4, 32, dtype=torch.int8)}, TypeError, "w must be"),
        ({"w": torch.zeros(4, 24, dtype=torch.uint8)}, ValueError, "multiple of 32"),
        ({"w": torch.zeros(1, 4, 32, dtype=torch.uint8)}, ValueError, "w must be"),
        ({"w": None}, TypeError, "w must be"),
        ({"w_scale": torch.ones(4, 2)}, TypeError, "w_scale must be"),
        ({"w_scale": torch.ones(2, 4, dtype=torch.uint8)}, ValueError, "w_scale must have shape"),
        ({"bias": integers(3)}, ValueError, "bias must have shape"),
    ],
)
def test_bad_arguments_are_named(change, error, named):
    w, w_scale = operand(4, 64)
    with pytest.raises(error, match=named):
        kp.gemm_a16w4(**{"x": integers(2, 64), "w": w, "w_scale": w_scale, **change})
