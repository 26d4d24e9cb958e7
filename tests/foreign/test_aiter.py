"""AITER's GEMM folders, from a copy that KERNELPOOL_TEST_AITER names, and its package, as a stand-in."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import kernelpool as kp
from kernelpool.emulator import emulated_device
from kernelpool.errors import KernelpoolWarning
from kernelpool.foreign.edges import first_problem
from kernelpool.formats import mxfp4
from kernelpool.formats.layouts import pack_scale, pack_weight
from kernelpool.runtime import catalogue
from kernelpool.tuner.gate import Gate

HSA = Path(os.environ.get("KERNELPOOL_TEST_AITER", "none"), "hsa")
needs_aiter = pytest.mark.skipif(not HSA.is_dir(), reason="KERNELPOOL_TEST_AITER is not set")

# What AITER documents of each function, in plain torch and with its own formulas for the shuffles.
STAND_IN = """
import types, torch
from kernelpool.formats import mxfp4

def plain(w):
    assert w.ndim == 2
    (n, k), v = w.shape, 16 // w.itemsize
    return w.view(torch.uint8).view(n // 16, k // v, 16, v).transpose(1, 2).reshape(n, k).view(w.dtype)

def plain_scale(scale, rows, columns):
    r, c = torch.arange(rows)[:, None], torch.arange(columns)
    at = r // 32 * 32 * scale.shape[1] + c // 8 * 256 + c % 4 * 64 + r % 16 * 4 + c // 4 % 2 * 2 + r // 16 % 2
    return scale.view(torch.uint8).flatten()[at]

def gemm_a8w8(x, w, x_scale, w_scale, bias=None, dtype=None):
    return (x.double() @ w.double().T * x_scale * w_scale.T + (0 if bias is None else bias)).to(dtype)

def gemm_a8w8_bpreshuffle(x, w, x_scale, w_scale, bias=None, dtype=None):
    return gemm_a8w8(x, plain(w), x_scale, w_scale, None, dtype)

def gemm_a8w8_blockscale(x, w, x_scale, w_scale, dtype=None):
    (n, k), spread = w.shape, lambda scale: scale.repeat_interleave(128, 1)[:, : w.shape[1]]
    weight = w.double() * spread(w_scale).repeat_interleave(128, 0)[:n]
    return ((x.double() * spread(x_scale)) @ weight.T).to(dtype)

def gemm_a8w8_blockscale_bpreshuffle(x, w, x_scale, w_scale, dtype=None):
    return gemm_a8w8_blockscale(x, plain(w), x_scale.view(-1, len(x)).T, w_scale, dtype)

def gemm_a4w4(x, w, x_scale, w_scale, dtype=None):
    pairs = ((x, x_scale), (plain(w), w_scale))
    a, b = (mxfp4.decode(data, plain_scale(scale, len(data), data.shape[1] // 16)) for data, scale in pairs)
    return (a.double() @ b.double().T).to(dtype)

def mm(x, w, bias=None, otype=None):
    return (x.double() @ w.double().T + (0 if bias is None else bias)).to(otype)

tgemm = types.SimpleNamespace(mm=mm)
"""


def test_an_installed_package_competes_as_callables(monkeypatch, folder):
    (package := folder / "site" / "aiter").mkdir(parents=True)
    (package / "__init__.py").write_text(STAND_IN)
    (package / "tuned_gemm.py").write_text("from aiter import tgemm")
    monkeypatch.syspath_prepend(package.parent)
    kernels = [kernel for op in ("gemm", "a8w8", "blockscale", "a4w4") for kernel in catalogue.foreign(op)]
    assert len(kernels) == 6 and "aiter" not in sys.modules
    try:
        device = emulated_device("gfx950")
        for kernel in kernels:
            Gate(first_problem(kernel, device.target), device, seed=0).check(kernel)
    finally:
        for name in ("aiter", "aiter.tuned_gemm"):
            sys.modules.pop(name, None)


@needs_aiter
def test_a_bf16_folder_serves_gemm(cli):
    assert "Entered 22" in cli("kernel", "add", HSA / "gfx942" / "bf16gemm")
    x, w, bias = (torch.randint(-2, 3, shape).bfloat16() for shape in ((45, 256), (128, 256), (128,)))
    with kp.emulate("gfx942"), kp.force("aiter_asm"):
        for weight in (w, pack_weight(w, "shuffled")):
            assert torch.equal(kp.gemm(x, weight, bias), (x.float() @ w.float().T + bias).bfloat16())


@needs_aiter
def test_an_mxfp4_folder_serves_gemm_a4w4(cli):
    assert "Entered 35" in cli("kernel", "add", HSA / "gfx950" / "f4gemm")
    (x, x_scale), (w, w_scale) = (kp.quantize(torch.randn(rows, 512), "mxfp4") for rows in (45, 256))
    with kp.emulate("gfx950"), kp.force("aiter_asm"):
        out = kp.gemm_a4w4(
            x, pack_weight(w, "shuffled"), *(pack_scale(s, "shuffled") for s in (x_scale, w_scale))
        )
    expected = mxfp4.decode(x, x_scale).double() @ mxfp4.decode(w, w_scale).double().T
    torch.testing.assert_close(out, expected.bfloat16(), rtol=2**-7, atol=1e-3)


@needs_aiter
def test_a_missing_file_costs_its_own_row(folder):
    shutil.copytree(HSA / "gfx942" / "fp8gemm_blockscale", "copy")
    next(Path("copy").glob("*.co")).unlink()
    with pytest.warns(KernelpoolWarning, match=r"\.csv:\d"):
        assert len(kp.register("copy")) == 5
