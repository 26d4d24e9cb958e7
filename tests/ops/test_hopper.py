import math
import random
import re
import subprocess

import pytest
import torch
import triton

from kernelpool.build import build
from kernelpool.kernels.common.hopper.geometry import Tiling, geometry_of
from kernelpool.kernels.common.hopper.manifest import manifest, size_args
from kernelpool.kernels.common.matmul.manifest import Operands
from kernelpool.manifest.expression import evaluate
from kernelpool.manifest.matcher import refusal
from kernelpool.problem import parse_problem
from kernelpool.runtime import catalogue
from kernelpool.runtime.device import best_devices
from kernelpool.runtime.site import example_site
from kernelpool.target import Target
from kernelpool.tuner.gate import Gate

H100 = Target("sm_90", "H100", 132)
# Between them they take every path. The sizes give a block several tiles, and ragged edges all round.
CASES = [
    ("a8w8", "bias=1", Tiling(8, 64, swap=1, split=6, resident=2)),
    ("a8w8", "b=2 q=int8 bias=1", Tiling(256, 128, 2, share_x=2, buffers=2)),
    ("a8w8", "per_tensor=x", Tiling(128, 128, 2, split=3, share_w=2, tight=1)),
    ("blockscale", "m=37", Tiling(128, 128, 2, share_x=4, buffers=2, box=16)),
    ("blockscale", "b=2", Tiling(256, 128, 2, share_x=2, buffers=2, halves=1, tight=1)),
    ("a8w8", "bias=1", Tiling(256, 128, 2, buffers=4, halves=1)),
    ("blockscale", "out=fp32 column_scales=1", Tiling(192, 128, 3, share_w=2, buffers=2, tight=1)),
    ("blockscale", "out=fp16", Tiling(64, 192, swap=1, share_x=4, resident=2, buffers=1)),
    ("blockscale", "b=2", Tiling(64, 128, share_w=2, resident=2, buffers=1, paired=1)),
    ("gemm", "out=fp32 bias=1", Tiling(128, 256, 2, share_w=2, buffers=2, ahead=4)),
    ("gemm", "dtype=fp16", Tiling(16, 128, 2, swap=1, resident=2, ahead=4, early=1, once=1)),
]


def case(op, sizes, tiling):
    problem = parse_problem(op, f"{'' if 'm=' in sizes else 'm=1339'} n=4104 k=1040 {sizes}")
    types = next(catalogue.members("hopper", problem, H100)).name.partition(":bm=")[0]
    return problem, catalogue.find(types + "".join(f":{key}={value}" for key, value in vars(tiling).items()))


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "sizes", "tiling"), CASES)
def test_every_path_passes_the_gate(op, sizes, tiling):
    if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    problem, kernel = case(op, sizes, tiling)
    Gate(problem, best_devices()[0]).check(kernel)


def compiled(kernel, folder):
    """Each launch that multiplies, as described and as built, once it has passed the checks on any such."""
    built = build(kernel, "sm_90")
    for described, launch, image in zip(kernel.launches, built.manifest.launches, built.images, strict=True):
        if not launch.source.entry.startswith("hopper"):
            continue
        (binary := folder / "kernel.cubin").write_bytes(image)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", binary]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", listing).groups())
        # With fewer registers than it shares out, a block would wait for them for ever.
        assert registers == described.source.options["maxnreg"] and stack <= 64
        products = re.findall(r".GMMA.*", listing)
        assert 4 * sum("gsb0" in product for product in products) == len(products), "ptxas serialised them"
        yield described, launch


@pytest.mark.parametrize(("op", "sizes", "tiling"), CASES)
def test_the_compiler_keeps_what_the_kernel_relies_on(op, sizes, tiling, tmp_path):
    ((described, launch),) = compiled(case(op, sizes, tiling)[1], tmp_path)
    assert launch.block == (128 * (tiling.consumers + 1),)
    assert (launch.shared + 1024) * tiling.resident <= 228 * 1024
    # Nothing that Triton adds is large enough to come before the arena, which is aligned to 1 KiB.
    assert (launch.shared - described.shared) % 1024 <= 256


