"""Foreign kernels on a real NVIDIA GPU."""

import json
import re
from pathlib import Path

import pytest
import torch

import kernelpool as kp
from kernelpool.errors import KernelpoolError
from kernelpool.runtime.device import best_devices

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(bool(torch.version.hip), reason="needs an NVIDIA GPU")]
SHAPE = ("--shape", "m=3 n=70 k=33 dtype=fp32")


def test_a_cubin_with_padded_arguments_runs_through_a_manifest_alone(cubin, edit):
    cubin(best_devices()[0].target.arch)
    x, w = torch.randn(5, 33, device="cuda"), torch.randn(70, 33, device="cuda")
    [name] = kp.register("padded.kernel.yaml")
    with kp.force(name):
        torch.testing.assert_close(kp.gemm(x, w), (x.double() @ w.double().T).float(), rtol=1e-5, atol=1e-5)

    # A cubin names no argument, so only the gate can tell that these two are swapped.
    edit("padded.kernel.yaml", "value: n,", "value: swapped,", "value: k,", "value: n,", "swapped", "k")
    kp.register("padded.kernel.yaml")
    with kp.force(name), pytest.raises(KernelpoolError, match="does not pass the gate"):
        kp.gemm(x, w)


@pytest.mark.parametrize("name", ["gemv.cu", "dots.ptx", "gluon_dots.py"])
def test_example_passes_at_its_edges(cli, edit, name):
    if name == "gemv.cu":
        if torch.cuda.get_device_capability() < (9, 0):
            pytest.skip("needs dependent launch")
        edit(name, "ROWS: [1, 2, 4], THREADS: [128, 256]", "ROWS: [2], THREADS: [128]")
    assert cli("kernel", "run", name).count("passed") > 5


def test_a_ptx_edit_is_raced(cli, edit):
    edit("dots.ptx", "\tret;", "\tnanosleep.u32 200000;\n\tret;", to="slow.ptx")
    [row] = json.loads(cli("isa", "race", "dots.ptx", "slow.ptx", *SHAPE, "--json"))
    assert row["verdict"] == "slower"
    edit("dots.ptx", "%sum, %a, %b,", "%sum, %a, %a,", to="wrong.ptx")
    assert "edited kernel is wrong" in cli("isa", "race", "dots.ptx", "wrong.ptx", *SHAPE, fails=True)


def test_the_ptx_of_a_built_in_kernel_is_raced(cli):
    arch = best_devices()[0].target.arch
    name = re.search(
        r"stands for (\S+)", cli("isa", "disasm", "gemm.tiled", "--target", arch, "--ptx", "-o", "k.ptx")
    )[1]
    assert ".entry" in Path("k.ptx").read_text()
    [row] = json.loads(cli("isa", "race", name, "k.ptx", "--shape", "m=64 n=128 k=256 bias=1", "--json"))
    assert row["passed"] and row["edited_us"]
