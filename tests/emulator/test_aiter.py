"""The oracle: AITER's hand-written GEMMs give the reference's answer.

KERNELPOOL_TEST_AITER names a folder that has AITER's hsa/ in it.
"""

import dataclasses
import os
import re
from pathlib import Path

import pytest
import torch
import yaml

from kernelpool.build import build
from kernelpool.emulator import EmulatorFault, emulated_device
from kernelpool.isa import codeobject
from kernelpool.manifest import Arg, Manifest, Source, Workspace, codec
from kernelpool.manifest.matcher import refusal
from kernelpool.problem import parse_problem
from kernelpool.runtime.op import Data, op_named
from kernelpool.runtime.plan import plan_of, run_plan
from kernelpool.runtime.site import site_of
from kernelpool.tuner.gate import Gate

AITER = os.environ.get("KERNELPOOL_TEST_AITER")
MANIFESTS = Path(__file__).parents[2] / "examples" / "aiter"
FOLDERS = {
    "bf16gemm": ("gfx942", ""),
    "i8gemm": ("gfx942", "q=int8 w_layout=shuffled"),
    "fp8gemm_blockscale": ("gfx942", "q=fp8fnuz w_layout=shuffled column_scales=1"),
    "f4gemm": ("gfx950", "w_layout=shuffled w_scale_layout=shuffled x_scale_layout=shuffled"),
}
SLOT_BYTES = 16
UNSHUFFLED = "f4gemm_bf16_per1x32Fp4_noBpreShuffle_256x256.co"
TRUNCATING = ("i8gemm", "fp8gemm_blockscale")
BINARIES = [
    path
    for folder, (arch, _) in FOLDERS.items()
    for path in sorted(Path(AITER or "", "hsa", arch, folder).glob("*.co"))
]

pytestmark = pytest.mark.skipif(not AITER, reason="KERNELPOOL_TEST_AITER is not set")


def manifest_of(folder):
    data = yaml.safe_load((MANIFESTS / f"{folder}.yaml").read_text())
    source = data["launches"][0]["source"]
    source["path"] = f"{AITER}/{source['path']}"
    return codec.decode(Manifest, data, folder)


def adapted(manifest, path, rows, columns):
    """The manifest for another binary of the same folder. Those named `clean` are given a split K."""
    (launch,), (kernel,) = manifest.launches, codeobject.parse(path.read_bytes()).kernels.values()
    splits = 3 if "clean" in path.stem else 1
    args = [
        dataclasses.replace(arg, value=str(splits)) if arg.name == "splitk" else arg for arg in launch.args
    ]
    args += [Arg("semaphore", "*", "semaphore", 8)] if splits > 1 else [Arg("unused", "*", "0", 8)] * 3
    launch = dataclasses.replace(
        launch,
        source=Source("binary", str(path), kernel.name),
        grid=(f"n // {columns}", f"cdiv(m, {rows})", str(splits)),
        args=tuple(args[: kernel.kernarg_size // SLOT_BYTES]),
    )
    workspace = (*manifest.workspace, Workspace("semaphore", "4096", "kept_zero"))
    return dataclasses.replace(manifest, launches=(launch,), workspace=workspace, atomics=True)


@pytest.mark.parametrize(("m", "n", "k"), [(32, 128, 256), (45, 256, 512), (1, 384, 768)])
@pytest.mark.parametrize("folder", FOLDERS)
def test_manifest_passes_the_gate(folder, m, n, k):
    manifest, (arch, fields) = manifest_of(folder), FOLDERS[folder]
    if folder == "fp8gemm_blockscale":
        # The gate wants its exact sums rounded to nearest. Over several blocks of K they no longer fit
        # bf16, and this kernel truncates them; the next test checks those bit for bit.
        k = 128
    gate = Gate(parse_problem(manifest.op, f"m={m} n={n} k={k} {fields}"), emulated_device(arch), seed=0)
    assert refusal(manifest, gate.site.facts) is None
    gate.check(manifest)


def run_binary(path, extra_rows):
    """Its output on small integers, and the exact result."""
    folder, (rows, columns) = path.parent.name, map(int, re.findall(r"_(\d+)x(\d+)", path.stem)[-1])
    manifest, (arch, fields) = adapted(manifest_of(folder), path, rows, columns), FOLDERS[folder]
    fields += " w_layout=shuffled" * ("bshuffle" in path.stem)
    if path.name == UNSHUFFLED:
        fields = fields.removeprefix("w_layout=shuffled")
    op, device = op_named(manifest.op), emulated_device(arch)
    problem = parse_problem(op.name, f"m={rows + extra_rows} n={2 * columns} k=1280 {fields}")
    call = op.example(problem, Data("cpu", exact=True))
    plan = plan_of(manifest, build(manifest, arch), site_of(op, call, device.target), device)
    return run_plan(plan, call)[0], op.reference(*call.flat)[0].value.float()


@pytest.mark.parametrize("path", BINARIES, ids=lambda path: path.stem)
def test_every_binary_is_exact_on_small_integers(path):
    out, expected = run_binary(path, 0 if path.name == UNSHUFFLED else 3)
    if path.parent.name in TRUNCATING:
        expected = (expected.view(torch.int32) & -0x10000).view(torch.float32)
    assert torch.equal(out, expected.bfloat16())


def test_the_binary_that_never_bounds_its_stores_is_caught_on_a_ragged_m():
    with pytest.raises(EmulatorFault, match=r"buffer_store.* is outside every buffer"):
        run_binary(Path(AITER, "hsa/gfx950/f4gemm", UNSHUFFLED), 3)