@pytest.mark.parametrize("sizes", ["t=1100 q=int8 act=gelu gated=0", "t=500 q=fp8 scale=block"])
def test_the_experts_kernel_with_a_tail_fits_the_chip(sizes, tmp_path):
    kernel = next(catalogue.members("hopper", parse_problem("moe", f"d=512 i=256 e=64 top=8 {sizes}"), H100))
    first, second = (launch for _, launch in compiled(kernel, tmp_path))
    assert ":tail=" in kernel.name and max(first.shared, second.shared) <= H100.shared_bytes


@pytest.mark.parametrize(("op", "sizes"), [("blockscale", "m=20480 n=512"), ("a8w8", "m=2100 n=4096 q=int8")])
def test_halves_fill_the_last_round_and_cover_every_tile(op, sizes):
    problem = parse_problem(op, f"k=7168 {sizes}")
    (launch,) = next(k for k in catalogue.members("hopper", problem, H100) if ":halves=1" in k.name).launches
    facts = example_site(problem, H100).facts
    given = {
        arg.name.removeprefix("sizes."): evaluate(arg.value, facts)
        for arg in launch.args
        if arg.type == "i32"
    }
    clusters, halves = (
        evaluate(launch.grid[0], facts) // math.prod(launch.cluster),
        given["tiles"] - given["whole"],
    )
    assert given["whole"] % clusters == 0 and 0 < halves <= clusters
    assert given["whole"] + halves / 2 == given["tiles_m"] * given["tiles_n"]


def test_the_first_tiles_are_divided_exactly_by_a_product():
    rng = random.Random(0)
    for _ in range(300):
        m, n, steps = (round(2 ** rng.uniform(0, most)) for most in (24, 24, 8))
        args = size_args(str(m), str(n), str(steps), rng.choice([8, 64, 176, 256]), 64, "1", "1")
        given = {arg.name.removeprefix("sizes."): evaluate(arg.value, {}) for arg in args}
        band, near = given["band"], given["near"]
        assert 0 < near <= band * given["tiles_n"] and given["per_band"] < 1 << 31
        for tile in (near - 1, max(near // band * band - 1, 0), rng.randrange(near)):
            assert tile * given["per_band"] >> 30 == tile // band


@pytest.mark.parametrize("m", [1, 9, 100, 257, 5000])
@pytest.mark.parametrize(("n", "k"), [(8, 16), (576, 7168), (57344, 272)])
@pytest.mark.parametrize(
    ("op", "sizes"), [("a8w8", "q=int8 bias=1"), ("blockscale", "out=fp32"), ("gemm", "b=3")]
)
def test_the_space_holds_only_kernels_that_accept_the_problem(op, sizes, m, n, k):
    problem = parse_problem(op, f"m={m} n={n} k={k} {sizes}")
    kernels, facts = list(catalogue.members("hopper", problem, H100)), example_site(problem, H100).facts
    assert kernels and not any(refusal(kernel, facts) for kernel in kernels)


def test_a_cluster_is_refused_where_a_part_would_have_no_step():
    kernel = case(*CASES[0])[1]
    assert refusal(kernel, example_site(parse_problem("a8w8", "m=1 n=64 k=640 bias=1"), H100).facts)


@pytest.mark.parametrize(
    "tiling",
    [
        Tiling(96, 128),
        Tiling(64, 256),
        Tiling(128, 128, 2, buffers=2, halves=1),
        Tiling(64, 64, split=2, buffers=1),
        Tiling(64, 64, share_x=2, share_w=2),
    ],
)
def test_a_tiling_that_cannot_work_is_refused(tiling):
    operands = Operands("fp8", "fp8", "bf16", scales="block")
    for make in (geometry_of, lambda *both: manifest(*both, [])):
        with pytest.raises(ValueError, match="breaks the rule"):
            make(operands, tiling)
