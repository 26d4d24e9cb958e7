"""The oracle: AITER's hand-written GEMMs give the reference's answer.

KERNELPOOL_TEST_AITER names a folder that has AITER's hsa/ in it.
"""

import dataclasses
import functools
import os
import re
from pathlib import Path

import pytest
import torch

from kernelpool.build import build
from kernelpool.emulator import EmulatorFault, emulated_device
from kernelpool.foreign import aiter_index
from kernelpool.manifest import Workspace
from kernelpool.manifest.matcher import refusal
from kernelpool.problem import parse_problem
from kernelpool.runtime.op import Data, op_named
from kernelpool.runtime.plan import plan_of, run_plan
from kernelpool.runtime.site import site_of
from kernelpool.tuner.gate import Gate

AITER = os.environ.get("KERNELPOOL_TEST_AITER")
FOLDERS = {
    "gfx942/bf16gemm": "",
    "gfx942/i8gemm": "q=int8",
    "gfx942/fp8gemm_blockscale": "q=fp8fnuz column_scales=1",
    "gfx950/f4gemm": "w_scale_layout=shuffled x_scale_layout=shuffled",
}
BINARIES = {folder: sorted(Path(AITER or "", "hsa", folder).glob("*.co")) for folder in FOLDERS}
TRUNCATING = ("i8gemm", "fp8gemm_blockscale")  # to bf16, where torch rounds
UNBOUNDED = "f4gemm_bf16_per1x32Fp4_noBpreShuffle_256x256.co"

pytestmark = pytest.mark.skipif(not AITER, reason="KERNELPOOL_TEST_AITER is not set")


@functools.cache
def manifests_in(folder):
    kernels = (kernel for index in folder.glob("*.csv") for kernel in aiter_index.load(index))
    return {Path(kernel.launches[0].source.path).name: kernel for kernel in kernels}


def case(path, sizes):
    manifest, arch = manifests_in(path.parent)[path.name], path.parts[-3]
    layout = "w_layout=shuffled" if "w_layout == 'shuffled'" in manifest.requires else ""
    problem = parse_problem(manifest.op, f"{sizes} {FOLDERS[f'{arch}/{path.parent.name}']} {layout}")
    return manifest, problem, emulated_device(arch)


def with_split_k(manifest):
    """Its blocks meet at a semaphore, and then add into the output."""
    (launch,), values = manifest.launches, {"splitk": "3", "ptr_semaphore": "semaphore"}
    args = tuple(dataclasses.replace(arg, value=values.get(arg.name, arg.value)) for arg in launch.args)
    launch = dataclasses.replace(launch, grid=(*launch.grid, "3"), args=args)
    return dataclasses.replace(
        manifest, launches=(launch,), workspace=(Workspace("semaphore", "4096", "kept_zero"),)
    )


def run_binary(path, extra_rows):
    """Its output on small integers, and the exact result."""
    rows, columns = map(int, re.findall(r"_(\d+)x(\d+)", path.stem)[-1])
    manifest, problem, device = case(path, f"m={rows + extra_rows} n={2 * columns} k=1280")
    manifest, op = with_split_k(manifest) if "clean" in path.stem else manifest, op_named(manifest.op)
    call = op.example(problem, Data("cpu", exact=True))
    plan = plan_of(manifest, build(manifest, device.target.arch), site_of(op, call, device.target), device)
    return run_plan(plan, call)[0], op.reference(*call.flat)[0].value.float()


@pytest.mark.parametrize("sizes", ["m=32 n=128 k=256", "m=45 n=256 k=1280", "m=1 n=384 k=768"])
@pytest.mark.parametrize("folder", FOLDERS)
def test_one_of_each_folder_passes_the_gate(folder, sizes):
    path = next(path for path in BINARIES[folder] if re.search(r"_32x(64_pf3|128)", path.stem))
    manifest, problem, device = case(path, sizes)
    gate = Gate(problem, device, seed=0)
    assert refusal(manifest, gate.site.facts) is None
    gate.check(manifest)


@pytest.mark.parametrize(
    "path", [path for paths in BINARIES.values() for path in paths], ids=lambda path: path.stem
)
def test_every_binary_is_exact_on_small_integers(path):
    out, expected = run_binary(path, 0 if path.name == UNBOUNDED else 3)
    if path.parent.name in TRUNCATING:
        expected = (expected.view(torch.int32) & -0x10000).view(torch.float32)
    assert torch.equal(out, expected.bfloat16())


def test_the_binary_that_never_bounds_its_stores_is_caught_on_a_ragged_m():
    with pytest.raises(EmulatorFault, match=r"buffer_store.* is outside every buffer"):
        run_binary(Path(AITER, "hsa/gfx950/f4gemm", UNBOUNDED), 3)
