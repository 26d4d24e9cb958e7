"""Every convolution kernel against torch: on a GPU, and the portable ones on the emulator too."""

import dataclasses
import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import kernelpool as kp
from kernelpool.build.built import units_of
from kernelpool.manifest.matcher import refusal
from kernelpool.ops.schemas.conv2d import Conv
from kernelpool.problem import ProblemError
from kernelpool.runtime import catalogue
from kernelpool.runtime.device import device_at
from kernelpool.runtime.settings import override
from kernelpool.runtime.site import example_site
from kernelpool.target import Target
from kernelpool.tuner.gate import Gate, WrongResult

H100 = Target("sm_90", "H100", 132)
OWN_FAMILIES = [family for family in catalogue.families("conv") if family != "vendor"]

# Groups, and the input and output channels of each.
WIDTHS = [
    (1, 3, 24),
    (1, 24, 40),
    (1, 72, 24),
    (1, 19, 7),
    (16, 1, 1),
    (8, 1, 3),
    (5, 1, 1),
    (6, 4, 4),
    (8, 3, 5),
]

# Ways in which such kernels are known to go wrong, with shapes that between them reach every family.
TRAPS = {
    "filters that are no multiple of the store width": [
        Conv(n=2, c=24, h=6, k=24, r=3, g=2),
        Conv(n=2, c=3, h=8, k=12, r=3),
        Conv(n=1, c=2, h=7, k=24, r=3, g=2),
    ],
    "the group offset of a 1x1 filter": [
        Conv(n=2, c=48, h=5, k=72, r=1, g=3, bias=True),
        Conv(n=2, c=48, h=9, k=72, r=1, g=3),
        Conv(n=1, c=8, h=5, k=8, r=1, g=8),
    ],
    "more padding than the filter needs": [
        Conv(n=2, c=8, h=5, k=8, r=3, pad=3, bias=True),
        Conv(n=2, c=8, h=5, k=16, r=3, pad=4, g=8),
        Conv(n=2, c=16, h=3, k=16, r=1, pad=2),
    ],
    "stride 2 on odd and even heights": [
        Conv(n=3, c=8, h=h, w=10, k=8, r=3, s=2, g=g) for h in (9, 10) for g in (1, 4, 8)
    ],
    "a partial channel tile": [
        Conv(n=1, c=72, h=6, k=72, r=3),
        Conv(n=3, c=72, h=7, k=136, r=1, bias=True),
        Conv(n=1, c=40, h=6, k=40, r=5, g=40, bias=True),
        Conv(n=1, c=20, h=6, k=20, r=3, g=5),
        Conv(n=1, c=3, h=12, k=72, r=7, s=2, bias=True),
    ],
    "NCHW tiles that span images, at each vector width": [
        Conv(n=3, c=40, h=h, w=w, k=24, r=1, g=g, layout="nchw", bias=True)
        for h, w, g in ((4, 6, 1), (6, 6, 2), (5, 7, 1), (9, 1, 1))
    ],
    "channels that are padded by repacking": [
        Conv(n=2, c=22, h=7, k=18, r=3, g=2, bias=True),
        Conv(n=2, c=19, h=5, w=6, k=16, r=3, s=2, layout="nchw"),
    ],
    "few pixels and many terms, which are split": [
        Conv(n=1, c=200, h=5, k=72, r=3, s=2, bias=True),
        Conv(n=1, c=520, h=3, k=40, r=1, layout="nchw", bias=True),
    ],
    "windows that differ between rows and columns": [
        Conv(n=2, c=72, h=9, w=12, k=40, r=2, rw=3, s=2, sw=1, dw=2, pad=0, padw=3, bias=True),
        Conv(n=2, c=64, h=7, k=136, r=4, same=True, dtype="fp16", mixed=True),
        Conv(n=3, c=136, h=10, k=72, r=1, s=2),
    ],
    "images wider than a tile, and uneven padding": [
        Conv(n=2, c=8, h=5, w=150, k=8, r=3, d=2),
        Conv(n=2, c=8, h=33, w=37, k=8, r=4, g=8, same=True),
    ],
}


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        return device_at(torch.device("cuda", 0))
    pytest.importorskip("rocm")
    from kernelpool.emulator import emulated_device

    return emulated_device("gfx942")


