"""The binary that an untuned AMD card gets fits LDS, does not spill, and uses the matrix units.

It takes each op's smallest and largest problem of the suite. KERNELPOOL_TEST_EVERY_KERNEL=1 takes them all.
"""

from pathlib import Path

import pytest

from kernelpool.build import build
from kernelpool.isa.listing import listings
from kernelpool.isa.stats import mix
from kernelpool.manifest import Manifest
from kernelpool.runtime import catalogue, choose
from kernelpool.runtime.amd_identity import target_named
from kernelpool.runtime.settings import Settings, is_set
from kernelpool.runtime.site import example_site
from kernelpool.shapes import read_problems
from kernelpool.target import AMD_ARCHS

# Flops for each byte. Below this the vector units keep up with memory on all four architectures.
NEEDS_MATRIX_UNITS = 16


def problems():
    suite = sorted(read_problems([Path("suite")]).problems, key=lambda problem: problem.flops)
    for op in sorted({problem.op for problem in suite}):
        own = [problem for problem in suite if problem.op == op]
        yield from own if is_set("KERNELPOOL_TEST_EVERY_KERNEL") else dict.fromkeys((own[0], own[-1]))


def first_binary(problem, target):
    """Where a vendor library is the default, this is what packs and the emulator take in its place."""
    site = example_site(problem, target)
    kernels = [
        *(choice.kernel for choice in choose.own_defaults(site)),
        *catalogue.kernels_for(problem, target),
    ]
    return next(k for k in kernels if isinstance(k, Manifest) and not choose.why_not(k, site, Settings()))


@pytest.mark.parametrize("arch", AMD_ARCHS)
@pytest.mark.parametrize("problem", list(problems()), ids=str)
def test_default_suits_the_chip(problem, arch):
    target = target_named(arch)
    kernel = first_binary(problem.native(target), target)
    built, matrix_instructions = build(kernel, arch), 0
    for launch, image in zip(built.manifest.launches, built.images, strict=True):
        (listing,) = listings(image)
        assert listing.shared_bytes + launch.shared <= target.shared_bytes, f"{kernel.name} does not fit LDS"
        assert not listing.scratch_bytes, (
            f"{kernel.name} spills {listing.scratch_bytes} bytes in {listing.name}"
        )
        matrix_instructions += mix(listing.lines)["matrix"]
    if problem.unit != "fp32" and problem.flops > NEEDS_MATRIX_UNITS * problem.traffic:
        assert matrix_instructions, f"{kernel.name} has no matrix instruction"
