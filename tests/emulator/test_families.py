"""Every portable family of every op goes through the gate, as the binaries that AMD's GPUs would run.

Each family gives its first choice for each sample. KERNELPOOL_TEST_EVERY_KERNEL=1 takes its whole space.
"""

import pytest

from kernelpool.emulator import emulate, emulated_device
from kernelpool.errors import KernelpoolError
from kernelpool.manifest import Manifest
from kernelpool.manifest.matcher import refusal
from kernelpool.problem import problem_types
from kernelpool.runtime import catalogue
from kernelpool.runtime.amd_identity import target_named
from kernelpool.runtime.op import op_named
from kernelpool.runtime.settings import is_set
from kernelpool.runtime.site import example_site
from kernelpool.target import AMD_ARCHS, Target
from kernelpool.tuner.gate import Gate

FAMILIES = [
    pytest.param(op, family, arch, id=f"{op}.{family}-{arch}")
    for op in problem_types()
    for family in catalogue.families(op)
    if not catalogue.runs_on(op, family, Target("cpu", "", 1))  # those are callables
    for arch in AMD_ARCHS
    if catalogue.runs_on(op, family, target_named(arch)) and (arch != "gfx90a" or op == "gemm")
]


def cases_of(op, family, target):
    for sample in op_named(op).samples:
        problem = sample.native(target)
        facts = example_site(problem, target).facts
        kernels = [
            kernel for kernel in catalogue.members(family, problem, target) if not refusal(kernel, facts)
        ]
        yield from (
            (problem, kernel) for kernel in kernels[: None if is_set("KERNELPOOL_TEST_EVERY_KERNEL") else 1]
        )


@pytest.mark.parametrize(("op", "family", "arch"), FAMILIES)
def test_family_passes_the_gate(op, family, arch):
    device = emulated_device(arch)
    cases = list(cases_of(op, family, device.target))
    assert cases, "no sample of the op reaches this family"
    if not any(isinstance(kernel, Manifest) for _, kernel in cases):
        pytest.skip("a callable has no binary")
    failures = []
    for problem, kernel in cases:
        gate = Gate(problem, device, seed=0)
        try:
            with emulate(arch):
                gate.check(kernel)
        except KernelpoolError as error:
            failures.append(f"{kernel.name} on {problem}: {error}")
    assert not failures, "\n".join(failures)