def accepting(problem, target, most=None):
    facts = example_site(problem, target).facts
    for family in OWN_FAMILIES:
        members = catalogue.members(family, problem, target)
        yield from itertools.islice((kernel for kernel in members if not refusal(kernel, facts)), most)


def failures(problem, device, most=None):
    gate, kernels = Gate(problem, device, seed=0), list(accepting(problem, device.target, most))
    assert kernels, f"nothing accepts {problem}"
    for kernel in kernels:
        try:
            gate.check(kernel)
        except WrongResult as error:
            yield f"{problem}: {kernel.name}: {error}"


def random_problem(seed):
    draw = random.Random(seed).choice
    while True:
        g, cg, kg = draw(WIDTHS)
        r, s = draw([1, 2, 3, 3, 3, 5]), draw([1, 1, 1, 2, 3])
        try:
            return Conv.of(
                image=(draw(range(1, 20)), draw(range(1, 40))),
                taps=(r, draw([r, r, r, 1, 4])),
                stride=(s, draw([s, s, 1, 2])),
                padding=(draw(range(4)), draw(range(4))),
                dilation=draw([(1, 1), (1, 1), (1, 1), (2, 1), (2, 3)]),
                n=draw([1, 2, 3]),
                c=g * cg,
                k=g * kg,
                g=g,
                dtype=draw(["bf16", "fp16"]),
                layout=draw(["nhwc", "nhwc", "nhwc", "nchw"]),
                **{flag: draw(range(odds)) == 0 for flag, odds in (("bias", 2), ("mixed", 4), ("sliced", 6))},
            )
        except ProblemError:  # the filter is larger than the image
            continue


@pytest.mark.parametrize("trap", TRAPS)
def test_known_traps(trap, device):
    assert not [failure for problem in TRAPS[trap] for failure in failures(problem, device, most=1)]


def test_the_traps_reach_every_family():
    problems = itertools.chain(*TRAPS.values())
    assert {kernel.family for problem in problems for kernel in accepting(problem, H100)} == set(OWN_FAMILIES)


@pytest.mark.parametrize("part", range(6))
def test_every_kernel_on_random_geometries(part, device):
    count = 4 if device.place.type == "cuda" else 1
    problems = [random_problem(part + 6 * index) for index in range(count)]
    assert not [failure for problem in problems for failure in failures(problem, device, most=2)]


@pytest.mark.parametrize("target", [H100, Target("gfx942", "MI300X", 304)], ids=str)
def test_the_implicit_family_accepts_every_problem(target):
    sizes = itertools.product(
        (1, 2), (1, 24), ((1, 1), (1, 8), (4, 1), (4, 4)), (1, 16), (1, 3), ("nhwc", "nchw")
    )
    edges = [Conv(n=n, c=c, h=h, w=w, k=k, r=r, layout=layout) for n, c, (h, w), k, r, layout in sizes]
    for problem in (*edges, *map(random_problem, range(100))):
        site = example_site(problem, target)
        members = catalogue.members("implicit", site.problem, target)
        assert any(not refusal(kernel, site.facts) for kernel in members), problem


@pytest.mark.parametrize("form", [torch.channels_last, torch.contiguous_format], ids=["nhwc", "nchw"])
def test_a_1x1_filter_on_an_aligned_crop(form, device):
    generator = torch.Generator().manual_seed(0)
    whole, w = (
        torch.randint(-2, 3, shape, generator=generator) for shape in [(2, 16, 5, 16), (24, 16, 1, 1)]
    )
    x = whole.to(device.place, torch.bfloat16, memory_format=form)[..., 1:, 8:]
    with override(device=device), kp.force("implicit"):
        found = kp.conv2d(x, w.to(x))
    assert torch.equal(found.cpu().float(), F.conv2d(x.cpu().float(), w.float()))


