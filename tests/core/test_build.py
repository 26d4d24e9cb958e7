"""Cross-compiling, for the architectures that the emulator's tests do not run."""

import os
import re

import pytest

from kernelpool.build import build
from kernelpool.build.built import units_of
from kernelpool.build.languages.triton import ptx
from kernelpool.errors import BuildError
from kernelpool.manifest import Arg, Launch, Manifest, Source
from kernelpool.manifest.matcher import refusal
from kernelpool.problem import parse_problem, problem_types
from kernelpool.runtime import catalogue
from kernelpool.runtime.op import op_named
from kernelpool.runtime.site import example_site
from kernelpool.target import Target
from kernelpool.tuner.compiler import Compiler

TARGETS = [Target("sm_80", "A100", 108), Target("sm_90", "H100", 132), Target("gfx90a", "MI250", 104)]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.arch)
@pytest.mark.parametrize("op", sorted(problem_types()))
def test_every_family_builds(op, target):
    for family in (family for family in catalogue.families(op) if catalogue.runs_on(op, family, target)):
        accepted = (
            kernel
            for problem in op_named(op).samples
            for kernel in catalogue.members(family, problem, target)
            if not refusal(kernel, example_site(problem, target).facts)
        )
        kernel = next(accepted, None)
        if kernel is None and family == "vendor":  # a library may lack a type on an older chip
            continue
        assert catalogue.find(kernel.name) == kernel
        assert not isinstance(kernel, Manifest) or all(build(kernel, target.arch).images)


@pytest.mark.parametrize(("bm", "bn"), [(8, 64), (16, 64), (64, 64), (8, 128), (32, 128)])
def test_a_cluster_sends_each_sum_once(bm, bn):
    """Its barrier counts bytes, so a layout in which two warps held the same sums would open it early."""
    name = f"gemm.skinny:bm={bm}:bn={bn}:bk=64:warps=4:stages=3:swap=1:split=4:cluster=1"
    (unit,) = units_of(catalogue.find(name), "sm_90")
    pairs = re.findall(r"st\.async\S*\.v2\.", ptx(unit.launch, unit.known, "sm_90"))
    assert 2 * len(pairs) * 128 == bm * bn


def test_a_source_edited_while_its_build_waits_is_not_cached_as_the_old_one(tmp_path):
    path = tmp_path / "fill.py"
    text = "import triton\nimport triton.language as tl\n@triton.jit\ndef fill(out):\n    tl.store(out, {})\n"
    path.write_text(text.format(1))
    launch = Launch(Source("triton", str(path), "fill"), (Arg("out", "*fp32", "out"),), ("1",))
    (unit,) = units_of(Manifest(launches=(launch,)), "sm_90")
    assert unit.compile().image
    path.write_text(text.format(22))
    os.utime(path, (1, 1))
    with pytest.raises(BuildError, match="has changed since it was read"):
        unit.compile()


def test_a_binary_does_not_depend_on_which_chip_was_compiled_for_first(tmp_path, monkeypatch):
    def hashes(*archs):
        for name in ("KERNELPOOL_HOME", "TRITON_CACHE_DIR"):
            monkeypatch.setenv(name, str(tmp_path / archs[0] / name))
        found = {}
        with Compiler(1) as compiler:
            for arch in archs:
                target = Target(arch, "card", 256)
                problem = parse_problem("quantize", "m=8 k=256 scheme=row").native(target)
                kernel = next(k for k in catalogue.kernels_for(problem, target) if "native=1" in k.name)
                found[arch] = compiler.submit(kernel, arch)().binary_hash
        return found

    assert hashes("gfx950", "gfx942") == hashes("gfx942", "gfx950")