@pytest.mark.parametrize(
    "problem",
    [
        Conv(n=1, c=24, h=9, k=24, r=3, g=6),
        Conv(n=1, c=8, h=9, k=8, r=5, g=8),
        Conv(n=1, c=3, h=12, k=8, r=7, s=2),
    ],
    ids=str,
)
def test_an_infinity_reaches_only_the_outputs_that_read_it(problem, device):
    generator = torch.Generator().manual_seed(0)
    x = (
        torch.randint(-2, 3, (1, problem.h, problem.h, problem.c), generator=generator)
        .permute(0, 3, 1, 2)
        .float()
    )
    w = (
        torch.randint(1, 3, (problem.k, problem.r, problem.r, problem.cg), generator=generator)
        .permute(0, 3, 1, 2)
        .float()
    )
    options = {"stride": problem.s, "padding": problem.r // 2, "groups": problem.g}
    marked = torch.zeros_like(x)
    marked[0, 2, 4, 4] = 1
    expected = F.conv2d(x, w, **options).masked_fill(F.conv2d(marked, w, **options) > 0, torch.inf).bfloat16()
    x, w = (
        tensor.to(device.place, torch.bfloat16, memory_format=torch.channels_last)
        for tensor in (x.masked_fill(marked > 0, torch.inf), w)
    )
    for kernel in accepting(problem, device.target, most=1):
        with override(device=device), kp.force(kernel.name):
            assert torch.equal(kp.conv2d(x, w, **options).cpu(), expected), kernel.name


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [1, 64])
def test_tensors_past_2_to_the_31_elements(groups):
    problem = Conv(n=130, c=64, h=512, k=64, r=3, g=groups)
    if torch.cuda.mem_get_info()[0] < 3 * problem.traffic // 2:
        pytest.skip("needs more memory")
    x = torch.zeros(130, 512, 512, 64, device="cuda", dtype=torch.bfloat16).permute(0, 3, 1, 2)
    w = torch.randint(-1, 2, (64, 3, 3, problem.cg), device="cuda").bfloat16().permute(0, 3, 1, 2)
    x[-1].random_(-1, 2)
    expected = F.conv2d(x[-1:].double(), w.double(), padding=1, groups=groups).bfloat16()
    for kernel in accepting(problem, device_at(x.device).target, most=1):
        with kp.force(kernel.name):
            found = kp.conv2d(x, w, padding=1, groups=groups)
        assert torch.equal(found[-1:], expected) and not found[:2].any(), kernel.name
        del found


def test_kernels_with_32_bit_offsets_refuse_large_tensors():
    for small in (
        Conv(n=1, c=64, h=512, k=64, r=3),
        Conv(n=1, c=4, h=2048, k=16, r=3, g=4),
        Conv(n=1, c=3, h=512, k=64, r=7),
    ):
        large = dataclasses.replace(small, n=130)
        facts = example_site(large, H100).facts
        assert any("wide=1" in kernel.name for kernel in accepting(large, H100))
        # `halo` has a 64-bit address for each image, and TMA has them throughout.
        narrow = [kernel for kernel in accepting(small, H100) if kernel.family not in ("halo", "im2col")]
        assert narrow and all(refusal(kernel, facts) for kernel in narrow)


def test_image_size_batch_and_channels_share_a_binary():
    def binaries(problem):
        return {
            kernel.family: units_of(kernel, "sm_90")[0].key for kernel in accepting(problem, H100, most=1)
        }

    small, large = Conv(n=32, c=64, h=56, k=64, r=3, g=64), Conv(n=90, c=144, h=28, k=144, r=3, g=144)
    assert binaries(small) == binaries(large)
